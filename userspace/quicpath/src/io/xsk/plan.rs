//! Which AF_XDP sockets each queue is to have, and how much memory they take.

use super::layout::{FrameSize, Layout};
use crate::{
    host::{drivers::XskMode, nic::Nic},
    packet::topology::{LaneId, Topology},
};

/// For a driver that does not tell the length of its receive ring.
const LONG_DRIVER_RING: u32 = 4096;

#[derive(Clone, Copy)]
pub(crate) struct Plan<'a> {
    pub(crate) nic: &'a Nic,
    pub(crate) topology: Topology,
    /// Each worker's.
    pub(crate) cpus: &'a [usize],
    pub(crate) frame_size: FrameSize,
    pub(crate) mode: XskMode,
    pub(crate) busy_poll: bool,
}

impl Plan<'_> {
    /// What all UMEMs together count against the limit on locked memory.
    pub(crate) fn locked_bytes(self) -> u64 {
        let layouts = (0..self.topology.queues).map(|id| self.layout(id));
        layouts
            .map(|layout| {
                u64::from(layout.rx_frames + layout.tx_frames) * u64::from(self.frame_size.0)
            })
            .sum()
    }

    pub(super) fn lanes(self, queue: u32) -> impl Iterator<Item = LaneId> {
        let topology = self.topology;
        topology
            .lanes()
            .filter(move |lane| topology.has_socket(*lane, queue))
    }

    /// The kernel never drains the TX ring of a queue that only receives.
    pub(super) fn sends_on(self, lane: LaneId, queue: u32) -> bool {
        self.topology.sending_queue(lane.worker) == queue && queue < self.nic.sending_queues()
    }

    pub(super) fn layout(self, queue: u32) -> Layout {
        let sends_here = |lane: &LaneId| self.sends_on(*lane, queue);
        let (sockets, senders) = (
            self.lanes(queue).count(),
            self.lanes(queue).filter(sends_here).count(),
        );
        let driver_frames = match self.mode {
            XskMode::ZeroCopy => self.nic.ring_len().unwrap_or(LONG_DRIVER_RING),
            XskMode::Copy => 0,
        };
        Layout::new(sockets as u32, senders as u32, driver_frames)
    }
}
