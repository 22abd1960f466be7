//! A server's allowed and denied prefixes, whose changes pass to its successor.

use std::{
    fs::File,
    io,
    os::{fd::OwnedFd, unix::fs::FileExt},
    sync::{Mutex, PoisonError},
};

use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};

use crate::{BoxError, Prefixes};

/// A datapath's sources.
pub trait Enforcer: Send + Sync + 'static {
    /// The lists that hold now.
    fn prefixes(&self) -> Prefixes;
    /// Replaces them.
    fn enforce(&self, prefixes: &Prefixes) -> Result<(), BoxError>;
}

/// How a server's lists differ from those of its settings.
#[derive(Default, Serialize, Deserialize)]
struct Difference {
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

    fn applied_to(self, configured: &Prefixes) -> Prefixes {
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

/// A file in memory that says how a server's lists differ from those of its settings.
pub struct Journal(File);

impl From<OwnedFd> for Journal {
    fn from(inherited: OwnedFd) -> Self {
        Self(inherited.into())
    }
}

impl Journal {
    /// Its name among the descriptors of a takeover.
    pub const NAME: &str = "sources";

    /// A successor's own lists, with the changes that were made to this server's.
    pub fn applied_to(&self, configured: &Prefixes) -> io::Result<Prefixes> {
        let mut text = vec![0; self.0.metadata()?.len() as usize];
        self.0.read_exact_at(&mut text, 0)?;
        // What follows it is left from a longer one.
        let difference = Difference::deserialize(&mut serde_json::Deserializer::from_slice(&text))
            .map_err(|_| {
                io::Error::other("the running server's sources are being changed; try again")
            })?;
        Ok(difference.applied_to(configured))
    }

    fn write(&self, difference: &Difference) -> io::Result<()> {
        self.0.write_all_at(&serde_json::to_vec(difference)?, 0)
    }
}

/// Changes a datapath's sources, and keeps the journal.
pub struct Lists {
    configured: Prefixes,
    /// What they were at the start, or after the last catching up, apart from the program's changes.
    inherited: Mutex<Prefixes>,
    /// Held during a change.
    enforcer: Mutex<Box<dyn Enforcer>>,
    journal: Journal,
}

impl Lists {
    /// `configured` are those of the settings.
    pub fn new(configured: Prefixes, enforcer: impl Enforcer) -> io::Result<Self> {
        let journal = Journal::from(memfd_create(Journal::NAME, MemfdFlags::CLOEXEC)?);
        journal.write(&Difference::between(&configured, &enforcer.prefixes()))?;
        Ok(Self {
            configured,
            inherited: enforcer.prefixes().into(),
            enforcer: Mutex::new(Box::new(enforcer)),
            journal,
        })
    }

    /// Takes on what a predecessor was told since the last time, and keeps this program's own changes.
    pub fn catch_up(&self, journal: &Journal) -> Result<(), BoxError> {
        let mut inherited = self
            .inherited
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let latest = journal.applied_to(&self.configured)?;
        self.change(|current| Ok(Difference::between(&inherited, &latest).applied_to(current)))?;
        *inherited = latest;
        Ok(())
    }

    pub(crate) fn journal(&self) -> io::Result<OwnedFd> {
        Ok(self.journal.0.try_clone()?.into())
    }

    /// Returns the lists as they are afterwards.
    pub(crate) fn change(
        &self,
        change: impl FnOnce(&Prefixes) -> Result<Prefixes, BoxError>,
    ) -> Result<Prefixes, BoxError> {
        let enforcer = self.enforcer.lock().unwrap_or_else(PoisonError::into_inner);
        let current = enforcer.prefixes();
        let new = change(&current)?;
        if new != current {
            enforcer.enforce(&new)?;
            tracing::info!(
                "{} prefixes are now allowed, and {} denied",
                new.allow.len(),
                new.deny.len()
            );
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
