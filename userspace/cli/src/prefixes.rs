//! The lists of allowed and denied prefixes, and a change to them.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use ipnet::IpNet;
use quicpath::Builder;
use serde::{Deserialize, Serialize};

use crate::values::parse_prefix;

#[derive(clap::Args, Serialize, Deserialize)]
pub(crate) struct Change {
    /// Let these in; while any prefix is allowed, all others are shut out
    #[arg(long, value_name = "PREFIX", num_args = 1.., value_parser = parse_prefix)]
    allow: Vec<IpNet>,

    /// Drop the packets of these
    #[arg(long, value_name = "PREFIX", num_args = 1.., value_parser = parse_prefix)]
    deny: Vec<IpNet>,

    /// Take these off the lists
    #[arg(long, value_name = "PREFIX", num_args = 1.., value_parser = parse_prefix)]
    remove: Vec<IpNet>,
}

#[derive(Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Prefixes {
    pub(crate) allow: BTreeSet<IpNet>,
    pub(crate) deny: BTreeSet<IpNet>,
}

impl Prefixes {
    pub(crate) fn enforced_by(&self, mut builder: Builder) -> Builder {
        for &prefix in &self.allow {
            builder = builder.allow(prefix);
        }
        for &prefix in &self.deny {
            builder = builder.deny(prefix);
        }
        builder
    }

    /// A prefix leaves the other list, and denial wins if the change names it for both.
    pub(crate) fn after(&self, change: &Change) -> Result<Self> {
        let mut new = self.clone();
        for prefix in &change.remove {
            ensure!(
                new.allow.remove(prefix) | new.deny.remove(prefix),
                "{prefix} is on neither list; `quicpath sources` shows them"
            );
        }
        for prefix in change.allow.iter().chain(&change.deny) {
            new.allow.remove(prefix);
            new.deny.remove(prefix);
        }
        new.allow.extend(&change.allow);
        new.deny.extend(&change.deny);
        Ok(new)
    }
}
