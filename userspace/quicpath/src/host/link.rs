//! A network interface as the kernel describes it.

use std::{
    io,
    net::IpAddr,
    os::fd::{AsRawFd, BorrowedFd},
    thread,
    time::{Duration, Instant},
};

use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    link::{
        InfoData, InfoKind, InfoPortKind, InfoVlan, LinkAttribute, LinkFlags, LinkInfo,
        LinkLayerType, LinkMessage, LinkXdp, VlanProtocol,
    },
    tc::{TcAttribute, TcMessage},
};

use super::netlink::Netlink;
use crate::{
    error::{During, Error},
    packet::headers::Mac,
};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Link {
    pub(crate) name: String,
    pub(crate) index: u32,
    pub(crate) is_ethernet: bool,
    pub(crate) is_up: bool,
    pub(crate) has_carrier: bool,
    pub(crate) mac: Mac,
    pub(crate) mtu: u32,
    /// The ID of the XDP program that is attached.
    pub(crate) xdp_program: Option<u32>,
    pub(crate) is_bond: bool,
    pub(crate) is_bridge: bool,
    /// The bridge, bond or VRF that it is a port of, and that then gets its frames.
    pub(crate) controller: Option<u32>,
    pub(crate) is_in_vrf: bool,
    pub(crate) vlan: Option<Vlan>,
    pub(crate) received: Received,
}

/// The driver's counts of packets. Some go back to zero when a queue restarts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Received {
    pub(crate) packets: u64,
    /// The NIC had no buffer for them.
    pub(crate) missed: u64,
    pub(crate) dropped: u64,
    pub(crate) wrong_length: u64,
}

/// An 802.1Q device whose parent is in the same network namespace.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Vlan {
    pub(crate) id: u16,
    pub(crate) parent: u32,
}

impl Link {
    pub(crate) fn named(name: &str) -> Result<Self, Error> {
        let unknown = || Error::UnknownInterface { name: name.into() };
        if name.is_empty() || name.contains('\0') || name.len() >= libc::IFNAMSIZ {
            return Err(unknown());
        }
        let mut request = LinkMessage::default();
        request.attributes.push(LinkAttribute::IfName(name.into()));
        let reply = Netlink::open().and_then(|mut netlink| netlink.get(Message::GetLink(request)));
        match reply {
            Ok(Some(Message::NewLink(message))) => Ok(Self::from_message(&message)),
            Err(error) if error.raw_os_error() != Some(libc::ENODEV) => {
                Err(error).during("look up the interface")
            }
            _ => Err(unknown()),
        }
    }

    /// The device that XDP is attached to for this one: a VLAN's parent, or else itself.
    pub(crate) fn carrier(name: &str) -> Result<Self, Error> {
        let link = Self::named(name)?;
        let parent = (link.vlan).and_then(|vlan| Netlink::open().ok()?.link(vlan.parent));
        Ok(parent.unwrap_or(link))
    }

    pub(crate) fn with_index(index: u32) -> Option<Self> {
        Netlink::open().ok()?.link(index)
    }

    /// The interface that has this address, if one does.
    pub(crate) fn with_address(ip: IpAddr) -> Option<Self> {
        let mut netlink = Netlink::open().ok()?;
        let mut addresses = netlink.host_addresses().ok()?.into_iter();
        netlink.link(addresses.find(|it| it.ip == ip.to_canonical())?.interface)
    }

    pub(super) fn from_message(message: &LinkMessage) -> Self {
        let (mut vlan_id, mut parent, mut parent_is_elsewhere) = (None, None, false);
        let mut link = Self {
            index: message.header.index,
            is_ethernet: message.header.link_layer_type == LinkLayerType::Ether,
            is_up: message.header.flags.contains(LinkFlags::Up),
            has_carrier: message.header.flags.contains(LinkFlags::LowerUp),
            ..Self::default()
        };
        for attribute in &message.attributes {
            match attribute {
                LinkAttribute::IfName(name) => link.name.clone_from(name),
                LinkAttribute::Mtu(mtu) => link.mtu = *mtu,
                LinkAttribute::Address(mac) => link.mac = mac[..].try_into().unwrap_or_default(),
                LinkAttribute::Xdp(xdp) => {
                    link.xdp_program = xdp.iter().find_map(|attribute| match attribute {
                        LinkXdp::DrvProgId(id) | LinkXdp::SkbProgId(id) => Some(*id),
                        _ => None,
                    });
                }
                LinkAttribute::Controller(index) => {
                    link.controller = (*index != 0).then_some(*index)
                }
                LinkAttribute::Stats64(stats) => {
                    link.received = Received {
                        packets: stats.rx_packets,
                        // Some drivers count the one in the other.
                        missed: stats.rx_missed_errors.max(stats.rx_fifo_errors),
                        dropped: stats.rx_dropped,
                        wrong_length: stats.rx_length_errors,
                    };
                }
                LinkAttribute::Link(index) => parent = Some(*index),
                LinkAttribute::LinkNetNsId(_) => parent_is_elsewhere = true,
                LinkAttribute::LinkInfo(info) => {
                    link.is_bond = info.contains(&LinkInfo::Kind(InfoKind::Bond));
                    link.is_bridge = info.contains(&LinkInfo::Kind(InfoKind::Bridge));
                    link.is_in_vrf = info.contains(&LinkInfo::PortKind(InfoPortKind::Vrf));
                    vlan_id = info.iter().find_map(dot1q_id);
                }
                _ => {}
            }
        }
        let vlan = vlan_id.zip(parent).filter(|_| !parent_is_elsewhere);
        link.vlan = vlan.map(|(id, parent)| Vlan { id, parent });
        link
    }

    pub(crate) fn has_vlans(&self) -> bool {
        let vlans = Netlink::open().and_then(|mut netlink| netlink.vlans_on(self.index));
        vlans.is_ok_and(|vlans| !vlans.is_empty())
    }

    /// The bridge that it is a port of.
    pub(crate) fn bridge(&self) -> Option<Self> {
        let controller = Netlink::open().ok()?.link(self.controller?)?;
        controller.is_bridge.then_some(controller)
    }

    /// The names of a bridge's or a bond's ports.
    pub(crate) fn ports(&self) -> Vec<String> {
        let ports = Netlink::open()
            .and_then(|mut netlink| netlink.links_with(LinkAttribute::Controller(self.index)));
        ports.into_iter().flatten().map(|port| port.name).collect()
    }

    /// The interface once `is_ready` holds for it, or else as it is when the time is up.
    pub(crate) fn await_state(
        &self,
        patience: Duration,
        is_ready: impl Fn(&Self) -> bool,
    ) -> Result<Self, Error> {
        let deadline = Instant::now() + patience;
        loop {
            let link = Self::named(&self.name)?;
            if is_ready(&link) || Instant::now() > deadline {
                return Ok(link);
            }
            thread::sleep(Duration::from_millis(10));
        }
    }

    pub(crate) fn hook_is_free(&self) -> Result<(), Error> {
        (self.xdp_program).map_or(Ok(()), |id| Err(self.hook_is_taken(id, None)))
    }

    pub(crate) fn hook_is_taken(&self, id: u32, program_name: Option<String>) -> Error {
        // The doctor is often asked beside the server that is in doubt.
        let if_ours = match &program_name {
            Some(name) if name.starts_with("qp_xdp") => {
                "that is a running quicpath, and `quicpath stats` tells how it does. To start another, "
            }
            _ => "",
        };
        let named = program_name.map_or(String::new(), |name| format!(", named {name:?}"));
        Error::unavailable(
            format!("{} already has an XDP program (ID {id}{named})", self.name),
            format!(
                "{if_ours}stop its owner (`bpftool prog show id {id}`), share the hook with `--tail-call` or `Builder::tail_call`, or use another back end"
            ),
        )
    }

    /// The driver's own words on why it refuses a program. A bpf_link has no way to carry them,
    /// so this tries the same attach over netlink, and undoes it should it succeed after all.
    pub(crate) fn ask_why_refused(&self, program: BorrowedFd<'_>) -> Option<String> {
        const ONLY_IF_FREE: u32 = 1 << 0;
        const IN_DRIVER: u32 = 1 << 2;
        const ONLY_IF_EXPECTED: u32 = 1 << 4;
        let mut netlink = Netlink::open().ok()?;
        let mut set = |attributes: Vec<LinkXdp>| {
            let mut request = LinkMessage::default();
            request.header.index = self.index;
            request.attributes.push(LinkAttribute::Xdp(attributes));
            netlink.get(Message::SetLink(request))
        };
        let program = program.as_raw_fd();
        if set(vec![
            LinkXdp::Fd(program),
            LinkXdp::Flags(IN_DRIVER | ONLY_IF_FREE),
        ])
        .is_ok()
        {
            let (none, ours) = (LinkXdp::Fd(-1), LinkXdp::ExpectedFd(program as u32));
            if let Err(error) = set(vec![
                none,
                ours,
                LinkXdp::Flags(IN_DRIVER | ONLY_IF_EXPECTED),
            ]) {
                let name = &self.name;
                tracing::error!(
                    "an idle XDP program stays attached: {error}; run `ip link set {name} xdp off`"
                );
            }
        }
        netlink.complaint
    }
}

impl Netlink {
    pub(super) fn link(&mut self, index: u32) -> Option<Link> {
        let mut request = LinkMessage::default();
        request.header.index = index;
        match self.get(Message::GetLink(request)) {
            Ok(Some(Message::NewLink(reply))) => Some(Link::from_message(&reply)),
            _ => None,
        }
    }

    pub(super) fn vlans_on(&mut self, parent: u32) -> io::Result<Vec<Link>> {
        let mut vlans = self.links_with(LinkAttribute::LinkInfo(vec![LinkInfo::Kind(
            InfoKind::Vlan,
        )]))?;
        vlans.retain(|link| link.vlan.is_some_and(|vlan| vlan.parent == parent));
        Ok(vlans)
    }

    fn links_with(&mut self, filter: LinkAttribute) -> io::Result<Vec<Link>> {
        let mut request = LinkMessage::default();
        request.attributes.push(filter);
        let replies = self.dump(Message::GetLink(request))?.into_iter();
        let links = replies.filter_map(|reply| match reply {
            Message::NewLink(message) => Some(Link::from_message(&message)),
            _ => None,
        });
        Ok(links.collect())
    }
}

fn dot1q_id(info: &LinkInfo) -> Option<u16> {
    let LinkInfo::Data(InfoData::Vlan(settings)) = info else {
        return None;
    };
    let id = settings.iter().find_map(|setting| match setting {
        InfoVlan::Id(id) => Some(*id),
        _ => None,
    });
    id.filter(|_| settings.contains(&InfoVlan::Protocol(VlanProtocol::Ieee8021Q)))
}

/// Whether the interface, or else any interface, has the fq qdisc, which honours `SO_TXTIME`.
pub(crate) fn has_fq(link: Option<&Link>) -> io::Result<bool> {
    let qdiscs = Netlink::open()?.dump(Message::GetQueueDiscipline(TcMessage::default()))?;
    Ok(qdiscs.iter().any(|reply| {
        matches!(reply, Message::NewQueueDiscipline(qdisc)
            if link.is_none_or(|link| link.index == qdisc.header.index as u32)
                && qdisc.attributes.contains(&TcAttribute::Kind("fq".into())))
    }))
}
