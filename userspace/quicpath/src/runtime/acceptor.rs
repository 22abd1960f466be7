//! All workers behind one accept loop.

use std::net::SocketAddr;

use tokio::sync::{Mutex, mpsc};

use super::{server::Server, worker::Worker};
use crate::{
    error::{BoxError, Error},
    stack::{Endpoint, Incoming, ServerConfig},
};

/// Further clients wait in their workers' endpoints, within [`quinn::ServerConfig::max_incoming`].
const BACKLOG: usize = 64;

/// Yields the new clients of every worker, on any tokio runtime. [`Datapath::into_acceptor`](crate::Datapath::into_acceptor) makes one.
///
/// A connection's packets and timers stay on its worker, and its handles work from any thread.
/// Dropping the acceptor begins a shutdown, and does not wait for it. It has no endpoint to dial out
/// from: [`Datapath::serve`](crate::Datapath::serve) has.
#[derive(Debug)]
#[must_use = "dropping an acceptor shuts its server down"]
pub struct Acceptor {
    server: Server,
    clients: Mutex<mpsc::Receiver<Incoming>>,
    addresses: Vec<SocketAddr>,
}

impl Acceptor {
    /// The next client, or `None` once the server is shutting down. It is safe to cancel.
    ///
    /// Accepting the client runs the first step of TLS, and its worker receives nothing meanwhile.
    pub async fn accept(&self) -> Option<quinn::Incoming> {
        let mut clients = self.clients.lock().await;
        tokio::select! {
            biased;
            () = self.server.signals.stop.raised() => {}
            client = clients.recv() => return client,
        }
        // Dropping a client refuses it.
        clients.close();
        while clients.try_recv().is_ok() {}
        None
    }

    /// The addresses that it listens on, in the order they were given.
    pub fn local_addrs(&self) -> &[SocketAddr] {
        &self.addresses
    }

    /// As [`Server::set_server_config`].
    pub fn set_server_config(&self, config: ServerConfig) {
        self.server.set_server_config(config);
    }

    /// As [`Server::shutdown`]: connections get the grace period, and it returns at once.
    pub fn shutdown(&self) {
        self.server.shutdown();
    }

    /// As [`Server::finished`].
    pub async fn finished(&self) -> Result<(), Error> {
        self.server.finished().await
    }

    /// `serve` starts workers that run [`Feed::run`].
    pub(crate) fn start(
        addresses: Vec<SocketAddr>,
        serve: impl FnOnce(Feed) -> Result<Server, Error>,
    ) -> Result<Self, Error> {
        let (feed, clients) = mpsc::channel(BACKLOG);
        Ok(Self {
            server: serve(Feed(feed))?,
            clients: clients.into(),
            addresses,
        })
    }
}

impl Drop for Acceptor {
    /// The connections' tasks may need this very thread to end, so it must not wait for them.
    fn drop(&mut self) {
        if self.server.signals.stop.raise() {
            tracing::warn!(
                "the `Acceptor` was dropped, so its server shuts down; keep it for as long as you serve"
            );
        }
        self.server.let_workers_end_alone();
    }
}

/// A worker's end of an acceptor.
#[derive(Clone)]
pub(crate) struct Feed(mpsc::Sender<Incoming>);

impl Feed {
    pub(crate) async fn run(self, endpoint: Endpoint, worker: Worker) -> Result<(), BoxError> {
        let feed = async {
            while let Some(client) = endpoint.accept().await
                && self.0.send(client).await.is_ok()
            {}
        };
        tokio::select! {
            () = worker.stopping() => {}
            () = feed => {}
        }
        Ok(())
    }
}
