//! Puts questions about routes, neighbours and addresses to the kernel.

use std::{
    io,
    net::{IpAddr, Ipv6Addr, SocketAddr},
};

use netlink_packet_core::{NLM_F_ACK, NLM_F_CREATE};
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage as Message,
    address::{AddressAttribute, AddressHeaderFlags, AddressMessage},
    neighbour::{
        NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
    },
    route::{RouteAddress, RouteAttribute, RouteMessage, RouteMetric, RouteType, RouteVia},
};

use super::netlink::Netlink;
use crate::packet::headers::Mac;

#[derive(Debug, Clone, Copy)]
pub(crate) struct HostAddress {
    pub(crate) ip: IpAddr,
    pub(crate) interface: u32,
}

/// A plain unicast route: no encapsulation, and not to the host itself.
pub(super) struct Route {
    pub(super) interface: u32,
    pub(super) neighbour: IpAddr,
    pub(super) source: IpAddr,
    pub(super) hop_limit: Option<u8>,
}

pub(super) struct Neighbour {
    pub(super) interface: u32,
    pub(super) ip: IpAddr,
    /// `None` while it is unresolved, and once it has failed.
    pub(super) mac: Option<Mac>,
    /// Whether the kernel would probe it for its next packet.
    pub(super) awaits_use: bool,
}

impl Neighbour {
    pub(super) fn from_message(message: &NeighbourMessage) -> Option<Self> {
        use NeighbourState::{Failed, Incomplete, Stale};

        let (mut ip, mut mac) = (None, None);
        for attribute in &message.attributes {
            match attribute {
                NeighbourAttribute::Destination(NeighbourAddress::Inet(v4)) => {
                    ip = Some((*v4).into())
                }
                NeighbourAttribute::Destination(NeighbourAddress::Inet6(v6)) => {
                    ip = Some((*v6).into())
                }
                NeighbourAttribute::LinkLayerAddress(bytes) => mac = bytes[..].try_into().ok(),
                _ => {}
            }
        }
        let header = &message.header;
        let is_external = header.flags.contains(NeighbourFlags::ExtLearned);
        Some(Self {
            interface: header.ifindex,
            ip: ip?,
            mac: mac.filter(|_| !matches!(header.state, Incomplete | Failed)),
            awaits_use: matches!(header.state, Stale | Failed | NeighbourState::None)
                && !is_external,
        })
    }
}

impl Netlink {
    pub(super) fn route(
        &mut self,
        destination: SocketAddr,
        source: Option<IpAddr>,
        source_port: u16,
    ) -> Option<Route> {
        let peer = destination.ip().to_canonical();
        let source = source.map(|ip| ip.to_canonical());
        let host_prefix = if peer.is_ipv4() { 32 } else { 128 };
        let mut request = RouteMessage::default();
        request.header.address_family = family(peer);
        request.header.destination_prefix_length = host_prefix;
        request.attributes = vec![
            RouteAttribute::Destination(peer.into()),
            RouteAttribute::IpProto(libc::IPPROTO_UDP as u8),
            RouteAttribute::Sport(source_port),
            RouteAttribute::Dport(destination.port()),
        ];
        if let Some(source) = source {
            request.header.source_prefix_length = host_prefix;
            request
                .attributes
                .push(RouteAttribute::Source(source.into()));
        }
        let Ok(Some(Message::NewRoute(reply))) = self.get(Message::GetRoute(request)) else {
            return None;
        };

        let (mut interface, mut neighbour, mut preferred, mut hop_limit) = (None, peer, None, None);
        for attribute in &reply.attributes {
            match attribute {
                RouteAttribute::Oif(index) => interface = Some(*index),
                RouteAttribute::Gateway(gateway) => neighbour = ip(gateway)?,
                RouteAttribute::Via(RouteVia::Inet6(gateway)) => neighbour = (*gateway).into(),
                RouteAttribute::PrefSource(address) => preferred = ip(address),
                RouteAttribute::Metrics(metrics) => {
                    hop_limit = metrics.iter().find_map(|metric| match metric {
                        RouteMetric::Hoplimit(limit) => u8::try_from(*limit).ok(),
                        _ => None,
                    });
                }
                RouteAttribute::Via(_) | RouteAttribute::EncapType(_) => return None,
                _ => {}
            }
        }
        (reply.header.kind == RouteType::Unicast).then_some(Route {
            interface: interface?,
            neighbour,
            source: source.or(preferred)?,
            hop_limit,
        })
    }

    pub(super) fn neighbour(&mut self, interface: u32, ip: IpAddr) -> Option<Neighbour> {
        match self.get(Message::GetNeighbour(neighbour_message(interface, ip))) {
            Ok(Some(Message::NewNeighbour(reply))) => Neighbour::from_message(&reply),
            _ => None,
        }
    }

    /// Has the kernel treat the neighbour as if it had sent it a packet, and so resolve or probe
    /// it. This would turn a permanent entry into an ordinary one: check `awaits_use` first.
    pub(super) fn use_neighbour(&mut self, interface: u32, ip: IpAddr) -> io::Result<()> {
        let mut request = neighbour_message(interface, ip);
        request.header.flags = NeighbourFlags::Use;
        self.request(Message::NewNeighbour(request), NLM_F_ACK | NLM_F_CREATE)?;
        Ok(())
    }

    pub(super) fn host_addresses(&mut self) -> io::Result<Vec<HostAddress>> {
        let replies = self.dump(Message::GetAddress(AddressMessage::default()))?;
        let addresses = replies.iter().filter_map(|reply| match reply {
            Message::NewAddress(message) => usable_address(message),
            _ => None,
        });
        Ok(addresses.collect())
    }
}

pub(crate) fn host_addresses() -> io::Result<Vec<HostAddress>> {
    Netlink::open()?.host_addresses()
}

/// Whether a `local` route covers the address, or duplicate address detection is still testing it.
pub(crate) fn is_or_will_be_local(ip: Ipv6Addr) -> io::Result<bool> {
    let mut netlink = Netlink::open()?;
    // Addresses first, because one that passes its test meanwhile gets a route.
    let addresses = netlink.dump(Message::GetAddress(AddressMessage::default()))?;
    let is_assigned = addresses.iter().any(|reply| {
        matches!(reply, Message::NewAddress(message)
            if own_ip(message) == Some(ip.into())
                && !message.header.flags.contains(AddressHeaderFlags::Dadfailed))
    });
    let mut request = RouteMessage::default();
    request.header.address_family = AddressFamily::Inet6;
    request.header.destination_prefix_length = 128;
    request.attributes = vec![RouteAttribute::Destination(ip.into())];
    Ok(is_assigned
        || matches!(netlink.get(Message::GetRoute(request)),
            Ok(Some(Message::NewRoute(route))) if route.header.kind == RouteType::Local))
}

fn usable_address(message: &AddressMessage) -> Option<HostAddress> {
    let unusable = AddressHeaderFlags::Tentative | AddressHeaderFlags::Dadfailed;
    (!message.header.flags.intersects(unusable)).then_some(HostAddress {
        ip: own_ip(message)?,
        interface: message.header.index,
    })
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

fn neighbour_message(interface: u32, ip: IpAddr) -> NeighbourMessage {
    let mut message = NeighbourMessage::default();
    message.header.family = family(ip);
    message.header.ifindex = interface;
    message.attributes = vec![NeighbourAttribute::Destination(ip.into())];
    message
}

fn family(ip: IpAddr) -> AddressFamily {
    match ip {
        IpAddr::V4(_) => AddressFamily::Inet,
        IpAddr::V6(_) => AddressFamily::Inet6,
    }
}

fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(ip) => Some((*ip).into()),
        RouteAddress::Inet6(ip) => Some((*ip).into()),
        _ => None,
    }
}
