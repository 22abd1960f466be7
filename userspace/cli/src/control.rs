//! The Unix socket on which a server tells its counters and takes changes to its sources, as JSON.
//!
//! Its name is abstract, so it belongs to the network namespace, as the port does, and no file is
//! left behind. Anyone in the namespace may read the counters, as with `/proc/net/snmp`. The
//! sources are for root and the serving user.

use std::{
    fs,
    io::{self, Read},
    net::{Shutdown, SocketAddr},
    os::{linux::net::SocketAddrExt, unix::net},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
};

use crate::{lists::Lists, prefixes::Change, status::Status};

const NAME_PREFIX: &str = "quicpath/";
const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_MESSAGE_LEN: u64 = 16 << 20;

/// A client that sends nothing gets the counters.
pub(crate) async fn answer(
    mut client: UnixStream,
    status: Arc<Status>,
    lists: Arc<Lists>,
) -> Result<()> {
    let own = rustix::process::geteuid().as_raw();
    let is_trusted = [0, own].contains(&client.peer_cred()?.uid());
    let mut request = Vec::new();
    (&mut client)
        .take(if is_trusted { MAX_MESSAGE_LEN } else { 4096 })
        .read_to_end(&mut request)
        .await?;
    let reply = if request.is_empty() {
        status.report()
    } else if is_trusted {
        serde_json::from_slice(&request)
            .map_err(Into::into)
            .and_then(|change| Ok(json!(lists.change(|current| current.after(&change))?)))
    } else {
        Err(anyhow!("the sources are for root and user {own}; use sudo"))
    };
    let reply = reply.unwrap_or_else(|error| json!({ "error": error.to_string() }));
    Ok(client.write_all(reply.to_string().as_bytes()).await?)
}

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
        [] => bail!("no server runs in this network namespace; start one with `quicpath serve`"),
        _ => bail!("several servers run here; choose one of {servers:?} with --listen"),
    }
}

pub(crate) fn name(address: SocketAddr) -> io::Result<net::SocketAddr> {
    net::SocketAddr::from_abstract_name(format!("{NAME_PREFIX}{address}"))
}
