//! Signals, systemd, and the end of a server.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use anyhow::{Result, bail};
use futures_util::future::maybe_done;
use quicpath::Server;
use quicpath_app::Service;
use sd_notify::NotifyState;
use signal_hook::{
    consts::{SIGINT, SIGTERM},
    flag::register_conditional_shutdown,
};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    time::timeout,
};

use super::status::Status;

pub(super) struct Supervisor {
    /// While it is set, SIGINT and SIGTERM end the process on the spot. It has no clients to drain
    /// yet, and a predecessor goes on as it does after a crash.
    exits_at_once: Arc<AtomicBool>,
    interrupt: Signal,
    terminate: Signal,
    hang_up: Signal,
}

impl Supervisor {
    /// `early_status` is for an exit before the server is ready. Without one, signals wait until then.
    pub(super) fn new(early_status: Option<i32>) -> Result<Self> {
        let exits_at_once = Arc::new(AtomicBool::new(early_status.is_some()));
        for signal in [SIGINT, SIGTERM] {
            let status = early_status.unwrap_or_default();
            register_conditional_shutdown(signal, status, exits_at_once.clone())?;
        }
        Ok(Self {
            exits_at_once,
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            hang_up: signal(SignalKind::hangup())?,
        })
    }

    /// Once the result has been called, a signal drains the server.
    pub(super) fn end_of_start(&self) -> impl Fn() + Clone + use<> {
        let exits_at_once = self.exits_at_once.clone();
        move || exits_at_once.store(false, SeqCst)
    }

    /// Returns when the server has ended. The first signal drains it, and the second ends it at once.
    ///
    /// `https` resolves when its last response has ended, once the server is closing.
    pub(super) async fn run(
        mut self,
        server: Server,
        https: impl Future,
        status: &Status,
        drain_time: Duration,
    ) -> Result<()> {
        let mut https = pin!(maybe_done(https));
        let ends_by_itself = async {
            tokio::select! {
                biased;
                () = server.retiring() => {}
                () = server.stopped() => return,
            }
            // After a takeover, both QUIC and TCP have as long as they take.
            status.closing.send_replace(true);
            tokio::join!(server.stopped(), https.as_mut());
        };
        tokio::select! {
            () = ends_by_itself => {}
            () = self.stop_signal(&status.service) => {
                tracing::info!("finishing open requests; signal again to stop at once");
            }
        }

        notify(NotifyState::Stopping);
        server.shutdown();
        status.closing.send_replace(true);
        let drained = async { tokio::join!(server.stopped(), timeout(drain_time, https)) };
        tokio::select! {
            _ = drained => return Ok(server.wait()?),
            () = self.stop_signal(&status.service) => {}
        }
        // Dropping it would wait for the workers.
        std::mem::forget(server);
        bail!("stopped with requests still open")
    }

    /// Resolves at SIGINT or SIGTERM, and reloads the root and the certificate at each SIGHUP until then.
    async fn stop_signal(&mut self, service: &Service) {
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

pub(super) fn notify(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(false, &[state]) {
        tracing::warn!("cannot notify systemd: {error}; check NOTIFY_SOCKET");
    }
}
