//! Which NICs get XDP. An attach can take a link down, so not every NIC is taken unasked.

use std::net::{IpAddr, Ipv6Addr};

use super::hook;
use crate::{
    error::{During, Error},
    host::{
        devices::{MAX_NICS, nics_under},
        drivers::Interruption,
        link::{Kind, Link, default_route, host_addresses},
        nic::Nic,
    },
};

const HOW_TO_NAME: &str = "`--iface`, `Builder::interface` or, for the one call, QUICPATH_IFACE";

/// What is known of where peers' packets will arrive.
#[derive(Debug, Clone, Default)]
pub(crate) struct Wish {
    /// If there are any, the rest does not count.
    pub(crate) names: Vec<String>,
    /// The interface that a socket is bound to. The addresses then do not count.
    pub(crate) device: Option<u32>,
    pub(crate) addresses: Vec<IpAddr>,
    /// Whether the link of an address's own NIC, or of the default route's, may go down. That is
    /// so only at the start of a server.
    pub(crate) may_reset: bool,
}

#[derive(Clone, Default)]
pub(crate) struct Choice {
    /// The likeliest first.
    pub(crate) taken: Vec<Link>,
    /// For each of those, why, and the name of the interface that it was taken for.
    pub(crate) reasons: Vec<(Use, String)>,
    /// Clients may use these too.
    pub(crate) left_out: Vec<(Link, LeftOut)>,
    /// The addresses whose clients may arrive on any NIC, even on one that is set up later.
    pub(crate) anywhere: Vec<IpAddr>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum LeftOut {
    WouldReset,
    TooMany,
}

/// How sure it is that clients use an interface.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Use {
    Named,
    /// It has the address, or a default route.
    Implied,
    /// It has some address.
    Possible,
}

impl Wish {
    pub(crate) fn choose(&self) -> Result<Choice, Error> {
        let all = Link::all().during("list the interfaces")?;
        let mut choice = Choice::default();
        let mut interfaces = self.interfaces(&all, &mut choice.anywhere)?;
        interfaces.sort_by_key(|&(likelihood, _)| likelihood);
        for (likelihood, top) in interfaces {
            for nic in nics_under(&top, &all) {
                // The veths of a bridge without a NIC lead to containers, and a tunnel has no XDP.
                let is_nic =
                    nic.is_ethernet && (nic.kind == Kind::Physical || top.kind == Kind::Veth);
                if choice.links().any(|known| known.index == nic.index)
                    || (likelihood == Use::Possible && !is_nic)
                {
                    continue;
                }
                let may_reset =
                    likelihood == Use::Named || (likelihood == Use::Implied && self.may_reset);
                if choice.taken.len() == MAX_NICS {
                    choice.left_out.push((nic, LeftOut::TooMany));
                } else if may_reset || !would_reset(&nic) {
                    choice.taken.push(nic);
                    choice.reasons.push((likelihood, top.name.clone()));
                } else {
                    choice.left_out.push((nic, LeftOut::WouldReset));
                }
            }
        }
        Ok(choice)
    }

    fn interfaces(
        &self,
        all: &[Link],
        anywhere: &mut Vec<IpAddr>,
    ) -> Result<Vec<(Use, Link)>, Error> {
        if !self.names.is_empty() {
            let named = |name: &String| Ok((Use::Named, Link::named(name)?));
            return self.names.iter().map(named).collect();
        }
        let link = |index| all.iter().find(|it| it.index == index).cloned();
        if let Some(index) = self.device {
            return Ok(Vec::from_iter(link(index).map(|it| (Use::Implied, it))));
        }
        let host = host_addresses().during("list the addresses")?;
        let mut found = Vec::new();
        for &given in &self.addresses {
            let ip = given.to_canonical();
            if ip.is_loopback() {
                continue;
            }
            let holders = host.iter().filter(|it| it.ip == ip);
            let holders = Vec::from_iter(holders.filter_map(|it| link(it.interface)));
            if !holders.is_empty() && !holders.iter().any(is_placeholder) {
                found.extend(holders.into_iter().map(|it| (Use::Implied, it)));
                continue;
            }
            anywhere.push(given);
            let has_family = |is_ipv4| is_ipv4 == ip.is_ipv4() || ip == Ipv6Addr::UNSPECIFIED;
            for is_ipv4 in [true, false].into_iter().filter(|&it| has_family(it)) {
                let routed = default_route(is_ipv4).during("look up the default route")?;
                let routed = routed.into_iter().filter_map(link);
                found.extend(
                    routed
                        .filter(|it| it.is_ethernet)
                        .map(|it| (Use::Implied, it)),
                );
            }
            let others =
                (host.iter()).filter(|it| has_family(it.ip.is_ipv4()) && !is_link_local(it.ip));
            found.extend(others.filter_map(|it| Some((Use::Possible, link(it.interface)?))));
        }
        Ok(found)
    }
}

impl Choice {
    pub(crate) fn links(&self) -> impl Iterator<Item = &Link> {
        (self.taken.iter()).chain(self.left_out.iter().map(|(link, _)| link))
    }

    /// For a choice that has taken no NIC.
    pub(crate) fn why_none(&self) -> Error {
        match self.left_out.first() {
            Some((link, reason)) => reason.explain(link),
            None if self.anywhere.is_empty() => Error::unavailable(
                "it listens only on loopback",
                "listen on a wildcard, or on the address of a NIC",
            ),
            None => Error::unavailable(
                "no NIC has an address or a default route",
                format!("name one with {HOW_TO_NAME}"),
            ),
        }
    }
}

impl LeftOut {
    pub(crate) fn explain(self, Link { name, .. }: &Link) -> Error {
        match self {
            Self::WouldReset => Error::unavailable(
                format!("attaching XDP to {name} may take its link down for some seconds"),
                format!("to accept that, name {name} and each other interface with {HOW_TO_NAME}"),
            ),
            Self::TooMany => Error::unavailable(
                format!("{name} comes after {MAX_NICS} others, which is the most"),
                format!("name those that clients use with {HOW_TO_NAME}"),
            ),
        }
    }
}

/// A driver that is not known may. A device without XDP refuses it, and comes to no harm.
fn would_reset(nic: &Link) -> bool {
    matches!(nic.kind, Kind::Physical | Kind::Veth)
        && nic.is_ethernet
        && hook::interruption(nic).is_none_or(|it| it == Interruption::Link)
}

/// A service address behind a balancer is kept on one of these, and arrives on any NIC.
pub(super) fn is_placeholder(link: &Link) -> bool {
    const LOOPBACK: u32 = 1;
    link.index == LOOPBACK || Nic::of(link).driver == "dummy"
}

fn is_link_local(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    }
}
