//! This process's hold on an interface's XDP hook, or on a slot that the hook's owner calls.

use std::{os::fd::OwnedFd, sync::Arc, time::Duration};

use crate::{
    bpf::{
        Slot,
        steering::{Steering, Tenancy, check_slot, program_name},
    },
    error::Error,
    fallback::announce,
    host::{drivers::Interruption, link::Link, nic::Nic},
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

/// Dropping it takes the program away, and so does the death of the process.
enum Hold {
    BpfLink(OwnedFd),
    Slot(Box<Tenancy>),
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
            hold: inherited.map(|(interface, bpf_link)| (interface, Hold::BpfLink(bpf_link))),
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
        self.slot.is_none() && link.xdp_program.is_some() && !self.is_on(link.index)
    }

    /// Fails if another program has the hook, or the slot.
    pub(super) fn check_available(&self, link: &Link) -> Result<(), Error> {
        if self.is_on(link.index) {
            return Ok(());
        }
        if let Some(slot) = &self.slot {
            return check_slot(slot, &link.name);
        }
        (link.await_state(HOOK_PATIENCE, |link| link.xdp_program.is_none())?).hook_is_free()
    }

    /// Makes this process's program the one that runs on the interface.
    pub(super) fn attach(&mut self, link: &Link, nic: &Nic) -> Result<(), Error> {
        // The link is dead if its device was removed, or if the operator has detached it.
        if let Some(Hold::BpfLink(bpf_link)) = self.hold_on(link.index)
            && self.steering.install_xdp(bpf_link).is_ok()
        {
            return Ok(());
        }
        self.detach();
        let hold = match &self.slot {
            Some(slot) => Hold::Slot(self.steering.enter_slot(slot, &link.name)?.into()),
            None => {
                announce_cost(nic);
                Hold::BpfLink(self.steering.attach_xdp(link)?)
            }
        };
        self.hold = Some((link.index, hold));
        Ok(())
    }

    /// Undoes what a failed successor has done to the link, and follows a slot into a new array.
    pub(super) fn restore_program(&mut self, link: &Link) -> Result<(), Error> {
        match (self.hold_on(link.index), &self.slot) {
            (Some(Hold::Slot(tenancy)), Some(slot)) if tenancy.is_replaced(slot, &link.name) => {
                self.attach(link, &Nic::of(link))
            }
            (Some(Hold::BpfLink(bpf_link)), _) => match self.steering.install_xdp(bpf_link) {
                Err(Error::System { cause, .. }) if cause.raw_os_error() == Some(libc::ENOLINK) => {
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
        match self.hold.as_ref()? {
            (interface, Hold::BpfLink(bpf_link)) if interfaces.contains(interface) => {
                Some((*interface, bpf_link.try_clone().ok()?))
            }
            _ => None,
        }
    }

    pub(super) fn detach(&mut self) {
        self.hold = None;
    }
}

/// What is on the hook, or else why our program would not run there.
pub(super) fn describe(link: &Link, slot: Option<&Slot>) -> Result<String, Error> {
    match (link.xdp_program, slot) {
        (None, None) => Ok("none attached".into()),
        (Some(id), None) => Err(link.hook_is_taken(id, program_name(id))),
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
    Nic::of(link).known_driver().interruption
}

fn announce_cost(nic: &Nic) {
    let (name, driver) = (&nic.name, nic.known_driver());
    let Some(cost) = driver.cost_of_attaching() else {
        return;
    };
    let later = driver.at_a_takeover();
    let line = format!("attaching XDP to {name}: {cost}, now and when this server stops, {later}");
    match driver.interruption {
        Some(Interruption::Queues) => tracing::info!("{line}"),
        _ => announce(line),
    }
}
