//! What a packet crosses: the NICs under an interface, the bonds, bridges and VLANs above them, and
//! the qdiscs and tc filters of each.

use std::{collections::HashMap, io};

use netlink_packet_route::{RouteNetlinkMessage as Message, tc::TcMessage};

use super::{
    link::{Kind, Link, Tagging},
    netlink::{Netlink, Unparsed, attribute},
    nic::strips_vlan_tags,
    sys::libbpf::has_tcx_programs,
};
use crate::{error::Error, packet::lease::NoLease};

/// Each gets a UMEM for every queue.
pub(crate) const MAX_NICS: usize = 8;
/// A bit for each position.
pub(crate) const ALL_NICS: u8 = u8::MAX;

/// The devices that XDP is attached to for this one. It stands for itself if there is none beneath
/// it, or too many.
pub(crate) fn nics_under(top: &Link, all: &[Link]) -> Vec<Link> {
    let mut nics = lowest(top, all);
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
    nics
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
    /// A bit for each NIC that it is or rests on, by the NIC's position.
    pub(crate) nics: u8,
}

/// Some NICs and all that rests on them.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Devices {
    by_index: HashMap<u32, Device>,
    /// The bit and the name of each NIC that takes VLAN tags off before XDP sees them.
    pub(crate) strip_tags: Vec<(u8, String)>,
}

impl Devices {
    /// What can no longer be asked without privileges is taken from `before`.
    pub(crate) fn above(nics: &[Link], before: &Self) -> io::Result<Self> {
        let (all, qdiscs) = (Link::all()?, Qdiscs::of_host()?);
        let mut devices = HashMap::<u32, Device>::new();
        let present = |(position, nic): (usize, &Link)| {
            Some((1 << position, all.iter().find(|it| it.index == nic.index)?))
        };
        let mut found: Vec<(u8, &Link)> = nics.iter().enumerate().filter_map(present).collect();
        let strip_tags = (found.iter().filter(|(_, nic)| strips_vlan_tags(&nic.name)))
            .map(|(bit, nic)| (*bit, nic.name.clone()))
            .collect();
        while let Some((bit, link)) = found.pop() {
            let under = devices.get(&link.index).map_or(0, |device| device.nics);
            if under & bit != 0 {
                continue;
            }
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
                nics: under | bit,
            };
            devices.insert(link.index, device);
            let uppers = all.iter().filter(|upper| rests_on(upper, link));
            found.extend(uppers.map(|upper| (bit, upper)));
        }
        Ok(Self {
            by_index: devices,
            strip_tags,
        })
    }

    /// By each device's index, the position of the first NIC under it.
    pub(crate) fn first_nics(&self) -> HashMap<u32, usize> {
        let first = |(&index, it): (&u32, &Device)| (index, it.nics.trailing_zeros() as usize);
        self.by_index.iter().map(first).collect()
    }

    fn is_any_above(&self, nics: u8, holds: impl Fn(&Device) -> bool) -> bool {
        (self.by_index.values()).any(|device| device.nics & nics != 0 && holds(device))
    }

    pub(crate) fn get(&self, index: u32) -> Option<Device> {
        self.by_index.get(&index).copied()
    }

    /// Without its tag, a frame from one VLAN would match a lease that was earned on another. Some
    /// drivers offer the tag as a hint, but only to a GPL program that is bound to the device, and no
    /// other XDP program could call such a one.
    pub(crate) fn check_vlan_tags(&self, nics: u8) -> Result<(), Error> {
        let has_vlans = |bit| self.is_any_above(bit & nics, |it| it.tagging != Tagging::None);
        match self.strip_tags.iter().find(|(bit, _)| has_vlans(*bit)) {
            Some((_, name)) => Err(Error::unavailable(
                format!("{name} strips VLAN tags, so XDP cannot tell its VLANs apart"),
                format!("run `ethtool -K {name} rxvlan off`"),
            )),
            None => Ok(()),
        }
    }

    /// Why no flow may have a lease on the way in by these NICs. Nothing tells which devices a packet
    /// crosses, so any one above them counts.
    pub(crate) fn inbound_refusal(&self, nics: u8) -> Option<NoLease> {
        if self.is_any_above(nics, |device| device.shaping.inbound) {
            return Some(NoLease::Shaped);
        }
        (self.check_vlan_tags(nics).is_err()).then_some(NoLease::TagsStripped)
    }
}

/// The defaults and their like. They only hold packets back while the link is full.
const WORK_CONSERVING: [&str; 10] = [
    "noqueue",
    "mq",
    "pfifo_fast",
    "pfifo",
    "bfifo",
    "fq",
    "fq_codel",
    "fq_pie",
    "codel",
    "sfq",
];

const INGRESS_FILTERS: u32 = 0xffff_fff2;
const EGRESS_FILTERS: u32 = 0xffff_fff3;

/// Whether tc may do something to a device's packets that the fast path would not. A shaper delays
/// packets and loses none, so watching a flow would not reveal it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Shaping {
    pub(crate) inbound: bool,
    pub(crate) outbound: bool,
}

/// It is read unparsed, because a qdisc that is newer than the parser must not be missed.
struct Qdisc {
    interface: u32,
    handle: u32,
    kind: String,
    options: Vec<u8>,
}

impl Qdisc {
    fn read(message: &Unparsed) -> Option<Self> {
        const TCA_KIND: u16 = 1;
        const TCA_OPTIONS: u16 = 2;
        let (header, attributes) = message.bytes.split_first_chunk::<20>()?;
        let (&[_, interface, handle, ..], _) = header.as_chunks() else {
            return None;
        };
        let kind = attribute(attributes, TCA_KIND)?;
        Some(Self {
            interface: u32::from_ne_bytes(interface),
            handle: u32::from_ne_bytes(handle),
            kind: String::from_utf8_lossy(&kind).trim_end_matches('\0').into(),
            options: attribute(attributes, TCA_OPTIONS).unwrap_or_default(),
        })
    }

    fn shapes(&self) -> bool {
        const TCA_FQ_FLOW_MAX_RATE: u16 = 7;
        let has_ceiling =
            || attribute(&self.options, TCA_FQ_FLOW_MAX_RATE).is_some_and(|it| it != [0xff; 4]);
        !WORK_CONSERVING.contains(&&*self.kind) || (self.kind == "fq" && has_ceiling())
    }

    fn has_filters(&self, parent: u32) -> io::Result<bool> {
        let mut request = TcMessage::with_index(self.interface.cast_signed());
        request.header.parent = parent.into();
        let filters = Netlink::open()?.dump_unparsed(Message::GetTrafficFilter(request))?;
        Ok(!filters.is_empty())
    }
}

pub(crate) struct Qdiscs(Vec<Qdisc>);

impl Qdiscs {
    pub(crate) fn of_host() -> io::Result<Self> {
        let request = Message::GetQueueDiscipline(TcMessage::default());
        let replies = Netlink::open()?.dump_unparsed(request)?;
        Ok(Self(replies.iter().filter_map(Qdisc::read).collect()))
    }

    /// Whether one of the interfaces, or else any, has the fq qdisc, which honours `SO_TXTIME`.
    pub(crate) fn has_fq(&self, interfaces: &[u32]) -> bool {
        let is_wanted = |index| interfaces.is_empty() || interfaces.contains(index);
        (self.0.iter()).any(|qdisc| qdisc.kind == "fq" && is_wanted(&qdisc.interface))
    }

    fn shaping(&self, interface: u32) -> io::Result<Shaping> {
        let mut shaping = Shaping::default();
        for qdisc in self.0.iter().filter(|qdisc| qdisc.interface == interface) {
            if ["ingress", "clsact"].contains(&&*qdisc.kind) {
                shaping.inbound |= qdisc.has_filters(INGRESS_FILTERS)?;
            }
            shaping.outbound |= match &*qdisc.kind {
                "ingress" => false,
                "clsact" => qdisc.has_filters(EGRESS_FILTERS)?,
                _ => qdisc.shapes() || qdisc.has_filters(qdisc.handle)?,
            };
        }
        Ok(shaping)
    }
}
