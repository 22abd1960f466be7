//! Attaches the program and binds the sockets, and does so again when the interface is no longer
//! the one that they were made for. Kernel sockets carry all traffic in between.

use std::{
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

use super::{
    hook::Hook,
    interface::check_kind,
    layout::FrameSize,
    mailbox::{LaneRings, Mailbox},
    modes::{Modes, ZeroCopy},
    plan::Plan,
    queue::Queue,
    sockets::{BoundQueues, bind_queues},
    watchdog::{self, Reading, Watchdog},
};
use crate::{
    bpf::{
        slot::Slot,
        steering::{Steering, possible_cpus},
    },
    error::Error,
    fallback::{FallbackKind, Fallbacks, announce},
    host::{
        drivers::{Driver, XskMode},
        hazards::Hazard,
        link::Link,
        nic::Nic,
        privilege,
    },
    packet::topology::{NicQueues, Topology},
    sync::lock,
};

/// An attach can reset a NIC, so a failure is not repeated often.
const FIRST_RETRY: Duration = Duration::from_secs(5);
const SLOWEST_RETRY: Duration = Duration::from_secs(3600);

/// The queues that are bound at present.
pub(crate) type QueueList = Arc<Mutex<Vec<Weak<Queue>>>>;

#[derive(Clone)]
pub(crate) struct XskSettings {
    /// The NIC's place among ours.
    pub(crate) position: usize,
    /// Without queues.
    pub(crate) topology: Topology,
    pub(crate) zero_copy: ZeroCopy,
    pub(crate) busy_poll: bool,
    /// Each worker's.
    pub(crate) cpus: Vec<usize>,
    /// If another program has the hook, and calls ours.
    pub(crate) slot: Option<Slot>,
    pub(crate) fallbacks: Fallbacks,
}

/// All that the sockets depend on.
#[derive(Clone, PartialEq, Eq)]
struct Needs {
    device: u32,
    /// By the NIC's numbers.
    queues: Vec<u32>,
    modes: Modes,
    /// The length of the driver's receive ring, if that would be filled with our frames.
    driver_ring: Option<u32>,
}

/// While the NIC receives into our frames.
struct ZeroCopyState {
    frame_size: FrameSize,
    watchdog: Watchdog,
    next_reading: Instant,
}

pub(super) struct Binder {
    pub(super) queues: QueueList,
    settings: XskSettings,
    most_queues: u32,
    steering: Arc<Steering>,
    pub(super) hook: Hook,
    lanes: Vec<Weak<Mailbox>>,
    /// What was last bound or tried. `None` while the interface is gone or unfit.
    needs: Option<Needs>,
    /// What the present sockets were made for.
    bound_for: Option<Needs>,
    /// After a failure: when it was, and how long to wait.
    retry: Option<(Instant, Duration)>,
    zero_copy: Option<ZeroCopyState>,
    /// Whether the attach made queues appear, which will go again with the program.
    has_borrowed_queues: bool,
    /// The device on which the operator has detached the program, and so does not want it.
    detached_from: Option<u32>,
    /// While another program has the hook, once that has been announced.
    awaits_hook: bool,
    /// While another process has the interface.
    pub(super) is_suspended: bool,
}

impl Binder {
    pub(super) fn new(
        settings: XskSettings,
        most_queues: u32,
        steering: Arc<Steering>,
        hook: Hook,
        lanes: &[Arc<Mailbox>],
    ) -> Self {
        Self {
            queues: QueueList::default(),
            settings,
            most_queues,
            steering,
            hook,
            lanes: lanes.iter().map(Arc::downgrade).collect(),
            needs: None,
            bound_for: None,
            retry: None,
            zero_copy: None,
            has_borrowed_queues: false,
            detached_from: None,
            awaits_hook: false,
            is_suspended: false,
        }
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

    pub(super) fn follow(&mut self, link: Option<&Link>) {
        if self.is_suspended {
            return;
        }
        if let Some(link) = link {
            if let Err(reason) = self.hook.restore_program(link) {
                let _ = self.release();
                self.hook.detach();
                // Whoever detaches our link means it. A slot that cannot be filled is tried again.
                self.detached_from = self.hook.slot.is_none().then_some(link.index);
                self.needs = None;
                self.fall_back(reason);
            }
            if self.detached_from == Some(link.index) {
                return;
            }
        }
        let was_zero_copy = self.zero_copy.is_some();
        self.watch(link);
        let nic = link.map(|link| Nic::named(&link.name));
        let wanted = match link.zip(nic.as_ref()) {
            // A zero-copy driver binds only while it is up, and that will be announced.
            Some((link, nic)) if !link.is_up || nic.is_unreadable => return,
            Some((link, _)) if self.hook.is_taken(link) => {
                return self.await_hook(link);
            }
            Some((link, nic)) => self.needs_of(link, nic).map(|needs| (link, needs)),
            None => Err(Error::unavailable(
                "the interface is gone",
                "make one of the same name",
            )),
        };
        let needs = wanted.as_ref().ok().map(|(_, needs)| needs.clone());
        let is_due = |(failed_at, wait): (Instant, Duration)| failed_at.elapsed() >= wait;
        if needs == self.needs && !self.retry.is_some_and(is_due) {
            return;
        }
        // Without a program, the driver lets go of the UMEMs without touching its rings.
        let hazard = nic.and_then(|nic| Hazard::of(&nic, possible_cpus()));
        if self.zero_copy.is_some() && hazard.is_some() {
            self.hook.detach();
        }
        if privilege::require(privilege::FOR_XDP, "AF_XDP").is_err() {
            return self.keep_what_works(wanted.map(|(_, needs)| needs));
        }
        let wait = (self.retry.take().filter(|_| needs == self.needs))
            .map_or(FIRST_RETRY, |(_, wait)| (2 * wait).min(SLOWEST_RETRY));
        // An idle program spares the NIC two resets. But a stalled worker may still have frames that
        // the NIC must not use, and only a detach ends that.
        let may_stay = !was_zero_copy && wanted.is_ok();
        if let Err(reason) = self
            .release()
            .and(wanted)
            .and_then(|(link, _)| self.bind_again(link))
        {
            if !may_stay {
                self.hook.detach();
            }
            // Without the program, a driver may have other queues.
            self.needs = link.and_then(|link| self.needs_of(link, &Nic::named(&link.name)).ok());
            self.retry = self.needs.as_ref().map(|_| (Instant::now(), wait));
            self.fall_back(reason);
        }
    }

    fn fall_back(&self, reason: Error) {
        (self.settings.fallbacks).note(
            FallbackKind::Xdp,
            "kernel sockets carry all traffic",
            reason,
        );
    }

    fn await_hook(&mut self, link: &Link) {
        if !std::mem::replace(&mut self.awaits_hook, true)
            && let Err(reason) = self.release().and(link.hook_is_free())
        {
            let consequence = "kernel sockets carry all traffic for now";
            (self.settings.fallbacks).note(FallbackKind::Xdp, consequence, reason);
        }
        self.needs = None;
    }

    pub(super) fn next_reading(&self) -> Option<Instant> {
        self.zero_copy.as_ref().map(|state| state.next_reading)
    }

    /// Turns zero-copy mode off for good if the watchdog finds a fault. That needs no privilege.
    fn watch(&mut self, link: Option<&Link>) {
        let now = Instant::now();
        let Some(state) = (self.zero_copy.as_mut()).filter(|state| state.next_reading <= now)
        else {
            return;
        };
        state.next_reading = now + watchdog::INTERVAL;
        let (Some(link), Ok(xdp)) = (link, self.steering.arrivals()) else {
            return;
        };

        let queues = Vec::from_iter(lock(&self.queues).iter().filter_map(Weak::upgrade));
        let reading = Reading {
            has_carrier: link.has_carrier,
            mtu: link.mtu,
            // Behind another program, ours sees only some of what the NIC counts.
            nic: if self.hook.slot.is_none() {
                link.received
            } else {
                Default::default()
            },
            xdp,
            queues: queues
                .iter()
                .map(|queue| (queue.number, queue.sent()))
                .collect(),
        };
        // No driver looks at the rings again when the carrier returns.
        for queue in queues {
            queue.wake_driver();
        }
        if let Some(fault) = state.watchdog.judge(reading) {
            self.settings.fallbacks.note(
                FallbackKind::ZeroCopy,
                format!("leaving zero-copy mode on {}", link.name),
                Error::unavailable(fault.to_string(), "use `--zero-copy off` on this host"),
            );
            self.settings.zero_copy = ZeroCopy::Off;
            let _ = self.release();
            self.needs = None;
        }
    }

    /// Without privileges nothing can be bound again, so whatever still works is kept.
    fn keep_what_works(&mut self, wanted: Result<Needs, Error>) {
        let needs = wanted.as_ref().ok().cloned();
        if needs.is_some() && needs == self.bound_for {
            self.needs = needs;
            return self.settings.fallbacks.clear(FallbackKind::NewQueues);
        }
        let is_same_device = (needs.as_ref()).is_some_and(|needs| self.hook.is_on(needs.device));
        // In zero-copy mode a packet that outgrows the frames is lost, the host's own too.
        let loses_nothing = (self.zero_copy.as_ref()).is_none_or(|state| {
            (needs.as_ref()).is_some_and(|needs| needs.modes.can_keep(state.frame_size))
        });
        let (kind, what) = if is_same_device && loses_nothing && !lock(&self.queues).is_empty() {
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
        (self.settings.fallbacks).note(kind, format!("kernel sockets carry {what}"), reason);
    }

    /// The first bind. Returns `None` if it may wait for the hook, and has to.
    pub(super) fn start(&mut self, link: &Link, may_wait: bool) -> Result<Option<XskMode>, Error> {
        if may_wait && let Err(reason) = self.hook.check_available(link) {
            self.awaits_hook = true;
            (self.settings.fallbacks).note(FallbackKind::Xdp, "not using AF_XDP", reason);
            let name = &link.name;
            tracing::info!("AF_XDP will take over if the XDP hook of {name} comes free");
            return Ok(None);
        }
        self.bind(link).map(Some)
    }

    fn bind_again(&mut self, link: &Link) -> Result<(), Error> {
        let zero_copy = self.bind(link)? == XskMode::ZeroCopy;
        let was_missing = self.settings.fallbacks.holds(FallbackKind::Xdp);
        self.settings.fallbacks.clear(FallbackKind::Xdp);
        if zero_copy {
            self.settings.fallbacks.clear(FallbackKind::ZeroCopy);
        }
        let name = &link.name;
        if std::mem::take(&mut self.awaits_hook) {
            announce(format_args!(
                "the XDP hook of {name} has come free, so AF_XDP serves from now on, with zero_copy={zero_copy}"
            ));
        } else if was_missing {
            announce(format_args!(
                "AF_XDP is bound to {name} again, with zero_copy={zero_copy}"
            ));
        } else {
            tracing::info!("AF_XDP is bound to {name} again, with zero_copy={zero_copy}");
        }
        Ok(())
    }

    /// The mode is zero-copy only if the kernel confirmed that for every socket.
    ///
    /// Zero-copy sockets are bound before the program is attached. The driver then only maps their
    /// memory, and finds all fill rings stocked at its one restart.
    fn bind(&mut self, link: &Link) -> Result<XskMode, Error> {
        let mut nic = Nic::named(&link.name);
        // An attach can reset the NIC, so what can be foreseen comes first.
        let mut needs = self.needs_of(link, &nic)?;
        let copy = self.settings.copy_plan(&nic, &needs);
        privilege::require_locked_memory(copy.locked_bytes())?;
        if self.settings.zero_copy == ZeroCopy::On {
            needs.modes.zero_copy_plan(link, copy)?;
        }
        self.hook.check_available(link)?;
        let owns_hook = self.hook.slot.is_none();
        // A socket polls the NAPI that it was bound to, and an attach may make new ones.
        if owns_hook
            && (nic.can_borrow_queues() || self.settings.busy_poll)
            && !self.hook.is_on(link.index)
        {
            self.hook.attach(link, &nic)?;
            let before = std::mem::replace(&mut nic, Nic::named(&link.name));
            self.has_borrowed_queues = nic.queues() > before.queues();
            needs = self.needs_of(link, &nic)?;
        }
        self.needs = Some(needs.clone());
        let copy = self.settings.copy_plan(&nic, &needs);
        let without_copies = needs.modes.zero_copy_plan(link, copy).and_then(|plan| {
            if self.has_borrowed_queues {
                return Err(nic.borrowed_queues());
            }
            Ok((bind_queues(plan)?, plan))
        });
        let without_copies = match without_copies {
            Err(reason) if self.settings.zero_copy == ZeroCopy::On => return Err(reason),
            other => other,
        };
        if owns_hook {
            self.hook.attach(link, &nic)?;
        }
        let (bound, plan) = without_copies.or_else(|reason| {
            let bound = bind_queues(copy)?;
            if self.settings.zero_copy == ZeroCopy::Auto {
                let consequence = "AF_XDP runs in copy mode, not in zero-copy mode";
                (self.settings.fallbacks).note(FallbackKind::ZeroCopy, consequence, reason);
            }
            Ok::<_, Error>((bound, copy))
        })?;
        // Only now: while another server has the queues, the slot is that server's.
        if !owns_hook {
            self.hook.attach(link, &nic)?;
        }
        let (mode, frame_size) = (self.hand_out(bound, plan)?, plan.frame_size);
        self.bound_for = self.needs.clone();
        self.zero_copy = (mode == XskMode::ZeroCopy).then(|| ZeroCopyState {
            frame_size,
            watchdog: Watchdog::new(Driver::named(&nic.driver)),
            next_reading: Instant::now(),
        });
        Ok(mode)
    }

    fn hand_out(&self, bound: BoundQueues, plan: Plan<'_>) -> Result<XskMode, Error> {
        let mut rings: Vec<_> = self.lanes.iter().map(|_| LaneRings::default()).collect();
        let some_copy = bound.iter().any(|(queue, _)| queue.mode == XskMode::Copy);
        *lock(&self.queues) = bound
            .iter()
            .map(|(queue, _)| Arc::downgrade(queue))
            .collect();
        for (position, (queue, xsks)) in (0..).zip(bound) {
            for xsk in xsks {
                let fd = xsk.rx.fd.as_fd();
                (self.steering).add_xsk(plan.queues, position, xsk.lane, fd, queue.mode)?;
                let rings = &mut rings[plan.topology.lane_index(xsk.lane) as usize];
                rings.rx.push(xsk.rx);
                rings.tx = rings.tx.take().or(xsk.tx);
            }
            // If the program was there already, the driver found the fill ring empty.
            if queue.mode == XskMode::ZeroCopy {
                queue.wake_driver();
            }
        }
        (self.steering).open_queues(plan.queues, plan.frame_size.longest_redirected())?;
        self.post(rings);
        Ok(if some_copy {
            XskMode::Copy
        } else {
            XskMode::ZeroCopy
        })
    }

    fn needs_of(&self, link: &Link, nic: &Nic) -> Result<Needs, Error> {
        check_kind(link, nic)?;
        let modes = Modes::of(self.settings.zero_copy, link, nic)?
            .behind(self.hook.slot.as_ref(), self.settings.zero_copy);
        let mut queues = nic.used_queues();
        queues.retain(|&number| number < self.most_queues);
        if queues.is_empty() {
            return Err(Error::unavailable(
                format!(
                    "{} uses only queues that it has gained since the start",
                    link.name
                ),
                "take over with a new process",
            ));
        }
        Ok(Needs {
            device: link.index,
            queues,
            modes,
            driver_ring: nic.rings.len.filter(|_| modes.allow_zero_copy()),
        })
    }

    /// The queues come free as the workers read their mail, and binding waits a while for that.
    fn release(&mut self) -> Result<(), Error> {
        (self.zero_copy, self.bound_for) = (None, None);
        self.settings.fallbacks.clear(FallbackKind::NewQueues);
        self.steering.close_queues(self.settings.position)?;
        lock(&self.queues).clear();
        self.post(std::iter::repeat_with(LaneRings::default));
        Ok(())
    }

    fn post(&self, rings: impl IntoIterator<Item = LaneRings>) {
        for (lane, rings) in self.lanes.iter().zip(rings) {
            if let Some(mailbox) = lane.upgrade() {
                let nic = self.settings.position;
                mailbox.post(LaneRings { nic, ..rings });
            }
        }
    }
}

impl XskSettings {
    fn copy_plan<'a>(&'a self, nic: &'a Nic, needs: &'a Needs) -> Plan<'a> {
        Plan {
            nic,
            topology: Topology {
                queues: needs.queues.len() as u32,
                ..self.topology
            },
            queues: NicQueues {
                position: self.position,
                interface: needs.device,
                numbers: &needs.queues,
            },
            cpus: &self.cpus,
            frame_size: needs.modes.copy,
            mode: XskMode::Copy,
            busy_poll: self.busy_poll,
        }
    }
}
