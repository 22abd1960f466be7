//! Takes the ports, and tries the back ends from the fastest down until one works.

use std::{net::UdpSocket, sync::Arc};

use rustix::{
    net::{TxTimeFlags, sockopt},
    time::ClockId,
};

use super::{backend::Backend, config::Config, datapath::Datapath, observer::Observer};
use crate::{
    bpf::{
        filter::replace_filter,
        rules::Defence,
        steering::{Steering, require_bpf},
    },
    error::{During, Error},
    fallback::{FallbackKind, Fallbacks},
    host::{link::Link, nic::Nic, privilege, qdiscs::Qdiscs, socket_buffers::check_buffers},
    io::{
        udp::{
            bind::{bind_listener, prepare_for_reports},
            uring::{driver::IdleUring, probe::UringFeatures},
        },
        xsk::{
            binder::XskSettings,
            fast_path::{FastPath, LoadedFastPath},
        },
    },
    lane::{pcapng::Capture, router::Tx},
    packet::{listener::Listener, topology::Topology},
    runtime::placement::worker_cpus,
    takeover::{identity::Identity, predecessor::Predecessor},
};

/// What a start has gathered so far.
pub(super) struct Setup<'a> {
    pub(super) config: &'a Config,
    /// Those under the interface.
    pub(super) nics: Vec<Link>,
    /// Each worker's.
    pub(super) cpus: Vec<usize>,
    pub(super) identity: Identity,
    /// The addresses to listen on, then each worker's client port.
    pub(super) listeners: Vec<Listener>,
    /// In the order of [`Topology::lanes`].
    pub(super) udp: Vec<UdpSocket>,
    pub(super) fallbacks: Fallbacks,
    /// That of the settings, with the changes that a predecessor's sources have had.
    pub(super) defence: Defence,
    pub(super) observer: Option<Observer>,
    /// Dropped last, so that after a failure the old process resumes only once this one has let go.
    pub(super) predecessor: Option<Predecessor>,
}

/// The back end that works, with what it has for the lanes.
pub(super) struct Started {
    pub(super) backend: Backend,
    /// Beside another back end, it waits for the XDP hook.
    pub(super) fast_path: Option<FastPath>,
    /// One for each lane, or none.
    pub(super) urings: Vec<IdleUring>,
}

pub(super) fn bind(config: &Config, predecessor: Option<Predecessor>) -> Result<Datapath, Error> {
    let mut setup = Setup::take_ports(config, predecessor)?;
    setup.open_observer()?;
    // Few clients want XDP, so one without an interface is not told about it at each start.
    let mut loaded = if config.interface.is_none() && config.addresses.is_empty() {
        None
    } else {
        setup.try_backend(Backend::Xdp, |setup| setup.load_xdp())?
    };
    setup.ask_predecessor_for_interface(loaded.as_mut())?;
    let mut fast_path = match loaded {
        Some(loaded) => setup.try_backend(Backend::Xdp, |setup| {
            let interface = config.interface.as_deref().unwrap_or_default();
            loaded.start(interface, &setup.listeners, config.lease)
        })?,
        None => None,
    };
    if let Some(predecessor) = &setup.predecessor {
        predecessor.check_still_waits()?;
    }
    let steering = setup.attach_socket_programs(fast_path.as_ref())?;
    setup.prepare_sockets()?;
    if fast_path.is_some() {
        for socket in &setup.udp {
            prepare_for_reports(socket).during("turn on SO_TIMESTAMPING")?;
        }
    }

    // Threads and io_urings keep the privileges that they are made with, so they come after this.
    if let Some(user) = &config.user {
        user.assume()?;
    }
    if let Some(fast_path) = &mut fast_path {
        fast_path.start_watching()?;
    }
    let (backend, urings) = if fast_path.as_ref().is_some_and(|xdp| xdp.mode.is_some()) {
        // Beside AF_XDP the kernel socket mostly carries long trains, where io_uring gains nothing.
        (Backend::Xdp, Vec::new())
    } else {
        match setup.try_backend(Backend::Uring, Setup::start_uring)? {
            Some(urings) => (Backend::Uring, urings),
            None => (Backend::Udp, Vec::new()),
        }
    };
    let started = Started {
        backend,
        fast_path,
        urings,
    };
    let capture = match &config.capture {
        Some(path) => Capture::create(path, setup.predecessor.is_some(), &setup.fallbacks)?,
        None => None,
    };
    setup.into_datapath(started, steering, capture)
}

impl<'a> Setup<'a> {
    fn take_ports(config: &'a Config, mut predecessor: Option<Predecessor>) -> Result<Self, Error> {
        let (workers, fallbacks) = (config.topology.workers, Fallbacks::default());
        let nics = config.nics()?;
        let nic = nics.first().map(|link| Nic::named(&link.name));
        let inherited = predecessor
            .as_mut()
            .map(|old| std::mem::take(&mut old.sockets));
        let mut setup = Self {
            config,
            nics,
            cpus: worker_cpus(workers, &config.placement.cpus, nic.as_ref()),
            identity: Identity::new(
                &config.identity,
                config.topology,
                predecessor.as_ref(),
                &fallbacks,
            )?,
            listeners: Vec::new(),
            udp: inherited.unwrap_or_default(),
            fallbacks,
            defence: config.defence.clone(),
            observer: None,
            predecessor,
        };
        let listeners =
            (config.addresses.iter()).map(|&address| Listener::new(address, &config.addresses));
        let clients =
            (0..workers).filter_map(|worker| Some(Listener::client(config.client_ip?, worker)));
        for mut listener in listeners.chain(clients) {
            if setup.predecessor.is_none() || listener.client_of.is_some() {
                setup.udp.extend(bind_listener(&mut listener, workers)?);
            }
            setup.listeners.push(listener);
        }
        Ok(setup)
    }

    /// Before privileges are dropped, since a low port needs them.
    fn open_observer(&mut self) -> Result<(), Error> {
        if let Some(observation) = self.config.observation {
            let (address, predecessor) = (self.listeners[0].address, self.predecessor.as_mut());
            self.observer = Some(Observer::open(
                observation,
                address,
                predecessor,
                &mut self.defence.rules,
                &self.fallbacks,
            )?);
        }
        Ok(())
    }

    /// The predecessor may be unable to get the interface back, so what can be foreseen comes first.
    fn ask_predecessor_for_interface(
        &self,
        loaded: Option<&mut LoadedFastPath>,
    ) -> Result<(), Error> {
        let Some(predecessor) = &self.predecessor else {
            return Ok(());
        };
        if let Some(user) = &self.config.user {
            user.check()?;
        }
        // Only an attach shows which queues a driver borrows, and with that driver it is free.
        let stays = |link: &&Link| !Nic::named(&link.name).can_borrow_queues();
        let kept = self.nics.iter().filter(stays).map(|link| link.index);
        match loaded.filter(|_| self.config.slot.is_none()) {
            Some(loaded) => loaded.bpf_links = predecessor.ask_for_nics(kept.collect())?,
            None => _ = predecessor.ask_for_nics(Vec::new())?,
        }
        Ok(())
    }

    /// Tries a back end if the settings allow it. Only `Auto` may pass over one that fails.
    fn try_backend<T>(
        &mut self,
        backend: Backend,
        start: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        let chosen = self.config.backend;
        if chosen != Backend::Auto && chosen != backend {
            return Ok(None);
        }
        match start(self) {
            Err(reason) if chosen == Backend::Auto => {
                let (kind, consequence) = match backend {
                    Backend::Xdp => (FallbackKind::Xdp, "not using AF_XDP"),
                    _ => (FallbackKind::Uring, "not using io_uring"),
                };
                self.fallbacks.note(kind, consequence, reason);
                Ok(None)
            }
            started => started.map(Some),
        }
    }

    fn load_xdp(&self) -> Result<LoadedFastPath, Error> {
        if self.nics.is_empty() {
            return Err(self.config.why_no_interface());
        }
        let settings = XskSettings {
            position: 0,
            topology: self.config.topology,
            zero_copy: self.config.zero_copy,
            busy_poll: self.config.front_end.busy_poll.is_some(),
            cpus: self.cpus.clone(),
            slot: self.config.slot.clone(),
            fallbacks: self.fallbacks.clone(),
        };
        let mut loaded =
            LoadedFastPath::new(&self.nics, &self.identity.codec, settings, &self.defence)?;
        loaded.may_await_hook = self.config.backend == Backend::Auto && self.config.user.is_none();
        Ok(loaded)
    }

    fn start_uring(&mut self) -> Result<Vec<IdleUring>, Error> {
        let features = UringFeatures::probe(self.config.uring, &self.fallbacks)?;
        let fallbacks = (self.config.backend == Backend::Auto).then_some(&self.fallbacks);
        self.udp
            .iter()
            .map(|socket| Ok(IdleUring::new(socket, features)?.with_fallback(fallbacks.cloned())))
            .collect()
    }

    /// Attaches the programs of the listeners' sockets, as far as they are wanted and allowed.
    fn attach_socket_programs(
        &mut self,
        fast_path: Option<&FastPath>,
    ) -> Result<Option<Arc<Steering>>, Error> {
        let Topology {
            listeners, workers, ..
        } = self.config.topology;
        let (sockets, clients) = self.udp.split_at((listeners * workers) as usize);
        let (steers, sheds) = (workers > 1, self.defence.junk_rate.is_some());
        let mut steering = None;
        if let Some(fast_path) = fast_path {
            fast_path.steering.attach_reuseport(sockets)?;
            if let Err(reason) = fast_path.steering.attach_witness(clients) {
                let consequence = "the ports that dial out receive nothing by AF_XDP";
                (self.fallbacks).note(FallbackKind::SocketFilter, consequence, reason);
            }
            steering = Some(fast_path.steering.clone());
        } else if listeners > 0 && (steers || sheds) {
            let fallback = match (steers, sheds) {
                (true, true) => "steering in user space and shedding no junk",
                (true, false) => "steering in user space",
                (false, _) => "shedding no junk",
            };
            match self.steering_without_xdp(sockets) {
                Ok(loaded) => steering = Some(Arc::new(loaded)),
                Err(reason) => self
                    .fallbacks
                    .note(FallbackKind::SocketPrograms, fallback, reason),
            }
        }
        replace_filter(steering.as_deref(), sockets, &self.fallbacks);
        Ok(steering)
    }

    fn steering_without_xdp(&self, sockets: &[UdpSocket]) -> Result<Steering, Error> {
        require_bpf(privilege::FOR_STEERING, "a socket's BPF program")?;
        let steering = Steering::load(self.config.topology, 0, &self.identity.codec)?;
        steering.defend(&self.defence)?;
        steering.attach_reuseport(sockets)?;
        Ok(steering)
    }

    /// Turns on departure times if there is a rate ceiling, and announces what the host lacks.
    fn prepare_sockets(&mut self) -> Result<(), Error> {
        if let Some(Err(reason)) = self.udp.first().map(check_buffers) {
            (self.fallbacks).note(FallbackKind::SocketBuffers, "bursts may be dropped", reason);
        }
        if self.config.pacing.max_rate.is_none() {
            return Ok(());
        }
        for socket in &self.udp {
            sockopt::set_txtime(socket, ClockId::Monotonic, TxTimeFlags::empty())
                .during("turn on SO_TXTIME")?;
        }
        let nics = Vec::from_iter(self.nics.iter().map(|link| link.index));
        let reason = if self.config.tx == Tx::Xdp {
            Error::unavailable("the TX ring has no departure times", "do not force it")
        } else if !Qdiscs::of_host().during("list the qdiscs")?.has_fq(&nics) {
            let name = self.nics.first().map_or("IFACE", |link| &link.name);
            Error::unavailable(
                "there is no fq qdisc to honour SO_TXTIME",
                format!("run `tc qdisc replace dev {name} root fq`"),
            )
        } else {
            return Ok(());
        };
        let consequence = "the rate ceiling holds only in bursts of up to 4 ms";
        self.fallbacks
            .note(FallbackKind::Pacing, consequence, reason);
        Ok(())
    }
}
