//! `quicpath trial`: does quicpath beat stock quinn on this host, and with which flags?
//!
//! It is a remote control for `quicpath_app::measure`. `server` runs on the host under test, and
//! starts stock quinn and one `mode` at a time, each as a `contender` process. On the second host,
//! the `driver` tells it what to start, in the `protocol`, and runs the `loads`. The `report` turns
//! the samples into a table and a verdict. This file puts both sides on one machine.

mod contender;
mod driver;
mod exchange;
mod host_check;
mod loads;
mod mode;
mod ports;
mod protocol;
mod remote;
mod report;
mod server;
mod survey;

use std::{
    fs::File,
    net::Ipv4Addr,
    os::fd::AsRawFd,
    process::{self, Command},
    thread,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::sched::{CloneFlags, setns, unshare};
use quicpath::ZeroCopy;
use quicpath_app::measure::machine::{allowed_cpus, confine_to};

use protocol::{PATIENCE, Token};
use report::Setting;
use server::{Server, Workers};
use survey::Survey;

/// Not a name that a real interface has, since `/sys` goes on showing the machine's own.
const IFACE: &str = "trial0";
const SERVER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const CLIENT: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);

const WITHOUT_A_COMMAND: &str = "\
Without a command, both sides run on this machine, in a private lab that touches none of its \
interfaces. That takes root, `ip` and `ethtool`; otherwise the trial uses loopback, without AF_XDP.";

#[derive(clap::Args)]
#[command(
    args_conflicts_with_subcommands = true,
    after_help = WITHOUT_A_COMMAND,
    after_long_help = format!("{WITHOUT_A_COMMAND}\n\n{}", report::GUIDE)
)]
pub(crate) struct Args {
    #[command(subcommand)]
    side: Option<Side>,
    #[command(flatten)]
    workers: Workers,
    #[command(flatten)]
    options: driver::Options,
}

#[derive(clap::Subcommand)]
enum Side {
    /// On the host under test: wait for one second host, and offer it stock quinn and each mode
    Serve(server::Args),
    /// On the second host: drive the loads, and print the result
    Drive(driver::Args),
    /// One of the servers that `serve` starts
    #[command(hide = true)]
    Contender,
}

pub(crate) fn run(args: Args) -> Result<()> {
    // Each connection has a socket. If the limit stays too low, opening one says so.
    let _ = quicpath_app::raise_open_file_limit();
    match args.side {
        None => run_both_sides(args.workers.count, &args.options),
        Some(Side::Serve(args)) => server::run(&args),
        Some(Side::Drive(args)) => args.run(),
        Some(Side::Contender) => crate::block_on(contender::run()),
    }
}

fn run_both_sides(workers: u16, options: &driver::Options) -> Result<()> {
    let allowed = allowed_cpus()?;
    let (server_cpus, client_cpus) = match allowed.split_at_checked(workers.into()) {
        Some((first, rest)) if !rest.is_empty() => (first, rest),
        _ if workers == 1 => (&allowed[..], &allowed[..]),
        _ => bail!(
            "this process may use {} CPUs, and the client needs one of them; lower --workers",
            allowed.len()
        ),
    };
    // On a thread of its own, so that a failure leaves this one in the machine's namespace.
    let building = thread::Builder::new().spawn(move || Lab::build(workers))?;
    let built = building.join().map_err(|_| anyhow!("a thread panicked"))?;
    let warn = |error| tracing::warn!("using loopback, where AF_XDP cannot be tried: {error:#}");
    let lab = built.map_err(warn).ok();
    let (setting, ip, iface) = match lab {
        Some(_) => (Setting::Lab, SERVER, Some(IFACE)),
        None => (Setting::Loopback, Ipv4Addr::LOCALHOST, None),
    };

    // Threads and processes inherit the namespace and the CPUs of the thread that starts them.
    lab.iter().try_for_each(|lab| enter(&lab.server))?;
    confine_to(server_cpus)?;
    let mut survey = Survey::of(iface, ZeroCopy::Auto, workers)?;
    for (mode, reason) in &mut survey.offer.obstacles {
        if lab.is_none() && mode.attaches_xdp() {
            *reason = "loopback has no AF_XDP; run as root, with `ip` and `ethtool`".into();
        }
    }
    let (listener, token) = (server::listen((ip, 0).into())?, Token::random()?);
    let address = listener.local_addr()?;
    let server = Server {
        survey,
        token,
        first_udp_port: 0,
        wait: PATIENCE,
        waits_again: false,
        undo_after: PATIENCE,
    };
    let serving = thread::Builder::new().spawn(move || {
        if let Err(error) = crate::block_on(server.run(listener)) {
            tracing::debug!("the server's side ended: {error:#}");
        }
    })?;

    lab.iter().try_for_each(|lab| enter(&lab.client))?;
    confine_to(client_cpus)?;
    let report = driver::run(&[address], token, options, Some(setting));
    // The connection is closed by now, so the server's side ends, and its processes with it.
    let _ = serving.join();
    options.print(&report?)
}

/// Two network namespaces that a veth pair joins. They have no names, so they vanish with this
/// process however it ends.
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
    setns(namespace, CloneFlags::CLONE_NEWNET)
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
