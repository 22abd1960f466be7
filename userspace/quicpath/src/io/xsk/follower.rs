//! Keeps the sockets and the leases in step with the host, on the watcher's thread.

use std::{
    sync::{Arc, Mutex},
    time::Instant,
};

use super::{binder::Binder, calls::Calls, nics::Nics, reach::Reach};
use crate::{
    bpf::steering::Steering,
    fallback::announce,
    host::{
        devices::{Devices, MAX_NICS},
        link::Link,
        watcher::Observer,
    },
    sync::lock,
};

pub(super) struct Follower {
    pub(super) nics: Arc<Mutex<Nics>>,
    pub(super) steering: Arc<Steering>,
    /// If the hook is shared.
    pub(super) calls: Option<Calls>,
    pub(super) reach: Reach,
    /// How many NICs the watcher knows of.
    pub(super) watched: usize,
}

fn redirected(steering: &Steering) -> u64 {
    let outcomes = steering.outcomes().unwrap_or_default();
    let redirects = (outcomes.iter()).filter(|(name, _)| name.starts_with("redirect_"));
    redirects.map(|(_, frames)| frames).sum()
}

impl Observer for Follower {
    fn more_nics(&mut self, known: usize) -> Vec<Link> {
        let mut nics = lock(&self.nics);
        nics.take_newcomers();
        self.watched = nics.binders.len();
        let more = nics.binders.iter().skip(known);
        more.map(|binder| binder.plan.link.clone()).collect()
    }

    fn nic_changed(&mut self, position: usize, link: Option<&Link>) {
        lock(&self.nics).binders[position].follow(link);
        self.reach
            .look(position, link, || redirected(&self.steering));
        if let Some(calls) = &mut self.calls {
            calls.look(link, self.steering.arrivals().unwrap_or_default().frames);
        }
    }

    fn sockets_had_packets(&mut self, link: &Link) {
        if let Some(calls) = &mut self.calls
            && lock(&self.nics).binders[0].hook.is_on(link.index)
        {
            calls.judge_silence(link);
        }
    }

    fn next_look(&self) -> Option<Instant> {
        let for_calls = self.calls.as_ref().and_then(Calls::next_look);
        (lock(&self.nics).binders.iter())
            .filter_map(Binder::next_look)
            .chain(for_calls)
            .chain(self.reach.next_look())
            .min()
    }

    fn devices_changed(&mut self, devices: Option<&Devices>) {
        // A NIC that is added stays barred until its devices have been judged.
        let is_barred = |&position: &usize| {
            let is_refused = |it: &Devices| it.inbound_refusal(1 << position).is_some();
            position >= self.watched || devices.is_none_or(is_refused)
        };
        let barred = (0..MAX_NICS)
            .filter(is_barred)
            .map(|position| 1 << position);
        if let Err(error) = self.steering.bar_inbound_leases(barred.sum()) {
            announce(format_args!(
                "leases do not follow a change of the devices: {error}"
            ));
        }
        if let Some(devices) = devices {
            self.steering.groups().set_devices(devices.first_nics());
            self.reach.review(devices, || redirected(&self.steering));
        }
    }

    fn firewall_changed(&mut self) {
        // If this fails, they still end with their term.
        let _ = self.steering.void_leases();
    }
}
