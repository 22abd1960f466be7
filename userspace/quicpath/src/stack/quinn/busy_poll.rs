//! The task that keeps a worker awake for a while after each packet.

use std::{
    sync::Weak,
    time::{Duration, Instant},
};

use tokio::{sync::watch, task::yield_now};

use super::adapter::Adapter;
use crate::{stack::spin::spin, sync::lock};

/// Runs until the socket is dropped. Each yield has the runtime look for I/O without sleeping.
pub(super) async fn keep_polling(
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
                let lane = &mut lock(&adapter.state).lane;
                if spin(lane) {
                    lane.wake_receiver();
                }
            }
        }
    }
}
