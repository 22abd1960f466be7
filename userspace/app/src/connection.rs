//! The life of one QUIC connection: its handshake, the protocol that it asked for, and its end.

use std::{net::SocketAddr, pin::pin, rc::Rc, sync::Arc, time::Duration};

use anyhow::{Result, bail};
use futures_util::FutureExt;
use quinn::crypto::rustls::HandshakeData;
use tokio::{
    sync::oneshot,
    task::{AbortHandle, spawn_local},
    time::{Instant, timeout_at},
};

use crate::{
    budget::Account,
    datagrams::{self, FAN_OUT_ALPN, Room},
    digest,
    engine::{Connecting, Connection},
    fetch, http3,
    input::Input,
    paths::{self, Sampler},
    perf,
    site::Site,
    tally::Tally,
    tally::{GaugeGuard, HandshakeFailure, count},
    tls::Slot,
};

/// quinn sends a hello that is not acknowledged again after 1, 5 and 21 s.
pub(crate) const QUIC_HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(25);

/// What the connections of one endpoint share.
pub(crate) struct Host<C> {
    pub(crate) site: Arc<Site>,
    pub(crate) tally: Arc<Tally>,
    /// Only a perf server has one, and only that allows datagrams.
    pub(crate) room: Option<Rc<Room<C>>>,
}

impl<C: Connection> Host<C> {
    /// Serves an accepted client in a local task, which winds down when `leaving` resolves.
    pub(crate) fn spawn(
        self: &Rc<Self>,
        connecting: impl Connecting<Connection = C>,
        account: Account,
        leaving: impl Future<Output = ()> + 'static,
    ) {
        count(&self.tally.connections_accepted);
        let (peer, open) = (
            connecting.remote_address(),
            self.tally.connections_open.raise(),
        );
        let task = Task {
            host: self.clone(),
            account,
            handshaking: Some(self.tally.handshakes_open.raise()),
        };
        spawn_local(task.run(connecting, leaving).map(move |ended| {
            drop(open);
            ended.unwrap_or_else(|error| log_failure(peer, &error));
        }));
    }
}

/// The error may hold the peer's text, so it is quoted.
pub(crate) fn log_failure(peer: SocketAddr, error: &impl ToString) {
    tracing::debug!("connection from {peer} failed: {:?}", error.to_string());
}

struct Task<C> {
    host: Rc<Host<C>>,
    account: Account,
    handshaking: Option<GaugeGuard>,
}

impl<C: Connection> Task<C> {
    async fn run(
        mut self,
        mut connecting: impl Connecting<Connection = C>,
        leaving: impl Future<Output = ()>,
    ) -> Result<()> {
        let account = self.account.clone();
        let (peer, deadline) = (
            connecting.remote_address(),
            Instant::now() + QUIC_HANDSHAKE_TIMEOUT,
        );
        let mut evicted = pin!(account.evicted());
        let has_hello = tokio::select! {
            hello = timeout_at(deadline, connecting.handshake_data()) => matches!(hello, Ok(Ok(_))),
            () = &mut evicted => false,
        };
        // This always works on a server.
        let Ok((quic, handshake)) = connecting.into_0rtt() else {
            bail!("the connection is a client's");
        };
        let session = Slot::fill(quic.peer_identity(), account.clone());
        let input = Rc::new(Input::new(quic.clone(), account.clone()));
        if !has_hello {
            self.host.tally.count_failure(HandshakeFailure::Hello);
            bail!("no acceptable ClientHello came");
        }
        let tally = self.host.tally.clone();
        // On the heap, so that a connection does not keep room for it for life.
        let handshake = Box::pin(async {
            let is_late = timeout_at(deadline, handshake).await.is_err();
            if is_late {
                quic.close(0u32.into(), b"the handshake took too long");
            }
            if session.is_some_and(|session| session.is_established()) {
                account.prove(peer.ip().into());
                return true;
            }
            tally.count_failure(if is_late {
                HandshakeFailure::Timeout
            } else {
                HandshakeFailure::Aborted
            });
            false
        });
        let leaving = pin!(leaving);
        let reason = tokio::select! {
            ended = self.serve(&input, handshake, leaving) => return ended,
            () = evicted => "the server is full, and this address holds the most",
            () = account.failed_audit(|| input.may_be_overdrawn()) => {
                "too much of what was sent cannot be read"
            }
        };
        http3::close_for_load(&quic, reason);
        bail!(reason)
    }

    /// Serving starts before the handshake ends, to answer 0-RTT. It is a task of its own, so that
    /// `leaving` is not polled for each request. `handshake` tells whether it succeeded.
    async fn serve(
        &mut self,
        input: &Rc<Input<C>>,
        handshake: impl Future<Output = bool>,
        leaving: impl Future<Output = ()>,
    ) -> Result<()> {
        let mut handshake = pin!(futures_util::future::maybe_done(handshake));
        // After a HelloRetryRequest, only the second hello settles the protocol. That rules out 0-RTT.
        if protocol(&input.quic).is_none() {
            handshake.as_mut().await;
        }
        let (protocol, (dismissal, dismissed)) = (protocol(&input.quic), oneshot::channel::<()>());
        let mut serving = match protocol.as_deref() {
            Some(perf::ALPN) => spawn_local(perf::serve_within_budget(input.clone()).map(Ok)),
            Some(digest::ALPN) => spawn_local(digest::serve(input.clone()).map(Ok)),
            Some(FAN_OUT_ALPN) if let Some(room) = self.host.room.clone() => {
                spawn_local(room.serve(input.quic.clone(), self.account.clone()).map(Ok))
            }
            Some(fetch::ALPN) => spawn_local(http3::serve(
                input.clone(),
                dismissed.map(drop),
                self.host.site.clone(),
                self.host.tally.clone(),
            )),
            _ => bail!("the handshake ended without a protocol"),
        };
        let _datagrams = self.read_datagrams(&input.quic, protocol.as_deref());
        handshake.as_mut().await;
        self.handshaking = None;
        // Before that, the round-trip time is a guess, and a forged client loses every packet.
        let sampler = (handshake.take_output() == Some(true))
            .then(|| Sampler::new(&input.quic, &self.host.tally.details.paths));
        let mut sampling = pin!(paths::keep_sampling(sampler));
        tokio::select! {
            ended = &mut serving => return ended?,
            never = &mut sampling => match never {},
            () = leaving => drop(dismissal),
        }
        // Only an HTTP/3 client can be told to finish.
        if protocol.as_deref() != Some(fetch::ALPN) {
            input.quic.close(0u32.into(), b"shutting down");
        }
        tokio::select! {
            ended = serving => ended?,
            never = sampling => match never {},
        }
    }

    /// A perf server allows datagrams before it knows the protocol, so it must read them on all.
    fn read_datagrams(&self, quic: &C, protocol: Option<&[u8]>) -> Option<AbortOnDrop> {
        self.host.room.as_ref()?;
        let (quic, account, tally) = (quic.clone(), self.account.clone(), self.host.tally.clone());
        let task = match protocol? {
            FAN_OUT_ALPN => return None,
            perf::ALPN => spawn_local(datagrams::echo(quic, account, tally)),
            _ => spawn_local(datagrams::discard(quic, account, tally)),
        };
        Some(AbortOnDrop(task.abort_handle()))
    }
}

impl<C> Drop for Task<C> {
    fn drop(&mut self) {
        self.account.close();
    }
}

struct AbortOnDrop(AbortHandle);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}

fn protocol(quic: &impl Connection) -> Option<Vec<u8>> {
    let hello = quic.handshake_data()?.downcast::<HandshakeData>().ok()?;
    hello.protocol
}
