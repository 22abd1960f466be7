//! `quicpath trial serve`: the side of the host under test. It admits one client, and does what
//! that asks, within what the operator has agreed to.

use std::{
    io::{self, BufRead, IsTerminal, Read, Write},
    net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener},
    pin::pin,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::value_parser;
use nix::ifaddrs::getifaddrs;
use quicpath_app::measure::stock;
use rustix::process::Signal;
use serde::Serialize;
use serde_json::Value;
use tokio::{
    net::{TcpStream, UdpSocket},
    signal::unix::{SignalKind, signal},
    time::timeout,
};

use super::{
    contender::{Child, Spec, cannot_listen},
    mode::Mode,
    ports::{self, UDP_PORTS, echo_for_ever},
    protocol::{
        self, DEFAULT_PORT, HEARTBEAT, MOST_WORKERS, Request, Side, Token, Welcome, canonical,
        in_time, with_port,
    },
    survey::Survey,
};
use crate::{backend_flags::ZeroCopy, dial::parse_time};

const LONGEST_TRIAL: Duration = Duration::from_secs(3600);
/// After a mode is undone, TCP may take this long to try again.
const LAST_CHANCE: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub(super) struct Workers {
    /// The cores that each server gets
    #[arg(id = "workers", long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=MOST_WORKERS.into()))]
    pub(super) count: u16,
}

#[derive(clap::Args)]
#[command(after_long_help = "\
It prints the command for the second host, which needs the same release and no privilege. The loads \
fill the link, and on many NICs attaching and detaching XDP take it down for some seconds. No \
setting is changed, and XDP is detached however the trial ends.

It also prints the ports that a firewall must let in. The token is spent once a second host has \
reached them all. Only that host is served, and the UDP ports hear only its address. The \
token is not encrypted: somebody on the path could take the second host's place, for an hour at most \
and with only the modes and interruptions that you agreed to.")]
pub(super) struct Args {
    /// The interface that the second host's packets arrive on [default: AF_XDP is not tried, and no privilege is needed]
    #[arg(long, value_name = "IF")]
    iface: Option<String>,

    /// The address for TCP, or only a port; the same port and the next two are used for UDP
    #[arg(long, value_name = "ADDR", value_parser = crate::values::parse_listen_address, default_value_t = (Ipv6Addr::UNSPECIFIED, DEFAULT_PORT).into())]
    listen: SocketAddr,

    #[command(flatten)]
    workers: Workers,
    /// Whether AF_XDP's zero-copy mode is tried: auto does only on igb, the driver that quicpath's tests have run
    ///
    /// `on` qualifies another driver. A pass shows that it works under some seconds of load, and
    /// cannot rule out a rare fault.
    #[arg(long, default_value = "auto")]
    zero_copy: ZeroCopy,

    /// Do not ask before interrupting the interface's traffic; without a terminal, the only way to agree
    #[arg(long, short)]
    yes: bool,

    /// How long to wait for the second host
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = parse_time)]
    wait: Duration,

    /// Stop a mode if the second host is not heard for this long, since the mode may have cut this host off
    ///
    /// Raise it if your switch takes longer to bring a link up.
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = parse_time)]
    undo_after: Duration,
}

pub(super) fn run(args: &Args) -> Result<()> {
    ensure!(
        args.undo_after >= 2 * HEARTBEAT,
        "--undo-after would stop modes that work; give {:?} or more",
        2 * HEARTBEAT
    );
    let survey = Survey::of(
        args.iface.as_deref(),
        args.zero_copy.into(),
        args.workers.count,
    )?;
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
        waits_again: true,
        undo_after: args.undo_after,
    };
    let (udp, needed) = match args.listen.port() {
        0 => (
            "any".into(),
            format!("TCP port {} and every UDP port", address.port()),
        ),
        first => (
            format!("{first}-{}", first + (UDP_PORTS - 1)),
            ports::needed(first),
        ),
    };
    crate::block_on(async {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        // After Ctrl-Z, nothing would ever stop the running mode.
        let mut suspend = signal(SignalKind::from_raw(Signal::TSTP.as_raw()))?;
        crate::print(&format!(
            "ready listen={address} token={token} udp={udp}\n\n\
             The firewall must let in {needed}.\nOn the second host, within {}, run:\n\n    \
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
    /// Whether a client that could not reach the UDP ports may come back.
    pub(super) waits_again: bool,
    pub(super) undo_after: Duration,
}

impl Server {
    pub(super) async fn run(self, listener: TcpListener) -> Result<()> {
        let stream = timeout(self.wait, self.admit(listener.try_into()?));
        let stream = stream.await.map_err(|_| {
            anyhow!(
                "no trial began within {}; start again, and open the ports in the firewall",
                humantime::format_duration(self.wait)
            )
        })??;
        timeout(LONGEST_TRIAL, self.serve(stream))
            .await
            .map_err(|_| anyhow!("the trial has taken an hour; lower --pairs or --run-time"))?
    }

    /// Returns the first client that has the token and reaches the UDP ports, and closes the listener.
    async fn admit(&self, listener: tokio::net::TcpListener) -> Result<TcpStream> {
        loop {
            let mut stream = self.token.admit(&listener).await;
            let greeting = async {
                let addresses = self.udp_addresses(&stream)?;
                protocol::send(&mut stream, &protocol::VERSION).await?;
                ports::offer(&mut stream, addresses).await
            };
            match greeting.await {
                Ok(()) => return Ok(stream),
                Err(error) if self.waits_again => {
                    tracing::warn!("{error:#}. The token still holds")
                }
                Err(error) => return Err(error),
            }
        }
    }

    fn udp_addresses(&self, stream: &TcpStream) -> io::Result<[SocketAddr; 3]> {
        let local = canonical(stream.local_addr()?);
        Ok([0, 1, 2].map(|offset| match self.first_udp_port {
            0 => with_port(local, 0),
            first => with_port(local, first.saturating_add(offset)),
        }))
    }

    async fn serve(&self, mut stream: TcpStream) -> Result<()> {
        let peer = canonical(stream.peer_addr()?);
        tracing::debug!("{peer} has shown the token");
        let [for_stock, for_modes, for_echo] = self.udp_addresses(&stream)?;
        let mut spec = Spec {
            mode: None,
            iface: self.survey.offer.iface.clone(),
            address: for_stock,
            peer: peer.ip(),
            cpus: self.survey.cpus.clone(),
            protocol: Token::random()?.to_string(),
        };
        let starting = async {
            let echo = stock::listen(for_echo, Some(peer.ip())).map_err(cannot_listen(for_echo))?;
            anyhow::Ok((Child::start(&spec).await?, UdpSocket::try_from(echo)?))
        };
        let (stock, echo) = match starting.await {
            Ok(started) => started,
            Err(error) => {
                protocol::send_reply(&mut stream, Err::<(), _>(anyhow!("{error:#}"))).await?;
                return Err(error);
            }
        };
        let welcome = Welcome {
            offer: self.survey.offer.clone(),
            protocol: spec.protocol.clone(),
            stock_port: stock.port,
            echo_port: echo.local_addr()?.port(),
        };
        spec.address = for_modes;
        let session = Session {
            server: self,
            stream,
            spec,
            stock,
            mode: Err(NO_MODE),
            has_interrupted: Vec::new(),
        };
        tokio::select! {
            ended = session.obey(welcome) => ended,
            error = echo_for_ever(echo) => Err(error).context("cannot echo the second host's probes"),
        }
    }
}

pub(super) fn listen(address: SocketAddr) -> Result<TcpListener> {
    let listener = TcpListener::bind(address).map_err(|error| {
        anyhow!("cannot listen on TCP {address}: {error}; choose another address with --listen")
    })?;
    protocol::prepare((&listener).into())?;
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
        std::net::UdpSocket::bind(address).map_err(cannot_listen(address))?;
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

const NO_MODE: &str = "no mode is running";
const UNDONE: &str = "the server stopped this mode, because it no longer heard the second host; \
                      if the link only takes long to come up, raise --undo-after";

struct Session<'a> {
    server: &'a Server,
    stream: TcpStream,
    /// For every mode.
    spec: Spec,
    stock: Child,
    /// The running mode, or why there is none.
    mode: Result<Child, &'static str>,
    /// The modes that have had the one interruption of traffic that the operator agreed to.
    has_interrupted: Vec<Mode>,
}

impl Session<'_> {
    async fn obey(mut self, welcome: Welcome) -> Result<()> {
        self.reply(json(welcome)).await?;
        loop {
            let answer = match self.next_request().await? {
                Request::Heartbeat => continue,
                Request::Start(mode) => self.start(mode).await.and_then(json),
                Request::Stop => {
                    self.mode = Err(NO_MODE);
                    json(())
                }
                Request::Meters(Side::Stock)
                    if self.mode.is_ok() && self.spec.mode.is_some_and(Mode::attaches_xdp) =>
                {
                    Err(anyhow!(
                        "an XDP program would slow stock quinn; stop the mode first"
                    ))
                }
                Request::Meters(Side::Stock) => self.stock.meters().and_then(json),
                Request::Meters(Side::Mode) => {
                    self.running().and_then(Child::meters).and_then(json)
                }
                Request::Health => async { json(self.running()?.health().await?) }.await,
                Request::Finish => return Ok(()),
            };
            self.reply(answer).await?;
        }
    }

    /// Silence may mean that the running mode has cut this host off, so that mode is stopped.
    async fn next_request(&mut self) -> Result<Request> {
        let mut request = pin!(protocol::receive(&mut self.stream));
        if let Ok(request) = timeout(self.server.undo_after, &mut request).await {
            return request.map_err(gone);
        }
        if self.mode.is_ok() {
            tracing::warn!("the second host is silent, so the running mode is stopped");
            self.mode = Err(UNDONE);
        }
        in_time(LAST_CHANCE, request).await.map_err(gone)
    }

    async fn reply(&mut self, result: Result<Value>) -> Result<()> {
        let sending = protocol::send_reply(&mut self.stream, result);
        (in_time(self.server.undo_after, sending).await).map_err(gone)
    }

    async fn start(&mut self, mode: Mode) -> Result<u16> {
        let offer = &self.server.survey.offer;
        if let Some(obstacle) = offer.obstacle(mode) {
            bail!("{obstacle}");
        }
        if mode.attaches_xdp() && offer.attaching_interrupts {
            ensure!(
                !self.has_interrupted.contains(&mode),
                "{mode} has interrupted this host's traffic already; start another trial"
            );
            self.has_interrupted.push(mode);
        }
        // The last one has the port, and maybe the hook.
        self.mode = Err(NO_MODE);
        self.spec.mode = Some(mode);
        let child = Child::start(&self.spec).await?;
        let port = child.port;
        self.mode = Ok(child);
        Ok(port)
    }

    fn running(&mut self) -> Result<&mut Child> {
        self.mode.as_mut().map_err(|reason| anyhow!(*reason))
    }
}

fn json(answer: impl Serialize) -> Result<Value> {
    Ok(serde_json::to_value(answer)?)
}

fn gone(error: io::Error) -> anyhow::Error {
    anyhow!(
        "the second host left before the end ({}), and the interface is as it was; see its message",
        error.kind()
    )
}
