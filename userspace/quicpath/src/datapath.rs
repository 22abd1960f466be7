//! Chooses the back end and assembles the lanes.

use std::{
    fmt,
    net::{SocketAddr, UdpSocket},
    sync::{Arc, Weak},
    time::Duration,
};

use crate::{
    Backend, BoxError, Builder, Error, Monitor, Server, Socket, Tx, Worker,
    cid::CidCodec,
    error::During,
    fast_path::FastPath,
    kernel::{self, KernelSocket, Listener},
    lane::Strays,
    privilege,
    route::Link,
    stats::LaneProbe,
    steer::Steering,
    topology::Topology,
    worker,
};

/// Bound ports and an attached back end that nobody serves yet.
pub struct Datapath {
    backend: Backend,
    zero_copy: bool,
    addresses: Vec<SocketAddr>,
    fallbacks: Vec<String>,
    monitor: Monitor,
    /// In the order of [`Topology::lanes`].
    sockets: Vec<Socket>,
    shutdown_grace: Duration,
}

impl Datapath {
    /// The back end in use, which is never [`Backend::Auto`].
    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// Whether the kernel confirmed zero-copy mode on every AF_XDP socket.
    pub fn is_zero_copy(&self) -> bool {
        self.zero_copy
    }

    /// The number of workers.
    pub fn workers(&self) -> usize {
        self.monitor.workers as usize
    }

    /// The addresses that are bound, in the order they were given.
    pub fn local_addrs(&self) -> &[SocketAddr] {
        &self.addresses
    }

    /// One line for each faster choice that could not be had, with the cause and the remedy. Each
    /// is also logged as a warning.
    pub fn fallbacks(&self) -> &[String] {
        &self.fallbacks
    }

    /// A handle for reading counters while the datapath serves.
    pub fn monitor(&self) -> Monitor {
        self.monitor.clone()
    }

    /// Starts the workers, each a pinned thread with a single-threaded tokio runtime, and runs
    /// `application` on each of them once for each address.
    ///
    /// When one of these futures ends, fails or panics, the whole server shuts down, because
    /// nobody would answer that worker's share of the clients.
    pub fn serve<A, F>(self, config: quinn::ServerConfig, application: A) -> Result<Server, Error>
    where
        A: Fn(quinn::Endpoint, Worker) -> F + Clone + Send + 'static,
        F: Future<Output = Result<(), BoxError>>,
    {
        let mut by_worker: Vec<Vec<Socket>> = (0..self.workers()).map(|_| Vec::new()).collect();
        for socket in self.sockets {
            by_worker[socket.worker()].push(socket);
        }
        Server::start(by_worker, config, self.shutdown_grace, application)
    }

    /// One socket for each address and worker, for those who bring their own threads.
    pub fn into_sockets(self) -> Vec<Socket> {
        self.sockets
    }

    pub(crate) fn bind(settings: Builder) -> Result<Self, Error> {
        let link = settings.interface.as_deref().map(Link::named).transpose()?;
        let workers = match settings.workers {
            Some(count) => count,
            None => worker::allowed_cpus()?.len(),
        };
        let codec = CidCodec::random(workers as u32);

        let addresses = &settings.addresses;
        let listeners = addresses
            .iter()
            .map(|&address| Listener::new(address, addresses));
        let mut listeners: Vec<Listener> = listeners.collect();
        let mut udp = Vec::new();
        for listener in &mut listeners {
            udp.extend(listener.bind(codec.workers)?);
        }
        let topology = Topology {
            listeners: listeners.len() as u32,
            workers: codec.workers,
            queues: 0,
        };

        let mut fallbacks = Vec::new();
        let fast_path = choose_fast_path(&settings, link, &listeners, &codec, &mut fallbacks)?;
        let steering = match &fast_path {
            Some(fast_path) if workers > 1 => {
                fast_path.steering.attach_reuseport(&udp)?;
                Some(fast_path.steering.clone())
            }
            Some(fast_path) => Some(fast_path.steering.clone()),
            None if workers > 1 => steer_sockets(topology, &codec, &udp)
                .map_err(|reason| fallbacks.push(format!("steering in user space: {reason}")))
                .ok(),
            None => None,
        };
        if let Some(Err(reason)) = udp.first().map(kernel::check_buffers) {
            fallbacks.push(format!("bursts may be dropped: {reason}"));
        }

        let xsks = fast_path.as_ref().map(|fast_path| &fast_path.xsks);
        let zero_copy = xsks.is_some_and(|xsks| xsks.iter().all(|xsk| xsk.zero_copy));
        let mut strays =
            (listeners.iter()).flat_map(|_| Strays::exchange(codec, steering.is_some()));
        let mut sockets = Vec::new();
        for (lane, udp) in topology.lanes().zip(udp) {
            sockets.push(Socket {
                worker: lane.worker,
                local_addr: listeners[lane.listener as usize].address,
                codec,
                endpoint_config: settings.endpoint_config.clone(),
                udp_state: KernelSocket::prepare(&udp).during("set a UDP socket's options")?,
                udp: Arc::new(udp),
                rx_rings: Vec::new(),
                tx_ring: None,
                prefers_gso: !zero_copy && settings.tx == Tx::Auto,
                strays: strays.next().filter(|_| workers > 1),
                steering: steering.clone(),
                counters: Arc::default(),
            });
        }

        let (mut backend, mut queues) = (Backend::Udp, Vec::new());
        if let Some(fast_path) = fast_path {
            backend = Backend::Xdp;
            queues.extend(fast_path.queues.iter().map(Arc::downgrade));
            for xsk in fast_path.xsks {
                let socket = &mut sockets[topology.lane_index(xsk.lane) as usize];
                socket.rx_rings.push(xsk.rx);
                if let Some(ring) = xsk.tx {
                    socket.tx_ring = Some((ring, fast_path.resolver.clone()));
                }
            }
        }
        fallbacks.iter().for_each(|line| tracing::warn!("{line}"));
        Ok(Self {
            backend,
            zero_copy,
            addresses: listeners.iter().map(|listener| listener.address).collect(),
            fallbacks,
            monitor: Monitor {
                workers: codec.workers,
                lanes: sockets.iter().map(probe).collect(),
                queues: queues.into(),
                steering: steering.as_ref().map_or_else(Weak::new, Arc::downgrade),
            },
            sockets,
            shutdown_grace: settings.shutdown_grace,
        })
    }
}

impl fmt::Debug for Datapath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Datapath")
            .field("backend", &self.backend)
            .field("sockets", &self.sockets)
            .finish_non_exhaustive()
    }
}

fn choose_fast_path(
    settings: &Builder,
    link: Option<Link>,
    listeners: &[Listener],
    codec: &CidCodec,
    fallbacks: &mut Vec<String>,
) -> Result<Option<FastPath>, Error> {
    if !matches!(settings.backend, Backend::Auto | Backend::Xdp) {
        return Ok(None);
    }
    let unnamed = || Error::unavailable("no interface was given", "name one to attach XDP to");
    let fast_path = (link.ok_or_else(unnamed))
        .and_then(|link| FastPath::start(&link, listeners, codec, settings.zero_copy, fallbacks));
    match fast_path {
        Err(reason) if settings.backend == Backend::Auto => {
            fallbacks.push(format!("not using AF_XDP: {reason}"));
            Ok(None)
        }
        result => result.map(Some),
    }
}

fn steer_sockets(
    topology: Topology,
    codec: &CidCodec,
    udp: &[UdpSocket],
) -> Result<Arc<Steering>, Error> {
    privilege::require(privilege::FOR_STEERING, "the SO_REUSEPORT program")?;
    let steering = Steering::load(topology, codec)?;
    steering.attach_reuseport(udp)?;
    Ok(Arc::new(steering))
}

fn probe(socket: &Socket) -> LaneProbe {
    LaneProbe {
        worker: socket.worker,
        counters: socket.counters.clone(),
        udp: Arc::downgrade(&socket.udp),
        xsks: socket
            .rx_rings
            .iter()
            .map(|ring| Arc::downgrade(&ring.fd))
            .collect(),
    }
}
