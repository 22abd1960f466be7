//! Sets up XDP and AF_XDP on an interface. Whatever fails, the interface is left as it was.

use std::sync::{Arc, Mutex, Weak};

use super::{
    binder::{Binder, QueueList, XskSettings},
    interface::{check_bridge, check_vlan_tags},
    mailbox::Mailbox,
};
use crate::{
    bpf::{
        rules::Defence,
        steering::{Steering, require_bpf},
    },
    error::Error,
    host::{
        drivers::{Driver, XskMode},
        link::Link,
        lookup::HostAddress,
        nic::Nic,
        privilege,
        routes::{
            resolver::{Resolver, RoutingThread},
            watcher::Observer,
        },
    },
    packet::{cid::CidCodec, listener::Listener, topology::Topology},
    sync::lock,
};

/// The maps have room for this many, should the interface gain queues later.
const SPARE_QUEUES: u32 = 128;

/// Gives the interface up for a takeover, and has it back if that fails.
#[derive(Clone)]
pub(crate) struct FastPathSwitch {
    binder: Weak<Mutex<Binder>>,
    resolver: Weak<Resolver>,
}

impl FastPathSwitch {
    pub(crate) fn suspend(&self) {
        if let Some(binder) = self.binder.upgrade() {
            lock(&binder).suspend();
        }
    }

    pub(crate) fn resume(&self) {
        if let Some(binder) = self.binder.upgrade() {
            lock(&binder).is_suspended = false;
        }
        if let Some(resolver) = self.resolver.upgrade() {
            resolver.recheck_link();
        }
    }
}

/// Keeps the sockets and the maps in step with the host, on the routing thread.
struct Follower {
    binder: Arc<Mutex<Binder>>,
    steering: Arc<Steering>,
    listeners: Vec<Listener>,
}

impl Observer for Follower {
    fn link_changed(&self, link: Option<&Link>) {
        lock(&self.binder).follow(link);
    }

    fn vlans_changed(&self, link: &Link, vlans: &[Link]) -> Result<(), Error> {
        self.steering.set_macs(link.mac, vlans)
    }

    fn addresses_changed(&self, addresses: &[HostAddress]) -> Result<(), Error> {
        self.steering.set_addresses(addresses, &self.listeners)
    }
}

pub(crate) struct FastPath {
    pub(crate) steering: Arc<Steering>,
    pub(crate) resolver: Arc<Resolver>,
    routing: Option<RoutingThread>,
    pub(crate) switch: FastPathSwitch,
    pub(crate) queues: QueueList,
    /// One for each lane, with its first rings.
    pub(crate) mailboxes: Vec<Arc<Mailbox>>,
    /// As the kernel confirmed it for every socket.
    pub(crate) mode: XskMode,
}

impl FastPath {
    pub(crate) fn start(
        link: &Link,
        listeners: &[Listener],
        codec: &CidCodec,
        settings: XskSettings,
        defence: &Defence,
        fallbacks: &mut Vec<String>,
    ) -> Result<Self, Error> {
        require_bpf(privilege::FOR_XDP, "AF_XDP")?;
        if let Some(driver) = Driver::test_override() {
            tracing::warn!("for a test, {} is taken for a NIC of {driver}", link.name);
        }
        let capacity = Topology {
            queues: Nic::named(&link.name).queues().max(SPARE_QUEUES),
            ..settings.topology
        };
        let steering = Arc::new(Steering::load(capacity, codec)?);
        steering.defend(defence)?;
        let mailboxes: Vec<_> = capacity.lanes().map(|_| Arc::default()).collect();
        let mut binder = Binder::new(settings, capacity.queues, steering.clone(), &mailboxes);
        let mode = binder.bind(link, fallbacks)?;

        if let Err(reason) = check_bridge(link) {
            fallbacks.push(format!(
                "kernel sockets carry the bridge's traffic: {reason}"
            ));
        }
        if let Err(reason) = check_vlan_tags(link, &Nic::named(&link.name)) {
            fallbacks.push(format!("not telling VLANs apart: {reason}"));
        }

        let (queues, binder) = (binder.queues.clone(), Arc::new(Mutex::new(binder)));
        let follower = Follower {
            binder: binder.clone(),
            steering: steering.clone(),
            listeners: listeners.to_vec(),
        };
        let (resolver, routing) = Resolver::new(link.clone(), Box::new(follower))?;
        let resolver = Arc::new(resolver);
        Ok(Self {
            steering,
            switch: FastPathSwitch {
                binder: Arc::downgrade(&binder),
                resolver: Arc::downgrade(&resolver),
            },
            routing: Some(routing),
            resolver,
            queues,
            mailboxes,
            mode,
        })
    }

    /// Starts the thread that follows the host's routes and links.
    pub(crate) fn start_routing(&mut self) -> Result<(), Error> {
        self.routing
            .take()
            .map_or(Ok(()), |routing| self.resolver.start(routing))
    }
}
