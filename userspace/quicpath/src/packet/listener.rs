//! An address that lanes receive on.

use std::net::{IpAddr, SocketAddr};

/// The most addresses of one datapath.
pub(crate) const MAX_LISTENERS: usize = 8;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Listener {
    /// With the port that the kernel chose, if none was given.
    pub(crate) address: SocketAddr,
    pub(crate) dual_stack: bool,
    /// The worker that dials out from this port. All workers share any other.
    pub(crate) client_of: Option<u32>,
}

impl Listener {
    /// `[::]` also takes IPv4, unless that has a listener of its own on the same port.
    pub(crate) fn new(address: SocketAddr, all: &[SocketAddr]) -> Self {
        let has_ipv4_twin = |other: &SocketAddr| other.is_ipv4() && other.port() == address.port();
        let dual_stack = address.port() == 0 || !all.iter().any(has_ipv4_twin);
        Self {
            address,
            dual_stack,
            client_of: None,
        }
    }

    pub(crate) fn client(ip: IpAddr, worker: u32) -> Self {
        Self {
            client_of: Some(worker),
            ..Self::new((ip, 0).into(), &[])
        }
    }
}
