//! Reads the counters of a datapath, from any thread.

use std::{
    fmt,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use serde::Serialize;

use super::builder::Backend;
use crate::{
    bpf::{filter::Losses, steering::Steering},
    error::Error,
    fallback::{Fallback, FallbackKind, Fallbacks},
    host::{
        clock::{ThreadClock, process_cpu_time},
        drivers::XskMode,
    },
    io::xsk::{
        drops::RingDrops,
        nics::NicList,
        queue::{Queue, QueueList},
    },
    lane::{flows::Refusals, parts::LaneParts},
    packet::{
        counters::{Counters, LaneCounters, QueueGauges},
        lease::{KernelFlow, NoLease},
    },
    sync::lock,
};

/// All counters of a datapath. They start at zero, also after a takeover. [`counters`](mod@crate::counters)
/// has their meanings, and `quicpath stats --explain` prints those.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// The back end that carries packets now. It changes when AF_XDP is lost or no client can reach
    /// it, and when it returns. It is io_uring only while every kernel socket has a ring.
    pub backend: Backend,
    /// Whether every AF_XDP socket is in zero-copy mode now.
    pub zero_copy: bool,
    /// The outcomes of the BPF programs: each run ends in exactly one. Empty if none is loaded.
    pub steering: Counters,
    /// What each worker received, sent and dropped.
    pub workers: Vec<Counters>,
    /// Where the frames of each queue's UMEM are, by the queue's number. Empty without AF_XDP, and all
    /// zeros for a queue that RSS does not use. With several NICs, one's queues follow another's.
    pub queues: Vec<Counters>,
}

/// Reads a datapath's counters from any thread. It keeps no socket or program alive.
#[derive(Clone)]
pub struct Monitor {
    pub(crate) workers: u32,
    /// Each worker's. They follow no thread if the program brings its own.
    pub(crate) clocks: Arc<[Arc<ThreadClock>]>,
    pub(crate) started: Instant,
    /// Where AF_XDP is, or is wanted.
    pub(crate) nics: NicList,
    pub(crate) lanes: Arc<[LaneProbe]>,
    /// A seat has none. The programs may then count for another datapath's workers.
    pub(crate) has_own_workers: bool,
    pub(crate) steering: Weak<Steering>,
    /// What drives the kernel sockets.
    pub(crate) without_xdp: Backend,
    pub(crate) fallbacks: Fallbacks,
}

/// One lane's counters, and those that the kernel keeps for it.
pub(crate) struct LaneProbe {
    pub(crate) worker: u32,
    pub(crate) counters: Arc<LaneCounters>,
    pub(crate) losses: Losses,
    pub(crate) ring_drops: Option<Arc<RingDrops>>,
    pub(crate) refusals: Option<Arc<Refusals>>,
}

impl LaneProbe {
    pub(super) fn new(worker: u32, lane: &LaneParts) -> Self {
        Self {
            worker,
            counters: lane.counters.clone(),
            losses: Losses::from_now(&lane.socket.udp, lane.steering.as_ref()),
            ring_drops: lane.fast_path.as_ref().map(|xdp| xdp.drops.clone()),
            refusals: (lane.fast_path.as_ref()).map(|xdp| xdp.leasing.refusals.clone()),
        }
    }
}

/// A worker's is `None` if the program brings its own threads.
#[derive(Serialize)]
pub(super) struct CpuTime {
    pub(super) process_seconds: Option<f64>,
    pub(super) worker_seconds: Vec<Option<f64>>,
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
            for (worker, counters) in (0..)
                .zip(&mut stats.workers)
                .filter(|_| self.has_own_workers)
            {
                *counters += steering.steered_to(worker)?;
            }
        }
        for lane in self.lanes.iter() {
            lane.counters.drop_rx_socket.raise_to(lane.losses.count());
            if let Some(drops) = &lane.ring_drops {
                drops.copy_to(&lane.counters);
            }
            stats.workers[lane.worker as usize] += lane.counters.read();
        }
        (stats.backend, stats.zero_copy) = self.carrier();
        for nic in &self.nics.queues {
            let first = stats.queues.len();
            for queue in bound(nic) {
                let unused = QueueGauges::default().read();
                stats.queues.resize(first + queue.number as usize, unused);
                stats.queues.push(queue.gauges().read());
            }
        }
        Ok(stats)
    }

    /// The back end that carries packets now, and whether it does so in zero-copy mode.
    pub(super) fn carrier(&self) -> (Backend, bool) {
        let queues = Vec::from_iter(self.nics.queues.iter().flat_map(bound));
        if queues.is_empty() || self.fallbacks.leave_xdp_idle() {
            if self.fallbacks.holds(FallbackKind::Uring) {
                return (Backend::Udp, false);
            }
            return (self.without_xdp, false);
        }
        let zero_copy = queues.iter().all(|queue| queue.mode == XskMode::ZeroCopy);
        (Backend::Xdp, zero_copy)
    }

    pub(super) fn cpu_time(&self) -> CpuTime {
        let seconds = |time: Option<Duration>| time.as_ref().map(Duration::as_secs_f64);
        CpuTime {
            process_seconds: seconds(process_cpu_time()),
            worker_seconds: self
                .clocks
                .iter()
                .map(|it| seconds(it.cpu_time()))
                .collect(),
        }
    }

    /// Busy flows that AF_XDP leaves to the kernel, and why. Each worker names up to 32 for each
    /// address, as of at most a quarter of a [lease](crate::Builder::lease) ago while it is busy.
    pub fn kernel_flows(&self) -> Vec<KernelFlow> {
        let lanes = self.lanes.iter().filter_map(|lane| lane.refusals.as_ref());
        // Without its program XDP sees no flow, and the fallback says why.
        let is_aside = (self.fallbacks().iter()).any(|it| it.kind == FallbackKind::Bulk);
        let is_news = |flow: &KernelFlow| !is_aside || flow.reason != NoLease::Unseen;
        let flows = lanes.flat_map(|refusals| refusals.current());
        flows.filter(is_news).collect()
    }

    /// The interfaces on which AF_XDP serves or is wanted: those that were named, or else the NICs
    /// that were chosen.
    pub fn interfaces(&self) -> Vec<String> {
        lock(&self.nics.names).clone()
    }

    /// What the datapath does without at this moment. Each is also logged as a warning when it begins.
    pub fn fallbacks(&self) -> Vec<Fallback> {
        self.fallbacks.all()
    }
}

fn bound(queues: &QueueList) -> Vec<Arc<Queue>> {
    lock(queues).iter().map_while(Weak::upgrade).collect()
}

impl fmt::Debug for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Monitor").finish_non_exhaustive()
    }
}
