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
        let before = [
            counters.drop_rx_ring_full.get(),
            counters.drop_rx_no_frame.get(),
        ];
        *lock(&self.0) = Watched { sockets, before };
    }

    pub(crate) fn copy_to(&self, counters: &LaneCounters) {
        let watched = lock(&self.0);
        let [mut ring_full, mut no_frame] = watched.before;
        for drops in watched
            .sockets
            .iter()
            .filter_map(Weak::upgrade)
            .flat_map(sys::xsk_drops)
        {
            ring_full += drops.ring_full;
            no_frame += drops.no_frame;
        }
        counters.drop_rx_ring_full.raise_to(ring_full);
        counters.drop_rx_no_frame.raise_to(no_frame);
    }
}
