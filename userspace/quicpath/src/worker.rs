//! The life of one worker: pin, open, serve, drain, close.

use std::{
    any::Any,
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
use quinn::{Endpoint, ServerConfig};
use tokio::{
    runtime,
    sync::{Barrier, watch},
    time::{sleep, timeout},
};

use crate::{BoxError, Error, Socket, error::During, naps, placement::pin_to};

/// How long closed connections and the application get to wind up.
const CLOSING_TIME: Duration = Duration::from_secs(1);

/// After a takeover, a client that was sent a Retry still comes back to this process.
const SETTLING_TIME: Duration = Duration::from_secs(1);
/// A process that still has connections waits for those clients as long as quinn's tokens last.
const RETRY_LIFETIME: Duration = Duration::from_secs(15);

/// Tells an application which worker it runs on, and when to wind down.
#[derive(Debug, Clone)]
pub struct Worker {
    pub(crate) index: usize,
    pub(crate) stop: watch::Sender<bool>,
    pub(crate) retiring: watch::Sender<bool>,
    pub(crate) client: Option<Endpoint>,
}

impl Worker {
    /// The worker's number, counted from zero.
    pub fn index(&self) -> usize {
        self.index
    }

    /// The worker's endpoint for dialling out, if [`Builder::dial_from`](crate::Builder::dial_from)
    /// asked for one. It is closed with the server's endpoints.
    pub fn client(&self) -> Option<&Endpoint> {
        self.client.as_ref()
    }

    /// Resolves when the worker next receives a datagram, so that housekeeping can sleep while there
    /// is no traffic. Await it on the worker's own thread.
    pub async fn next_datagram(&self) {
        crate::arrivals::next().await;
    }

    /// Resolves once the server is shutting down: the time to tell peers, as with GOAWAY.
    pub async fn stopping(&self) {
        // It cannot fail while `self` holds a sender.
        let _ = self.stop.subscribe().wait_for(|&stop| stop).await;
    }

    /// Resolves once another process has taken over. Connections go on for as long as they like,
    /// and the server stops after the last.
    pub async fn retiring(&self) {
        let _ = self
            .retiring
            .subscribe()
            .wait_for(|&is_retiring| is_retiring)
            .await;
    }
}

/// Stops all workers when one ends, however it ends.
struct StopOnDrop(Worker);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.stop.send_replace(true);
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Timing {
    pub(crate) grace: Duration,
    pub(crate) nap: Duration,
}

pub(crate) struct Job {
    pub(crate) worker: Worker,
    /// All that the process may use.
    pub(crate) cpus: Vec<usize>,
    /// At least one.
    pub(crate) sockets: Vec<Socket>,
    pub(crate) config: ServerConfig,
    pub(crate) timing: Timing,
    /// Cuts the grace period short.
    pub(crate) dismissed: watch::Receiver<bool>,
    pub(crate) started: mpsc::Sender<()>,
    /// Where retiring workers wait for each other.
    pub(crate) all_done: Arc<Barrier>,
    /// The same once they are told to stop. Each holds its receiver until it has no connections.
    pub(crate) draining: (watch::Sender<()>, watch::Receiver<()>),
}

impl Job {
    pub(crate) fn run<A, F>(self, application: A) -> Result<(), Error>
    where
        A: Fn(Endpoint, Worker) -> F,
        F: Future<Output = Result<(), BoxError>>,
    {
        let stop_all = StopOnDrop(self.worker.clone());
        pin_to(&[self.sockets[0].cpu]).during("pin a worker")?;
        let cpus = self.cpus.clone();
        let (nap, counters) = (self.timing.nap, self.sockets[0].counters.clone());
        let runtime = runtime::Builder::new_current_thread()
            .enable_all()
            .on_thread_park(move || {
                if !nap.is_zero() && naps::is_due() {
                    counters.naps.add(1);
                    thread::sleep(nap);
                }
            })
            .thread_name("quicpath-block")
            // Threads for blocking work would inherit the pin, and compete with their worker.
            .on_thread_start(move || _ = pin_to(&cpus))
            .build()
            .during("start a tokio runtime")?;
        let result = runtime.block_on(self.serve(application, stop_all));
        // A read from a dead disk must not hold up the exit.
        runtime.shutdown_background();
        result
    }

    async fn serve<A, F>(self, application: A, stop_all: StopOnDrop) -> Result<(), Error>
    where
        A: Fn(Endpoint, Worker) -> F,
        F: Future<Output = Result<(), BoxError>>,
    {
        let Self {
            mut worker,
            mut config,
            mut dismissed,
            draining: (draining, has_connections),
            ..
        } = self;
        let (mut endpoints, mut flush_tasks) = (Vec::new(), Vec::new());
        for socket in self.sockets {
            let (is_client, open) = (socket.is_client, socket.start()?);
            match is_client {
                true => worker.client = Some(open.endpoint(None)?),
                false => endpoints.push(open.endpoint(Some(config.clone()))?),
            }
            flush_tasks.push(open.flush_task);
        }
        let _ = self.started.send(());
        drop(self.started);

        let index = worker.index;
        let failed = |cause| Error::WorkerFailed {
            worker: index,
            cause,
        };
        let run = |endpoint: &Endpoint| {
            let (endpoint, worker) = (endpoint.clone(), worker.clone());
            let caught = AssertUnwindSafe(async { application(endpoint, worker).await });
            caught.catch_unwind().map(move |outcome| match outcome {
                Ok(result) => result.map_err(failed),
                Err(panic) => Err(panicked(index, &*panic)),
            })
        };
        let mut applications: FuturesUnordered<_> = endpoints.iter().map(run).collect();

        // Without any configuration, quinn would answer a new client with a stateless reset.
        config.max_incoming(0);
        let ignore_new_clients = || {
            for endpoint in &endpoints {
                endpoint.set_server_config(Some(config.clone()));
            }
        };
        let retirement = async {
            worker.retiring().await;
            sleep(SETTLING_TIME).await;
            let _ = timeout(RETRY_LIFETIME, all_idle(&endpoints)).await;
            ignore_new_clients();
            all_idle(&endpoints).await;
            self.all_done.wait().await;
        };
        let mut result = tokio::select! {
            // A broken socket also ends the application's accept loop, and is the better reason.
            biased;
            (ended, ..) = select_all(flush_tasks) => Err(match ended {
                Ok(result) => failed(result.err().map_or("its socket is gone".into(), Into::into)),
                Err(error) => failed(error.into()),
            }),
            () = worker.stopping() => Ok(()),
            () = retirement => Ok(()),
            Some(result) = applications.next() => result,
        };
        drop(stop_all);

        ignore_new_clients();
        let drained = async {
            all_idle(&endpoints).await;
            drop(has_connections);
            // An old process may have to read for older ones, and to hand every socket to a restart.
            if *worker.retiring.borrow() {
                draining.closed().await;
            }
        };
        if result.is_err() {
            drop(drained);
        } else {
            let mut failures = applications
                .by_ref()
                .filter(|result| std::future::ready(result.is_err()));
            tokio::select! {
                _ = timeout(self.timing.grace, drained) => {}
                Ok(_) = dismissed.wait_for(|&is_dismissed| is_dismissed) => {}
                Some(failure) = failures.next() => result = failure,
            }
        }

        let endpoints: Vec<Endpoint> = endpoints.iter().chain(worker.client()).cloned().collect();
        for endpoint in &endpoints {
            endpoint.close(0u32.into(), b"shutting down");
        }
        let wind_up = async {
            while let Some(last) = applications.next().await {
                if result.is_ok() {
                    result = last;
                }
            }
        };
        let _ = timeout(CLOSING_TIME, async {
            tokio::join!(wind_up, all_idle(&endpoints))
        })
        .await;
        result
    }
}

async fn all_idle(endpoints: &[Endpoint]) {
    join_all(endpoints.iter().map(Endpoint::wait_idle)).await;
}

pub(crate) fn panicked(worker: usize, panic: &(dyn Any + Send)) -> Error {
    let text = panic.downcast_ref::<&str>().copied();
    let text = text.or_else(|| panic.downcast_ref::<String>().map(String::as_str));
    Error::WorkerPanicked {
        worker,
        message: text.unwrap_or("no message").into(),
    }
}
