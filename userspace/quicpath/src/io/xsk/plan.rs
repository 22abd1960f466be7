//! Which AF_XDP sockets each queue is to have, and how much memory they take.

use super::layout::{FrameSize, Layout, Users};
use crate::{
    host::{
        drivers::{Driver, XskMode},
        nic::Nic,
    },
    packet::topology::{LaneId, NicQueues, Topology},
};

/// For a driver that does not tell the length of its receive ring.
const LONG_DRIVER_RING: u32 = 4096;

#[derive(Clone, Copy)]
pub(crate) struct Plan<'a> {
    pub(crate) nic: &'a Nic,
    pub(crate) topology: Topology,
    /// As many as the topology has.
    pub(crate) queues: NicQueues<'a>,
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
        self.topology.sending_queue(lane.worker) == queue
            && self.queues.numbers[queue as usize] < self.nic.sending_queues()
    }

    pub(super) fn layout(self, queue: u32) -> Layout {
        let count = |is_counted: &dyn Fn(LaneId) -> bool| {
            self.lanes(queue).filter(|&lane| is_counted(lane)).count() as u32
        };
        let (driver_frames, withheld_completions) = match self.mode {
            XskMode::ZeroCopy => (
                self.nic.rings.len.unwrap_or(LONG_DRIVER_RING),
                Driver::named(&self.nic.driver).withheld_completions,
            ),
            XskMode::Copy => (0, 0),
        };
        let users = Users {
            readers: count(&|lane| self.topology.is_at_home(lane, queue)),
            visitors: count(&|lane| !self.topology.is_at_home(lane, queue)),
            senders: count(&|lane| self.sends_on(lane, queue)),
            driver_frames,
            withheld_completions,
        };
        Layout::new(users, self.topology.queues, self.frame_size)
    }
}
