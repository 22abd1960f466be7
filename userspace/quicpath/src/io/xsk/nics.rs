//! A fast path's NICs and seats. Both can be added to while it serves.
//!
//! A queue has one UMEM, so all of a process's endpoints must share it. A *seat* is a lane's sockets
//! on every queue, with frames of its own, so that an endpoint that stalls starves no other. Taking a
//! free seat needs no privilege and disturbs nobody. When none is free, the queues are bound again
//! with twice as many.

use std::{
    net::IpAddr,
    os::fd::OwnedFd,
    sync::{Arc, Mutex, Weak},
};

use super::{
    binder::{Binder, Setback},
    choice::{Choice, LeftOut, Wish},
    hook::Hook,
    mailbox::Mailbox,
    plan::{NicPlan, ZeroCopy},
    queue::QueueList,
    sockets::Sockets,
};
use crate::{
    bpf::steering::Steering,
    error::Error,
    fallback::{Extent, FallbackKind, Fallbacks},
    host::{devices::MAX_NICS, drivers::XskMode, link::Link, privilege},
    packet::topology::{LaneId, MAX_LISTENERS, MAX_SEATS},
    sync::lock,
};

/// A host's veths may come and go without end.
const MOST_PASSED_OVER: usize = 32;
/// IPv4 beside IPv6, or a client beside a server.
pub(crate) const FIRST_SEATS: u32 = 2;

/// What a monitor may know of the NICs, without keeping them.
#[derive(Clone, Default)]
pub(crate) struct NicList {
    /// The interfaces that were named, and the NICs that were chosen.
    pub(crate) names: Arc<Mutex<Vec<String>>>,
    /// By the NIC's position.
    pub(crate) queues: [QueueList; MAX_NICS],
}

pub(super) struct Nics {
    /// By the NIC's position.
    pub(super) binders: Vec<Binder>,
    pub(super) list: NicList,
    /// What is wanted of every NIC.
    pattern: NicPlan,
    steering: Arc<Steering>,
    fallbacks: Fallbacks,
    lanes: Vec<Weak<Mailbox>>,
    /// One is free while nobody else has its mailbox.
    seats: Vec<Arc<Mailbox>>,
    /// See [`Choice::anywhere`].
    anywhere: Vec<IpAddr>,
    /// Those that were announced as not used, and whether an attach has failed. None is repeated.
    passed_over: Vec<(u32, bool)>,
    /// The last failure to add seats.
    setback: Setback,
}

impl Nics {
    /// With none attached yet. `lanes` are the datapath's own.
    pub(super) fn new(
        pattern: NicPlan,
        steering: Arc<Steering>,
        lanes: &[Arc<Mailbox>],
        fallbacks: Fallbacks,
    ) -> Self {
        let list = NicList::default();
        lock(&list.names).clone_from(&pattern.settings.interfaces);
        Self {
            binders: Vec::new(),
            list,
            seats: (0..pattern.capacity.seats)
                .map(|_| Arc::default())
                .collect(),
            pattern,
            steering,
            fallbacks,
            lanes: lanes.iter().map(Arc::downgrade).collect(),
            anywhere: Vec::new(),
            passed_over: Vec::new(),
            setback: Setback::default(),
        }
    }

    /// Attaches one NIC at a time, so that a bond always has a port whose link is up. Returns the
    /// mode of all sockets, if any is bound. `bpf_links` are a predecessor's, with their NICs' indices.
    pub(super) fn start(
        &mut self,
        plans: &[NicPlan],
        mut bpf_links: Vec<(u32, OwnedFd)>,
    ) -> Result<Option<XskMode>, Error> {
        let (mut modes, mut failures) = (Vec::new(), Vec::new());
        for plan @ NicPlan { link, .. } in plans {
            let inherited = bpf_links.extract_if(.., |it| it.0 == link.index).next();
            // A port that is down is bound when it comes up.
            let is_due = link.is_up || !plans.iter().any(|other| other.link.is_up);
            match self.add(plan.clone(), inherited, is_due) {
                Ok(mode) => modes.extend(mode),
                Err(reason) if plan.settings.needs_every_nic => return Err(reason),
                Err(reason) => failures.push((link, reason)),
            }
        }
        let is_any_up = self.binders.iter().any(|it| it.plan.link.is_up);
        if !is_any_up && !failures.is_empty() {
            return Err(failures.remove(0).1);
        }
        if self.pattern.settings.interfaces.is_empty() {
            lock(&self.list.names).extend(self.binders.iter().map(|it| it.plan.link.name.clone()));
        }
        for (link, reason) in failures {
            self.pass_over(link, reason, true);
        }
        Ok(modes.into_iter().min())
    }

    fn add(
        &mut self,
        mut plan: NicPlan,
        inherited: Option<(u32, OwnedFd)>,
        is_due: bool,
    ) -> Result<Option<XskMode>, Error> {
        let (position, link) = (self.binders.len(), plan.link.clone());
        let Some(queues) = self.list.queues.get(position) else {
            return Err(LeftOut::TooMany.explain(&link));
        };
        (plan.position, plan.capacity.seats) = (position, self.seats.len() as u32);
        plan.check_seats()?;
        let hook = Hook::new(self.steering.clone(), plan.settings.slot.clone(), inherited);
        let mut sockets = Sockets::new(position, self.steering.clone(), queues.clone());
        sockets.lanes = self.mailboxes();
        let fallbacks = self.fallbacks.for_nic(link.index);
        let mut binder = Binder::new(plan, hook, sockets, fallbacks.clone());
        let mut mode = None;
        if is_due {
            let started = binder
                .start(&link)
                .and_then(|mode| link.await_carrier().map(|()| mode));
            // The next NIC gets this position.
            mode = started.inspect_err(|_| _ = binder.sockets.release())?;
        }
        fallbacks.clear(FallbackKind::Interface);
        self.binders.push(binder);
        Ok(mode)
    }

    fn mailboxes(&self) -> Vec<Weak<Mailbox>> {
        let seats = self.seats.iter().map(Arc::downgrade);
        self.lanes.iter().cloned().chain(seats).collect()
    }

    /// By its index, or by its name if it was made anew.
    pub(super) fn has(&self, link: &Link) -> bool {
        self.binders.iter().any(|binder| {
            let ours = binder.link.as_ref().unwrap_or(&binder.plan.link);
            ours.index == link.index || ours.name == link.name
        })
    }

    /// Attaches the chosen NICs that are new, and announces those that are left out.
    pub(super) fn widen(&mut self, choice: &Choice) {
        for &ip in &choice.anywhere {
            if !self.anywhere.contains(&ip) && self.anywhere.len() < MAX_LISTENERS {
                self.anywhere.push(ip);
            }
        }
        for link in &choice.taken {
            if self.has(link) || self.passed_over.contains(&(link.index, true)) {
                continue;
            }
            let mut plan = self.pattern.renewed(link);
            // Whoever insisted on that mode knew only the first NICs' drivers.
            if plan.settings.zero_copy == ZeroCopy::On {
                plan.settings.zero_copy = ZeroCopy::Auto;
            }
            let added =
                (self.check_room_for_nics()).and_then(|()| self.add(plan, None, link.is_up));
            match added {
                Ok(_) => {
                    tracing::info!("AF_XDP serves on {} too", link.name);
                    lock(&self.list.names).push(link.name.clone());
                }
                Err(reason) => self.pass_over(link, reason, true),
            }
        }
        for (link, reason) in &choice.left_out {
            if !self.has(link) {
                self.pass_over(link, reason.explain(link), false);
            }
        }
    }

    fn check_room_for_nics(&self) -> Result<(), Error> {
        let (cause, remedy) = if self.pattern.settings.slot.is_some() {
            ("a tail call serves one NIC", "route the clients to that")
        } else if self.binders.iter().any(|binder| binder.is_suspended) {
            ("a successor has the NICs", "let it serve")
        } else if self.passed_over.len() >= MOST_PASSED_OVER {
            ("too many NICs have come and gone", "restart the program")
        } else {
            return privilege::require(privilege::FOR_XDP, "attaching another NIC");
        };
        Err(Error::unavailable(cause, remedy))
    }

    /// For NICs that have got an address since the start. No link may go down now.
    pub(super) fn take_newcomers(&mut self) {
        let wish = Wish {
            addresses: self.anywhere.clone(),
            ..Wish::default()
        };
        if !wish.addresses.is_empty()
            && let Ok(choice) = wish.choose()
        {
            self.widen(&choice);
        }
    }

    fn pass_over(&mut self, link: &Link, reason: Error, has_failed: bool) {
        let entry = (link.index, has_failed);
        let is_known = [entry, (link.index, true)]
            .iter()
            .any(|it| self.passed_over.contains(it));
        if !is_known && self.passed_over.len() < MOST_PASSED_OVER {
            self.passed_over.push(entry);
            let consequence = format!("not using AF_XDP on {}", link.name);
            let fallbacks = self.fallbacks.for_nic(link.index);
            fallbacks.follow(
                FallbackKind::Interface,
                &consequence,
                Extent::Part,
                Err(reason),
            );
        }
    }

    /// The seat is free again when its mailbox is dropped.
    pub(super) fn take_seat(&mut self) -> Result<(LaneId, Arc<Mailbox>), Error> {
        let free = self.seats.iter().position(|it| Arc::strong_count(it) == 1);
        let number = free.map_or_else(|| self.add_seats(), Ok)?;
        let mailbox = self.seats[number].clone();
        mailbox.forget_lane();
        Ok((self.pattern.capacity.seat(number as u32), mailbox))
    }

    /// Returns the number of the first new one.
    fn add_seats(&mut self) -> Result<usize, Error> {
        let before = self.seats.len();
        let wanted = (2 * before as u32).max(FIRST_SEATS);
        if wanted > MAX_SEATS {
            let cause = format!("{MAX_SEATS} endpoints of this process have it, which is the most");
            return Err(Error::unavailable(cause, "dial from fewer endpoints"));
        }
        self.check_may_bind()?;
        for binder in &self.binders {
            let mut plan = binder
                .plan
                .renewed(binder.link.as_ref().unwrap_or(&binder.plan.link));
            plan.capacity.seats = wanted;
            plan.check_seats()?;
            plan.describe_memory()?;
        }
        let bound = self.bound();
        self.bind_seats(wanted);
        if self.bound() < bound {
            let cause = self.fallbacks.all().pop().map(|it| it.cause.to_string());
            self.bind_seats(before as u32);
            let cause = format!(
                "the queues could not be bound for {wanted} endpoints ({})",
                cause.unwrap_or_default()
            );
            return Err(self
                .setback
                .note(Error::unavailable(cause, "use fewer endpoints")));
        }
        Ok(before)
    }

    fn check_may_bind(&self) -> Result<(), Error> {
        let is_dropped = privilege::require(privilege::FOR_XDP, "AF_XDP").is_err();
        let mut lanes = self.lanes.iter().filter_map(Weak::upgrade);
        let (cause, remedy) = if is_dropped && self.seats.is_empty() {
            (
                "a `Builder` has the NICs, and the privileges to join it are dropped",
                "in place of `run_as`, call `drop_capabilities` once every endpoint is made",
            )
        } else if is_dropped {
            (
                "all places for endpoints are taken, and the privileges to add more are dropped",
                "make every endpoint before dropping them",
            )
        } else if lanes.any(|lane| lane.waits_for_this_thread()) {
            (
                "no place for an endpoint is free, and adding one would stall the worker on this thread",
                "make the call in `spawn_blocking`, or use `Builder::dial_from`",
            )
        } else {
            return self.setback.check();
        };
        Err(Error::unavailable(cause, remedy))
    }

    fn bound(&self) -> usize {
        self.binders
            .iter()
            .filter(|it| it.sockets.are_bound())
            .count()
    }

    fn bind_seats(&mut self, count: u32) {
        self.seats.resize_with(count as usize, Arc::default);
        let mailboxes = self.mailboxes();
        for binder in &mut self.binders {
            binder.plan.capacity.seats = count;
            binder.sockets.lanes.clone_from(&mailboxes);
            if let Some(Ok(link)) = binder.link.as_ref().map(Link::look_again) {
                binder.follow(link.as_ref());
            }
        }
    }
}
