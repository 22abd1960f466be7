//! Sets up XDP and AF_XDP on the NICs under an interface. Whatever fails, they are left as they were.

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
    modes::{Modes, ZeroCopy},
    reach::Reach,
};
use crate::{
    bpf::{
        rules::Defence,
        steering::{Steering, check_slot, require_bpf},
    },
    error::Error,
    fallback::announce,
    host::{
        devices::Devices,
        drivers::{Driver, XskMode},
        link::Link,
        nic::Nic,
        privilege,
        watcher::{HostWatch, Observer, Watcher},
    },
    packet::{cid::CidCodec, lease::Terms, listener::Listener, topology::Topology},
    sync::lock,
};

/// The maps have room for this many, should the interface gain queues later.
const SPARE_QUEUES: u32 = 128;
/// For a NIC that the attach has reset. Copper links take up to five seconds to negotiate.
const CARRIER_PATIENCE: Duration = Duration::from_secs(10);

/// One for each NIC.
type Binders = Mutex<Vec<Binder>>;

/// Gives the NICs up for a takeover, and has them back if that fails.
#[derive(Clone)]
pub(crate) struct FastPathSwitch {
    binders: Weak<Binders>,
    host: Weak<HostWatch>,
}

impl FastPathSwitch {
    /// Returns the BPF links on those interfaces that the successor names.
    pub(crate) fn suspend(&self, interfaces: &[u32]) -> Vec<(u32, OwnedFd)> {
        let mut bpf_links = Vec::new();
        self.for_each(|binder| bpf_links.extend(binder.suspend(interfaces)));
        bpf_links
    }

    /// Leaves the BPF links to the successor.
    pub(crate) fn retire(&self) {
        self.for_each(|binder| binder.hook.detach());
    }

    pub(crate) fn resume(&self) {
        self.for_each(|binder| binder.is_suspended = false);
        if let Some(host) = self.host.upgrade() {
            host.recheck_nics();
        }
    }

    fn for_each(&self, action: impl FnMut(&mut Binder)) {
        if let Some(binders) = self.binders.upgrade() {
            lock(&binders).iter_mut().for_each(action);
        }
    }
}

/// Keeps the sockets and the leases in step with the host, on the watcher's thread.
struct Follower {
    binders: Arc<Binders>,
    steering: Arc<Steering>,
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
    fn nic_changed(&mut self, position: usize, link: Option<&Link>) {
        lock(&self.binders)[position].follow(link);
        self.reach
            .look(position, link, || redirected(&self.steering));
        if let Some(calls) = &mut self.calls {
            calls.look(link, self.steering.arrivals().unwrap_or_default().frames);
        }
    }

    fn sockets_had_packets(&mut self, link: &Link) {
        if let Some(calls) = &mut self.calls
            && lock(&self.binders)[0].hook.is_on(link.index)
        {
            calls.judge_silence(link);
        }
    }

    fn next_look(&self) -> Option<Instant> {
        let for_calls = self.calls.as_ref().and_then(Calls::next_look);
        lock(&self.binders)
            .iter()
            .filter_map(Binder::next_reading)
            .chain(for_calls)
            .chain(self.reach.next_look())
            .min()
    }

    fn devices_changed(&mut self, devices: Option<&Devices>) {
        let is_barred = devices.is_none_or(|devices| devices.inbound_refusal().is_some());
        if let Err(error) = self.steering.bar_inbound_leases(is_barred) {
            announce(format_args!(
                "leases do not follow a change of the devices: {error}"
            ));
        }
        if let Some(devices) = devices {
            self.reach.review(devices, || redirected(&self.steering));
        }
    }

    fn firewall_changed(&mut self) {
        // If this fails, they still end with their term.
        let _ = self.steering.void_leases();
    }
}

pub(crate) struct FastPath {
    pub(crate) steering: Arc<Steering>,
    pub(crate) terms: Terms,
    pub(crate) host: Arc<HostWatch>,
    watcher: Option<Watcher>,
    pub(crate) switch: FastPathSwitch,
    /// Each NIC's.
    pub(crate) queues: Vec<QueueList>,
    /// One for each lane, with its first rings.
    pub(crate) mailboxes: Vec<Arc<Mailbox>>,
    /// As the kernel confirmed it for every socket. `None` while another program has the hook.
    pub(crate) mode: Option<XskMode>,
}

/// A fast path whose programs are loaded. The NICs are untouched, and may still be another's.
pub(crate) struct LoadedFastPath {
    nics: Vec<Link>,
    steering: Arc<Steering>,
    /// With the most queues that the maps have room for, on each NIC.
    capacity: Topology,
    settings: XskSettings,
    /// A predecessor's, each with the index of its NIC.
    pub(crate) bpf_links: Vec<(u32, OwnedFd)>,
    /// Whether to start without sockets if another program has the hook, and bind once it is free.
    pub(crate) may_await_hook: bool,
}

impl LoadedFastPath {
    /// Does all that can be done, and foresees what can be foreseen, without the NICs.
    pub(crate) fn new(
        nics: &[Link],
        codec: &CidCodec,
        settings: XskSettings,
        defence: &Defence,
    ) -> Result<Self, Error> {
        require_bpf(privilege::FOR_XDP, "AF_XDP")?;
        privilege::require_xdp_socket()?;
        let mut capacity = Topology {
            queues: SPARE_QUEUES,
            ..settings.topology
        };
        for link in nics {
            if let Some(driver) = Driver::test_override() {
                tracing::warn!("for a test, {} is taken for a NIC of {driver}", link.name);
            }
            let nic = Nic::named(&link.name);
            check_kind(link, &nic)?;
            let modes = Modes::of(settings.zero_copy, link, &nic)?;
            if settings.zero_copy == ZeroCopy::On {
                modes.require_zero_copy(link, &nic)?;
            }
            if let Err(advice) = check_jumbo_flag(link, &nic) {
                announce(advice);
            }
            capacity.queues = capacity.queues.max(nic.queues());
        }
        let steering = Arc::new(Steering::load(capacity, nics.len(), codec)?);
        steering.defend(defence)?;
        match &settings.slot {
            Some(slot) => check_slot(slot, &nics[0].name)?,
            None => steering.verify_xdp()?,
        }
        Ok(Self {
            nics: nics.into(),
            steering,
            capacity,
            settings,
            bpf_links: Vec::new(),
            may_await_hook: false,
        })
    }

    /// `interface` is the name that the operator gave.
    pub(crate) fn start(
        mut self,
        interface: &str,
        listeners: &[Listener],
        lease: Duration,
    ) -> Result<FastPath, Error> {
        let terms = Terms {
            start: Instant::now(),
            len: lease,
        };
        self.steering.start_leasing(terms, listeners)?;
        let mailboxes: Vec<_> = self.capacity.lanes().map(|_| Arc::default()).collect();
        let (binders, mode) = self.bind_nics(&mailboxes)?;

        let XskSettings {
            slot, fallbacks, ..
        } = self.settings;
        let queues = binders.iter().map(|it| it.queues.clone()).collect();
        let binders = Arc::new(Mutex::new(binders));
        let listening = listeners.iter().map(|it| it.address.ip()).collect();
        let follower = Follower {
            binders: binders.clone(),
            steering: self.steering.clone(),
            reach: Reach::new(
                interface.into(),
                self.nics.len(),
                listening,
                fallbacks.clone(),
            ),
            calls: slot.map(|slot| Calls::new(slot, &self.nics[0], fallbacks)),
        };
        let (host, watcher) = HostWatch::new(self.nics, lease, Box::new(follower))?;
        let host = Arc::new(host);
        Ok(FastPath {
            steering: self.steering,
            terms,
            switch: FastPathSwitch {
                binders: Arc::downgrade(&binders),
                host: Arc::downgrade(&host),
            },
            watcher: Some(watcher),
            host,
            queues,
            mailboxes,
            mode,
        })
    }

    /// One at a time, so that a bond always has a port whose link is up.
    fn bind_nics(
        &mut self,
        lanes: &[Arc<Mailbox>],
    ) -> Result<(Vec<Binder>, Option<XskMode>), Error> {
        let (mut binders, mut mode) = (Vec::new(), None);
        let may_wait = self.may_await_hook && self.settings.slot.is_none();
        for (position, link) in self.nics.iter().enumerate() {
            let settings = XskSettings {
                position,
                fallbacks: self.settings.fallbacks.for_nic(position),
                ..self.settings.clone()
            };
            let inherited = self
                .bpf_links
                .extract_if(.., |it| it.0 == link.index)
                .next();
            let (steering, slot) = (self.steering.clone(), settings.slot.clone());
            let hook = Hook::new(steering.clone(), link, inherited.map(|it| it.1), slot);
            let mut binder = Binder::new(settings, self.capacity.queues, steering, hook, lanes);
            // A port that is down is bound when it comes up.
            if link.is_up || !self.nics.iter().any(|other| other.is_up) {
                let bound = binder.start(link, may_wait)?;
                mode = mode
                    .filter(|&mode| mode == XskMode::Copy)
                    .or(bound)
                    .or(mode);
                await_carrier(link)?;
            }
            binders.push(binder);
        }
        Ok((binders, mode))
    }
}

/// If the NIC had one before XDP was attached.
fn await_carrier(before: &Link) -> Result<(), Error> {
    let is_back = |link: &Link| link.has_carrier || !before.has_carrier;
    if !is_back(&before.await_state(CARRIER_PATIENCE, is_back)?) {
        let name = &before.name;
        announce(format_args!(
            "{name} has had no carrier since XDP was attached; look in `dmesg`"
        ));
    }
    Ok(())
}

impl FastPath {
    /// Starts the thread that follows the host's changes.
    pub(crate) fn start_watching(&mut self) -> Result<(), Error> {
        (self.watcher.take()).map_or(Ok(()), |watcher| self.host.start(watcher))
    }
}

#[cfg(test)]
impl FastPath {
    /// In copy mode, on the `eth0` of the calling thread's namespace.
    pub(crate) fn for_test(
        topology: Topology,
        listeners: &[Listener],
        codec: &CidCodec,
        lease: Duration,
    ) -> Self {
        let settings = XskSettings {
            position: 0,
            topology,
            zero_copy: ZeroCopy::Off,
            busy_poll: false,
            cpus: vec![0],
            slot: None,
            fallbacks: Default::default(),
        };
        let nics = [Link::named("eth0").unwrap()];
        let loaded = LoadedFastPath::new(&nics, codec, settings, &Defence::default()).unwrap();
        loaded.start("eth0", listeners, lease).unwrap()
    }
}
