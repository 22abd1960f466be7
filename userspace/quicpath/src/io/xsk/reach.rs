//! Whether clients' packets can reach the XDP program at all. It keeps the fallbacks true about that.

use std::{
    net::IpAddr,
    time::{Duration, Instant},
};

use super::choice::is_placeholder;
use crate::{
    error::Error,
    fallback::{Extent, FallbackKind, Fallbacks},
    host::{
        devices::{ALL_NICS, Devices, nics_under},
        link::{HostAddress, Link, host_addresses},
        nic::Nic,
    },
};

const INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Reach {
    listening: Vec<IpAddr>,
    fallbacks: Fallbacks,
    /// The names that the operator gave. Without any, the NICs were chosen for the addresses.
    interfaces: Vec<String>,
    /// `None` for one that is gone.
    nics: Vec<Option<Link>>,
    addresses: Addresses,
}

/// What is known of the listeners' addresses.
#[derive(Clone, Copy)]
enum Addresses {
    /// At least one can be reached through the interface.
    Reachable,
    /// All are other interfaces'. The XDP program had redirected this many frames by then.
    Elsewhere { redirected: u64, next_look: Instant },
    /// All are other interfaces', and clients are routed through ours all the same.
    RoutedHere,
}

impl Reach {
    pub(super) fn new(
        interfaces: Vec<String>,
        listening: Vec<IpAddr>,
        fallbacks: Fallbacks,
    ) -> Self {
        Self {
            listening,
            fallbacks,
            interfaces,
            nics: Vec::new(),
            addresses: Addresses::Reachable,
        }
    }

    pub(super) fn next_look(&self) -> Option<Instant> {
        match self.addresses {
            Addresses::Elsewhere { next_look, .. } => Some(next_look),
            _ => None,
        }
    }

    /// `count` gives the frames that the XDP program has redirected.
    pub(super) fn look(
        &mut self,
        position: usize,
        link: Option<&Link>,
        count: impl FnOnce() -> u64,
    ) {
        self.nics.resize(self.nics.len().max(position + 1), None);
        self.nics[position] = link.cloned();
        if let Addresses::Elsewhere {
            redirected,
            next_look,
        } = &mut self.addresses
        {
            *next_look = Instant::now() + INTERVAL;
            if count() > *redirected {
                self.addresses = Addresses::RoutedHere;
                self.fallbacks.clear(FallbackKind::Interface);
                tracing::info!("clients reach AF_XDP after all");
            }
        }
    }

    /// After any change to the devices or the host's addresses.
    pub(super) fn review(&mut self, devices: &Devices, count: impl FnOnce() -> u64) {
        use FallbackKind::{Bridge, Interface, SendReports, VlanTags};

        let nics = Vec::from_iter(self.nics.iter().flatten().cloned());
        if nics.is_empty() {
            self.addresses = Addresses::Reachable;
            for kind in [Bridge, Interface, SendReports, VlanTags] {
                self.fallbacks.clear(kind);
            }
            return;
        }
        let reports = (nics.iter()).try_for_each(|link| Nic::of(link).check_send_reports());
        for (kind, consequence, verdict) in [
            (
                Bridge,
                "kernel sockets carry the traffic of a new port",
                self.check_ports(&nics),
            ),
            (SendReports, "replies take the kernel sockets", reports),
            (
                VlanTags,
                "requests take the kernel sockets",
                devices.check_vlan_tags(ALL_NICS),
            ),
        ] {
            (self.fallbacks).follow(kind, consequence, Extent::Part, verdict);
        }

        let (extent, verdict) = self.judge(&nics, devices, count);
        let consequence = match extent {
            Extent::AllTraffic => "no client reaches AF_XDP",
            Extent::Part => "some clients do not reach AF_XDP",
        };
        (self.fallbacks).follow(Interface, consequence, extent, verdict);
    }

    /// An attach can reset a NIC, so one that joins later is not taken unasked.
    fn check_ports(&self, nics: &[Link]) -> Result<(), Error> {
        let all = Link::all().unwrap_or_default();
        for top in self.interfaces.iter().flat_map(|name| Link::named(name)) {
            let is_new = |port: &Link| {
                port.controller.is_some()
                    && port.index != top.index
                    && nics.iter().all(|nic| nic.index != port.index)
            };
            if let Some(port) = nics_under(&top, &all).into_iter().find(is_new) {
                let cause = format!("{} has joined {} since the start", port.name, top.name);
                return Err(Error::unavailable(cause, "take over with a new process"));
            }
        }
        Ok(())
    }

    fn judge(
        &mut self,
        nics: &[Link],
        devices: &Devices,
        count: impl FnOnce() -> u64,
    ) -> (Extent, Result<(), Error>) {
        let before = std::mem::replace(&mut self.addresses, Addresses::Reachable);
        if !nics.iter().any(|nic| nic.is_up) {
            let name = &nics[0].name;
            let remedy = format!("run `ip link set {name} up`");
            let cause = Error::unavailable(format!("{name} is down"), remedy);
            return (Extent::AllTraffic, Err(cause));
        }
        match (
            check_addresses(&self.interfaces, devices, &self.listening),
            before,
        ) {
            (Ok(()), _) => (Extent::Part, Ok(())),
            (Err((Extent::Part, cause)), _) => (Extent::Part, Err(cause)),
            (Err(_), Addresses::RoutedHere) => {
                self.addresses = before;
                (Extent::Part, Ok(()))
            }
            (Err((extent, cause)), _) => {
                self.addresses = Addresses::Elsewhere {
                    redirected: count(),
                    next_look: Instant::now() + INTERVAL,
                };
                (extent, Err(cause))
            }
        }
    }
}

/// Finds a listener whose clients arrive on another interface, and tells whether all listeners' do.
pub(crate) fn check_addresses(
    named: &[String],
    devices: &Devices,
    listening: &[IpAddr],
) -> Result<(), (Extent, Error)> {
    if named.is_empty() {
        return Ok(());
    }
    let name = named.join(" and ");
    let remote = listening.iter().map(IpAddr::to_canonical);
    let remote = Vec::from_iter(remote.filter(|ip| !ip.is_loopback()));
    if remote.is_empty() && !listening.is_empty() {
        let cause = Error::unavailable(
            format!("it listens only on loopback, and XDP is on {name}"),
            format!("listen on an address of {name}, or on [::]"),
        );
        return Err((Extent::AllTraffic, cause));
    }
    let host = host_addresses().unwrap_or_default();
    let elsewhere = (remote.iter()).filter_map(|&ip| Some((ip, other_holder(devices, ip, &host)?)));
    let elsewhere = Vec::from_iter(elsewhere);
    let Some((ip, other)) = elsewhere.first() else {
        return Ok(());
    };
    let cause = format!("{ip} is an address of {other}, and XDP is on {name}");
    Err(if elsewhere.len() == remote.len() {
        let remedy = format!("name {other} as the interface, or listen on an address of {name}");
        (Extent::AllTraffic, Error::unavailable(cause, remedy))
    } else {
        let remedy = format!("name {other} as an interface too");
        (Extent::Part, Error::unavailable(cause, remedy))
    })
}

/// The interface that has the address, unless its packets may well arrive on our NICs.
fn other_holder(devices: &Devices, ip: IpAddr, host: &[HostAddress]) -> Option<String> {
    let mut other = None;
    for address in host.iter().filter(|address| address.ip == ip) {
        let holder = Link::with_index(address.interface)?;
        if is_placeholder(&holder) || devices.get(holder.index).is_some() {
            return None;
        }
        other = Some(holder.name);
    }
    other
}
