//! Which worker has sockets on which address and queue, and where they are in the maps.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    sync::RwLock,
};

use crate::sync::{read_lock, write_lock};

/// Each socket costs memory, and a look at its ring in every turn of its worker. With 2 workers and
/// 2 queues, small requests do 1.25× the work per CPU after a migration, and 0.99× without one.
const MOST_SOCKETS_FOR_MIGRATION: u32 = 64;

/// The most addresses of one datapath.
pub(crate) const MAX_LISTENERS: usize = 8;

/// The most endpoints of the one call that have AF_XDP at a time.
pub(crate) const MAX_SEATS: u32 = 256;

/// An address that lanes receive on.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Listener {
    /// With the port that the kernel chose, if none was given.
    pub(crate) address: SocketAddr,
    pub(crate) dual_stack: bool,
    /// The worker that dials out from this port. All workers share any other.
    pub(crate) client_of: Option<u32>,
}

impl Listener {
    /// `[::]` also takes IPv4, unless that has a listener of its own on the same port.
    pub(crate) fn new(address: SocketAddr, all: &[SocketAddr]) -> Self {
        let has_ipv4_twin = |other: &SocketAddr| other.is_ipv4() && other.port() == address.port();
        let dual_stack = address.port() == 0 || !all.iter().any(has_ipv4_twin);
        Self {
            address,
            dual_stack,
            client_of: None,
        }
    }

    pub(crate) fn client(ip: IpAddr, worker: u32) -> Self {
        Self {
            client_of: Some(worker),
            ..Self::new((ip, 0).into(), &[])
        }
    }
}

/// One worker's share of one listener. Client ports count as one more listener, after the last,
/// and seats as the workers of yet another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct LaneId {
    pub(crate) listener: u32,
    pub(crate) worker: u32,
}

/// The queues of one NIC that have sockets.
#[derive(Debug, Clone, Copy)]
pub(crate) struct NicQueues<'a> {
    /// The NIC's place among ours.
    pub(crate) position: usize,
    /// The kernel's index for it.
    pub(crate) interface: u32,
    /// The NIC's number for each queue.
    pub(crate) numbers: &'a [u32],
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Topology {
    pub(crate) listeners: u32,
    pub(crate) has_clients: bool,
    pub(crate) workers: u32,
    /// Lanes that are lent to the process's endpoints of the one call, which come and go.
    pub(crate) seats: u32,
    /// How many have sockets: zero without AF_XDP. The methods take a queue's position among those.
    pub(crate) queues: u32,
}

impl Topology {
    /// All lanes, in the order of [`Self::lane_index`].
    pub(crate) fn lanes(self) -> impl Iterator<Item = LaneId> {
        let own = (0..self.seat(0).listener).flat_map(move |listener| {
            (0..self.workers).map(move |worker| LaneId { listener, worker })
        });
        own.chain((0..self.seats).map(move |number| self.seat(number)))
    }

    pub(crate) fn seat(self, number: u32) -> LaneId {
        LaneId {
            listener: self.listeners + u32::from(self.has_clients),
            worker: number,
        }
    }

    pub(crate) fn lane_count(self) -> u32 {
        self.lanes().count() as u32
    }

    /// Whether the lane has its flows to itself, as a client's port and a seat do.
    pub(crate) fn is_client(self, lane: LaneId) -> bool {
        lane.listener >= self.listeners
    }

    /// Such a lane cannot choose the queue that its packets arrive on.
    pub(crate) fn is_at_home(self, lane: LaneId, queue: u32) -> bool {
        self.is_client(lane) || self.reads_queue(lane.worker, queue)
    }

    /// Away from home, a lane has a socket for the connections that migrate to that queue.
    pub(crate) fn has_socket(self, lane: LaneId, queue: u32) -> bool {
        self.is_at_home(lane, queue)
            || self.listeners * self.workers * self.queues <= MOST_SOCKETS_FOR_MIGRATION
    }

    /// Also the lane's slot in `qp_sockets`.
    pub(crate) fn lane_index(self, lane: LaneId) -> u32 {
        lane.listener * self.workers + lane.worker
    }

    /// Queues are assigned to workers round-robin, as `homes.h` does too. With 4 queues and 2 workers,
    /// each worker reads two queues. With 2 queues and 4 workers, two workers share each queue.
    pub(crate) fn reads_queue(self, worker: u32, queue: u32) -> bool {
        let fewer = self.workers.min(self.queues);
        worker % fewer == queue % fewer
    }

    /// A worker sends on the first of the queues that it reads.
    pub(crate) fn sending_queue(self, worker: u32) -> u32 {
        worker % self.queues
    }
}

/// How many groups of workers read different queues. That depends on the NIC.
#[derive(Debug, Default)]
pub(crate) struct Groups {
    /// By the NIC's position.
    by_nic: RwLock<HashMap<usize, u32>>,
    /// By the index of each NIC, and of each device that rests on one.
    nics: RwLock<HashMap<u32, usize>>,
}

impl Groups {
    pub(crate) fn set(&self, nic: usize, groups: u32) {
        write_lock(&self.by_nic).insert(nic, groups);
    }

    pub(crate) fn set_devices(&self, nics: HashMap<u32, usize>) {
        *write_lock(&self.nics) = nics;
    }

    /// For packets that arrive on this device.
    pub(crate) fn on(&self, device: u32) -> u32 {
        let nic = read_lock(&self.nics).get(&device).copied();
        (nic.and_then(|nic| read_lock(&self.by_nic).get(&nic).copied())).unwrap_or(1)
    }
}

/// The nearest worker that reads the same queues as `reader`. The twin of `move_to_queue` in `homes.h`.
pub(crate) fn move_to_group(worker: u32, reader: u32, workers: u32, groups: u32) -> u32 {
    match worker - worker % groups + reader % groups {
        moved if moved < workers => moved,
        moved => moved - groups,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_queue_has_a_reader_and_every_worker_a_queue_and_the_load_is_even() {
        for (workers, queues) in (1..10).flat_map(|w| (1..10).map(move |q| (w, q))) {
            let topology = Topology {
                listeners: 1,
                workers,
                queues,
                ..Topology::default()
            };
            for queue in 0..queues {
                let readers = (0..workers)
                    .filter(|&w| topology.reads_queue(w, queue))
                    .count() as u32;
                assert!(((workers / queues).max(1)..=workers.div_ceil(queues)).contains(&readers));
            }
            for worker in 0..workers {
                assert!(topology.reads_queue(worker, topology.sending_queue(worker)));
            }
        }
    }
}
