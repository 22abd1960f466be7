//! `quicpath sources`, and the server's half of it.

use std::{
    collections::BTreeSet,
    fs::File,
    net::SocketAddr,
    os::{fd::OwnedFd, unix::fs::FileExt},
    sync::{Mutex, PoisonError},
};

use anyhow::{Context, Result, bail};
use ipnet::IpNet;
use quicpath::{Datapath, Sources};
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{control, values::parse_prefix};

pub(crate) const JOURNAL: &str = "sources";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The server's first address [default: the only server in this network namespace]
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,

    #[command(flatten)]
    change: Change,
}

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

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Prefixes {
    allow: BTreeSet<IpNet>,
    deny: BTreeSet<IpNet>,
}

impl Prefixes {
    fn has(&self, prefix: &IpNet) -> bool {
        self.allow.contains(prefix) || self.deny.contains(prefix)
    }

    /// A prefix leaves the other list, and denial wins if the change names it for both.
    fn after(&self, change: &Change) -> Self {
        let mut new = self.clone();
        for prefix in [&change.remove, &change.allow, &change.deny]
            .into_iter()
            .flatten()
        {
            new.allow.remove(prefix);
            new.deny.remove(prefix);
        }
        new.allow.extend(&change.allow);
        new.deny.extend(&change.deny);
        new
    }

    fn since(&self, old: &Self) -> Change {
        let gone = old
            .allow
            .union(&old.deny)
            .filter(|prefix| !self.has(prefix));
        Change {
            allow: self.allow.difference(&old.allow).copied().collect(),
            deny: self.deny.difference(&old.deny).copied().collect(),
            remove: gone.copied().collect(),
        }
    }
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let Prefixes { allow, deny } =
        serde_json::from_value(control::ask(args.listen, Some(&args.change))?)?;
    let lines = [("allow", allow), ("deny", deny)].map(|(verb, list)| {
        String::from_iter(list.iter().map(|prefix| format!("{verb} {prefix}\n")))
    });
    crate::print(&lines.concat())
}

/// A server's lists: those of its settings, and what has been changed since.
pub(crate) struct Lists {
    configured: Prefixes,
    current: Mutex<Prefixes>,
    sources: Sources,
    /// In memory. It has the difference between the two, for a successor.
    journal: File,
}

impl Lists {
    pub(crate) fn new(
        allow: &[IpNet],
        deny: &[IpNet],
        datapath: &mut Datapath,
        inherited: Option<OwnedFd>,
    ) -> Result<Self> {
        let [allow, deny] = [allow, deny].map(|list| list.iter().copied().collect());
        let configured = Prefixes { allow, deny };
        let lists = Self {
            current: configured.clone().into(),
            configured,
            sources: datapath.sources(),
            journal: memfd_create(JOURNAL, MemfdFlags::CLOEXEC)?.into(),
        };
        datapath.bequeath(JOURNAL, lists.journal.try_clone()?.into());
        if let Some(journal) = inherited {
            (lists.replay(&journal.into()))
                .context("cannot keep the changes made with `quicpath sources`; undo them")?;
        }
        Ok(lists)
    }

    /// Returns the lists as they are afterwards.
    pub(crate) fn apply(&self, change: &Change) -> Result<Value> {
        let mut current = self.current.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(prefix) = change.remove.iter().find(|prefix| !current.has(prefix)) {
            bail!("{prefix} is on neither list; `quicpath sources` shows them");
        }
        let new = current.after(change);
        if new != *current {
            let [allow, deny] = [&new.allow, &new.deny].map(|list| Vec::from_iter(list.clone()));
            self.sources.set(&allow, &deny)?;
            tracing::info!(
                "{} prefixes are now allowed, and {} denied",
                allow.len(),
                deny.len()
            );
            *current = new;
            let difference = serde_json::to_vec(&current.since(&self.configured))?;
            self.journal.write_all_at(&difference, 0)?;
            self.journal.set_len(difference.len() as u64)?;
        }
        Ok(json!(*current))
    }

    fn replay(&self, journal: &File) -> Result<()> {
        let mut text = vec![0; journal.metadata()?.len() as usize];
        journal.read_exact_at(&mut text, 0)?;
        if !text.is_empty() {
            let mut change: Change = serde_json::from_slice(&text)?;
            change.remove.retain(|prefix| self.configured.has(prefix));
            self.apply(&change)?;
        }
        Ok(())
    }
}
