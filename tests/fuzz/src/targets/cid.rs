//! An ID names a worker exactly if it was made with the key, for a lane of a running process.

#[path = "../../../../userspace/quicpath/src/packet/cid.rs"]
mod subject;

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use siphasher::sip::SipHasher24;
use subject::{CidCodec, Claim, GENERATIONS, LANE_BITS, LEN, PREFIX_LEN};

pub(super) fn check(input: &[u8]) {
    let _ = check_claims(Unstructured::new(input));
}

fn check_claims(mut input: Unstructured<'_>) -> Result<()> {
    let workers = input.int_in_range(1..=256)?;
    let codec = CidCodec {
        key: input.arbitrary()?,
        generation: input.int_in_range(0..=GENERATIONS - 1)?,
        other_generations: input.arbitrary()?,
        lanes: workers * input.int_in_range(1..=64)?,
        workers,
    };
    // No fuzzer guesses a SipHash, so it chooses the tag before masking.
    let (tag, is_masked): (u32, bool) = input.arbitrary()?;
    let mut datagram = input.take_rest().to_vec();
    let is_long = datagram.first().is_some_and(|first| first & 0x80 != 0);
    let (id_at, id_len) = match datagram.get(5) {
        Some(&len) if is_long => (6, len.into()),
        _ => (1, LEN),
    };
    if datagram.len() < 6 + LEN || id_len < PREFIX_LEN {
        assert_eq!(codec.claim(&datagram), Claim::NoId);
        return Ok(());
    }

    let (prefix, masked) = datagram[id_at..][..LEN].split_at_mut(PREFIX_LEN);
    let hash = SipHasher24::new_with_keys(codec.key[0], codec.key[1]).hash(prefix);
    if is_masked {
        masked.copy_from_slice(&(tag ^ hash as u32).to_le_bytes());
    }
    let tag = u32::from_le_bytes((*masked).try_into().unwrap()) ^ hash as u32;
    let (generation, lane) = (tag >> LANE_BITS, tag & ((1 << LANE_BITS) - 1));
    let is_tag = id_len == LEN && generation < GENERATIONS;
    let runs = is_tag && (codec.other_generations | 1 << codec.generation) & 1 << generation != 0;
    let (worker, spread) = (lane % workers, (hash >> 32) as u32);
    let names_lane = runs && lane < codec.lanes;
    let expected = if names_lane && generation == codec.generation {
        Claim::Worker(worker)
    } else if names_lane {
        Claim::OtherProcess { generation, worker }
    } else if is_long {
        Claim::FirstPacket(spread)
    } else if is_tag && !runs {
        Claim::DeadId(spread)
    } else {
        Claim::UnknownId(spread)
    };
    assert_eq!(codec.claim(&datagram), expected);
    Ok(())
}
