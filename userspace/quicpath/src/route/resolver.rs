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
        mpsc::{Receiver, SyncSender, sync_channel},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use netlink_packet_core::NetlinkPayload;
use netlink_packet_route::RouteNetlinkMessage as Message;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};

use super::{Answer, Link, Query, Routes, Ticket, lookup::Neighbour, netlink::Netlink};
use crate::{
    Error,
    error::During,
    kernel::Listener,
    steer::Steering,
    wire::{Mac, NextHop},
};

const MAX_WAITING_QUERIES: usize = 1024;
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

pub(crate) struct Resolver {
    shared: Arc<Shared>,
    queries: SyncSender<(Query, Ticket)>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    epoch: AtomicU64,
    stop: AtomicBool,
    doorbell: OwnedFd,
}

impl Resolver {
    /// Fills the address maps, and keeps them current from then on.
    pub(crate) fn start(
        link: Link,
        listeners: Vec<Listener>,
        steering: Arc<Steering>,
    ) -> Result<Self, Error> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        let shared = Arc::new(Shared {
            epoch: AtomicU64::new(0),
            stop: AtomicBool::new(false),
            doorbell: eventfd(0, flags).during("create an eventfd")?,
        });
        let (queries, inbox) = sync_channel(MAX_WAITING_QUERIES);
        let mut watcher = Watcher {
            events: Netlink::subscribe(&GROUPS).during("subscribe to netlink")?,
            netlink: Netlink::open().during("open netlink")?,
            shared: shared.clone(),
            neighbours: HashMap::new(),
            hop_limits: [0; 2],
            link,
            listeners,
            steering,
        };
        watcher.resync()?;
        let thread = (thread::Builder::new().name("quicpath-route".into()))
            .spawn(move || watcher.run(&inbox))
            .during("start the routing thread")?;
        Ok(Self {
            shared,
            queries,
            thread: Some(thread),
        })
    }

    fn ring(&self) {
        // It fails only when the counter is full, and then the thread is awake.
        let _ = rustix::io::write(&self.shared.doorbell, &1u64.to_ne_bytes());
    }
}

impl Routes for Resolver {
    fn epoch(&self) -> u64 {
        self.shared.epoch.load(Relaxed)
    }

    fn ask(&self, query: Query) -> Option<Ticket> {
        let ticket = Ticket::default();
        self.queries.try_send((query, ticket.clone())).ok()?;
        self.ring();
        Some(ticket)
    }
}

impl Drop for Resolver {
    fn drop(&mut self) {
        self.shared.stop.store(true, Relaxed);
        self.ring();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

struct Watcher {
    events: Netlink,
    netlink: Netlink,
    shared: Arc<Shared>,
    /// The neighbours in this epoch's answers. Changes to any others are of no concern.
    neighbours: HashMap<IpAddr, Mac>,
    /// The defaults for IPv4 and IPv6.
    hop_limits: [u8; 2],
    link: Link,
    listeners: Vec<Listener>,
    steering: Arc<Steering>,
}

/// How much an announcement makes out of date.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stale {
    Nothing,
    Answers,
    Everything,
}

impl Watcher {
    fn run(mut self, inbox: &Receiver<(Query, Ticket)>) {
        while !self.shared.stop.load(Relaxed) {
            let _ = poll(
                &mut [
                    PollFd::new(&self.events, PollFlags::IN),
                    PollFd::new(&self.shared.doorbell, PollFlags::IN),
                ],
                None,
            );
            let _ = rustix::io::read(&self.shared.doorbell, &mut [0; 8]);
            self.follow_announcements();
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
                        .map(|event| self.weigh(event))
                        .fold(stale, Stale::max);
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                // ENOBUFS: announcements were lost.
                Err(_) => stale = Stale::Everything,
            }
        }
        if stale >= Stale::Answers {
            self.void_answers();
        }
        if stale == Stale::Everything
            && let Err(error) = self.resync()
        {
            tracing::warn!("some addresses may be served by kernel sockets only: {error}");
        }
    }

    fn weigh(&self, event: &io::Result<NetlinkPayload<Message>>) -> Stale {
        let Ok(NetlinkPayload::InnerMessage(message)) = event else {
            return Stale::Everything;
        };
        match message {
            Message::NewNeighbour(neighbour) | Message::DelNeighbour(neighbour) => {
                let is_gone = matches!(message, Message::DelNeighbour(_));
                let differs = Neighbour::from_message(neighbour)
                    .filter(|now| now.interface == self.link.index)
                    .and_then(|now| Some(now.mac != Some(*self.neighbours.get(&now.ip)?)));
                match differs {
                    Some(differs) if differs || is_gone => Stale::Answers,
                    _ => Stale::Nothing,
                }
            }
            Message::NewLink(link) | Message::DelLink(link)
                if link.header.index == self.link.index =>
            {
                Stale::Everything
            }
            Message::NewAddress(_) | Message::DelAddress(_) => Stale::Everything,
            // Other links count too: their IPv4 routes go down with them, unannounced.
            _ => Stale::Answers,
        }
    }

    fn void_answers(&mut self) {
        self.shared.epoch.fetch_add(1, Relaxed);
        self.neighbours.clear();
    }

    fn resync(&mut self) -> Result<(), Error> {
        match self.netlink.link(self.link.index) {
            Some(link) => self.link = link,
            None if self.link.is_up => {
                tracing::warn!(
                    "{} is gone; kernel sockets carry all traffic",
                    self.link.name
                );
                self.link.is_up = false;
            }
            None => {}
        }
        self.hop_limits = [
            hop_limit("ipv4/ip_default_ttl"),
            hop_limit(&format!("ipv6/conf/{}/hop_limit", self.link.name)),
        ];
        self.steering.set_mac(self.link.mac)?;
        let addresses = self
            .netlink
            .host_addresses()
            .during("list the host's addresses")?;
        self.steering.set_addresses(&addresses, &self.listeners)
    }

    fn answer(&mut self, query: &Query) -> Answer {
        if self.neighbours.len() >= MAX_NEIGHBOURS {
            self.void_answers();
        }
        let (hop, ask_again_in) = self.next_hop(query);
        Answer {
            hop,
            epoch: self.shared.epoch.load(Relaxed),
            ask_again_in,
        }
    }

    fn next_hop(&mut self, query: &Query) -> (Option<NextHop>, Duration) {
        let index = self.link.index;
        let route = self.netlink.route(query);
        let Some(route) = route.filter(|route| route.interface == index && self.link.is_up) else {
            return (None, ANSWER_LIFETIME);
        };
        let neighbour = self.netlink.neighbour(index, route.neighbour);
        if neighbour.as_ref().is_none_or(|known| known.awaits_use) {
            // Should this fail, the packets that take the kernel socket do the same.
            let _ = self.netlink.use_neighbour(index, route.neighbour);
        }
        let Some(mac) = neighbour.and_then(|neighbour| neighbour.mac) else {
            return (None, UNRESOLVED_LIFETIME);
        };
        if self
            .neighbours
            .insert(route.neighbour, mac)
            .is_some_and(|old| old != mac)
        {
            self.void_answers();
            self.neighbours.insert(route.neighbour, mac);
        }
        let default_hop_limit = self.hop_limits[usize::from(route.source.is_ipv6())];
        let hop = NextHop {
            mac,
            source_mac: self.link.mac,
            source: route.source,
            hop_limit: route.hop_limit.unwrap_or(default_hop_limit),
            mtu: self.link.mtu.try_into().unwrap_or(u16::MAX),
        };
        (Some(hop), ANSWER_LIFETIME)
    }
}

fn hop_limit(sysctl: &str) -> u8 {
    const LINUX_DEFAULT: u8 = 64;
    let text = fs::read_to_string(format!("/proc/sys/net/{sysctl}")).unwrap_or_default();
    text.trim().parse().unwrap_or(LINUX_DEFAULT)
}
