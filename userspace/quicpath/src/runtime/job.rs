//! The life of one worker: pin, open, serve, drain, close.

use std::{
    any::Any,
    panic::AssertUnwindSafe,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use tokio::{
    runtime,
    sync::{Barrier, watch},
    time::{sleep, timeout},
};

use super::{arrivals, moderation, placement::Placement, worker::Worker};
use crate::{
    error::{BoxError, During, Error},
    host::cpus::pin_to,
    packet::datagram::RecvMeta,
    stack::{Endpoints, Engine, EngineConfig, Socket},
    takeover::keys::TokenKey,
};

/// How long closed connections and the application get to wind up.
const CLOSING_TIME: Duration = Duration::from_secs(1);

/// After a takeover, a client that was sent a Retry still comes back to this process.
const SETTLING_TIME: Duration = Duration::from_secs(1);
/// A process that still has connections waits for those clients as long as Retry tokens last.
const RETRY_LIFETIME: Duration = Duration::from_secs(15);

/// Stops all workers when one ends, however it ends.
struct StopOnDrop(Worker<()>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.stop.send_replace(true);
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct WorkerSettings {
    /// How long a shutdown lets connections go on.
    pub(crate) grace: Duration,
    /// How long a busy worker lets packets pile up. Zero turns moderation off.
    pub(crate) moderation: Duration,
    /// Whether tasks need not be `Send`.
    pub(crate) has_local_tasks: bool,
}

pub(crate) struct Job<C> {
    pub(crate) worker: Worker<()>,
    /// All that the process may use.
    pub(crate) cpus: Vec<usize>,
    pub(crate) placement: Placement,
    /// At least one.
    pub(crate) sockets: Vec<Socket>,
    pub(crate) config: watch::Receiver<C>,
    /// Replaces the one in each configuration.
    pub(crate) token_key: Option<TokenKey>,
    pub(crate) worker_settings: WorkerSettings,
    /// Cuts the grace period short.
    pub(crate) dismissed: watch::Receiver<bool>,
    pub(crate) started: mpsc::Sender<()>,
    /// Where retiring workers wait for each other.
    pub(crate) all_done: Arc<Barrier>,
    /// Closes when every worker has drained: each holds its receiver until it has no connections.
    pub(crate) draining: (watch::Sender<()>, watch::Receiver<()>),
}

impl<C: EngineConfig> Job<C> {
    pub(crate) fn run<E, A, F>(self, application: A) -> Result<(), Error>
    where
        E: Engine<Config = C>,
        A: Fn(E, Worker<E>) -> F,
        F: Future<Output = Result<(), BoxError>>,
    {
        let stop_all = StopOnDrop(self.worker.clone());
        if self.placement.pins {
            pin_to(&[self.sockets[0].cpu]).during("pin a worker")?;
        } else if self.placement.cpus != self.cpus {
            pin_to(&self.placement.cpus).during("keep a worker to its CPUs")?;
        }
        self.sockets[0].worker_clock.follow_this_thread();
        let cpus = self.cpus.clone();
        let (delay, counters) = (
            self.worker_settings.moderation,
            self.sockets[0].lane.counters.clone(),
        );
        let mut builder = runtime::Builder::new_current_thread();
        builder
            .enable_all()
            .on_thread_park(move || {
                if !delay.is_zero() && moderation::is_due() {
                    counters.naps.add(1);
                    thread::sleep(delay);
                }
            })
            .thread_name("quicpath-block")
            // Threads for blocking work would inherit the pin, and compete with their worker.
            .on_thread_start(move || _ = pin_to(&cpus));
        let has_local_tasks = self.worker_settings.has_local_tasks;
        let work = self.serve(application, stop_all);
        // Blocking tasks are not waited for: a read from a dead disk must not hold up the exit.
        if has_local_tasks {
            let runtime = builder
                .build_local(Default::default())
                .during("start a tokio runtime")?;
            let result = runtime.block_on(work);
            runtime.shutdown_background();
            result
        } else {
            let runtime = builder.build().during("start a tokio runtime")?;
            let result = runtime.block_on(work);
            runtime.shutdown_background();
            result
        }
    }

    async fn serve<E, A, F>(self, application: A, stop_all: StopOnDrop) -> Result<(), Error>
    where
        E: Engine<Config = C>,
        A: Fn(E, Worker<E>) -> F,
        F: Future<Output = Result<(), BoxError>>,
    {
        let Self {
            worker,
            mut dismissed,
            mut config,
            token_key,
            draining: (draining, has_connections),
            ..
        } = self;
        let latest = |config: &mut watch::Receiver<C>| {
            config.borrow_and_update().clone().with_token_key(token_key)
        };
        let (endpoints, breakage) =
            Endpoints::<E>::open(self.sockets, latest(&mut config), on_receive)?;
        let worker = worker.with_client(endpoints.client.clone());
        let _ = self.started.send(());
        drop(self.started);

        let index = worker.index;
        let failed = |cause| Error::WorkerFailed {
            worker: index,
            cause,
        };
        let run = |endpoint: &E| {
            let (endpoint, worker) = (endpoint.clone(), worker.clone());
            let caught = AssertUnwindSafe(async { application(endpoint, worker).await });
            caught.catch_unwind().map(move |outcome| match outcome {
                Ok(result) => result.map_err(failed),
                Err(panic) => Err(panicked(index, &*panic)),
            })
        };
        let mut applications: FuturesUnordered<_> = endpoints.servers.iter().map(run).collect();

        let retirement = async {
            worker.retiring().await;
            sleep(SETTLING_TIME).await;
            let _ = timeout(RETRY_LIFETIME, endpoints.servers_idle()).await;
            endpoints.ignore_new_clients();
            endpoints.servers_idle().await;
            self.all_done.wait().await;
        };
        let rotation = async {
            // It fails once the server is gone, and that has stopped the workers.
            while config.changed().await.is_ok() {
                endpoints.set_server_config(latest(&mut config));
            }
        };
        let mut is_broken = false;
        let mut result = tokio::select! {
            // A broken socket also ends the application's accept loop, and is the better reason.
            biased;
            cause = breakage => {
                // Behind an acceptor, nobody may ask for the result.
                tracing::error!("worker {index} has lost a socket, so the server stops: {cause}");
                is_broken = true;
                Err(failed(cause))
            }
            () = worker.stopping() => Ok(()),
            () = retirement => Ok(()),
            () = rotation => Ok(()),
            Some(result) = applications.next() => result,
        };
        drop(stop_all);

        endpoints.ignore_new_clients();
        let drained = async {
            endpoints.servers_idle().await;
            drop(has_connections);
            // A successor needs every socket, and an old process may have to read for older ones.
            draining.closed().await;
        };
        if result.is_err() {
            drop(drained);
        } else {
            let mut failures = applications
                .by_ref()
                .filter(|result| std::future::ready(result.is_err()));
            tokio::select! {
                _ = timeout(self.worker_settings.grace, drained) => {}
                Ok(_) = dismissed.wait_for(|&is_dismissed| is_dismissed) => {}
                Some(failure) = failures.next() => result = failure,
            }
        }

        let closed = endpoints.close().then(async |_| {
            // A broken endpoint is idle at once. Its connections' tasks have yet to run and tell
            // their handles, which may be on other threads.
            if is_broken {
                std::future::pending().await
            }
        });
        let wind_up = async {
            while let Some(last) = applications.next().await {
                if result.is_ok() {
                    result = last;
                }
            }
        };
        let _ = timeout(CLOSING_TIME, async { tokio::join!(wind_up, closed) }).await;
        result
    }
}

fn on_receive(batches: &[RecvMeta]) {
    moderation::observe(batches);
    arrivals::announce();
}

pub(crate) fn panicked(worker: usize, panic: &(dyn Any + Send)) -> Error {
    let text = panic.downcast_ref::<&str>().copied();
    let text = text.or_else(|| panic.downcast_ref::<String>().map(String::as_str));
    Error::WorkerPanicked {
        worker,
        message: text.unwrap_or("no message").into(),
    }
}
