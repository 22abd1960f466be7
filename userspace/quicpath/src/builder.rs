//! The settings of a datapath.

mod foresight;

use std::{
    net::{IpAddr, Ipv6Addr, SocketAddr},
    num::{NonZeroU32, NonZeroU64},
    path::PathBuf,
    time::Duration,
};

use quicpath_ebpf::QP_MAX_LISTENERS;
use quinn::EndpointConfig;

use crate::{
    Backend, Datapath, Diagnosis, Error, IpNet, Predecessor, Tx, ZeroCopy, assembly, lane::Pacing,
    placement, quic_lb, succession::restart, topology::Topology, user::User, worker::Timing,
};

const DEFAULT_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V6(Ipv6Addr::UNSPECIFIED), 4433);
/// Two full trains.
const DEFAULT_BURST: usize = 90;
const DEFAULT_NAP: Duration = Duration::from_micros(100);
/// Longer ones could overflow a ring, and would pass for network delay.
const MAX_NAP: Duration = Duration::from_millis(1);
const DEFAULT_JUNK_RATE: u32 = 250;
const MAX_WORKERS: usize = 1024;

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
    pub(crate) junk_rate: Option<NonZeroU32>,
    pub(crate) allow: Vec<IpNet>,
    pub(crate) deny: Vec<IpNet>,
    pub(crate) key_file: Option<PathBuf>,
    pub(crate) quic_lb: Option<quic_lb::Settings>,
    pub(crate) user: Option<User>,
    pub(crate) is_upgradable: bool,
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
            junk_rate: NonZeroU32::new(DEFAULT_JUNK_RATE),
            allow: Vec::new(),
            deny: Vec::new(),
            key_file: None,
            quic_lb: None,
            user: None,
            is_upgradable: false,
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

    /// quinn's settings for every endpoint. The connection ID generator and the reset key are
    /// replaced. For resets after a crash, see [`Self::key_file`].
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

    /// How many packets without one of our IDs the BPF programs let through, each second and of
    /// each kind, times the number of workers. 250 by default. Real handshakes earn theirs back.
    ///
    /// With `None` they also stop dropping what cannot be QUIC.
    pub fn junk_rate(mut self, per_second: Option<NonZeroU32>) -> Self {
        self.junk_rate = per_second;
        self
    }

    /// Lets this prefix in, and shuts out all that no allowed one covers. See [`Sources`](crate::Sources).
    pub fn allow(mut self, prefix: IpNet) -> Self {
        self.allow.push(prefix);
        self
    }

    /// Drops the packets of this prefix, on every back end. See [`Sources`](crate::Sources).
    pub fn deny(mut self, prefix: IpNet) -> Self {
        self.deny.push(prefix);
        self
    }

    /// Keeps the keys of connection IDs, stateless resets and tokens in a file, which is made if it
    /// is missing. After a crash, clients then get a reset and not a time-out.
    pub fn key_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.key_file = Some(path.into());
        self
    }

    /// Issues connection IDs that QUIC-LB load balancers can route, encrypted if there is a key.
    ///
    /// The configuration's number is 0 to 6. The server ID has 1 to 3 bytes, and the nonce the
    /// rest of 7.
    pub fn quic_lb(mut self, config_id: u8, server_id: &[u8], key: Option<[u8; 16]>) -> Self {
        let server_id = server_id.into();
        self.quic_lb = Some(quic_lb::Settings {
            config_id,
            server_id,
            key,
        });
        self
    }

    /// Has [`Self::bind`] turn the whole process into this user, without capabilities, once XDP is
    /// set up. Call that before any other thread is started. A process that is this user already
    /// gets the group and the groups too, or fails if it may not change them.
    ///
    /// A fast path that is lost afterwards returns only by a [takeover](Self::take_over).
    pub fn run_as(mut self, uid: u32, gid: u32, groups: &[u32]) -> Self {
        let groups = groups.into();
        self.user = Some(User { uid, gid, groups });
        self
    }

    /// Lets a process of root or the serving user [take over](Self::take_over) from
    /// [`Datapath::serve`]. Off by default.
    pub fn upgradable(mut self, on: bool) -> Self {
        self.is_upgradable = on;
        self
    }

    /// Takes the ports and sets up the back end, in the calling thread's network namespace.
    ///
    /// An [upgradable](Self::upgradable) server also gets its ports from old processes whose
    /// successor has ended, and waits up to three seconds for a port to come free.
    pub fn bind(self) -> Result<Datapath, Error> {
        let settings = self.resolve()?;
        if settings.is_upgradable {
            return restart::bind(&settings);
        }
        assembly::bind(&settings, None)
    }

    /// As [`Self::bind`], with the ports of a running server, which has the same addresses and
    /// number of workers. The new one is [upgradable](Self::upgradable) in turn.
    ///
    /// From [`Datapath::serve`] on, new connections come here, and the old server finishes its own.
    pub fn take_over(self, predecessor: Predecessor) -> Result<Datapath, Error> {
        let settings = self.upgradable(true).resolve()?;
        predecessor.check_fit(&settings.addresses, settings.workers)?;
        assembly::bind(
            &settings.workers(predecessor.offer.workers as usize),
            Some(predecessor),
        )
    }

    /// Looks for what [`Self::bind`] would refuse: in the settings, the files that they name, the
    /// addresses, the privileges and the interface. It changes nothing, and passes beside a
    /// running server, so it does not tell whether a port or the XDP hook is free.
    pub fn check(&self) -> Result<(), Error> {
        foresight::check(&self.clone().resolve()?)
    }

    /// Reports what the host offers for the interface, addresses and workers. It changes nothing,
    /// and is safe beside a running server.
    pub fn diagnose(&self) -> Result<Diagnosis, Error> {
        Diagnosis::of(&self.clone().resolve()?)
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
        self.quic_lb.iter().try_for_each(quic_lb::Settings::check)?;
        if self.user.as_ref().is_some_and(|user| user.uid == 0) {
            return invalid("root cannot do without its privileges; name an ordinary user".into());
        }
        // To the kernel, this number means "leave it as it is".
        if (self.user.as_ref()).is_some_and(|user| [user.uid, user.gid].contains(&u32::MAX)) {
            return invalid(format!(
                "{} is no user or group; name an ordinary one",
                u32::MAX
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
