//! How devices are stacked: the NICs under an interface, and the bonds, bridges and VLANs above them.

use std::{collections::HashMap, io};

use super::{
    link::{Kind, Link, Tagging},
    nic::Nic,
    qdiscs::{Qdiscs, Shaping},
};
use crate::packet::lease::NoLease;

/// Each gets a UMEM for every queue.
pub(crate) const MAX_NICS: usize = 8;

/// The devices that XDP is attached to for this one. It stands for itself if there is none beneath
/// it, or too many.
pub(crate) fn nics_under(top: &Link) -> io::Result<Vec<Link>> {
    let mut nics = lowest(top, &Link::all()?);
    // A bridge's veths lead to containers, unless it has nothing else.
    if nics.iter().any(|nic| nic.kind == Kind::Physical) {
        nics.retain(|nic| nic.kind == Kind::Physical);
    }
    nics.retain(|nic| matches!(nic.kind, Kind::Physical | Kind::Veth));
    nics.sort_by_key(|nic| nic.index);
    nics.dedup_by_key(|nic| nic.index);
    if !(1..=MAX_NICS).contains(&nics.len()) {
        nics = vec![top.clone()];
    }
    Ok(nics)
}

fn lowest(link: &Link, all: &[Link]) -> Vec<Link> {
    let lower = all.iter().filter(|other| rests_on(link, other));
    let lowest = Vec::from_iter(lower.flat_map(|other| lowest(other, all)));
    if lowest.is_empty() {
        return vec![link.clone()];
    }
    lowest
}

fn rests_on(upper: &Link, lower: &Link) -> bool {
    let has_ports = matches!(upper.kind, Kind::Bond | Kind::Bridge | Kind::Vrf);
    upper.parent == Some(lower.index) || (has_ports && lower.controller == Some(upper.index))
}

/// What a frame does not show of a device that it has crossed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Device {
    pub(crate) mtu: u32,
    pub(crate) tagging: Tagging,
    pub(crate) shaping: Shaping,
    /// In and out. They count as tc filters, but netlink does not tell of them.
    has_tcx: [bool; 2],
    /// Only asked of a NIC.
    strips_tags: bool,
}

/// Some NICs and all that rests on them, by index.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Devices(HashMap<u32, Device>);

impl Devices {
    /// What can no longer be asked without privileges is taken from `before`.
    pub(crate) fn above(nics: &[Link], before: &Self) -> io::Result<Self> {
        let (all, qdiscs, mut devices) = (Link::all()?, Qdiscs::of_host()?, HashMap::new());
        let is_nic = |link: &&Link| nics.iter().any(|nic| nic.index == link.index);
        let mut found = Vec::from_iter(all.iter().filter(is_nic));
        while let Some(link) = found.pop() {
            let known = before.get(link.index).map(|device| device.has_tcx);
            let has_tcx = has_tcx_programs(link.index).or(known).unwrap_or_default();
            let Shaping { inbound, outbound } = qdiscs.shaping(link.index)?;
            let device = Device {
                mtu: link.mtu,
                tagging: link.tagging,
                shaping: Shaping {
                    inbound: inbound || has_tcx[0],
                    outbound: outbound || has_tcx[1],
                },
                has_tcx,
                strips_tags: is_nic(&link) && Nic::named(&link.name).strips_vlan_tags(),
            };
            if devices.insert(link.index, device).is_none() {
                found.extend(all.iter().filter(|upper| rests_on(upper, link)));
            }
        }
        Ok(Self(devices))
    }

    pub(crate) fn get(&self, index: u32) -> Option<Device> {
        self.0.get(&index).copied()
    }

    pub(crate) fn have_vlans(&self) -> bool {
        (self.0.values()).any(|device| device.tagging != Tagging::None)
    }

    /// Why no flow may have a lease on the way in. Nothing tells which devices a packet crosses, so any
    /// one counts. Without its tag, a frame from one VLAN would match a lease that was earned on another.
    pub(crate) fn inbound_refusal(&self) -> Option<NoLease> {
        let any = |test: fn(&Device) -> bool| self.0.values().any(test);
        if any(|device| device.shaping.inbound) {
            return Some(NoLease::Shaped);
        }
        (self.have_vlans() && any(|device| device.strips_tags)).then_some(NoLease::TagsStripped)
    }
}

#[cfg(feature = "xdp")]
fn has_tcx_programs(interface: u32) -> Option<[bool; 2]> {
    super::sys::xdp::has_tcx_programs(interface).ok()
}

#[cfg(not(feature = "xdp"))]
fn has_tcx_programs(_: u32) -> Option<[bool; 2]> {
    None
}
