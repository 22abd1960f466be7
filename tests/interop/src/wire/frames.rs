//! The frames of a decrypted packet (RFC 9000, section 19).

use std::ops::RangeInclusive;

use super::reader::Reader;

/// The frames that a check looks at.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Frame {
    Ack {
        /// Highest first.
        ranges: Vec<RangeInclusive<u64>>,
        /// ECT(0), ECT(1) and CE.
        ecn_counts: Option<[u64; 3]>,
    },
    Crypto {
        offset: usize,
        data: Vec<u8>,
    },
    Stream {
        id: u64,
        is_first: bool,
        is_last: bool,
    },
    ResetStream {
        id: u64,
        code: u64,
    },
    StopSending {
        id: u64,
        code: u64,
    },
    PathChallenge(u64),
    PathResponse(u64),
    Close {
        /// Whether the code is the application's, and not one of QUIC's own.
        by_application: bool,
        code: u64,
        reason: String,
    },
    HandshakeDone,
    Other,
}

/// Stops at a frame of an unknown type, whose length cannot be told.
pub(super) fn parse(payload: &[u8]) -> Vec<Frame> {
    let mut reader = Reader(payload);
    std::iter::from_fn(|| next(&mut reader))
        .filter(|frame| *frame != Frame::Other)
        .collect()
}

fn next(reader: &mut Reader<'_>) -> Option<Frame> {
    Some(match reader.varint()? {
        code @ (0x02 | 0x03) => ack(reader, code == 0x03)?,
        0x04 => {
            let (id, code, _final_size) = (reader.varint()?, reader.varint()?, reader.varint()?);
            Frame::ResetStream { id, code }
        }
        0x05 => Frame::StopSending {
            id: reader.varint()?,
            code: reader.varint()?,
        },
        0x06 => Frame::Crypto {
            offset: reader.varint()? as usize,
            data: reader.varint_vector()?.into(),
        },
        code @ 0x08..=0x0f => {
            let (has_offset, has_length, is_last) = (code & 4 != 0, code & 2 != 0, code & 1 != 0);
            let id = reader.varint()?;
            let is_first = !has_offset || reader.varint()? == 0;
            if has_length {
                reader.varint_vector()?;
            } else {
                reader.bytes(reader.0.len())?;
            }
            Frame::Stream {
                id,
                is_first,
                is_last,
            }
        }
        0x1a => Frame::PathChallenge(reader.number(8)?),
        0x1b => Frame::PathResponse(reader.number(8)?),
        kind @ (0x1c | 0x1d) => {
            let code = reader.varint()?;
            reader.skip_varints((kind == 0x1c).into())?;
            let reason = String::from_utf8_lossy(reader.varint_vector()?).into();
            Frame::Close {
                by_application: kind == 0x1d,
                code,
                reason,
            }
        }
        0x1e => Frame::HandshakeDone,
        code => skip(reader, code).map(|()| Frame::Other)?,
    })
}

fn ack(reader: &mut Reader<'_>, has_counts: bool) -> Option<Frame> {
    let largest = reader.varint()?;
    let (_delay, gaps) = (reader.varint()?, reader.varint()?);
    let mut smallest = largest.checked_sub(reader.varint()?)?;
    let mut ranges = vec![smallest..=largest];
    for _ in 0..gaps {
        let largest = smallest.checked_sub(reader.varint()? + 2)?;
        smallest = largest.checked_sub(reader.varint()?)?;
        ranges.push(smallest..=largest);
    }
    let ecn_counts = if has_counts {
        Some([reader.varint()?, reader.varint()?, reader.varint()?])
    } else {
        None
    };
    Some(Frame::Ack { ranges, ecn_counts })
}

fn skip(reader: &mut Reader<'_>, code: u64) -> Option<()> {
    match code {
        // PADDING, PING, IMMEDIATE_ACK
        0x00 | 0x01 | 0x1f => Some(()),
        // MAX_DATA, MAX_STREAMS, DATA_BLOCKED, STREAMS_BLOCKED, RETIRE_CONNECTION_ID
        0x10 | 0x12..=0x14 | 0x16 | 0x17 | 0x19 => reader.skip_varints(1),
        // MAX_STREAM_DATA, STREAM_DATA_BLOCKED
        0x11 | 0x15 => reader.skip_varints(2),
        // ACK_FREQUENCY
        0xaf => reader.skip_varints(4),
        // NEW_TOKEN
        0x07 => reader.varint_vector().map(drop),
        // NEW_CONNECTION_ID
        0x18 => {
            reader.skip_varints(2)?;
            reader.vector(1)?;
            reader.bytes(16).map(drop)
        }
        _ => None,
    }
}
