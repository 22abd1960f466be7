//! Decides for each transmit whether it leaves by the TX ring or by the kernel socket.
//!
//! The ring overtakes whatever waits in a qdisc, and QUIC takes three packets of reordering for
//! loss. So the choice sticks to a peer.

use std::{
    net::SocketAddr,
    num::NonZeroUsize,
    time::{Duration, Instant},
};

use lru::LruCache;

use crate::{
    route::{CachedHop, NoHop},
    wire::NextHop,
};

/// A peer that is forgotten is served by the kernel socket until its next packet.
///
/// Removals leave marks in a hash table, which hashbrown clears by doubling it, unless it is at most
/// half full. This many are, in 65,536 buckets, so the table does not double long after it filled.
const MAX_PEERS: NonZeroUsize = NonZeroUsize::new(28_000).unwrap();

/// In copy mode, GSO is cheaper than the ring from this many datagrams on.
pub(super) const LONG_TRAIN: usize = 3;
const QUIET_SPELL: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Way {
    Ring(NextHop),
    Socket(Reason),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Reason {
    /// The peer's packets come through the kernel, perhaps through NAT, which must see replies.
    Peer,
    NoHop(NoHop),
    Trains,
}

/// A bounded table whose memory grows with use.
pub(super) fn peer_table<T>() -> LruCache<SocketAddr, T> {
    let mut table = LruCache::unbounded();
    table.resize(MAX_PEERS);
    table
}

pub(super) struct Peers(LruCache<SocketAddr, Peer>);

impl Peers {
    pub(super) fn new() -> Self {
        Self(peer_table())
    }

    pub(super) fn heard_by_xsk(&mut self, address: SocketAddr) {
        self.0.get_or_insert_mut(address, Peer::default);
    }

    pub(super) fn heard_by_socket(&mut self, address: SocketAddr) {
        self.0.pop(&address);
    }

    /// `None` unless the peer's latest packet came by AF_XDP.
    pub(super) fn get(&mut self, address: SocketAddr) -> Option<&mut Peer> {
        self.0.peek_mut(&address)
    }
}

#[derive(Default)]
pub(super) struct Peer {
    pub(super) hop: CachedHop,
    /// Conntrack never saw the peer's packets, so the firewall refuses ours.
    pub(super) ring_only: bool,
    pub(super) last_by_ring: bool,
    trains: Option<TrainSpell>,
}

struct TrainSpell {
    review_at: Instant,
    last_send: Instant,
}

impl Peer {
    /// Whether this transmit belongs to a spell of trains, which a long one starts.
    ///
    /// The spell ends after a time without long trains, once the ring can overtake nothing:
    /// the socket is drained, or has had nothing for this peer for as long.
    pub(super) fn rides_trains(
        &mut self,
        is_long: bool,
        now: Instant,
        socket_is_drained: impl FnOnce() -> bool,
    ) -> bool {
        let review_at = match &self.trains {
            _ if self.ring_only => None,
            _ if is_long => Some(now + QUIET_SPELL),
            None => None,
            Some(spell) if now < spell.review_at => Some(spell.review_at),
            Some(spell) if now >= spell.last_send + QUIET_SPELL || socket_is_drained() => None,
            Some(_) => Some(now + QUIET_SPELL),
        };
        self.trains = review_at.map(|review_at| TrainSpell {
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
    fn trains_stick_until_a_quiet_spell_and_a_drained_socket() {
        let (mut peer, start) = (Peer::default(), Instant::now());
        let mut rides = |datagrams, millis, drained| {
            peer.rides_trains(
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
        assert!(rides(1, 240, true), "the socket is asked once per spell");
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
        assert!(peer.rides_trains(true, Instant::now(), || true));
        peer.ring_only = true;
        assert!(!peer.rides_trains(true, Instant::now(), || true));
    }

    #[test]
    fn only_peers_last_heard_by_xsk_are_kept_and_only_so_many() {
        let address = |port| SocketAddr::from(([10, 0, 0, 2], port));
        let mut peers = Peers::new();
        (0..=u16::MAX).for_each(|port| peers.heard_by_xsk(address(port)));
        assert_eq!(peers.0.len(), MAX_PEERS.get());
        assert!(peers.get(address(0)).is_none());
        assert!(peers.get(address(u16::MAX)).is_some());
        peers.heard_by_socket(address(u16::MAX));
        assert!(peers.get(address(u16::MAX)).is_none());
    }

    #[test]
    fn a_full_table_does_not_grow_however_many_peers_come_and_go() {
        let (mut peers, mut rng) = (Peers::new(), fastrand::Rng::with_seed(1));
        let mut hear = |tables: usize| {
            for _ in 0..tables * MAX_PEERS.get() {
                peers.heard_by_xsk((rng.u128(..).to_be_bytes(), rng.u16(..)).into());
            }
        };
        hear(3);
        assert_eq!(allocation_counter::measure(|| hear(100)).bytes_current, 0);
    }
}
