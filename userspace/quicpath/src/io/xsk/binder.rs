//! Carries out one NIC's plan, and does so again when the interface is no longer the one that the
//! sockets were made for. Kernel sockets carry all traffic in between.

use std::{
    os::fd::OwnedFd,
    time::{Duration, Instant},
};

use super::{
    bulk::{BulkWatch, Traffic},
    hook::{Hook, claim},
    plan::{Condition, Needs, NicPlan, ZeroCopy},
    sockets::{QUEUE_PATIENCE, Sockets, bind_queues, check_vacant},
};
use crate::{
    error::Error,
    fallback::{Extent, FallbackKind, Fallbacks, announce},
    host::{
        drivers::{Hazard, XskMode},
        link::{Kind, Link},
        privilege,
    },
};

/// An attach can reset a NIC, so a failure is not repeated often.
const FIRST_RETRY: Duration = Duration::from_secs(5);
const SLOWEST_RETRY: Duration = Duration::from_secs(3600);

/// A failure that has disturbed a NIC. The endpoints that are made just after it get the same answer.
#[derive(Default)]
pub(crate) struct Setback(Option<(Instant, String)>);

impl Setback {
    pub(crate) fn note(&mut self, error: Error) -> Error {
        self.0 = Some((Instant::now(), error.to_string()));
        error
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        match &self.0 {
            Some((at, line)) if at.elapsed() < 12 * FIRST_RETRY => Err(Error::unavailable(
                "another endpoint has tried within the last minute",
                format!("its reason was: {line}"),
            )),
            _ => Ok(()),
        }
    }
}

pub(super) struct Binder {
    /// That of the start. Each decision is made on a renewed copy.
    pub(super) plan: NicPlan,
    /// As it was last seen, unless it is gone.
    pub(super) link: Option<Link>,
    pub(super) hook: Hook,
    pub(super) sockets: Sockets,
    fallbacks: Fallbacks,
    /// What was last bound or tried. `None` while the interface is gone or unfit.
    needs: Option<Needs>,
    /// What the present sockets were made for.
    bound_for: Option<Needs>,
    /// After a failure: when it was, and how long to wait.
    retry: Option<(Instant, Duration)>,
    /// Whether the attach made queues appear, which will go again with the program.
    has_borrowed_queues: bool,
    /// While another program has the hook, once that has been announced.
    awaits_hook: bool,
    /// While another process has the interface.
    pub(super) is_suspended: bool,
    bulk: BulkWatch,
}

impl Binder {
    pub(super) fn new(plan: NicPlan, hook: Hook, sockets: Sockets, fallbacks: Fallbacks) -> Self {
        Self {
            link: Some(plan.link.clone()),
            plan,
            hook,
            sockets,
            fallbacks,
            needs: None,
            bound_for: None,
            retry: None,
            has_borrowed_queues: false,
            awaits_hook: false,
            is_suspended: false,
            bulk: BulkWatch::default(),
        }
    }

    /// The first bind. Returns `None` if it may wait for the hook, and has to.
    pub(super) fn start(&mut self, link: &Link) -> Result<Option<XskMode>, Error> {
        let may_wait = self.plan.settings.may_await_hook && !self.hook.is_shared();
        if may_wait && let Err(reason) = self.check_available(link) {
            self.awaits_hook = true;
            (self.fallbacks).note(FallbackKind::Xdp, "not using AF_XDP", reason);
            let name = &link.name;
            tracing::info!("AF_XDP will take over if the XDP hook of {name} comes free");
            return Ok(None);
        }
        self.bind(link).map(Some)
    }

    /// A hook that is free may have an owner who has stepped aside.
    fn check_available(&self, link: &Link) -> Result<(), Error> {
        self.hook.check_available(link)?;
        if self.hook.is_on(link.index) || self.hook.is_shared() {
            return Ok(());
        }
        check_vacant(&link.await_state(QUEUE_PATIENCE, |it| check_vacant(it).is_ok())?)
    }

    /// Zero-copy sockets are bound before the program is attached. The driver then only maps their
    /// memory, and finds all fill rings stocked at its one restart.
    fn bind(&mut self, link: &Link) -> Result<XskMode, Error> {
        let mut plan = self.plan.renewed(link);
        // An attach can reset the NIC, so what can be foreseen comes first.
        Condition::require(plan.socket_conditions())?;
        self.check_available(link)?;
        let (choice, owns_hook) = (plan.settings.zero_copy, !self.hook.is_shared());
        // A socket polls the NAPI that it was bound to, and an attach may make new ones.
        let attaches_first = plan.nic.can_borrow_queues() || plan.settings.busy_poll;
        if owns_hook && attaches_first && !self.hook.is_on(link.index) {
            self.hook.attach(link, &plan.nic)?;
            let before = std::mem::replace(&mut plan, self.plan.renewed(link));
            self.has_borrowed_queues = plan.nic.queues() > before.nic.queues();
        }
        self.needs = Some(plan.needs()?);
        let without_copies = plan.in_zero_copy_mode().and_then(|sockets| {
            if self.has_borrowed_queues {
                return Err(plan.nic.borrowed_queues());
            }
            Ok((bind_queues(sockets)?, sockets))
        });
        let without_copies = match without_copies {
            Err(reason) if choice == ZeroCopy::On => return Err(reason),
            other => other,
        };
        if owns_hook {
            self.hook.attach(link, &plan.nic)?;
        }
        let (bound, sockets) = without_copies.or_else(|reason| {
            let bound = bind_queues(plan.in_copy_mode())?;
            if choice == ZeroCopy::Auto {
                let consequence = "AF_XDP runs in copy mode, not in zero-copy mode";
                (self.fallbacks).note(FallbackKind::ZeroCopy, consequence, reason);
            }
            Ok::<_, Error>((bound, plan.in_copy_mode()))
        })?;
        // Only now: while another server has the queues, the slot is that server's.
        if !owns_hook {
            self.hook.attach(link, &plan.nic)?;
        }
        let mode = self.sockets.hand_out(bound, sockets)?;
        self.bound_for = self.needs.clone();
        Ok(mode)
    }

    /// Brings the sockets into step with the NIC, which is `None` if it is gone.
    pub(super) fn follow(&mut self, link: Option<&Link>) {
        self.link = link.cloned();
        if self.is_suspended {
            return;
        }
        if let Some(link) = link {
            if let Err(reason) = self.hook.restore_program(link) {
                let _ = self.release();
                self.hook.detach();
                self.needs = None;
                self.fall_back(reason);
            }
            // Whoever detaches our link means it. A slot that cannot be filled is tried again.
            if self.hook.unwanted_on == Some(link.index) {
                return;
            }
            self.follow_traffic(link);
        }
        let was_zero_copy = self.sockets.are_zero_copy();
        self.step_down_at_a_fault(link);
        let plan = link.map(|link| self.plan.renewed(link));
        let wanted = match &plan {
            // A zero-copy driver binds only while it is up, and that will be announced.
            Some(plan) if !plan.link.is_up || plan.nic.is_unreadable => return,
            Some(plan) if self.hook.is_taken(&plan.link) => return self.await_hook(&plan.link),
            Some(plan) if self.awaits_hook && check_vacant(&plan.link).is_err() => return,
            Some(plan) => plan.needs(),
            None => Err(Error::unavailable(
                "the interface is gone",
                "make one of the same name",
            )),
        };
        let has_changed = wanted.as_ref().ok() != self.needs.as_ref();
        let is_due = |(failed_at, wait): (Instant, Duration)| failed_at.elapsed() >= wait;
        if !has_changed && !self.retry.is_some_and(is_due) {
            return;
        }
        // Without a program, the driver lets go of the UMEMs without touching its rings.
        if self.sockets.are_zero_copy() && plan.is_some_and(|it| Hazard::of(&it.nic).is_some()) {
            self.hook.clear();
        }
        if privilege::require(privilege::FOR_XDP, "AF_XDP").is_err() {
            return self.keep_what_works(wanted);
        }
        let wait = (self.retry.take().filter(|_| !has_changed))
            .map_or(FIRST_RETRY, |(_, wait)| (2 * wait).min(SLOWEST_RETRY));
        // An idle program spares the NIC two resets. But a stalled worker may still have frames that
        // the NIC must not use, and only a detach ends that.
        let may_stay = !was_zero_copy && wanted.is_ok();
        let released = self.release();
        if was_zero_copy && released.is_err() {
            self.hook.clear();
        }
        let released = released.and(wanted);
        if let Err(reason) = released.and_then(|_| link.map_or(Ok(()), |it| self.bind_again(it))) {
            if !may_stay {
                self.hook.detach();
            }
            // Without the program, a driver may have other queues.
            self.needs = link.and_then(|link| self.plan.renewed(link).needs().ok());
            self.retry = self.needs.as_ref().map(|_| (Instant::now(), wait));
            self.fall_back(reason);
        }
    }

    fn bind_again(&mut self, link: &Link) -> Result<(), Error> {
        let zero_copy = self.bind(link)? == XskMode::ZeroCopy;
        let was_missing = self.fallbacks.holds(FallbackKind::Xdp);
        self.fallbacks.clear(FallbackKind::Xdp);
        if zero_copy {
            self.fallbacks.clear(FallbackKind::ZeroCopy);
        }
        let (name, has_waited) = (&link.name, std::mem::take(&mut self.awaits_hook));
        let event = if has_waited {
            format!("the XDP hook of {name} has come free, so AF_XDP serves from now on")
        } else {
            format!("AF_XDP is bound to {name} again")
        };
        let line = format!("{event}, with zero_copy={zero_copy}");
        if has_waited || was_missing {
            announce(line);
        } else {
            tracing::info!("{line}");
        }
        Ok(())
    }

    pub(super) fn next_look(&self) -> Option<Instant> {
        let looks = [self.sockets.next_reading(), self.bulk.next_look()];
        looks.into_iter().flatten().min()
    }

    fn follow_traffic(&mut self, link: &Link) {
        let may_step_aside = self.plan.settings.may_step_aside && link.kind == Kind::Veth;
        if !may_step_aside || !self.sockets.are_bound() {
            return;
        }
        let name = &link.name;
        match self.bulk.look(Instant::now(), link.received) {
            Some(Traffic::Bulk) if self.hook.step_aside() => self.fallbacks.note(
                FallbackKind::Bulk,
                format!("kernel sockets receive on {name} for now"),
                Error::unavailable(
                    "it gets mostly bulk, which a veth delivers faster without XDP",
                    "do nothing, since AF_XDP returns with other traffic",
                ),
            ),
            // After a failure the sockets stay, since binding them again would take privileges.
            Some(Traffic::Other) if self.hook.is_aside() => {
                self.fallbacks.clear(FallbackKind::Bulk);
                if let Err(reason) = self.hook.come_back(link) {
                    let consequence = "kernel sockets receive all traffic for now";
                    let (kind, verdict) = (FallbackKind::Xdp, Err(reason));
                    return (self.fallbacks).follow(kind, consequence, Extent::Part, verdict);
                }
                self.fallbacks.clear(FallbackKind::Xdp);
                announce(format_args!("AF_XDP receives on {name} again"));
            }
            _ => {}
        }
    }

    /// Turns zero-copy mode off for good if the watchdog finds a fault.
    fn step_down_at_a_fault(&mut self, link: Option<&Link>) {
        let fault = self.sockets.find_fault(link, self.hook.is_shared());
        if let Some((link, fault)) = link.zip(fault) {
            self.fallbacks.note(
                FallbackKind::ZeroCopy,
                format!("leaving zero-copy mode on {}", link.name),
                Error::unavailable(fault.to_string(), "use `--zero-copy off` on this host"),
            );
            self.plan.settings.zero_copy = ZeroCopy::Off;
            let _ = self.release();
            self.needs = None;
        }
    }

    /// Without privileges nothing can be bound again, so whatever still works is kept.
    fn keep_what_works(&mut self, wanted: Result<Needs, Error>) {
        let needs = wanted.as_ref().ok().cloned();
        if needs.is_some() && needs == self.bound_for {
            self.needs = needs;
            return self.fallbacks.clear(FallbackKind::NewQueues);
        }
        let is_same_device = (needs.as_ref()).is_some_and(|needs| self.hook.is_on(needs.device));
        // In zero-copy mode a packet that outgrows the frames is lost, the host's own too.
        let still_works =
            (needs.as_ref().zip(self.bound_for.as_ref())).is_some_and(|(needs, bound)| {
                !self.sockets.are_zero_copy() || needs.fit_frames_of(bound)
            });
        let (kind, what) = if is_same_device && still_works {
            (
                FallbackKind::NewQueues,
                "what the old queues and frames cannot",
            )
        } else {
            let _ = self.release();
            (FallbackKind::Xdp, "all traffic")
        };
        // Otherwise the idle program stays, which spares the NIC a reset now and at the takeover.
        if !is_same_device {
            self.hook.detach();
        }
        (self.needs, self.retry) = (needs, None);
        let remedy = "take over with a new process";
        let reason = match wanted {
            Err(Error::Unavailable {
                cause,
                remedy: first,
            }) => Error::unavailable(
                format!("{cause}, and the privileges for AF_XDP are dropped"),
                format!("{first}, then {remedy}"),
            ),
            _ => Error::unavailable(
                "the queues must be bound again, and the privileges for AF_XDP are dropped",
                remedy,
            ),
        };
        (self.fallbacks).note(kind, format!("kernel sockets carry {what}"), reason);
    }

    fn await_hook(&mut self, link: &Link) {
        if !std::mem::replace(&mut self.awaits_hook, true)
            && let Err(reason) = self.release().and(claim(link))
        {
            let consequence = "kernel sockets carry all traffic for now";
            (self.fallbacks).note(FallbackKind::Xdp, consequence, reason);
        }
        self.needs = None;
    }

    /// Gives up the queues. The hook goes too, unless a successor wants it on this interface.
    pub(super) fn suspend(&mut self, interfaces: &[u32]) -> Option<(u32, OwnedFd)> {
        let bpf_link = self.hook.share(interfaces);
        // First, because most drivers then let go of the UMEMs without restarting each queue.
        if bpf_link.is_none() {
            self.hook.detach();
        }
        if let Err(error) = self.release() {
            tracing::warn!("the queues may stay busy: {error}");
        }
        (self.needs, self.retry, self.is_suspended) = (None, None, true);
        bpf_link
    }

    fn release(&mut self) -> Result<(), Error> {
        (self.bound_for, self.bulk) = (None, BulkWatch::default());
        self.hook.stay_away();
        self.fallbacks.clear(FallbackKind::Bulk);
        self.fallbacks.clear(FallbackKind::NewQueues);
        self.sockets.release()
    }

    fn fall_back(&self, reason: Error) {
        let consequence = "kernel sockets carry all traffic";
        self.fallbacks.note(FallbackKind::Xdp, consequence, reason);
    }
}
