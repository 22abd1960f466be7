//! Connection IDs that name their worker. The twin of `cid.h` in the BPF programs.
//!
//! An ID is eight random bytes, then the number of its lane masked by their SipHash. Without the key
//! two IDs of one connection cannot be linked (RFC 9000 §9.5), and a guess names a lane with a
//! chance of lanes in 2³².

use std::time::Duration;

use quicpath_ebpf::{QP_CID_LEN, QP_CID_PREFIX_LEN};
use quinn_proto::{ConnectionId, ConnectionIdGenerator, InvalidCid};
use siphasher::sip::SipHasher24;

const LEN: usize = QP_CID_LEN as usize;
const PREFIX_LEN: usize = QP_CID_PREFIX_LEN as usize;

const LONG_HEADER: u8 = 0x80;
const LONG_ID_LEN_AT: usize = 5;
const LONG_ID_AT: usize = 6;
const SHORT_ID_AT: usize = 1;
const HEAD_LEN: usize = LONG_ID_AT + LEN;

/// What a datagram's first packet says about where it belongs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Claim {
    /// The ID is ours.
    Worker(u32),
    /// A long header with an ID that the client chose, and a keyed hash of that ID.
    FirstPacket(u32),
    /// A short header with an ID that is not ours, and a keyed hash of that ID.
    UnknownId(u32),
    NoId,
}

#[derive(Clone, Copy)]
pub(crate) struct CidCodec {
    pub(crate) key: [u64; 2],
    pub(crate) workers: u32,
    pub(crate) lanes: u32,
}

impl CidCodec {
    pub(crate) fn random(listeners: u32, workers: u32) -> Self {
        let key = rand::random();
        let lanes = listeners * workers;
        Self {
            key,
            workers,
            lanes,
        }
    }

    pub(crate) fn issue(&self, lane: u32) -> [u8; LEN] {
        let mut id: [u8; LEN] = rand::random();
        let tag = lane ^ self.hash(&id) as u32;
        id[PREFIX_LEN..].copy_from_slice(&tag.to_le_bytes());
        id
    }

    pub(crate) fn claim(&self, datagram: &[u8]) -> Claim {
        let Some(head) = datagram.first_chunk::<HEAD_LEN>() else {
            return Claim::NoId;
        };
        let is_long = head[0] & LONG_HEADER != 0;
        let (id_at, id_len) = match is_long {
            true => (LONG_ID_AT, usize::from(head[LONG_ID_LEN_AT])),
            false => (SHORT_ID_AT, LEN),
        };
        let Some(id) = head[id_at..].first_chunk().filter(|_| id_len >= PREFIX_LEN) else {
            return Claim::NoId;
        };
        let (lane, spread) = self.unmask(id);
        if id_len == LEN && lane < self.lanes {
            Claim::Worker(lane % self.workers)
        } else if is_long {
            Claim::FirstPacket(spread)
        } else {
            Claim::UnknownId(spread)
        }
    }

    /// The tag in the clear, and the half of the hash that did not mask it.
    fn unmask(&self, id: &[u8; LEN]) -> (u32, u32) {
        let hash = self.hash(id);
        let [.., a, b, c, d] = *id;
        let tag = u32::from_le_bytes([a, b, c, d]);
        (tag ^ hash as u32, (hash >> 32) as u32)
    }

    fn hash(&self, id: &[u8; LEN]) -> u64 {
        SipHasher24::new_with_keys(self.key[0], self.key[1]).hash(&id[..PREFIX_LEN])
    }
}

/// Issues one lane's IDs.
pub(crate) struct Generator {
    pub(crate) codec: CidCodec,
    pub(crate) lane: u32,
}

impl ConnectionIdGenerator for Generator {
    fn generate_cid(&mut self) -> ConnectionId {
        ConnectionId::new(&self.codec.issue(self.lane))
    }

    /// quinn sends a stateless reset only for an ID that passes, so another lane's must not: the
    /// reset would be valid, and end a live connection (RFC 9000 §21.11).
    fn validate(&self, id: &ConnectionId) -> Result<(), InvalidCid> {
        match id[..].try_into() {
            Ok(id) if self.codec.unmask(id).0 == self.lane => Ok(()),
            _ => Err(InvalidCid),
        }
    }

    fn cid_len(&self) -> usize {
        LEN
    }

    fn cid_lifetime(&self) -> Option<Duration> {
        None
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub(crate) fn short_packet(id: &[u8]) -> Vec<u8> {
        [&[0x40], id, &[0; 20]].concat()
    }

    pub(crate) fn long_packet(id: &[u8]) -> Vec<u8> {
        [&[0xc0, 0, 0, 0, 1, id.len() as u8], id, &[0; 20]].concat()
    }

    #[test]
    fn an_id_names_its_worker_in_every_header_form() {
        let codec = CidCodec::random(1, 300);
        for worker in 0..300 {
            let id = codec.issue(worker);
            for mut packet in [short_packet(&id), long_packet(&id)] {
                assert_eq!(codec.claim(&packet), Claim::Worker(worker));
                packet[0] &= !0x40;
                assert_eq!(codec.claim(&packet), Claim::Worker(worker));
            }
        }
    }

    #[test]
    fn no_bit_of_an_id_gives_its_worker_away() {
        let codec = CidCodec::random(1, 2);
        let ids: Vec<_> = (0..4000).map(|_| codec.issue(1)).collect();
        for bit in 0..LEN * 8 {
            let set = ids.iter().filter(|id| id[bit / 8] >> (bit % 8) & 1 == 1);
            assert!((1700..2300).contains(&set.count()), "bit {bit}");
        }
    }

    #[test]
    fn foreign_and_short_ids_name_nobody() {
        let (codec, other) = (CidCodec::random(1, 4), CidCodec::random(1, 4));
        let foreign = other.issue(0);
        let claim = |packet: Vec<u8>| codec.claim(&packet);
        assert!(matches!(claim(short_packet(&foreign)), Claim::UnknownId(_)));
        assert!(matches!(
            claim(long_packet(&foreign)),
            Claim::FirstPacket(_)
        ));
        let longer = [&codec.issue(0)[..], &[0]].concat();
        assert!(matches!(claim(long_packet(&longer)), Claim::FirstPacket(_)));
        assert_eq!(claim(long_packet(&[1; 7])), Claim::NoId);
        assert_eq!(claim(vec![0x40; HEAD_LEN - 1]), Claim::NoId);
    }

    #[test]
    fn a_lane_validates_only_its_own_ids() {
        let codec = CidCodec::random(2, 1);
        let [mut first, mut second] = [0, 1].map(|lane| Generator { codec, lane });
        let (own, foreign) = (first.generate_cid(), second.generate_cid());
        assert!(first.validate(&own).is_ok());
        assert!(first.validate(&foreign).is_err());
        assert!(first.validate(&ConnectionId::new(&own[..8])).is_err());
    }
}
