//! The settings of a datapath.

use std::{
    fmt,
    net::{Ipv6Addr, SocketAddr},
    time::Duration,
};

use quicpath_ebpf::QP_MAX_LISTENERS;
use quinn::EndpointConfig;

use crate::{Datapath, Error};

const DEFAULT_ADDRESS: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V6(Ipv6Addr::UNSPECIFIED), 4433);
const MAX_WORKERS: usize = 1024;

/// How packets move between the NIC and the workers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// The fastest that can be had. [`Datapath::fallbacks`] says why it was not a faster one.
    #[default]
    Auto,
    /// AF_XDP, with kernel sockets for what it declines. Needs an interface.
    Xdp,
    /// Kernel sockets with `recvmmsg`, `sendmmsg`, GSO and GRO.
    Udp,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Xdp => "xdp",
            Self::Udp => "udp",
        })
    }
}

/// Whether the NIC reads and writes the UMEM itself.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ZeroCopy {
    /// Where the driver can.
    #[default]
    Auto,
    /// Always. It is an error if AF_XDP or the driver cannot.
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

/// Collects settings, and binds a [`Datapath`] with them.
#[derive(Debug, Clone)]
#[must_use]
pub struct Builder {
    pub(crate) interface: Option<String>,
    pub(crate) addresses: Vec<SocketAddr>,
    pub(crate) workers: Option<usize>,
    pub(crate) backend: Backend,
    pub(crate) zero_copy: ZeroCopy,
    pub(crate) tx: Tx,
    pub(crate) endpoint_config: EndpointConfig,
    pub(crate) shutdown_grace: Duration,
}

impl Default for Builder {
    fn default() -> Self {
        Self::new()
    }
}

impl Builder {
    /// `[::]:4433`, one worker for each CPU in the affinity mask, and no XDP.
    pub fn new() -> Self {
        Self {
            interface: None,
            addresses: Vec::new(),
            workers: None,
            backend: Backend::Auto,
            zero_copy: ZeroCopy::Auto,
            tx: Tx::Auto,
            endpoint_config: EndpointConfig::default(),
            shutdown_grace: Duration::from_secs(10),
        }
    }

    /// The interface to attach XDP to. Clients on other interfaces are still served.
    pub fn interface(mut self, name: impl Into<String>) -> Self {
        self.interface = Some(name.into());
        self
    }

    /// Adds an address to listen on, up to eight. `[::]` also takes IPv4, unless that has a
    /// listener of its own on the same port.
    pub fn listen(mut self, address: SocketAddr) -> Self {
        self.addresses.push(address);
        self
    }

    /// The number of workers, up to 1,024. It may exceed the number of CPUs or of queues.
    pub fn workers(mut self, count: usize) -> Self {
        self.workers = Some(count);
        self
    }

    /// Insists on a back end, or leaves the choice open.
    pub fn backend(mut self, backend: Backend) -> Self {
        self.backend = backend;
        self
    }

    /// Insists on AF_XDP's zero-copy mode, or rules it out.
    pub fn zero_copy(mut self, zero_copy: ZeroCopy) -> Self {
        self.zero_copy = zero_copy;
        self
    }

    /// Chooses how AF_XDP sends.
    pub fn tx(mut self, tx: Tx) -> Self {
        self.tx = tx;
        self
    }

    /// quinn's settings for every endpoint. The connection ID generator is replaced.
    pub fn endpoint_config(mut self, config: EndpointConfig) -> Self {
        self.endpoint_config = config;
        self
    }

    /// How long [`Server::shutdown`](crate::Server::shutdown) lets connections go on. Ten
    /// seconds by default.
    pub fn shutdown_grace(mut self, grace: Duration) -> Self {
        self.shutdown_grace = grace;
        self
    }

    /// Takes the ports and sets up the back end, in the calling thread's network namespace.
    pub fn bind(self) -> Result<Datapath, Error> {
        Datapath::bind(self.resolve()?)
    }

    /// Fills in what is implied, and refuses what contradicts.
    fn resolve(mut self) -> Result<Self, Error> {
        let invalid = |message: String| Err(Error::InvalidSettings(message));
        if self.addresses.is_empty() {
            self.addresses.push(DEFAULT_ADDRESS);
        }
        if self.addresses.len() > QP_MAX_LISTENERS as usize {
            return invalid(format!(
                "there can be at most {QP_MAX_LISTENERS} addresses; listen on [::] or 0.0.0.0 instead"
            ));
        }
        if let Some(count) = self
            .workers
            .filter(|count| !(1..=MAX_WORKERS).contains(count))
        {
            return invalid(format!(
                "{count} workers cannot serve; choose 1 to {MAX_WORKERS}"
            ));
        }
        if self.zero_copy == ZeroCopy::On || self.tx == Tx::Xdp {
            if !matches!(self.backend, Backend::Auto | Backend::Xdp) {
                return invalid(format!(
                    "zero-copy mode and the TX ring are AF_XDP's; drop them or the {} back end",
                    self.backend
                ));
            }
            self.backend = Backend::Xdp;
        }
        if self.backend == Backend::Xdp && self.interface.is_none() {
            return invalid(
                "AF_XDP needs an interface; name the one that clients arrive on".into(),
            );
        }
        Ok(self)
    }
}
