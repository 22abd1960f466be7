//! `quicpath sources`.

use std::net::SocketAddr;

use anyhow::Result;
use ipnet::IpNet;
use quicpath_control::{Change, Prefixes};

use crate::{control, values::parse_prefix};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The server's first address [default: the only server in this network namespace]
    #[arg(long, value_name = "ADDR", value_parser = crate::values::parse_listen_address)]
    listen: Option<SocketAddr>,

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

pub(crate) fn run(args: Args) -> Result<()> {
    let Args {
        listen,
        allow,
        deny,
        remove,
    } = args;
    let change = Change {
        allow,
        deny,
        remove,
    };
    let Prefixes { allow, deny } = serde_json::from_value(control::ask(listen, Some(&change))?)?;
    let lines = [("allow", allow), ("deny", deny)].map(|(verb, list)| {
        String::from_iter(list.iter().map(|prefix| format!("{verb} {prefix}\n")))
    });
    crate::print(&lines.concat())
}
