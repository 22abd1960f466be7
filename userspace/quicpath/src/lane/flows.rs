//! Which flows are busy enough for leases. Short and sparse ones cost only a count.

use std::{
    collections::{HashMap, hash_map::Entry},
    hash::{Hash, Hasher},
    net::{IpAddr, SocketAddr},
    num::NonZeroUsize,
    sync::{Arc, Mutex},
    time::Instant,
};

use lru::{DefaultHasher, LruCache};

use super::{
    lease::Lease,
    order::{ReadOrder, SendOrder},
};
use crate::{
    bpf::steering::Steering,
    host::devices::Devices,
    packet::{
        cid::{CidCodec, Claim, has_short_header},
        datagram::RecvMeta,
        lease::{Asker, Direction, KernelFlow, MAX_FLOWS, NoLease, Terms},
    },
    sync::lock,
};

/// A flow that sends this many datagrams in a term is busy, and it stays so with half as many.
const BUSY: u32 = 8;
const REVIEWS_PER_TERM: u32 = 4;
/// For each lane and review: how many flows are named, and how many are looked up in the kernel.
const MOST_NAMED: usize = 32;
const MOST_LOOKED_UP: usize = 128;

/// Removals leave marks in a hash table, which hashbrown clears by doubling it, unless it is at most
/// half full. 28,000 peers keep 65,536 buckets under half full, so a full table never doubles.
const MAX_PEERS: NonZeroUsize = NonZeroUsize::new(28_000).unwrap();

/// Hashes as two numbers, where `SocketAddr` takes a call for each of its fields.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct PeerKey(pub(super) SocketAddr);

impl Hash for PeerKey {
    #[inline]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write_u128(match self.0.ip() {
            IpAddr::V4(ip) => ip.to_bits().into(),
            IpAddr::V6(ip) => ip.to_bits(),
        });
        hasher.write_u16(self.0.port());
    }
}

/// A bounded table whose memory grows with use.
pub(super) fn peer_table<T>() -> LruCache<PeerKey, T> {
    let mut table = LruCache::unbounded();
    table.resize(MAX_PEERS);
    table
}

/// What a lane needs to ask for leases.
#[derive(Clone)]
pub(crate) struct Leasing {
    pub(crate) terms: Terms,
    pub(crate) asker: Asker,
    pub(crate) steering: Arc<Steering>,
    /// If only datagrams with one of our IDs count, which a forged source does not have.
    pub(crate) codec: Option<CidCodec>,
    pub(crate) refusals: Arc<Refusals>,
}

/// Some of a lane's flows that have no lease, and until when that is worth telling.
#[derive(Default)]
pub(crate) struct Refusals(Mutex<Option<(Instant, Vec<KernelFlow>)>>);

impl Refusals {
    pub(crate) fn current(&self) -> Vec<KernelFlow> {
        let mut latest = lock(&self.0).clone();
        (latest.take_if(|(until, _)| Instant::now() < *until))
            .map_or(Vec::new(), |(_, flows)| flows)
    }
}

pub(super) struct Flow {
    /// The address that the peer sends to.
    pub(super) local: SocketAddr,
    /// The interface that the kernel socket last had it from.
    device: u32,
    pub(super) lease: Lease,
    pub(super) order: SendOrder,
    /// Datagrams in this term, without those from the RX rings.
    pub(super) activity: u32,
    /// By the kernel socket, since the kernel was last asked why.
    heard: u32,
    /// Whether the kernel socket has had it in this term: at its own address, and at another.
    is_heard_at: [bool; 2],
    memo: u64,
    inbound_refusal: Option<NoLease>,
}

struct Candidate {
    local: IpAddr,
    since: Instant,
    heard: u32,
}

pub(super) struct Flows {
    pub(super) leasing: Leasing,
    pub(super) read_order: ReadOrder,
    port: u16,
    /// Never pushed out by others. The BPF programs have each one too.
    busy: HashMap<PeerKey, Flow, DefaultHasher>,
    candidates: LruCache<PeerKey, Candidate>,
    /// Some of those that found the table full since the last review.
    left_out: Vec<SocketAddr>,
    next_review: Instant,
    next_sweep: Instant,
}

impl Flows {
    pub(super) fn new(leasing: Leasing, port: u16, now: Instant) -> Self {
        Self {
            read_order: ReadOrder::new(leasing.terms, now),
            leasing,
            port,
            busy: HashMap::default(),
            candidates: peer_table(),
            left_out: Vec::new(),
            next_review: now,
            next_sweep: now,
        }
    }

    /// For a batch that came by the kernel socket.
    pub(super) fn hear(&mut self, now: Instant, meta: &RecvMeta, batch: &[u8]) {
        let (peer, datagrams) = (PeerKey(meta.source), meta.datagram_count() as u32);
        if let Some(flow) = self.busy.get_mut(&peer) {
            let is_elsewhere =
                meta.destination.map(|ip| ip.to_canonical()) != Some(flow.local.ip());
            flow.is_heard_at[usize::from(is_elsewhere)] = true;
            if !is_elsewhere {
                flow.device = meta.device;
                flow.heard = flow.heard.saturating_add(datagrams);
                flow.activity = flow.activity.saturating_add(datagrams);
            }
            return;
        }
        let is_ours = |codec: &CidCodec| matches!(codec.claim(batch), Claim::Worker(_));
        let Some(local) = meta.destination.filter(|_| {
            has_short_header(batch) && can_be_leased(meta) && self.leasing.codec.iter().all(is_ours)
        }) else {
            return;
        };
        let new = || Candidate {
            local: local.to_canonical(),
            since: now,
            heard: 0,
        };
        let candidate = self.candidates.get_or_insert_mut(peer, new);
        if now >= candidate.since + self.leasing.terms.len {
            *candidate = new();
        }
        candidate.heard = candidate.heard.saturating_add(datagrams);
    }

    /// For a send. A flow becomes busy only here, so the QUIC stack must have answered it, and with
    /// more than the long header that any forged source can draw.
    pub(super) fn find_or_admit(&mut self, peer: SocketAddr, answer: &[u8]) -> Option<&mut Flow> {
        let (key, is_full) = (PeerKey(peer), self.busy.len() >= MAX_FLOWS);
        let entry = match self.busy.entry(key) {
            Entry::Occupied(known) => return Some(known.into_mut()),
            Entry::Vacant(entry) => entry,
        };
        (self.candidates.peek(&key)).filter(|it| it.heard >= BUSY && has_short_header(answer))?;
        let local = SocketAddr::new(self.candidates.pop(&key)?.local, self.port);
        if is_full || !(self.leasing.steering).add_flow(peer, local, self.leasing.asker) {
            self.left_out.truncate(MOST_NAMED / 2 - 1);
            self.left_out.push(peer);
            return None;
        }
        Some(entry.insert(Flow {
            local,
            device: 0,
            lease: Lease::new(self.leasing.terms),
            order: SendOrder::default(),
            activity: BUSY,
            heard: 0,
            is_heard_at: [true, false],
            memo: 0,
            inbound_refusal: None,
        }))
    }

    pub(super) fn find(&mut self, peer: SocketAddr) -> Option<&mut Flow> {
        self.busy.get_mut(&PeerKey(peer))
    }

    pub(super) fn is_review_due(&self, now: Instant) -> bool {
        now >= self.next_review
    }

    /// Forgets the flows that have gone quiet or moved, and tells which have no lease.
    pub(super) fn review(&mut self, now: Instant, devices: &Devices) {
        let Leasing {
            steering, asker, ..
        } = &self.leasing;
        let term = self.leasing.terms.len;
        self.next_review = now + term / REVIEWS_PER_TERM;
        if now >= self.next_sweep {
            self.next_sweep = now + term;
            self.busy.retain(|peer, flow| {
                // A live flow is heard in each term, if only to renew its lease.
                let has_moved = std::mem::take(&mut flow.is_heard_at) == [false, true];
                let stays = flow.activity >= BUSY / 2 && !has_moved;
                // A busy flow may pause for a term.
                flow.activity = if flow.activity > BUSY { BUSY / 2 } else { 0 };
                if !stays {
                    steering.remove_flow(peer.0, flow.local, *asker);
                }
                stays
            });
        }
        let (mut named, mut looked_up) = (Vec::new(), 0);
        let mut name = |peer: SocketAddr, interface, direction, reason: Option<NoLease>| {
            let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
            let reason = reason.filter(|_| named.len() < MOST_NAMED);
            named.extend(reason.map(|reason| KernelFlow {
                peer,
                interface,
                direction,
                reason,
            }));
        };
        for peer in self.left_out.drain(..) {
            name(peer, 0, Direction::In, Some(NoLease::TableFull));
            name(peer, 0, Direction::Out, Some(NoLease::TableFull));
        }
        for (&PeerKey(peer), flow) in &mut self.busy {
            let is_due = flow.heard >= BUSY || flow.inbound_refusal.is_some();
            if is_due && looked_up < MOST_LOOKED_UP {
                looked_up += 1;
                let is_heard = std::mem::take(&mut flow.heard) > 0;
                if is_heard && asker.seat_cookie.is_some() {
                    // Another socket of its `SO_REUSEPORT` group may have had the flow meanwhile.
                    steering.add_flow(peer, flow.local, *asker);
                }
                let nics = devices.get(flow.device).map_or(0, |device| device.nics);
                let why = || steering.why_no_lease(peer, flow.local, term, &mut flow.memo);
                flow.inbound_refusal =
                    (is_heard.then(|| devices.inbound_refusal(nics).or_else(why))).flatten();
            }
            name(peer, flow.device, Direction::In, flow.inbound_refusal);
            name(peer, flow.device, Direction::Out, flow.lease.refusal);
        }
        *lock(&self.leasing.refusals.0) = Some((now + 2 * term, named));
    }
}

/// The programs may outlive the lane, and its seat may go to another endpoint.
impl Drop for Flows {
    fn drop(&mut self) {
        for (peer, flow) in &self.busy {
            (self.leasing.steering).remove_flow(peer.0, flow.local, self.leasing.asker);
        }
    }
}

/// Only the kernel knows the scope of a link-local address.
fn can_be_leased(meta: &RecvMeta) -> bool {
    let is_scoped = |ip| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    !(meta.is_from_this_host()
        || is_scoped(meta.source.ip())
        || meta.destination.is_some_and(is_scoped))
}

#[cfg(all(test, feature = "xdp"))]
mod tests {
    use std::{net::Ipv4Addr, time::Duration};

    use quicpath_lab::{Lab, Profile, SERVER_V4};

    use super::*;
    use crate::{
        io::xsk::fast_path::FastPath,
        packet::{
            cid::tests::{long_packet, short_packet},
            topology::Topology,
        },
    };

    const TERM: Duration = Duration::from_secs(4);

    fn with_flows(test: impl FnOnce(Flows, &[u8], Instant)) {
        let (lab, codec) = (Lab::new(Profile::Veth).unwrap(), CidCodec::random(1, 1));
        let _there = lab.server.enter().unwrap();
        let topology = Topology {
            listeners: 1,
            workers: 1,
            ..Topology::default()
        };
        let (xdp, now) = (
            FastPath::for_test(topology, &[], &codec, TERM),
            Instant::now(),
        );
        let leasing = Leasing {
            terms: xdp.fast_path.terms,
            asker: Asker::worker(0, 0),
            steering: xdp.fast_path.steering.clone(),
            codec: Some(codec),
            refusals: Arc::default(),
        };
        test(Flows::new(leasing, 4433, now), &codec.issue(0), now);
    }

    fn peer(number: usize) -> SocketAddr {
        (Ipv4Addr::from_bits(0xc612_0000 + number as u32), 5000).into()
    }

    /// Returns whether the flow is busy once it has been answered.
    fn exchange(flows: &mut Flows, now: Instant, number: usize, packet: &[u8], count: u32) -> bool {
        let meta = RecvMeta {
            source: peer(number),
            destination: Some(SERVER_V4.into()),
            device: 0,
            ecn: None,
            len: packet.len() * count as usize,
            stride: packet.len(),
        };
        flows.hear(now, &meta, packet);
        flows.find_or_admit(meta.source, packet).is_some()
    }

    #[test]
    fn only_a_busy_flow_with_one_of_our_ids_is_admitted() {
        with_flows(|mut flows, id, now| {
            let mut exchange =
                |at, packet: &[u8], count| exchange(&mut flows, at, 0, packet, count);
            assert!(!exchange(now, &short_packet(&[7; 12]), 60));
            assert!(!exchange(now, &long_packet(id), 60));
            assert!(!exchange(now, &short_packet(id), BUSY - 1));
            assert!(!exchange(now + TERM, &short_packet(id), BUSY - 1));
            assert!(exchange(now + TERM, &short_packet(id), 1));
        });
    }

    #[test]
    fn a_peer_that_turns_to_another_of_our_addresses_is_admitted_anew() {
        with_flows(|mut flows, id, now| {
            let (packet, other) = (short_packet(id), IpAddr::from([10, 77, 0, 9]));
            assert!(exchange(&mut flows, now, 0, &packet, BUSY));
            let meta = RecvMeta {
                source: peer(0),
                destination: Some(other),
                len: BUSY as usize,
                ..RecvMeta::default()
            };
            for term in 0..2 {
                flows.find(peer(0)).unwrap().activity = BUSY;
                flows.hear(now, &meta, &packet);
                flows.review(now + term * TERM, &Devices::default());
            }
            flows.hear(now, &meta, &packet);
            assert_eq!(
                flows.find_or_admit(peer(0), &packet).unwrap().local.ip(),
                other
            );
        });
    }

    #[test]
    fn ten_times_too_many_flows_push_none_out_and_quiet_ones_make_room() {
        with_flows(|mut flows, id, now| {
            let packet = short_packet(id);
            for number in 0..10 * MAX_FLOWS {
                let is_admitted = exchange(&mut flows, now, number, &packet, BUSY);
                assert_eq!(is_admitted, number < MAX_FLOWS);
            }
            flows.review(now, &Devices::default());
            let named = flows.leasing.refusals.current();
            assert_eq!(named.len(), MOST_NAMED);
            assert!(named.iter().all(|flow| flow.reason == NoLease::TableFull));

            assert!(exchange(&mut flows, now, 0, &packet, BUSY));
            flows.review(now + TERM, &Devices::default());
            assert!(flows.find(peer(0)).is_some());
            let newcomers = (MAX_FLOWS..2 * MAX_FLOWS)
                .filter(|&number| exchange(&mut flows, now + TERM, number, &packet, BUSY));
            assert_eq!(newcomers.count(), MAX_FLOWS - 1);
        });
    }

    #[test]
    fn the_peer_that_was_heard_longest_ago_is_forgotten() {
        let address = |port| PeerKey(([10, 0, 0, 2], port).into());
        let mut peers = peer_table();
        for port in 0..=u16::MAX {
            peers.get_or_insert_mut(address(port), || ());
        }
        assert_eq!(peers.len(), MAX_PEERS.get());
        assert!(!peers.contains(&address(0)));
        assert!(peers.contains(&address(u16::MAX)));
    }

    #[test]
    fn a_full_table_does_not_grow_however_many_peers_come_and_go() {
        let (mut peers, mut rng) = (peer_table(), fastrand::Rng::with_seed(1));
        let mut hear = |tables: usize| {
            for _ in 0..tables * MAX_PEERS.get() {
                peers.get_or_insert_mut(
                    PeerKey((rng.u128(..).to_be_bytes(), rng.u16(..)).into()),
                    || 0u64,
                );
            }
        };
        hear(3);
        assert_eq!(allocation_counter::measure(|| hear(100)).bytes_current, 0);
    }
}
