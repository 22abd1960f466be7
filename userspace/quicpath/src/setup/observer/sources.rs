//! The changes that `quicpath sources` makes, and how they pass to a successor.

use std::{
    collections::BTreeSet,
    fs::File,
    io,
    os::{fd::OwnedFd, unix::fs::FileExt},
};

use ipnet::IpNet;
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};

use crate::{
    bpf::{rules::Rules, sources::Sources},
    error::{During, Error},
};

/// What `quicpath sources` sends to the control socket.
#[derive(Debug, Serialize, Deserialize)]
pub struct Change {
    /// These leave the denied prefixes.
    pub allow: Vec<IpNet>,
    /// These leave the allowed prefixes, even if `allow` has them too.
    pub deny: Vec<IpNet>,
    /// Each must be on a list.
    pub remove: Vec<IpNet>,
}

/// The answer to a [`Change`]: the lists as they are afterwards.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Prefixes {
    /// While there is any, all other sources are shut out.
    pub allow: BTreeSet<IpNet>,
    /// Their packets are dropped.
    pub deny: BTreeSet<IpNet>,
}

impl Prefixes {
    fn new(lists: [Vec<IpNet>; 2]) -> Self {
        let [allow, deny] = lists.map(BTreeSet::from_iter);
        Self { allow, deny }
    }

    fn lists(&self) -> [Vec<IpNet>; 2] {
        [&self.allow, &self.deny].map(|list| list.iter().copied().collect())
    }

    fn after(&self, change: &Change) -> Result<Self, Error> {
        let mut new = self.clone();
        for prefix in &change.remove {
            if !(new.allow.remove(prefix) | new.deny.remove(prefix)) {
                return Err(Error::InvalidSettings(format!(
                    "{prefix} is on neither list; `quicpath sources` shows them"
                )));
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

    fn without(&self, some: &Self) -> Self {
        Self {
            allow: &self.allow - &some.allow,
            deny: &self.deny - &some.deny,
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Difference {
    added: Prefixes,
    removed: Prefixes,
}

impl Difference {
    fn between(before: &Prefixes, after: &Prefixes) -> Self {
        Self {
            added: after.without(before),
            removed: before.without(after),
        }
    }

    fn applied_to(self, lists: &Prefixes) -> Prefixes {
        let mut lists = lists.without(&self.removed);
        lists.allow.extend(self.added.allow);
        lists.deny.extend(self.added.deny);
        lists
    }

    /// From a predecessor's journal.
    fn read(file: &File) -> Result<Self, Error> {
        let action = "read the running server's sources";
        let mut text = vec![0; file.metadata().during(action)?.len() as usize];
        file.read_exact_at(&mut text, 0).during(action)?;
        // What follows it is left from a longer one.
        Self::deserialize(&mut serde_json::Deserializer::from_slice(&text)).map_err(|_| {
            let cause = "the running server's sources are being changed";
            Error::unavailable(cause, "try again")
        })
    }
}

/// A file in memory that tells a successor how the lists differ from those of the settings. The
/// successor applies that difference to its own settings. Only one thread makes changes.
pub(super) struct Journal {
    file: File,
    configured: Prefixes,
    /// The predecessor's file, and the lists that it gave when it was first read.
    inherited: Option<(File, Prefixes)>,
}

impl Journal {
    /// `rules` are those of the settings, and get the changes in the predecessor's journal.
    pub(super) fn open(predecessors: Option<OwnedFd>, rules: &mut Rules) -> Result<Self, Error> {
        let file = memfd_create("sources", MemfdFlags::CLOEXEC).during("make a file in memory")?;
        let mut journal = Self {
            file: file.into(),
            configured: Prefixes::new(rules.lists.clone()),
            inherited: None,
        };
        if let Some(file) = predecessors.map(File::from) {
            let lists = Difference::read(&file)?.applied_to(&journal.configured);
            let [allow, deny] = lists.lists();
            *rules = Rules::new(&allow, &deny)?;
            journal.inherited = Some((file, lists));
        }
        journal.write(&Prefixes::new(rules.lists.clone()))?;
        Ok(journal)
    }

    pub(super) fn descriptor(&self) -> io::Result<OwnedFd> {
        Ok(self.file.try_clone()?.into())
    }

    /// Takes on what the predecessor was told during the takeover, and keeps the program's own changes.
    pub(super) fn catch_up(&mut self, sources: &Sources) -> Result<(), Error> {
        let Some((file, first)) = self.inherited.take() else {
            return Ok(());
        };
        let last = Difference::read(&file)?.applied_to(&self.configured);
        let late = Difference::between(&first, &last);
        (self.update(sources, |current| Ok(late.applied_to(current)))).map(drop)
    }

    /// Returns the lists as they are afterwards.
    pub(super) fn apply(&self, change: &Change, sources: &Sources) -> Result<Prefixes, Error> {
        self.update(sources, |current| current.after(change))
    }

    fn update(
        &self,
        sources: &Sources,
        change: impl FnOnce(&Prefixes) -> Result<Prefixes, Error>,
    ) -> Result<Prefixes, Error> {
        let current = Prefixes::new(sources.lists());
        let new = change(&current)?;
        if new != current {
            let [allow, deny] = new.lists();
            sources.set(&allow, &deny)?;
            let (allowed, denied) = (allow.len(), deny.len());
            tracing::info!("{allowed} prefixes are now allowed, and {denied} denied");
            self.write(&new)?;
        }
        Ok(new)
    }

    fn write(&self, current: &Prefixes) -> Result<(), Error> {
        let text = serde_json::json!(Difference::between(&self.configured, current)).to_string();
        (self.file.write_all_at(text.as_bytes(), 0)).during("note the sources for a successor")
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Weak;

    use super::*;

    /// `1|23` allows 192.0.2.1, and denies 192.0.2.2 and 192.0.2.3.
    fn lists(text: &str) -> [Vec<IpNet>; 2] {
        <[&str; 2]>::from(text.split_once('|').unwrap()).map(|hosts| {
            let prefix = |host| format!("192.0.2.{host}/32").parse().unwrap();
            hosts.chars().map(prefix).collect()
        })
    }

    fn start(configured: &str, predecessor: Option<&Journal>) -> (Journal, Sources) {
        let [allow, deny] = lists(configured);
        let mut rules = Rules::new(&allow, &deny).unwrap();
        let inherited = predecessor.map(|it| it.descriptor().unwrap());
        let journal = Journal::open(inherited, &mut rules).unwrap();
        (journal, Sources::new(rules, Weak::new()))
    }

    fn set((journal, sources): &(Journal, Sources), text: &str) {
        let new = Prefixes::new(lists(text));
        journal.update(sources, |_| Ok(new)).unwrap();
    }

    #[test]
    fn a_change_carries_over_to_its_own_list_only_and_before_any_packet() {
        for (configured, changed, reconfigured, expected) in [
            ("|123", "|234", "|125", "|245"),
            ("1|", "|", "|1", "|1"),
            ("1|1", "1|", "1|1", "1|"),
        ] {
            let old = start(configured, None);
            set(&old, changed);
            assert_eq!(start(reconfigured, Some(&old.0)).1.lists(), lists(expected));
        }
    }

    #[test]
    fn changes_from_before_and_during_a_takeover_reach_the_process_after_next() {
        let old = start("|1", None);
        set(&old, "|12");
        let (mut journal, sources) = start("|1", Some(&old.0));
        set(&old, "|123");
        journal.catch_up(&sources).unwrap();
        assert_eq!(sources.lists(), lists("|123"));
        assert_eq!(start("|4", Some(&journal)).1.lists(), lists("|234"));
    }
}
