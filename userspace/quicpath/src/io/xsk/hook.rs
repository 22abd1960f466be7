//! This process's hold on an interface's XDP hook, or on a slot that the hook's owner calls.

use std::{os::fd::OwnedFd, sync::Arc, time::Duration};

use crate::{
    bpf::{
        slot::Slot,
        steering::{Steering, check_slot},
    },
    error::Error,
    fallback::announce,
    host::{
        drivers::{Driver, Interruption},
        link::Link,
        nic::Nic,
    },
};

/// How long a process that was just killed may still hold the hook.
const HOOK_PATIENCE: Duration = Duration::from_millis(500);

pub(super) struct Hook {
    steering: Arc<Steering>,
    /// The interface's index.
    attached_to: Option<u32>,
    /// Dropping it detaches the program, and so does the death of the process.
    bpf_link: Option<OwnedFd>,
    /// If the hook is shared.
    pub(super) slot: Option<Slot>,
}

impl Hook {
    /// `inherited` is a predecessor's BPF link on this interface.
    pub(super) fn new(
        steering: Arc<Steering>,
        link: &Link,
        inherited: Option<OwnedFd>,
        slot: Option<Slot>,
    ) -> Self {
        Self {
            steering,
            attached_to: inherited.as_ref().map(|_| link.index),
            bpf_link: inherited,
            slot,
        }
    }

    pub(super) fn is_on(&self, interface: u32) -> bool {
        self.attached_to == Some(interface)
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
        if let Some(slot) = &self.slot {
            self.steering.enter_slot(slot, &link.name)?;
            self.attached_to = Some(link.index);
            return Ok(());
        }
        // The link is dead if its device was removed, or if the operator has detached it.
        if self.is_on(link.index) && self.install().is_ok() {
            return Ok(());
        }
        self.detach();
        let driver = Driver::named(&nic.driver);
        if let Some(cost) = driver.cost_of_attaching() {
            let line = format!(
                "attaching XDP to {}: {cost}, now and when this server stops, {}",
                link.name,
                driver.at_a_takeover()
            );
            if driver.interruption == Some(Interruption::Queues) {
                tracing::info!("{line}");
            } else {
                announce(line);
            }
        }
        self.bpf_link = Some(self.steering.attach_xdp(link)?);
        self.attached_to = Some(link.index);
        Ok(())
    }

    fn install(&self) -> Result<(), Error> {
        (self.bpf_link.iter()).try_for_each(|bpf_link| self.steering.install_xdp(bpf_link))
    }

    /// Undoes what a failed successor has done to the link. Fails if somebody has detached the link.
    pub(super) fn restore_program(&self, link: &Link) -> Result<(), Error> {
        if let Some(slot) = &self.slot {
            // The operator has loaded a new program, with a new array.
            if self.is_on(link.index) && self.steering.is_slot_replaced(slot, &link.name) {
                return self.steering.enter_slot(slot, &link.name);
            }
            return Ok(());
        }
        match self.install() {
            Err(Error::System { cause, .. })
                if self.is_on(link.index) && cause.raw_os_error() == Some(libc::ENOLINK) =>
            {
                Err(Error::unavailable(
                    format!("the XDP program was detached from {}", link.name),
                    "take over with a new process to attach it again",
                ))
            }
            _ => Ok(()),
        }
    }

    /// For a successor that names the interface. Both hold the link until one of them detaches.
    pub(super) fn share(&self, interfaces: &[u32]) -> Option<(u32, OwnedFd)> {
        let interface = self.attached_to.filter(|it| interfaces.contains(it))?;
        Some((interface, self.bpf_link.as_ref()?.try_clone().ok()?))
    }

    pub(super) fn detach(&mut self) {
        self.bpf_link = None;
        self.steering.leave_slot();
        self.attached_to = None;
    }
}
