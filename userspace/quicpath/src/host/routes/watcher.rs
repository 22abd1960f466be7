//! The thread that answers queries and follows the kernel's announcements.
//!
//! One thread does both, so a change is always seen after the answers that it makes wrong.

use std::{
    collections::HashMap,
    fs, io,
    net::IpAddr,
    os::fd::OwnedFd,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
        mpsc::Receiver,
    },
    time::{Duration, Instant},
};

use netlink_packet_core::NetlinkPayload;
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use rustix::event::{PollFd, PollFlags, poll};

use super::query::{Answer, NoHop, Query, Ticket};
use crate::{
    error::{During, Error},
    host::{
        link::Link,
        lookup::{HostAddress, Neighbour},
        netlink::Netlink,
    },
    packet::headers::{Mac, NextHop},
};

pub(super) const MAX_WAITING_QUERIES: usize = 1024;
const MAX_NEIGHBOURS: usize = 16 * 1024;
/// Bounds one turn, so that a storm of announcements cannot starve queries.
const MAX_EVENTS_PER_TURN: usize = 1024;

/// Asking again is also what keeps the kernel's neighbour entry alive.
const ANSWER_LIFETIME: Duration = Duration::from_secs(10);
const UNRESOLVED_LIFETIME: Duration = Duration::from_millis(20);

const GROUPS: [u32; 9] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_NEIGH,
    libc::RTNLGRP_NEXTHOP,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV6_RULE,
];

/// Is told about the interface and the host's addresses whenever they may have changed.
pub(crate) trait Observer: Send {
    /// `None` if the interface is gone.
    fn link_changed(&mut self, link: Option<&Link>);
    /// Follows [`Self::link_changed`], about once a second while packets take the kernel sockets.
    fn sockets_had_packets(&mut self, link: &Link);
    /// When to tell it about the interface even if nothing has changed.
    fn next_look(&self) -> Option<Instant>;
    fn vlans_changed(&self, link: &Link, vlans: &[Link]) -> Result<(), Error>;
    /// Also follows every change of the interface, its VLANs and its bridge.
    fn addresses_changed(&mut self, addresses: &[HostAddress]) -> Result<(), Error>;
}

/// What the thread shares with the workers.
pub(super) struct Shared {
    pub(super) epoch: AtomicU64,
    pub(super) stop: AtomicBool,
    pub(super) must_recheck_link: AtomicBool,
    pub(super) wake_up: OwnedFd,
}

pub(super) struct Watcher {
    events: Netlink,
    netlink: Netlink,
    shared: Arc<Shared>,
    /// The neighbours in this epoch's answers. Changes to any others are of no concern.
    neighbours: HashMap<(u32, IpAddr), Mac>,
    /// The interface, or what it was last seen to be.
    link: Link,
    /// The interface and its VLANs, where they are up, with their hop limits for IPv4 and IPv6.
    egress_links: HashMap<u32, (Link, [u8; 2])>,
    observer: Box<dyn Observer>,
}

/// How much an announcement makes out of date.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stale {
    Nothing,
    Answers,
    Everything,
    /// The interface was taken away, which unbinds them, even if it is back by now.
    Sockets,
}

impl Watcher {
    pub(super) fn new(
        shared: Arc<Shared>,
        link: Link,
        observer: Box<dyn Observer>,
    ) -> Result<Self, Error> {
        let mut watcher = Self {
            events: Netlink::subscribe(&GROUPS).during("subscribe to netlink")?,
            netlink: Netlink::open().during("open netlink")?,
            shared,
            neighbours: HashMap::new(),
            link,
            egress_links: HashMap::new(),
            observer,
        };
        watcher.resync()?;
        Ok(watcher)
    }

    pub(super) fn run(mut self, inbox: &Receiver<(Query, Ticket)>) {
        while !self.shared.stop.load(Relaxed) {
            let next_look = self.observer.next_look();
            let timeout = next_look.map(|at| at.saturating_duration_since(Instant::now()));
            let _ = poll(
                &mut [
                    PollFd::new(&self.events, PollFlags::IN),
                    PollFd::new(&self.shared.wake_up, PollFlags::IN),
                ],
                timeout.and_then(|timeout| timeout.try_into().ok()).as_ref(),
            );
            let _ = rustix::io::read(&self.shared.wake_up, &mut [0; 8]);
            self.follow_announcements();
            if self.shared.must_recheck_link.swap(false, Relaxed) {
                self.look_at_link();
                self.observer.sockets_had_packets(&self.link);
            } else if next_look.is_some_and(|at| at <= Instant::now()) {
                self.look_at_link();
            }
            for (query, ticket) in inbox.try_iter().take(MAX_WAITING_QUERIES) {
                let _ = ticket.set(self.answer(&query));
            }
        }
    }

    fn follow_announcements(&mut self) {
        let mut stale = Stale::Nothing;
        for _ in 0..MAX_EVENTS_PER_TURN {
            match self.events.receive() {
                Ok(events) => {
                    stale = events
                        .iter()
                        .map(|event| self.staleness(event))
                        .fold(stale, Stale::max);
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                // ENOBUFS: announcements were lost.
                Err(_) => stale = stale.max(Stale::Everything),
            }
        }
        if stale >= Stale::Answers {
            self.void_answers();
        }
        if stale == Stale::Sockets {
            self.observer.link_changed(None);
        }
        if stale >= Stale::Everything
            && let Err(error) = self.resync()
        {
            tracing::warn!("some addresses may be served by kernel sockets only: {error}");
        }
    }

    fn staleness(&self, event: &io::Result<NetlinkPayload<Message>>) -> Stale {
        let Ok(NetlinkPayload::InnerMessage(message)) = event else {
            return Stale::Everything;
        };
        match message {
            Message::NewNeighbour(neighbour) | Message::DelNeighbour(neighbour) => {
                let is_gone = matches!(message, Message::DelNeighbour(_));
                let differs = Neighbour::from_message(neighbour).and_then(|now| {
                    Some(now.mac != Some(*self.neighbours.get(&(now.interface, now.ip))?))
                });
                match differs {
                    Some(differs) if differs || is_gone => Stale::Answers,
                    _ => Stale::Nothing,
                }
            }
            // A bridge announces the loss of a port in the same way, but with its own family.
            Message::DelLink(link)
                if (link.header.index, link.header.interface_family)
                    == (self.link.index, AddressFamily::Unspec) =>
            {
                Stale::Sockets
            }
            Message::NewLink(link) | Message::DelLink(link)
                if self.concerns(&Link::from_message(link)) =>
            {
                Stale::Everything
            }
            Message::NewAddress(_) | Message::DelAddress(_) => Stale::Everything,
            // Other links count too: their IPv4 routes go down with them, unannounced.
            _ => Stale::Answers,
        }
    }

    fn concerns(&self, link: &Link) -> bool {
        let carrier = link.vlan.map_or(link.index, |vlan| vlan.parent);
        carrier == self.link.index
            || link.name == self.link.name
            || Some(link.index) == self.link.controller
            || self.egress_links.contains_key(&link.index)
    }

    fn void_answers(&mut self) {
        self.shared.epoch.fetch_add(1, Relaxed);
        self.neighbours.clear();
    }

    /// Finds the interface by its index if it was renamed, and by its name if it was made anew.
    fn look_at_link(&mut self) {
        let found =
            (self.netlink.link(self.link.index)).or_else(|| Link::named(&self.link.name).ok());
        self.observer.link_changed(found.as_ref());
        match found {
            Some(link) => self.link = link,
            None => self.link.is_up = false,
        }
    }

    fn resync(&mut self) -> Result<(), Error> {
        self.look_at_link();
        self.egress_links.clear();
        let mut vlans = self
            .netlink
            .vlans_on(self.link.index)
            .during("list the VLANs")?;
        vlans.retain(|vlan| vlan.is_up && vlan.controller.is_none());
        self.observer.vlans_changed(&self.link, &vlans)?;
        for link in vlans
            .into_iter()
            .chain([self.link.clone()])
            .filter(|link| link.is_up)
        {
            let sysctls = [
                "ipv4/ip_default_ttl",
                &format!("ipv6/conf/{}/hop_limit", link.name),
            ];
            self.egress_links
                .insert(link.index, (link, sysctls.map(hop_limit)));
        }
        let addresses = self
            .netlink
            .host_addresses()
            .during("list the host's addresses")?;
        self.observer.addresses_changed(&addresses)
    }

    fn answer(&mut self, query: &Query) -> Answer {
        if self.neighbours.len() >= MAX_NEIGHBOURS {
            self.void_answers();
        }
        let hop = self.next_hop(query);
        Answer {
            hop,
            epoch: self.shared.epoch.load(Relaxed),
            ask_again_in: match hop {
                Err(NoHop::Unresolved) => UNRESOLVED_LIFETIME,
                _ => ANSWER_LIFETIME,
            },
        }
    }

    fn next_hop(&mut self, query: &Query) -> Result<NextHop, NoHop> {
        let route = self
            .netlink
            .route(query.peer, query.source, query.source_port)
            .ok_or(NoHop::OtherRoute)?;
        let (egress, hop_limits) = self
            .egress_links
            .get(&route.interface)
            .ok_or(NoHop::OtherRoute)?;
        let neighbour = self.netlink.neighbour(egress.index, route.neighbour);
        if neighbour.as_ref().is_none_or(|known| known.awaits_use) {
            // Without the privilege for this, packets take the kernel socket, which does the same.
            (self.netlink.use_neighbour(egress.index, route.neighbour))
                .map_err(|_| NoHop::Unresolved)?;
        }
        let hop = NextHop {
            mac: neighbour
                .and_then(|known| known.mac)
                .ok_or(NoHop::Unresolved)?,
            source_mac: egress.mac,
            vlan: egress.vlan.map(|vlan| vlan.id),
            source: route.source,
            hop_limit: (route.hop_limit).unwrap_or(hop_limits[usize::from(route.source.is_ipv6())]),
            mtu: egress.mtu.try_into().unwrap_or(u16::MAX),
        };
        let key = (egress.index, route.neighbour);
        if self.neighbours.get(&key).is_some_and(|old| *old != hop.mac) {
            self.void_answers();
        }
        self.neighbours.insert(key, hop.mac);
        Ok(hop)
    }
}

fn hop_limit(sysctl: &str) -> u8 {
    const LINUX_DEFAULT: u8 = 64;
    let text = fs::read_to_string(format!("/proc/sys/net/{sysctl}")).unwrap_or_default();
    text.trim().parse().unwrap_or(LINUX_DEFAULT)
}
