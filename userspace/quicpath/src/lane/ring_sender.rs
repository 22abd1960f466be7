//! Puts datagrams on the TX ring, for the peers that may be served that way.

use std::{
    collections::VecDeque,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use quinn::udp::Transmit;

use super::peers::{Peers, Reason, Way};
use crate::{
    capture::Capture,
    kernel::{MAX_SEGMENTS, datagram_count, segment_size},
    route::{Query, Resolver, Routes},
    stats::LaneCounters,
    wire::{Headers, NextHop},
    xsk::TxRing,
};

const MAX_RESCUED: usize = 64;
/// By then the peer has sent its packet again.
const RESCUE_PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct RingSender {
    pub(super) peers: Peers,
    ring: TxRing,
    resolver: Arc<Resolver>,
    /// The listener's address, unless that is a wildcard.
    source: Option<IpAddr>,
    port: u16,
    /// From how many datagrams on a send is left to the kernel socket, if from any.
    shortest_train: Option<usize>,
    /// What the firewall refused, waiting for a next hop.
    rescued: VecDeque<Rescued>,
    epoch_seen: u64,
    capture: Option<Arc<Capture>>,
}

struct Rescued {
    header: Transmit<'static>,
    contents: Vec<u8>,
    deadline: Instant,
}

impl Rescued {
    fn transmit(&self) -> Transmit<'_> {
        Transmit {
            contents: &self.contents,
            ..self.header
        }
    }
}

impl RingSender {
    pub(super) fn new(
        ring: TxRing,
        resolver: Arc<Resolver>,
        local: SocketAddr,
        shortest_train: Option<usize>,
        capture: Option<Arc<Capture>>,
    ) -> Self {
        Self {
            peers: Peers::new(),
            ring,
            resolver,
            source: Some(local.ip()).filter(|ip| !ip.to_canonical().is_unspecified()),
            port: local.port(),
            shortest_train,
            rescued: VecDeque::new(),
            epoch_seen: 0,
            capture,
        }
    }

    /// The way for this transmit, and whether the peer's last one took the other.
    pub(super) fn choose(
        &mut self,
        transmit: &Transmit<'_>,
        now: Instant,
        socket_is_drained: impl FnOnce() -> bool,
    ) -> (Way, bool) {
        let Some(peer) = self.peers.get(transmit.destination) else {
            return (Way::Socket(Reason::Peer), false);
        };
        let is_long = self
            .shortest_train
            .map(|shortest| datagram_count(transmit) >= shortest);
        let way =
            if is_long.is_some_and(|is_long| peer.rides_trains(is_long, now, socket_is_drained)) {
                Way::Socket(Reason::Trains)
            } else {
                let query = Query {
                    peer: transmit.destination,
                    source: transmit
                        .src_ip
                        .filter(|ip| !ip.is_unspecified())
                        .or(self.source),
                    source_port: self.port,
                };
                let hop = peer.hop.get(query, &*self.resolver, now);
                hop.map_or_else(|why| Way::Socket(Reason::NoHop(why)), Way::Ring)
            };
        let by_ring = matches!(way, Way::Ring(_));
        (
            way,
            std::mem::replace(&mut peer.last_by_ring, by_ring) != by_ring,
        )
    }

    /// Queues all of the datagrams for the next flush, or none if frames are short.
    pub(super) fn push(
        &mut self,
        hop: &NextHop,
        transmit: &Transmit<'_>,
        counters: &LaneCounters,
    ) -> bool {
        let (datagrams, size) = (datagram_count(transmit), segment_size(transmit));
        let ecn = transmit.ecn.map_or(0, |ecn| ecn as u8);
        let Some(headers) = Headers::new(hop, self.port, transmit.destination, ecn) else {
            counters.drop_tx_refused.add(datagrams as u64);
            return true;
        };
        if !self.ring.reserve(datagrams, counters) {
            return false;
        }
        let mut rest = transmit.contents;
        for _ in 0..datagrams {
            let payload;
            (payload, rest) = rest.split_at(size.min(rest.len()));
            let len = headers.frame_len(payload.len());
            let fits_link = headers.packet_len(payload.len()) <= usize::from(hop.mtu);
            let fill = |frame: &mut [u8]| {
                headers.write(frame, payload);
                if let Some(capture) = &self.capture {
                    capture.frame(frame, counters);
                }
            };
            match fits_link && self.ring.write(len, fill) {
                true => counters.tx_ring.add(1),
                false => counters.drop_tx_too_long.add(1),
            }
        }
        true
    }

    /// Takes over what the firewall refused, if the peer is one that conntrack cannot have seen.
    pub(super) fn rescue(&mut self, transmit: &Transmit<'_>) -> bool {
        let Some(peer) = self.peers.get(transmit.destination) else {
            return false;
        };
        peer.ring_only = true;
        let has_room = self.rescued.len() < MAX_RESCUED;
        if has_room {
            self.rescued.push_back(Rescued {
                header: Transmit {
                    contents: &[],
                    ..*transmit
                },
                contents: transmit.contents.to_vec(),
                deadline: Instant::now() + RESCUE_PATIENCE,
            });
        }
        has_room
    }

    /// Returns whether nothing is left to send.
    pub(super) fn flush(&mut self, counters: &LaneCounters) -> bool {
        self.resend_rescued(counters);
        self.ring.flush(counters) && self.rescued.is_empty()
    }

    /// Whether a refused send may fare better now: frames are back, or routes have changed, so
    /// that its peer may have left a dead link for the kernel socket.
    pub(super) fn is_worth_retrying(&mut self) -> bool {
        let epoch = self.resolver.epoch();
        std::mem::replace(&mut self.epoch_seen, epoch) != epoch || self.ring.spare() >= MAX_SEGMENTS
    }

    /// Returns how many datagrams could not leave any more.
    pub(super) fn close(mut self, counters: &LaneCounters) -> u64 {
        self.flush(counters);
        let waiting = self
            .rescued
            .iter()
            .map(|waiting| datagram_count(&waiting.transmit()));
        self.ring.unsent() + waiting.sum::<usize>() as u64
    }

    pub(super) fn has_rescued(&self) -> bool {
        !self.rescued.is_empty()
    }

    fn resend_rescued(&mut self, counters: &LaneCounters) {
        let mut rescued = std::mem::take(&mut self.rescued);
        rescued.retain(|waiting| {
            let now = Instant::now();
            let transmit = waiting.transmit();
            match self.choose(&transmit, now, || false) {
                (Way::Ring(hop), _) if self.push(&hop, &transmit, counters) => false,
                _ if now < waiting.deadline => true,
                _ => {
                    counters
                        .drop_tx_refused
                        .add(datagram_count(&transmit) as u64);
                    false
                }
            }
        });
        self.rescued = rescued;
    }
}
