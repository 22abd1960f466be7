//! The Unix socket on which a server tells its counters, as JSON.
//!
//! Its name is abstract, so it belongs to the network namespace, as the port does, and no file is
//! left behind. Anyone in the namespace may read it, as with `/proc/net/snmp`. It takes no input.

use std::{
    fs,
    io::{self, Read, Write},
    net::SocketAddr,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{self, UnixListener, UnixStream},
    },
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use quicpath::{Datapath, Monitor};
use serde_json::{Value, json};

const NAME_PREFIX: &str = "quicpath/";
const PATIENCE: Duration = Duration::from_secs(2);
const MAX_REPORT_LEN: u64 = 16 << 20;

/// How many connections each worker has accepted, which the datapath cannot know.
#[derive(Clone)]
pub(crate) struct Accepted(Arc<[AtomicU64]>);

impl Accepted {
    pub(crate) fn count(&self, worker: usize) {
        self.0[worker].fetch_add(1, Relaxed);
    }
}

/// Answers on a thread of its own, under the datapath's first address.
pub(crate) fn listen(datapath: &Datapath) -> Accepted {
    let head = json!({
        "backend": datapath.backend().to_string(),
        "zero_copy": datapath.is_zero_copy(),
        "listen": datapath.local_addrs(),
    });
    let accepted = Accepted((0..datapath.workers()).map(|_| 0.into()).collect());
    let (monitor, counts) = (datapath.monitor(), accepted.clone());
    let started = name(datapath.local_addrs()[0])
        .and_then(|name| UnixListener::bind_addr(&name))
        .and_then(|listener| {
            thread::Builder::new()
                .name("quicpath-stats".into())
                .spawn(move || {
                    for client in listener.incoming() {
                        if let Err(error) = answer(client, head.clone(), &monitor, &counts) {
                            tracing::debug!("cannot report counters: {error}");
                            // Out of descriptors, `accept` fails again at once.
                            thread::sleep(Duration::from_millis(100));
                        }
                    }
                })
        });
    if let Err(error) = started {
        tracing::warn!(
            "`quicpath stats` will not work: {error}; `ss -xlp` shows who has the socket"
        );
    }
    accepted
}

fn answer(
    client: io::Result<UnixStream>,
    mut report: Value,
    monitor: &Monitor,
    accepted: &Accepted,
) -> Result<()> {
    if let (Some(report), Value::Object(stats)) = (report.as_object_mut(), json!(monitor.stats()?))
    {
        report.extend(stats);
    }
    for (worker, count) in accepted.0.iter().enumerate() {
        report["workers"][worker]["connections_accepted"] = count.load(Relaxed).into();
    }
    let mut client = client?;
    client.set_write_timeout(Some(PATIENCE))?;
    Ok(client.write_all(report.to_string().as_bytes())?)
}

/// Asks the server on `address`, or else the only one in this network namespace.
pub(crate) fn ask(address: Option<SocketAddr>) -> Result<Value> {
    let address = address.map_or_else(only_server, Ok)?;
    let server = UnixStream::connect_addr(&name(address)?)
        .ok()
        .with_context(|| {
            format!(
                "no server has {address} as its first address; give the one in its `ready` line"
            )
        })?;
    server.set_read_timeout(Some(PATIENCE))?;
    serde_json::from_reader(io::BufReader::new(server.take(MAX_REPORT_LEN))).map_err(|error| {
        anyhow::anyhow!("the server on {address} did not answer: {error}; look at its log")
    })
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

fn name(address: SocketAddr) -> io::Result<net::SocketAddr> {
    net::SocketAddr::from_abstract_name(format!("{NAME_PREFIX}{address}"))
}
