//! What stays the same while the loads of one case run.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Setup {
    pub(crate) protocol: Protocol,
    /// Opened before the clock starts.
    pub(crate) connections: usize,
    /// The client's, which the connections share.
    pub(crate) sockets: usize,
    /// The server's, each with a core and a queue.
    pub(crate) workers: usize,
    pub(crate) path: Path,
    pub(crate) counts_syscalls: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Protocol {
    Perf,
    /// GETs of files that are named for their size.
    Http,
    /// DATAGRAM frames, which come back to their sender.
    Echo,
    /// DATAGRAM frames, which go to every other connection.
    FanOut,
    /// Datagrams without QUIC.
    UdpEcho,
}

impl Protocol {
    pub(crate) fn has_datagram_frames(self) -> bool {
        matches!(self, Self::Echo | Self::FanOut)
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Path {
    Direct,
    /// Each connection comes from an address of its own, and so is a flow of its own.
    Scattered,
    /// Through a router with a slow link and a shallow queue.
    Bottleneck,
    /// Through a long, slow link that loses this share of the datagrams.
    Lossy(f64),
}
