//! The Internet checksum (RFC 1071), summed while the bytes are copied.
//!
//! Sums are of 16-bit words in the machine's byte order. The result then has the wire's order in
//! memory, so nothing is swapped.

#![allow(unsafe_code)]

/// A ones' complement sum whose carries have yet to be added back.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Sum(u64);

impl Sum {
    /// Only the last bytes of a message may be odd in number.
    pub(super) fn add(self, bytes: &[u8]) -> Self {
        let (words, odd) = bytes.as_chunks::<2>();
        let odd = odd.first().map_or(0, |&byte| u16::from_ne_bytes([byte, 0]));
        let words = words
            .iter()
            .map(|&word| u64::from(u16::from_ne_bytes(word)));
        Self(self.0 + u64::from(odd) + words.sum::<u64>())
    }

    /// Adds `from`, which is at most 64 KiB, and copies it to `to`, which is as long.
    pub(super) fn add_and_copy(self, to: &mut [u8], from: &[u8]) -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the function is safe for a CPU with AVX2, which this one is.
            return unsafe { avx2::add_and_copy(self, to, from) };
        }
        self.add_then_copy(to, from)
    }

    fn add_then_copy(self, to: &mut [u8], from: &[u8]) -> Self {
        to.copy_from_slice(from);
        self.add(from)
    }

    pub(super) fn checksum(self) -> [u8; 2] {
        // In ones' complement, 65,535 is another zero.
        let folded = self.0.checked_sub(1).map_or(0, |less| less % 0xffff + 1);
        (!(folded as u16)).to_ne_bytes()
    }
}

/// Spelt out, because the compiler's own vectors took up to twice the instructions.
#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use super::Sum;

    const BLOCK: usize = 32;
    /// The block that starts at `n` masks all but the last `n` bytes of another.
    const LAST_BYTES: [[u8; BLOCK]; 2] = [[0; BLOCK], [0xff; BLOCK]];

    /// The compiler cannot see through this load. Otherwise it would make a call of the copy.
    #[target_feature(enable = "avx2")]
    fn load(block: &[u8; BLOCK]) -> __m256i {
        // SAFETY: it reads the 32 bytes of `block`, and needs no alignment.
        unsafe { _mm256_lddqu_si256(block.as_ptr().cast()) }
    }

    #[target_feature(enable = "avx2")]
    fn store(block: &mut [u8; BLOCK], vector: __m256i) {
        // SAFETY: it writes the 32 bytes of `block`, and needs no alignment.
        unsafe { _mm256_storeu_si256(block.as_mut_ptr().cast(), vector) }
    }

    #[target_feature(enable = "avx2")]
    fn total(words: __m256i) -> u32 {
        let four = _mm_add_epi32(
            _mm256_castsi256_si128(words),
            _mm256_extracti128_si256::<1>(words),
        );
        let two = _mm_hadd_epi32(four, four);
        _mm_cvtsi128_si32(_mm_hadd_epi32(two, two)).cast_unsigned()
    }

    #[target_feature(enable = "avx2")]
    pub(super) fn add_and_copy(sum: Sum, to: &mut [u8], from: &[u8]) -> Sum {
        let even_len = from.len() & !1;
        let (Some(&last), Some(last_even), Some(to_last), Some(mask)) = (
            from.last_chunk::<BLOCK>(),
            from[..even_len].last_chunk(),
            to.last_chunk_mut(),
            LAST_BYTES.as_flattened()[even_len % BLOCK..].first_chunk(),
        ) else {
            return sum.add_then_copy(to, from);
        };
        // The last block overlaps the one before, so only its new bytes count.
        *to_last = last;
        // Sums of 32-bit words and of their high halves. That of the low halves follows from the two.
        let mut whole = _mm256_and_si256(load(last_even), load(mask));
        let mut high = _mm256_srli_epi32::<16>(whole);
        let mut add_blocks = |to: &mut [[u8; BLOCK]], from: &[[u8; BLOCK]]| {
            for (to, block) in to.iter_mut().zip(from) {
                let words = load(block);
                store(to, words);
                whole = _mm256_add_epi32(whole, words);
                high = _mm256_add_epi32(high, _mm256_srli_epi32::<16>(words));
            }
        };
        let (to_fours, to_rest) = to.as_chunks_mut().0.as_chunks_mut::<4>();
        let (fours, rest) = from.as_chunks().0.as_chunks::<4>();
        for (to, four) in to_fours.iter_mut().zip(fours) {
            add_blocks(to, four);
        }
        add_blocks(to_rest, rest);

        let (whole, high) = (total(whole), total(high));
        let low = whole.wrapping_sub(high << 16);
        let odd = from.get(even_len).map_or(0, |&byte| u64::from(byte));
        Sum(sum.0 + u64::from(low) + u64::from(high) + odd)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_sums_as_another_library_does_and_is_copied() {
        let mut random = vec![0; 65_535];
        fastrand::Rng::with_seed(1).fill(&mut random);
        for bytes in [random, vec![0xff; 65_535], vec![0; 65_535]] {
            for len in (0..200).chain([1452, 3840, 65_534]) {
                let from = &bytes[1..][..len];
                for add in [Sum::add_and_copy, Sum::add_then_copy] {
                    let mut to = vec![7; len];
                    let sum = add(Sum::default(), &mut to, from).checksum();
                    assert_eq!((sum, &to[..]), (internet_checksum::checksum(from), from));
                    assert_eq!(sum, Sum::default().add(from).checksum());
                }
            }
        }
    }
}
