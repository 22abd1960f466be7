//! Does what the admitted client asks, within what the operator has agreed to.

use std::{io, net::SocketAddr, pin::pin, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Serialize;
use tokio::{
    net::{TcpStream, UdpSocket},
    time::timeout,
};

use super::{Server, child::Child, contender::Spec, cpus};
use crate::trial::{
    control::{self, Arrivals, Meters, Reply, Request, Side, Welcome},
    mode::Mode,
    socket::{self, canonical, with_port},
    token::Token,
};

/// After a mode is undone, TCP may take this long to try again.
const LAST_CHANCE: Duration = Duration::from_secs(120);

pub(super) async fn run(server: &Server, mut stream: TcpStream) -> Result<()> {
    let (local, peer) = (
        canonical(stream.local_addr()?),
        canonical(stream.peer_addr()?),
    );
    tracing::debug!("{peer} has shown the token");
    let port = |offset: u16| match server.first_udp_port {
        0 => with_port(local, 0),
        first => with_port(local, first.saturating_add(offset)),
    };
    let spec = Spec {
        mode: None,
        iface: server.survey.offer.iface.clone(),
        address: port(0),
        peer: peer.ip(),
        cpus: server.survey.cpus.clone(),
        protocol: Token::random()?.to_string(),
    };
    control::send(&mut stream, &control::VERSION).await?;
    let (stock, echo) = match start_stock_and_echo(&spec, port(2)).await {
        Ok(started) => started,
        Err(error) => {
            control::send(&mut stream, &Reply::<()>::Err(format!("{error:#}"))).await?;
            return Err(error);
        }
    };
    let welcome = Welcome {
        offer: server.survey.offer.clone(),
        protocol: spec.protocol.clone(),
        stock_port: stock.port(),
        echo_port: echo.local_addr()?.port(),
    };
    let mut session = Session {
        server,
        stream,
        spec: Spec {
            address: port(1),
            ..spec
        },
        stock,
        mode: Err(NO_MODE),
        has_interrupted: Vec::new(),
    };
    session.reply(Ok(welcome)).await?;
    tokio::select! {
        ended = session.obey() => ended,
        error = echo_for_ever(echo) => Err(error).context("cannot echo the second host's probes"),
    }
}

async fn start_stock_and_echo(stock: &Spec, echo: SocketAddr) -> Result<(Child, UdpSocket)> {
    let socket = socket::listen(echo, stock.peer).map_err(|error| {
        anyhow!("cannot listen on UDP {echo}: {error}; choose another port with --listen")
    })?;
    Ok((Child::start(stock).await?, socket.try_into()?))
}

/// Stands for the host's other services: its packets pass XDP by, and take the kernel's stack.
async fn echo_for_ever(socket: UdpSocket) -> io::Error {
    let mut buffer = vec![0; u16::MAX.into()];
    loop {
        match socket.recv_from(&mut buffer).await {
            // It fails while the link is down, and the client then tries again.
            Ok((len, source)) => _ = socket.send_to(&buffer[..len], source).await,
            Err(error) => return error,
        }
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
    async fn obey(&mut self) -> Result<()> {
        loop {
            match self.next_request().await? {
                Request::Heartbeat => {}
                Request::Start(mode) => {
                    let port = self.start(mode).await;
                    self.reply(port).await?;
                }
                Request::Stop => {
                    self.mode = Err(NO_MODE);
                    self.reply(Ok(())).await?;
                }
                Request::Meters(side) => {
                    let meters = self.meters(side);
                    self.reply(meters).await?;
                }
                Request::Health => {
                    let health = self.health().await;
                    self.reply(health).await?;
                }
                Request::Finish => return Ok(()),
            }
        }
    }

    /// Silence may mean that the running mode has cut this host off, so that mode is stopped.
    async fn next_request(&mut self) -> Result<Request> {
        let mut request = pin!(control::receive(&mut self.stream));
        if let Ok(request) = timeout(self.server.undo_after, &mut request).await {
            return request.map_err(gone);
        }
        if self.mode.is_ok() {
            tracing::warn!("the second host is silent, so the running mode is stopped");
            self.mode = Err(UNDONE);
        }
        let last_chance = timeout(LAST_CHANCE, request).await;
        (last_chance.unwrap_or(Err(io::ErrorKind::TimedOut.into()))).map_err(gone)
    }

    async fn reply(&mut self, result: Result<impl Serialize>) -> Result<()> {
        let reply: Reply<_> = result.map_err(|error| format!("{error:#}"));
        let sending = control::send(&mut self.stream, &reply);
        let sent = timeout(self.server.undo_after, sending).await;
        (sent.unwrap_or(Err(io::ErrorKind::TimedOut.into()))).map_err(gone)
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
        let port = child.port();
        self.mode = Ok(child);
        Ok(port)
    }

    fn meters(&mut self, side: Side) -> Result<Meters> {
        // First, because it takes some milliseconds, in which the server finishes the last run.
        let machine = cpus::machine_seconds()?;
        let child = match side {
            Side::Stock => &mut self.stock,
            Side::Mode => self.running()?,
        };
        Ok(Meters {
            server: child.cpu_seconds()?,
            threads: child.cpu_seconds_by_thread()?,
            machine,
        })
    }

    async fn health(&mut self) -> Result<Arrivals> {
        self.running()?.health().await
    }

    fn running(&mut self) -> Result<&mut Child> {
        self.mode.as_mut().map_err(|reason| anyhow!(*reason))
    }
}

fn gone(error: io::Error) -> anyhow::Error {
    anyhow!(
        "the second host left before the end ({}), and the interface is as it was; see its message",
        error.kind()
    )
}
