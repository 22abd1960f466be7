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
    /// What to add to the sockets' two counts. `None` before the first sockets.
    offsets: Option<[i64; 2]>,
}

impl RingDrops {
    /// Call it while the earlier sockets are still open, to keep their last counts.
    pub(crate) fn watch(&self, sockets: Vec<Weak<OwnedFd>>, counters: &LaneCounters) {
        self.copy_to(counters);
        let mut watched = lock(&self.0);
        // The sockets of other NICs stay, and must not count twice. A seat's first ones have the
        // counts of its earlier endpoints.
        let is_counted = |socket: &&Weak<_>| {
            watched.offsets.is_none() || watched.sockets.iter().any(|it| it.ptr_eq(socket))
        };
        let [ring_full, no_frame] =
            sum(&Vec::from_iter(sockets.iter().filter(is_counted).cloned()));
        let offsets = Some([
            counters.drop_rx_ring_full.get().cast_signed() - ring_full.cast_signed(),
            counters.drop_rx_no_frame.get().cast_signed() - no_frame.cast_signed(),
        ]);
        *watched = Watched { sockets, offsets };
    }

    pub(crate) fn copy_to(&self, counters: &LaneCounters) {
        let watched = lock(&self.0);
        let [ring_full, no_frame] = sum(&watched.sockets);
        let offsets = watched.offsets.unwrap_or_default();
        (counters.drop_rx_ring_full).raise_to(ring_full.saturating_add_signed(offsets[0]));
        (counters.drop_rx_no_frame).raise_to(no_frame.saturating_add_signed(offsets[1]));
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
