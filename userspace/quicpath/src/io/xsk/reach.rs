//! Keeps the fallbacks true about whether clients' packets can reach the XDP program at all.

use std::{
    net::IpAddr,
    time::{Duration, Instant},
};

use super::interface::{check_addresses, check_send_reports, check_vlan_tags};
use crate::{
    error::Error,
    fallback::{Extent, FallbackKind, Fallbacks},
    host::{
        addresses::host_addresses,
        devices::{Devices, nics_under},
        link::Link,
        nic::Nic,
    },
};

const INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Reach {
    listening: Vec<IpAddr>,
    fallbacks: Fallbacks,
    /// The name that the operator gave.
    interface: String,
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
        interface: String,
        nics: usize,
        listening: Vec<IpAddr>,
        fallbacks: Fallbacks,
    ) -> Self {
        Self {
            listening,
            fallbacks,
            interface,
            nics: vec![None; nics],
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
        let consequence = "kernel sockets carry the traffic of a new port";
        (self.fallbacks).follow(Bridge, consequence, Extent::Part, self.check_ports(&nics));
        let drivers = Vec::from_iter(nics.iter().map(|link| Nic::named(&link.name)));
        let reports = drivers.iter().try_for_each(check_send_reports);
        (self.fallbacks).follow(
            SendReports,
            "replies take the kernel sockets",
            Extent::Part,
            reports,
        );
        let tags = drivers
            .iter()
            .try_for_each(|nic| check_vlan_tags(nic, devices));
        (self.fallbacks).follow(
            VlanTags,
            "requests take the kernel sockets",
            Extent::Part,
            tags,
        );

        let (extent, verdict) = self.judge(&nics, devices, count);
        let consequence = match extent {
            Extent::AllTraffic => "no client reaches AF_XDP",
            Extent::Part => "some clients do not reach AF_XDP",
        };
        (self.fallbacks).follow(Interface, consequence, extent, verdict);
    }

    /// An attach can reset a NIC, so one that joins later is not taken unasked.
    fn check_ports(&self, nics: &[Link]) -> Result<(), Error> {
        let top = Link::named(&self.interface).ok();
        let ports = top.iter().flat_map(nics_under).flatten();
        let is_new = |port: &Link| {
            port.controller.is_some()
                && port.name != self.interface
                && nics.iter().all(|nic| nic.index != port.index)
        };
        ports
            .filter(is_new)
            .take(1)
            .try_for_each(|Link { name, .. }| {
                Err(Error::unavailable(
                    format!("{name} has joined {} since the start", self.interface),
                    "take over with a new process",
                ))
            })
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
        let host = host_addresses().unwrap_or_default();
        match (
            check_addresses(&self.interface, devices, &self.listening, &host),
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
