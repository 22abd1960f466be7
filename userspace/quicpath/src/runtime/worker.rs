//! The life of one worker: pin, open, serve, drain, close.

use std::{
    any::Any,
    cell::RefCell,
    num::NonZeroU64,
    panic::AssertUnwindSafe,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use futures_util::{
    FutureExt, StreamExt,
    future::{join_all, select_all},
    stream::FuturesUnordered,
};
use rustix::thread::set_current_timer_slack;
use tokio::{
    runtime,
    sync::{Barrier, watch},
    time::{sleep, timeout},
};

use super::{placement::Placement, traffic};
use crate::{
    error::{BoxError, During, Error},
    host::{cpus::pin_to, sys::shorten_time_slice},
    lane::parts::{Progress, Stage},
    stack::{Endpoint, Engine, EngineConfig, Owner, Socket},
    sync::Flag,
    takeover::{handover::WorkerSignals, keys::TokenKey},
};

/// How long closed connections and the application get to wind up.
const CLOSING_TIME: Duration = Duration::from_secs(1);

/// With a shorter slice than theirs, the kernel's NAPI threads let a worker end its turn before they
/// take its core, and then find more packets. In the benchmark's `hosts` lab, rpc does 1.16× the work.
const TIME_SLICE: Duration = Duration::from_micros(500);
/// With the usual 50 µs, a pause ends on a NAPI thread's timer, and the worker runs before that thread
/// has delivered. That would leave a fan-out 0.87 of its rate.
const TIMER_SLACK_NANOS: u64 = 1000;

/// After a takeover, a client that was sent a Retry still comes back to this process.
const SETTLING_TIME: Duration = Duration::from_secs(1);
/// A process that still has connections waits for those clients as long as Retry tokens last.
const RETRY_LIFETIME: Duration = Duration::from_secs(15);

/// Tells an application which worker it runs on, and when to wind down. `E` is its kind of endpoint.
#[derive(Debug, Clone)]
pub struct Worker<E = Endpoint> {
    pub(super) index: usize,
    pub(super) signals: WorkerSignals,
    pub(super) client: Option<E>,
}

impl<E> Worker<E> {
    /// The worker's number, counted from zero.
    pub fn index(&self) -> usize {
        self.index
    }

    /// The worker's endpoint for dialling out, if [`Builder::dial_from`](crate::Builder::dial_from)
    /// asked for one. It is closed with the server's endpoints.
    pub fn client(&self) -> Option<&E> {
        self.client.as_ref()
    }

    /// Resolves when the worker next receives a datagram, so that housekeeping can sleep while there
    /// is no traffic. Await it on the worker's own thread.
    pub async fn next_datagram(&self) {
        traffic::next_datagram().await;
    }

    /// Resolves once the server is shutting down: the time to tell peers, as with GOAWAY.
    pub async fn stopping(&self) {
        self.signals.stop.raised().await;
    }

    /// Resolves once another process has taken over. Connections go on for as long as they like,
    /// and the server stops after the last.
    pub async fn retiring(&self) {
        self.signals.retiring.raised().await;
    }
}

/// Stops all workers when one ends, however it ends.
struct StopOnDrop(Flag);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.raise();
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

/// All that one worker's thread needs.
pub(super) struct Job<C> {
    pub(super) worker: Worker<()>,
    /// All that the process may use.
    pub(super) cpus: Vec<usize>,
    pub(super) placement: Placement,
    /// At least one.
    pub(super) sockets: Vec<Socket>,
    pub(super) config: watch::Receiver<C>,
    pub(super) worker_settings: WorkerSettings,
    pub(super) started: mpsc::Sender<()>,
    /// Where retiring workers wait for each other.
    pub(super) all_done: Arc<Barrier>,
    /// Closes when every worker has drained: each holds its receiver until it has no connections.
    pub(super) draining: (watch::Sender<()>, watch::Receiver<()>),
}

impl<C: EngineConfig> Job<C> {
    pub(super) fn run<E, A, F>(self, application: A) -> Result<(), Error>
    where
        E: Engine<Config = C>,
        A: Fn(E, Worker<E>) -> F,
        F: Future<Output = Result<(), BoxError>>,
    {
        let stop_all = StopOnDrop(self.worker.signals.stop.clone());
        if self.placement.pins {
            pin_to(&[self.sockets[0].cpu]).during("pin a worker")?;
        } else if self.placement.cpus != self.cpus {
            pin_to(&self.placement.cpus).during("keep a worker to its CPUs")?;
        }
        let slack = set_current_timer_slack(NonZeroU64::new(TIMER_SLACK_NANOS));
        if let Err(error) = shorten_time_slice(TIME_SLICE).and(slack.map_err(Into::into)) {
            tracing::info!(
                "a worker is scheduled as usual, which is slower: {error}; allow sched_setattr and prctl"
            );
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
                if !delay.is_zero() && traffic::is_pause_due() {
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
            mut config,
            draining: (draining, has_connections),
            ..
        } = self;
        let latest = |config: &mut watch::Receiver<C>| config.borrow_and_update().clone();
        let (endpoints, breakage) = Endpoints::<E>::open(self.sockets, latest(&mut config))?;
        let worker = Worker {
            index: worker.index,
            signals: worker.signals,
            client: endpoints.client.clone(),
        };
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
                () = worker.signals.dismissed.raised() => {}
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

pub(super) fn panicked(worker: usize, panic: &(dyn Any + Send)) -> Error {
    let text = panic.downcast_ref::<&str>().copied();
    let text = text.or_else(|| panic.downcast_ref::<String>().map(String::as_str));
    Error::WorkerPanicked {
        worker,
        message: text.unwrap_or("no message").into(),
    }
}

/// One worker's endpoints, and the few things that it does to all of them.
struct Endpoints<E: Engine> {
    /// One for each address.
    servers: Vec<E>,
    client: Option<E>,
    config: RefCell<E::Config>,
    /// Replaces the one in each configuration.
    token_key: Option<TokenKey>,
    /// All of its lanes share it.
    progress: Progress,
}

impl<E: Engine> Endpoints<E> {
    /// Opens at least one socket, a listener's first. Also returns a future that resolves only if a socket breaks.
    fn open(
        sockets: Vec<Socket>,
        config: E::Config,
    ) -> Result<(Self, impl Future<Output = BoxError>), Error> {
        let (mut servers, mut client, mut tasks) = (Vec::new(), None, Vec::new());
        let (progress, token_key) = (Progress::default(), sockets[0].identity.token_key);
        let config = config.with_token_key(token_key);
        for mut socket in sockets {
            let is_client = socket.is_client();
            socket.lane.progress = progress.clone();
            let config = (!is_client).then(|| config.clone());
            let (endpoint, task) = E::open(socket, config, Owner::Worker(traffic::observe))?;
            if is_client {
                client = Some(endpoint);
            } else {
                servers.push(endpoint);
            }
            tasks.push(task);
        }
        let breakage = async {
            match select_all(tasks).await.0 {
                Ok(Ok(())) => {
                    "its endpoint has given up its socket; do not rebind a worker's endpoint".into()
                }
                Ok(Err(error)) => error.into(),
                Err(error) => error.into(),
            }
        };
        let endpoints = Self {
            servers,
            client,
            config: config.into(),
            token_key,
            progress,
        };
        Ok((endpoints, breakage))
    }

    fn set_server_config(&self, config: E::Config) {
        let mut config = config.with_token_key(self.token_key);
        if self.progress.has_reached(Stage::Draining) {
            config.ignore_new_clients();
        }
        for endpoint in &self.servers {
            endpoint.set_server_config(config.clone());
        }
        self.config.replace(config);
    }

    /// The lanes drop first packets, whatever configuration the application sets. Ours also stops
    /// the clients that come back from a Retry, which have one of our IDs.
    fn ignore_new_clients(&self) {
        self.progress.advance_to(Stage::Draining);
        let config = self.config.borrow().clone();
        self.set_server_config(config);
    }

    /// Resolves when no accepted connection is left.
    async fn servers_idle(&self) {
        join_all(self.servers.iter().map(E::wait_idle)).await;
    }

    /// Closes every connection now. The future resolves when their peers have had time to hear of it.
    fn close(&self) -> impl Future {
        self.progress.advance_to(Stage::Closing);
        let all = || self.servers.iter().chain(&self.client);
        for endpoint in all() {
            endpoint.close();
        }
        join_all(all().map(E::wait_idle))
    }
}
