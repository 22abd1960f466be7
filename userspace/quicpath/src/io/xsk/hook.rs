//! This process's hold on an interface's XDP hook, or on a slot that the hook's owner calls.
//!
//! The operator may also keep a NIC's hook attached between servers, with [`hold`]. Each server then
//! only swaps the program, as in a takeover.

use std::{
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    time::Duration,
};

use rustix::thread::CapabilitySet;

use crate::{
    bpf::{
        Slot,
        steering::{Steering, Tenancy, attach_idle_program, check_slot, program_name},
    },
    error::{During, Error},
    fallback::announce,
    host::{
        devices::nics_under,
        drivers::Interruption,
        held::{self, Held},
        link::Link,
        nic::Nic,
        privilege,
        sys::libbpf,
    },
};

/// How long a process that was just killed may still hold the hook.
const HOOK_PATIENCE: Duration = Duration::from_millis(500);

pub(super) struct Hook {
    steering: Arc<Steering>,
    /// If the hook is shared.
    slot: Option<Slot>,
    /// With the interface's index.
    hold: Option<(u32, Hold)>,
    /// The device on which the operator has detached the program, and so does not want it.
    pub(super) unwanted_on: Option<u32>,
}

/// Dropping it frees the hook or the slot, and so does the death of the process.
enum Hold {
    BpfLink(OwnedFd),
    /// The link stays attached, for the next server.
    Held(Held),
    Slot(Box<Tenancy>),
    /// The program is detached for now, and the sockets keep the queues.
    Aside,
}

impl Hold {
    /// `None` for a NIC that is held for another user: without the lock, the next process would take
    /// the link from this one.
    fn inherit(interface: u32, bpf_link: OwnedFd) -> Option<Self> {
        match Held::open(&Link::with_index(interface)?).ok()? {
            Some(held) => held.join().then_some(Self::Held(held)),
            None => Some(Self::BpfLink(bpf_link)),
        }
    }

    fn bpf_link(&self) -> Option<&OwnedFd> {
        match self {
            Self::BpfLink(bpf_link) | Self::Held(Held { bpf_link, .. }) => Some(bpf_link),
            Self::Slot(_) | Self::Aside => None,
        }
    }

    /// Puts this process's program into the link, if there is one.
    fn install(&self, steering: &Steering) -> Option<Result<(), Error>> {
        match self {
            Self::BpfLink(bpf_link) => Some(steering.install_xdp(bpf_link)),
            Self::Held(held) => Some(steering.install_entry(&held.bpf_link)),
            Self::Slot(_) | Self::Aside => None,
        }
    }
}

impl Hook {
    /// `inherited` is a predecessor's BPF link on this interface.
    pub(super) fn new(
        steering: Arc<Steering>,
        slot: Option<Slot>,
        inherited: Option<(u32, OwnedFd)>,
    ) -> Self {
        Self {
            steering,
            slot,
            hold: inherited
                .and_then(|(index, bpf_link)| Some((index, Hold::inherit(index, bpf_link)?))),
            unwanted_on: None,
        }
    }

    pub(super) fn is_shared(&self) -> bool {
        self.slot.is_some()
    }

    pub(super) fn is_on(&self, interface: u32) -> bool {
        self.hold_on(interface).is_some()
    }

    fn hold_on(&self, interface: u32) -> Option<&Hold> {
        let (held, hold) = self.hold.as_ref()?;
        (*held == interface).then_some(hold)
    }

    /// Whether another program has the hook, and is not meant to call ours.
    pub(super) fn is_taken(&self, link: &Link) -> bool {
        self.slot.is_none() && !self.is_on(link.index) && claim(link).is_err()
    }

    /// Fails if another program has the hook, or the slot.
    pub(super) fn check_available(&self, link: &Link) -> Result<(), Error> {
        if self.is_on(link.index) {
            return Ok(());
        }
        if let Some(slot) = &self.slot {
            return check_slot(slot, &link.name);
        }
        claim_soon(link).map(drop)
    }

    /// Makes this process's program the one that runs on the interface.
    pub(super) fn attach(&mut self, link: &Link, nic: &Nic) -> Result<(), Error> {
        // The link is dead if its device was removed, or if the operator has detached it.
        if let Some(hold) = self.hold_on(link.index)
            && let Some(Ok(())) = hold.install(&self.steering)
        {
            return Ok(());
        }
        self.detach();
        let hold = match &self.slot {
            Some(slot) => Hold::Slot(self.steering.enter_slot(slot, &link.name)?.into()),
            None => self.take_hook(link, nic, claim_soon(link)?)?,
        };
        self.hold = Some((link.index, hold));
        Ok(())
    }

    fn take_hook(&self, link: &Link, nic: &Nic, held: Option<Held>) -> Result<Hold, Error> {
        let Some(held) = held else {
            announce_cost(nic, "now and when this server stops");
            return self.steering.attach_xdp(link).map(Hold::BpfLink);
        };
        self.steering.install_entry(&held.bpf_link)?;
        Ok(Hold::Held(held))
    }

    /// Detaches a program that the operator has not held or shared. Returns whether there was one.
    pub(super) fn step_aside(&mut self) -> bool {
        let Some((_, hold @ Hold::BpfLink(_))) = &mut self.hold else {
            return false;
        };
        *hold = Hold::Aside;
        true
    }

    pub(super) fn is_aside(&self) -> bool {
        matches!(self.hold, Some((_, Hold::Aside)))
    }

    /// Undoes [`Self::step_aside`], if the hook is free. That takes no privilege.
    pub(super) fn come_back(&mut self, link: &Link) -> Result<(), Error> {
        let held = claim(link)?;
        // The program has missed the frames that its counts would need.
        let _ = self.steering.void_leases();
        self.hold = Some((link.index, self.take_hook(link, &Nic::of(link), held)?));
        Ok(())
    }

    /// For when the sockets give up the queues.
    pub(super) fn stay_away(&mut self) {
        self.hold.take_if(|(_, hold)| matches!(hold, Hold::Aside));
    }

    /// Undoes what a failed successor has done to the link, and follows a slot into a new array.
    pub(super) fn restore_program(&mut self, link: &Link) -> Result<(), Error> {
        match (self.hold_on(link.index), &self.slot) {
            (Some(Hold::Slot(tenancy)), Some(slot)) if tenancy.is_replaced(slot, &link.name) => {
                self.attach(link, &Nic::of(link))
            }
            (Some(hold), _) => match hold.install(&self.steering) {
                Some(Err(Error::System { cause, .. }))
                    if cause.raw_os_error() == Some(libc::ENOLINK) =>
                {
                    self.unwanted_on = Some(link.index);
                    Err(Error::unavailable(
                        format!("the XDP program was detached from {}", link.name),
                        "take over with a new process to attach it again",
                    ))
                }
                _ => Ok(()),
            },
            _ => Ok(()),
        }
    }

    /// For a successor that names the interface. Both hold the link until one of them detaches.
    pub(super) fn share(&self, interfaces: &[u32]) -> Option<(u32, OwnedFd)> {
        let (interface, hold) = (self.hold.as_ref()).filter(|it| interfaces.contains(&it.0))?;
        Some((*interface, hold.bpf_link()?.try_clone().ok()?))
    }

    /// A held NIC stays attached.
    pub(super) fn detach(&mut self) {
        self.hold = None;
    }

    /// Leaves even a held NIC without a program, for when its driver is safe only so.
    pub(super) fn clear(&mut self) {
        if let Some((interface, Hold::Held(held))) = self.hold.take()
            && libbpf::detach_link(held.bpf_link.as_fd()).is_ok()
            && let Some(Link { name, .. }) = Link::with_index(interface)
        {
            announce(format_args!(
                "{name} is no longer held, since only a detach ends zero-copy mode safely now; \
                 run `quicpath hold` again before the next start"
            ));
        }
    }
}

/// Fails unless the hook is free, or is held and no server uses it. It is then the caller's.
pub(super) fn claim(link: &Link) -> Result<Option<Held>, Error> {
    match Held::open(link)? {
        None => link.hook_is_free().map(|()| None),
        Some(held) if held.claim() => Ok(Some(held)),
        Some(_) => Err(Error::unavailable(
            format!("{} is held, and a running quicpath uses it", link.name),
            "`quicpath stats` tells how that does. To start another, stop it, or use another back end",
        )),
    }
}

fn claim_soon(link: &Link) -> Result<Option<Held>, Error> {
    claim(&link.await_state(HOOK_PATIENCE, |link| claim(link).is_ok())?)
}

/// Keeps a program that passes every packet attached to the NICs under these interfaces, for servers
/// of root and of `user`. It lasts until [`release`] or a reboot.
#[doc(hidden)]
pub fn hold(interfaces: &[String], user: u32) -> Result<(), Error> {
    let nics = nics_to_change(interfaces)?;
    let mut unheld = Vec::new();
    for link in &nics {
        if Held::open(link)?.is_none() {
            link.hook_is_free().map_err(|_| {
                Error::unavailable(
                    format!("{} already has an XDP program", link.name),
                    "stop its owner first, even if that is a quicpath",
                )
            })?;
            unheld.push(link);
        }
    }
    held::prepare()?;
    // One at a time, so that a bond always has a port whose link is up. After a failure, the links
    // are dropped and nothing stays attached.
    let mut attached = Vec::new();
    for link in unheld {
        announce_cost(&Nic::of(link), "now and at `quicpath release`");
        attached.push((link, attach_idle_program(link)?));
        link.await_carrier()?;
    }
    for (link, bpf_link) in &attached {
        held::pin(link, bpf_link)?;
    }
    nics.iter().try_for_each(|link| held::give(link, user))
}

/// Undoes [`hold`]. A server that runs on a NIC keeps it attached until that server ends.
#[doc(hidden)]
pub fn release(interfaces: &[String]) -> Result<(), Error> {
    for link in nics_to_change(interfaces)? {
        let held = Held::open(&link)?;
        held::unpin(&link)?;
        // Left to itself, the kernel would detach it some time after this command has ended.
        if let Some(held) = held.filter(Held::claim) {
            libbpf::detach_link(held.bpf_link.as_fd()).during("detach the XDP program")?;
            link.await_carrier()?;
        }
    }
    Ok(())
}

fn nics_to_change(interfaces: &[String]) -> Result<Vec<Link>, Error> {
    let needed = privilege::FOR_STEERING | CapabilitySet::SYS_ADMIN;
    privilege::require(needed, "holding or releasing a NIC").map_err(|error| match error {
        Error::MissingPrivilege { needed_by, .. } => {
            Error::unavailable(format!("{needed_by} needs root"), "use `sudo`")
        }
        other => other,
    })?;
    let all = Link::all().during("list the interfaces")?;
    let mut nics = Vec::new();
    for name in interfaces {
        nics.extend(nics_under(&Link::named(name)?, &all));
    }
    nics.sort_by_key(|nic| nic.index);
    nics.dedup_by_key(|nic| nic.index);
    Ok(nics)
}

/// What is on the hook, or else why our program would not run there.
pub(super) fn describe(link: &Link, slot: Option<&Slot>) -> Result<String, Error> {
    match (link.xdp_program, slot) {
        (None, None) => Ok("none attached".into()),
        (Some(id), None) if Held::open(link)?.is_none() => {
            Err(link.hook_is_taken(id, program_name(id)))
        }
        (Some(_), None) => {
            claim(link).map(|_| "held by `quicpath hold`, and free for a server".into())
        }
        (None, Some(slot)) => Err(Error::unavailable(
            "none attached, so nothing would make the tail call",
            format!("attach the program that calls {slot}"),
        )),
        (Some(id), Some(slot)) => {
            let name = program_name(id).map_or(String::new(), |it| format!(", named {it:?},"));
            Ok(format!("ID {id}{name} is to call {slot}"))
        }
    }
}

/// What attaching to this NIC would do to the host's traffic now. `None` if that is not known.
pub(crate) fn interruption(link: &Link) -> Option<Interruption> {
    let driver = Nic::of(link).known_driver();
    if !driver.interrupts_at_takeover && matches!(Held::open(link), Ok(Some(_))) {
        return Some(Interruption::Nothing);
    }
    driver.interruption
}

/// The same, in words.
pub(crate) fn describe_interruption(link: &Link) -> String {
    let driver = Nic::of(link).known_driver();
    match driver.cost_of_attaching() {
        Some(cost) if interruption(link) != Some(Interruption::Nothing) => {
            format!("at a start and a stop {cost}, {}", driver.at_a_takeover())
        }
        _ => "none".into(),
    }
}

fn announce_cost(nic: &Nic, when: &str) {
    let (name, driver) = (&nic.name, nic.known_driver());
    let Some(cost) = driver.cost_of_attaching() else {
        return;
    };
    let later = driver.at_a_takeover();
    let line = format!("attaching XDP to {name}: {cost}, {when}, {later}");
    match driver.interruption {
        Some(Interruption::Queues) => tracing::info!("{line}"),
        _ => announce(line),
    }
}
