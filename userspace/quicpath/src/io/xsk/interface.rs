//! Which interfaces AF_XDP can serve.

use crate::{
    error::Error,
    host::{drivers::Driver, link::Link, nic::Nic},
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
