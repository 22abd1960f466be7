//! The process of one server under test: stock quinn, or quicpath in one mode.
//!
//! Both have the same application, TLS, transport settings, allocator and CPUs, and a pinned
//! single-threaded runtime on each of those. Stock quinn has its own sockets, with GSO, GRO and
//! buffers as large as quicpath's.
//!
//! Standard input is a socket to the parent. A [`Spec`] comes first, and is answered with the port.
//! Each later message asks for the mode's health.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    os::{fd::AsFd, unix::net},
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use quicpath::{BoxError, Builder, Datapath, FallbackKind, Monitor, Server};
use quicpath_app::engine::{Endpoint, Incoming};
use quinn::{EndpointConfig, ServerConfig, TokioRuntime};
use serde::{Deserialize, Serialize};
use tokio::{net::UnixStream, task::spawn_local};

use super::cpus;
use crate::{
    backend_flags::Engine,
    trial::{
        control::{self, Arrivals, Reply},
        exchange,
        mode::Mode,
        socket,
    },
};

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

struct Running {
    mode: Mode,
    monitor: Monitor,
    server: Server,
}

pub(in crate::trial) async fn run() -> Result<()> {
    let parent = net::UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    (parent.peer_addr()).context("only a trial runs this command; use `quicpath trial`")?;
    parent.set_nonblocking(true)?;
    let mut parent = UnixStream::try_from(parent)?;

    let (port, running) = match start(&control::receive(&mut parent).await?) {
        Ok((port, running)) => (Ok(port), running),
        Err(error) => (Err(error), None),
    };
    let mut answered = answer(&mut parent, port).await;
    while answered.is_ok() && control::receive::<()>(&mut parent).await.is_ok() {
        let health = running.as_ref().map(Running::health).transpose();
        answered = answer(&mut parent, health.map(Option::unwrap_or_default)).await;
    }
    // Dropping it would wait for its connections, while the interface should be freed at once.
    std::mem::forget(running.map(|running| running.server));
    Ok(())
}

async fn answer(parent: &mut UnixStream, result: Result<impl Serialize>) -> io::Result<()> {
    let reply: Reply<_> = result.map_err(|error| format!("{error:#}"));
    control::send(parent, &reply).await
}

fn start(spec: &Spec) -> Result<(u16, Option<Running>)> {
    let config = exchange::server_config(&spec.protocol)?;
    let Some(mode) = spec.mode else {
        return Ok((start_stock(spec, &config)?, None));
    };
    // As in `quicpath serve`. Stock quinn keeps the advantage of huge pages.
    crate::memory::use_small_pages();
    let builder = (spec.iface.iter().fold(Builder::new(), Builder::interface))
        .backend(mode.backend())
        .zero_copy(mode.zero_copy())
        .listen(spec.address)
        .allow(spec.peer.into())
        .workers(spec.cpus.len())
        .cpus(spec.cpus.iter().copied())
        .local_tasks(true);
    let datapath = bind_once_free(&builder)?;
    let address = datapath.local_addrs().first().context("nothing is bound")?;
    let (port, monitor) = (address.port(), datapath.monitor());
    let server = match mode.engine() {
        Engine::Direct => datapath.serve_direct(config, |endpoint, _| accept(endpoint)),
        Engine::Quinn => datapath.serve(config, |endpoint, _| accept(endpoint)),
    }?;
    let running = Running {
        mode,
        monitor,
        server,
    };
    Ok((port, Some(running)))
}

fn bind_once_free(builder: &Builder) -> Result<Datapath, quicpath::Error> {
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

fn start_stock(spec: &Spec, config: &ServerConfig) -> Result<u16> {
    let address = spec.address;
    let sockets =
        socket::listen_together(address, spec.peer, spec.cpus.len()).map_err(|error| {
            anyhow!("cannot listen on UDP {address}: {error}; choose another port with --listen")
        })?;
    let port = sockets.first().context("no socket")?.local_addr()?.port();
    for (socket, &cpu) in sockets.into_iter().zip(&spec.cpus) {
        let (config, (started, start)) = (Some(config.clone()), mpsc::channel());
        let worker = thread::Builder::new().spawn(move || {
            cpus::confine_to(&[cpu])?;
            crate::block_on(async {
                let (settings, runtime) = (EndpointConfig::default(), Arc::new(TokioRuntime));
                let endpoint = quinn::Endpoint::new(settings, config, socket, runtime)?;
                started.send(())?;
                accept(endpoint).await.map_err(anyhow::Error::from_boxed)
            })
        })?;
        if start.recv().is_err() {
            worker.join().map_err(|_| anyhow!("a worker panicked"))??;
        }
    }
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

impl Running {
    /// A datapath that steps down goes on serving, and its figures would be another mode's.
    fn health(&self) -> Result<Arrivals> {
        let has_stepped_down = |kind| match kind {
            FallbackKind::Xdp => self.mode.attaches_xdp(),
            FallbackKind::ZeroCopy => self.mode.is_zero_copy(),
            _ => false,
        };
        let fallbacks = self.monitor.fallbacks();
        if let Some(fallback) = fallbacks.iter().find(|it| has_stepped_down(it.kind)) {
            bail!("{fallback}");
        }
        let stats = self.monitor.stats()?;
        // That is no fault of the mode's, and the arrivals tell of it.
        let is_bypassed = (fallbacks.iter()).any(|it| it.kind == FallbackKind::Interface);
        let asked_for = (self.mode.backend(), self.mode.is_zero_copy());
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
}
