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

/// They replace all that the lane has. Empty ones leave it with its kernel socket.
#[derive(Default)]
pub(crate) struct LaneRings {
    pub(crate) rx: Vec<RxRing>,
    pub(crate) tx: Option<TxRing>,
}

/// Holds only the latest rings, so that a stalled worker piles up none.
#[derive(Default)]
pub(crate) struct Mailbox {
    /// Spares the reader the lock.
    has_mail: AtomicBool,
    slot: Mutex<Slot>,
}

#[derive(Default)]
struct Slot {
    rings: Option<LaneRings>,
    /// Frames in rings that were replaced before the lane took them.
    lost: u64,
    reader: Option<Waker>,
}

impl Mailbox {
    pub(super) fn post(&self, rings: LaneRings) {
        let mut slot = lock(&self.slot);
        let unread = slot.rings.replace(rings).unwrap_or_default();
        slot.lost += unread.rx.into_iter().map(RxRing::close).sum::<u64>();
        self.has_mail.store(true, Relaxed);
        if let Some(reader) = &slot.reader {
            reader.wake_by_ref();
        }
    }

    pub(crate) fn has_mail(&self) -> bool {
        self.has_mail.load(Relaxed)
    }

    /// Also returns the count of lost frames, and has `reader` woken by every later post.
    pub(crate) fn take(&self, reader: &Waker) -> Option<(LaneRings, u64)> {
        let mut slot = lock(&self.slot);
        self.has_mail.store(false, Relaxed);
        slot.reader = Some(reader.clone());
        Some((slot.rings.take()?, std::mem::take(&mut slot.lost)))
    }
}
