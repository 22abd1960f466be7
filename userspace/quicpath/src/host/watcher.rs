//! The thread that follows the kernel's announcements.
//!
//! Leases end by themselves, so an announcement only has them end sooner. No worker ever waits for
//! this thread.

use std::{
    collections::HashMap,
    io,
    os::fd::OwnedFd,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{
            AtomicBool, AtomicU32,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use netlink_packet_core::NetlinkPayload;
use netlink_packet_route::{RouteNetlinkMessage as Message, neighbour::NeighbourMessage};
use netlink_sys::protocols::{NETLINK_NETFILTER, NETLINK_ROUTE};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};

use super::{
    devices::Devices,
    link::Link,
    netlink::{Netlink, Unparsed, attribute},
};
use crate::{
    error::{During, Error},
    fallback::announce,
    sync::lock,
};

const MAX_NEIGHBOURS: usize = 16 * 1024;
/// Bounds one turn, so that a storm of announcements cannot put off what they call for.
const MAX_EVENTS_PER_TURN: usize = 1024;
/// After the devices could not be listed.
const RETRY: Duration = Duration::from_secs(1);

const GROUPS: [u32; 10] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_TC,
    libc::RTNLGRP_NEIGH,
    libc::RTNLGRP_NEXTHOP,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV6_RULE,
];

/// Is told of whatever may have changed.
pub(crate) trait Observer: Send {
    /// The NICs after the first `known`. It may take new ones now, since the host's addresses may
    /// have changed.
    fn more_nics(&mut self, known: usize) -> Vec<Link>;
    /// By the NIC's position. `None` if it is gone.
    fn nic_changed(&mut self, position: usize, link: Option<&Link>);
    /// Follows [`Self::nic_changed`], about once a second while packets take the kernel sockets.
    fn sockets_had_packets(&mut self, first_nic: &Link);
    /// When to tell it about the NICs even if nothing has changed.
    fn next_look(&self) -> Option<Instant>;
    /// Also follows a change of the host's addresses. `None` if the devices cannot be listed.
    fn devices_changed(&mut self, devices: Option<&Devices>);
    fn firewall_changed(&mut self);
}

/// How often each kind of change has happened.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Changes {
    /// Of links, qdiscs, addresses, routes and neighbours.
    pub(crate) paths: u32,
    pub(crate) firewall: u32,
}

struct Shared {
    paths: AtomicU32,
    firewall: AtomicU32,
    devices: Mutex<Arc<Devices>>,
    stop: AtomicBool,
    must_recheck_nics: AtomicBool,
    has_more_nics: AtomicBool,
    wake_up: OwnedFd,
}

/// The workers' handle on the thread, which ends with it.
pub(crate) struct HostWatch {
    shared: Arc<Shared>,
    thread: OnceLock<JoinHandle<()>>,
}

impl HostWatch {
    /// Tells the observer the present state. The watcher must not start with privileges that are to
    /// be dropped. It passes on at most one change of the firewall in each `calm`.
    pub(crate) fn new(
        calm: Duration,
        observer: Box<dyn Observer>,
    ) -> Result<(Self, Watcher), Error> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        let shared = Arc::new(Shared {
            paths: AtomicU32::new(0),
            firewall: AtomicU32::new(0),
            devices: Mutex::default(),
            stop: AtomicBool::new(false),
            must_recheck_nics: AtomicBool::new(false),
            has_more_nics: AtomicBool::new(false),
            wake_up: eventfd(0, flags).during("create an eventfd")?,
        });
        let nftables = [libc::NFNLGRP_NFTABLES.cast_unsigned()];
        let mut watcher = Watcher {
            events: Netlink::subscribe(NETLINK_ROUTE, &GROUPS).during("subscribe to netlink")?,
            // A kernel may lack it, and then has no nftables either.
            firewall_events: Netlink::subscribe(NETLINK_NETFILTER, &nftables).ok(),
            calm,
            calm_until: Instant::now(),
            has_firewall_changed: false,
            resync_at: None,
            shared: shared.clone(),
            devices: Arc::default(),
            devices_seen: Instant::now(),
            neighbours: HashMap::new(),
            nics: Vec::new(),
            observer,
        };
        watcher.resync();
        let thread = OnceLock::new();
        Ok((Self { shared, thread }, watcher))
    }

    pub(crate) fn start(&self, watcher: Watcher) -> Result<(), Error> {
        let thread = (thread::Builder::new().name("quicpath-route".into()))
            .spawn(move || watcher.run())
            .during("start the thread that follows the host")?;
        self.thread.get_or_init(|| thread);
        Ok(())
    }

    pub(crate) fn changes(&self) -> Changes {
        Changes {
            paths: self.shared.paths.load(Acquire),
            firewall: self.shared.firewall.load(Relaxed),
        }
    }

    /// At least as new as the last [`Self::changes`].
    pub(crate) fn devices(&self) -> Arc<Devices> {
        lock(&self.shared.devices).clone()
    }

    /// Has the thread look at the NICs again. rtnetlink announces no change of queues.
    pub(crate) fn recheck_nics(&self) {
        if !self.shared.must_recheck_nics.swap(true, Relaxed) {
            self.wake_thread();
        }
    }

    /// Has the thread ask for [`Observer::more_nics`].
    pub(crate) fn expect_more_nics(&self) {
        self.shared.has_more_nics.store(true, Relaxed);
        self.wake_thread();
    }

    fn wake_thread(&self) {
        // It fails only when the counter is full, and then the thread is awake.
        let _ = rustix::io::write(&self.shared.wake_up, &1u64.to_ne_bytes());
    }
}

impl Drop for HostWatch {
    fn drop(&mut self) {
        self.shared.stop.store(true, Relaxed);
        self.wake_thread();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

pub(crate) struct Watcher {
    events: Netlink,
    firewall_events: Option<Netlink>,
    /// Each change has all flows observed anew, and a busy host bans somebody every second.
    calm: Duration,
    calm_until: Instant,
    has_firewall_changed: bool,
    resync_at: Option<Instant>,
    shared: Arc<Shared>,
    devices: Arc<Devices>,
    devices_seen: Instant,
    /// By device and address. Most announcements of a neighbour bring no other MAC address.
    neighbours: HashMap<(u32, Vec<u8>), Vec<u8>>,
    /// As they were last seen.
    nics: Vec<Link>,
    observer: Box<dyn Observer>,
}

/// How much an announcement makes out of date.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stale {
    Nothing,
    Paths,
    Devices,
}

impl Watcher {
    fn run(mut self) {
        while !self.shared.stop.load(Relaxed) {
            let next_look = self.observer.next_look();
            let for_firewall = self.has_firewall_changed.then_some(self.calm_until);
            self.sleep(
                [next_look, for_firewall, self.resync_at]
                    .into_iter()
                    .flatten()
                    .min(),
            );
            self.follow_firewall();
            self.follow_announcements();
            if self.shared.must_recheck_nics.swap(false, Relaxed) {
                self.look_at_nics();
                if self.devices_seen.elapsed() >= self.calm / 2 {
                    self.look_at_devices();
                }
                self.observer.sockets_had_packets(&self.nics[0]);
            } else if next_look.is_some_and(|at| at <= Instant::now()) {
                self.look_at_nics();
            }
        }
    }

    fn sleep(&self, until: Option<Instant>) {
        let sockets = [&self.events].into_iter().chain(&self.firewall_events);
        let mut watched = Vec::from_iter(sockets.map(|it| PollFd::new(it, PollFlags::IN)));
        watched.push(PollFd::new(&self.shared.wake_up, PollFlags::IN));
        let timeout = until.map(|at| at.saturating_duration_since(Instant::now()));
        let _ = poll(
            &mut watched,
            timeout.and_then(|it| it.try_into().ok()).as_ref(),
        );
        let _ = rustix::io::read(&self.shared.wake_up, &mut [0; 8]);
    }

    fn follow_firewall(&mut self) {
        if let Some(socket) = &mut self.firewall_events {
            self.has_firewall_changed |= !pending(socket).is_empty();
        }
        if self.has_firewall_changed && Instant::now() >= self.calm_until {
            (self.has_firewall_changed, self.calm_until) = (false, Instant::now() + self.calm);
            self.shared.firewall.fetch_add(1, Relaxed);
            self.observer.firewall_changed();
        }
    }

    fn follow_announcements(&mut self) {
        let is_due = self.shared.has_more_nics.swap(false, Relaxed)
            || self.resync_at.is_some_and(|at| at <= Instant::now());
        let mut stale = if is_due {
            Stale::Devices
        } else {
            Stale::Nothing
        };
        for event in pending(&mut self.events) {
            stale = stale.max(event.map_or(Stale::Devices, |event| self.digest(&event)));
        }
        match stale {
            Stale::Nothing => {}
            Stale::Paths => _ = self.shared.paths.fetch_add(1, Release),
            Stale::Devices => self.resync(),
        }
    }

    fn digest(&mut self, event: &Unparsed) -> Stale {
        // The headers of links, qdiscs, filters and neighbours all have the device here.
        let device = event.bytes.get(4..).and_then(<[u8]>::first_chunk);
        let device = device.map_or(0, |&index| u32::from_ne_bytes(index));
        let is_ours = |index| self.devices.get(index).is_some();
        match event.header.message_type {
            libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH if is_ours(device) => {
                self.note_neighbour(device, event)
            }
            libc::RTM_NEWNEIGH..=libc::RTM_GETNEIGH => Stale::Nothing,
            libc::RTM_NEWLINK | libc::RTM_DELLINK => {
                let link = event.parse().as_ref().and_then(Link::from_reply);
                let concerns_us = link.is_none_or(|link| {
                    [Some(device), link.parent, link.controller]
                        .into_iter()
                        .flatten()
                        .any(is_ours)
                        || self.nics.iter().any(|nic| nic.name == link.name)
                });
                self.note_removal(device, event);
                // Other links count too: their IPv4 routes go down with them, unannounced.
                if concerns_us {
                    Stale::Devices
                } else {
                    Stale::Paths
                }
            }
            libc::RTM_NEWADDR | libc::RTM_DELADDR => Stale::Devices,
            // A filter in a block that several devices share names none.
            libc::RTM_NEWQDISC..=libc::RTM_GETTFILTER if is_ours(device) || device == u32::MAX => {
                Stale::Devices
            }
            _ => Stale::Paths,
        }
    }

    /// A NIC that is taken away loses its sockets, even if it is back by now.
    fn note_removal(&mut self, device: u32, event: &Unparsed) {
        // A bridge announces the loss of a port in the same way, but with its own family.
        if event.header.message_type == libc::RTM_DELLINK
            && event.bytes.first() == Some(&0)
            && let Some(position) = self.nics.iter().position(|nic| nic.index == device)
        {
            self.observer.nic_changed(position, None);
        }
    }

    fn note_neighbour(&mut self, device: u32, message: &Unparsed) -> Stale {
        const HEADER_LEN: usize = 12;
        let attributes = message.bytes.get(HEADER_LEN..).unwrap_or_default();
        let Some(address) = attribute(attributes, libc::NDA_DST) else {
            return Stale::Nothing;
        };
        let before = self.neighbours.remove(&(device, address.clone()));
        let is_present = message.header.message_type == libc::RTM_NEWNEIGH;
        let mac = attribute(attributes, libc::NDA_LLADDR).filter(|_| is_present);
        let has_changed = before.is_some() && before != mac;
        if let Some(mac) = mac.filter(|_| self.neighbours.len() < MAX_NEIGHBOURS) {
            self.neighbours.insert((device, address), mac);
        }
        if has_changed {
            Stale::Paths
        } else {
            Stale::Nothing
        }
    }

    fn look_at_nics(&mut self) {
        for (position, nic) in self.nics.iter_mut().enumerate() {
            let found = nic.look_again().unwrap_or_else(|_| Some(nic.clone()));
            self.observer.nic_changed(position, found.as_ref());
            if let Some(link) = found {
                *nic = link;
            }
        }
    }

    /// Nothing announces a tcx program, and a dump can skip a device while another is deleted.
    fn look_at_devices(&mut self) {
        self.devices_seen = Instant::now();
        let listed = Devices::above(&self.nics, &self.devices);
        if listed.as_ref().is_ok_and(|now| *now != *self.devices) {
            self.publish(listed);
        }
    }

    fn resync(&mut self) {
        self.nics.extend(self.observer.more_nics(self.nics.len()));
        self.look_at_nics();
        self.publish(Devices::above(&self.nics, &self.devices));
    }

    fn publish(&mut self, listed: io::Result<Devices>) {
        if let (Err(error), None) = (&listed, self.resync_at) {
            announce(format_args!(
                "kernel sockets carry all traffic until the devices can be listed: {error}"
            ));
        }
        self.resync_at = listed.is_err().then(|| Instant::now() + RETRY);
        self.observer.devices_changed(listed.as_ref().ok());
        self.devices = Arc::new(listed.unwrap_or_default());
        *lock(&self.shared.devices) = self.devices.clone();
        self.shared.paths.fetch_add(1, Release);

        self.neighbours.clear();
        let request = Message::GetNeighbour(NeighbourMessage::default());
        let neighbours = Netlink::open().and_then(|mut netlink| netlink.dump_unparsed(request));
        for neighbour in neighbours.unwrap_or_default() {
            self.digest(&neighbour);
        }
    }
}

/// The announcements that wait. `None` stands for some that were lost.
fn pending(socket: &mut Netlink) -> Vec<Option<Unparsed>> {
    let mut events = Vec::new();
    while events.len() < MAX_EVENTS_PER_TURN {
        match socket.receive() {
            Ok(payloads) => events.extend(payloads.into_iter().map(|payload| match payload {
                Ok(NetlinkPayload::InnerMessage(event)) => Some(event),
                _ => None,
            })),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
            Err(_) => events.push(None),
        }
    }
    events
}
