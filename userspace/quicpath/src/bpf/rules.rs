//! Allowed and denied prefixes, and how a source is matched against them.

use std::{
    collections::{BTreeMap, HashMap},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use ipnet::IpNet;

use crate::error::Error;

pub(super) const MAX_RULES: usize = 65_536;

/// Whether each prefix is allowed. IPv4 is mapped into IPv6.
#[derive(Default, Clone)]
pub(crate) struct Rules {
    by_length: BTreeMap<u8, HashMap<u128, bool>>,
    /// The allowed and the denied prefixes, as they were given.
    pub(crate) lists: [Vec<IpNet>; 2],
}

impl Rules {
    pub(crate) fn new(allow: &[IpNet], deny: &[IpNet]) -> Result<Self, Error> {
        let mut rules = Self::default();
        match allow.len() + deny.len() {
            0 => return Ok(rules),
            count if count > MAX_RULES => {
                return Err(Error::InvalidSettings(format!(
                    "{count} prefixes are too many; merge them into {MAX_RULES} or fewer"
                )));
            }
            _ => {}
        }
        rules.lists = [allow.into(), deny.into()];
        // IPv4 has a default of its own, so that ::/0 does not cover it.
        let defaults: [IpAddr; 2] = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
        let defaults = defaults.map(|ip| IpNet::new_assert(ip, 0));
        for (prefixes, verdict) in [
            (&defaults[..], allow.is_empty()),
            (allow, true),
            (deny, false),
        ] {
            for prefix in prefixes {
                let len = prefix.prefix_len() + (128 - prefix.max_prefix_len());
                rules
                    .by_length
                    .entry(len)
                    .or_default()
                    .insert(bits(prefix.network()), verdict);
            }
        }
        Ok(rules)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.by_length.is_empty()
    }

    pub(crate) fn admits(&self, source: IpAddr) -> bool {
        let network = |len: u8| bits(source) & u128::MAX.unbounded_shl((128 - len).into());
        (self.by_length.iter().rev())
            .find_map(|(&len, prefixes)| prefixes.get(&network(len)).copied())
            .unwrap_or(true)
    }

    /// Each prefix's length, first address and verdict.
    pub(crate) fn entries(&self) -> impl Iterator<Item = (u8, u128, bool)> {
        (self.by_length.iter()).flat_map(|(&len, prefixes)| {
            prefixes
                .iter()
                .map(move |(&bits, &verdict)| (len, bits, verdict))
        })
    }
}

fn bits(ip: IpAddr) -> u128 {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().to_bits(),
        IpAddr::V6(ip) => ip.to_bits(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_prefix_decides_and_families_stay_apart() {
        let list =
            |text: &str| Vec::from_iter(text.split_whitespace().map(|net| net.parse().unwrap()));
        let sources = [
            "10.1.2.3",
            "::ffff:10.1.2.3",
            "10.2.0.1",
            "192.0.2.1",
            "2001:db8::1",
        ];
        for (allow, deny, admitted) in [
            ("", "", [1, 1, 1, 1, 1]),
            ("", "10.1.9.9/16", [0, 0, 1, 1, 1]),
            ("10.0.0.0/8", "10.1.2.3/32", [0, 0, 1, 0, 0]),
            ("10.1.0.0/16 0.0.0.0/0", "10.0.0.0/8", [1, 1, 0, 1, 0]),
            ("10.0.0.0/8", "10.0.0.0/8", [0, 0, 0, 0, 0]),
            ("", "::/0", [1, 1, 1, 1, 0]),
            ("::/0", "", [0, 0, 0, 0, 1]),
        ] {
            let rules = Rules::new(&list(allow), &list(deny)).unwrap();
            let verdicts = sources.map(|ip| u8::from(rules.admits(ip.parse().unwrap())));
            assert_eq!(verdicts, admitted, "allow {allow}, deny {deny}");
        }
    }
}
