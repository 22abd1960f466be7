//! Sending on one AF_XDP socket.

use std::{os::fd::OwnedFd, sync::Arc};

use rustix::{
    io::Errno,
    net::{SendFlags, send},
};
use xsk_rs::TxQueue;

use super::{
    Queue,
    frames::{Frames, Ring},
};
use crate::stats::LaneCounters;

pub(crate) struct TxRing {
    pub(super) fd: Arc<OwnedFd>,
    pub(super) ring: Ring<TxQueue>,
    pub(super) ring_len: u32,
    pub(crate) zero_copy: bool,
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

    /// Returns whether the kernel has taken every frame from the ring.
    pub(crate) fn flush(&mut self, counters: &LaneCounters) -> bool {
        let transmitted = self.ring.transmit(&mut self.written);
        let mut waiting = self.waiting();
        while waiting > 0 && self.ring.needs_wakeup() {
            counters.tx_ring_kicks.add(1);
            // In copy mode EBUSY says that the device dropped a frame, and EAGAIN that more wait.
            if send(&self.fd, &[], SendFlags::DONTWAIT) == Err(Errno::BUSY) && !self.zero_copy {
                counters.drop_tx_device.add(1);
            }
            let before = std::mem::replace(&mut waiting, self.waiting());
            // A zero-copy driver drains the ring in its own time, and a dead link never does.
            if self.zero_copy || waiting == before {
                break;
            }
        }
        if self.spare.len() < self.ring_len as usize {
            self.queue
                .reclaim(self.sender, transmitted, &mut self.spare);
        }
        waiting == 0 && self.written.len() == 0
    }

    /// The frames that would be lost if the ring were dropped now.
    pub(crate) fn unsent(&mut self) -> u64 {
        u64::from(self.waiting()) + self.written.len() as u64
    }

    fn waiting(&mut self) -> u32 {
        self.ring_len - self.ring.free_slots()
    }
}
