//! The last step of a start: shares the sockets and the back end out among the lanes.

use std::{
    mem,
    net::SocketAddr,
    sync::{Arc, Weak},
    time::Instant,
};

use super::{
    bind::Setup,
    builder::Backend,
    datapath::{Datapath, inboxes},
    monitor::{LaneProbe, Monitor},
};
use crate::{
    bpf::{sources::Sources, steering::Steering},
    error::{During, Error},
    fallback::FallbackKind,
    host::{clock::ThreadClock, drivers::XskMode},
    io::{
        udp::socket::IdleSocket,
        xsk::{fast_path::FastPathSwitch, nics::NicList},
    },
    lane::{
        misrouted::{Exchange, SpreadBy},
        parts::{Admission, LaneParts},
        router::FastPathParts,
    },
    packet::{lease::Asker, topology::LaneId},
    stack::Socket,
    sync::lock,
    takeover::{handover::Handover, identity::Identity},
};

impl Setup {
    pub(super) fn into_datapath(mut self) -> Result<Datapath, Error> {
        let sources = Sources::new(mem::take(&mut self.plan.rules), self.programs());
        let workers = self.plan.topology.workers;
        let clocks: Arc<[Arc<ThreadClock>]> = (0..workers).map(|_| Arc::default()).collect();
        let without_xdp = if self.urings.is_empty() {
            Backend::Udp
        } else {
            Backend::Uring
        };
        let sockets = self.make_sockets(&sources, &clocks)?;
        let handover =
            (self.plan.settings.identity.is_upgradable).then(|| self.prepare_handover(&sockets));

        self.fallbacks.start_logging();
        if !self.plan.placement.pins {
            tracing::info!("workers are not pinned to CPUs");
        }
        if let Some(mode) = self.xsk_mode() {
            self.announce_choices(mode);
        }
        let plan = &self.plan;
        let monitor = Monitor {
            workers,
            clocks,
            started: Instant::now(),
            nics: (self.xdp.as_ref())
                .map_or_else(|| self.wanted_nics(), |it| it.fast_path.list.clone()),
            lanes: Arc::from_iter(sockets.iter().map(|it| LaneProbe::new(it.worker, &it.lane))),
            has_own_workers: true,
            steering: self.programs(),
            without_xdp,
            fallbacks: self.fallbacks.clone(),
        };
        let (backend, zero_copy) = monitor.carrier();
        let mut datapath = Datapath {
            backend,
            zero_copy,
            addresses: self.addresses(),
            fallbacks: Vec::from_iter(self.fallbacks.all().iter().map(ToString::to_string)),
            monitor,
            sockets,
            worker_settings: plan.settings.worker_settings,
            placement: plan.placement.clone(),
            observer: None,
            sources,
            token_key: self.identity.token_key(),
            handover,
            predecessor: None,
        };
        if let Some(sockets) = self.observer {
            datapath.add_observer(sockets)?;
        }
        // Only now, so that it is still dropped last after a failure.
        datapath.predecessor = self.predecessor;
        Ok(datapath)
    }

    /// One for each lane.
    fn make_sockets(
        &mut self,
        sources: &Sources,
        clocks: &[Arc<ThreadClock>],
    ) -> Result<Vec<Socket>, Error> {
        let (udp, mut urings) = (
            mem::take(&mut self.udp),
            mem::take(&mut self.urings).into_iter(),
        );
        let (settings, topology) = (&self.plan.settings, self.plan.topology);
        let Identity {
            codec, generations, ..
        } = &*self.identity;
        let spread_by =
            (self.steering.as_ref()).map_or(SpreadBy::Kernel, |it| SpreadBy::Program(it.groups()));
        // Client ports come last, and have none.
        let mut exchanges = (0..topology.listeners).flat_map(|listener| {
            Exchange::for_listener(*codec, generations.clone(), listener, spread_by.clone())
        });
        let socket = |(lane, udp): (LaneId, _)| {
            let first_address = (!topology.is_client(lane)).then(|| self.listeners[0].address);
            Ok(Socket {
                worker: lane.worker,
                cpu: self.plan.cpus[lane.worker as usize],
                worker_clock: clocks[lane.worker as usize].clone(),
                lane: LaneParts {
                    socket: IdleSocket::new(udp, urings.next())
                        .during("set a UDP socket's options")?,
                    fast_path: self.fast_path_parts(lane),
                    admission: exchanges.next().map(|exchange| Admission {
                        sources: sources.clone(),
                        exchange,
                    }),
                    pacing: settings.pacing,
                    capture: self.capture.clone(),
                    steering: self.steering.clone(),
                    counters: Arc::default(),
                    progress: Default::default(),
                    companion: None,
                },
                identity: (self.identity).of_lane(topology.lane_index(lane), first_address),
                settings: settings.front_end.clone(),
            })
        };
        topology.lanes().zip(udp).map(socket).collect()
    }

    fn fast_path_parts(&self, lane: LaneId) -> Option<FastPathParts> {
        let (xdp, settings, topology) =
            (self.xdp.as_ref()?, &self.plan.settings, self.plan.topology);
        // A port that dials out answers only those that it has dialled.
        let asks_for_id = settings.junk_rate.is_some() && !topology.is_client(lane);
        Some(FastPathParts::new(
            &xdp.fast_path,
            xdp.mailboxes[topology.lane_index(lane) as usize].clone(),
            Asker {
                lane,
                seat_cookie: None,
            },
            asks_for_id.then_some(self.identity.codec),
            settings.tx,
        ))
    }

    /// For a datapath without AF_XDP.
    fn wanted_nics(&self) -> NicList {
        let (plan, list) = (&self.plan, NicList::default());
        if plan.tries(Backend::Xdp) {
            *lock(&list.names) = match &plan.settings.xsk.interfaces[..] {
                [] => plan.nics.iter().map(|it| it.link.name.clone()).collect(),
                named => named.into(),
            };
        }
        list
    }

    fn prepare_handover(&mut self, sockets: &[Socket]) -> Handover {
        let listener = Handover::listen(self.listeners[0].address, self.predecessor.as_mut());
        if let Err(error) = &listener {
            let reason =
                Error::unavailable(error.to_string(), "let this process open Unix sockets");
            let consequence = "no takeover will be possible";
            (self.fallbacks).note(FallbackKind::Takeover, consequence, reason);
        }
        let listening = sockets.iter().filter(|socket| !socket.is_client());
        Handover {
            identity: self.identity.clone(),
            addresses: self.addresses(),
            sockets: Vec::from_iter(listening.map(|it| Arc::downgrade(&it.lane.socket.udp))),
            inboxes: inboxes(sockets),
            steering: self.programs(),
            fast_path: (self.xdp.as_ref()).map(|it| FastPathSwitch(Arc::downgrade(&it.fast_path))),
            listener: listener.ok(),
            descriptors: Vec::new(),
            fallbacks: self.fallbacks.clone(),
        }
    }

    fn announce_choices(&self, mode: XskMode) {
        let (settings, nic) = (&self.plan.settings, &self.plan.nics[0].nic);
        let name = &nic.name;
        match settings.front_end.busy_poll {
            Some(_) if nic.defers_interrupts(mode) => {
                tracing::info!("busy polling keeps the interrupts of {name} off")
            }
            Some(_) => tracing::info!(
                "the interrupts of {name} stay on while it is polled; to change that, set napi_defer_hard_irqs and gro_flush_timeout in /sys/class/net/{name} (zero-copy mode also needs Linux 7.3)"
            ),
            None => {}
        }
        let nic_segments = nic.segments_udp();
        let by = if nic_segments {
            "the NIC"
        } else {
            "the kernel"
        };
        match settings
            .tx
            .shortest_train(mode, nic_segments, settings.pacing)
        {
            Some(len) => tracing::info!(
                "trains of {len} or more datagrams take the kernel socket, and {by} segments them"
            ),
            None => tracing::info!("trains of any length take the TX ring"),
        }
    }

    /// With the ports that the kernel chose.
    fn addresses(&self) -> Vec<SocketAddr> {
        let listeners = &self.listeners[..self.plan.settings.addresses.len()];
        listeners.iter().map(|listener| listener.address).collect()
    }

    /// For those who are to keep no program alive.
    fn programs(&self) -> Weak<Steering> {
        self.steering
            .as_ref()
            .map_or_else(Weak::new, Arc::downgrade)
    }
}
