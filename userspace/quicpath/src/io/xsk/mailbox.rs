//! How a lane gets its AF_XDP rings: at the start, and again whenever the interface changes.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::Waker,
    thread::{self, ThreadId},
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

impl LaneRings {
    fn forget_lane(&mut self) {
        for ring in &mut self.rx {
            ring.clear();
        }
        if let Some(ring) = &mut self.tx {
            ring.writable = None;
        }
    }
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
    reader: Option<(Waker, ThreadId)>,
    on_recall: Option<Reminder>,
}

type Reminder = Arc<dyn Fn() + Send + Sync>;

impl Mailbox {
    pub(super) fn post(&self, rings: LaneRings) {
        let mut slot = lock(&self.slot);
        let unread = slot.rings.extract_if(.., |old| old.nic == rings.nic);
        let lost: u64 = unread.flat_map(|old| old.rx).map(RxRing::close).sum();
        slot.lost += lost;
        slot.rings.push(rings);
        self.has_mail.store(true, Relaxed);
        if let Some((reader, _)) = &slot.reader {
            reader.wake_by_ref();
        }
    }

    /// Takes the lane's rings on this NIC away.
    pub(super) fn recall(&self, nic: usize) {
        self.post(LaneRings {
            nic,
            ..LaneRings::default()
        });
        let reminder = lock(&self.slot).on_recall.clone();
        if let Some(remind) = reminder {
            remind();
        }
    }

    /// Whether the lane can let its rings go only once the caller has returned.
    pub(super) fn waits_for_this_thread(&self) -> bool {
        let slot = lock(&self.slot);
        let is_here = |(_, thread): &(Waker, ThreadId)| *thread == thread::current().id();
        slot.on_recall.is_none() && slot.reader.as_ref().is_some_and(is_here)
    }

    pub(crate) fn on_recall(&self, remind: Reminder) {
        lock(&self.slot).on_recall = Some(remind);
    }

    /// Keeps the rings of a lane that ends, on each NIC for which none have come since.
    pub(crate) fn put_back(&self, mut rx: Vec<RxRing>, mut tx: Vec<TxRing>) {
        let mut slot = lock(&self.slot);
        (slot.reader, slot.on_recall) = (None, None);
        while let Some(nic) = rx.first().map(|ring| ring.nic) {
            let mut rings = LaneRings {
                nic,
                rx: rx.extract_if(.., |ring| ring.nic == nic).collect(),
                tx: tx.extract_if(.., |ring| ring.nic == nic).next(),
            };
            rings.forget_lane();
            if slot.rings.iter().all(|newer| newer.nic != nic) {
                slot.rings.push(rings);
            }
        }
    }

    /// For a seat's next endpoint. Frames for the last one may have come since that ended.
    pub(super) fn forget_lane(&self) {
        let mut slot = lock(&self.slot);
        slot.rings.iter_mut().for_each(LaneRings::forget_lane);
        slot.lost = 0;
    }

    pub(crate) fn has_mail(&self) -> bool {
        self.has_mail.load(Relaxed)
    }

    /// Also returns the count of lost frames, and has `reader` woken by every later post.
    pub(crate) fn take(&self, reader: &Waker) -> (Vec<LaneRings>, u64) {
        let mut slot = lock(&self.slot);
        self.has_mail.store(false, Relaxed);
        slot.reader = Some((reader.clone(), thread::current().id()));
        (
            std::mem::take(&mut slot.rings),
            std::mem::take(&mut slot.lost),
        )
    }
}
