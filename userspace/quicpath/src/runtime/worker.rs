//! A worker, as its application sees it.

use tokio::sync::watch;

use super::arrivals;
use crate::stack::Endpoint;

/// Tells an application which worker it runs on, and when to wind down. `E` is its kind of endpoint.
#[derive(Debug, Clone)]
pub struct Worker<E = Endpoint> {
    pub(super) index: usize,
    pub(super) stop: watch::Sender<bool>,
    pub(super) retiring: watch::Sender<bool>,
    pub(super) client: Option<E>,
}

impl Worker<()> {
    pub(super) fn with_client<E>(self, client: Option<E>) -> Worker<E> {
        Worker {
            index: self.index,
            stop: self.stop,
            retiring: self.retiring,
            client,
        }
    }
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
        arrivals::next().await;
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
