//! Asks a running server through its control socket, and `quicpath sources`, which does no more.

use std::{
    io::{self, Read},
    net::{Shutdown, SocketAddr},
    os::unix::net::UnixStream,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use ipnet::IpNet;
use quicpath::observe::{Change, Prefixes};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::values::{parse_listen_address, parse_prefix};

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REPLY_LEN: u64 = 16 << 20;

#[derive(clap::Args)]
pub(crate) struct Server {
    /// The server's first address [default: the only server in this network namespace]
    ///
    /// Only a process of root, of you, or of the user who opened that UDP port counts as the server,
    /// so no other user can answer in its place.
    #[arg(long, value_name = "ADDR", value_parser = parse_listen_address)]
    listen: Option<SocketAddr>,
}

impl Server {
    /// Without a change, the reply is the counters.
    pub(crate) fn ask<T: DeserializeOwned>(&self, change: Option<&Change>) -> Result<T> {
        let (address, server) = self.call()?;
        server.set_read_timeout(Some(TIMEOUT))?;
        server.set_write_timeout(Some(TIMEOUT))?;
        if let Some(change) = change {
            // If the server has stopped reading, its answer says why.
            let _ = serde_json::to_writer(io::BufWriter::new(&server), change);
        }
        let _ = server.shutdown(Shutdown::Write);
        let reply = io::BufReader::new(server.take(MAX_REPLY_LEN));
        let mut values = serde_json::Deserializer::from_reader(reply).into_iter::<Value>();
        let reply = (values.next().and_then(Result::ok))
            .with_context(|| format!("the server on {address} did not answer; look at its log"))?;
        if let Some(error) = reply["error"].as_str() {
            bail!("{}", error.replace(char::is_control, " "));
        }
        serde_json::from_value(reply).ok().with_context(|| {
            format!("cannot read the answer of the server on {address}; ask with its own release")
        })
    }

    fn call(&self) -> Result<(SocketAddr, UnixStream)> {
        let mut servers = quicpath::call_servers(self.listen).context("cannot call the server")?;
        if servers.len() > 1 {
            let addresses = Vec::from_iter(servers.iter().map(|server| server.0));
            bail!("several servers run here; choose one of {addresses:?} with --listen");
        }
        servers.pop().with_context(|| match self.listen {
            Some(address) => format!(
                "no server has {address} as its first address, or its socket is not of the user who opened that port; give the address in its `ready` line, or ask as the serving user"
            ),
            None => "no server runs in this network namespace, or none that can be observed by this user; start one with `quicpath serve`, or give your own program `Builder::observe`".into(),
        })
    }
}

#[derive(clap::Args)]
pub(crate) struct SourcesArgs {
    #[command(flatten)]
    server: Server,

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

pub(crate) fn sources(args: SourcesArgs) -> Result<()> {
    let change = Change {
        allow: args.allow,
        deny: args.deny,
        remove: args.remove,
    };
    let Prefixes { allow, deny } = args.server.ask(Some(&change))?;
    let allowed = allow.iter().map(|prefix| format!("allow {prefix}\n"));
    let denied = deny.iter().map(|prefix| format!("deny {prefix}\n"));
    crate::print(&String::from_iter(allowed.chain(denied)))
}
