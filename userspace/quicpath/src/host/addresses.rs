//! The host's own IP addresses.

use std::{
    io,
    net::{IpAddr, Ipv6Addr},
};

use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage as Message,
    address::{AddressAttribute, AddressHeaderFlags, AddressMessage},
    route::{RouteAttribute, RouteMessage, RouteType},
};

use super::netlink::Netlink;

#[derive(Debug, Clone, Copy)]
pub(crate) struct HostAddress {
    pub(crate) ip: IpAddr,
    pub(crate) interface: u32,
}

pub(crate) fn host_addresses() -> io::Result<Vec<HostAddress>> {
    let replies = Netlink::open()?.dump(Message::GetAddress(AddressMessage::default()))?;
    let addresses = replies.iter().filter_map(|reply| match reply {
        Message::NewAddress(message) => usable_address(message),
        _ => None,
    });
    Ok(addresses.collect())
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
