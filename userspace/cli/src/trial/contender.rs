//! One server under test, stock quinn or quicpath in one mode, as a child process. So its CPU time
//! is its own, and once it has ended the kernel has taken back all that it attached.
//!
//! All have the same application, TLS, transport settings, allocator and CPUs. The child's standard
//! input is a socket to the parent. A [`Spec`] comes first, and is answered with the port. Each
//! later message asks for the mode's health.

use std::{
    env, io,
    net::{IpAddr, SocketAddr},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{net, process::CommandExt},
    },
    process::{self, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use quicpath::{BoxError, Builder, Datapath, FallbackKind, Monitor, ZeroCopy};
use quicpath_app::{
    engine::{Endpoint, Incoming},
    measure::{machine::Meters, stock},
};
use quinn::ServerConfig;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{net::UnixStream, task::spawn_local};

use super::{
    exchange,
    mode::Mode,
    protocol::{self, Arrivals, PATIENCE, Reply, in_time},
};
use crate::backend_flags::Engine;

/// The kernel frees a killed process's io_uring, and so its port, a little later.
const PORT_PATIENCE: Duration = Duration::from_secs(20);
const BETWEEN_BINDS: Duration = Duration::from_millis(10);

#[derive(Serialize, Deserialize)]
pub(super) struct Spec {
    /// `None` for stock quinn.
    pub(super) mode: Option<Mode>,
    pub(super) iface: Option<String>,
    pub(super) address: SocketAddr,
    /// Nobody else is heard.
    pub(super) peer: IpAddr,
    pub(super) cpus: Vec<usize>,
    pub(super) protocol: String,
}

/// The parent's end. Dropping it kills the child, and waits for that. If the parent is killed
/// instead, the child sees its standard input close, and ends by itself.
pub(super) struct Child {
    process: process::Child,
    stream: UnixStream,
    pub(super) port: u16,
}

impl Child {
    /// Returns when it serves.
    pub(super) async fn start(spec: &Spec) -> Result<Self> {
        let (ours, theirs) = net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let stream = ours.try_into()?;
        let log = if tracing::enabled!(tracing::Level::DEBUG) {
            Stdio::inherit()
        } else {
            Stdio::null()
        };
        let process = Command::new(env::current_exe()?)
            .args(["trial", "contender"])
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(log)
            // Ctrl-C is for the parent, which would otherwise take this end for the mode's fault.
            .process_group(0)
            .spawn()
            .map_err(|error| anyhow!("cannot run this program again: {error}; check its file"))?;
        let mut child = Self {
            process,
            stream,
            port: 0,
        };
        child.port = child.ask(spec).await?;
        Ok(child)
    }

    pub(super) fn meters(&mut self) -> Result<Meters> {
        let meters = Meters::read(&[self.process.id()]);
        if let Some(status) = self.process.try_wait()? {
            bail!("the server's process has ended with {status}; --verbose there shows its log");
        }
        meters
    }

    /// Fails if it no longer runs in the mode that it was started in.
    pub(super) async fn health(&mut self) -> Result<Arrivals> {
        self.ask(&()).await
    }

    async fn ask<T: DeserializeOwned>(&mut self, message: &impl Serialize) -> Result<T> {
        let exchange = async {
            protocol::send(&mut self.stream, message).await?;
            protocol::receive::<Reply<T>>(&mut self.stream).await
        };
        match in_time(PATIENCE, exchange).await {
            Ok(reply) => reply.map_err(anyhow::Error::msg),
            _ => bail!("the server's process has ended or hangs; --verbose there shows its log"),
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// The child's end.
pub(super) async fn run() -> Result<()> {
    let parent = net::UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    (parent.peer_addr()).context("only a trial runs this command; use `quicpath trial`")?;
    parent.set_nonblocking(true)?;
    let mut parent = UnixStream::try_from(parent)?;

    let (spec, mut monitor): (Spec, _) = (protocol::receive(&mut parent).await?, None);
    let port = exchange::server_config(&spec.protocol).and_then(|config| match spec.mode {
        None => start_stock(&spec, &config),
        Some(mode) => {
            let datapath = bind_once_free(&spec, mode)?;
            monitor = Some(datapath.monitor());
            serve(datapath, mode, config)
        }
    });
    let mut answered = protocol::send_reply(&mut parent, port).await;
    while answered.is_ok() && protocol::receive::<()>(&mut parent).await.is_ok() {
        let running = spec
            .mode
            .zip(monitor.as_ref())
            .context("no mode is running");
        let health = running.and_then(|(mode, monitor)| health(mode, monitor));
        answered = protocol::send_reply(&mut parent, health).await;
    }
    Ok(())
}

fn start_stock(spec: &Spec, config: &ServerConfig) -> Result<u16> {
    let sockets = stock::listen_together(spec.address, Some(spec.peer), spec.cpus.len())
        .map_err(cannot_listen(spec.address))?;
    let port = sockets.first().context("no socket")?.local_addr()?.port();
    for (socket, &cpu) in sockets.into_iter().zip(&spec.cpus) {
        let config = Some(config.clone());
        stock::spawn_worker(cpu, || Ok(accept(stock::endpoint(socket, config)?)))?;
    }
    Ok(port)
}

pub(super) fn cannot_listen(address: SocketAddr) -> impl Fn(io::Error) -> anyhow::Error {
    move |error| {
        anyhow!("cannot listen on UDP {address}: {error}; choose another port with --listen")
    }
}

fn bind_once_free(spec: &Spec, mode: Mode) -> Result<Datapath, quicpath::Error> {
    // As in `quicpath serve`. Stock quinn keeps the advantage of huge pages.
    crate::memory::use_small_pages();
    let zero_copy = if mode.is_zero_copy() {
        ZeroCopy::On
    } else {
        ZeroCopy::Off
    };
    let builder = (spec.iface.iter().fold(Builder::new(), Builder::interface))
        .backend(mode.backend())
        .zero_copy(zero_copy)
        .listen(spec.address)
        .allow(spec.peer.into())
        .workers(spec.cpus.len())
        .cpus(spec.cpus.iter().copied())
        .local_tasks(true);
    let start = Instant::now();
    loop {
        match builder.clone().bind() {
            Err(quicpath::Error::AddressInUse { .. }) if start.elapsed() < PORT_PATIENCE => {
                thread::sleep(BETWEEN_BINDS);
            }
            bound => return bound,
        }
    }
}

fn serve(datapath: Datapath, mode: Mode, config: ServerConfig) -> Result<u16> {
    let address = datapath.local_addrs().first().context("nothing is bound")?;
    let port = address.port();
    let server = match mode.engine() {
        Engine::Direct => datapath.serve_direct(config, |endpoint, _| accept(endpoint)),
        Engine::Quinn => datapath.serve(config, |endpoint, _| accept(endpoint)),
    }?;
    // Dropping it would wait for its connections, while the interface should be freed at once.
    std::mem::forget(server);
    Ok(port)
}

async fn accept(endpoint: impl Endpoint) -> Result<(), BoxError> {
    while let Some(incoming) = endpoint.accept().await {
        if let Ok(connecting) = incoming.accept() {
            spawn_local(async {
                if let Ok(connection) = connecting.await {
                    exchange::serve(connection).await;
                }
            });
        }
    }
    Ok(())
}

/// A datapath that steps down goes on serving, and its figures would be another mode's.
fn health(mode: Mode, monitor: &Monitor) -> Result<Arrivals> {
    let has_stepped_down = |kind| match kind {
        FallbackKind::Xdp => mode.attaches_xdp(),
        FallbackKind::ZeroCopy => mode.is_zero_copy(),
        _ => false,
    };
    let fallbacks = monitor.fallbacks();
    if let Some(fallback) = fallbacks.iter().find(|it| has_stepped_down(it.kind)) {
        bail!("{fallback}");
    }
    let stats = monitor.stats()?;
    // That is no fault of the mode's, and the arrivals tell of it.
    let is_bypassed = (fallbacks.iter()).any(|it| it.kind == FallbackKind::Interface);
    let asked_for = (mode.backend(), mode.is_zero_copy());
    ensure!(
        is_bypassed || (stats.backend, stats.zero_copy) == asked_for,
        "the server has changed to backend={} zero_copy={}; --verbose there shows why",
        stats.backend,
        stats.zero_copy
    );
    let total = |name| stats.workers.iter().filter_map(|it| it.get(name)).sum();
    Ok(Arrivals {
        by_xdp: total("rx_xsk"),
        by_socket: total("rx_socket"),
    })
}
