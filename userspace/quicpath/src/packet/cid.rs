//! Connection IDs that name their worker. The twin of `cid.h` in the BPF programs.
//!
//! An ID is eight bytes, random or of QUIC-LB, then a tag that is masked by their SipHash. Without
//! the key, tags cannot be linked (RFC 9000 §9.5), and a guess names a lane of this process with a
//! chance of lanes in 2³².

use siphasher::sip::SipHasher24;

pub(crate) const LEN: usize = 12;
pub(crate) const PREFIX_LEN: usize = 8;
pub(crate) const LANE_BITS: u32 = 14;
/// Each process that takes over has the next generation that is free.
pub(crate) const GENERATIONS: u32 = 1 << 6;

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
    OtherProcess {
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
    pub(crate) other_generations: u64,
    pub(crate) workers: u32,
    pub(crate) lanes: u32,
}

pub(crate) fn has_short_header(datagram: &[u8]) -> bool {
    datagram.first().is_some_and(|byte| byte & LONG_HEADER == 0)
}

/// RFC 9000 §10.3.
pub(crate) fn looks_like_reset(datagram: &[u8]) -> bool {
    datagram.len() >= 21 && datagram[0] >> 6 == 0b01
}

/// The last four bytes of an ID, unmasked.
struct Tag {
    generation: u32,
    lane: u32,
}

impl CidCodec {
    pub(crate) fn random(listeners: u32, workers: u32) -> Self {
        Self {
            key: rand::random(),
            generation: 0,
            other_generations: 0,
            workers,
            lanes: listeners * workers,
        }
    }

    #[cfg(test)]
    pub(crate) fn issue(&self, lane: u32) -> [u8; LEN] {
        self.tagged(rand::random(), lane)
    }

    /// The ID that starts with `prefix` and names this lane.
    pub(crate) fn tagged(&self, prefix: [u8; PREFIX_LEN], lane: u32) -> [u8; LEN] {
        let mut id = [0; LEN];
        id[..PREFIX_LEN].copy_from_slice(&prefix);
        let tag = (self.generation << LANE_BITS | lane) ^ self.hash(&id) as u32;
        id[PREFIX_LEN..].copy_from_slice(&tag.to_le_bytes());
        id
    }

    pub(crate) fn claim(&self, datagram: &[u8]) -> Claim {
        let Some(head) = datagram.first_chunk::<HEAD_LEN>() else {
            return Claim::NoId;
        };
        let is_long = head[0] & LONG_HEADER != 0;
        let (id_at, id_len) = if is_long {
            (LONG_ID_AT, usize::from(head[LONG_ID_LEN_AT]))
        } else {
            (SHORT_ID_AT, LEN)
        };
        let Some(id) = head[id_at..].first_chunk().filter(|_| id_len >= PREFIX_LEN) else {
            return Claim::NoId;
        };
        let (tag, spread) = self.unmask(id);
        match tag.filter(|_| id_len == LEN) {
            Some(Tag { generation, lane }) if self.runs(generation) && lane < self.lanes => {
                let worker = lane % self.workers;
                if generation == self.generation {
                    Claim::Worker(worker)
                } else {
                    Claim::OtherProcess { generation, worker }
                }
            }
            _ if is_long => Claim::FirstPacket(spread),
            Some(tag) if !self.runs(tag.generation) => Claim::DeadId(spread),
            _ => Claim::UnknownId(spread),
        }
    }

    /// Whether the ID is this lane's, or of a process that has ended. A stateless reset for any
    /// other would end a live connection (RFC 9000 §21.11).
    pub(crate) fn may_reset(&self, id: &[u8], lane: u32) -> bool {
        match id.try_into().ok().and_then(|id| self.unmask(id).0) {
            Some(tag) if tag.generation == self.generation => tag.lane == lane,
            Some(tag) => !self.runs(tag.generation),
            None => false,
        }
    }

    fn runs(&self, generation: u32) -> bool {
        generation == self.generation || self.other_generations >> generation & 1 == 1
    }

    /// Also returns the half of the hash that did not mask the tag.
    fn unmask(&self, id: &[u8; LEN]) -> (Option<Tag>, u32) {
        let hash = self.hash(id);
        let [.., a, b, c, d] = *id;
        let bits = u32::from_le_bytes([a, b, c, d]) ^ hash as u32;
        let tag = Tag {
            generation: bits >> LANE_BITS,
            lane: bits % (1 << LANE_BITS),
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

    #[test]
    fn another_generations_id_draws_a_reset_only_once_its_process_has_ended() {
        let mut new = CidCodec::random(1, 2);
        let id = CidCodec {
            generation: 63,
            ..new
        }
        .issue(1);
        let claims = |codec: CidCodec| {
            [short_packet(&id), long_packet(&id)].map(|packet| codec.claim(&packet))
        };
        assert!(matches!(
            claims(new),
            [Claim::DeadId(_), Claim::FirstPacket(_)]
        ));
        assert!(new.may_reset(&id, 0));
        new.other_generations = 1 << 63;
        assert_eq!(
            claims(new),
            [Claim::OtherProcess {
                generation: 63,
                worker: 1
            }; 2]
        );
        assert!(!new.may_reset(&id, 0));
    }

    #[test]
    fn a_lane_resets_only_its_own_ids() {
        let codec = CidCodec::random(2, 1);
        let (own, foreign) = (codec.issue(0), codec.issue(1));
        assert!(codec.may_reset(&own, 0));
        assert!(!codec.may_reset(&foreign, 0));
        assert!(!codec.may_reset(&own[..8], 0));
    }
}
