//! The task that keeps a worker awake for a while after each packet.

use std::{
    sync::Weak,
    time::{Duration, Instant},
};

use tokio::{sync::watch, task::yield_now};

use super::adapter::Adapter;
use crate::{lane::seam::Lane, sync::lock};

/// For this long, the worker's timers and other sockets go unnoticed.
const SPIN: Duration = Duration::from_micros(20);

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
                spin(&mut lock(&adapter.state).lane);
            }
        }
    }
}

/// Reading a ring's index notices a packet sooner than epoll does.
fn spin(lane: &mut Lane) {
    let (sockets, start) = (lane.busy_poll(), Instant::now());
    while sockets.can_poll_without_syscall() && start.elapsed() < SPIN {
        if sockets.has_arrivals() {
            return lane.wake_receiver();
        }
    }
}
