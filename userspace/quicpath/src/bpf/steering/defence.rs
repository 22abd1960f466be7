//! Tells the socket filter what to drop.

use std::{collections::HashMap, num::NonZeroU32};

use aya::maps::lpm_trie::{Key, LpmTrie};

use super::Steering;
use crate::{
    bpf::rules::{Defence, Rules},
    error::Error,
};

impl Steering {
    pub(crate) fn defend(&self, defence: &Defence) -> Result<(), Error> {
        self.shed_above(defence.junk_rate)?;
        self.set_rules(&defence.rules)
    }

    /// The rate is for each worker and kind of junk.
    pub(crate) fn shed_above(&self, rate: Option<NonZeroU32>) -> Result<(), Error> {
        let workers = u64::from(self.topology.workers);
        let interval = |rate: NonZeroU32| {
            1_000_000_000u64
                .div_ceil(u64::from(rate.get()) * workers)
                .max(8)
        };
        self.configure(|config| config.junk_interval = rate.map_or(0, interval))
    }

    /// Changes that shut sources out come first.
    pub(crate) fn set_rules(&self, rules: &Rules) -> Result<(), Error> {
        type Prefix = (u32, [u8; 16]);
        let wanted: HashMap<Prefix, u32> = (rules.entries())
            .map(|(len, bits, is_allowed)| ((len.into(), bits.to_be_bytes()), is_allowed.into()))
            .collect();
        self.with_map("qp_sources", |map| {
            let mut map = LpmTrie::<_, [u8; 16], u32>::try_from(map)?;
            let present = map
                .iter()
                .map(|entry| entry.map(|(key, verdict)| ((key.prefix_len(), key.data()), verdict)));
            let present: HashMap<Prefix, u32> = present.collect::<Result<_, _>>()?;
            let stale = |verdict| {
                (present.iter())
                    .filter(|(prefix, _)| !wanted.contains_key(prefix))
                    .filter(move |(_, own)| **own == verdict)
            };
            let new = |verdict| {
                (wanted.iter())
                    .filter(|(prefix, own)| present.get(prefix) != Some(own))
                    .filter(move |(_, own)| **own == verdict)
            };
            for (added, removed) in [(0, 1), (1, 0)] {
                for (&(len, bits), _) in new(added) {
                    map.insert(&Key::new(len, bits), added, 0)?;
                }
                for (&(len, bits), _) in stale(removed) {
                    map.remove(&Key::new(len, bits))?;
                }
            }
            Ok(())
        })?;
        self.configure(|config| config.has_rules = (!rules.is_empty()).into())
    }
}
