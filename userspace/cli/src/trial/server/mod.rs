//! `quicpath trial serve`: the side of the host under test.

mod child;
pub(super) mod contender;
pub(super) mod cpus;
mod session;
mod survey;

use std::{
    io::{self, BufRead, IsTerminal, Read, Write},
    net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener},
    time::Duration,
};

use anyhow::{Result, anyhow, bail, ensure};
use clap::value_parser;
use nix::ifaddrs::getifaddrs;
use rustix::process::Signal;
use tokio::{
    signal::unix::{SignalKind, signal},
    time::timeout,
};

use super::{
    DEFAULT_PORT,
    control::{self, HEARTBEAT, MOST_WORKERS},
    socket::with_port,
    token::Token,
};
use crate::{backend_flags::ZeroCopy, dial::parse_time};
use survey::Survey;
pub(super) use survey::{boot_id, survey};

/// For stock quinn, the mode being tried, and the check of the host's own traffic.
const UDP_PORTS: u16 = 3;
const LONGEST_TRIAL: Duration = Duration::from_secs(3600);

#[derive(clap::Args)]
pub(super) struct Args {
    /// The interface that the second host's packets arrive on [default: AF_XDP is not tried]
    #[arg(long, value_name = "IF")]
    iface: Option<String>,

    /// The address for TCP; the same port and the next two are used for UDP
    #[arg(long, value_name = "ADDR", value_parser = crate::values::parse_listen_address, default_value_t = (Ipv6Addr::UNSPECIFIED, DEFAULT_PORT).into())]
    listen: SocketAddr,

    /// The cores that each server gets
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=MOST_WORKERS.into()))]
    workers: u16,

    /// Whether AF_XDP's zero-copy mode is tried: auto does only on igb, the driver that quicpath's tests have run
    #[arg(long, default_value = "auto")]
    zero_copy: ZeroCopy,

    /// Do not ask before interrupting the interface's traffic
    #[arg(long, short)]
    yes: bool,

    /// How long to wait for the second host
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = parse_time)]
    wait: Duration,

    /// Stop a mode if the second host is not heard for this long, since the mode may have cut this host off
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = parse_time)]
    undo_after: Duration,
}

pub(super) fn run(args: &Args) -> Result<()> {
    ensure!(
        args.undo_after >= 2 * HEARTBEAT,
        "--undo-after would stop modes that work; give {:?} or more",
        2 * HEARTBEAT
    );
    let survey = survey(args.iface.as_deref(), args.zero_copy.into(), args.workers)?;
    let listener = listen(args.listen)?;
    check_udp_ports(args.listen)?;
    if let Some(warning) = survey.warning(args.undo_after) {
        confirm(&warning, args.yes)?;
    }
    let (address, token) = (listener.local_addr()?, Token::random()?);
    let server = Server {
        survey,
        token,
        first_udp_port: args.listen.port(),
        wait: args.wait,
        undo_after: args.undo_after,
    };
    crate::block_on(async {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        // After Ctrl-Z, nothing would ever stop the running mode.
        let mut suspend = signal(SignalKind::from_raw(Signal::TSTP.as_raw()))?;
        crate::print(&format!(
            "ready listen={address} token={token}\n\nOn the second host, within {}, run:\n\n    \
             quicpath trial drive {} --token {token}\n\n",
            humantime::format_duration(args.wait),
            likely_address(address, args.iface.as_deref()),
        ))?;
        // Dropping the future stops its servers, and waits until they have let go.
        tokio::select! {
            ended = server.run(listener) => ended?,
            _ = interrupt.recv() => bail!("interrupted; the interface is as it was"),
            _ = suspend.recv() => bail!("a trial cannot be suspended; the interface is as it was"),
            _ = terminate.recv() => bail!("terminated; the interface is as it was"),
        }
        crate::print("The trial is over, and the second host shows the result.\n")
    })
}

/// Serves one trial.
pub(super) struct Server {
    pub(super) survey: Survey,
    pub(super) token: Token,
    /// Zero leaves all three ports to the kernel.
    pub(super) first_udp_port: u16,
    pub(super) wait: Duration,
    pub(super) undo_after: Duration,
}

impl Server {
    pub(super) async fn run(self, listener: TcpListener) -> Result<()> {
        let admitted = self.token.admit(listener.try_into()?);
        let stream = timeout(self.wait, admitted).await.map_err(|_| {
            anyhow!(
                "nobody came with the token within {}; start again, and open the TCP port in the firewall",
                humantime::format_duration(self.wait)
            )
        })?;
        timeout(LONGEST_TRIAL, session::run(&self, stream))
            .await
            .map_err(|_| anyhow!("the trial has taken an hour; lower --pairs or --run-time"))?
    }
}

pub(super) fn listen(address: SocketAddr) -> Result<TcpListener> {
    let listener = TcpListener::bind(address).map_err(|error| {
        anyhow!("cannot listen on TCP {address}: {error}; choose another address with --listen")
    })?;
    control::prepare((&listener).into())?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// Finds a clash now, and not when the second host has used up its token.
fn check_udp_ports(first: SocketAddr) -> Result<()> {
    if first.port() == 0 {
        return Ok(());
    }
    let Some(last) = first.port().checked_add(UDP_PORTS - 1) else {
        bail!("a trial takes {UDP_PORTS} ports in a row; give --listen a lower one");
    };
    for address in (first.port()..=last).map(|port| with_port(first, port)) {
        std::net::UdpSocket::bind(address).map_err(|error| {
            anyhow!("cannot listen on UDP {address}: {error}; choose another port with --listen")
        })?;
    }
    Ok(())
}

fn confirm(warning: &str, is_confirmed: bool) -> Result<()> {
    const LONGEST_ANSWER: u64 = 100;
    let _ = writeln!(io::stderr(), "{warning}");
    if is_confirmed {
        return Ok(());
    }
    let mut answer = String::new();
    if io::stdin().is_terminal() {
        let _ = write!(io::stderr(), "Go on? [y/N] ");
        (io::stdin().lock().take(LONGEST_ANSWER)).read_line(&mut answer)?;
    }
    ensure!(
        matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"),
        "nothing was changed; add --yes to go on, or leave out --iface to try only kernel sockets"
    );
    Ok(())
}

/// What the second host should dial, or a placeholder.
fn likely_address(listening: SocketAddr, iface: Option<&str>) -> String {
    if !listening.ip().is_unspecified() {
        return listening.to_string();
    }
    let interfaces = getifaddrs().into_iter().flatten();
    let addresses = interfaces
        .filter(|found| Some(found.interface_name.as_str()) == iface)
        .filter_map(|found| found.address);
    let ips = addresses.filter_map(|address| match address.as_sockaddr_in6() {
        Some(v6) if listening.is_ipv4() || v6.ip().is_unicast_link_local() => None,
        Some(v6) => Some(IpAddr::from(v6.ip())),
        None => Some(address.as_sockaddr_in()?.ip().into()),
    });
    match ips.min() {
        Some(ip) => SocketAddr::new(ip, listening.port()).to_string(),
        None => format!("THIS-HOST:{}", listening.port()),
    }
}
