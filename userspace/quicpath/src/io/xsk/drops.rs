//! The frames that the kernel dropped on their way to a lane's RX rings.

use std::{
    os::fd::OwnedFd,
    sync::{Mutex, Weak},
};

use crate::{host::sys, packet::counters::LaneCounters, sync::lock};

/// The kernel counts for each socket. This keeps the sum as sockets come and go.
#[derive(Default)]
pub(crate) struct RingDrops(Mutex<Watched>);

#[derive(Default)]
struct Watched {
    sockets: Vec<Weak<OwnedFd>>,
    /// The two counters, when these sockets took the place of others.
    before: [u64; 2],
}

impl RingDrops {
    /// Call it while the earlier sockets are still open, to keep their last counts.
    pub(crate) fn watch(&self, sockets: Vec<Weak<OwnedFd>>, counters: &LaneCounters) {
        self.copy_to(counters);
        // The sockets of other NICs stay, and must not count twice.
        let is_known = |socket: &&Weak<_>| lock(&self.0).sockets.iter().any(|it| it.ptr_eq(socket));
        let [ring_full, no_frame] = sum(&Vec::from_iter(sockets.iter().filter(is_known).cloned()));
        let before = [
            counters.drop_rx_ring_full.get().saturating_sub(ring_full),
            counters.drop_rx_no_frame.get().saturating_sub(no_frame),
        ];
        *lock(&self.0) = Watched { sockets, before };
    }

    pub(crate) fn copy_to(&self, counters: &LaneCounters) {
        let watched = lock(&self.0);
        let ([ring_full, no_frame], before) = (sum(&watched.sockets), watched.before);
        counters.drop_rx_ring_full.raise_to(before[0] + ring_full);
        counters.drop_rx_no_frame.raise_to(before[1] + no_frame);
    }
}

fn sum(sockets: &[Weak<OwnedFd>]) -> [u64; 2] {
    let drops = sockets
        .iter()
        .filter_map(Weak::upgrade)
        .flat_map(sys::xsk_drops);
    drops.fold([0; 2], |[ring_full, no_frame], more| {
        [ring_full + more.ring_full, no_frame + more.no_frame]
    })
}
