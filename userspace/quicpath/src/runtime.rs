//! quinn's view of tokio, with timers that are cheap to move.
//!
//! A connection moves its timer with almost every packet, back and forth between the idle
//! timeout and a few milliseconds, and it almost never expires. tokio takes a lock and relinks
//! its wheel for each move to an earlier time.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Instant,
};

use quinn::{AsyncTimer, AsyncUdpSocket, Runtime, TokioRuntime};
use tokio::time::{Sleep, sleep_until};

#[derive(Debug)]
pub(crate) struct WorkerRuntime;

impl Runtime for WorkerRuntime {
    fn new_timer(&self, deadline: Instant) -> Pin<Box<dyn AsyncTimer>> {
        Box::pin(LazyTimer {
            sleep: Box::pin(sleep_until(deadline.into())),
            deadline: deadline.into(),
        })
    }

    fn spawn(&self, future: Pin<Box<dyn Future<Output = ()> + Send>>) {
        TokioRuntime.spawn(future);
    }

    fn wrap_udp_socket(&self, socket: std::net::UdpSocket) -> io::Result<Arc<dyn AsyncUdpSocket>> {
        TokioRuntime.wrap_udp_socket(socket)
    }
}

/// Lets an early alarm stand when the deadline moves back, and sets it again once it has rung.
#[derive(Debug)]
struct LazyTimer {
    sleep: Pin<Box<Sleep>>,
    deadline: tokio::time::Instant,
}

impl AsyncTimer for LazyTimer {
    fn reset(mut self: Pin<&mut Self>, deadline: Instant) {
        self.deadline = deadline.into();
        if self.deadline < self.sleep.deadline() {
            self.sleep.as_mut().reset(deadline.into());
        }
    }

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        loop {
            ready!(Future::poll(self.sleep.as_mut(), cx));
            let deadline = self.deadline;
            if self.sleep.deadline() >= deadline {
                return Poll::Ready(());
            }
            self.sleep.as_mut().reset(deadline);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{future::poll_fn, time::Duration};

    use super::*;

    #[tokio::test]
    async fn a_timer_rings_at_its_latest_deadline_only() {
        let start = Instant::now();
        let after = |millis| start + Duration::from_millis(millis);
        let mut timer = WorkerRuntime.new_timer(after(3_600_000));
        for (passing, last) in [(5, 30), (3_600_000, 60)] {
            timer.as_mut().reset(after(passing));
            timer.as_mut().reset(after(last));
            let rung = poll_fn(|cx| timer.as_mut().poll(cx));
            tokio::time::timeout(Duration::from_secs(30), rung)
                .await
                .unwrap();
            assert!(Instant::now() >= after(last));
        }
    }
}
