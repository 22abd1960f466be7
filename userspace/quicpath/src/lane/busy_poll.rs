//! The task that keeps a worker awake for a while after each packet.

use std::{
    sync::Weak,
    time::{Duration, Instant},
};

use tokio::{sync::watch, task::yield_now};

use super::{Lane, adapter::Adapter};
use crate::{lock, xsk::WatchedRxRing};

/// For this long, the worker's timers and other sockets go unnoticed.
const SPIN: Duration = Duration::from_micros(20);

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
                lock(&adapter.lane).watch_rings();
            }
        }
    }
}

impl Lane {
    /// Reading a ring's index notices a packet sooner than epoll does.
    fn watch_rings(&mut self) {
        self.counters.busy_polls.add(1);
        self.xsks.iter().for_each(WatchedRxRing::poll_driver);
        let has_rings = !self.xsks.is_empty() || self.socket.has_ring();
        let start = Instant::now();
        while has_rings && start.elapsed() < SPIN {
            if self.xsks.iter_mut().any(WatchedRxRing::has_frames) || self.socket.ring_has_work() {
                return self.receiver.wake_by_ref();
            }
        }
    }
}
