//! Where a datapath has AF_XDP, and where its busy flows arrive without it.

use serde::Serialize;

use crate::{
    fallback::FallbackKind,
    host::{
        devices::nics_under,
        link::{Kind, Link},
    },
    packet::lease::KernelFlow,
    setup::monitor::Monitor,
};

#[derive(Default)]
pub(super) struct Interfaces {
    pub(super) nics: Vec<String>,
    /// The one with most flows first.
    pub(super) slow: Vec<SlowInterface>,
}

/// One that rests on none of the NICs.
#[derive(Serialize)]
pub(super) struct SlowInterface {
    name: String,
    /// Whether naming it would help. A tunnel has none.
    has_nic: bool,
}

impl Interfaces {
    /// For a datapath whose AF_XDP sockets are bound.
    pub(super) fn of(monitor: &Monitor, flows: &[KernelFlow]) -> Self {
        let (all, wanted) = (Link::all().unwrap_or_default(), monitor.interfaces());
        let has_xdp = |nic: &Link| {
            let fallbacks = monitor.fallbacks.for_nic(nic.index);
            (nic.xdp_program.is_some() || fallbacks.holds(FallbackKind::Bulk))
                && !fallbacks.holds(FallbackKind::Xdp)
                && !fallbacks.holds(FallbackKind::Interface)
        };
        let wanted = all.iter().filter(|it| wanted.contains(&it.name));
        let nics = wanted.flat_map(|it| nics_under(it, &all)).filter(has_xdp);
        let nics = Vec::from_iter(nics.map(|it| it.name));

        let count = |link: &Link| flows.iter().filter(|it| it.interface == link.index).count();
        let mut used = Vec::from_iter(all.iter().filter(|it| count(it) > 0));
        used.sort_by_key(|it| std::cmp::Reverse(count(it)));
        let is_nic = |it: &Link| it.is_ethernet && matches!(it.kind, Kind::Physical | Kind::Veth);
        let slow = used.into_iter().filter_map(|link| {
            let under = nics_under(link, &all);
            (under.iter().all(|it| !nics.contains(&it.name))).then(|| SlowInterface {
                name: link.name.clone(),
                has_nic: under.iter().any(is_nic),
            })
        });
        Self {
            slow: slow.collect(),
            nics,
        }
    }
}
