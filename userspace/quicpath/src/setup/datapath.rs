//! A datapath between binding and serving.

use std::{fmt, net::SocketAddr, os::fd::OwnedFd};

use super::{backend::Backend, monitor::Monitor};
use crate::{
    bpf::sources::Sources,
    error::{BoxError, Error},
    runtime::{job::WorkerSettings, server::Server, worker::Worker},
    stack::{Engine, ServerConfig, Socket, direct, set_token_key},
    takeover::{handover::Handover, keys::TokenKey, predecessor::Predecessor},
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
    pub(super) sources: Sources,
    pub(super) token_key: Option<TokenKey>,
    pub(super) handover: Option<Handover>,
    pub(super) predecessor: Option<Predecessor>,
}

impl Datapath {
    /// The back end in use, which is never [`Backend::Auto`].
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
    /// is also logged as a warning.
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

    /// Passes a descriptor, such as a TCP listener, to whoever [takes over](crate::Builder::upgradable).
    pub fn bequeath(&mut self, name: impl Into<String>, descriptor: OwnedFd) {
        if let Some(handover) = &mut self.handover {
            handover.descriptors.push((name.into(), descriptor));
        }
    }

    /// Starts the workers, each a pinned thread with a single-threaded tokio runtime, and runs
    /// `application` on each of them once for each address.
    ///
    /// When one of these futures ends, fails or panics, the whole server shuts down, because
    /// nobody would answer that worker's share of the clients.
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

    fn serve_on<E, A, F>(self, mut config: ServerConfig, application: A) -> Result<Server, Error>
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
        let mut by_worker: Vec<Vec<Socket>> = (0..self.workers()).map(|_| Vec::new()).collect();
        for socket in self.sockets {
            by_worker[socket.worker()].push(socket);
        }
        if let Some(key) = self.token_key {
            set_token_key(&mut config, key);
        }
        let mut server = Server::start(by_worker, config, self.worker_settings, application)?;
        if let Some(handover) = self.handover {
            server.await_successor(handover)?;
        }
        // Last, because a failure after it would leave nobody serving.
        if let Some(predecessor) = &self.predecessor {
            predecessor.commit()?;
        }
        Ok(server)
    }

    /// The endpoint of a datapath that [only dials out](crate::Builder::dial_from), on the current
    /// tokio runtime. It takes the place of [`quinn::Endpoint::client`].
    ///
    /// # Panics
    ///
    /// As [`Socket::open`] does.
    pub fn into_client(self) -> Result<quinn::Endpoint, Error> {
        Ok(Engine::open(self.into_client_socket()?, None, |_| {})?.0)
    }

    /// As [`Self::into_client`], on the [direct engine](direct).
    ///
    /// # Panics
    ///
    /// As [`direct::Endpoint::new`] does.
    pub fn into_direct_client(self) -> Result<direct::Endpoint, Error> {
        direct::Endpoint::new(self.into_client_socket()?, None)
    }

    fn into_client_socket(self) -> Result<Socket, Error> {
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
    /// Nobody can take over from those, and their tokens have the key of the caller's own
    /// [`quinn::ServerConfig`]. Only the end of a takeover can fail here.
    pub fn into_sockets(self) -> Result<Vec<Socket>, Error> {
        if let Some(predecessor) = &self.predecessor {
            predecessor.commit()?;
        }
        Ok(self.sockets)
    }
}

impl fmt::Debug for Datapath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Datapath")
            .field("backend", &self.backend)
            .field("sockets", &self.sockets)
            .finish_non_exhaustive()
    }
}
