//! The settings that are a choice among a few ways.

use std::fmt;

use serde::Serialize;

/// How packets move between the NIC and the workers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Backend {
    /// The fastest that can be had. [`Datapath::fallbacks`](crate::Datapath::fallbacks) says why it was not a faster one.
    #[default]
    Auto,
    /// AF_XDP, with kernel sockets for what it declines. Needs an interface.
    Xdp,
    /// Kernel sockets driven by io_uring, with GSO and GRO. Needs no privilege.
    Uring,
    /// Kernel sockets with `recvmmsg`, `sendmmsg`, GSO and GRO.
    Udp,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Xdp => "xdp",
            Self::Uring => "uring",
            Self::Udp => "udp",
        })
    }
}

/// Whether the NIC reads and writes the UMEM itself.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ZeroCopy {
    /// On the drivers that quicpath is tested on in this mode: virtio_net and igb.
    #[default]
    Auto,
    /// On any driver. It is an error if AF_XDP or the driver cannot, or not at the interface's MTU.
    On,
    /// Never.
    Off,
}

/// How AF_XDP sends.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tx {
    /// By the TX ring, except that in copy mode long trains take the kernel socket's GSO.
    #[default]
    Auto,
    /// By the TX ring wherever that can reach the peer. It is an error without AF_XDP.
    Xdp,
}
