//! Connection IDs that name their worker. The twin of `cid.h` in the BPF programs.
//!
//! An ID is eight bytes, random or of QUIC-LB, then a tag that is masked by their SipHash. Without
//! the key, tags cannot be linked (RFC 9000 §9.5), and a guess names a lane of this process with a
//! chance of lanes in 2³².

use std::{sync::Arc, time::Duration};

use quicpath_ebpf::{QP_CID_LEN, QP_CID_PREFIX_LEN, QP_GENERATION_BITS, QP_LANE_BITS};
use quinn_proto::{ConnectionId, ConnectionIdGenerator, InvalidCid};
use siphasher::sip::SipHasher24;

use crate::{quic_lb::Issuer, succession::Relatives};

pub(crate) const LEN: usize = QP_CID_LEN as usize;
pub(crate) const PREFIX_LEN: usize = QP_CID_PREFIX_LEN as usize;
pub(crate) const GENERATIONS: u32 = 1 << QP_GENERATION_BITS;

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
    /// Another process that still runs issued it.
    Relative {
        generation: u32,
        worker: u32,
    },
    /// A long header with an ID that the client chose, and a keyed hash of that ID.
    FirstPacket(u32),
    /// A short header with an ID that is not ours, and a keyed hash of that ID.
    UnknownId(u32),
    /// The same, where a process that has ended issued it.
    DeadId(u32),
    NoId,
}

#[derive(Clone, Copy)]
pub(crate) struct CidCodec {
    pub(crate) key: [u64; 2],
    pub(crate) generation: u32,
    /// A bit for each other generation that still runs.
    pub(crate) relatives: u64,
    pub(crate) workers: u32,
    pub(crate) lanes: u32,
}

/// Where the check holds.
struct Tag {
    generation: u32,
    lane: u32,
}

impl CidCodec {
    #[cfg(test)]
    pub(crate) fn random(listeners: u32, workers: u32) -> Self {
        Self {
            key: rand::random(),
            generation: 0,
            relatives: 0,
            workers,
            lanes: listeners * workers,
        }
    }

    #[cfg(test)]
    pub(crate) fn issue(&self, lane: u32) -> [u8; LEN] {
        self.tagged(rand::random(), lane)
    }

    pub(crate) fn among(self, relatives: &Relatives) -> Self {
        Self {
            relatives: relatives.running(),
            ..self
        }
    }

    fn tagged(&self, prefix: [u8; PREFIX_LEN], lane: u32) -> [u8; LEN] {
        let mut id = [0; LEN];
        id[..PREFIX_LEN].copy_from_slice(&prefix);
        let tag = (self.generation << QP_LANE_BITS | lane) ^ self.hash(&id) as u32;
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
        let (tag, spread) = self.unmask(id);
        match tag.filter(|_| id_len == LEN) {
            Some(Tag { generation, lane }) if self.runs(generation) && lane < self.lanes => {
                let worker = lane % self.workers;
                match generation == self.generation {
                    true => Claim::Worker(worker),
                    false => Claim::Relative { generation, worker },
                }
            }
            _ if is_long => Claim::FirstPacket(spread),
            Some(tag) if !self.runs(tag.generation) => Claim::DeadId(spread),
            _ => Claim::UnknownId(spread),
        }
    }

    fn runs(&self, generation: u32) -> bool {
        generation == self.generation || self.relatives >> generation & 1 == 1
    }

    /// Also returns the half of the hash that did not mask the tag.
    fn unmask(&self, id: &[u8; LEN]) -> (Option<Tag>, u32) {
        let hash = self.hash(id);
        let [.., a, b, c, d] = *id;
        let bits = u32::from_le_bytes([a, b, c, d]) ^ hash as u32;
        let tag = Tag {
            generation: bits >> QP_LANE_BITS,
            lane: bits % (1 << QP_LANE_BITS),
        };
        (
            Some(tag).filter(|tag| tag.generation < GENERATIONS),
            (hash >> 32) as u32,
        )
    }

    fn hash(&self, id: &[u8; LEN]) -> u64 {
        SipHasher24::new_with_keys(self.key[0], self.key[1]).hash(&id[..PREFIX_LEN])
    }
}

/// Issues one lane's IDs.
#[derive(Clone)]
pub(crate) struct Generator {
    pub(crate) codec: CidCodec,
    pub(crate) lane: u32,
    pub(crate) relatives: Arc<Relatives>,
    pub(crate) quic_lb: Option<Arc<Issuer>>,
}

impl ConnectionIdGenerator for Generator {
    fn generate_cid(&mut self) -> ConnectionId {
        let prefix = self
            .quic_lb
            .as_deref()
            .map_or_else(rand::random, Issuer::prefix);
        ConnectionId::new(&self.codec.tagged(prefix, self.lane))
    }

    /// quinn sends a stateless reset only for an ID that passes, so that of another lane or a
    /// running process must not: the reset would end a live connection (RFC 9000 §21.11).
    fn validate(&self, id: &ConnectionId) -> Result<(), InvalidCid> {
        let codec = self.codec.among(&self.relatives);
        match id[..].try_into().ok().and_then(|id| codec.unmask(id).0) {
            Some(tag) if (tag.generation, tag.lane) == (codec.generation, self.lane) => Ok(()),
            Some(tag) if !codec.runs(tag.generation) => Ok(()),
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
        assert!(matches!(
            claim(short_packet(&foreign)),
            Claim::UnknownId(_) | Claim::DeadId(_)
        ));
        assert!(matches!(
            claim(long_packet(&foreign)),
            Claim::FirstPacket(_)
        ));
        let longer = [&codec.issue(0)[..], &[0]].concat();
        assert!(matches!(claim(long_packet(&longer)), Claim::FirstPacket(_)));
        assert_eq!(claim(long_packet(&[1; 7])), Claim::NoId);
        assert_eq!(claim(vec![0x40; HEAD_LEN - 1]), Claim::NoId);
    }

    fn generator(codec: CidCodec, lane: u32) -> Generator {
        Generator {
            codec,
            lane,
            relatives: Arc::default(),
            quic_lb: None,
        }
    }

    #[test]
    fn another_generations_id_draws_a_reset_only_once_its_process_has_ended() {
        let new = generator(CidCodec::random(1, 2), 0);
        let id = CidCodec {
            generation: 63,
            ..new.codec
        }
        .issue(1);
        let claims = || {
            [short_packet(&id), long_packet(&id)]
                .map(|packet| new.codec.among(&new.relatives).claim(&packet))
        };
        assert!(matches!(
            claims(),
            [Claim::DeadId(_), Claim::FirstPacket(_)]
        ));
        assert!(new.validate(&ConnectionId::new(&id)).is_ok());
        new.relatives.expect(1 << 63);
        assert_eq!(
            claims(),
            [Claim::Relative {
                generation: 63,
                worker: 1
            }; 2]
        );
        assert!(new.validate(&ConnectionId::new(&id)).is_err());
    }

    #[test]
    fn a_lane_validates_only_its_own_ids() {
        let codec = CidCodec::random(2, 1);
        let [mut first, mut second] = [0, 1].map(|lane| generator(codec, lane));
        let (own, foreign) = (first.generate_cid(), second.generate_cid());
        assert!(first.validate(&own).is_ok());
        assert!(first.validate(&foreign).is_err());
        assert!(first.validate(&ConnectionId::new(&own[..8])).is_err());
    }
}
