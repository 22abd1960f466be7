//! Decides for each send whether it leaves by a TX ring or by the kernel socket.

use std::{
    mem,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    flows::{Flows, Leasing},
    lease::{Circumstances, Path, Verdict},
    order::RingUse,
    pacing::Pacing,
    witnesses::{Outcome, Witness, Witnesses},
};
use crate::{
    host::drivers::XskMode,
    io::{
        device::Device,
        udp::socket::Report,
        xsk::{drops::RingDrops, fast_path::FastPath, mailbox::Mailbox, rings::TxRing},
    },
    packet::{cid::CidCodec, datagram::Transmit, headers::MAX_HEADERS_LEN, lease::Asker},
};

/// In copy mode, GSO is cheaper than the ring from this many datagrams on. For replies of 2, 3, 4
/// and 6 datagrams it does 0.99, 1.10, 1.15 and 1.24 times the work per CPU.
const LONG_TRAIN: usize = 3;
/// So it is in zero-copy mode, if the NIC does the segmenting and the checksums: on virtio_net,
/// 7,470 instructions per KB of a download against 8,670, in one round. This length is not tuned.
const LONG_TRAIN_FOR_HARDWARE: usize = 8;
const QUEUE_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// How AF_XDP sends.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tx {
    /// By the TX ring, except that long trains take the kernel socket's GSO in copy mode, and
    /// where the NIC segments them.
    #[default]
    Auto,
    /// By the TX ring wherever a flow has a lease. It is an error without AF_XDP.
    Xdp,
}

impl Tx {
    /// The smallest send that takes the kernel socket; `None` means never. Only the socket has
    /// departure times and segmentation offload.
    pub(crate) fn shortest_train(
        self,
        mode: XskMode,
        nic_segments: bool,
        pacing: Pacing,
    ) -> Option<usize> {
        match self {
            Self::Auto if pacing.max_rate.is_some() => Some(1),
            Self::Auto if mode == XskMode::Copy => Some(LONG_TRAIN),
            Self::Auto if nic_segments => Some(LONG_TRAIN_FOR_HARDWARE),
            _ => None,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Way {
    Ring(Path),
    Socket(OffRing),
}

/// Why a send does not take a TX ring.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum OffRing {
    /// The flow is not busy, or there is no room for it.
    NoLease,
    /// It is early in its flow's first run.
    Young,
    /// It is part of a run, which earns or renews a lease.
    Observed,
    Refused,
    Trains,
    /// A datagram does not fit a frame, as on a jumbo network.
    TooLong,
}

pub(super) enum Choice {
    /// The same way as the flow's last send, or that one has left.
    Now(Way),
    /// What is queued on the socket must leave first.
    AfterSocket(Way),
    /// Frames may wait for their first flush, if the worker was stalled.
    AfterRings(Way),
    /// Ask again once this ring has been flushed. It has earlier frames of the flow.
    AwaitRing(usize),
}

/// A lane's ties to AF_XDP, which last while rings come and go.
pub(crate) struct FastPathParts {
    pub(crate) mailbox: Arc<Mailbox>,
    pub(crate) fast_path: Arc<FastPath>,
    pub(crate) leasing: Leasing,
    pub(crate) drops: Arc<RingDrops>,
    pub(crate) tx: Tx,
}

impl FastPathParts {
    /// For the codec, see [`Leasing`].
    pub(crate) fn new(
        fast_path: &Arc<FastPath>,
        mailbox: Arc<Mailbox>,
        asker: Asker,
        codec: Option<CidCodec>,
        tx: Tx,
    ) -> Self {
        Self {
            mailbox,
            fast_path: fast_path.clone(),
            leasing: Leasing {
                terms: fast_path.terms,
                asker,
                steering: fast_path.steering.clone(),
                codec,
                refusals: Arc::default(),
            },
            drops: Arc::default(),
            tx,
        }
    }
}

pub(super) struct Router {
    pub(super) flows: Flows,
    pub(super) mailbox: Arc<Mailbox>,
    pub(super) drops: Arc<RingDrops>,
    witnesses: Witnesses,
    fast_path: Arc<FastPath>,
    next_queue_check: Instant,
    tx: Tx,
    /// The listener's address, unless that is a wildcard.
    source: Option<IpAddr>,
    /// The index of each TX ring's NIC.
    nics: Vec<u32>,
    ring_changes: u32,
    shortest_train: Option<usize>,
    /// The longest that fits a frame behind any headers.
    longest_datagram: usize,
    paths_seen: u32,
}

impl Router {
    pub(super) fn new(parts: FastPathParts, local: SocketAddr, now: Instant) -> Self {
        Self {
            flows: Flows::new(parts.leasing, local.port(), now),
            mailbox: parts.mailbox,
            drops: parts.drops,
            witnesses: Witnesses::default(),
            fast_path: parts.fast_path,
            next_queue_check: now,
            tx: parts.tx,
            source: Some(local.ip().to_canonical()).filter(|ip| !ip.is_unspecified()),
            nics: Vec::new(),
            ring_changes: 0,
            shortest_train: None,
            longest_datagram: 0,
            paths_seen: 0,
        }
    }

    pub(super) fn rings_changed(&mut self, rings: &[TxRing], pacing: Pacing) {
        self.nics = rings.iter().map(|ring| ring.interface).collect();
        self.ring_changes = self.ring_changes.wrapping_add(1);
        self.shortest_train = rings
            .iter()
            .filter_map(|ring| self.tx.shortest_train(ring.mode, ring.nic_segments, pacing))
            .min();
        let capacity = rings
            .iter()
            .map(|ring| usize::from(ring.frame_capacity()))
            .min();
        self.longest_datagram = capacity.map_or(0, |capacity| capacity - MAX_HEADERS_LEN);
    }

    pub(super) fn choose(&mut self, now: Instant, train: &Transmit<'_>, device: &Device) -> Choice {
        let (terms, no_lease) = (
            self.flows.leasing.terms,
            Choice::Now(Way::Socket(OffRing::NoLease)),
        );
        let Some(flow) = self.flows.find_or_admit(train.destination, train.contents) else {
            return no_lease;
        };
        let datagrams = train.datagram_count() as u32;
        flow.activity = flow.activity.saturating_add(datagrams);
        let source = train.source.map(|ip| ip.to_canonical());
        let source = source.filter(|ip| !ip.is_unspecified()).or(self.source);
        if self.nics.is_empty() || source.is_some_and(|ip| ip != flow.local.ip()) {
            return no_lease;
        }
        let is_too_long = train.segment_size() > self.longest_datagram;
        let is_long_train = (self.shortest_train).is_some_and(|len| datagrams as usize >= len);
        let circumstances = Circumstances {
            host: self.fast_path.host.changes(),
            rings: self.ring_changes,
            names_source: source.is_some(),
        };
        let is_drained = || device.socket().is_drained();
        let way = if (flow.order).stays_on_socket(is_too_long || is_long_train, now, is_drained) {
            Way::Socket(if is_too_long {
                OffRing::TooLong
            } else {
                OffRing::Trains
            })
        } else {
            match flow.lease.judge(terms, circumstances, now, datagrams) {
                Verdict::Granted(path) => Way::Ring(path),
                Verdict::Young => Way::Socket(OffRing::Young),
                Verdict::Observed => Way::Socket(OffRing::Observed),
                Verdict::Refused => Way::Socket(OffRing::Refused),
            }
        };
        let on_ring = match way {
            Way::Ring(Path { ring, .. }) => Some(RingUse {
                ring,
                frames: device.tx_rings()[ring].frames_given + u64::from(datagrams),
                at: now,
            }),
            Way::Socket(_) => None,
        };
        if let Some(last) = flow.order.on_ring
            && on_ring.is_none_or(|next| next.ring != last.ring)
            && let Some(ring) = device.tx_rings().get(last.ring)
            && last.is_pending(ring.frames_taken(), now)
        {
            return Choice::AwaitRing(last.ring);
        }
        match (mem::replace(&mut flow.order.on_ring, on_ring), on_ring) {
            (None, Some(_)) => Choice::AfterSocket(way),
            (Some(_), None) => Choice::AfterRings(way),
            _ => Choice::Now(way),
        }
    }

    /// For a send that is [`OffRing::Observed`]. Returns the mark to queue it with.
    pub(super) fn witness(&mut self, now: Instant, transmit: &Transmit<'_>) -> Option<u64> {
        let flow = self.flows.find(transmit.destination)?;
        let datagrams = transmit.datagram_count() as u32;
        (self.witnesses).add(now, transmit, flow.local, || {
            flow.lease.witness(now, datagrams)
        })
    }

    pub(super) fn awaits_reports(&self) -> bool {
        !self.witnesses.is_empty()
    }

    pub(super) fn read_reports(&mut self, now: Instant, device: &mut Device) {
        let (terms, devices) = (self.flows.leasing.terms, self.fast_path.host.devices());
        let settle = |flows: &mut Flows, witness: Witness, outcome: Outcome| {
            if let Some(flow) = flows.find(witness.peer) {
                flow.lease.report(terms, now, witness.run_number, outcome);
            }
        };
        device.read_reports(|report| {
            if let Some((witness, outcome)) = self.witnesses.hear(report, &devices, &self.nics) {
                settle(&mut self.flows, witness, outcome);
            }
            if let Report::Refused { peer, .. } = report
                && let Some(flow) = self.flows.find(peer)
            {
                flow.lease.lose_send(terms, now);
            }
        });
        (self.witnesses).expire(now, |witness, outcome| {
            settle(&mut self.flows, witness, outcome)
        });
    }

    /// For each flush. Returns whether the host's paths have changed since the last.
    pub(super) fn review(&mut self, now: Instant, device: &mut Device) -> bool {
        if self.flows.is_review_due(now) {
            // Those that came too late take room in the receive buffer.
            self.read_reports(now, device);
            self.flows.review(now, &self.fast_path.host.devices());
        }
        let paths = self.fast_path.host.changes().paths;
        mem::replace(&mut self.paths_seen, paths) != paths
    }

    /// The kernel announces no new queue, but its packets come by the kernel socket.
    pub(super) fn look_for_new_queues(&mut self, now: Instant) {
        if now >= self.next_queue_check {
            self.next_queue_check = now + QUEUE_CHECK_INTERVAL;
            self.fast_path.host.recheck_nics();
        }
    }
}
