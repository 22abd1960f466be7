//! Decides for each transmit whether it leaves by the TX ring or by the kernel socket.
//!
//! The TX ring overtakes whatever waits in a qdisc, and QUIC takes three packets of reordering for
//! loss. So the choice sticks to a peer.

use std::{
    mem,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use lru::LruCache;

use super::{
    pacing::Pacing,
    peer_table::{PeerKey, peer_table},
};
use crate::{
    host::{
        drivers::XskMode,
        routes::{
            cache::CachedHop,
            query::{NoHop, Query, Routes},
            resolver::Resolver,
        },
    },
    packet::{
        datagram::SendRequest,
        headers::{MAX_HEADERS_LEN, NextHop},
    },
};

/// In copy mode, GSO is cheaper than the ring from this many datagrams on. For replies of 2, 3, 4
/// and 6 datagrams it does 0.99, 1.10, 1.15 and 1.24 times the work per CPU.
const LONG_TRAIN: usize = 3;
/// So it is in zero-copy mode, if the NIC does the segmenting and the checksums: on virtio_net,
/// 7,470 instructions per KB of a download against 8,670, in one round. This length is not tuned.
const LONG_TRAIN_FOR_HARDWARE: usize = 8;
const QUIET_TIME: Duration = Duration::from_millis(100);

/// How AF_XDP sends.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tx {
    /// By the TX ring, except that long trains take the kernel socket's GSO in copy mode, and
    /// where the NIC segments them.
    #[default]
    Auto,
    /// By the TX ring wherever that can reach the peer. It is an error without AF_XDP.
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
    Ring(NextHop),
    Socket(OffRing),
}

/// Why a send does not take the TX ring.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum OffRing {
    /// The peer was not last heard by AF_XDP. Its packets may pass a NAT rule, which must see replies.
    Peer,
    NoHop(NoHop),
    Trains,
    /// A datagram does not fit a frame, as on a jumbo network.
    TooLong,
}

pub(super) struct Choice {
    pub(super) way: Way,
    /// Whether the peer's last send took the other way.
    pub(super) has_changed: bool,
}

pub(super) struct Router {
    /// Those whose latest packet came by AF_XDP.
    peers: LruCache<PeerKey, Peer>,
    resolver: Arc<Resolver>,
    /// The listener's address, unless that is a wildcard.
    source: Option<IpAddr>,
    port: u16,
    shortest_train: Option<usize>,
    /// The longest that fits a frame behind any headers.
    longest_datagram: usize,
    epoch_seen: u64,
}

impl Router {
    pub(super) fn new(
        resolver: Arc<Resolver>,
        local: SocketAddr,
        shortest_train: Option<usize>,
        frame_capacity: u16,
    ) -> Self {
        Self {
            peers: peer_table(),
            resolver,
            source: Some(local.ip()).filter(|ip| !ip.to_canonical().is_unspecified()),
            port: local.port(),
            shortest_train,
            longest_datagram: usize::from(frame_capacity) - MAX_HEADERS_LEN,
            epoch_seen: 0,
        }
    }

    pub(super) fn heard_by_xsk(&mut self, address: SocketAddr) {
        self.peers
            .get_or_insert_mut(PeerKey(address), Peer::default);
    }

    pub(super) fn heard_by_socket(&mut self, address: SocketAddr) {
        self.peers.pop(&PeerKey(address));
    }

    pub(super) fn choose(
        &mut self,
        now: Instant,
        request: SendRequest,
        socket_is_drained: impl FnOnce() -> bool,
    ) -> Choice {
        let Some(peer) = self.peers.peek_mut(&PeerKey(request.destination)) else {
            return Choice {
                way: Way::Socket(OffRing::Peer),
                has_changed: false,
            };
        };
        let is_too_long = request.longest > self.longest_datagram;
        let is_long_train = self
            .shortest_train
            .is_some_and(|shortest| request.datagrams >= shortest);
        let way = if peer.stays_on_socket(is_too_long || is_long_train, now, socket_is_drained) {
            Way::Socket(if is_too_long {
                OffRing::TooLong
            } else {
                OffRing::Trains
            })
        } else {
            let query = Query {
                peer: request.destination,
                source: request
                    .source
                    .filter(|ip| !ip.is_unspecified())
                    .or(self.source),
                source_port: self.port,
            };
            match peer.hop.get(query, &*self.resolver, now) {
                Ok(hop) => Way::Ring(hop),
                Err(why) => Way::Socket(OffRing::NoHop(why)),
            }
        };
        let by_ring = matches!(way, Way::Ring(_));
        let has_changed = mem::replace(&mut peer.last_by_ring, by_ring) != by_ring;
        Choice { way, has_changed }
    }

    /// For a peer that the firewall keeps the socket from. False if it was not heard by AF_XDP:
    /// conntrack has then seen the peer, and the firewall blocks it on purpose.
    pub(super) fn keep_on_ring(&mut self, address: SocketAddr) -> bool {
        let Some(peer) = self.peers.peek_mut(&PeerKey(address)) else {
            return false;
        };
        peer.ring_only = true;
        true
    }

    /// Since the last call.
    pub(super) fn routes_changed(&mut self) -> bool {
        let epoch = self.resolver.epoch();
        mem::replace(&mut self.epoch_seen, epoch) != epoch
    }
}

#[derive(Default)]
struct Peer {
    hop: CachedHop,
    /// Conntrack never saw the peer's packets, so the firewall refuses ours.
    ring_only: bool,
    last_by_ring: bool,
    trains: Option<TrainPeriod>,
}

struct TrainPeriod {
    review_at: Instant,
    last_send: Instant,
}

impl Peer {
    /// Whether this send belongs to a period on the socket, which a long train or datagram starts.
    ///
    /// The period ends after a time without those, once the ring can overtake nothing:
    /// the socket is drained, or has had nothing for this peer for as long.
    fn stays_on_socket(
        &mut self,
        is_long: bool,
        now: Instant,
        socket_is_drained: impl FnOnce() -> bool,
    ) -> bool {
        let review_at = match &self.trains {
            _ if self.ring_only => None,
            _ if is_long => Some(now + QUIET_TIME),
            None => None,
            Some(period) if now < period.review_at => Some(period.review_at),
            Some(period) if now >= period.last_send + QUIET_TIME || socket_is_drained() => None,
            Some(_) => Some(now + QUIET_TIME),
        };
        self.trains = review_at.map(|review_at| TrainPeriod {
            review_at,
            last_send: now,
        });
        self.trains.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn trains_stick_until_a_quiet_time_and_a_drained_socket() {
        let (mut peer, start) = (Peer::default(), Instant::now());
        let mut rides = |datagrams, millis, drained| {
            peer.stays_on_socket(
                datagrams >= LONG_TRAIN,
                start + Duration::from_millis(millis),
                || drained,
            )
        };
        assert!(!rides(LONG_TRAIN - 1, 0, true));
        assert!(rides(LONG_TRAIN, 0, true));
        assert!(rides(1, 99, true));
        assert!(
            rides(1, 150, false),
            "earlier packets still wait in the qdisc"
        );
        assert!(rides(1, 240, true), "the socket is asked once per period");
        assert!(!rides(1, 260, true));

        assert!(rides(10, 300, false));
        assert!(
            !rides(1, 400, false),
            "nothing of this peer's can be waiting"
        );
    }

    #[test]
    fn a_refused_peer_stays_on_the_ring() {
        let mut peer = Peer::default();
        assert!(peer.stays_on_socket(true, Instant::now(), || true));
        peer.ring_only = true;
        assert!(!peer.stays_on_socket(true, Instant::now(), || true));
    }
}
