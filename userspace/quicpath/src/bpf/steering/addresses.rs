//! Tells the XDP program which addresses and VLANs are the host's, and which listener has each.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
};

use quicpath_ebpf::{QP_ANY_WORKER, qp_address, qp_destination, qp_listener, qp_mac};

use super::Steering;
use crate::{
    error::Error,
    host::{link::Link, lookup::HostAddress},
    packet::{headers::Mac, listener::Listener},
};

impl Steering {
    pub(crate) fn set_addresses(
        &self,
        host: &[HostAddress],
        listeners: &[Listener],
    ) -> Result<(), Error> {
        let mut destinations = HashMap::new();
        for (index, listener) in (0u32..).zip(listeners) {
            let entry = qp_listener {
                listener: index.min(self.topology.listeners),
                worker: listener.client_of.unwrap_or(QP_ANY_WORKER),
            };
            let reachable = (host.iter())
                .map(|address| SocketAddr::new(address.ip, listener.address.port()))
                .filter(|address| is_reachable(address.ip()) && listener.accepts(address.ip()));
            destinations.extend(reachable.map(|address| (destination(address), entry)));
        }
        let own = host
            .iter()
            .map(|address| (key(address.ip), address.interface));
        self.replace("qp_addresses", own.collect())?;
        self.replace("qp_listeners", destinations)
    }

    pub(crate) fn set_macs(&self, own: Mac, vlans: &[Link]) -> Result<(), Error> {
        self.configure(|config| config.mac.octets = own)?;
        let entry = |link: &Link| Some((u32::from(link.vlan?.id), qp_mac { octets: link.mac }));
        self.replace("qp_vlans", vlans.iter().filter_map(entry).collect())
    }
}

/// Whether a packet from the wire may be addressed to it alone.
fn is_reachable(ip: IpAddr) -> bool {
    !(ip.is_loopback() || ip.is_multicast())
}

fn key(ip: IpAddr) -> qp_address {
    let octets = match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    };
    qp_address { octets }
}

fn destination(address: SocketAddr) -> qp_destination {
    qp_destination {
        address: key(address.ip()),
        port: address.port().into(),
    }
}
