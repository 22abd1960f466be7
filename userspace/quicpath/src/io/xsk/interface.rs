//! Which interfaces AF_XDP can serve.

use std::net::IpAddr;

use crate::{
    error::Error,
    fallback::Extent,
    host::{
        addresses::HostAddress,
        devices::{Devices, MAX_NICS},
        drivers::Driver,
        link::{Kind, Link},
        nic::{Nic, STRIDING_RQ},
    },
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
    if matches!(link.kind, Kind::Bond | Kind::Bridge | Kind::Vrf) {
        return Err(Error::unavailable(
            format!("XDP runs on the NICs under {name}, and it has none or more than {MAX_NICS}"),
            "name the port that clients arrive on, or use another back end",
        ));
    }
    // It accepts the program and runs it on its port, where every redirect would be a drop.
    if nic.driver == "hv_netvsc" {
        return Err(Error::unavailable(
            format!("{name} bundles other devices, and an AF_XDP socket is bound to one"),
            "name its active port, or use another back end",
        ));
    }
    nic.check_buffers()
}

/// Finds a listener whose clients arrive on another interface, and tells whether all listeners' do.
pub(crate) fn check_addresses(
    name: &str,
    devices: &Devices,
    listening: &[IpAddr],
    host: &[HostAddress],
) -> Result<(), (Extent, Error)> {
    let remote = listening.iter().map(IpAddr::to_canonical);
    let remote = Vec::from_iter(remote.filter(|ip| !ip.is_loopback()));
    if remote.is_empty() && !listening.is_empty() {
        let cause = Error::unavailable(
            format!("it listens only on loopback, and XDP is on {name}"),
            format!("listen on an address of {name}, or on [::]"),
        );
        return Err((Extent::AllTraffic, cause));
    }
    let elsewhere = (remote.iter()).filter_map(|&ip| Some((ip, other_holder(devices, ip, host)?)));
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

/// The interface that has the address, unless its packets may well arrive on our NICs.
fn other_holder(devices: &Devices, ip: IpAddr, host: &[HostAddress]) -> Option<String> {
    const LOOPBACK: u32 = 1;
    let mut other = None;
    for address in host.iter().filter(|address| address.ip == ip) {
        let holder = Link::with_index(address.interface)?;
        // A service address behind a balancer is kept on one of these, and arrives on any NIC.
        let is_placeholder = holder.index == LOOPBACK || Nic::named(&holder.name).driver == "dummy";
        if is_placeholder || devices.get(holder.index).is_some() {
            return None;
        }
        other = Some(holder.name);
    }
    other
}

/// See [`Devices::inbound_refusal`].
pub(crate) fn check_vlan_tags(nic: &Nic, devices: &Devices) -> Result<(), Error> {
    let name = &nic.name;
    if nic.strips_vlan_tags() && devices.have_vlans() {
        return Err(Error::unavailable(
            format!("{name} strips VLAN tags, so XDP cannot tell its VLANs apart"),
            format!("run `ethtool -K {name} rxvlan off`"),
        ));
    }
    Ok(())
}

/// Only the driver's report shows that a frame has passed the last of the host's hooks.
pub(crate) fn check_send_reports(nic: &Nic) -> Result<(), Error> {
    if nic.reports_sends() {
        return Ok(());
    }
    Err(Error::unavailable(
        format!(
            "the driver of {} does not report the frames that it sends",
            nic.name
        ),
        "use a kernel on which `ethtool -T` shows software-transmit",
    ))
}

pub(crate) fn check_jumbo_flag(link: &Link, nic: &Nic) -> Result<(), Error> {
    let Link { name, mtu, .. } = link;
    match Driver::named(&nic.driver).largest_striding_mtu {
        Some(most) if *mtu > most && nic.has_striding_rq != Some(false) => Err(Error::unavailable(
            format!("at an MTU of {mtu}, XDP works on {name} only while {STRIDING_RQ} is off"),
            format!("run `ethtool --set-priv-flags {name} {STRIDING_RQ} off`"),
        )),
        _ => Ok(()),
    }
}
