//! Asks a running server through its control socket.

use std::{
    io::{self, Read},
    net::{Shutdown, SocketAddr},
    os::unix::net::UnixStream,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use quicpath_control::{Change, MAX_MESSAGE_LEN};
use serde_json::Value;

const TIMEOUT: Duration = Duration::from_secs(5);

/// Asks the server on `address`, or else the only one in this network namespace.
pub(crate) fn ask(address: Option<SocketAddr>, change: Option<&Change>) -> Result<Value> {
    let (address, server) = only_server(address)?;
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

fn only_server(address: Option<SocketAddr>) -> Result<(SocketAddr, UnixStream)> {
    let mut servers = quicpath::call_servers(address).context("cannot call the server")?;
    if servers.len() > 1 {
        let addresses = Vec::from_iter(servers.iter().map(|server| server.0));
        bail!("several servers run here; choose one of {addresses:?} with --listen");
    }
    servers.pop().with_context(|| match address {
        Some(address) => format!(
            "no server has {address} as its first address, or its socket is not of the user who opened that port; give the address in its `ready` line, or ask as the serving user"
        ),
        None => "no server runs in this network namespace, or none that can be observed by this user; start one with `quicpath serve`, or give your own program `Builder::observe`".into(),
    })
}
