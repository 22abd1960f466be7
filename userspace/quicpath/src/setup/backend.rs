//! The back ends. A new one goes last, since programs can see the discriminants.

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
