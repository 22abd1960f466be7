//! The network interfaces and their addresses, as the kernel describes them.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    os::fd::{AsRawFd, BorrowedFd},
    thread,
    time::{Duration, Instant},
};

use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage as Message,
    address::{AddressAttribute, AddressHeaderFlags, AddressMessage},
    link::{
        InfoBondPort, InfoBridge, InfoData, InfoKind, InfoPortData, InfoVlan, LacpState,
        LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage, LinkXdp, MiiStatus,
        VlanProtocol,
    },
    route::{RouteAttribute, RouteFlags, RouteMessage, RouteType},
};

use super::netlink::Netlink;
use crate::{
    error::{During, Error},
    fallback::announce,
};

/// For a NIC that an attach has reset. Copper links take up to five seconds to negotiate.
const CARRIER_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Link {
    pub(crate) name: String,
    pub(crate) index: u32,
    pub(crate) is_ethernet: bool,
    pub(crate) is_up: bool,
    /// For a bond's port, the bond must have noticed that too.
    pub(crate) has_carrier: bool,
    pub(crate) mtu: u32,
    /// The ID of the XDP program that is attached.
    pub(crate) xdp_program: Option<u32>,
    pub(crate) kind: Kind,
    /// The bridge, bond or VRF that it is a port of, and that then gets its frames.
    pub(crate) controller: Option<u32>,
    /// The device that a VLAN or a macvlan is on, if that is in the same network namespace.
    pub(crate) parent: Option<u32>,
    pub(crate) tagging: Tagging,
    pub(crate) received: Received,
}

/// The driver's counts of packets. Some go back to zero when a queue restarts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Received {
    pub(crate) packets: u64,
    pub(crate) bytes: u64,
    /// The NIC had no buffer for them.
    pub(crate) missed: u64,
    pub(crate) dropped: u64,
    pub(crate) wrong_length: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Kind {
    #[default]
    Physical,
    Veth,
    Bond,
    Bridge,
    /// A VLAN, a macvlan or an ipvlan.
    Child,
    Vrf,
    /// Such as a tunnel or a tap.
    Other,
}

/// What a device adds to the frames that it sends. The kernel keeps a tag beside a frame's bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Tagging {
    #[default]
    None,
    /// An 802.1Q tag with this ID.
    Vlan(u16),
    /// 802.1ad, a map of priorities, or a bridge that knows VLANs.
    Unknown,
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

    pub(crate) fn all() -> io::Result<Vec<Self>> {
        let replies = Netlink::open()?.dump(Message::GetLink(LinkMessage::default()))?;
        Ok(replies.iter().filter_map(Self::from_reply).collect())
    }

    pub(crate) fn with_index(index: u32) -> Option<Self> {
        Self::ask_for(index).ok()
    }

    fn ask_for(index: u32) -> io::Result<Self> {
        let mut request = LinkMessage::default();
        request.header.index = index;
        let reply = Netlink::open()?.get(Message::GetLink(request))?;
        (reply.as_ref().and_then(Self::from_reply))
            .ok_or(io::Error::from_raw_os_error(libc::ENODEV))
    }

    /// As it is now: by its index if it was renamed, and by its name if it was made anew. `None` only
    /// if it is gone, and not when the process is out of descriptors.
    pub(crate) fn look_again(&self) -> Result<Option<Self>, Error> {
        match Self::ask_for(self.index) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => {}
            found => return found.map(Some).during("look up the interface"),
        }
        match Self::named(&self.name) {
            Err(Error::UnknownInterface { .. }) => Ok(None),
            found => found.map(Some),
        }
    }

    pub(super) fn from_reply(reply: &Message) -> Option<Self> {
        match reply {
            Message::NewLink(message) | Message::DelLink(message) => {
                Some(Self::from_message(message))
            }
            _ => None,
        }
    }

    fn from_message(message: &LinkMessage) -> Self {
        let (mut parent, mut parent_is_elsewhere) = (None, false);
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
                        bytes: stats.rx_bytes,
                        // Some drivers count the one in the other.
                        missed: stats.rx_missed_errors.max(stats.rx_fifo_errors),
                        dropped: stats.rx_dropped,
                        wrong_length: stats.rx_length_errors,
                    };
                }
                LinkAttribute::Link(index) => parent = Some(*index),
                LinkAttribute::LinkNetNsId(_) => parent_is_elsewhere = true,
                LinkAttribute::LinkInfo(infos) => {
                    for info in infos {
                        link.learn(info);
                    }
                }
                _ => {}
            }
        }
        link.parent = parent.filter(|_| link.kind == Kind::Child && !parent_is_elsewhere);
        link
    }

    fn learn(&mut self, info: &LinkInfo) {
        match info {
            LinkInfo::Kind(kind) => {
                self.kind = match kind {
                    InfoKind::Veth => Kind::Veth,
                    InfoKind::Bond => Kind::Bond,
                    InfoKind::Bridge => Kind::Bridge,
                    InfoKind::Vlan | InfoKind::MacVlan | InfoKind::IpVlan => Kind::Child,
                    InfoKind::Vrf => Kind::Vrf,
                    _ => Kind::Other,
                }
            }
            LinkInfo::Data(InfoData::Vlan(settings)) => self.tagging = vlan_tagging(settings),
            LinkInfo::Data(InfoData::Bridge(settings))
                if settings.contains(&InfoBridge::VlanFiltering(true)) =>
            {
                self.tagging = Tagging::Unknown
            }
            LinkInfo::PortData(InfoPortData::BondPort(state)) => {
                self.has_carrier &= state.iter().all(|fact| match fact {
                    InfoBondPort::MiiStatus(status) => *status == MiiStatus::Up,
                    InfoBondPort::AdActorOperPortState(it) => it.contains(LacpState::DISTRIBUTING),
                    _ => true,
                })
            }
            _ => {}
        }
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

    /// If it had one before XDP was attached or detached, which is when `self` was read.
    pub(crate) fn await_carrier(&self) -> Result<(), Error> {
        let is_back = |link: &Self| link.has_carrier || !self.has_carrier;
        if !is_back(&self.await_state(CARRIER_PATIENCE, is_back)?) {
            let name = &self.name;
            announce(format_args!(
                "{name} has had no carrier since its XDP program changed; look in `dmesg`"
            ));
        }
        Ok(())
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

fn vlan_tagging(settings: &[InfoVlan]) -> Tagging {
    let mut tagging = Tagging::Unknown;
    for setting in settings {
        match setting {
            InfoVlan::Id(id) => tagging = Tagging::Vlan(*id),
            InfoVlan::Protocol(VlanProtocol::Ieee8021Ad) => return Tagging::Unknown,
            InfoVlan::EgressQos(map) if !map.is_empty() => return Tagging::Unknown,
            _ => {}
        }
    }
    tagging
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct HostAddress {
    pub(crate) ip: IpAddr,
    pub(crate) interface: u32,
}

/// Those that can be used now.
pub(crate) fn host_addresses() -> io::Result<Vec<HostAddress>> {
    addresses_without(AddressHeaderFlags::Tentative | AddressHeaderFlags::Dadfailed)
}

/// Whether a `local` route covers the address, or duplicate address detection is still testing it.
pub(crate) fn is_or_will_be_local(ip: Ipv6Addr) -> io::Result<bool> {
    // Addresses first, because one that passes its test meanwhile gets a route.
    let assigned = addresses_without(AddressHeaderFlags::Dadfailed)?;
    Ok(assigned.iter().any(|address| address.ip == ip)
        || route_to(ip.into())?.is_some_and(|route| route.header.kind == RouteType::Local))
}

/// The interfaces of the default route, for IPv4 or for IPv6. A router's tables are too large to list,
/// so this asks for the way to an address that is reserved.
pub(crate) fn default_route(is_ipv4: bool) -> io::Result<Vec<u32>> {
    let nowhere = if is_ipv4 {
        Ipv4Addr::new(250, 0, 0, 1).into()
    } else {
        Ipv6Addr::new(0x4000, 0, 0, 0, 0, 0, 0, 1).into()
    };
    let route = route_to(nowhere)?.filter(|it| it.header.destination_prefix_length == 0);
    let attributes = route.iter().flat_map(|it| &it.attributes);
    let interfaces = attributes.flat_map(|attribute| match attribute {
        RouteAttribute::Oif(index) => vec![*index],
        RouteAttribute::MultiPath(hops) => hops.iter().map(|it| it.interface_index).collect(),
        _ => Vec::new(),
    });
    Ok(interfaces.collect())
}

/// The whole entry of the routing table, with all its next hops.
fn route_to(ip: IpAddr) -> io::Result<Option<RouteMessage>> {
    let mut request = RouteMessage::default();
    let header = &mut request.header;
    (header.address_family, header.destination_prefix_length) = match ip {
        IpAddr::V4(_) => (AddressFamily::Inet, 32),
        IpAddr::V6(_) => (AddressFamily::Inet6, 128),
    };
    header.flags = RouteFlags::FibMatch;
    request.attributes = vec![RouteAttribute::Destination(ip.into())];
    Ok(match Netlink::open()?.get(Message::GetRoute(request)) {
        Ok(Some(Message::NewRoute(route))) => Some(route),
        _ => None,
    })
}

fn addresses_without(flags: AddressHeaderFlags) -> io::Result<Vec<HostAddress>> {
    let replies = Netlink::open()?.dump(Message::GetAddress(AddressMessage::default()))?;
    let addresses = replies.iter().filter_map(|reply| match reply {
        Message::NewAddress(message) if !message.header.flags.intersects(flags) => {
            Some(HostAddress {
                ip: own_ip(message)?,
                interface: message.header.index,
            })
        }
        _ => None,
    });
    Ok(addresses.collect())
}

fn own_ip(message: &AddressMessage) -> Option<IpAddr> {
    // Where both are present, `Address` is the other end of a point-to-point link.
    let (mut local, mut address) = (None, None);
    for attribute in &message.attributes {
        match attribute {
            AddressAttribute::Local(ip) => local = Some(*ip),
            AddressAttribute::Address(ip) => address = Some(*ip),
            _ => {}
        }
    }
    local.or(address)
}
