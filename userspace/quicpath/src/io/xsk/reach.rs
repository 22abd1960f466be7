//! Keeps the fallbacks true about whether clients' packets can reach the XDP program at all.

use std::{
    net::IpAddr,
    time::{Duration, Instant},
};

use super::interface::{check_addresses, check_bridge, check_vlan_tags};
use crate::{
    error::Error,
    fallback::{Extent, FallbackKind, Fallbacks},
    host::{link::Link, lookup::HostAddress, nic::Nic},
};

const INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Reach {
    listening: Vec<IpAddr>,
    fallbacks: Fallbacks,
    /// `None` while the interface is gone.
    link: Option<Link>,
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
    pub(super) fn new(listening: Vec<IpAddr>, fallbacks: Fallbacks) -> Self {
        Self {
            listening,
            fallbacks,
            link: None,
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
    pub(super) fn look(&mut self, link: Option<&Link>, count: impl FnOnce() -> u64) {
        self.link = link.cloned();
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

    /// After any change to the interface, its bridge or the host's addresses.
    pub(super) fn review(&mut self, host: &[HostAddress], count: impl FnOnce() -> u64) {
        use FallbackKind::{Bridge, Interface, VlanTags};

        let Some(link) = self.link.clone() else {
            self.addresses = Addresses::Reachable;
            for kind in [Bridge, Interface, VlanTags] {
                self.fallbacks.clear(kind);
            }
            return;
        };
        let consequence = "kernel sockets carry the bridge's traffic";
        let bridge = check_bridge(&link);
        // A port's VLAN devices get their frames before the bridge does.
        let extent = if bridge.is_ok() || link.has_vlans() {
            Extent::Part
        } else {
            Extent::AllTraffic
        };
        (self.fallbacks).follow(Bridge, consequence, extent, bridge);
        let tags = check_vlan_tags(&link, &Nic::named(&link.name));
        (self.fallbacks).follow(VlanTags, "not telling VLANs apart", Extent::Part, tags);

        let (extent, verdict) = self.judge(&link, host, count);
        let consequence = match extent {
            Extent::AllTraffic => "no client reaches AF_XDP",
            Extent::Part => "some clients do not reach AF_XDP",
        };
        (self.fallbacks).follow(Interface, consequence, extent, verdict);
    }

    fn judge(
        &mut self,
        link: &Link,
        host: &[HostAddress],
        count: impl FnOnce() -> u64,
    ) -> (Extent, Result<(), Error>) {
        let before = std::mem::replace(&mut self.addresses, Addresses::Reachable);
        let name = &link.name;
        if !link.is_up {
            let remedy = format!("run `ip link set {name} up`");
            let cause = Error::unavailable(format!("{name} is down"), remedy);
            return (Extent::AllTraffic, Err(cause));
        }
        match (check_addresses(link, &self.listening, host), before) {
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
