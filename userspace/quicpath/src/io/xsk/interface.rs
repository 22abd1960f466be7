//! Which interfaces AF_XDP can serve.

use std::net::IpAddr;

use crate::{
    error::Error,
    fallback::Extent,
    host::{drivers::Driver, link::Link, lookup::HostAddress, nic::Nic},
};

pub(crate) fn no_interface() -> Error {
    Error::unavailable("no interface was given", "name one to attach XDP to")
}

/// Refuses devices whose frames no AF_XDP socket of theirs could get.
pub(crate) fn check_kind(link: &Link, nic: &Nic) -> Result<(), Error> {
    let name = &link.name;
    if !link.is_ethernet {
        return Err(Error::unavailable(
            format!("{name} is not an Ethernet interface"),
            "name the NIC, or use another back end",
        ));
    }
    if link.is_bridge {
        // A host of containers has hundreds.
        const MOST_NAMED: usize = 4;
        let mut ports = link.ports();
        if ports.len() > MOST_NAMED {
            ports.splice(MOST_NAMED.., ["...".into()]);
        }
        return Err(Error::unavailable(
            format!("{name} is a bridge, and XDP runs only on its ports"),
            format!(
                "name the port that clients arrive on ({}), or use another back end",
                if ports.is_empty() {
                    "it has none".into()
                } else {
                    ports.join(", ")
                }
            ),
        ));
    }
    // These accept the program and run it on their ports, where every redirect would be a drop.
    if link.is_bond || nic.driver == "hv_netvsc" {
        return Err(Error::unavailable(
            format!("{name} bundles other devices, and an AF_XDP socket is bound to one"),
            "name its active port, or use another back end",
        ));
    }
    if link.is_in_vrf {
        return Err(Error::unavailable(
            format!("{name} is in a VRF, whose packets the kernel keeps from other sockets"),
            "use another back end",
        ));
    }
    Ok(())
}

/// Packets for a bridge's addresses are sent to the bridge's MAC, and XDP takes only the port's own.
pub(crate) fn check_bridge(link: &Link) -> Result<(), Error> {
    match link.bridge() {
        Some(Link {
            name: bridge, mac, ..
        }) if mac != link.mac => Err(Error::unavailable(
            format!(
                "{} is a port of the bridge {bridge}, which has another MAC address",
                link.name
            ),
            format!(
                "run `ip link set {bridge} address {}`",
                link.mac.map(|byte| format!("{byte:02x}")).join(":")
            ),
        )),
        _ => Ok(()),
    }
}

/// Finds a listener whose clients arrive on another interface, and tells whether all listeners' do.
pub(crate) fn check_addresses(
    link: &Link,
    listening: &[IpAddr],
    host: &[HostAddress],
) -> Result<(), (Extent, Error)> {
    let name = &link.name;
    let remote = listening.iter().map(IpAddr::to_canonical);
    let remote = Vec::from_iter(remote.filter(|ip| !ip.is_loopback()));
    if remote.is_empty() && !listening.is_empty() {
        let cause = Error::unavailable(
            format!("it listens only on loopback, and XDP is on {name}"),
            format!("listen on an address of {name}, or on [::]"),
        );
        return Err((Extent::AllTraffic, cause));
    }
    let elsewhere = (remote.iter()).filter_map(|&ip| Some((ip, other_holder(link, ip, host)?)));
    let elsewhere = Vec::from_iter(elsewhere);
    let Some((ip, other)) = elsewhere.first() else {
        return Ok(());
    };
    let cause = format!("{ip} is an address of {other}, and XDP is on {name}");
    Err(if elsewhere.len() == remote.len() {
        let remedy = format!("name {other} as the interface, or listen on an address of {name}");
        (Extent::AllTraffic, Error::unavailable(cause, remedy))
    } else {
        let remedy = "run a server for each interface";
        (Extent::Part, Error::unavailable(cause, remedy))
    })
}

/// The interface that has the address, unless its packets may well arrive on `link`.
fn other_holder(link: &Link, ip: IpAddr, host: &[HostAddress]) -> Option<String> {
    const LOOPBACK: u32 = 1;
    let is_ours = |index| index == link.index || Some(index) == link.controller;
    let mut other = None;
    for address in host.iter().filter(|address| address.ip == ip) {
        let holder = Link::with_index(address.interface)?;
        // A service address behind a balancer is kept on one of these, and arrives on any NIC.
        let is_placeholder = holder.index == LOOPBACK || Nic::named(&holder.name).driver == "dummy";
        if is_placeholder || is_ours(holder.vlan.map_or(holder.index, |vlan| vlan.parent)) {
            return None;
        }
        other = Some(holder.name);
    }
    other
}

/// Without its tag, a frame for a bridged VLAN passes for one of the interface's own.
pub(crate) fn check_vlan_tags(link: &Link, nic: &Nic) -> Result<(), Error> {
    let name = &link.name;
    if nic.strips_vlan_tags() && link.has_vlans() {
        return Err(Error::unavailable(
            format!("{name} strips VLAN tags, so XDP takes our packets from any VLAN"),
            format!("run `ethtool -K {name} rxvlan off`"),
        ));
    }
    Ok(())
}

/// The flag is not read, so this is advice.
pub(crate) fn check_jumbo_flag(link: &Link, nic: &Nic) -> Result<(), Error> {
    let Link { name, mtu, .. } = link;
    match Driver::named(&nic.driver).jumbo_obstacle {
        Some((flag, most)) if *mtu > most => Err(Error::unavailable(
            format!("at an MTU of {mtu}, XDP works on {name} only while {flag} is off"),
            format!("unless you have, run `ethtool --set-priv-flags {name} {flag} off`"),
        )),
        _ => Ok(()),
    }
}
