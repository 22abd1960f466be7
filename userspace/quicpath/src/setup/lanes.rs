//! The last step of a start: shares the sockets and the back end out among the lanes.

use std::{
    mem,
    net::SocketAddr,
    sync::{Arc, Weak},
    time::Instant,
};

use super::{
    backend::Backend,
    bind::{Setup, Started},
    datapath::Datapath,
    monitor::{LaneProbe, Monitor},
};
use crate::{
    bpf::{losses::Losses, sources::Sources, steering::Steering},
    error::{During, Error},
    fallback::FallbackKind,
    host::{clock::ThreadClock, drivers::XskMode, nic::Nic},
    io::{udp::socket::IdleSocket, xsk::fast_path::FastPath},
    lane::{
        flows::Leasing,
        misrouted::{Exchange, SpreadBy},
        parts::{Admission, FastPathParts, LaneParts},
        pcapng::Capture,
    },
    stack::Socket,
    takeover::{handover::Handover, identity::Identity},
};

impl Setup<'_> {
    pub(super) fn into_datapath(
        mut self,
        started: Started,
        steering: Option<Arc<Steering>>,
        capture: Option<Arc<Capture>>,
    ) -> Result<Datapath, Error> {
        let (config, topology) = (self.config, self.config.topology);
        let Started {
            backend,
            fast_path,
            urings,
        } = started;
        let programs = steering.as_ref().map_or_else(Weak::new, Arc::downgrade);
        let sources = Sources::new(self.defence.rules.clone(), programs.clone());
        let spread_by =
            (steering.as_ref()).map_or(SpreadBy::Kernel, |it| SpreadBy::Program(it.groups()));

        let udp = mem::take(&mut self.udp);
        let Identity {
            codec, generations, ..
        } = &self.identity;
        // Client ports come last, and have none.
        let mut exchanges = (0..topology.listeners).flat_map(|listener| {
            Exchange::for_listener(*codec, generations.clone(), listener, spread_by.clone())
        });
        let (mut urings, mut sockets) = (urings.into_iter(), Vec::new());
        let clocks: Arc<[Arc<ThreadClock>]> =
            (0..topology.workers).map(|_| Arc::default()).collect();
        for (lane, udp) in topology.lanes().zip(udp) {
            let index = topology.lane_index(lane);
            sockets.push(Socket {
                worker: lane.worker,
                cpu: self.cpus[lane.worker as usize],
                worker_clock: clocks[lane.worker as usize].clone(),
                lane: LaneParts {
                    socket: IdleSocket::new(udp, urings.next())
                        .during("set a UDP socket's options")?,
                    fast_path: fast_path.as_ref().map(|fast_path| FastPathParts {
                        mailbox: fast_path.mailboxes[index as usize].clone(),
                        host: fast_path.host.clone(),
                        leasing: Leasing {
                            terms: fast_path.terms,
                            lane,
                            steering: fast_path.steering.clone(),
                            // A port that dials out answers only those that it has dialled.
                            codec: Some(*codec).filter(|_| {
                                config.defence.junk_rate.is_some() && !topology.is_client(lane)
                            }),
                            refusals: Arc::default(),
                        },
                        drops: Arc::default(),
                        tx: config.tx,
                    }),
                    admission: exchanges.next().map(|exchange| Admission {
                        sources: sources.clone(),
                        exchange,
                    }),
                    pacing: config.pacing,
                    capture: capture.clone(),
                    steering: steering.clone(),
                    counters: Arc::default(),
                    progress: Default::default(),
                    companion: None,
                },
                identity: if topology.is_client(lane) {
                    self.identity.of_client_lane(index)
                } else {
                    self.identity
                        .of_listening_lane(index, self.listeners[0].address)
                },
                settings: config.front_end.clone(),
            });
        }

        let handover = (config.identity.is_upgradable)
            .then(|| self.prepare_handover(&sockets, &programs, fast_path.as_ref()));
        self.fallbacks.start_logging();
        if !config.placement.pins {
            tracing::info!("workers are not pinned to CPUs");
        }
        if let Some(mode) = fast_path.as_ref().and_then(|fast_path| fast_path.mode) {
            self.announce_choices(mode);
        }
        let mut datapath = Datapath {
            backend,
            zero_copy: false,
            addresses: self.addresses(),
            fallbacks: self
                .fallbacks
                .all()
                .iter()
                .map(ToString::to_string)
                .collect(),
            monitor: Monitor {
                workers: topology.workers,
                clocks,
                started: Instant::now(),
                interface: (config.interface.clone())
                    .filter(|_| matches!(config.backend, Backend::Auto | Backend::Xdp)),
                lanes: sockets.iter().map(probe).collect(),
                queues: fast_path
                    .map(|fast_path| fast_path.queues)
                    .unwrap_or_default(),
                steering: programs,
                without_xdp: if backend == Backend::Xdp {
                    Backend::Udp
                } else {
                    backend
                },
                fallbacks: self.fallbacks,
            },
            sockets,
            worker_settings: config.worker_settings,
            placement: config.placement.clone(),
            observer: None,
            sources,
            token_key: self.identity.token_key(),
            handover,
            predecessor: self.predecessor,
        };
        (datapath.backend, datapath.zero_copy) = datapath.monitor.carrier();
        if let Some(observer) = self.observer {
            datapath.add_observer(observer)?;
        }
        Ok(datapath)
    }

    fn announce_choices(&self, mode: XskMode) {
        let Some(link) = self.nics.first() else {
            return;
        };
        let (name, nic) = (&link.name, Nic::named(&link.name));
        match self.config.front_end.busy_poll {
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
        match self
            .config
            .tx
            .shortest_train(mode, nic_segments, self.config.pacing)
        {
            Some(len) => tracing::info!(
                "trains of {len} or more datagrams take the kernel socket, and {by} segments them"
            ),
            None => tracing::info!("trains of any length take the TX ring"),
        }
    }

    /// With the ports that the kernel chose.
    fn addresses(&self) -> Vec<SocketAddr> {
        let listeners = &self.listeners[..self.config.addresses.len()];
        listeners.iter().map(|listener| listener.address).collect()
    }

    fn prepare_handover(
        &mut self,
        sockets: &[Socket],
        steering: &Weak<Steering>,
        fast_path: Option<&FastPath>,
    ) -> Handover {
        let listener = Handover::listen(self.listeners[0].address, self.predecessor.as_mut());
        if let Err(error) = &listener {
            let reason =
                Error::unavailable(error.to_string(), "let this process open Unix sockets");
            (self.fallbacks).note(
                FallbackKind::Takeover,
                "no takeover will be possible",
                reason,
            );
        }
        let (mut udp, mut inboxes) = (Vec::new(), Vec::new());
        for Socket { lane, .. } in sockets {
            if let Some(admission) = &lane.admission {
                udp.push(Arc::downgrade(&lane.socket.udp));
                inboxes.push(admission.exchange.inbox(lane.counters.clone()));
            }
        }
        Handover {
            secret: self.identity.secret,
            codec: self.identity.codec,
            addresses: self.addresses(),
            sockets: udp,
            inboxes,
            generations: self.identity.generations.clone(),
            steering: steering.clone(),
            fast_path: fast_path.map(|fast_path| fast_path.switch.clone()),
            listener: listener.ok(),
            descriptors: Vec::new(),
            is_orphan: false,
            fallbacks: self.fallbacks.clone(),
        }
    }
}

fn probe(Socket { worker, lane, .. }: &Socket) -> LaneProbe {
    LaneProbe {
        worker: *worker,
        counters: lane.counters.clone(),
        losses: Losses::from_now(&lane.socket.udp, lane.steering.as_ref()),
        ring_drops: lane.fast_path.as_ref().map(|xdp| xdp.drops.clone()),
        refusals: (lane.fast_path.as_ref()).map(|xdp| xdp.leasing.refusals.clone()),
    }
}
