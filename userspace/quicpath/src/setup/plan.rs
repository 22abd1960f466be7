//! Decides what a start will do, from the settings and the host's facts, and changes nothing.
//!
//! What a running server holds is no mistake here, because a takeover gets it.

use std::{
    io,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    ops::RangeInclusive,
    path::Path,
    time::Duration,
};

use rustix::{
    fs::{Access, AtFlags, CWD, accessat},
    io::Errno,
};

use super::{
    builder::{Backend, Builder},
    observer::Observer,
};
use crate::{
    bpf::rules::Rules,
    error::Error,
    fallback::Fallbacks,
    host::nic::Nic,
    io::{
        capture::{own_capture_path, unwritable_capture},
        udp::{
            bind::check_listener,
            uring::probe::{UringFeatures, UringOptions},
        },
        xsk::{
            choice::{Choice, Wish},
            plan::{Condition, NicPlan, Weight, ZeroCopy},
        },
    },
    lane::router::Tx,
    packet::topology::{Listener, MAX_LISTENERS, Topology},
    runtime::placement::{Placement, worker_cpus},
    takeover::{key_file, names::server_seems_to_run},
};

const DEFAULT_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V6(Ipv6Addr::UNSPECIFIED), 4433);
/// A longer pause could overflow an RX ring, and would pass for network delay.
const MAX_MODERATION: Duration = Duration::from_millis(1);
/// Conntrack forgets a UDP flow that it has not seen for 30 s.
const LEASES: RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_secs(25);
const MAX_WORKERS: usize = 1024;

impl Builder {
    /// Looks for what [`Self::bind`] would refuse: in the settings, the files that they name, the
    /// addresses, the privileges, the limit on locked memory and the interface. It changes nothing,
    /// and passes beside a running server, so it does not tell whether a port or the XDP hook is free,
    /// or whether the driver will accept the program.
    pub fn check(&self) -> Result<(), Error> {
        Plan::new(self.clone())?.check()
    }

    /// Runs `trial` as the user of [`Self::run_as`], if there is one, on a thread that alone has
    /// become that user. It is for checking the files that the program will need once it serves.
    pub fn try_as_user<T: Send>(&self, trial: impl FnOnce() -> T + Send) -> Result<T, Error> {
        match &self.user {
            Some(user) => user.try_as(trial),
            None => Ok(trial()),
        }
    }

    /// Checks the settings against each other, and fills in what they imply.
    pub(super) fn settled(mut self) -> Result<Self, Error> {
        if self.addresses.is_empty() && self.client_ip.is_none() {
            self.addresses.push(DEFAULT_ADDRESS);
        }
        check_limits(&self)?;
        self.backend = implied_backend(&self)?;
        if self.front_end.busy_poll.is_some() {
            self.worker_settings.moderation = Duration::ZERO;
            (self.uring.busy_poll, self.xsk.busy_poll) = (true, true);
        }
        // A socket polls the NAPI that it was bound to, and a veth makes new ones at each attach.
        self.xsk.may_step_aside = self.backend == Backend::Auto && !self.xsk.busy_poll;
        self.xsk.needs_every_nic = self.backend == Backend::Xdp && !self.xsk.interfaces.is_empty();
        // Binding later takes the privileges.
        self.xsk.may_await_hook = self.backend == Backend::Auto && self.user.is_none();
        Ok(self)
    }
}

pub(super) struct Plan {
    /// They are [settled](Builder::settled), so the back end is `Auto` only if no option implies one.
    pub(super) settings: Builder,
    /// Without queues.
    pub(super) topology: Topology,
    pub(super) placement: Placement,
    /// Each worker's.
    pub(super) cpus: Vec<usize>,
    pub(super) rules: Rules,
    pub(super) choice: Choice,
    /// One for each NIC that the choice has taken.
    pub(super) nics: Vec<NicPlan>,
}

impl Plan {
    pub(super) fn new(builder: Builder) -> Result<Self, Error> {
        let settings = builder.settled()?;
        let placement = Placement::new(&settings.cpus)?;
        let workers = match settings.workers {
            Some(count) => count,
            None if settings.addresses.is_empty() => 1,
            None => placement.capacity,
        };
        let topology = Topology {
            listeners: settings.addresses.len() as u32,
            has_clients: settings.client_ip.is_some(),
            workers: workers as u32,
            ..Topology::default()
        };
        let choice = choose_nics(&settings)?;
        let cpus = worker_cpus(
            topology.workers,
            &placement.cpus,
            choice.taken.first().map(Nic::of).as_ref(),
        );
        Ok(Self {
            nics: NicPlan::for_links(choice.taken.clone(), &settings.xsk, topology, &cpus),
            choice,
            rules: Rules::new(&settings.allow, &settings.deny)?,
            settings,
            topology,
            placement,
            cpus,
        })
    }

    /// Whether a start tries this back end, unless a faster one works.
    pub(super) fn tries(&self, backend: Backend) -> bool {
        // Few clients want XDP, so one without an interface is not told about it at each start.
        let is_plain_client = self.nics.is_empty() && self.settings.addresses.is_empty();
        match self.settings.backend {
            Backend::Auto => backend != Backend::Xdp || !is_plain_client,
            chosen => chosen == backend,
        }
    }

    /// What AF_XDP asks of the settings and of this process. Each NIC has its own beside these.
    pub(super) fn xdp_conditions(&self) -> Vec<Condition> {
        let mut conditions = Condition::of_process();
        if self.nics.is_empty() {
            let none = Condition::new("interface", Weight::Required, Err(self.choice.why_none()));
            conditions.insert(0, none);
        }
        conditions
    }

    /// Fails with the reason why AF_XDP is not to be tried.
    pub(super) fn allows_xdp(&self) -> Result<(), Error> {
        Condition::require(self.xdp_conditions())?;
        NicPlan::require_enough(&self.nics)
    }

    /// Without SQPOLL, whose thread would outlast this call.
    pub(super) fn allows_uring(&self) -> Result<UringFeatures, Error> {
        let options = UringOptions {
            sqpoll: false,
            ..self.settings.uring
        };
        UringFeatures::probe(options, &Fallbacks::default())
    }

    /// The addresses to listen on, then each worker's client port.
    pub(super) fn listeners(&self) -> impl Iterator<Item = Listener> {
        let Builder {
            addresses,
            client_ip,
            ..
        } = &self.settings;
        let clients = (0..self.topology.workers)
            .filter_map(|worker| Some(Listener::client((*client_ip)?, worker)));
        (addresses
            .iter()
            .map(|&address| Listener::new(address, addresses)))
        .chain(clients)
    }

    /// Goes through a start's steps in their order, and in their words.
    fn check(&self) -> Result<(), Error> {
        let settings = &self.settings;
        let takes_over = (settings.addresses.first().copied()).is_some_and(server_seems_to_run);
        if let Some(path) = &settings.identity.key_file
            && key_file::read(path)?.is_none()
        {
            check_writable(path).map_err(|cause| key_file::unwritable(path, &cause))?;
        }
        let is_new = |listener: &Listener| !takes_over || listener.client_of.is_some();
        self.listeners()
            .filter(is_new)
            .try_for_each(check_listener)?;
        if let Some(observation) = settings.observation {
            Observer::check(observation, takes_over)?;
        }
        if settings.backend == Backend::Xdp {
            self.allows_xdp()?;
        }
        settings.try_as_user(|| {
            if settings.backend == Backend::Uring {
                self.allows_uring()?;
            }
            settings.capture.iter().try_for_each(|path| {
                let path = own_capture_path(path, takes_over);
                check_writable(&path).map_err(|cause| unwritable_capture(&path, &cause))
            })
        })?
    }
}

fn choose_nics(settings: &Builder) -> Result<Choice, Error> {
    let names = &settings.xsk.interfaces;
    if names.is_empty() && matches!(settings.backend, Backend::Uring | Backend::Udp) {
        return Ok(Choice::default());
    }
    let wish = Wish {
        names: names.clone(),
        device: None,
        addresses: settings.addresses.iter().map(SocketAddr::ip).collect(),
        may_reset: true,
    };
    let choice = wish.choose()?;
    if settings.xsk.slot.is_some() && choice.taken.len() > 1 {
        return invalid(format!(
            "a tail call serves one NIC, and {} has several; name the one that has your XDP program",
            names.join(" with ")
        ));
    }
    Ok(choice)
}

fn invalid<T>(message: impl Into<String>) -> Result<T, Error> {
    Err(Error::InvalidSettings(message.into()))
}

fn check_limits(builder: &Builder) -> Result<(), Error> {
    if builder.addresses.len() > MAX_LISTENERS {
        return invalid(format!(
            "there can be at most {MAX_LISTENERS} addresses; listen on [::] or 0.0.0.0 instead"
        ));
    }
    if let Some(count) = builder.workers
        && !(1..=MAX_WORKERS).contains(&count)
    {
        return invalid(format!(
            "{count} workers cannot serve; choose 1 to {MAX_WORKERS}"
        ));
    }
    if let Some(quic_lb) = &builder.identity.quic_lb {
        quic_lb.check()?;
    }
    if let Some(user) = &builder.user {
        if user.uid == 0 {
            return invalid("root cannot do without its privileges; name an ordinary user");
        }
        // To the kernel, this number means "leave it as it is".
        if [user.uid, user.gid].contains(&u32::MAX) {
            return invalid(format!(
                "{} is no user or group; name an ordinary one",
                u32::MAX
            ));
        }
    }
    if builder.worker_settings.moderation > MAX_MODERATION {
        return invalid("packets cannot be coalesced for more than 1 ms; choose less");
    }
    if !LEASES.contains(&builder.xsk.lease) {
        return invalid(format!(
            "a lease cannot last {:?}; choose 100 ms to 25 s",
            builder.xsk.lease
        ));
    }
    if builder.xsk.slot.is_some() && builder.xsk.interfaces.is_empty() {
        return invalid("a tail call needs an interface; name the one that has your XDP program");
    }
    if builder.pacing.max_burst == 0 {
        return invalid("a burst of 0 datagrams sends nothing; choose 1 or more");
    }
    check_overlap(&builder.addresses)
}

/// An option that only one back end has chooses that back end.
fn implied_backend(builder: &Builder) -> Result<Backend, Error> {
    let mut backend = builder.backend;
    let mut imply = |needed, options| {
        if backend != Backend::Auto && backend != needed {
            return invalid(format!("{options}; drop them or the {backend} back end"));
        }
        backend = needed;
        Ok(())
    };
    if builder.xsk.zero_copy == ZeroCopy::On || builder.tx == Tx::Xdp {
        imply(Backend::Xdp, "zero-copy mode and the TX ring are AF_XDP's")?;
    }
    if builder.uring.zero_copy_send || builder.uring.sqpoll {
        imply(Backend::Uring, "zero-copy sends and SQPOLL are io_uring's")?;
    }
    if backend == Backend::Xdp && builder.xsk.interfaces.is_empty() && builder.addresses.is_empty()
    {
        return invalid(
            "AF_XDP needs an interface to dial out from; name the one that packets arrive on",
        );
    }
    Ok(backend)
}

/// The kernel would say that the second is in use. IPv6 leaves IPv4 to a listener of its own.
fn check_overlap(addresses: &[SocketAddr]) -> Result<(), Error> {
    for (position, first) in addresses.iter().enumerate() {
        let overlaps = |second: &&SocketAddr| {
            let has_wildcard = first.ip().is_unspecified() || second.ip().is_unspecified();
            (first.port(), first.is_ipv4()) == (second.port(), second.is_ipv4())
                && first.port() != 0
                && (has_wildcard || first == *second)
        };
        if let Some(second) = addresses[position + 1..].iter().find(overlaps) {
            return invalid(format!(
                "the addresses {first} and {second} overlap; listen on only one of them"
            ));
        }
    }
    Ok(())
}

/// Whether the file could be written, or made if it is missing.
fn check_writable(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        return Err(Errno::ISDIR.into());
    }
    let access = |path: &Path, wanted| accessat(CWD, path, wanted, AtFlags::EACCESS);
    let verdict = match (
        access(path, Access::WRITE_OK),
        std::path::absolute(path)?.parent(),
    ) {
        // A link may lead to any folder.
        (Err(Errno::NOENT), _) if path.is_symlink() => Ok(()),
        (Err(Errno::NOENT), Some(folder)) => access(folder, Access::WRITE_OK | Access::EXEC_OK),
        (verdict, _) => verdict,
    };
    match verdict {
        // A seccomp filter may deny the question itself.
        Err(Errno::PERM | Errno::NOSYS) => Ok(()),
        verdict => Ok(verdict?),
    }
}
