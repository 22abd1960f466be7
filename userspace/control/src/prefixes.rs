//! The lists of allowed and denied prefixes, and a change to them.

use std::collections::BTreeSet;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::BoxError;

/// What `quicpath sources` sends.
#[derive(Serialize, Deserialize)]
#[allow(missing_docs, reason = "they are the command's flags")]
pub struct Change {
    pub allow: Vec<IpNet>,
    pub deny: Vec<IpNet>,
    pub remove: Vec<IpNet>,
}

/// What a server answers.
#[derive(Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "they are the command's flags")]
pub struct Prefixes {
    pub allow: BTreeSet<IpNet>,
    pub deny: BTreeSet<IpNet>,
}

impl Prefixes {
    /// A prefix leaves the other list, and denial wins if the change names it for both.
    pub(crate) fn after(&self, change: &Change) -> Result<Self, BoxError> {
        let mut new = self.clone();
        for prefix in &change.remove {
            if !(new.allow.remove(prefix) | new.deny.remove(prefix)) {
                return Err(
                    format!("{prefix} is on neither list; `quicpath sources` shows them").into(),
                );
            }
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
