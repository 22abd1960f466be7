//! A client that has sent its first packet.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    panic::{AssertUnwindSafe, catch_unwind},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Instant,
};

use quinn::{ConnectionError, ConnectionId, ServerConfig};

use super::{
    connecting::Connecting,
    connection::Connection,
    endpoint_state::{EndpointRef, internal_error},
};

/// A client that is yet to be answered, as [`quinn::Incoming`] is. Awaiting it accepts the client,
/// and dropping it refuses the client.
pub struct Incoming {
    /// `None` only between the answer and the drop.
    attempt: Option<quinn_proto::Incoming>,
    endpoint: EndpointRef,
}

const UNANSWERED: &str = "every answer consumes the `Incoming`";

impl Incoming {
    pub(super) fn new(attempt: quinn_proto::Incoming, endpoint: EndpointRef) -> Self {
        Self {
            attempt: Some(attempt),
            endpoint,
        }
    }

    /// Begins the handshake.
    pub fn accept(self) -> Result<Connecting, ConnectionError> {
        self.begin(None)
    }

    /// Begins the handshake with a configuration other than the endpoint's.
    pub fn accept_with(self, config: Arc<ServerConfig>) -> Result<Connecting, ConnectionError> {
        self.begin(Some(config))
    }

    fn begin(mut self, config: Option<Arc<ServerConfig>>) -> Result<Connecting, ConnectionError> {
        let (attempt, mut reply) = (self.attempt.take().expect(UNANSWERED), Vec::new());
        let mut endpoint = self.endpoint.state();
        endpoint.handshakes_in_turn += 1;
        self.endpoint.agenda.stir();
        // This runs the application's TLS callbacks.
        #[allow(clippy::result_large_err, reason = "quinn-proto's own error")]
        let accept = || {
            endpoint
                .proto
                .accept(attempt, Instant::now(), &mut reply, config)
        };
        match catch_unwind(AssertUnwindSafe(accept))
            .map_err(|_| internal_error("accepting the connection panicked"))?
        {
            Ok((id, proto)) => {
                endpoint.stats.accepted_handshakes += 1;
                Ok(Connecting::new(endpoint.add(id, proto)))
            }
            Err(error) => {
                if let Some(transmit) = error.response {
                    endpoint.reply(transmit, reply);
                }
                Err(error.cause)
            }
        }
    }

    /// Tells the client that it is refused.
    pub fn refuse(self) {}

    /// Asks the client to prove its address. That fails unless [`Self::may_retry`].
    pub fn retry(mut self) -> Result<(), RetryError> {
        let (attempt, mut reply) = (self.attempt.take().expect(UNANSWERED), Vec::new());
        let mut endpoint = self.endpoint.state();
        let transmit = endpoint.proto.retry(attempt, &mut reply).map_err(|error| {
            RetryError(Box::new(Self::new(
                error.into_incoming(),
                self.endpoint.clone(),
            )))
        })?;
        endpoint.reply(transmit, reply);
        Ok(())
    }

    /// Sends the client nothing.
    pub fn ignore(mut self) {
        let mut endpoint = self.endpoint.state();
        endpoint.stats.ignored_handshakes += 1;
        endpoint
            .proto
            .ignore(self.attempt.take().expect(UNANSWERED));
    }

    /// The address that the client sent to.
    pub fn local_ip(&self) -> Option<IpAddr> {
        self.attempt().local_ip()
    }

    /// The client's address, which may be forged unless [`Self::remote_address_validated`].
    pub fn remote_address(&self) -> SocketAddr {
        self.attempt().remote_address()
    }

    /// Whether the client has proved that it receives at its address.
    pub fn remote_address_validated(&self) -> bool {
        self.attempt().remote_address_validated()
    }

    /// Whether the client can still be sent a Retry.
    pub fn may_retry(&self) -> bool {
        self.attempt().may_retry()
    }

    /// The connection ID that the client first sent to.
    pub fn orig_dst_cid(&self) -> ConnectionId {
        *self.attempt().orig_dst_cid()
    }

    fn attempt(&self) -> &quinn_proto::Incoming {
        self.attempt.as_ref().expect(UNANSWERED)
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        if let Some(attempt) = self.attempt.take() {
            let mut endpoint = self.endpoint.state();
            endpoint.stats.refused_handshakes += 1;
            endpoint.refuse(attempt);
        }
    }
}

impl fmt::Debug for Incoming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Incoming").field(&self.attempt).finish()
    }
}

/// The client has had its Retry already.
#[derive(Debug, thiserror::Error)]
#[error("a client can be sent one Retry only; check `may_retry` first")]
pub struct RetryError(Box<Incoming>);

impl RetryError {
    /// The client, which is still to be answered.
    pub fn into_incoming(self) -> Incoming {
        *self.0
    }
}

/// What awaiting an [`Incoming`] awaits.
#[derive(Debug)]
pub struct IncomingFuture(Result<Connecting, ConnectionError>);

impl IntoFuture for Incoming {
    type Output = Result<Connection, ConnectionError>;
    type IntoFuture = IncomingFuture;

    fn into_future(self) -> IncomingFuture {
        IncomingFuture(self.accept())
    }
}

impl Future for IncomingFuture {
    type Output = Result<Connection, ConnectionError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let connecting = self.0.as_mut().map_err(|error| error.clone())?;
        Pin::new(connecting).poll(cx)
    }
}
