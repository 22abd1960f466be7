//! Asks a running server through its control socket, and `quicpath sources`, which does no more.

use std::{
    io::{self, Read},
    net::{Shutdown, SocketAddr},
    os::unix::net::UnixStream,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use quicpath::{
    Builder, RunningServer,
    observe::{Change, Prefixes},
};
use serde_json::Value;

use crate::values::{parse_listen_address, parse_prefix};

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REPLY_LEN: u64 = 16 << 20;

#[derive(clap::Args)]
pub(crate) struct Server {
    /// The server's first address, or an endpoint's [default: the only server in this network namespace]
    ///
    /// Only a process of root, of you, or of the user who opened that UDP port counts as the server,
    /// so no other user can answer in its place.
    #[arg(long, value_name = "ADDR", value_parser = parse_listen_address)]
    pub(crate) listen: Option<SocketAddr>,
}

/// The report of each server and endpoint with this address, or of all. One that is silent is left
/// out with a warning, unless none answers.
pub(crate) fn reports(address: Option<SocketAddr>) -> Result<Vec<Value>> {
    // Each endpoint takes a descriptor. If the limit stays too low, the call says so.
    let _ = quicpath_app::raise_open_file_limit();
    let servers = call(address)?;
    for (_, server) in &servers {
        let _ = server.shutdown(Shutdown::Write);
    }
    let (deadline, mut reports, mut failures) = (Instant::now() + TIMEOUT, Vec::new(), Vec::new());
    for (address, server) in servers {
        match read_report(address, &server, deadline) {
            Ok(report) => reports.push(report),
            Err(error) => failures.push(error),
        }
    }
    for error in failures {
        if reports.is_empty() {
            return Err(error);
        }
        tracing::warn!("{error}");
    }
    Ok(reports)
}

/// There is at least one.
fn call(address: Option<SocketAddr>) -> Result<Vec<(SocketAddr, UnixStream)>> {
    let servers = quicpath::call_servers(address).context("cannot call the server")?;
    match address {
        _ if !servers.is_empty() => Ok(servers),
        Some(address) => bail!(
            "no server has {address} as its first address, or its socket is not of the user who opened that port; give the address in its `ready` line, or ask as the serving user"
        ),
        None => bail!(
            "no server runs in this network namespace, or none that can be observed by this user; start one with `quicpath serve`, or give your own `Builder` the call `observe`"
        ),
    }
}

/// Anyone can answer for a port of their own, so a report must not pass for another's.
fn read_report(address: SocketAddr, server: &UnixStream, deadline: Instant) -> Result<Value> {
    let mut report = read_answer(address, server, deadline)?;
    ensure!(
        serde_json::from_value(report["listen"][0].clone())
            .is_ok_and(|it: SocketAddr| it == address),
        "the server on {address} answers for another address; stop it"
    );
    report["uid"] = getsockopt(server, PeerCredentials)?.uid().into();
    Ok(report)
}

/// Once the time is up, it reads only what has already come.
struct Until<'a>(&'a UnixStream, Instant);

impl Read for Until<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.1.saturating_duration_since(Instant::now()) {
            Duration::ZERO => self.0.set_nonblocking(true)?,
            left => self.0.set_read_timeout(Some(left))?,
        }
        self.0.read(buffer)
    }
}

fn read_answer(address: SocketAddr, server: &UnixStream, deadline: Instant) -> Result<Value> {
    let reply = io::BufReader::new(Until(server, deadline).take(MAX_REPLY_LEN));
    let mut values = serde_json::Deserializer::from_reader(reply).into_iter::<Value>();
    let reply = (values.next().and_then(Result::ok).filter(Value::is_object))
        .with_context(|| format!("the server on {address} did not answer; look at its log"))?;
    if let Some(error) = reply["error"].as_str() {
        bail!("{}", error.replace(char::is_control, " "));
    }
    Ok(reply)
}

/// Why a start beside the running servers would get no AF_XDP. `None` too if it does not ask for it.
pub(crate) fn why_no_xdp(builder: &Builder) -> Option<String> {
    // A server that is stalled would hold the answer up, so none is asked without need.
    builder.diagnose().ok()?.why_no_xdp?;
    builder.diagnose_beside(&running_servers()).ok()?.why_no_xdp
}

pub(crate) fn running_servers() -> Vec<RunningServer> {
    let server = |report: Value| {
        let list = |name| report.get(name).cloned();
        let backend = report["backend"].as_str()?.replace(char::is_control, " ");
        // An older release tells only of its one interface.
        let only = report["interface"].as_str().filter(|_| backend == "xdp");
        Some(RunningServer {
            pid: report["pid"].as_u64()?.try_into().ok()?,
            listen: serde_json::from_value(list("listen")?).ok()?,
            nics: match list("nics") {
                Some(nics) => serde_json::from_value(nics).ok()?,
                None => Vec::from_iter(only.map(Into::into)),
            },
            backend,
        })
    };
    let reports = reports(None).unwrap_or_default();
    reports.into_iter().filter_map(server).collect()
}

pub(crate) const OF_ANOTHER_RELEASE: &str =
    "cannot read the server's answer; ask with its own release";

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
    let mut servers = call(args.server.listen)?;
    servers.dedup_by_key(|server| server.0);
    let [(address, server)] = &servers[..] else {
        let addresses = Vec::from_iter(servers.iter().map(|server| server.0));
        bail!("several servers run here; choose one of {addresses:?} with --listen");
    };
    server.set_write_timeout(Some(TIMEOUT))?;
    // If the server has stopped reading, its answer says why.
    let _ = serde_json::to_writer(io::BufWriter::new(server), &change);
    let _ = server.shutdown(Shutdown::Write);
    let answer = serde_json::from_value(read_answer(*address, server, Instant::now() + TIMEOUT)?);
    let Prefixes { allow, deny } = answer.ok().context(OF_ANOTHER_RELEASE)?;
    let allowed = allow.iter().map(|prefix| format!("allow {prefix}\n"));
    let denied = deny.iter().map(|prefix| format!("deny {prefix}\n"));
    crate::print(&String::from_iter(allowed.chain(denied)))
}
