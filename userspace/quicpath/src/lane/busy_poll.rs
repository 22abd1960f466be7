//! The task that keeps a worker awake for a while after each packet.

use std::{
    sync::Weak,
    time::{Duration, Instant},
};

use tokio::{sync::watch, task::yield_now};

use super::adapter::Adapter;
use crate::{lock, xsk::WatchedRxRing};

/// Runs until the socket is dropped. Each yield has the runtime look for I/O without sleeping.
pub(super) async fn run(
    adapter: Weak<Adapter>,
    mut traffic: watch::Receiver<()>,
    window: Duration,
) {
    while traffic.changed().await.is_ok() {
        let mut last_heard = Instant::now();
        while last_heard.elapsed() < window {
            yield_now().await;
            let Some(adapter) = adapter.upgrade() else {
                return;
            };
            if traffic.borrow_and_update().has_changed() {
                last_heard = Instant::now();
            } else {
                let lane = lock(&adapter.lane);
                lane.counters.busy_polls.add(1);
                lane.xsks.iter().for_each(WatchedRxRing::poll_driver);
            }
        }
    }
}
