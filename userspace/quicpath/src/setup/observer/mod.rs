//! The admin plane: one thread that answers `quicpath stats`, `quicpath sources`, `/metrics` and
//! `/healthz`.
//!
//! `/healthz` gives 200 on any back end, and 503 during a shutdown. Neither route has authentication.
//!
//! [`Builder::observe`](crate::Builder::observe) is all that most programs need. The rest is for one
//! that adds figures of its own, as `quicpath serve` does.

mod answers;
mod interfaces;
mod metrics;
mod sources;
mod tcp;

use std::{
    fmt, io,
    net::{SocketAddr, TcpListener},
    os::{fd::OwnedFd, unix::net::UnixListener},
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::Instant,
};

use tokio::{sync::watch, task::AbortHandle};

pub use self::{
    answers::Program,
    metrics::{Metric, MetricKind},
    sources::{Change, Prefixes},
    tcp::TcpPort,
};
use super::{builder::Observation, monitor::Monitor};
use crate::{
    bpf::{rules::Rules, sources::Sources},
    error::{During, Error},
    fallback::{FallbackKind, Fallbacks},
    sync::{Flag, lock},
    takeover::{handover::WorkerSignals, names::SocketName, predecessor::Predecessor},
};
use answers::Subject;
use sources::Journal;

/// Their names among the descriptors of a takeover.
const CONTROL_SOCKET: &str = "control";
const JOURNAL: &str = "sources";

/// It answers from when the datapath begins to serve, for as long as that does or a handle is kept.
/// After a takeover the successor answers.
pub struct Observer {
    metrics_addr: Option<SocketAddr>,
    /// Until the start.
    parts: Mutex<Option<Parts>>,
    is_dropped: Flag,
    thread: OnceLock<JoinHandle<()>>,
}

struct Parts {
    control: Option<UnixListener>,
    metrics: Option<TcpListener>,
    journal: Journal,
    program: Option<Arc<dyn Program>>,
}

impl Observer {
    /// Where `/metrics` and `/healthz` are served, with the port that the kernel chose.
    pub fn metrics_addr(&self) -> Option<SocketAddr> {
        self.metrics_addr
    }

    /// Adds the program's own figures and health check. Call it before the datapath serves.
    pub fn watch(&self, program: Arc<dyn Program>) {
        if let Some(parts) = &mut *lock(&self.parts) {
            parts.program = Some(program);
        }
    }

    /// A low port that is inherited needs no privilege.
    pub(super) fn check(observation: Observation, may_inherit: bool) -> Result<(), Error> {
        let port = observation.metrics.map(TcpPort::new);
        port.map_or(Ok(()), |port| port.foresee(may_inherit))
    }

    /// Opens or inherits the sockets, so that none refuses a client during a takeover. It also
    /// changes `rules` as the predecessor was told to change its own, so it must come before any
    /// program enforces them.
    pub(super) fn open(
        observation: Observation,
        first_address: SocketAddr,
        mut predecessor: Option<&mut Predecessor>,
        rules: &mut Rules,
        fallbacks: &Fallbacks,
    ) -> Result<Self, Error> {
        let mut inherit = |name| predecessor.as_mut()?.descriptor(name);
        let journal = Journal::open(inherit(JOURNAL), rules)?;
        let control = inherit(CONTROL_SOCKET)
            .map_or_else(|| SocketName::Control.listen(first_address), Ok)
            .map_err(|error| note_no_control(&error, fallbacks));
        let metrics = (observation.metrics)
            .map(|address| TcpPort::new(address).open(predecessor))
            .transpose()?;
        Ok(Self {
            metrics_addr: metrics.as_ref().and_then(|it| it.local_addr().ok()),
            parts: Mutex::new(Some(Parts {
                control: control.ok().map(Into::into),
                metrics,
                journal,
                program: None,
            })),
            is_dropped: Flag::default(),
            thread: OnceLock::new(),
        })
    }

    /// Copies of its descriptors for a successor, by name.
    pub(super) fn bequests(&self) -> Result<Vec<(String, OwnedFd)>, Error> {
        let copies = |parts: &Parts| -> io::Result<_> {
            let mut copies = vec![(JOURNAL.into(), parts.journal.descriptor()?)];
            if let Some(control) = &parts.control {
                copies.push((CONTROL_SOCKET.into(), control.try_clone()?.into()));
            }
            if let Some(metrics) = &parts.metrics {
                copies.push(TcpPort::bequest(metrics)?);
            }
            Ok(copies)
        };
        (lock(&self.parts).as_ref().map_or(Ok(Vec::new()), copies))
            .during("keep descriptors for a successor")
    }

    /// A predecessor has retired by now, so a failure is only announced.
    pub(super) fn start(
        &self,
        monitor: Monitor,
        sources: Sources,
        addresses: &[SocketAddr],
        signals: WorkerSignals,
    ) {
        let Some(mut parts) = lock(&self.parts).take() else {
            return;
        };
        if let Err(error) = parts.journal.catch_up(&sources) {
            tracing::warn!("the last change to the sources may be lost: {error}");
        }
        let (fallbacks, is_dropped) = (monitor.fallbacks.clone(), self.is_dropped.clone());
        let is_paused = signals.paused.subscribe();
        let subject = Arc::new(Subject {
            monitor,
            sources: Some((sources, parts.journal)),
            addresses: addresses.into(),
            endpoint: None,
            program: parts.program,
            stop: signals.stop,
        });
        let answer = async move || {
            tokio::select! {
                Err(error) = subject.serve(parts.control, parts.metrics, is_paused) => return Err(error),
                () = signals.retiring.raised() => {}
                () = is_dropped.raised() => {}
            }
            // The runtime stays, for the clients that were accepted.
            is_dropped.raised().await;
            Ok(())
        };
        let failed = move |cause| {
            let consequence = "`quicpath stats`, /metrics and /healthz will not work";
            let action = "start their thread";
            fallbacks.note(
                FallbackKind::Control,
                consequence,
                Error::System { action, cause },
            );
        };
        let failed_there = failed.clone();
        let run = move || {
            let mut runtime = tokio::runtime::Builder::new_current_thread();
            (runtime.enable_all().build())
                .and_then(|runtime| runtime.block_on(answer()))
                .unwrap_or_else(failed_there);
        };
        match thread::Builder::new()
            .name("quicpath-stats".into())
            .spawn(run)
        {
            Ok(thread) => _ = self.thread.set(thread),
            Err(error) => failed(error),
        }
    }
}

fn note_no_control(error: &io::Error, fallbacks: &Fallbacks) {
    let cause = Error::unavailable(error.to_string(), "let this process open Unix sockets");
    fallbacks.note(
        FallbackKind::Control,
        "`quicpath stats` will not work",
        cause,
    );
}

/// Answers `quicpath stats` for an endpoint of the one call. A process may have hundreds of those, so
/// this is a task on the current runtime, and not a thread.
pub(super) fn answer_for_endpoint(
    mut monitor: Monitor,
    address: SocketAddr,
) -> Option<AbortHandle> {
    static MADE: AtomicU64 = AtomicU64::new(0);
    /// They are shown together, so their clock must not change when the oldest ends.
    static FIRST_MADE: OnceLock<Instant> = OnceLock::new();

    monitor.started = *FIRST_MADE.get_or_init(|| monitor.started);
    let fallbacks = monitor.fallbacks.clone();
    let control = SocketName::Control.listen(address);
    let control = control
        .map_err(|it| note_no_control(&it, &fallbacks))
        .ok()?;
    let subject = Arc::new(Subject {
        monitor,
        sources: None,
        addresses: vec![address],
        endpoint: Some(MADE.fetch_add(1, Relaxed)),
        program: None,
        stop: Flag::default(),
    });
    let answer = async move {
        let (_never, is_paused) = watch::channel(false);
        let Err(error) = subject.serve(Some(control.into()), None, is_paused).await;
        note_no_control(&error, &fallbacks);
    };
    Some(tokio::spawn(answer).abort_handle())
}

impl Drop for Observer {
    fn drop(&mut self) {
        self.is_dropped.raise();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

impl fmt::Debug for Observer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Observer").finish_non_exhaustive()
    }
}
