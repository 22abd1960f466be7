//! Both sides of a trial on one machine, in two network namespaces that a veth pair joins.
//!
//! The namespaces have no names, so they vanish with this process however it ends.

use std::{
    fs::File,
    net::{Ipv4Addr, SocketAddr},
    os::fd::{AsFd, AsRawFd},
    process::{self, Command},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::value_parser;
use nix::sched::{CloneFlags, setns, unshare};
use quicpath::ZeroCopy;

use super::{
    client::{self, Options},
    control::MOST_WORKERS,
    report::Setting,
    server::{self, Server, cpus},
    token::Token,
};

/// Not a name that a real interface has, since `/sys` goes on showing the machine's own.
const IFACE: &str = "trial0";
const SERVER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const CLIENT: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
#[group(id = "lab")]
pub(super) struct Args {
    /// The cores that each server gets
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=MOST_WORKERS.into()))]
    workers: u16,

    #[command(flatten)]
    options: Options,
}

pub(super) fn run(args: &Args) -> Result<()> {
    let allowed = cpus::allowed()?;
    let (server_cpus, client_cpus) = match allowed.split_at_checked(args.workers.into()) {
        Some((first, rest)) if !rest.is_empty() => (first, rest),
        _ if args.workers == 1 => (&allowed[..], &allowed[..]),
        _ => anyhow::bail!(
            "this process may use {} CPUs, and the client needs one of them; lower --workers",
            allowed.len()
        ),
    };
    let workers = args.workers;
    // On a thread of its own, so that a failure leaves this one in the machine's namespace.
    let built = thread::Builder::new().spawn(move || Lab::build(workers))?;
    let lab = built.join().map_err(|_| anyhow!("a thread panicked"))?;
    let (setting, ip, iface) = match &lab {
        Ok(_) => (Setting::Lab, SERVER, Some(IFACE)),
        Err(error) => {
            tracing::warn!("using loopback, where AF_XDP cannot be tried: {error:#}");
            (Setting::Loopback, Ipv4Addr::LOCALHOST, None)
        }
    };

    // Threads and processes inherit the namespace and the CPUs of the thread that starts them.
    if let Ok(lab) = &lab {
        enter(&lab.server)?;
    }
    cpus::confine_to(server_cpus)?;
    let mut survey = server::survey(iface, ZeroCopy::Auto, workers)?;
    if lab.is_err() {
        for (mode, reason) in &mut survey.offer.obstacles {
            if mode.attaches_xdp() {
                *reason = "loopback has no AF_XDP; run as root, with `ip` and `ethtool`".into();
            }
        }
    }
    let (listener, token) = (server::listen(SocketAddr::from((ip, 0)))?, Token::random()?);
    let address = listener.local_addr()?;
    let server = Server {
        survey,
        token,
        first_udp_port: 0,
        wait: PATIENCE,
        undo_after: PATIENCE,
    };
    let serving = thread::Builder::new().spawn(move || {
        if let Err(error) = crate::block_on(server.run(listener)) {
            tracing::debug!("the server's side ended: {error:#}");
        }
    })?;

    if let Ok(lab) = &lab {
        enter(&lab.client)?;
    }
    cpus::confine_to(client_cpus)?;
    let report = client::drive(&[address], token, &args.options, Some(setting));
    // The connection is closed by now, so the server's side ends, and its processes with it.
    let _ = serving.join();
    args.options.print(&report?)
}

/// Two network namespaces.
struct Lab {
    server: File,
    client: File,
}

impl Lab {
    fn build(queues: u16) -> Result<Self> {
        let lab = Self {
            server: enter_new_namespace()?,
            client: enter_new_namespace()?,
        };
        let end = format!("name {IFACE} numrxqueues {queues} numtxqueues {queues}");
        let there = format!("/proc/{}/fd/{}", process::id(), lab.server.as_raw_fd());
        execute(
            "ip",
            &format!("link add {end} type veth peer {end} netns {there}"),
        )?;
        for (namespace, ip) in [(&lab.server, SERVER), (&lab.client, CLIENT)] {
            enter(namespace)?;
            // As on a cable, frames then cross one by one, and the receiver's GRO joins them again.
            let offloads = "tx-udp-segmentation off tso off tx-gso-list off gro on";
            execute("ethtool", &format!("-K {IFACE} {offloads}"))?;
            execute("ip", &format!("address add {ip}/24 dev {IFACE}"))?;
            execute("ip", &format!("link set {IFACE} up"))?;
        }
        Ok(lab)
    }
}

fn enter_new_namespace() -> Result<File> {
    unshare(CloneFlags::CLONE_NEWNET)
        .map_err(|error| anyhow!("cannot make a network namespace: {error}; run as root"))?;
    File::open("/proc/thread-self/ns/net").context("cannot open a network namespace; mount /proc")
}

fn enter(namespace: &File) -> Result<()> {
    setns(namespace.as_fd(), CloneFlags::CLONE_NEWNET)
        .map_err(|error| anyhow!("cannot enter the lab: {error}; run as root"))
}

fn execute(program: &str, words: &str) -> Result<()> {
    let output = (Command::new(program).args(words.split(' ')).output()).map_err(|error| {
        anyhow!("cannot run `{program}`: {error}; install iproute2 and ethtool")
    })?;
    ensure!(
        output.status.success(),
        "`{program} {words}` failed: {}; use a kernel with veth, or a second host",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(())
}
