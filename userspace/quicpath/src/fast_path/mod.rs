//! Sets up XDP and AF_XDP on an interface. Whatever fails, the interface is left as it was.

mod binder;
mod mailbox;
mod modes;

use std::sync::{Arc, Mutex, Weak};

pub(crate) use binder::QueueList;
pub(crate) use mailbox::{Mailbox, Rings};
pub(crate) use modes::Modes;

use crate::{
    Error, ZeroCopy,
    cid::CidCodec,
    kernel::Listener,
    lock,
    nic::Nic,
    privilege,
    route::{Link, Resolver, Routing},
    steer::{Defence, Steering},
    topology::Topology,
    xsk::Driver,
};
use binder::Binder;

/// The maps have room for this many, should the interface gain queues later.
const SPARE_QUEUES: u32 = 128;

pub(crate) struct Settings {
    /// Without queues.
    pub(crate) topology: Topology,
    pub(crate) zero_copy: ZeroCopy,
    pub(crate) busy_poll: bool,
    /// Each worker's.
    pub(crate) cpus: Vec<usize>,
}

/// Gives the interface up for a takeover, and has it back if that fails.
#[derive(Clone)]
pub(crate) struct Switch {
    binder: Weak<Mutex<Binder>>,
    resolver: Weak<Resolver>,
}

impl Switch {
    pub(crate) fn suspend(&self) {
        self.binder
            .upgrade()
            .iter()
            .for_each(|binder| lock(binder).suspend());
    }

    pub(crate) fn resume(&self) {
        self.binder
            .upgrade()
            .iter()
            .for_each(|binder| lock(binder).is_suspended = false);
        self.resolver
            .upgrade()
            .iter()
            .for_each(|resolver| resolver.doubt_link());
    }
}

pub(crate) struct FastPath {
    pub(crate) steering: Arc<Steering>,
    pub(crate) resolver: Arc<Resolver>,
    pub(crate) routing: Option<Routing>,
    pub(crate) switch: Switch,
    pub(crate) queues: QueueList,
    /// One for each lane, with its first rings.
    pub(crate) mailboxes: Vec<Arc<Mailbox>>,
    /// As the kernel confirmed it for every socket.
    pub(crate) zero_copy: bool,
}

impl FastPath {
    pub(crate) fn start(
        link: &Link,
        listeners: &[Listener],
        codec: &CidCodec,
        settings: Settings,
        defence: &Defence,
        fallbacks: &mut Vec<String>,
    ) -> Result<Self, Error> {
        privilege::require(privilege::FOR_XDP, "AF_XDP")?;
        if let Some(driver) = Driver::posed() {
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
        let zero_copy = binder.bind(link, fallbacks)?;

        if let Err(reason) = check_vlan_tags(link, &Nic::named(&link.name)) {
            fallbacks.push(format!("not telling VLANs apart: {reason}"));
        }

        let (queues, binder) = (binder.queues.clone(), Arc::new(Mutex::new(binder)));
        let followed = binder.clone();
        let follower = Box::new(move |link: Option<&Link>| lock(&followed).follow(link));
        let (resolver, routing) =
            Resolver::new(link.clone(), listeners.to_vec(), steering.clone(), follower)?;
        let resolver = Arc::new(resolver);
        Ok(Self {
            steering,
            switch: Switch {
                binder: Arc::downgrade(&binder),
                resolver: Arc::downgrade(&resolver),
            },
            routing: Some(routing),
            resolver,
            queues,
            mailboxes,
            zero_copy,
        })
    }
}

pub(crate) fn no_interface() -> Error {
    Error::unavailable("no interface was given", "name one to attach XDP to")
}

/// Refuses devices whose frames no AF_XDP socket of theirs could get.
pub(crate) fn check_kind(link: &Link, nic: &Nic) -> Result<(), Error> {
    let name = &link.name;
    match () {
        () if !link.is_ethernet => Err(Error::unavailable(
            format!("{name} is not an Ethernet interface"),
            "name the NIC, or use another back end",
        )),
        // These accept the program and run it on their ports, where every redirect would be a drop.
        () if link.is_bond || nic.driver == "hv_netvsc" => Err(Error::unavailable(
            format!("{name} bundles other devices, and an AF_XDP socket is bound to one"),
            "name its active port, or use another back end",
        )),
        () if link.is_in_vrf => Err(Error::unavailable(
            format!("{name} is in a VRF, whose packets the kernel keeps from other sockets"),
            "use another back end",
        )),
        () => Ok(()),
    }
}

/// Without its tag, a frame for a bridged VLAN passes for one of the interface's own.
pub(crate) fn check_vlan_tags(link: &Link, nic: &Nic) -> Result<(), Error> {
    let name = &link.name;
    match nic.strips_vlan_tags() && link.has_vlans() {
        true => Err(Error::unavailable(
            format!("{name} strips VLAN tags, so XDP takes our packets from any VLAN"),
            format!("run `ethtool -K {name} rxvlan off`"),
        )),
        false => Ok(()),
    }
}
