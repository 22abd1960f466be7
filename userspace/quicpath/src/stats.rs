//! Counters, and reading them from any thread.

use std::{
    fmt,
    os::fd::OwnedFd,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use serde::{Serialize, Serializer};

use crate::{
    Error,
    fast_path::QueueList,
    lock,
    steer::{Losses, Steering},
    sys,
};

/// Written only under its lane's lock, so adding needs no atomic instruction.
#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    pub(crate) fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Relaxed);
    }

    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    /// For the kernel's own counts, which readers copy here so that they outlast the socket.
    fn raise_to(&self, total: u64) {
        self.0.fetch_max(total, Relaxed);
    }
}

macro_rules! lane_counters {
    ($($name:ident,)*) => {
        /// `docs/counters.md` says what each one counts. No two lanes share a cache line.
        #[derive(Default)]
        #[repr(align(128))]
        pub(crate) struct LaneCounters {
            $(pub(crate) $name: Counter,)*
            xsks: Mutex<XskProbe>,
        }

        impl LaneCounters {
            fn named(&self) -> impl IntoIterator<Item = (&'static str, u64)> {
                [$((stringify!($name), self.$name.get()),)*]
            }
        }
    };
}

lane_counters! {
    rx_xsk,
    rx_socket,
    strays_forwarded,
    strays_received,
    to_older_process,
    tx_ring,
    tx_ring_kicks,
    tx_socket,
    tx_socket_trains,
    tx_socket_batches,
    tx_blocked,
    tx_over_rate,
    tx_rescued,
    tx_unsegmented,
    off_ring_trains,
    off_ring_peer,
    off_ring_no_next_hop,
    off_ring_other_route,
    busy_polls,
    naps,
    uring_enters,
    uring_receives_armed,
    drop_rx_ring_full,
    drop_rx_no_frame,
    drop_rx_socket,
    drop_rx_malformed,
    drop_rx_mapped_source,
    drop_rx_denied,
    drop_stray,
    drop_to_other_process,
    drop_from_newer_process,
    drop_tx_too_long,
    drop_tx_refused,
    drop_tx_device,
    drop_rings_replaced,
    drop_capture,
}

#[derive(Default)]
struct XskProbe {
    sockets: Vec<Weak<OwnedFd>>,
    /// The two counters, when these sockets took the place of others.
    drops_before: [u64; 2],
}

impl LaneCounters {
    /// Call it while the earlier sockets are still open, to keep their last counts.
    pub(crate) fn watch_xsks(&self, sockets: Vec<Weak<OwnedFd>>) {
        self.copy_xsk_drops();
        *lock(&self.xsks) = XskProbe {
            sockets,
            drops_before: [self.drop_rx_ring_full.get(), self.drop_rx_no_frame.get()],
        };
    }

    fn copy_xsk_drops(&self) {
        let probe = lock(&self.xsks);
        let [mut ring_full, mut no_frame] = probe.drops_before;
        for drops in probe
            .sockets
            .iter()
            .filter_map(Weak::upgrade)
            .flat_map(sys::xsk_drops)
        {
            ring_full += drops.ring_full;
            no_frame += drops.no_frame;
        }
        self.drop_rx_ring_full.raise_to(ring_full);
        self.drop_rx_no_frame.raise_to(no_frame);
    }
}

/// Named values in a fixed order. Later releases may add names.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Counters(Vec<(&'static str, u64)>);

impl Counters {
    /// The value with this name, if there is one.
    pub fn get(&self, name: &str) -> Option<u64> {
        self.iter()
            .find_map(|(known, value)| (known == name).then_some(value))
    }

    /// Every name with its value.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> + '_ {
        self.0.iter().copied()
    }

    pub(crate) fn add(&mut self, values: impl IntoIterator<Item = (&'static str, u64)>) {
        for (name, amount) in values {
            match self.0.iter_mut().find(|(known, _)| *known == name) {
                Some((_, value)) => *value += amount,
                None => self.0.push((name, amount)),
            }
        }
    }
}

impl Serialize for Counters {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

/// All counters of a datapath.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// The outcomes of the BPF programs. Empty if none is loaded.
    pub steering: Counters,
    /// What each worker received, sent and dropped.
    pub workers: Vec<Counters>,
    /// Where the frames of each queue's UMEM are. Empty without AF_XDP.
    pub queues: Vec<Counters>,
}

/// Reads a datapath's counters from any thread. It keeps no socket or program alive.
#[derive(Clone)]
pub struct Monitor {
    pub(crate) workers: u32,
    pub(crate) lanes: Arc<[LaneProbe]>,
    pub(crate) queues: QueueList,
    pub(crate) steering: Weak<Steering>,
}

pub(crate) struct LaneProbe {
    pub(crate) worker: u32,
    pub(crate) counters: Arc<LaneCounters>,
    pub(crate) losses: Losses,
}

impl Monitor {
    /// The current values. Once the datapath is gone, only the workers' last ones remain.
    pub fn stats(&self) -> Result<Stats, Error> {
        let mut stats = Stats::default();
        stats
            .workers
            .resize(self.workers as usize, Counters::default());
        if let Some(steering) = self.steering.upgrade() {
            stats.steering = steering.outcomes()?;
            for (worker, counters) in (0..).zip(&mut stats.workers) {
                counters.add(steering.steered_to(worker)?);
            }
        }
        for lane in self.lanes.iter() {
            lane.copy_kernel_drops();
            stats.workers[lane.worker as usize].add(lane.counters.named());
        }
        stats.queues = (lock(&self.queues).iter().map_while(Weak::upgrade))
            .map(|queue| Counters(queue.gauges().into()))
            .collect();
        Ok(stats)
    }
}

impl fmt::Debug for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Monitor").finish_non_exhaustive()
    }
}

impl LaneProbe {
    fn copy_kernel_drops(&self) {
        let counters = &self.counters;
        counters.drop_rx_socket.raise_to(self.losses.count());
        counters.copy_xsk_drops();
    }
}
