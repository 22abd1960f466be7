//! `quicpath sources`, and the server's half of it.

use std::{
    collections::BTreeSet,
    net::SocketAddr,
    sync::{Mutex, PoisonError},
};

use anyhow::{Result, ensure};
use ipnet::IpNet;
use quicpath::Sources;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{control, values::parse_prefix};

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

#[derive(Clone, Serialize, Deserialize)]
struct Prefixes {
    allow: BTreeSet<IpNet>,
    deny: BTreeSet<IpNet>,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let Prefixes { allow, deny } =
        serde_json::from_value(control::ask(args.listen, Some(&args.change))?)?;
    let lines = [("allow", allow), ("deny", deny)].map(|(verb, list)| {
        String::from_iter(list.iter().map(|prefix| format!("{verb} {prefix}\n")))
    });
    crate::print(&lines.concat())
}

pub(crate) struct Lists {
    prefixes: Mutex<Prefixes>,
    sources: Sources,
}

impl Lists {
    pub(crate) fn new(allow: &[IpNet], deny: &[IpNet], sources: Sources) -> Self {
        let [allow, deny] = [allow, deny].map(|list| list.iter().copied().collect());
        Self {
            prefixes: Prefixes { allow, deny }.into(),
            sources,
        }
    }

    /// Returns the lists as they are afterwards. A prefix is on the one that named it last.
    pub(crate) fn apply(&self, change: Change) -> Result<Value> {
        let mut current = self.prefixes.lock().unwrap_or_else(PoisonError::into_inner);
        let mut new = current.clone();
        for prefix in &change.remove {
            let was_listed = new.allow.remove(prefix) | new.deny.remove(prefix);
            ensure!(
                was_listed,
                "{prefix} is on neither list; `quicpath sources` shows them"
            );
        }
        change
            .allow
            .iter()
            .for_each(|prefix| _ = (new.allow.insert(*prefix), new.deny.remove(prefix)));
        change
            .deny
            .iter()
            .for_each(|prefix| _ = (new.deny.insert(*prefix), new.allow.remove(prefix)));
        if (&new.allow, &new.deny) != (&current.allow, &current.deny) {
            self.sources.set(
                &Vec::from_iter(new.allow.clone()),
                &Vec::from_iter(new.deny.clone()),
            )?;
            tracing::info!(
                "{} prefixes are now allowed, and {} denied",
                new.allow.len(),
                new.deny.len()
            );
            *current = new;
        }
        Ok(json!(*current))
    }
}
