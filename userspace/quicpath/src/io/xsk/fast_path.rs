//! Sets up XDP and AF_XDP on an interface. Whatever fails, the interface is left as it was.

use std::{
    os::fd::OwnedFd,
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

use super::{
    binder::{Binder, QueueList, XskSettings},
    calls::Calls,
    hook::Hook,
    interface::{check_jumbo_flag, check_kind},
    mailbox::Mailbox,
    modes::Modes,
    reach::Reach,
};
use crate::{
    bpf::{
        rules::Defence,
        steering::{Steering, check_slot, require_bpf},
    },
    error::Error,
    fallback::FallbackKind,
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
/// For a NIC that the attach has reset. Copper links take up to five seconds to negotiate.
const CARRIER_PATIENCE: Duration = Duration::from_secs(10);

/// Gives the interface up for a takeover, and has it back if that fails.
#[derive(Clone)]
pub(crate) struct FastPathSwitch {
    binder: Weak<Mutex<Binder>>,
    resolver: Weak<Resolver>,
}

impl FastPathSwitch {
    /// Returns the BPF link, if the successor names the interface that it is on.
    pub(crate) fn suspend(&self, interface: Option<u32>) -> Option<OwnedFd> {
        lock(&*self.binder.upgrade()?).suspend(interface)
    }

    /// Leaves the BPF link to the successor.
    pub(crate) fn retire(&self) {
        if let Some(binder) = self.binder.upgrade() {
            lock(&binder).hook.detach();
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
    /// If the hook is shared.
    calls: Option<Calls>,
    reach: Reach,
}

fn redirected(steering: &Steering) -> u64 {
    let outcomes = steering.outcomes().unwrap_or_default();
    let redirects = (outcomes.iter()).filter(|(name, _)| name.starts_with("redirect_"));
    redirects.map(|(_, frames)| frames).sum()
}

impl Observer for Follower {
    fn link_changed(&mut self, link: Option<&Link>) {
        lock(&self.binder).follow(link);
        self.reach.look(link, || redirected(&self.steering));
        if let Some(calls) = &mut self.calls {
            calls.look(link, self.steering.arrivals().unwrap_or_default().frames);
        }
    }

    fn sockets_had_packets(&mut self, link: &Link) {
        if let Some(calls) = &mut self.calls
            && lock(&self.binder).hook.is_on(link.index)
        {
            calls.judge_silence(link);
        }
    }

    fn next_look(&self) -> Option<Instant> {
        let for_calls = self.calls.as_ref().and_then(Calls::next_look);
        lock(&self.binder)
            .next_reading()
            .into_iter()
            .chain(for_calls)
            .chain(self.reach.next_look())
            .min()
    }

    fn vlans_changed(&self, link: &Link, vlans: &[Link]) -> Result<(), Error> {
        self.steering.set_macs(link.mac, vlans)
    }

    fn addresses_changed(&mut self, addresses: &[HostAddress]) -> Result<(), Error> {
        self.reach.review(addresses, || redirected(&self.steering));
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
    /// As the kernel confirmed it for every socket. `None` while another program has the hook.
    pub(crate) mode: Option<XskMode>,
}

/// A fast path whose programs are loaded. The interface is untouched, and may still be another's.
pub(crate) struct LoadedFastPath {
    link: Link,
    steering: Arc<Steering>,
    /// With the most queues that the maps have room for.
    capacity: Topology,
    settings: XskSettings,
    /// A predecessor's, on this interface.
    pub(crate) bpf_link: Option<OwnedFd>,
    /// Whether to start without sockets if another program has the hook, and bind once it is free.
    pub(crate) may_await_hook: bool,
}

impl LoadedFastPath {
    /// Does all that can be done, and foresees what can be foreseen, without the interface.
    pub(crate) fn new(
        link: &Link,
        codec: &CidCodec,
        settings: XskSettings,
        defence: &Defence,
    ) -> Result<Self, Error> {
        require_bpf(privilege::FOR_XDP, "AF_XDP")?;
        privilege::require_xdp_socket()?;
        if let Some(driver) = Driver::test_override() {
            tracing::warn!("for a test, {} is taken for a NIC of {driver}", link.name);
        }
        let nic = Nic::named(&link.name);
        check_kind(link, &nic)?;
        Modes::of(settings.zero_copy, link, &nic)?;
        if let Err(advice) = check_jumbo_flag(link, &nic) {
            tracing::warn!("{advice}");
        }
        let capacity = Topology {
            queues: nic.queues().max(SPARE_QUEUES),
            ..settings.topology
        };
        let steering = Arc::new(Steering::load(capacity, codec)?);
        steering.defend(defence)?;
        match &settings.slot {
            Some(slot) => check_slot(slot, &link.name)?,
            None => steering.verify_xdp()?,
        }
        Ok(Self {
            link: link.clone(),
            steering,
            capacity,
            settings,
            bpf_link: None,
            may_await_hook: false,
        })
    }

    pub(crate) fn start(self, listeners: &[Listener]) -> Result<FastPath, Error> {
        let (link, steering, capacity) = (&self.link, self.steering, self.capacity);
        let mailboxes: Vec<_> = capacity.lanes().map(|_| Arc::default()).collect();
        let (slot, fallbacks) = (self.settings.slot.clone(), self.settings.fallbacks.clone());
        let hook = Hook::new(steering.clone(), link, self.bpf_link, slot.clone());
        let awaited = (self.may_await_hook && slot.is_none()).then(|| hook.check_available(link));
        let mut binder = Binder::new(
            self.settings,
            capacity.queues,
            steering.clone(),
            hook,
            &mailboxes,
        );
        let mode = if let Some(Err(reason)) = awaited {
            binder.awaits_hook = true;
            fallbacks.note(FallbackKind::Xdp, "not using AF_XDP", reason);
            tracing::info!(
                "AF_XDP will take over if the XDP hook of {} comes free",
                link.name
            );
            None
        } else {
            Some(binder.bind(link)?)
        };
        if link.has_carrier
            && !link
                .await_state(CARRIER_PATIENCE, |link| link.has_carrier)?
                .has_carrier
        {
            tracing::warn!(
                "{} has had no carrier since XDP was attached; look in `dmesg`",
                link.name
            );
        }

        let (queues, binder) = (binder.queues.clone(), Arc::new(Mutex::new(binder)));
        let follower = Follower {
            binder: binder.clone(),
            steering: steering.clone(),
            listeners: listeners.to_vec(),
            reach: Reach::new(
                listeners.iter().map(|it| it.address.ip()).collect(),
                fallbacks.clone(),
            ),
            calls: slot.map(|slot| Calls::new(slot, link, fallbacks)),
        };
        let (resolver, routing) = Resolver::new(link.clone(), Box::new(follower))?;
        let resolver = Arc::new(resolver);
        Ok(FastPath {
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
}

impl FastPath {
    /// Starts the thread that follows the host's routes and links.
    pub(crate) fn start_routing(&mut self) -> Result<(), Error> {
        self.routing
            .take()
            .map_or(Ok(()), |routing| self.resolver.start(routing))
    }
}

#[cfg(test)]
impl FastPath {
    /// In copy mode, on the `eth0` of the calling thread's namespace.
    pub(crate) fn for_test(topology: Topology, listeners: &[Listener], codec: &CidCodec) -> Self {
        let settings = XskSettings {
            topology,
            zero_copy: super::modes::ZeroCopy::Off,
            busy_poll: false,
            cpus: vec![0],
            slot: None,
            fallbacks: Default::default(),
        };
        let link = Link::named("eth0").unwrap();
        let loaded = LoadedFastPath::new(&link, codec, settings, &Defence::default()).unwrap();
        loaded.start(listeners).unwrap()
    }
}
