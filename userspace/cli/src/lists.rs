//! A server's allowed and denied prefixes, whose changes pass to its successor.

use std::{
    fs::File,
    os::unix::fs::FileExt,
    sync::{Mutex, PoisonError},
};

use anyhow::{Context, Result};
use quicpath::{Datapath, Predecessor, Sources};
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};

use crate::prefixes::Prefixes;

const JOURNAL: &str = "sources";

/// How a server's lists differ from those of its settings.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Difference {
    added: Prefixes,
    removed: Prefixes,
}

impl Difference {
    fn between(configured: &Prefixes, current: &Prefixes) -> Self {
        Self {
            added: without(current, configured),
            removed: without(configured, current),
        }
    }

    pub(crate) fn applied_to(self, configured: &Prefixes) -> Prefixes {
        let mut lists = without(configured, &self.removed);
        lists.allow.extend(self.added.allow);
        lists.deny.extend(self.added.deny);
        lists
    }
}

fn without(all: &Prefixes, some: &Prefixes) -> Prefixes {
    Prefixes {
        allow: &all.allow - &some.allow,
        deny: &all.deny - &some.deny,
    }
}

/// A file in memory with a server's latest [`Difference`].
pub(crate) struct Journal(File);

impl Journal {
    pub(crate) fn of(predecessor: &mut Predecessor) -> Option<Self> {
        Some(Self(predecessor.descriptor(JOURNAL)?.into()))
    }

    pub(crate) fn read(&self) -> Result<Difference> {
        let mut text = vec![0; self.0.metadata()?.len() as usize];
        self.0.read_exact_at(&mut text, 0)?;
        // What follows it is left from a longer one.
        Difference::deserialize(&mut serde_json::Deserializer::from_slice(&text))
            .context("the running server's sources are being changed; try again")
    }

    fn write(&self, difference: &Difference) -> Result<()> {
        Ok(self.0.write_all_at(&serde_json::to_vec(difference)?, 0)?)
    }
}

pub(crate) struct Lists {
    configured: Prefixes,
    current: Mutex<Prefixes>,
    sources: Sources,
    journal: Journal,
}

impl Lists {
    /// The datapath has the `current` ones.
    pub(crate) fn new(
        configured: Prefixes,
        current: Prefixes,
        datapath: &mut Datapath,
    ) -> Result<Self> {
        let journal = Journal(memfd_create(JOURNAL, MemfdFlags::CLOEXEC)?.into());
        journal.write(&Difference::between(&configured, &current))?;
        datapath.bequeath(JOURNAL, journal.0.try_clone()?.into());
        Ok(Self {
            configured,
            current: current.into(),
            sources: datapath.sources(),
            journal,
        })
    }

    /// Takes on what a predecessor was told during the takeover.
    pub(crate) fn catch_up(&self, journal: &Journal) -> Result<()> {
        self.change(|_| Ok(journal.read()?.applied_to(&self.configured)))
            .map(drop)
    }

    /// Returns the lists as they are afterwards.
    pub(crate) fn change(
        &self,
        change: impl FnOnce(&Prefixes) -> Result<Prefixes>,
    ) -> Result<Prefixes> {
        let mut current = self.current.lock().unwrap_or_else(PoisonError::into_inner);
        let new = change(&current)?;
        if new != *current {
            let [allow, deny] = [&new.allow, &new.deny].map(|list| Vec::from_iter(list.clone()));
            self.sources.set(&allow, &deny)?;
            tracing::info!(
                "{} prefixes are now allowed, and {} denied",
                allow.len(),
                deny.len()
            );
            current.clone_from(&new);
            (self.journal).write(&Difference::between(&self.configured, &new))?;
        }
        Ok(new)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_carries_over_to_its_own_list_only() {
        let lists = |text: &str| {
            let [allow, deny] = <[&str; 2]>::from(text.split_once('|').unwrap()).map(|hosts| {
                let prefix = |host| format!("192.0.2.{host}/32").parse().unwrap();
                hosts.chars().map(prefix).collect()
            });
            Prefixes { allow, deny }
        };
        for (configured, changed, reconfigured, expected) in [
            ("|123", "|234", "|125", "|245"),
            ("1|", "|", "|1", "|1"),
            ("1|1", "1|", "1|1", "1|"),
        ] {
            let difference = Difference::between(&lists(configured), &lists(changed));
            assert!(difference.applied_to(&lists(reconfigured)) == lists(expected));
        }
    }
}
