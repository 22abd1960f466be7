//! What can be read of a datagram without keys (RFC 9000, section 17).

use super::reader::Reader;

pub(crate) const VERSION_1: u32 = 1;
pub(crate) const VERSION_2: u32 = 0x6b33_43cf;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    Initial,
    ZeroRtt,
    Handshake,
    OneRtt,
    Retry,
    VersionNegotiation,
    OtherVersion,
}

/// A packet that is still protected.
pub(crate) struct Sealed<'a> {
    pub(crate) kind: Kind,
    pub(crate) bytes: &'a [u8],
    /// A short header does not tell the lengths of its IDs, so there both are empty.
    pub(crate) destination: &'a [u8],
    pub(crate) source: &'a [u8],
    /// The token of an Initial or a Retry.
    pub(crate) token: &'a [u8],
    /// What follows these fields: the packet number and the payload, or a list of versions.
    pub(crate) rest: &'a [u8],
}

/// The packets that are coalesced in a datagram.
pub(crate) fn split(mut datagram: &[u8]) -> impl Iterator<Item = Sealed<'_>> {
    std::iter::from_fn(move || {
        let packet = first_packet(datagram)?;
        datagram = &datagram[packet.bytes.len()..];
        Some(packet)
    })
}

fn first_packet(datagram: &[u8]) -> Option<Sealed<'_>> {
    const RETRY_TAG: usize = 16;
    let mut reader = Reader(datagram);
    let flags = reader.number(1)?;
    let mut packet = Sealed {
        kind: Kind::OneRtt,
        bytes: datagram,
        destination: &[],
        source: &[],
        token: &[],
        rest: reader.0,
    };
    if flags & 0x80 == 0 {
        return Some(packet);
    }
    packet.kind = match (reader.number(4)? as u32, flags >> 4 & 3) {
        (0, _) => Kind::VersionNegotiation,
        (VERSION_1, 0) => Kind::Initial,
        (VERSION_1, 1) => Kind::ZeroRtt,
        (VERSION_1, 2) => Kind::Handshake,
        (VERSION_1, _) => Kind::Retry,
        _ => Kind::OtherVersion,
    };
    packet.destination = reader.vector(1)?;
    packet.source = reader.vector(1)?;
    packet.token = match packet.kind {
        Kind::Initial => reader.varint_vector()?,
        Kind::Retry => reader.bytes(reader.0.len().checked_sub(RETRY_TAG)?)?,
        _ => &[],
    };
    packet.rest = reader.0;
    if matches!(packet.kind, Kind::Initial | Kind::ZeroRtt | Kind::Handshake) {
        packet.rest = reader.varint_vector()?;
        packet.bytes = &datagram[..datagram.len() - reader.0.len()];
    }
    Some(packet)
}
