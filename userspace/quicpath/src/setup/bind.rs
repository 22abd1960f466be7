//! Carries out a plan: takes the ports, and tries the back ends from the fastest down until one works.

use std::{net::UdpSocket, os::fd::OwnedFd, sync::Arc};

use rustix::{
    net::{TxTimeFlags, sockopt},
    time::ClockId,
};

use super::{builder::Backend, observer::Observer, plan::Plan};
use crate::{
    bpf::{filter::replace_filter, steering::Steering},
    error::{During, Error},
    fallback::{FallbackKind, Fallbacks, announce},
    host::{devices::Qdiscs, drivers::XskMode, memory::check_buffers, privilege},
    io::{
        capture::Capture,
        udp::{
            bind::{bind_listener, prepare_for_reports},
            uring::{driver::IdleUring, probe::UringFeatures},
        },
        xsk::fast_path::{FastPath, Started},
    },
    lane::router::Tx,
    packet::topology::{Listener, Topology},
    takeover::{identity::Identity, predecessor::Predecessor},
};

/// What a start has gathered so far.
pub(super) struct Setup {
    pub(super) plan: Plan,
    pub(super) identity: Arc<Identity>,
    pub(super) fallbacks: Fallbacks,
    /// Beside another back end, it waits for the XDP hook.
    pub(super) xdp: Option<Started>,
    pub(super) steering: Option<Arc<Steering>>,
    /// As in the plan, with the ports that the kernel chose.
    pub(super) listeners: Vec<Listener>,
    /// One for each lane, or none.
    pub(super) urings: Vec<IdleUring>,
    /// In the order of [`Topology::lanes`].
    pub(super) udp: Vec<UdpSocket>,
    pub(super) capture: Option<Arc<Capture>>,
    pub(super) observer: Option<Observer>,
    /// Dropped last, so that after a failure the old process resumes only once this one has let go.
    pub(super) predecessor: Option<Predecessor>,
}

pub(super) fn bind(plan: Plan, predecessor: Option<Predecessor>) -> Result<Setup, Error> {
    let mut setup = Setup::new(plan, predecessor)?;
    setup.take_ports()?;
    setup.xdp = setup.start_xdp()?;
    setup.steering = setup.attach_socket_programs()?;
    setup.prepare_sockets()?;

    // Threads and io_urings keep the privileges that they are made with, so they come after this.
    if let Some(user) = &setup.plan.settings.user {
        user.assume()?;
    }
    if let Some(xdp) = &mut setup.xdp {
        xdp.run()?;
    }
    // Beside AF_XDP the kernel socket mostly carries long trains, where io_uring gains nothing.
    if setup.xsk_mode().is_none() {
        let urings = setup.try_backend(Backend::Uring, || setup.start_urings())?;
        setup.urings = urings.unwrap_or_default();
    }
    if let Some(path) = &setup.plan.settings.capture {
        setup.capture = Capture::create(path, setup.predecessor.is_some(), &setup.fallbacks)?;
    }
    Ok(setup)
}

impl Setup {
    fn new(plan: Plan, predecessor: Option<Predecessor>) -> Result<Self, Error> {
        let (settings, fallbacks) = (&plan.settings.identity, Fallbacks::default());
        Ok(Self {
            identity: Identity::new(settings, plan.topology, predecessor.as_ref(), &fallbacks)?
                .into(),
            listeners: plan.listeners().collect(),
            plan,
            fallbacks,
            xdp: None,
            steering: None,
            urings: Vec::new(),
            udp: Vec::new(),
            capture: None,
            observer: None,
            predecessor,
        })
    }

    /// `None` unless AF_XDP sockets are bound.
    pub(super) fn xsk_mode(&self) -> Option<XskMode> {
        self.xdp.as_ref()?.mode
    }

    /// The observer's too, since a low port needs the privileges.
    fn take_ports(&mut self) -> Result<(), Error> {
        if let Some(predecessor) = &mut self.predecessor {
            self.udp.append(&mut predecessor.sockets);
        }
        for listener in &mut self.listeners {
            if self.predecessor.is_none() || listener.client_of.is_some() {
                (self.udp).extend(bind_listener(listener, self.plan.topology.workers)?);
            }
        }
        if let Some(observation) = self.plan.settings.observation {
            let (address, predecessor) = (self.listeners[0].address, self.predecessor.as_mut());
            self.observer = Some(Observer::open(
                observation,
                address,
                predecessor,
                &mut self.plan.rules,
                &self.fallbacks,
            )?);
        }
        Ok(())
    }

    /// Tries a back end if the plan does. Only `Auto` may pass over one that fails.
    fn try_backend<T>(
        &self,
        backend: Backend,
        start: impl FnOnce() -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        if !self.plan.tries(backend) {
            return Ok(None);
        }
        match start() {
            Err(reason) if self.plan.settings.backend == Backend::Auto => {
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

    /// A predecessor may be unable to get the NICs back, so it is asked for them only after all that
    /// can be done without them.
    fn start_xdp(&self) -> Result<Option<Started>, Error> {
        let (nics, listeners) = (&self.plan.nics, &self.listeners);
        let steering = self.try_backend(Backend::Xdp, || {
            self.plan.allows_xdp()?;
            for advice in nics
                .iter()
                .filter_map(|it| it.nic.check_jumbo_flag(it.link.mtu).err())
            {
                announce(advice);
            }
            let steering = self.load_programs(nics[0].capacity)?;
            if self.plan.settings.xsk.slot.is_none() {
                steering.verify_xdp()?;
            }
            Ok(steering)
        })?;
        let bpf_links = self.ask_predecessor_for_nics(steering.is_some())?;
        let fast_path = match steering {
            Some(steering) => self.try_backend(Backend::Xdp, || {
                FastPath::start(
                    (&self.plan.choice, nics),
                    steering,
                    listeners,
                    bpf_links,
                    &self.fallbacks,
                )
            })?,
            None => None,
        };
        (self.predecessor.iter()).try_for_each(Predecessor::check_still_waits)?;
        Ok(fast_path)
    }

    /// Returns the BPF links that it has passed on.
    fn ask_predecessor_for_nics(&self, uses_xdp: bool) -> Result<Vec<(u32, OwnedFd)>, Error> {
        let (Some(predecessor), settings) = (&self.predecessor, &self.plan.settings) else {
            return Ok(Vec::new());
        };
        if let Some(user) = &settings.user {
            user.check()?;
        }
        let wants_hook = uses_xdp && settings.xsk.slot.is_none();
        // Only an attach shows which queues a driver borrows, and with that driver it is free.
        let kept = (self.plan.nics.iter()).filter(|it| wants_hook && !it.nic.can_borrow_queues());
        predecessor.ask_for_nics(kept.map(|it| it.link.index).collect())
    }

    fn load_programs(&self, capacity: Topology) -> Result<Arc<Steering>, Error> {
        let steering = Steering::load(capacity, &self.identity.codec)?;
        steering.shed_above(self.plan.settings.junk_rate)?;
        steering.set_rules(&self.plan.rules)?;
        Ok(steering.into())
    }

    /// Attaches the programs of the listeners' sockets, as far as they are wanted and allowed.
    fn attach_socket_programs(&self) -> Result<Option<Arc<Steering>>, Error> {
        let Topology {
            listeners, workers, ..
        } = self.plan.topology;
        let (sockets, clients) = self.udp.split_at((listeners * workers) as usize);
        let steering = match self.xdp.as_ref().map(|it| &it.fast_path.steering) {
            Some(steering) => {
                steering.attach_reuseport(sockets)?;
                if let Err(reason) = steering.attach_witness(clients) {
                    let consequence = "the ports that dial out receive nothing by AF_XDP";
                    (self.fallbacks).note(FallbackKind::SocketFilter, consequence, reason);
                }
                Some(steering.clone())
            }
            None => self.steering_without_xdp(sockets),
        };
        replace_filter(steering.as_deref(), sockets, &self.fallbacks);
        Ok(steering)
    }

    fn steering_without_xdp(&self, sockets: &[UdpSocket]) -> Option<Arc<Steering>> {
        let (steers, sheds) = (
            self.plan.topology.workers > 1,
            self.plan.settings.junk_rate.is_some(),
        );
        let consequence = match (steers, sheds) {
            _ if sockets.is_empty() => return None,
            (false, false) => return None,
            (true, true) => "steering in user space and shedding no junk",
            (true, false) => "steering in user space",
            (false, true) => "shedding no junk",
        };
        let attach = || {
            privilege::require(privilege::FOR_STEERING, "a socket's BPF program")?;
            privilege::require_bpf_call()?;
            let steering = self.load_programs(self.plan.topology)?;
            steering.attach_reuseport(sockets)?;
            Ok(steering)
        };
        let note =
            |reason| (self.fallbacks).note(FallbackKind::SocketPrograms, consequence, reason);
        attach().map_err(note).ok()
    }

    /// Turns on the options that leases and a rate ceiling need, and announces what the host lacks.
    fn prepare_sockets(&self) -> Result<(), Error> {
        if let Some(Err(reason)) = self.udp.first().map(check_buffers) {
            (self.fallbacks).note(FallbackKind::SocketBuffers, "bursts may be dropped", reason);
        }
        if self.xdp.is_some() {
            (self.udp.iter().try_for_each(prepare_for_reports))
                .during("turn on SO_TIMESTAMPING")?;
        }
        if self.plan.settings.pacing.max_rate.is_none() {
            return Ok(());
        }
        for socket in &self.udp {
            sockopt::set_txtime(socket, ClockId::Monotonic, TxTimeFlags::empty())
                .during("turn on SO_TXTIME")?;
        }
        let nics = Vec::from_iter(self.plan.nics.iter().map(|it| it.link.index));
        let reason = if self.plan.settings.tx == Tx::Xdp {
            Error::unavailable("the TX ring has no departure times", "do not force it")
        } else if !Qdiscs::of_host().during("list the qdiscs")?.has_fq(&nics) {
            let name = self.plan.nics.first().map_or("IFACE", |it| &it.link.name);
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

    /// One for each lane.
    fn start_urings(&self) -> Result<Vec<IdleUring>, Error> {
        let features = UringFeatures::probe(self.plan.settings.uring, &self.fallbacks)?;
        let fallbacks = (self.plan.settings.backend == Backend::Auto).then_some(&self.fallbacks);
        self.udp
            .iter()
            .map(|socket| Ok(IdleUring::new(socket, features)?.with_fallback(fallbacks.cloned())))
            .collect()
    }
}
