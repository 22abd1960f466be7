//! A connection during its handshake.

use std::{
    any::Any,
    fmt,
    net::{IpAddr, SocketAddr},
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
};

use quinn::ConnectionError;

use super::{
    connection::Connection,
    connection_state::{ConnectionRef, SharedConnection, Topic},
};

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
