//! Receiving from one AF_XDP socket.

use std::{
    io,
    os::fd::OwnedFd,
    sync::Arc,
    task::{Context, Poll},
};

use rustix::net::{RecvFlags, recv};
use tokio::io::{Interest, unix::AsyncFd};
use xsk_rs::RxQueue;

use super::{
    Queue,
    frames::{Frames, Ring},
    layout::RX_BATCH,
};
use crate::sys;

/// Takes frames for as long as it has room.
pub(crate) trait FrameSink {
    /// How many more frames it is sure to take.
    fn room(&self) -> usize;
    fn push(&mut self, frame: &[u8]);
}

pub(crate) struct RxRing {
    pub(crate) fd: Arc<OwnedFd>,
    ring: Ring<RxQueue>,
    queue: Arc<Queue>,
    in_hand: Frames,
}

impl RxRing {
    pub(super) fn new(fd: Arc<OwnedFd>, ring: Ring<RxQueue>, queue: Arc<Queue>) -> Self {
        Self {
            in_hand: queue.no_frames(),
            fd,
            ring,
            queue,
        }
    }

    /// Registers with the current tokio runtime.
    pub(crate) fn watch(self) -> io::Result<WatchedRxRing> {
        let readable = sys::watch(self.fd.clone(), Interest::READABLE)?;
        Ok(WatchedRxRing { readable, rx: self })
    }

    /// Returns how many frames were still unread.
    pub(crate) fn close(mut self) -> u64 {
        while self.ring.receive(&mut self.in_hand, RX_BATCH as usize) > 0 {}
        self.in_hand.len() as u64
    }

    /// Passes on a batch and returns its frames to the kernel. False if there was none.
    fn receive(&mut self, sink: &mut impl FrameSink) -> bool {
        loop {
            let seen = self.in_hand.len();
            let most = sink.room().min((RX_BATCH as usize).saturating_sub(seen));
            if self.ring.receive(&mut self.in_hand, most) == 0 {
                break;
            }
            self.in_hand
                .contents(seen)
                .for_each(|frame| sink.push(frame));
        }
        if self.in_hand.len() == 0 {
            return false;
        }
        if self.queue.refill(&mut self.in_hand) {
            self.wake_driver();
        }
        true
    }

    /// A zero-copy driver that found the fill ring empty receives nothing until this.
    pub(super) fn wake_driver(&self) {
        // If the link is down, there is nothing to wake.
        let _ = recv(&self.fd, &mut [0; 0], RecvFlags::DONTWAIT);
    }
}

pub(crate) struct WatchedRxRing {
    readable: AsyncFd<Arc<OwnedFd>>,
    rx: RxRing,
}

impl WatchedRxRing {
    /// With `SO_BUSY_POLL`, this runs the driver's poll routine once.
    pub(crate) fn poll_driver(&self) {
        self.rx.wake_driver();
    }

    pub(crate) fn has_frames(&mut self) -> bool {
        self.rx.ring.has_frames()
    }

    pub(crate) fn close(self) -> u64 {
        self.rx.close()
    }

    /// Either passes on a batch, or has `cx` woken for the next. `sink` must have room.
    pub(crate) fn poll_receive(
        &mut self,
        cx: &mut Context<'_>,
        sink: &mut impl FrameSink,
    ) -> io::Result<()> {
        while !self.rx.receive(sink) {
            match self.readable.poll_read_ready(cx) {
                // Look again: a frame may have come before readiness was cleared.
                Poll::Ready(ready) => ready?.clear_ready(),
                Poll::Pending => break,
            }
        }
        Ok(())
    }
}
