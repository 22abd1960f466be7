//! The running workers, as seen from outside.

use std::{
    sync::{Arc, Mutex, mpsc},
    thread::{self, JoinHandle},
};

use tokio::sync::{Barrier, watch};

use super::{
    placement::Placement,
    worker::{Job, Worker, WorkerSettings, panicked},
};
use crate::{
    error::{BoxError, During, Error},
    host::cpus::allowed_cpus,
    stack::{Engine, EngineConfig, ServerConfig, Socket},
    sync::lock,
    takeover::handover::{Handover, HandoverThread, WorkerSignals},
};

/// Running workers. Dropping it shuts them down and waits for them.
///
/// One thread may shut it down while another waits. `C` is its kind of configuration.
#[derive(Debug)]
#[must_use = "dropping a server shuts it down"]
pub struct Server<C = ServerConfig> {
    config: Mutex<watch::Sender<C>>,
    pub(crate) signals: WorkerSignals,
    handover_thread: Mutex<Option<HandoverThread>>,
    /// Each worker holds a receiver for as long as it runs.
    running: watch::Sender<()>,
    threads: Mutex<Vec<JoinHandle<Result<(), Error>>>>,
}

impl<C> Server<C> {
    /// Gives every worker this configuration for new clients, as when a certificate is renewed.
    /// Connections that are open keep theirs, and the datapath keeps its key for tokens.
    pub fn set_server_config(&self, config: C) {
        lock(&self.config).send_replace(config);
    }

    /// Begins a graceful shutdown, and returns at once.
    ///
    /// New clients are ignored and [`Worker::stopping`] resolves. Connections go on until they
    /// end or the [grace period](crate::Builder::shutdown_grace) does, and are then closed.
    pub fn shutdown(&self) {
        self.signals.stop.raise();
    }

    /// Resolves once another process has taken over. The server stops when its connections have ended.
    pub async fn retiring(&self) {
        self.signals.retiring.raised().await;
    }

    /// Resolves when all workers have ended, after which [`Self::wait`] does not block.
    pub async fn stopped(&self) {
        self.running.closed().await;
    }

    /// Resolves when all workers have ended. A failure or panic of any is reported once.
    pub async fn finished(&self) -> Result<(), Error> {
        self.stopped().await;
        self.wait()
    }

    /// As [`Self::finished`], for a thread that runs no async tasks: it blocks.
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

    /// After this, dropping it waits for nothing, and no successor is answered.
    pub(super) fn let_workers_end_alone(&self) {
        if !self.running.is_closed() {
            lock(&self.threads).clear();
        }
    }

    pub(crate) fn prepare_for_successor(&mut self, handover: Handover) -> Result<(), Error> {
        self.handover_thread = Some(HandoverThread::start(handover, self.signals.clone())?).into();
        Ok(())
    }

    pub(crate) fn await_successor(&self) {
        if let Some(thread) = &*lock(&self.handover_thread) {
            thread.go_ahead();
        }
    }

    pub(crate) fn start<E, A, F>(
        sockets_by_worker: Vec<Vec<Socket>>,
        config: C,
        worker_settings: WorkerSettings,
        placement: &Placement,
        application: A,
    ) -> Result<Self, Error>
    where
        C: EngineConfig,
        E: Engine<Config = C>,
        A: Fn(E, Worker<E>) -> F + Clone + Send + 'static,
        F: Future<Output = Result<(), BoxError>>,
    {
        let cpus = allowed_cpus()?;
        let (config_sender, config) = watch::channel(config);
        let server = Self {
            config: config_sender.into(),
            signals: WorkerSignals::default(),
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
                    signals: server.signals.clone(),
                    client: None,
                },
                cpus: cpus.clone(),
                sockets,
                placement: placement.clone(),
                config: config.clone(),
                worker_settings,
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

impl<C> Drop for Server<C> {
    fn drop(&mut self) {
        self.shutdown();
        if let Err(error) = self.wait() {
            tracing::error!("{error}");
        }
    }
}
