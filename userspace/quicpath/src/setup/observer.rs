//! The thread that answers `quicpath stats`, `quicpath sources` and Prometheus for a user's program.

use std::{
    io,
    net::{SocketAddr, TcpListener},
    os::{fd::OwnedFd, unix::net::UnixListener},
    sync::{Mutex, OnceLock},
    thread::{self, JoinHandle},
    time::Duration,
};

use quicpath_control::{self as control, Enforcer, Journal, Lists, Metric, Prefixes, Subject};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::{builder::Observation, monitor::Monitor};
use crate::{
    bpf::sources::Sources,
    error::{BoxError, During, Error},
    fallback::{FallbackKind, Fallbacks},
    host::clock::process_cpu_time,
    runtime::server::Server,
    sync::lock,
    takeover::{names::SocketName, predecessor::Predecessor},
};

impl Monitor {
    /// The current values with the names and labels of `/metrics`, for a registry of your own.
    pub fn metrics(&self) -> Result<Vec<Metric>, Error> {
        Ok(control::metrics_of(&self.report()?))
    }

    /// The same in Prometheus's text format, for a route of your own.
    pub fn prometheus(&self) -> Result<String, Error> {
        control::exposition(&self.metrics()?).during("format the metrics")
    }

    /// What `quicpath stats --json` prints of any datapath.
    #[doc(hidden)]
    pub fn report(&self) -> Result<Value, Error> {
        let mut report = json!(self.stats()?);
        report["pid"] = std::process::id().into();
        report["fallbacks"] = json!(self.fallbacks());
        report[control::KERNEL_FLOWS] = json!(self.kernel_flows());
        report["interface"] = json!(self.interface);
        report["uptime_seconds"] = self.started.elapsed().as_secs_f64().into();
        let seconds = |time: Option<Duration>| time.as_ref().map(Duration::as_secs_f64);
        let workers = self.clocks.iter().map(|clock| seconds(clock.cpu_time()));
        report["cpu"] = json!({
            "process_seconds": seconds(process_cpu_time()),
            "worker_seconds": Vec::from_iter(workers),
        });
        Ok(report)
    }
}

#[doc(hidden)]
impl Enforcer for Sources {
    fn prefixes(&self) -> Prefixes {
        let [allow, deny] = self.lists().map(FromIterator::from_iter);
        Prefixes { allow, deny }
    }

    fn enforce(&self, prefixes: &Prefixes) -> Result<(), BoxError> {
        let [allow, deny] =
            [&prefixes.allow, &prefixes.deny].map(|list| Vec::from_iter(list.clone()));
        Ok(self.set(&allow, &deny)?)
    }
}

/// Opened afresh or inherited, so that none refuses a client during a takeover.
pub(super) struct ObserverSockets {
    control: Option<UnixListener>,
    metrics: Option<TcpListener>,
    /// A predecessor's changes to its sources.
    journal: Option<Journal>,
}

fn unusable_for_metrics(address: SocketAddr, cause: &io::Error) -> Error {
    Error::unavailable(
        format!("cannot serve metrics on TCP {address}: {cause}"),
        control::tcp_remedy(cause),
    )
}

impl ObserverSockets {
    pub(super) fn check(
        Observation { metrics }: Observation,
        may_inherit: bool,
    ) -> Result<(), Error> {
        metrics.map_or(Ok(()), |address| {
            match control::check_tcp(address, TcpListener::bind) {
                Err(cause) if may_inherit && cause.kind() == io::ErrorKind::PermissionDenied => {
                    Ok(())
                }
                verdict => verdict.map_err(|cause| unusable_for_metrics(address, &cause)),
            }
        })
    }

    pub(super) fn open(
        Observation { metrics }: Observation,
        first_address: SocketAddr,
        mut predecessor: Option<&mut Predecessor>,
        fallbacks: &Fallbacks,
    ) -> Result<Self, Error> {
        let mut inherit = |name: &str| predecessor.as_mut()?.descriptor(name);
        let control =
            inherit(control::SOCKET).map_or_else(|| SocketName::Control.listen(first_address), Ok);
        let unheard = |error: io::Error| {
            let reason =
                Error::unavailable(error.to_string(), "let this process open Unix sockets");
            fallbacks.note(
                FallbackKind::Control,
                "`quicpath stats` will not work",
                reason,
            );
        };
        let tcp = |address: SocketAddr| {
            let listener = inherit(&address.to_string())
                .map_or_else(|| TcpListener::bind(address), |fd| Ok(fd.into()));
            (listener.and_then(|it| it.set_nonblocking(true).map(|()| it)))
                .map_err(|cause| unusable_for_metrics(address, &cause))
        };
        Ok(Self {
            control: control.map(Into::into).map_err(unheard).ok(),
            metrics: metrics.map(tcp).transpose()?,
            journal: inherit(Journal::NAME).map(Journal::from),
        })
    }
}

/// Every lane holds it, and dropping it ends the thread.
pub(super) struct Observer {
    /// Until the start.
    parts: Mutex<Option<(ObserverSockets, Program, Lists)>>,
    is_dropped: watch::Sender<bool>,
    thread: OnceLock<JoinHandle<()>>,
}

struct Program {
    monitor: Monitor,
    addresses: Vec<SocketAddr>,
    is_stopping: watch::Receiver<bool>,
}

impl Subject for Program {
    fn report(&self) -> Result<Value, BoxError> {
        let mut report = self.monitor.report()?;
        report["listen"] = json!(self.addresses);
        Ok(report)
    }

    async fn health_problem(&self) -> Option<String> {
        self.is_stopping.borrow().then(|| "draining".into())
    }
}

impl Observer {
    /// Also returns the descriptors for a successor, by name.
    pub(super) fn new(
        sockets: ObserverSockets,
        monitor: Monitor,
        sources: Sources,
        addresses: &[SocketAddr],
    ) -> Result<(Self, Vec<(String, OwnedFd)>), Error> {
        let lists = Lists::new(sources.prefixes(), sources).during("make a file in memory")?;
        if let Some(journal) = &sockets.journal {
            lists.catch_up(journal).map_err(|error| {
                Error::unavailable(
                    format!("cannot take on the running server's sources: {error}"),
                    "try again",
                )
            })?;
        }
        let descriptors =
            control::for_successor(sockets.control.as_ref(), &sockets.metrics, &lists);
        let descriptors = descriptors.during("keep descriptors for a successor")?;
        let program = Program {
            monitor,
            addresses: addresses.into(),
            is_stopping: watch::channel(false).1,
        };
        let observer = Self {
            parts: Mutex::new(Some((sockets, program, lists))),
            is_dropped: watch::Sender::new(false),
            thread: OnceLock::new(),
        };
        Ok((observer, descriptors))
    }

    /// No thread is started after this.
    pub(super) fn give_up_control_socket(&self) -> Option<UnixListener> {
        lock(&self.parts).take()?.0.control
    }

    /// A predecessor has retired by now, so a failure is only announced.
    pub(super) fn start<C>(&self, server: Option<&Server<C>>) {
        let Some((sockets, mut program, lists)) = lock(&self.parts).take() else {
            return;
        };
        if let Some(Err(error)) = sockets
            .journal
            .as_ref()
            .map(|journal| lists.catch_up(journal))
        {
            tracing::warn!("the last change to the sources may be lost: {error}");
        }
        let [mut is_retired, mut is_paused] = [false; 2].map(|it| watch::channel(it).1);
        if let Some(server) = server {
            (program.is_stopping, is_retired, is_paused) = (
                server.stop.subscribe(),
                server.retiring.subscribe(),
                server.paused(),
            );
        }
        let (mut is_dropped, fallbacks) = (
            self.is_dropped.subscribe(),
            program.monitor.fallbacks.clone(),
        );
        let failed = move |error: io::Error| {
            let reason = Error::System {
                action: "start its thread",
                cause: error,
            };
            fallbacks.note(
                FallbackKind::Control,
                "`quicpath stats` will not work",
                reason,
            );
        };
        let answer = async move || {
            let listeners = control::Listeners::new(sockets.control, sockets.metrics)?;
            // After a takeover the successor answers.
            tokio::select! {
                never = listeners.serve(program.into(), lists.into(), is_paused) => match never {},
                Ok(_) = is_retired.wait_for(|&is_retired| is_retired) => {}
                _ = is_dropped.wait_for(|&is_dropped| is_dropped) => {}
            }
            // The runtime stays, for the clients that were accepted.
            let _ = is_dropped.wait_for(|&is_dropped| is_dropped).await;
            Ok(())
        };
        let on_failure = failed.clone();
        let thread = thread::Builder::new()
            .name("quicpath-stats".into())
            .spawn(move || {
                let runtime = tokio::runtime::Builder::new_current_thread()
                    .enable_all()
                    .build();
                runtime
                    .and_then(|runtime| runtime.block_on(answer()))
                    .unwrap_or_else(on_failure);
            });
        match thread {
            Ok(thread) => _ = self.thread.set(thread),
            Err(error) => failed(error),
        }
    }
}

impl Drop for Observer {
    fn drop(&mut self) {
        self.is_dropped.send_replace(true);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
