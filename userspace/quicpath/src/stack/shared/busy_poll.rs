//! The task that keeps a worker awake for a while after each packet.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{sync::watch, task::yield_now};

use super::lane::Core;
use crate::{stack::spin::spin, sync::lock};

/// Runs until the lane is closed. Each yield has the runtime look for I/O without sleeping.
pub(super) async fn keep_polling(
    core: Arc<Core>,
    mut traffic: watch::Receiver<()>,
    window: Duration,
) {
    while traffic.changed().await.is_ok() {
        let mut last_heard = Instant::now();
        while last_heard.elapsed() < window {
            yield_now().await;
            if traffic.borrow_and_update().has_changed() {
                last_heard = Instant::now();
            } else if let Some(state) = lock(&core.state).as_mut()
                && spin(&mut state.lane)
            {
                state.lane.wake_receiver();
            }
        }
    }
}
