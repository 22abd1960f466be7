//! A user's settings, held in the structures that the lower layers take.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    num::{NonZeroU32, NonZeroU64},
    path::PathBuf,
    time::Duration,
};

use ipnet::IpNet;
use rustix::thread::CpuSet;
use serde::Serialize;

use crate::{
    bpf::Slot,
    host::privilege::User,
    io::{
        udp::uring::probe::UringOptions,
        xsk::plan::{XskSettings, ZeroCopy},
    },
    lane::{pacing::Pacing, router::Tx},
    packet::quic_lb::QuicLbSettings,
    runtime::{placement::CpuSettings, worker::WorkerSettings},
    stack::{EndpointConfig, FrontEndSettings},
    takeover::identity::IdentitySettings,
};

const DEFAULT_GRACE: Duration = Duration::from_secs(10);
const DEFAULT_MODERATION: Duration = Duration::from_micros(150);
const DEFAULT_JUNK_RATE: u32 = 250;

/// How packets move between the NIC and the workers.
// A new one goes last, since programs can see the discriminants.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Backend {
    /// The fastest that can be had. [`Datapath::fallbacks`](crate::Datapath::fallbacks) says why it was not a faster one.
    #[default]
    Auto,
    /// AF_XDP, with kernel sockets for what it declines. Needs a NIC whose driver has native XDP,
    /// `CAP_BPF`, `CAP_NET_ADMIN`, `CAP_NET_RAW`, and `CAP_IPC_LOCK` or enough locked memory.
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

/// Collects settings, and binds a [`Datapath`](crate::Datapath) with them.
#[derive(Debug, Clone)]
#[must_use]
pub struct Builder {
    pub(super) xsk: XskSettings,
    pub(super) addresses: Vec<SocketAddr>,
    pub(super) client_ip: Option<IpAddr>,
    pub(super) workers: Option<usize>,
    pub(super) cpus: CpuSettings,
    pub(super) backend: Backend,
    pub(super) tx: Tx,
    pub(super) uring: UringOptions,
    pub(super) capture: Option<PathBuf>,
    pub(super) pacing: Pacing,
    pub(super) junk_rate: Option<NonZeroU32>,
    pub(super) allow: Vec<IpNet>,
    pub(super) deny: Vec<IpNet>,
    pub(super) identity: IdentitySettings,
    pub(super) front_end: FrontEndSettings,
    pub(super) worker_settings: WorkerSettings,
    pub(super) user: Option<User>,
    pub(super) observation: Option<Observation>,
}

/// What [`Builder::observe`] asks for.
#[derive(Debug, Clone, Copy)]
pub(super) struct Observation {
    pub(super) metrics: Option<SocketAddr>,
}

impl Default for Builder {
    fn default() -> Self {
        Self::new()
    }
}

impl Builder {
    /// `[::]:4433`, and one worker for each CPU that the affinity mask and the cgroup's quota allow.
    pub fn new() -> Self {
        Self {
            xsk: XskSettings::default(),
            addresses: Vec::new(),
            client_ip: None,
            workers: None,
            cpus: CpuSettings::default(),
            backend: Backend::Auto,
            tx: Tx::Auto,
            uring: UringOptions::default(),
            capture: None,
            pacing: Pacing::default(),
            junk_rate: NonZeroU32::new(DEFAULT_JUNK_RATE),
            allow: Vec::new(),
            deny: Vec::new(),
            identity: IdentitySettings::default(),
            front_end: FrontEndSettings::default(),
            worker_settings: WorkerSettings {
                grace: DEFAULT_GRACE,
                moderation: DEFAULT_MODERATION,
                has_local_tasks: false,
            },
            user: None,
            observation: None,
        }
    }

    /// Adds a NIC to attach XDP to, or a VLAN, macvlan, bond or bridge, which stands for the NICs under
    /// it. No other NIC is taken then, but clients on other interfaces are still served.
    ///
    /// Without any, the addresses to listen on decide. One interface's own address takes that
    /// interface. A wildcard, or an address on `lo`, takes every NIC that has an address or a default
    /// route, up to eight. If attaching may take its link down, a NIC is taken only under a default
    /// route, and only at the start; [`Monitor::fallbacks`](crate::Monitor::fallbacks) names any other.
    /// A datapath that only dials out takes none.
    pub fn interface(mut self, name: impl Into<String>) -> Self {
        self.xsk.interfaces.push(name.into());
        self
    }

    /// Leaves the interface's XDP hook to your own program, which calls quicpath's with `bpf_tail_call`.
    /// `map` is the path where your program's `BPF_MAP_TYPE_PROG_ARRAY` is pinned, and `slot` is an
    /// empty entry of it. [`Monitor::fallbacks`](crate::Monitor::fallbacks) tells if no packet arrives that way.
    pub fn tail_call(mut self, map: impl Into<PathBuf>, slot: u32) -> Self {
        self.xsk.slot = Some(Slot {
            map: map.into(),
            index: slot,
        });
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
    /// nothing listens, and there is one worker by default: see [`Datapath::into_client`](crate::Datapath::into_client).
    pub fn dial_from(mut self, ip: IpAddr) -> Self {
        self.client_ip = Some(ip);
        self
    }

    /// The number of workers, up to 1,024. It may exceed the number of CPUs or of queues.
    pub fn workers(mut self, count: usize) -> Self {
        self.workers = Some(count);
        self
    }

    /// The CPUs that workers run on, all of which must be in the affinity mask. By default there is
    /// then one worker for each.
    pub fn cpus(mut self, cpus: impl IntoIterator<Item = usize>) -> Self {
        // One more than there can be, so that an endless range is refused too.
        self.cpus.cpus = Some(cpus.into_iter().take(CpuSet::MAX_CPU + 1).collect());
        self
    }

    /// Whether each worker is pinned to one CPU. A thread that its tasks start inherits the pin,
    /// except for those of `spawn_blocking`.
    ///
    /// By default they are pinned, unless a cgroup's quota allows fewer CPUs than the affinity mask
    /// and none were [chosen](Self::cpus).
    pub fn pin(mut self, on: bool) -> Self {
        self.cpus.pins = Some(on);
        self
    }

    /// Insists on a back end, or leaves the choice open.
    pub fn backend(mut self, backend: Backend) -> Self {
        self.backend = backend;
        self
    }

    /// Insists on AF_XDP's zero-copy mode, which implies that back end, or rules the mode out.
    pub fn zero_copy(mut self, zero_copy: ZeroCopy) -> Self {
        self.xsk.zero_copy = zero_copy;
        self
    }

    /// Chooses how AF_XDP sends. [`Tx::Xdp`] implies that back end.
    pub fn tx(mut self, tx: Tx) -> Self {
        self.tx = tx;
        self
    }

    /// How long a flow may use AF_XDP before the kernel must pass some of its packets again. It is
    /// the longest that a change to the host's rules can go unnoticed. From 100 ms to 25 s, and 4 s
    /// by default.
    pub fn lease(mut self, time: Duration) -> Self {
        self.xsk.lease = time;
        self
    }

    /// Has io_uring send trains of 16 KiB or more without copying them. Off by default. Implies its back end.
    ///
    /// A worker's next batch then waits until the device has let go of the last.
    pub fn uring_zero_copy(mut self, on: bool) -> Self {
        self.uring.zero_copy_send = on;
        self
    }

    /// Gives each io_uring a kernel thread that does its system calls, and sleeps after 10 ms without
    /// work. It wants a CPU of its own. Off by default. Implies the io_uring back end.
    pub fn uring_sqpoll(mut self, on: bool) -> Self {
        self.uring.sqpoll = on;
        self
    }

    /// Has a worker keep polling for this long after each packet, and only then sleep. That trades
    /// CPU for latency. With AF_XDP it polls the driver too. Off by default.
    pub fn busy_poll(mut self, window: Duration) -> Self {
        self.front_end.busy_poll = Some(window).filter(|window| !window.is_zero());
        self
    }

    /// How long a worker of [`Datapath::serve`](crate::Datapath::serve) lets packets pile up before it waits for them,
    /// during a long upload or while dozens of peers are active. That trades latency for CPU.
    /// 150 µs by default, and at most 1 ms. Zero turns it off, and so does busy polling.
    pub fn coalesce(mut self, time: Duration) -> Self {
        self.worker_settings.moderation = time;
        self
    }

    /// Lets the tasks of [`Datapath::serve`](crate::Datapath::serve) call [`tokio::task::spawn_local`],
    /// so that one program can run on quinn and on the [direct engine](crate::direct). Off by default,
    /// because a `LocalSet` of the program's own then no longer gets those tasks.
    pub fn local_tasks(mut self, local: bool) -> Self {
        self.worker_settings.has_local_tasks = local;
        self
    }

    /// Hands quinn each received batch of datagrams whole, as a socket with GRO does. That saves
    /// bulk uploads a copy, but lets a peer hold 64 KB of memory with each byte of a stream that it
    /// sends out of order. Off by default; turn it on only for peers that you trust.
    pub fn whole_batches(mut self, whole: bool) -> Self {
        self.front_end.whole_batches = whole;
        self
    }

    /// Writes every datagram to a pcapng file, since tcpdump sees only a sample of the fast path. Those that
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
    /// holds, in bursts of up to 4 ms, and [`Datapath::fallbacks`](crate::Datapath::fallbacks) says so.
    pub fn max_peer_rate(mut self, bits_per_second: NonZeroU64) -> Self {
        self.pacing.max_rate = Some(bits_per_second);
        self
    }

    /// quinn's settings for every endpoint. The connection ID generator and the reset key are
    /// replaced. For resets after a crash, see [`Self::key_file`].
    pub fn endpoint_config(mut self, config: EndpointConfig) -> Self {
        self.front_end.endpoint_config = Some(config);
        self
    }

    /// How long [`Server::shutdown`](crate::Server::shutdown) lets connections go on. Ten
    /// seconds by default.
    pub fn shutdown_grace(mut self, grace: Duration) -> Self {
        self.worker_settings.grace = grace;
        self
    }

    /// How many packets without one of our IDs the socket filter lets through, each second and of
    /// each kind, times the number of workers. 250 by default. Real handshakes earn theirs back.
    ///
    /// With `None` it also stops dropping what cannot be QUIC, and a flow needs no ID for a lease.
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
    /// is missing. After a crash, clients then get a reset and not a timeout.
    pub fn key_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.identity.key_file = Some(path.into());
        self
    }

    /// Issues connection IDs that QUIC-LB load balancers can route, encrypted if there is a key.
    ///
    /// The configuration's number is 0 to 6. The server ID has 1 to 3 bytes, and the nonce the
    /// rest of 7.
    pub fn quic_lb(mut self, config_id: u8, server_id: &[u8], key: Option<[u8; 16]>) -> Self {
        let server_id = server_id.into();
        self.identity.quic_lb = Some(QuicLbSettings {
            config_id,
            server_id,
            key,
        });
        self
    }

    /// Has [`Self::bind`] turn the whole process into this user, without capabilities, once XDP is
    /// set up. It reaches every thread, as [`drop_capabilities`](crate::drop_capabilities) does. A
    /// process that is this user already gets the group and the groups too, or fails if it may not
    /// change them.
    ///
    /// A fast path that is lost afterwards returns only by a [takeover](Self::take_over).
    pub fn run_as(mut self, uid: u32, gid: u32, groups: &[u32]) -> Self {
        let groups = groups.into();
        self.user = Some(User { uid, gid, groups });
        self
    }

    /// Makes `quicpath stats` and `quicpath sources` work for this program. With an address, it also
    /// serves `/metrics` for Prometheus and `/healthz` there. One thread answers them.
    ///
    /// Anyone in the network namespace may read the counters. Only root and the program's own user
    /// may change the sources. Off by default.
    #[cfg(feature = "observe")]
    pub fn observe(mut self, metrics: Option<SocketAddr>) -> Self {
        self.observation = Some(Observation { metrics });
        self
    }

    /// Lets a process of root or the serving user [take over](Self::take_over) from
    /// [`Datapath::serve`](crate::Datapath::serve). Off by default.
    pub fn upgradable(mut self, on: bool) -> Self {
        self.identity.is_upgradable = on;
        self
    }
}
