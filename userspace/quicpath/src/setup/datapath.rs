//! A datapath between binding and serving.

use std::{fmt, mem, net::SocketAddr, os::fd::OwnedFd, sync::Arc};

use super::{builder::Backend, monitor::Monitor, observer::Observer};
use crate::{
    bpf::sources::Sources,
    error::{BoxError, Error},
    lane::misrouted::Inbox,
    runtime::{
        acceptor::Acceptor, placement::Placement, server::Server, worker::Worker,
        worker::WorkerSettings,
    },
    stack::{Engine, EngineConfig, Keys, Owner, Socket, direct},
    takeover::{
        handover::{Handover, WorkerSignals},
        keys::TokenKey,
        predecessor::Predecessor,
    },
};

/// Bound ports and an attached back end that nobody serves yet.
pub struct Datapath {
    pub(super) backend: Backend,
    pub(super) zero_copy: bool,
    pub(super) addresses: Vec<SocketAddr>,
    pub(super) fallbacks: Vec<String>,
    pub(super) monitor: Monitor,
    pub(super) sockets: Vec<Socket>,
    pub(super) worker_settings: WorkerSettings,
    pub(super) placement: Placement,
    pub(super) observer: Option<Arc<Observer>>,
    pub(super) sources: Sources,
    pub(super) token_key: Option<TokenKey>,
    pub(super) handover: Option<Handover>,
    pub(super) predecessor: Option<Predecessor>,
}

impl Datapath {
    /// The back end that carries packets at the start, which is never [`Backend::Auto`].
    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// Whether the kernel confirmed zero-copy mode on every AF_XDP socket at the start.
    pub fn is_zero_copy(&self) -> bool {
        self.zero_copy
    }

    /// The number of workers.
    pub fn workers(&self) -> usize {
        self.monitor.workers as usize
    }

    /// The addresses that it listens on, in the order they were given.
    pub fn local_addrs(&self) -> &[SocketAddr] {
        &self.addresses
    }

    /// One line for each faster choice that could not be had, with the cause and the remedy. Each
    /// is also logged as a warning. [`Monitor::fallbacks`] has them as typed values, and later ones too.
    pub fn fallbacks(&self) -> &[String] {
        &self.fallbacks
    }

    /// A handle for reading counters while the datapath serves.
    pub fn monitor(&self) -> Monitor {
        self.monitor.clone()
    }

    /// A handle for changing who is let in while the datapath serves.
    pub fn sources(&self) -> Sources {
        self.sources.clone()
    }

    /// For a configuration that you give to a `quinn::Endpoint` yourself.
    pub fn keys(&self) -> Keys {
        Keys(self.token_key)
    }

    /// Passes a descriptor, such as a TCP listener, to whoever [takes over](crate::Builder::upgradable).
    pub fn bequeath(&mut self, name: impl Into<String>, descriptor: OwnedFd) {
        if let Some(handover) = &mut self.handover {
            handover.descriptors.push((name.into(), descriptor));
        }
    }

    /// Has `announce` run just before this datapath commits to its [takeover](crate::Builder::take_over),
    /// and never if there is none. It is the place to tell a supervisor that the program is ready: if
    /// the process ends or stalls before `announce` has returned, the old server goes on.
    pub fn before_commit(&mut self, announce: impl FnOnce() + Send + Sync + 'static) {
        if let Some(predecessor) = &mut self.predecessor {
            predecessor.before_commit = Some(Box::new(announce));
        }
    }

    /// What answers for the datapath, if it is [observed](crate::Builder::observe).
    #[cfg(feature = "observe")]
    pub fn observer(&self) -> Option<Arc<Observer>> {
        self.observer.clone()
    }

    /// The one endpoint of a datapath with [one worker](crate::Builder::workers) and one address, on
    /// the current tokio runtime. Unlike [`server`](crate::server), it has quicpath's connection IDs,
    /// and with them the builder's filters and keys.
    ///
    /// Nobody can take over from it. Pass a later configuration through [`Self::keys`].
    ///
    /// # Panics
    ///
    /// As [`Socket::open`] does.
    pub fn into_server(self, config: quinn::ServerConfig) -> Result<quinn::Endpoint, Error> {
        self.into_lone_server(config)
    }

    /// As [`Self::into_server`], for noq.
    #[cfg(feature = "noq")]
    pub fn into_noq_server(self, config: noq::ServerConfig) -> Result<noq::Endpoint, Error> {
        self.into_lone_server(config)
    }

    fn into_lone_server<E: Engine>(mut self, config: E::Config) -> Result<E, Error> {
        let dials_out = self.sockets.iter().any(Socket::is_client);
        check_lone_server(self.addresses.len(), self.workers(), dials_out)?;
        let (inboxes, socket) = (inboxes(&self.sockets), self.sockets.remove(0));
        let config = config.with_token_key(self.token_key);
        let (endpoint, _) = E::open(socket, Some(config), Owner::Caller)?;
        self.commit(WorkerSignals::default(), &inboxes)?;
        Ok(endpoint)
    }

    /// Starts the workers, and returns one handle that accepts the clients of them all.
    pub fn into_acceptor(self, config: quinn::ServerConfig) -> Result<Acceptor, Error> {
        if self.sockets.iter().any(Socket::is_client) {
            return Err(Error::InvalidSettings(
                "an acceptor has no endpoint to dial out from; drop `dial_from`, or use `serve`"
                    .into(),
            ));
        }
        Acceptor::start(self.addresses.clone(), |feed| {
            self.serve(config, move |endpoint, worker| {
                feed.clone().run(endpoint, worker)
            })
        })
    }

    /// Starts the workers, each a pinned thread with a single-threaded tokio runtime, and runs
    /// `application` on each of them once for each address.
    ///
    /// When one of these futures ends, fails or panics, the whole server shuts down, because
    /// nobody would answer that worker's share of the clients. The futures need not be `Send`.
    ///
    /// The endpoints refuse `rebind`, which would cut a worker off from its clients. Prefer
    /// [`Server::set_server_config`] to an endpoint's own, which changes only one worker.
    ///
    /// With a [key file](crate::Builder::key_file), or if [upgradable](crate::Builder::upgradable),
    /// the datapath's own key replaces the one for tokens.
    pub fn serve<A, F>(self, config: quinn::ServerConfig, application: A) -> Result<Server, Error>
    where
        A: Fn(quinn::Endpoint, Worker) -> F + Clone + Send + 'static,
        F: Future<Output = Result<(), BoxError>>,
    {
        self.serve_on(config, application)
    }

    /// As [`Self::serve`], with the endpoints of the [direct engine](direct). The workers' tasks can
    /// call [`tokio::task::spawn_local`].
    pub fn serve_direct<A, F>(
        mut self,
        config: quinn::ServerConfig,
        application: A,
    ) -> Result<Server, Error>
    where
        A: Fn(direct::Endpoint, Worker<direct::Endpoint>) -> F + Clone + Send + 'static,
        F: Future<Output = Result<(), BoxError>>,
    {
        self.worker_settings.has_local_tasks = true;
        self.serve_on(config, application)
    }

    /// As [`Self::serve`], with noq's endpoints.
    #[cfg(feature = "noq")]
    pub fn serve_noq<A, F>(
        self,
        config: noq::ServerConfig,
        application: A,
    ) -> Result<Server<noq::ServerConfig>, Error>
    where
        A: Fn(noq::Endpoint, Worker<noq::Endpoint>) -> F + Clone + Send + 'static,
        F: Future<Output = Result<(), BoxError>>,
    {
        self.serve_on(config, application)
    }

    fn serve_on<E, A, F>(
        mut self,
        config: E::Config,
        application: A,
    ) -> Result<Server<E::Config>, Error>
    where
        E: Engine,
        A: Fn(E, Worker<E>) -> F + Clone + Send + 'static,
        F: Future<Output = Result<(), BoxError>>,
    {
        if self.addresses.is_empty() {
            return Err(Error::InvalidSettings(
                "this datapath only dials out; give its builder an address to listen on".into(),
            ));
        }
        let inboxes = inboxes(&self.sockets);
        let mut by_worker: Vec<Vec<Socket>> = (0..self.workers()).map(|_| Vec::new()).collect();
        for socket in mem::take(&mut self.sockets) {
            by_worker[socket.worker()].push(socket);
        }
        let mut server = Server::start(
            by_worker,
            config,
            self.worker_settings,
            &self.placement,
            application,
        )?;
        if let Some(handover) = self.handover.take() {
            server.prepare_for_successor(handover)?;
        }
        if self.predecessor.is_some() && server.signals.stop.is_raised() {
            server.wait()?;
            return Err(Error::InvalidSettings(
                "the application ended before the takeover did; keep its future running".into(),
            ));
        }
        self.commit(server.signals.clone(), &inboxes)?;
        server.await_successor();
        Ok(server)
    }

    /// Has a predecessor retire. It comes last, because a failure after it would leave nobody serving.
    fn commit(&mut self, signals: WorkerSignals, inboxes: &[Inbox]) -> Result<(), Error> {
        if let Some(predecessor) = self.predecessor.take() {
            predecessor.commit(inboxes)?;
        }
        if let Some(observer) = &self.observer {
            observer.start(self.monitor(), self.sources(), &self.addresses, signals);
        }
        Ok(())
    }

    pub(super) fn add_observer(&mut self, observer: Observer) -> Result<(), Error> {
        for (name, descriptor) in observer.bequests()? {
            self.bequeath(name, descriptor);
        }
        let observer = self.observer.insert(observer.into());
        for socket in &mut self.sockets {
            socket.lane.companion = Some(observer.clone());
        }
        Ok(())
    }

    /// The endpoint of a datapath that [only dials out](crate::Builder::dial_from), on the current
    /// tokio runtime. It takes the place of [`quinn::Endpoint::client`].
    ///
    /// # Panics
    ///
    /// As [`Socket::open`] does.
    pub fn into_client(self) -> Result<quinn::Endpoint, Error> {
        Ok(Engine::open(self.into_client_socket()?, None, Owner::Caller)?.0)
    }

    /// As [`Self::into_client`], on the [direct engine](direct).
    ///
    /// # Panics
    ///
    /// As [`direct::Endpoint::new`] does.
    pub fn into_direct_client(self) -> Result<direct::Endpoint, Error> {
        direct::Endpoint::new(self.into_client_socket()?, None)
    }

    fn into_client_socket(mut self) -> Result<Socket, Error> {
        if self.addresses.is_empty() {
            self.commit(WorkerSignals::default(), &[])?;
        }
        match <[Socket; 1]>::try_from(self.sockets) {
            Ok([socket]) if socket.is_client() => Ok(socket),
            _ => Err(Error::InvalidSettings(
                "a lone client has `dial_from`, one worker and no listener; \
                 use `serve` or `into_sockets` for more"
                    .into(),
            )),
        }
    }

    /// One socket for each address and worker, then the client sockets, for those who bring their own threads.
    ///
    /// Nobody can take over from those. Pass their configuration through [`Self::keys`].
    /// Only the end of a takeover can fail here.
    pub fn into_sockets(mut self) -> Result<Vec<Socket>, Error> {
        self.commit(WorkerSignals::default(), &[])?;
        Ok(self.sockets)
    }
}

pub(super) fn check_lone_server(
    addresses: usize,
    workers: usize,
    dials_out: bool,
) -> Result<(), Error> {
    let message = if addresses > 1 {
        "one endpoint has one address; make each with `quicpath::server`, or use `into_acceptor` or `serve`"
    } else if dials_out {
        "one endpoint dials out from the address that it listens on; drop `dial_from`"
    } else if workers > 1 {
        "one endpoint is one worker; use `workers(1)`, or `into_acceptor` or `serve` for more"
    } else {
        return Ok(());
    };
    Err(Error::InvalidSettings(message.into()))
}

/// Those of the listeners' lanes.
pub(super) fn inboxes(sockets: &[Socket]) -> Vec<Inbox> {
    let inbox = |Socket { lane, .. }: &Socket| {
        Some((lane.admission.as_ref()?.exchange).inbox(lane.counters.clone()))
    };
    sockets.iter().filter_map(inbox).collect()
}

impl fmt::Debug for Datapath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Datapath")
            .field("backend", &self.backend)
            .field("sockets", &self.sockets)
            .finish_non_exhaustive()
    }
}
