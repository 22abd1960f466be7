//! A table of what a lane remembers of each peer.

use std::{
    hash::{Hash, Hasher},
    net::{IpAddr, SocketAddr},
    num::NonZeroUsize,
};

use lru::LruCache;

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

#[cfg(test)]
mod tests {
    use super::*;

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
