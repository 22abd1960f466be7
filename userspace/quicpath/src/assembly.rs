//! Takes the ports, climbs down the back ends until one works, and assembles the lanes.

use std::{
    net::{SocketAddr, UdpSocket},
    sync::{Arc, Weak},
};

use rustix::{
    net::{TxTimeFlags, sockopt},
    time::ClockId,
};

use crate::{
    Backend, Builder, Datapath, Error, Monitor, Predecessor, Socket, Sources, Tx,
    capture::Capture,
    cid::Generator,
    error::During,
    fast_path::{self, FastPath},
    identity::Identity,
    kernel::{self, Features, IdleRing, KernelSocket, Listener},
    lane::{Strays, Wiring},
    nic::Nic,
    placement, privilege,
    route::{self, Link},
    sources::Rules,
    stats::LaneProbe,
    steer::{self, Defence, Losses, Steering},
    succession::Estate,
    topology::Topology,
    user::User,
};

struct Assembly<'a> {
    settings: &'a Builder,
    link: Option<Link>,
    topology: Topology,
    /// Each worker's.
    cpus: Vec<usize>,
    identity: Identity,
    defence: Defence,
    /// The addresses to listen on, then each worker's client port.
    listeners: Vec<Listener>,
    /// In the order of [`Topology::lanes`].
    udp: Vec<UdpSocket>,
    fallbacks: Vec<String>,
    /// Last, so that after a failure it hears of that only when the interface is free again.
    predecessor: Option<Predecessor>,
}

pub(crate) fn bind(
    settings: &Builder,
    predecessor: Option<Predecessor>,
) -> Result<Datapath, Error> {
    let mut assembly = Assembly::take_ports(settings, predecessor)?;
    if let Some(predecessor) = &assembly.predecessor {
        // It may be unable to get the interface back, so what can be foreseen comes first.
        if let (Backend::Xdp, Some(link)) = (settings.backend, &assembly.link) {
            privilege::require(privilege::FOR_XDP, "AF_XDP")?;
            fast_path::check_kind(link, &Nic::named(&link.name))?;
        }
        settings.user.iter().try_for_each(User::check)?;
        predecessor.ask_for_interface()?;
    }
    let mut fast_path = match (&settings.interface, &settings.addresses[..]) {
        // Few clients want XDP, so the others are not told about it at each start.
        (None, []) => None,
        _ => assembly.rung(Backend::Xdp, "AF_XDP", Assembly::start_xdp)?,
    };
    (assembly.predecessor.iter()).try_for_each(Predecessor::check_still_waits)?;
    let steering = assembly.steer(fast_path.as_ref())?;
    assembly.check_sockets()?;

    // Threads and rings keep the privileges that they are made with.
    settings.user.iter().try_for_each(User::assume)?;
    let rings = match &mut fast_path {
        // Beside AF_XDP the kernel socket mostly carries long trains, where a ring gains nothing.
        Some(FastPath {
            resolver, routing, ..
        }) => {
            routing
                .take()
                .map_or(Ok(()), |routing| resolver.start(routing))?;
            None
        }
        None => assembly.rung(Backend::Uring, "io_uring", Assembly::make_rings)?,
    };
    let has_predecessor = assembly.predecessor.is_some();
    let capture = match &settings.capture {
        Some(path) => Capture::create(path, has_predecessor, &mut assembly.fallbacks)?,
        None => None,
    };
    assembly.finish(fast_path, rings, steering, capture)
}

impl<'a> Assembly<'a> {
    fn take_ports(
        settings: &'a Builder,
        mut predecessor: Option<Predecessor>,
    ) -> Result<Self, Error> {
        let (topology, mut fallbacks) = (settings.topology()?, Vec::new());
        let link = settings
            .interface
            .as_deref()
            .map(Link::carrier)
            .transpose()?;
        let nic = link.as_ref().map(|link| Nic::named(&link.name));
        let inherited = predecessor
            .as_mut()
            .map(|old| std::mem::take(&mut old.sockets));
        let mut assembly = Self {
            settings,
            link,
            cpus: placement::cpus(topology.workers, nic.as_ref())?,
            topology,
            identity: Identity::new(settings, topology, predecessor.as_ref(), &mut fallbacks)?,
            defence: Defence {
                junk_rate: settings.junk_rate,
                rules: Rules::new(&settings.allow, &settings.deny)?,
            },
            listeners: Vec::new(),
            udp: inherited.unwrap_or_default(),
            fallbacks,
            predecessor,
        };
        let listeners =
            (settings.addresses.iter()).map(|&address| Listener::new(address, &settings.addresses));
        let clients = (0..topology.workers)
            .filter_map(|worker| Some(Listener::client(settings.client_ip?, worker)));
        for mut listener in listeners.chain(clients) {
            if assembly.predecessor.is_none() || listener.client_of.is_some() {
                assembly.udp.extend(listener.bind(topology.workers)?);
            }
            assembly.listeners.push(listener);
        }
        Ok(assembly)
    }

    /// Tries a back end if the settings allow it. Only `Auto` may pass over one that fails.
    fn rung<T>(
        &mut self,
        backend: Backend,
        name: &str,
        start: fn(&mut Self) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        match self.settings.backend {
            Backend::Auto => {
                let started = start(self);
                Ok(started
                    .map_err(|reason| self.fallbacks.push(format!("not using {name}: {reason}")))
                    .ok())
            }
            chosen if chosen == backend => start(self).map(Some),
            _ => Ok(None),
        }
    }

    fn start_xdp(&mut self) -> Result<FastPath, Error> {
        let link = self.link.as_ref().ok_or_else(fast_path::no_interface)?;
        let settings = fast_path::Settings {
            topology: self.topology,
            zero_copy: self.settings.zero_copy,
            busy_poll: self.settings.busy_poll.is_some(),
            cpus: self.cpus.clone(),
        };
        FastPath::start(
            link,
            &self.listeners,
            &self.identity.codec,
            settings,
            &self.defence,
            &mut self.fallbacks,
        )
    }

    fn make_rings(&mut self) -> Result<Vec<IdleRing>, Error> {
        let (poller, zero_copy) = (self.settings.uring_sqpoll, self.settings.uring_zero_copy);
        let features = Features::probe(poller, zero_copy, &mut self.fallbacks)?;
        self.udp
            .iter()
            .map(|socket| IdleRing::new(socket, features))
            .collect()
    }

    /// Attaches the programs of the listeners' sockets, as far as they are wanted and allowed.
    fn steer(&mut self, fast_path: Option<&FastPath>) -> Result<Option<Arc<Steering>>, Error> {
        let Topology {
            listeners, workers, ..
        } = self.topology;
        let sockets = &self.udp[..(listeners * workers) as usize];
        let attach =
            |steering: Arc<Steering>| steering.attach_reuseport(sockets).map(|()| steering);
        let (steers, sheds) = (workers > 1, self.defence.junk_rate.is_some());
        let fallback = match (steers, sheds) {
            (true, true) => "steering in user space and shedding no junk",
            (true, false) => "steering in user space",
            (false, _) => "shedding no junk",
        };
        let steering = match fast_path {
            Some(fast_path) => Some(attach(fast_path.steering.clone())?),
            None if listeners > 0 && (steers || sheds) => (self.load_programs().and_then(attach))
                .map_err(|reason| self.fallbacks.push(format!("{fallback}: {reason}")))
                .ok(),
            None => None,
        };
        self.fallbacks
            .extend(steer::replace_filter(steering.as_deref(), sockets).err());
        Ok(steering)
    }

    fn load_programs(&self) -> Result<Arc<Steering>, Error> {
        privilege::require(privilege::FOR_STEERING, "a socket's BPF program")?;
        let steering = Steering::load(self.topology, &self.identity.codec)?;
        steering.defend(&self.defence)?;
        Ok(steering.into())
    }

    fn check_sockets(&mut self) -> Result<(), Error> {
        if let Some(Err(reason)) = self.udp.first().map(kernel::check_buffers) {
            self.fallbacks
                .push(format!("bursts may be dropped: {reason}"));
        }
        if self.settings.pacing.max_rate.is_none() {
            return Ok(());
        }
        for socket in &self.udp {
            sockopt::set_txtime(socket, ClockId::Monotonic, TxTimeFlags::empty())
                .during("turn on SO_TXTIME")?;
        }
        let coarse = "the rate ceiling holds only in bursts of up to 4 ms";
        if self.settings.tx == Tx::Xdp {
            self.fallbacks.push(format!(
                "{coarse}: the TX ring has no departure times; do not force it"
            ));
        } else if !route::has_fq(self.link.as_ref()).during("list the qdiscs")? {
            let name = self.link.as_ref().map_or("IFACE", |link| &link.name);
            self.fallbacks.push(format!(
                "{coarse}: there is no fq qdisc to honour SO_TXTIME; run `tc qdisc replace dev {name} root fq`"
            ));
        }
        Ok(())
    }

    fn finish(
        mut self,
        fast_path: Option<FastPath>,
        rings: Option<Vec<IdleRing>>,
        steering: Option<Arc<Steering>>,
        capture: Option<Arc<Capture>>,
    ) -> Result<Datapath, Error> {
        let (settings, codec, topology) = (self.settings, self.identity.codec, self.topology);
        let backend = match (&fast_path, &rings) {
            (Some(_), _) => Backend::Xdp,
            (None, Some(_)) => Backend::Uring,
            (None, None) => Backend::Udp,
        };
        let zero_copy = fast_path
            .as_ref()
            .is_some_and(|fast_path| fast_path.zero_copy);

        let programs = steering.as_ref().map_or_else(Weak::new, Arc::downgrade);
        let sources = Sources::new(std::mem::take(&mut self.defence.rules), programs.clone());
        let Identity {
            relatives, quic_lb, ..
        } = &self.identity;
        let mut strays = (0..topology.listeners).flat_map(|listener| {
            Strays::exchange(codec, relatives.clone(), listener, steering.is_some())
        });
        let (mut rings, mut sockets) = (rings.into_iter().flatten(), Vec::new());
        for (lane, udp) in topology.lanes().zip(std::mem::take(&mut self.udp)) {
            let generator = Generator {
                codec,
                lane: topology.lane_index(lane),
                relatives: relatives.clone(),
                quic_lb: quic_lb.clone(),
            };
            let first = (!topology.is_client(lane)).then(|| self.listeners[0].address);
            sockets.push(Socket {
                worker: lane.worker,
                is_client: topology.is_client(lane),
                local_addr: udp.local_addr().during("read a socket's address")?,
                sources: (!topology.is_client(lane)).then(|| sources.clone()),
                endpoint_config: self.identity.endpoint_config(settings, &generator, first),
                generator,
                udp_state: KernelSocket::prepare(&udp).during("set a UDP socket's options")?,
                udp: Arc::new(udp),
                uring: rings.next(),
                pacing: settings.pacing,
                cpu: self.cpus[lane.worker as usize],
                wiring: fast_path.as_ref().map(|fast_path| Wiring {
                    mailbox: fast_path.mailboxes[topology.lane_index(lane) as usize].clone(),
                    resolver: fast_path.resolver.clone(),
                    tx: settings.tx,
                    has_rate_ceiling: settings.pacing.max_rate.is_some(),
                    last_doubt: None,
                }),
                busy_poll: settings.busy_poll,
                capture: capture.clone(),
                strays: strays.next(),
                steering: steering.clone(),
                counters: Arc::default(),
            });
        }

        let estate = settings
            .is_upgradable
            .then(|| self.estate(&sockets, &programs, fast_path.as_ref()));
        self.fallbacks
            .iter()
            .for_each(|line| tracing::warn!("{line}"));
        if backend == Backend::Xdp && topology.listeners > 0 {
            tracing::warn!(
                "AF_XDP bypasses the host's firewall; to block a source, deny its prefix with `--deny` or `Builder::deny`"
            );
        }
        Ok(Datapath {
            backend,
            zero_copy,
            addresses: self.addresses(),
            fallbacks: self.fallbacks,
            monitor: Monitor {
                workers: codec.workers,
                lanes: sockets.iter().map(probe).collect(),
                queues: fast_path
                    .map(|fast_path| fast_path.queues)
                    .unwrap_or_default(),
                steering: programs,
            },
            sockets,
            timing: settings.timing,
            sources,
            token_key: self.identity.token_key(),
            estate,
            predecessor: self.predecessor,
        })
    }

    fn addresses(&self) -> Vec<SocketAddr> {
        let listeners = &self.listeners[..self.topology.listeners as usize];
        listeners.iter().map(|listener| listener.address).collect()
    }

    fn estate(
        &mut self,
        sockets: &[Socket],
        steering: &Weak<Steering>,
        fast_path: Option<&FastPath>,
    ) -> Estate {
        let door = Estate::open_door(self.listeners[0].address, self.predecessor.as_mut());
        let unheard = |error| {
            self.fallbacks.push(format!(
                "no takeover will be possible: {error}; `ss -xlp` shows who has the socket"
            ))
        };
        let door = door.map_err(unheard).ok();
        let lanes = || sockets.iter().filter(|socket| !socket.is_client);
        Estate {
            secret: self.identity.secret,
            codec: self.identity.codec,
            addresses: self.addresses(),
            sockets: lanes().map(|socket| Arc::downgrade(&socket.udp)).collect(),
            inboxes: lanes()
                .filter_map(|socket| Some(socket.strays.as_ref()?.inbox(socket.counters.clone())))
                .collect(),
            relatives: self.identity.relatives.clone(),
            steering: steering.clone(),
            fast_path: fast_path.map(|fast_path| fast_path.switch.clone()),
            door,
            bequests: Vec::new(),
            is_orphan: false,
        }
    }
}

fn probe(socket: &Socket) -> LaneProbe {
    LaneProbe {
        worker: socket.worker,
        counters: socket.counters.clone(),
        losses: Losses::from_now(&socket.udp, socket.steering.as_ref()),
    }
}
