//! The task that flushes a lane's sends.

use std::{future::poll_fn, io, pin::pin, sync::Weak, task::Poll, time::Duration};

use tokio::time::{Instant, sleep};

use super::{adapter::Adapter, send::Flushed};
use crate::lock;

const FASTEST_RETRY: Duration = Duration::from_millis(1);
/// A dead link costs a few wake-ups a second.
const SLOWEST_RETRY: Duration = Duration::from_millis(250);

/// Runs until the socket is dropped. It does not keep the socket alive.
pub(super) async fn run(adapter: Weak<Adapter>) -> io::Result<()> {
    let mut timer = pin!(sleep(Duration::ZERO));
    // The ring's count of sent datagrams when it was last seen to change, and the time.
    let mut progress = (0, Instant::now());
    poll_fn(|cx| {
        let Some(adapter) = adapter.upgrade() else {
            return Poll::Ready(Ok(()));
        };
        let mut lane = lock(&adapter.lane);
        if let Flushed::Stalled = lane.unless_failed(|lane| lane.poll_flush(cx))? {
            let now = Instant::now();
            let sent = lane.counters.tx_ring.get() + lane.counters.tx_rescued.get();
            if sent != progress.0 {
                progress = (sent, now);
            }
            let delay = ((now - progress.1) / 4).clamp(FASTEST_RETRY, SLOWEST_RETRY);
            timer.as_mut().reset(now + delay);
            if timer.as_mut().poll(cx).is_ready() {
                cx.waker().wake_by_ref();
            }
        }
        Poll::Pending
    })
    .await
}
