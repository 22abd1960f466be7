//! Asks a running server through its control socket.

use std::{
    fs,
    io::{self, Read},
    net::{Shutdown, SocketAddr},
    os::unix::net,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use quicpath_control::{Change, MAX_MESSAGE_LEN, NAME_PREFIX, name};
use serde_json::Value;

const TIMEOUT: Duration = Duration::from_secs(5);

/// Asks the server on `address`, or else the only one in this network namespace.
pub(crate) fn ask(address: Option<SocketAddr>, change: Option<&Change>) -> Result<Value> {
    let address = address.map_or_else(only_server, Ok)?;
    let server = net::UnixStream::connect_addr(&name(address)?)
        .ok()
        .with_context(|| {
            format!(
                "no server has {address} as its first address; give the one in its `ready` line"
            )
        })?;
    server.set_read_timeout(Some(TIMEOUT))?;
    server.set_write_timeout(Some(TIMEOUT))?;
    if let Some(change) = change {
        // If the server has stopped reading, its answer says why.
        let _ = serde_json::to_writer(io::BufWriter::new(&server), change);
    }
    let _ = server.shutdown(Shutdown::Write);
    let mut replies =
        serde_json::Deserializer::from_reader(io::BufReader::new(server.take(MAX_MESSAGE_LEN)))
            .into_iter::<Value>();
    let reply = (replies.next().and_then(Result::ok))
        .with_context(|| format!("the server on {address} did not answer; look at its log"))?;
    match reply["error"].as_str() {
        Some(error) => bail!("{}", error.replace(char::is_control, " ")),
        None => Ok(reply),
    }
}

fn only_server() -> Result<SocketAddr> {
    let sockets = fs::read("/proc/self/net/unix").context("cannot list Unix sockets")?;
    let mut servers: Vec<SocketAddr> = (String::from_utf8_lossy(&sockets).lines())
        .filter_map(|row| {
            row.split_once(" @")?
                .1
                .strip_prefix(NAME_PREFIX)?
                .parse()
                .ok()
        })
        .collect();
    servers.sort();
    servers.dedup();
    match servers[..] {
        [only] => Ok(only),
        [] => bail!(
            "no server runs in this network namespace, or none that can be observed; start one with `quicpath serve`, or give your own program `Builder::observe`"
        ),
        _ => bail!("several servers run here; choose one of {servers:?} with --listen"),
    }
}
