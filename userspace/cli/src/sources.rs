//! `quicpath sources`.

use std::net::SocketAddr;

use anyhow::Result;

use crate::{
    control,
    prefixes::{Change, Prefixes},
};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The server's first address [default: the only server in this network namespace]
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,

    #[command(flatten)]
    change: Change,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let Prefixes { allow, deny } =
        serde_json::from_value(control::ask(args.listen, Some(&args.change))?)?;
    let lines = [("allow", allow), ("deny", deny)].map(|(verb, list)| {
        String::from_iter(list.iter().map(|prefix| format!("{verb} {prefix}\n")))
    });
    crate::print(&lines.concat())
}
