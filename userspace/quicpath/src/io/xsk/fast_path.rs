//! XDP and AF_XDP on all of a process's NICs. Whatever fails, they are left as they were.

use std::{
    os::fd::OwnedFd,
    sync::{Arc, Mutex, Weak},
    time::Instant,
};

use rustix::net::AddressFamily;

use super::{
    binder::Binder,
    calls::Calls,
    choice::Choice,
    follower::Follower,
    mailbox::Mailbox,
    nics::{NicList, Nics},
    plan::NicPlan,
    reach::Reach,
};
use crate::{
    bpf::steering::Steering,
    error::{During, Error},
    fallback::{FallbackKind, Fallbacks},
    host::{
        drivers::XskMode,
        sys,
        watcher::{HostWatch, Watcher},
    },
    packet::{
        lease::Terms,
        topology::{LaneId, Listener, Topology},
    },
    sync::lock,
};

/// Those that endpoints of the one call can join, each with its network namespace.
static RUNNING: Mutex<Vec<(u64, Weak<FastPath>)>> = Mutex::new(Vec::new());

/// The programs stay attached until the last lane has dropped it.
pub(crate) struct FastPath {
    pub(crate) host: HostWatch,
    pub(crate) steering: Arc<Steering>,
    pub(crate) terms: Terms,
    pub(crate) fallbacks: Fallbacks,
    pub(crate) list: NicList,
    nics: Arc<Mutex<Nics>>,
}

/// A fast path whose thread is still to start.
pub(crate) struct Started {
    pub(crate) fast_path: Arc<FastPath>,
    /// One for each lane but the seats, with its first rings.
    pub(crate) mailboxes: Vec<Arc<Mailbox>>,
    /// As the kernel confirmed it for every socket. `None` while another program has the hook.
    pub(crate) mode: Option<XskMode>,
    watcher: Option<Watcher>,
}

impl FastPath {
    /// `plans` are those of the choice's NICs, of which there is at least one. `bpf_links` are a
    /// predecessor's, each with the index of its NIC.
    pub(crate) fn start(
        (choice, plans): (&Choice, &[NicPlan]),
        steering: Arc<Steering>,
        listeners: &[Listener],
        bpf_links: Vec<(u32, OwnedFd)>,
        fallbacks: &Fallbacks,
    ) -> Result<Started, Error> {
        let first @ NicPlan { settings, .. } = &plans[0];
        let terms = Terms {
            start: Instant::now(),
            len: settings.lease,
        };
        steering.start_leasing(terms, listeners)?;
        let own_lanes = Topology {
            seats: 0,
            ..first.capacity
        };
        let mailboxes = Vec::from_iter(own_lanes.lanes().map(|_| Arc::default()));
        let mut nics = Nics::new(
            first.clone(),
            steering.clone(),
            &mailboxes,
            fallbacks.clone(),
        );
        let mode = nics.start(plans, bpf_links)?;
        nics.widen(choice);
        explain_hooks_of_this_process(choice, fallbacks);

        let (list, nics) = (nics.list.clone(), Arc::new(Mutex::new(nics)));
        let listening = listeners.iter().map(|it| it.address.ip()).collect();
        let follower = Follower {
            nics: nics.clone(),
            watched: 0,
            steering: steering.clone(),
            reach: Reach::new(settings.interfaces.clone(), listening, fallbacks.clone()),
            calls: (settings.slot.clone()).map(|it| Calls::new(it, &first.link, fallbacks.clone())),
        };
        let (host, watcher) = HostWatch::new(settings.lease, Box::new(follower))?;
        Ok(Started {
            fast_path: Arc::new(Self {
                host,
                steering,
                terms,
                fallbacks: fallbacks.clone(),
                list,
                nics,
            }),
            mailboxes,
            mode,
            watcher: Some(watcher),
        })
    }

    /// The one in the calling thread's network namespace that has most of these NICs.
    pub(crate) fn running_for(choice: &Choice) -> Option<Arc<Self>> {
        let namespace = own_namespace().ok()?;
        let running = lock(&RUNNING).clone().into_iter();
        let here = running.filter(|(its, _)| *its == namespace);
        (here.filter_map(|(_, it)| it.upgrade())).max_by_key(|it| {
            let nics = lock(&it.nics);
            let bound = nics
                .binders
                .iter()
                .filter(|it| it.sockets.are_bound())
                .count();
            (choice.links().filter(|link| nics.has(link)).count(), bound)
        })
    }

    /// Also attaches the chosen NICs that it lacks. The seat is free again when its mailbox is dropped.
    pub(crate) fn take_seat(&self, choice: &Choice) -> Result<(LaneId, Arc<Mailbox>), Error> {
        let mut nics = lock(&self.nics);
        let known = nics.binders.len();
        nics.widen(choice);
        if nics.binders.len() > known {
            self.host.expect_more_nics();
        }
        if choice.links().any(|link| nics.has(link)) {
            return nics.take_seat();
        }
        Err(match choice.taken.first() {
            Some(link) => Error::unavailable(
                format!("XDP could not be attached to {}", link.name),
                "`quicpath doctor` tells why",
            ),
            None => choice.why_none(),
        })
    }
}

impl Started {
    /// Starts the thread that follows the host's changes, and lets the process's endpoints join.
    pub(crate) fn run(&mut self) -> Result<(), Error> {
        if let Some(watcher) = self.watcher.take() {
            self.fast_path.host.start(watcher)?;
            let (namespace, mut running) = (own_namespace()?, lock(&RUNNING));
            running.retain(|(_, other)| other.strong_count() > 0);
            running.push((namespace, Arc::downgrade(&self.fast_path)));
        }
        Ok(())
    }
}

pub(crate) fn own_namespace() -> Result<u64, Error> {
    (sys::udp_socket(AddressFamily::INET).and_then(sys::namespace_of))
        .during("tell the network namespace")
}

/// A datapath has connection IDs and filters of its own, so it cannot join another as a seat does.
fn explain_hooks_of_this_process(choice: &Choice, fallbacks: &Fallbacks) {
    let Some(other) = FastPath::running_for(choice) else {
        return;
    };
    for link in choice.links() {
        let fallbacks = fallbacks.for_nic(link.index);
        let holds = |binder: &Binder| binder.hook.is_on(link.index);
        if fallbacks.holds(FallbackKind::Xdp) && lock(&other.nics).binders.iter().any(holds) {
            let reason = Error::unavailable(
                format!("other endpoints of this process have {}", link.name),
                "bind one `Builder` first, and make the others with `quicpath::endpoint`",
            );
            fallbacks.note(FallbackKind::Xdp, "not using AF_XDP", reason);
        }
    }
}

/// Gives the NICs up for a takeover, and has them back if that fails.
#[derive(Clone)]
pub(crate) struct FastPathSwitch(pub(crate) Weak<FastPath>);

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
        if let Some(fast_path) = self.0.upgrade() {
            fast_path.host.recheck_nics();
        }
    }

    fn for_each(&self, action: impl FnMut(&mut Binder)) {
        if let Some(fast_path) = self.0.upgrade() {
            lock(&fast_path.nics).binders.iter_mut().for_each(action);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::{
        host::link::Link,
        io::xsk::plan::{XskSettings, ZeroCopy},
        packet::cid::CidCodec,
    };

    impl FastPath {
        /// In copy mode, on the `eth0` of the calling thread's namespace.
        pub(crate) fn for_test(
            topology: Topology,
            listeners: &[Listener],
            codec: &CidCodec,
            lease: Duration,
        ) -> Started {
            let settings = XskSettings {
                interfaces: vec!["eth0".into()],
                zero_copy: ZeroCopy::Off,
                lease,
                ..XskSettings::default()
            };
            let links = vec![Link::named("eth0").unwrap()];
            let plans = NicPlan::for_links(links, &settings, topology, &[0]);
            let steering = Steering::load(plans[0].capacity, codec).unwrap().into();
            let nics = (&Choice::default(), &plans[..]);
            Self::start(nics, steering, listeners, Vec::new(), &Fallbacks::default()).unwrap()
        }
    }
}
