//! How a lane gets its AF_XDP rings: at the start, and again whenever the interface changes.

use std::{
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::Waker,
};

use super::rings::{RxRing, TxRing};
use crate::sync::lock;

/// They replace all that the lane has on one NIC. Empty ones leave that to its kernel socket.
#[derive(Default)]
pub(crate) struct LaneRings {
    /// The NIC's position.
    pub(crate) nic: usize,
    pub(crate) rx: Vec<RxRing>,
    pub(crate) tx: Option<TxRing>,
}

/// Holds only each NIC's latest rings, so that a stalled worker piles up none.
#[derive(Default)]
pub(crate) struct Mailbox {
    /// Spares the reader the lock.
    has_mail: AtomicBool,
    slot: Mutex<Slot>,
}

#[derive(Default)]
struct Slot {
    rings: Vec<LaneRings>,
    /// Frames in rings that were replaced before the lane took them.
    lost: u64,
    reader: Option<Waker>,
}

impl Mailbox {
    pub(super) fn post(&self, rings: LaneRings) {
        let mut slot = lock(&self.slot);
        let unread = slot.rings.extract_if(.., |old| old.nic == rings.nic);
        let lost: u64 = unread.flat_map(|old| old.rx).map(RxRing::close).sum();
        slot.lost += lost;
        slot.rings.push(rings);
        self.has_mail.store(true, Relaxed);
        if let Some(reader) = &slot.reader {
            reader.wake_by_ref();
        }
    }

    pub(crate) fn has_mail(&self) -> bool {
        self.has_mail.load(Relaxed)
    }

    /// Also returns the count of lost frames, and has `reader` woken by every later post.
    pub(crate) fn take(&self, reader: &Waker) -> (Vec<LaneRings>, u64) {
        let mut slot = lock(&self.slot);
        self.has_mail.store(false, Relaxed);
        slot.reader = Some(reader.clone());
        (
            std::mem::take(&mut slot.rings),
            std::mem::take(&mut slot.lost),
        )
    }
}
