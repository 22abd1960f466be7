//! Datagrams as the datapath sees them. Each front end converts these to its stack's own types.
//!
//! Datagrams of one flow travel together, laid end to end: a *train* on the way out (GSO), and a
//! *batch* on the way in (GRO). All but the last have the same size.

use std::{
    io::{self, IoSliceMut},
    net::{IpAddr, Ipv6Addr, SocketAddr},
};

/// The most datagrams in a train or a batch. It is `UDP_MAX_SEGMENTS` before Linux 6.9.
pub(crate) const MAX_SEGMENTS: usize = 64;
/// The largest UDP payload over IPv4.
pub(crate) const MAX_TRAIN_BYTES: usize = 65_507;
/// No datagram and no GRO batch is longer.
pub(crate) const MAX_BATCH_LEN: usize = 1 << 16;

/// The ECN field of the IP header, unless it is zero (RFC 3168 §5).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ecn {
    Ect1 = 0b01,
    Ect0 = 0b10,
    Ce = 0b11,
}

impl Ecn {
    /// From the two low bits of a traffic class.
    pub(crate) fn from_bits(bits: u8) -> Option<Self> {
        match bits & 0b11 {
            0b01 => Some(Self::Ect1),
            0b10 => Some(Self::Ect0),
            0b11 => Some(Self::Ce),
            _ => None,
        }
    }

    pub(crate) fn bits(ecn: Option<Self>) -> u8 {
        ecn.map_or(0, |ecn| ecn as u8)
    }
}

/// One datagram or a train, to be sent.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Transmit<'a> {
    pub(crate) destination: SocketAddr,
    /// `None` leaves the choice to the routing table.
    pub(crate) source: Option<IpAddr>,
    pub(crate) ecn: Option<Ecn>,
    pub(crate) contents: &'a [u8],
    /// `None` for a single datagram.
    pub(crate) segment_size: Option<usize>,
}

impl Transmit<'_> {
    /// The size of all but the last datagram. Never zero.
    pub(crate) fn segment_size(&self) -> usize {
        let len = self.contents.len();
        self.segment_size.map_or(len, |size| size.min(len)).max(1)
    }

    pub(crate) fn datagram_count(&self) -> usize {
        self.contents.len().div_ceil(self.segment_size()).max(1)
    }
}

/// Describes one received datagram or a batch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct RecvMeta {
    pub(crate) source: SocketAddr,
    pub(crate) destination: Option<IpAddr>,
    /// The index of the interface, if the kernel socket has just told it. Otherwise zero.
    pub(crate) device: u32,
    pub(crate) ecn: Option<Ecn>,
    pub(crate) len: usize,
    /// The size of all but the last datagram.
    pub(crate) stride: usize,
}

impl RecvMeta {
    pub(crate) fn datagram_count(&self) -> u64 {
        self.len.div_ceil(self.stride.max(1)).max(1) as u64
    }

    /// Such a datagram never passes XDP.
    pub(crate) fn is_from_this_host(&self) -> bool {
        let source = self.source.ip().to_canonical();
        source.is_loopback() || self.destination.map(|ip| ip.to_canonical()) == Some(source)
    }
}

impl Default for RecvMeta {
    fn default() -> Self {
        Self {
            source: (Ipv6Addr::UNSPECIFIED, 0).into(),
            destination: None,
            device: 0,
            ecn: None,
            len: 0,
            stride: 0,
        }
    }
}

/// A stack's receive buffers, which the lane fills without a buffer of its own in between.
pub(crate) trait Sink {
    /// How many more datagrams it is sure to take.
    fn room(&self) -> usize;

    /// Takes one datagram, which is still in the UMEM.
    fn push(&mut self, meta: RecvMeta, payload: &[u8]);

    /// Lends buffers to `fill`, which puts a datagram or a batch in each of the first few, and
    /// returns how many. That lets the kernel write straight into them.
    fn lend(
        &mut self,
        fill: impl FnOnce(&mut [IoSliceMut<'_>], &mut [RecvMeta]) -> io::Result<usize>,
    ) -> io::Result<()>;
}

/// Takes whole Ethernet frames for as long as it has room.
pub(crate) trait FrameSink {
    /// How many more frames it is sure to take.
    fn room(&self) -> usize;
    fn push(&mut self, frame: &[u8]);
}

/// Whether a flush has sent everything.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Backlog {
    Empty,
    Left,
}

/// As a socket does with a datagram that is longer than the buffer. Returns the length copied.
pub(crate) fn copy_truncating(buffer: &mut [u8], bytes: &[u8]) -> usize {
    let len = bytes.len().min(buffer.len());
    buffer[..len].copy_from_slice(&bytes[..len]);
    len
}

/// Keeps as much of each batch as `keep` says, closes the gaps, and returns how many are left.
pub(crate) fn retain_batches(
    buffers: &mut [IoSliceMut<'_>],
    metas: &mut [RecvMeta],
    mut keep: impl FnMut(&mut [u8], &RecvMeta) -> Option<usize>,
) -> usize {
    let mut kept = 0;
    for index in 0..metas.len() {
        let meta = metas[index];
        let Some(mut len) = keep(&mut buffers[index][..meta.len], &meta) else {
            continue;
        };
        if let Ok([to, from]) = buffers.get_disjoint_mut([kept, index]) {
            len = copy_truncating(to, &from[..len]);
        }
        metas[kept] = RecvMeta { len, ..meta };
        kept += 1;
    }
    kept
}
