//! The running workers, as seen from outside.

use std::{
    sync::{Arc, Mutex, mpsc},
    thread::{self, JoinHandle},
};

use tokio::sync::{Barrier, watch};

use super::{
    job::{Job, WorkerSettings, panicked},
    worker::Worker,
};
use crate::{
    error::{BoxError, During, Error},
    host::cpus::allowed_cpus,
    stack::{Engine, ServerConfig, Socket},
    sync::lock,
    takeover::handover::{Handover, HandoverThread, WorkerSignals},
};

/// Running workers. Dropping it shuts them down and waits for them.
///
/// One thread may shut it down while another waits.
#[derive(Debug)]
#[must_use = "dropping a server shuts it down"]
pub struct Server {
    stop: watch::Sender<bool>,
    retiring: watch::Sender<bool>,
    dismissed: watch::Sender<bool>,
    handover_thread: Mutex<Option<HandoverThread>>,
    /// Each worker holds a receiver for as long as it runs.
    running: watch::Sender<()>,
    threads: Mutex<Vec<JoinHandle<Result<(), Error>>>>,
}

impl Server {
    /// Begins a graceful shutdown, and returns at once.
    ///
    /// New clients are ignored and [`Worker::stopping`] resolves. Connections go on until they
    /// end or the [grace period](crate::Builder::shutdown_grace) does, and are then closed.
    pub fn shutdown(&self) {
        self.stop.send_replace(true);
    }

    /// Resolves once another process has taken over. The server stops when its connections have ended.
    pub async fn retiring(&self) {
        let _ = self
            .retiring
            .subscribe()
            .wait_for(|&is_retiring| is_retiring)
            .await;
    }

    /// Resolves when all workers have ended, after which [`Self::wait`] does not block.
    pub async fn stopped(&self) {
        self.running.closed().await;
    }

    /// Blocks until all workers have ended. A failure or panic of any is reported once.
    pub fn wait(&self) -> Result<(), Error> {
        let mut threads = lock(&self.threads);
        let results = threads.drain(..).enumerate().map(|(index, thread)| {
            (thread.join()).unwrap_or_else(|panic| Err(panicked(index, &*panic)))
        });
        // Collected first, so that all are joined whichever fails.
        let results: Vec<_> = results.collect();
        lock(&self.handover_thread).take();
        results.into_iter().collect()
    }

    pub(crate) fn await_successor(&mut self, handover: Handover) -> Result<(), Error> {
        let signals = WorkerSignals {
            retiring: self.retiring.clone(),
            stop: self.stop.clone(),
            dismissed: self.dismissed.clone(),
        };
        self.handover_thread = Some(HandoverThread::start(handover, signals)?).into();
        Ok(())
    }

    pub(crate) fn start<E, A, F>(
        sockets_by_worker: Vec<Vec<Socket>>,
        config: ServerConfig,
        worker_settings: WorkerSettings,
        application: A,
    ) -> Result<Self, Error>
    where
        E: Engine,
        A: Fn(E, Worker<E>) -> F + Clone + Send + 'static,
        F: Future<Output = Result<(), BoxError>>,
    {
        let cpus = allowed_cpus()?;
        let server = Self {
            stop: watch::Sender::new(false),
            retiring: watch::Sender::new(false),
            dismissed: watch::Sender::new(false),
            handover_thread: Mutex::default(),
            running: watch::Sender::new(()),
            threads: Mutex::default(),
        };
        let all_done = Arc::new(Barrier::new(sockets_by_worker.len()));
        let draining = watch::channel(());
        let (started, starts) = mpsc::channel();
        for (index, sockets) in sockets_by_worker.into_iter().enumerate() {
            let job = Job {
                worker: Worker {
                    index,
                    stop: server.stop.clone(),
                    retiring: server.retiring.clone(),
                    client: None,
                },
                cpus: cpus.clone(),
                sockets,
                config: config.clone(),
                worker_settings,
                dismissed: server.dismissed.subscribe(),
                started: started.clone(),
                all_done: all_done.clone(),
                draining: draining.clone(),
            };
            let (application, running) = (application.clone(), server.running.subscribe());
            let thread = thread::Builder::new().name(format!("quicpath-{index}"));
            let thread = thread.spawn(move || {
                let _running = running;
                job.run(application)
            });
            lock(&server.threads).push(thread.during("start a worker")?);
        }
        drop((started, draining));
        // A worker that cannot start has stopped the others.
        if starts.iter().count() < lock(&server.threads).len() {
            server.wait()?;
        }
        Ok(server)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.shutdown();
        if let Err(error) = self.wait() {
            tracing::error!("{error}");
        }
    }
}
