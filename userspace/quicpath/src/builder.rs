//! The settings of a datapath.

use std::{
    fmt,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    num::NonZeroU64,
    path::PathBuf,
    time::Duration,
};

use quicpath_ebpf::QP_MAX_LISTENERS;
use quinn::EndpointConfig;
use serde::Serialize;

use crate::{
    Datapath, Diagnosis, Error, assembly, lane::Pacing, placement, topology::Topology,
    worker::Timing,
};

const DEFAULT_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V6(Ipv6Addr::UNSPECIFIED), 4433);
/// Two full trains.
const DEFAULT_BURST: usize = 90;
const DEFAULT_NAP: Duration = Duration::from_micros(100);
/// Longer ones could overflow a ring, and would pass for network delay.
const MAX_NAP: Duration = Duration::from_millis(1);
const MAX_WORKERS: usize = 1024;

/// How packets move between the NIC and the workers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Backend {
    /// The fastest that can be had. [`Datapath::fallbacks`] says why it was not a faster one.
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
    pub(crate) client_ip: Option<IpAddr>,
    pub(crate) workers: Option<usize>,
    pub(crate) backend: Backend,
    pub(crate) zero_copy: ZeroCopy,
    pub(crate) tx: Tx,
    pub(crate) uring_zero_copy: bool,
    pub(crate) uring_sqpoll: bool,
    pub(crate) busy_poll: Option<Duration>,
    pub(crate) capture: Option<PathBuf>,
    pub(crate) pacing: Pacing,
    pub(crate) endpoint_config: EndpointConfig,
    pub(crate) timing: Timing,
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
            client_ip: None,
            workers: None,
            backend: Backend::Auto,
            zero_copy: ZeroCopy::Auto,
            tx: Tx::Auto,
            uring_zero_copy: false,
            uring_sqpoll: false,
            busy_poll: None,
            capture: None,
            pacing: Pacing {
                max_burst: DEFAULT_BURST,
                max_rate: None,
            },
            endpoint_config: EndpointConfig::default(),
            timing: Timing {
                grace: Duration::from_secs(10),
                nap: DEFAULT_NAP,
            },
        }
    }

    /// The interface to attach XDP to, or a VLAN on it. Clients on other interfaces are still served.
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

    /// Gives each worker a client endpoint, with a port of its own on this address. `::` can dial
    /// both IPv6 and IPv4.
    ///
    /// A server finds it in [`Worker::client`](crate::Worker::client). Without [`Self::listen`],
    /// nothing listens, and there is one worker by default: see [`Datapath::into_client`].
    pub fn dial_from(mut self, ip: IpAddr) -> Self {
        self.client_ip = Some(ip);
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

    /// Has io_uring send long trains without copying them. Off by default. Implies its back end.
    ///
    /// A worker's next batch then waits until the device has let go of the last.
    pub fn uring_zero_copy(mut self, on: bool) -> Self {
        self.uring_zero_copy = on;
        self
    }

    /// Gives each ring a kernel thread that does its system calls, and sleeps after 10 ms without
    /// work. It wants a CPU of its own. Off by default. Implies the io_uring back end.
    pub fn uring_sqpoll(mut self, on: bool) -> Self {
        self.uring_sqpoll = on;
        self
    }

    /// Has a worker keep polling for this long after each packet, and only then sleep. That trades
    /// CPU for latency. With AF_XDP it polls the driver too. Off by default.
    pub fn busy_poll(mut self, window: Duration) -> Self {
        self.busy_poll = Some(window).filter(|window| !window.is_zero());
        self
    }

    /// How long a worker of [`Datapath::serve`] lets packets pile up before it waits for them,
    /// during a long upload or while dozens of peers are active. That trades latency for CPU.
    /// 100 µs by default, and at most 1 ms. Zero turns it off, and so does busy polling.
    pub fn coalesce(mut self, time: Duration) -> Self {
        self.timing.nap = time;
        self
    }

    /// Writes every datagram to a pcapng file, since tcpdump cannot see the fast path. Those that
    /// the disk is too slow for are left out and counted. The file has no limit on its size.
    pub fn capture(mut self, path: impl Into<PathBuf>) -> Self {
        self.capture = Some(path.into());
        self
    }

    /// The most datagrams that leave back to back for one peer, 90 by default. Fewer are gentler
    /// on shallow queues, and cost more CPU.
    pub fn max_burst(mut self, datagrams: usize) -> Self {
        self.pacing.max_burst = datagrams;
        self
    }

    /// A ceiling on what each peer (address and port) is sent, in bits of UDP payload per second.
    ///
    /// Trains get departure times through `SO_TXTIME`. Without the fq qdisc the ceiling still
    /// holds, in bursts of up to 4 ms, and [`Datapath::fallbacks`] says so.
    pub fn max_peer_rate(mut self, bits_per_second: NonZeroU64) -> Self {
        self.pacing.max_rate = Some(bits_per_second);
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
        self.timing.grace = grace;
        self
    }

    /// Takes the ports and sets up the back end, in the calling thread's network namespace.
    pub fn bind(self) -> Result<Datapath, Error> {
        assembly::bind(&self.resolve()?)
    }

    /// Reports what the host offers for the interface, addresses and workers. It changes nothing,
    /// and is safe beside a running server.
    pub fn diagnose(self) -> Result<Diagnosis, Error> {
        Diagnosis::of(&self.resolve()?)
    }

    /// As yet without queues.
    pub(crate) fn topology(&self) -> Result<Topology, Error> {
        let workers = match self.workers {
            Some(count) => count,
            None if self.addresses.is_empty() => 1,
            None => placement::allowed_cpus()?.len(),
        };
        Ok(Topology {
            listeners: self.addresses.len() as u32,
            has_clients: self.client_ip.is_some(),
            workers: workers as u32,
            queues: 0,
        })
    }

    /// Fills in what is implied, and refuses what contradicts.
    fn resolve(mut self) -> Result<Self, Error> {
        let invalid = |message: String| Err(Error::InvalidSettings(message));
        if self.addresses.is_empty() && self.client_ip.is_none() {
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
        if self.timing.nap > MAX_NAP {
            return invalid("packets cannot be coalesced for more than 1 ms; choose less".into());
        }
        if self.busy_poll.is_some() {
            self.timing.nap = Duration::ZERO;
        }
        if self.pacing.max_burst == 0 {
            return invalid("a burst of 0 datagrams sends nothing; choose 1 or more".into());
        }
        for (backend, is_implied, options) in [
            (
                Backend::Xdp,
                self.zero_copy == ZeroCopy::On || self.tx == Tx::Xdp,
                "zero-copy mode and the TX ring are AF_XDP's",
            ),
            (
                Backend::Uring,
                self.uring_zero_copy || self.uring_sqpoll,
                "zero-copy sends and SQPOLL are io_uring's",
            ),
        ] {
            match self.backend {
                _ if !is_implied => {}
                Backend::Auto => self.backend = backend,
                other if other != backend => {
                    return invalid(format!("{options}; drop them or the {other} back end"));
                }
                _ => {}
            }
        }
        if self.backend == Backend::Xdp && self.interface.is_none() {
            return invalid(
                "AF_XDP needs an interface; name the one that packets arrive on".into(),
            );
        }
        Ok(self)
    }
}
