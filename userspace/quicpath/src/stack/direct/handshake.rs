//! A client that has sent its first packet, and a connection during its handshake.

use std::{
    any::Any,
    fmt,
    net::{IpAddr, SocketAddr},
    panic::{AssertUnwindSafe, catch_unwind},
    pin::Pin,
    rc::Rc,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Instant,
};

use quinn::{ConnectionError, ConnectionId, ServerConfig};

use super::{
    connection::Connection,
    connection_state::{ConnectionRef, SharedConnection, Topic},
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

/// A handshake in progress, as [`quinn::Connecting`] is. Await it for the connection.
pub struct Connecting {
    /// `None` once the future has resolved, so that it no longer keeps the connection open.
    handle: Option<ConnectionRef>,
}

impl Connecting {
    pub(super) fn new(handle: ConnectionRef) -> Self {
        Self {
            handle: Some(handle),
        }
    }

    /// The connection before its handshake has ended. A server always gets it, and a client if it
    /// can send 0-RTT data.
    ///
    /// An attacker can replay what a client sends meanwhile, and a server does not yet know who
    /// its client is.
    pub fn into_0rtt(self) -> Result<(Connection, ZeroRttAccepted), Self> {
        let handle = self.handle().clone();
        let is_ready = {
            let proto = &handle.state().proto;
            proto.side().is_server() || proto.has_0rtt()
        };
        if !is_ready {
            return Err(self);
        }
        let accepted = ZeroRttAccepted(handle.shared());
        Ok((Connection::new(handle), accepted))
    }

    /// What the peer's hello said, as soon as that is known.
    pub async fn handshake_data(&mut self) -> Result<Box<dyn Any>, ConnectionError> {
        let known = || {
            let state = self.handle().state();
            let data = state.proto.crypto_session().handshake_data();
            data.map(Ok).or_else(|| state.error.clone().map(Err))
        };
        self.handle().waiters.until(Topic::Handshake, known).await
    }

    /// The address that the peer sent to, on a server.
    pub fn local_ip(&self) -> Option<IpAddr> {
        self.handle().state().proto.local_ip()
    }

    /// The peer's address.
    pub fn remote_address(&self) -> SocketAddr {
        self.handle().state().proto.remote_address()
    }

    fn handle(&self) -> &ConnectionRef {
        self.handle
            .as_ref()
            .expect("a `Connecting` is not used after it has resolved")
    }
}

impl Future for Connecting {
    type Output = Result<Connection, ConnectionError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let handle = self.handle().clone();
        let outcome = ready!(poll_handshake(&handle, cx));
        self.handle = None;
        Poll::Ready(outcome.map(|()| Connection::new(handle)))
    }
}

/// Resolves when the handshake ends. On a client, it says whether the server took the 0-RTT data.
pub struct ZeroRttAccepted(Rc<SharedConnection>);

impl Future for ZeroRttAccepted {
    type Output = bool;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<bool> {
        poll_handshake(&self.0, cx)
            .map(|ended| ended.is_ok() && self.0.state().proto.accepted_0rtt())
    }
}

fn poll_handshake(
    shared: &SharedConnection,
    cx: &Context<'_>,
) -> Poll<Result<(), ConnectionError>> {
    let state = shared.state();
    if state.is_established {
        return Poll::Ready(Ok(()));
    }
    if let Some(error) = &state.error {
        return Poll::Ready(Err(error.clone()));
    }
    shared.waiters.register_sole(Topic::Handshake, cx.waker());
    Poll::Pending
}

impl fmt::Debug for Connecting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connecting").finish_non_exhaustive()
    }
}

impl fmt::Debug for ZeroRttAccepted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ZeroRttAccepted").finish_non_exhaustive()
    }
}
