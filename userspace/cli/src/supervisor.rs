//! Signals, and the end of a server.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use anyhow::Result;
use quicpath::Server;
use quicpath_app::Service;
use sd_notify::NotifyState;
use signal_hook::{
    consts::{SIGINT, SIGTERM},
    flag::register_conditional_shutdown,
};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::status::Status;

/// Until it is over, SIGINT and SIGTERM end the process on the spot. It has no clients to drain yet,
/// and a predecessor goes on as it does after a crash.
#[derive(Clone)]
pub(crate) struct Cancellable(Arc<AtomicBool>);

impl Cancellable {
    /// Without an exit status, the signals wait until the server runs.
    pub(crate) fn new(status: Option<i32>) -> Result<Self> {
        let holds = Arc::new(AtomicBool::new(status.is_some()));
        for signal in [SIGINT, SIGTERM] {
            register_conditional_shutdown(signal, status.unwrap_or_default(), holds.clone())?;
        }
        Ok(Self(holds))
    }

    pub(crate) fn end(&self) {
        self.0.store(false, SeqCst);
    }
}

pub(crate) struct Signals {
    interrupt: Signal,
    terminate: Signal,
    hang_up: Signal,
}

impl Signals {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            hang_up: signal(SignalKind::hangup())?,
        })
    }

    /// Resolves at SIGINT or SIGTERM, and reloads the root and the certificate at each SIGHUP until then.
    async fn stop(&mut self, service: &Service) {
        loop {
            tokio::select! {
                _ = self.interrupt.recv() => return,
                _ = self.terminate.recv() => return,
                _ = self.hang_up.recv() => reload(service),
            }
        }
    }
}

fn reload(service: &Service) {
    if let Err(error) = service.reopen_root() {
        tracing::error!("the old root stays in service: {error:#}");
    }
    match service.reload() {
        Ok(()) => tracing::info!("the certificate is reloaded"),
        Err(error) => tracing::error!("the old certificate stays in service: {error:#}"),
    }
}

pub(crate) enum Ending {
    Drained,
    Cut,
}

/// The first signal drains the server, and the second ends it at once.
pub(crate) async fn supervise(
    server: &Server,
    https: impl Future,
    mut signals: Signals,
    service: &Service,
    status: &Status,
    drain_time: Duration,
) -> Ending {
    let mut https = std::pin::pin!(futures_util::future::maybe_done(https));
    let finished = async {
        server.stopped().await;
        // After a takeover, TCP too has as long as it takes. After a failure it has the usual time.
        if *status.closing.borrow() {
            https.as_mut().await;
        }
    };
    tokio::select! {
        () = finished => {}
        () = signals.stop(service) => tracing::info!("finishing open requests; signal again to stop at once"),
    }
    notify(NotifyState::Stopping);
    server.shutdown();
    status.closing.send_replace(true);
    tokio::select! {
        _ = async { tokio::join!(server.stopped(), tokio::time::timeout(drain_time, https)) } => Ending::Drained,
        () = signals.stop(service) => Ending::Cut,
    }
}

pub(crate) fn notify(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(false, &[state]) {
        tracing::warn!("cannot notify systemd: {error}; check NOTIFY_SOCKET");
    }
}
