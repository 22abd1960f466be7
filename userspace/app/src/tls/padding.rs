//! Cuts the PADDING frames off the end of a packet as it is opened.
//!
//! Clients pad their first datagrams and their MTU probes to full size. Each byte of that is a
//! frame, and quinn's parsing them one by one is a large part of a handshake's time. Without that,
//! a CPU does 1.13× the full handshakes.

use bytes::BytesMut;
use quinn_proto::{
    VarInt,
    coding::Codec,
    crypto::{CryptoError, PacketKey},
};

const PADDING: u8 = 0x00;
const RESET_TOKEN_LEN: usize = 16;
/// Less is not worth a look at the frames.
const LEAST_PADDING: [u8; 32] = [PADDING; _];

/// For a connection's first packet keys. There is little padding after a key update.
pub(super) struct TrimmingKey<K>(pub(super) K);

impl<K: PacketKey> PacketKey for TrimmingKey<K> {
    fn decrypt(&self, number: u64, header: &[u8], body: &mut BytesMut) -> Result<(), CryptoError> {
        self.0.decrypt(number, header, body)?;
        // One stays, because a packet without frames is an error.
        if let Some(start) = start_of_padding(body) {
            body.truncate(start + 1);
        }
        Ok(())
    }

    fn encrypt(&self, number: u64, packet: &mut [u8], header_len: usize) {
        self.0.encrypt(number, packet, header_len);
    }

    fn tag_len(&self) -> usize {
        self.0.tag_len()
    }

    fn confidentiality_limit(&self) -> u64 {
        self.0.confidentiality_limit()
    }

    fn integrity_limit(&self) -> u64 {
        self.0.integrity_limit()
    }
}

/// Zeros at the end may also belong to a frame, so this walks the frames before them.
pub(super) fn start_of_padding(payload: &[u8]) -> Option<usize> {
    if !payload.ends_with(&LEAST_PADDING) {
        return None;
    }
    let mut rest = payload;
    while *rest.first()? != PADDING {
        skip_frame(&mut rest)?;
    }
    // Without an early exit, the compiler can use vector instructions.
    let is_all_padding = rest.iter().fold(PADDING, |bits, byte| bits | byte) == PADDING;
    is_all_padding.then_some(payload.len() - rest.len())
}

/// Knows the frames that usually come before padding (RFC 9000, section 19), but none with data.
/// quinn takes the length of such a packet for the memory that its data keeps alive.
fn skip_frame(frames: &mut &[u8]) -> Option<()> {
    match *frames.split_off_first()? {
        // PING and IMMEDIATE_ACK
        0x01 | 0x1f => Some(()),
        // ACK, without and with ECN counts
        kind @ (0x02 | 0x03) => {
            skip_numbers(frames, 2)?;
            let ranges = VarInt::decode(frames).ok()?.into_inner();
            skip_numbers(frames, 1 + 2 * ranges + if kind == 0x03 { 3 } else { 0 })
        }
        // NEW_CONNECTION_ID
        0x18 => {
            skip_numbers(frames, 2)?;
            let id_len = usize::from(*frames.split_off_first()?);
            frames.split_off(..id_len + RESET_TOKEN_LEN).map(drop)
        }
        // RETIRE_CONNECTION_ID
        0x19 => skip_numbers(frames, 1),
        _ => None,
    }
}

fn skip_numbers(frames: &mut &[u8], count: u64) -> Option<()> {
    (0..count).try_for_each(|_| VarInt::decode(frames).ok().map(drop))
}

#[cfg(test)]
mod tests {
    use super::start_of_padding;

    /// Whole frames that end in zeros where they can.
    fn frames() -> Vec<Vec<u8>> {
        let with_zeros = |head: &[u8], zeros| [head, &vec![0; zeros]].concat();
        vec![
            vec![0x01],
            vec![0x1f],
            vec![0x02, 0x40, 9, 0, 0, 0],
            with_zeros(&[0x02, 9, 0, 20], 41),
            with_zeros(&[0x03, 9, 0x80, 0, 0, 7, 1], 6),
            with_zeros(&[0x18, 1, 0, 20], 36),
            vec![0x19, 0],
        ]
    }

    #[test]
    fn padding_starts_where_the_last_frame_ends_and_no_frame_loses_its_zeros() {
        assert_eq!(start_of_padding(&[0; 100]), Some(0));
        for first in frames() {
            for second in frames() {
                let both = [&first[..], &second].concat();
                for len in 0..=both.len() {
                    assert_eq!(start_of_padding(&both[..len]), None, "{both:02x?}");
                }
                let padded = [&both[..], &[0; 32]].concat();
                assert_eq!(start_of_padding(&padded), Some(both.len()), "{both:02x?}");
            }
        }
    }

    #[test]
    fn what_has_data_or_is_unknown_or_endless_or_has_frames_after_padding_is_left_to_quinn() {
        let heads: [&[u8]; _] = [
            &[0x06, 0, 1],
            &[0x0e, 4, 9, 1],
            &[0x08, 4],
            &[0x30],
            &[0x40, 0x01],
            &[0x01, 0, 0, 0x01],
            &[0x03, 9, 0, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff],
            &[0x18, 1, 0, 0xff],
        ];
        for head in heads {
            assert_eq!(start_of_padding(&[head, &[0; 100]].concat()), None);
        }
    }
}
