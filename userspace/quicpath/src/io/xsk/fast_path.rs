//! XDP and AF_XDP on all of a datapath's NICs. Whatever fails, they are left as they were.

use std::{
    os::fd::OwnedFd,
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

use super::{
    binder::Binder, calls::Calls, hook::Hook, mailbox::Mailbox, plan::NicPlan, queue::QueueList,
    reach::Reach, sockets::Sockets,
};
use crate::{
    bpf::steering::Steering,
    error::Error,
    fallback::{Fallbacks, announce},
    host::{
        devices::Devices,
        drivers::XskMode,
        link::Link,
        watcher::{HostWatch, Observer, Watcher},
    },
    packet::{lease::Terms, topology::Listener},
    sync::lock,
};

/// For a NIC that the attach has reset. Copper links take up to five seconds to negotiate.
const CARRIER_PATIENCE: Duration = Duration::from_secs(10);

/// One for each NIC.
type Binders = Mutex<Vec<Binder>>;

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

impl FastPath {
    /// There is at least one NIC. `bpf_links` are a predecessor's, each with the index of its NIC.
    pub(crate) fn start(
        nics: &[NicPlan],
        steering: Arc<Steering>,
        listeners: &[Listener],
        mut bpf_links: Vec<(u32, OwnedFd)>,
        fallbacks: &Fallbacks,
    ) -> Result<Self, Error> {
        let NicPlan {
            settings,
            capacity,
            link: first,
            ..
        } = &nics[0];
        let terms = Terms {
            start: Instant::now(),
            len: settings.lease,
        };
        steering.start_leasing(terms, listeners)?;
        let mailboxes: Vec<_> = capacity.lanes().map(|_| Arc::default()).collect();

        // One at a time, so that a bond always has a port whose link is up.
        let (mut binders, mut modes) = (Vec::new(), Vec::new());
        for plan @ NicPlan { position, link, .. } in nics {
            let inherited = bpf_links.extract_if(.., |it| it.0 == link.index).next();
            let hook = Hook::new(steering.clone(), settings.slot.clone(), inherited);
            let sockets = Sockets::new(*position, steering.clone(), &mailboxes);
            let mut binder = Binder::new(plan.clone(), hook, sockets, fallbacks.for_nic(*position));
            // A port that is down is bound when it comes up.
            if link.is_up || !nics.iter().any(|other| other.link.is_up) {
                modes.extend(binder.start(link)?);
                await_carrier(link)?;
            }
            binders.push(binder);
        }

        let queues = binders.iter().map(|it| it.sockets.queues.clone()).collect();
        let binders = Arc::new(Mutex::new(binders));
        let interface = settings.interface.clone().unwrap_or_default();
        let listening = listeners.iter().map(|it| it.address.ip()).collect();
        let follower = Follower {
            binders: binders.clone(),
            steering: steering.clone(),
            reach: Reach::new(interface, nics.len(), listening, fallbacks.clone()),
            calls: (settings.slot.clone()).map(|slot| Calls::new(slot, first, fallbacks.clone())),
        };
        let links = nics.iter().map(|plan| plan.link.clone()).collect();
        let (host, watcher) = HostWatch::new(links, settings.lease, Box::new(follower))?;
        let host = Arc::new(host);
        Ok(Self {
            steering,
            terms,
            switch: FastPathSwitch {
                binders: Arc::downgrade(&binders),
                host: Arc::downgrade(&host),
            },
            watcher: Some(watcher),
            host,
            queues,
            mailboxes,
            mode: modes.into_iter().min(),
        })
    }

    /// Starts the thread that follows the host's changes.
    pub(crate) fn start_watching(&mut self) -> Result<(), Error> {
        (self.watcher.take()).map_or(Ok(()), |watcher| self.host.start(watcher))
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
            .filter_map(|binder| binder.sockets.next_reading())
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        io::xsk::plan::{XskSettings, ZeroCopy},
        packet::{
            cid::CidCodec,
            topology::{Listener, Topology},
        },
    };

    impl FastPath {
        /// In copy mode, on the `eth0` of the calling thread's namespace.
        pub(crate) fn for_test(
            topology: Topology,
            listeners: &[Listener],
            codec: &CidCodec,
            lease: Duration,
        ) -> Self {
            let settings = XskSettings {
                interface: Some("eth0".into()),
                zero_copy: ZeroCopy::Off,
                lease,
                ..XskSettings::default()
            };
            let nics = NicPlan::for_links(
                vec![Link::named("eth0").unwrap()],
                &settings,
                topology,
                &[0],
            );
            let steering = Steering::load(nics[0].capacity, 1, codec).unwrap().into();
            Self::start(
                &nics,
                steering,
                listeners,
                Vec::new(),
                &Fallbacks::default(),
            )
            .unwrap()
        }
    }
}
