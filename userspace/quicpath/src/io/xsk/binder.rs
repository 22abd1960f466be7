//! Attaches the program and binds the sockets, and does so again when the interface is no longer
//! the one that they were made for. Kernel sockets carry all traffic in between.

use std::{
    io,
    os::fd::AsFd,
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

use super::{
    interface::check_kind,
    layout::FrameSize,
    mailbox::{LaneRings, Mailbox},
    modes::{Modes, ZeroCopy},
    plan::Plan,
    queue::Queue,
    sockets::{Xsk, bind_queue},
};
use crate::{
    bpf::steering::Steering,
    error::Error,
    host::{drivers::XskMode, link::Link, nic::Nic, privilege},
    packet::topology::Topology,
    sync::lock,
};

/// An attach can reset a NIC, so a failure is not repeated often.
const FIRST_RETRY: Duration = Duration::from_secs(5);
const SLOWEST_RETRY: Duration = Duration::from_secs(3600);

/// The queues that are bound at present.
pub(crate) type QueueList = Arc<Mutex<Vec<Weak<Queue>>>>;
type BoundQueues = Vec<(Arc<Queue>, Vec<Xsk>)>;

pub(crate) struct XskSettings {
    /// Without queues.
    pub(crate) topology: Topology,
    pub(crate) zero_copy: ZeroCopy,
    pub(crate) busy_poll: bool,
    /// Each worker's.
    pub(crate) cpus: Vec<usize>,
}

/// All that the sockets depend on.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Needs {
    device: u32,
    queues: u32,
    modes: Modes,
    /// The length of the driver's receive ring, if that would be filled with our frames.
    driver_ring: Option<u32>,
}

pub(super) struct Binder {
    pub(super) queues: QueueList,
    settings: XskSettings,
    most_queues: u32,
    steering: Arc<Steering>,
    lanes: Vec<Weak<Mailbox>>,
    /// What was last bound or tried. `None` while the interface is gone or unfit.
    needs: Option<Needs>,
    /// After a failure: when it was, and how long to wait.
    retry: Option<(Instant, Duration)>,
    attached_to: Option<u32>,
    /// The size of the frames that the NIC receives into, while it is bound in zero-copy mode.
    zero_copy_frames: Option<FrameSize>,
    /// Whether the attach made queues appear, which will go again with the program.
    has_borrowed_queues: bool,
    /// While another process has the interface.
    pub(super) is_suspended: bool,
}

impl Binder {
    pub(super) fn new(
        settings: XskSettings,
        most_queues: u32,
        steering: Arc<Steering>,
        lanes: &[Arc<Mailbox>],
    ) -> Self {
        Self {
            queues: QueueList::default(),
            settings,
            most_queues,
            steering,
            lanes: lanes.iter().map(Arc::downgrade).collect(),
            needs: None,
            retry: None,
            attached_to: None,
            zero_copy_frames: None,
            has_borrowed_queues: false,
            is_suspended: false,
        }
    }

    pub(super) fn suspend(&mut self) {
        if let Err(error) = self.release() {
            tracing::warn!("the queues may stay busy: {error}");
        }
        self.detach();
        (self.needs, self.retry, self.is_suspended) = (None, None, true);
    }

    pub(super) fn follow(&mut self, link: Option<&Link>) {
        if self.is_suspended {
            return;
        }
        let nic = link.map(|link| Nic::named(&link.name));
        let wanted = match link.zip(nic.as_ref()) {
            // A zero-copy driver binds only while it is up, and that will be announced.
            Some((link, nic)) if !link.is_up || nic.is_unreadable => return,
            Some((link, nic)) => self.needs_of(link, nic).map(|needs| (link, needs)),
            None => Err(Error::unavailable(
                "the interface is gone",
                "make one of the same name",
            )),
        };
        let needs = wanted.as_ref().ok().map(|(_, needs)| *needs);
        let is_due = |(failed_at, wait): (Instant, Duration)| failed_at.elapsed() >= wait;
        if needs == self.needs && !self.retry.is_some_and(is_due) {
            return;
        }
        if privilege::require(privilege::FOR_XDP, "AF_XDP").is_err() {
            return self.keep_what_works(needs);
        }
        let wait = (self.retry.take().filter(|_| needs == self.needs))
            .map_or(FIRST_RETRY, |(_, wait)| (2 * wait).min(SLOWEST_RETRY));
        if let Err(reason) = self
            .release()
            .and(wanted)
            .and_then(|(link, _)| self.bind_again(link))
        {
            self.detach();
            // Without the program, a driver may have other queues.
            self.needs = link.and_then(|link| self.needs_of(link, &Nic::named(&link.name)).ok());
            self.retry = self.needs.map(|_| (Instant::now(), wait));
            tracing::warn!("kernel sockets carry all traffic: {reason}");
        }
    }

    /// Without privileges nothing can be bound again, so whatever still works is kept.
    fn keep_what_works(&mut self, needs: Option<Needs>) {
        let device = |needs: Option<Needs>| needs.map(|needs| needs.device);
        let is_same_device = self.attached_to.is_some() && device(needs) == device(self.needs);
        // In zero-copy mode a packet that outgrows the frames is lost, the host's own too.
        let loses_nothing = (self.zero_copy_frames)
            .is_none_or(|size| needs.is_some_and(|needs| needs.modes.can_keep(size)));
        let what = if is_same_device && loses_nothing {
            "what the old queues and frames cannot"
        } else {
            let _ = self.release();
            self.detach();
            "all traffic"
        };
        (self.needs, self.retry) = (needs, None);
        tracing::warn!(
            "kernel sockets carry {what}: the privileges for AF_XDP are dropped; take over with a new process"
        );
    }

    fn bind_again(&mut self, link: &Link) -> Result<(), Error> {
        let mut fallbacks = Vec::new();
        let zero_copy = self.bind(link, &mut fallbacks)? == XskMode::ZeroCopy;
        for line in fallbacks {
            tracing::warn!("{line}");
        }
        tracing::info!(
            "AF_XDP is bound to {} again, with zero_copy={zero_copy}",
            link.name
        );
        Ok(())
    }

    /// The mode is zero-copy only if the kernel confirmed that for every socket.
    pub(super) fn bind(
        &mut self,
        link: &Link,
        fallbacks: &mut Vec<String>,
    ) -> Result<XskMode, Error> {
        let mut nic = Nic::named(&link.name);
        // An attach can reset the NIC, so what can be foreseen comes first.
        let needs = self.needs_of(link, &nic)?;
        privilege::require_locked_memory(self.copy_plan(&nic, needs).locked_bytes())?;
        if self.settings.zero_copy == ZeroCopy::On {
            (needs.modes).zero_copy_plan(link, self.copy_plan(&nic, needs))?;
        }
        if self.attached_to != Some(link.index) {
            self.detach();
            self.steering.attach_xdp(link)?;
            self.attached_to = Some(link.index);
            // Some drivers rebuild their queues on attach, and virtio adds some.
            let before = std::mem::replace(&mut nic, Nic::named(&link.name));
            self.has_borrowed_queues = nic.queues() > before.queues();
        }
        let needs = self.needs_of(link, &nic)?;
        self.needs = Some(needs);
        let copy = self.copy_plan(&nic, needs);
        let without_copies = || {
            let plan = needs.modes.zero_copy_plan(link, copy)?;
            if self.has_borrowed_queues {
                return Err(nic.borrowed_queues());
            }
            Ok((bind(plan)?, plan.frame_size))
        };
        let with_copies = || bind(copy).map(|bound| (bound, copy.frame_size));
        let (bound, frame_size) = match self.settings.zero_copy {
            ZeroCopy::On => without_copies()?,
            ZeroCopy::Off => with_copies()?,
            ZeroCopy::Auto => without_copies().or_else(|reason| {
                let bound = with_copies()?;
                fallbacks.push(format!("not using AF_XDP in zero-copy mode: {reason}"));
                Ok::<_, Error>(bound)
            })?,
        };
        let mode = self.hand_out(bound, copy.topology, frame_size)?;
        self.zero_copy_frames = (mode == XskMode::ZeroCopy).then_some(frame_size);
        Ok(mode)
    }

    fn copy_plan<'a>(&'a self, nic: &'a Nic, needs: Needs) -> Plan<'a> {
        Plan {
            nic,
            topology: Topology {
                queues: needs.queues,
                ..self.settings.topology
            },
            cpus: &self.settings.cpus,
            frame_size: needs.modes.copy,
            mode: XskMode::Copy,
            busy_poll: self.settings.busy_poll,
        }
    }

    fn hand_out(
        &self,
        bound: BoundQueues,
        topology: Topology,
        frame_size: FrameSize,
    ) -> Result<XskMode, Error> {
        let mut rings: Vec<_> = self.lanes.iter().map(|_| LaneRings::default()).collect();
        let some_copy = bound.iter().any(|(queue, _)| queue.mode == XskMode::Copy);
        *lock(&self.queues) = bound
            .iter()
            .map(|(queue, _)| Arc::downgrade(queue))
            .collect();
        for (id, (queue, xsks)) in (0..).zip(bound) {
            for xsk in xsks {
                let slot = topology.xsk_slot(xsk.lane, id);
                (self.steering).add_xsk(slot, xsk.lane, id, xsk.rx.fd.as_fd(), queue.mode)?;
                let rings = &mut rings[topology.lane_index(xsk.lane) as usize];
                rings.rx.push(xsk.rx);
                rings.tx = rings.tx.take().or(xsk.tx);
            }
        }
        self.steering
            .open_queues(topology.queues, frame_size.longest_redirected())?;
        self.post(rings);
        Ok(if some_copy {
            XskMode::Copy
        } else {
            XskMode::ZeroCopy
        })
    }

    fn needs_of(&self, link: &Link, nic: &Nic) -> Result<Needs, Error> {
        check_kind(link, nic)?;
        let modes = Modes::of(self.settings.zero_copy, link, nic)?;
        Ok(Needs {
            device: link.index,
            queues: nic.queues().min(self.most_queues),
            modes,
            driver_ring: nic.ring_len().filter(|_| modes.allow_zero_copy()),
        })
    }

    /// The queues come free as the workers read their mail, and binding waits a while for that.
    fn release(&mut self) -> Result<(), Error> {
        self.zero_copy_frames = None;
        self.steering.close_queues()?;
        lock(&self.queues).clear();
        self.post(std::iter::repeat_with(LaneRings::default));
        Ok(())
    }

    fn detach(&mut self) {
        self.steering.detach_xdp();
        self.attached_to = None;
    }

    fn post(&self, rings: impl IntoIterator<Item = LaneRings>) {
        for (lane, rings) in self.lanes.iter().zip(rings) {
            if let Some(mailbox) = lane.upgrade() {
                mailbox.post(rings);
            }
        }
    }
}

fn bind(plan: Plan<'_>) -> Result<BoundQueues, Error> {
    (0..plan.topology.queues)
        .map(|queue| bind_queue(plan, queue).map_err(|cause| explain(plan, queue, cause)))
        .collect()
}

fn explain(plan: Plan<'_>, queue: u32, cause: io::Error) -> Error {
    let name = &plan.nic.name;
    match cause.raw_os_error() {
        Some(libc::EOPNOTSUPP) if plan.mode == XskMode::ZeroCopy => plan.nic.lacks_zero_copy(),
        Some(libc::EINVAL | libc::ENETDOWN) if plan.mode == XskMode::ZeroCopy => {
            Error::unavailable(
                format!("the driver of {name} refused zero-copy mode on queue {queue}: {cause}"),
                "check that the link is up and look in `dmesg`, or use copy mode",
            )
        }
        Some(libc::ENOBUFS) => Error::unavailable(
            "the UMEM exceeds the limit on locked memory",
            privilege::MEMLOCK_REMEDY,
        ),
        Some(libc::EBUSY) => Error::unavailable(
            format!("another AF_XDP socket holds queue {queue} of {name}"),
            "stop its owner (`ss --xdp -p`), or use another back end",
        ),
        Some(libc::EAFNOSUPPORT) => Error::unavailable(
            "the kernel has no AF_XDP",
            "use one built with CONFIG_XDP_SOCKETS, or another back end",
        ),
        _ => Error::System {
            action: "bind an AF_XDP socket",
            cause,
        },
    }
}
