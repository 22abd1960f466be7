//! Follows the frame boundaries of an incoming HTTP/3 stream (RFC 9114 §7.1).
//!
//! h3 buffers every frame but DATA whole, whatever length it declares, and walks all of its
//! pieces each time one is added. So both are limited here, before h3 sees them.

const DATA_FRAME: u64 = 0;
const CONTROL_STREAM: u64 = 0;

const MAX_FRAME_LEN: u64 = 64 * 1024;
const MAX_PIECES: u32 = 512;

#[derive(Clone, Copy)]
enum Expecting {
    StreamType,
    FrameType,
    Length {
        is_data: bool,
    },
    Payload {
        is_data: bool,
        left: u64,
        pieces: u32,
    },
    /// A unidirectional stream without frames, which h3 does not read.
    Nothing,
}

pub(super) struct Framing {
    expecting: Expecting,
    /// A variable-length integer so far, and how many of its bytes are missing.
    partial: Option<(u64, u8)>,
}

impl Framing {
    pub(super) fn of_request() -> Self {
        Self {
            expecting: Expecting::FrameType,
            partial: None,
        }
    }

    pub(super) fn of_unidirectional() -> Self {
        Self {
            expecting: Expecting::StreamType,
            partial: None,
        }
    }

    /// Whether the stream is still within the limits with its next piece.
    pub(super) fn admits(&mut self, mut piece: &[u8]) -> bool {
        while let Some((&byte, rest)) = piece.split_first() {
            self.expecting = match self.expecting {
                Expecting::Nothing => break,
                Expecting::Payload {
                    is_data: false,
                    pieces: MAX_PIECES,
                    ..
                } => return false,
                Expecting::Payload {
                    is_data,
                    left,
                    pieces,
                } => {
                    let len = left.min(piece.len() as u64);
                    piece = &piece[len as usize..];
                    payload(is_data, left - len, pieces.saturating_add(1))
                }
                waiting => {
                    piece = rest;
                    match (waiting, self.integer(byte)) {
                        (_, None) => waiting,
                        (Expecting::StreamType, Some(CONTROL_STREAM)) => Expecting::FrameType,
                        (Expecting::FrameType, Some(kind)) => Expecting::Length {
                            is_data: kind == DATA_FRAME,
                        },
                        (Expecting::Length { is_data: false }, Some(len))
                            if len > MAX_FRAME_LEN =>
                        {
                            return false;
                        }
                        (Expecting::Length { is_data }, Some(len)) => payload(is_data, len, 0),
                        _ => Expecting::Nothing,
                    }
                }
            };
        }
        true
    }

    /// Returns the integer that this byte completes (RFC 9000 §16).
    fn integer(&mut self, byte: u8) -> Option<u64> {
        let (value, missing) = match self.partial {
            None => (u64::from(byte & 0x3f), (1 << (byte >> 6)) - 1),
            Some((value, missing)) => (value << 8 | u64::from(byte), missing - 1),
        };
        self.partial = (missing > 0).then_some((value, missing));
        (missing == 0).then_some(value)
    }
}

fn payload(is_data: bool, left: u64, pieces: u32) -> Expecting {
    match left {
        0 => Expecting::FrameType,
        _ => Expecting::Payload {
            is_data,
            left,
            pieces,
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(kind: u8, len: u32) -> Vec<u8> {
        [
            &[kind][..],
            &(len | 1 << 31).to_be_bytes(),
            &vec![0xff; len as usize],
        ]
        .concat()
    }

    fn admitted(mut framing: Framing, stream: &[u8], piece_len: usize) -> bool {
        stream.chunks(piece_len).all(|piece| framing.admits(piece))
    }

    #[test]
    fn only_data_frames_may_be_long_however_the_stream_is_cut() {
        let fine = [
            frame(0x21, 0),
            frame(1, 65_536),
            frame(0, 900_000),
            frame(1, 9),
        ]
        .concat();
        for piece_len in [131, 1200, usize::MAX] {
            assert!(admitted(Framing::of_request(), &fine, piece_len));
            for kind in [1, 0x21] {
                let too_long = [&fine[..], &frame(kind, 65_537)[..5]].concat();
                assert!(!admitted(Framing::of_request(), &too_long, piece_len));
            }
        }
    }

    #[test]
    fn a_frame_may_not_come_in_crumbs() {
        assert!(admitted(Framing::of_request(), &frame(1, 512).repeat(3), 1));
        assert!(!admitted(Framing::of_request(), &frame(1, 513), 1));
    }

    #[test]
    fn of_unidirectional_streams_only_the_control_stream_has_frames() {
        let stream = |kind: &[u8]| [kind, &frame(4, 70_000)].concat();
        assert!(!admitted(Framing::of_unidirectional(), &stream(&[0]), 1200));
        assert!(!admitted(
            Framing::of_unidirectional(),
            &stream(&[0x40, 0]),
            1
        ));
        assert!(admitted(Framing::of_unidirectional(), &stream(&[2]), 1200));
    }
}
