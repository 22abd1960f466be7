//! Receiving and sending on one AF_XDP socket.

use std::{io, os::fd::OwnedFd, sync::Arc, task::Context};

use rustix::{
    io::Errno,
    net::{RecvFlags, SendFlags, recv, send},
};
use xsk_rs::{RxQueue, TxQueue};

use super::{
    frames::{Frames, XskRing},
    layout::RX_BATCH,
    queue::Queue,
};
use crate::{
    host::drivers::XskMode,
    io::reactor::{Interest, Reactor, Watch},
    packet::{
        counters::LaneCounters,
        datagram::{Backlog, FrameSink},
    },
};

pub(crate) struct RxRing {
    pub(crate) fd: Arc<OwnedFd>,
    ring: XskRing<RxQueue>,
    queue: Arc<Queue>,
    in_hand: Frames,
}

impl RxRing {
    pub(super) fn new(fd: Arc<OwnedFd>, ring: XskRing<RxQueue>, queue: Arc<Queue>) -> Self {
        Self {
            in_hand: queue.empty_frame_list(),
            fd,
            ring,
            queue,
        }
    }

    pub(crate) fn watch(self, reactor: &dyn Reactor) -> io::Result<WatchedRxRing> {
        let readable = reactor.watch(self.fd.clone(), Interest::Readable)?;
        Ok(WatchedRxRing { readable, rx: self })
    }

    /// Returns how many frames were still unread.
    pub(crate) fn close(mut self) -> u64 {
        while self.ring.receive(&mut self.in_hand, RX_BATCH as usize) > 0 {}
        self.in_hand.len() as u64
    }

    /// Passes on a batch and returns its frames to the kernel. False if there was none.
    fn receive(&mut self, sink: &mut dyn FrameSink) -> bool {
        loop {
            let seen = self.in_hand.len();
            let most = sink.room().min((RX_BATCH as usize).saturating_sub(seen));
            if self.ring.receive(&mut self.in_hand, most) == 0 {
                break;
            }
            for frame in self.in_hand.contents(seen) {
                sink.push(frame);
            }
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
    readable: Box<dyn Watch>,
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
        sink: &mut dyn FrameSink,
    ) -> io::Result<()> {
        while !self.rx.receive(sink) {
            // After an event it looks again: a frame may have come since it last did.
            if self.readable.poll_event(cx)?.is_pending() {
                break;
            }
        }
        Ok(())
    }
}

/// [`Self::reserve`] frames, [`Self::write`] each, and later [`Self::flush`] them all.
pub(crate) struct TxRing {
    pub(super) fd: Arc<OwnedFd>,
    pub(super) ring: XskRing<TxQueue>,
    pub(super) ring_len: u32,
    pub(crate) mode: XskMode,
    pub(super) queue: Arc<Queue>,
    /// Which of the queue's quotas is this socket's.
    pub(super) sender: usize,
    /// Used last in, first out, so that the frames stay in the cache.
    pub(super) spare: Frames,
    pub(super) written: Frames,
}

impl TxRing {
    pub(crate) fn spare(&self) -> usize {
        self.spare.len()
    }

    pub(crate) fn frame_capacity(&self) -> u16 {
        self.queue.frame_size.capacity()
    }

    /// Whether `count` calls of [`Self::write`] will find a frame.
    pub(crate) fn reserve(&mut self, count: usize, counters: &LaneCounters) -> bool {
        if self.spare.len() < count {
            self.flush(counters);
        }
        self.spare.len() >= count
    }

    /// Queues a frame for the next flush. False if `len` exceeds a frame.
    pub(crate) fn write(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        self.written.write(&mut self.spare, len, fill)
    }

    /// The backlog is what the kernel has yet to take from the ring.
    pub(crate) fn flush(&mut self, counters: &LaneCounters) -> Backlog {
        let transmitted = self.ring.transmit(&mut self.written);
        let mut waiting = self.waiting();
        while waiting > 0 && self.ring.needs_wakeup() {
            counters.tx_ring_kicks.add(1);
            // In copy mode EBUSY says that the device dropped a frame, and EAGAIN that more wait.
            if send(&self.fd, &[], SendFlags::DONTWAIT) == Err(Errno::BUSY)
                && self.mode == XskMode::Copy
            {
                counters.drop_tx_device.add(1);
            }
            let before = std::mem::replace(&mut waiting, self.waiting());
            // A zero-copy driver drains the ring in its own time, and a dead link never does.
            if self.mode == XskMode::ZeroCopy || waiting == before {
                break;
            }
        }
        if self.spare.len() < self.ring_len as usize {
            self.queue
                .reclaim(self.sender, transmitted, &mut self.spare);
        }
        if waiting == 0 && self.written.len() == 0 {
            Backlog::Empty
        } else {
            Backlog::Left
        }
    }

    /// The frames that would be lost if the ring were dropped now.
    pub(crate) fn unsent(&mut self) -> u64 {
        u64::from(self.waiting()) + self.written.len() as u64
    }

    fn waiting(&mut self) -> u32 {
        self.ring_len - self.ring.free_slots()
    }
}
