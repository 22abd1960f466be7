//! Accepts the clients of the control socket and of the metrics' port, and answers them.
//!
//! The control socket speaks JSON. A client that sends nothing gets the counters, and one that sends
//! a [`Change`](super::Change) gets the lists of sources. Anyone in the network namespace may read
//! the counters, as with `/proc/net/snmp`. The sources, and the addresses of clients, are for root
//! and the serving user.

use std::{
    convert::Infallible,
    future::{pending, poll_fn},
    io,
    net::{self, SocketAddr},
    os::unix,
    pin::Pin,
    sync::{Arc, LazyLock},
    task::{Context, Poll},
    time::Duration,
};

use http::{Request, Response, StatusCode, header};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use serde_json::{Map, Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream, UnixListener, UnixStream},
    sync::{Semaphore, watch},
    time::{sleep, timeout},
};

use super::{
    interfaces::Interfaces,
    metrics::{Metric, exposition},
    sources::Journal,
};
use crate::{
    bpf::sources::Sources,
    error::{BoxError, Error},
    packet::counters::Counters,
    setup::monitor::{Monitor, Stats},
    sync::Flag,
};

/// Of each listener.
const MAX_CLIENTS: usize = 64;
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REQUEST_LEN: u64 = 16 << 20;
const MAX_UNTRUSTED_REQUEST_LEN: u64 = 4096;

/// Tells which reports are of one process. Its ID does not, since containers may share a network.
static INSTANCE: LazyLock<String> = LazyLock::new(|| format!("{:016x}", rand::random::<u64>()));

/// What a program adds to its datapath's figures. It is asked on the observer's thread.
pub trait Program: Send + Sync {
    /// More counters of this worker, for both `quicpath stats` and the metrics.
    fn worker_counters(&self, worker: usize) -> Counters;

    /// More members for the object that `quicpath stats --json` prints.
    fn report(&self) -> Map<String, Value>;

    /// More values for `/metrics`.
    fn metrics(&self) -> Vec<Metric>;

    /// Why a load balancer should send no clients here, if there is a reason. `/healthz` then gives 503.
    fn health_problem(&self) -> Pin<Box<dyn Future<Output = Option<String>> + Send + '_>>;
}

/// What the clients ask about.
pub(super) struct Subject {
    pub(super) monitor: Monitor,
    /// An endpoint of the one call has none.
    pub(super) sources: Option<(Sources, Journal)>,
    pub(super) addresses: Vec<SocketAddr>,
    /// For an endpoint of the one call, how many its process had made before it.
    pub(super) endpoint: Option<u64>,
    pub(super) program: Option<Arc<dyn Program>>,
    pub(super) stop: Flag,
}

impl Subject {
    /// Answers clients until it is dropped. Those that it has accepted then still get their answers.
    /// While it is paused, it leaves new ones to a successor.
    pub(super) async fn serve(
        self: Arc<Self>,
        control: Option<unix::net::UnixListener>,
        metrics: Option<net::TcpListener>,
        is_paused: watch::Receiver<bool>,
    ) -> io::Result<Infallible> {
        let control = control.map(UnixListener::from_std).transpose()?;
        let metrics = metrics.map(TcpListener::from_std).transpose()?;
        let strangers = Arc::new(Semaphore::new(MAX_CLIENTS / 2));
        let control = accept_clients(control, is_paused.clone(), |listener, cx| {
            let answer = |(client, _)| self.clone().answer_control(client, strangers.clone());
            listener.poll_accept(cx).map_ok(answer)
        });
        let metrics = accept_clients(metrics, is_paused, |listener, cx| {
            (listener.poll_accept(cx)).map_ok(|(client, _)| self.clone().answer_http(client))
        });
        Ok(tokio::join!(control, metrics).0)
    }

    /// Users who are not trusted share the seats of `strangers`, so they cannot crowd out the operator.
    async fn answer_control(
        self: Arc<Self>,
        mut client: UnixStream,
        strangers: Arc<Semaphore>,
    ) -> Result<(), BoxError> {
        let own = rustix::process::geteuid().as_raw();
        let is_trusted = [0, own].contains(&client.peer_cred()?.uid());
        let seat = (!is_trusted).then(|| strangers.try_acquire());
        let reply: Result<Value, BoxError> = if let Some(Err(_)) = seat {
            Err("too many other users are asking; try again, or use sudo".into())
        } else {
            let most = if is_trusted {
                MAX_REQUEST_LEN
            } else {
                MAX_UNTRUSTED_REQUEST_LEN
            };
            let mut request = Vec::new();
            (&mut client).take(most).read_to_end(&mut request).await?;
            if request.is_empty() {
                self.report(is_trusted)
            } else if is_trusted {
                self.change_sources(&request)
            } else {
                Err(format!("the sources are for root and user {own}; use sudo").into())
            }
        };
        let reply = reply.unwrap_or_else(|error| json!({ "error": error.to_string() }));
        Ok(client.write_all(reply.to_string().as_bytes()).await?)
    }

    /// What `quicpath stats --json` prints.
    fn report(&self, is_trusted: bool) -> Result<Value, BoxError> {
        let (monitor, stats) = (&self.monitor, self.stats()?);
        let flows = monitor.kernel_flows();
        let mut interfaces = Interfaces::default();
        if !stats.queues.is_empty() {
            interfaces = Interfaces::of(monitor, &flows);
        }
        let mut report = json!(stats);
        report["pid"] = json!(std::process::id());
        report["instance"] = json!(*INSTANCE);
        report["endpoint"] = json!(self.endpoint);
        report["fallbacks"] = json!(monitor.fallbacks());
        report["kernel_flows"] = json!(is_trusted.then_some(flows));
        report["interface"] = json!(monitor.interfaces().first());
        report["interfaces"] = json!(monitor.interfaces());
        report["nics"] = json!(interfaces.nics);
        report["slow_interfaces"] = json!(interfaces.slow);
        report["uptime_seconds"] = json!(monitor.started.elapsed().as_secs_f64());
        report["cpu"] = json!(monitor.cpu_time());
        report["listen"] = json!(self.addresses);
        for (name, value) in self.program.iter().flat_map(|it| it.report()) {
            report[name] = value;
        }
        Ok(report)
    }

    fn stats(&self) -> Result<Stats, Error> {
        let mut stats = self.monitor.stats()?;
        if let Some(program) = &self.program {
            for (worker, counters) in stats.workers.iter_mut().enumerate() {
                *counters += program.worker_counters(worker);
            }
        }
        Ok(stats)
    }

    fn change_sources(&self, request: &[u8]) -> Result<Value, BoxError> {
        let (sources, journal) = self.sources.as_ref().ok_or(
            "an endpoint of the one call has no lists of sources; use the firewall, or `Builder::observe`",
        )?;
        Ok(json!(
            journal.apply(&serde_json::from_slice(request)?, sources)?
        ))
    }

    async fn answer_http(self: Arc<Self>, client: TcpStream) -> Result<(), BoxError> {
        let subject = &*self;
        let respond = service_fn(|request: Request<_>| async move {
            let (status, text) = subject.page(request.uri().path()).await;
            let response = Response::builder().status(status);
            (response.header(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)).body(text)
        });
        Ok(http1::Builder::new()
            .keep_alive(false)
            .serve_connection(TokioIo::new(client), respond)
            .await?)
    }

    async fn page(&self, path: &str) -> (StatusCode, String) {
        match path {
            "/metrics" => match self.metrics() {
                Ok(text) => (StatusCode::OK, text),
                Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error}\n")),
            },
            "/healthz" => match self.health_problem().await {
                None => (StatusCode::OK, "ok\n".into()),
                Some(problem) => (StatusCode::SERVICE_UNAVAILABLE, problem + "\n"),
            },
            _ => (
                StatusCode::NOT_FOUND,
                "there are /metrics and /healthz\n".into(),
            ),
        }
    }

    fn metrics(&self) -> Result<String, Error> {
        let mut metrics = self.monitor.metrics_with(&self.stats()?);
        metrics.extend(self.program.iter().flat_map(|it| it.metrics()));
        exposition(metrics)
    }

    async fn health_problem(&self) -> Option<String> {
        if self.stop.is_raised() {
            return Some("draining".into());
        }
        self.program.as_ref()?.health_problem().await
    }
}

/// Runs what `accept` returns for each client, a few at a time and each for a short while.
async fn accept_clients<L, F>(
    listener: Option<L>,
    mut is_paused: watch::Receiver<bool>,
    accept: impl Fn(&L, &mut Context<'_>) -> Poll<io::Result<F>>,
) -> Infallible
where
    F: Future<Output = Result<(), BoxError>> + Send + 'static,
{
    let Some(listener) = listener else {
        return pending().await;
    };
    let seats = Arc::new(Semaphore::new(MAX_CLIENTS));
    loop {
        let may_accept = !*is_paused.borrow_and_update();
        let accepted = poll_fn(|cx| accept(&listener, cx));
        let next = async { (seats.clone().acquire_owned().await, accepted.await) };
        tokio::select! {
            biased;
            Ok(()) = is_paused.changed() => {}
            (seat, accepted) = next, if may_accept => match accepted {
                Ok(answer) => _ = tokio::spawn(async {
                    let _ = timeout(CLIENT_TIMEOUT, answer).await;
                    drop(seat);
                }),
                // Out of descriptors, it fails again at once.
                Err(_) => sleep(Duration::from_millis(100)).await,
            },
            else => pending().await,
        }
    }
}
