//! The task that keeps a worker awake for a while after each packet.

use std::time::{Duration, Instant};

use tokio::{sync::watch, task::yield_now};

/// Runs until the lane is closed. Each yield has the runtime look for I/O without sleeping.
pub(super) async fn keep_polling(
    mut traffic: watch::Receiver<()>,
    window: Duration,
    spin: impl Fn(),
) {
    while traffic.changed().await.is_ok() {
        let mut last_heard = Instant::now();
        while last_heard.elapsed() < window {
            yield_now().await;
            if traffic.borrow_and_update().has_changed() {
                last_heard = Instant::now();
            } else {
                spin();
            }
        }
    }
}
