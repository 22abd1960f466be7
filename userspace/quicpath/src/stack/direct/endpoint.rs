//! An endpoint, as the application sees it.

use std::{fmt, io, net::SocketAddr, rc::Rc, sync::Arc, task::Poll, time::Instant};

use bytes::Bytes;
use quinn::{ClientConfig, ConnectError, EndpointStats, ServerConfig, VarInt};
use tokio::task::{JoinHandle, spawn_local};

use super::{
    driver::Driver,
    endpoint_state::{EndpointRef, SharedEndpoint, Topic},
    handshake::{Connecting, Incoming},
};
use crate::{
    error::Error,
    stack::{
        quinn::endpoint_config,
        socket::{CLOSE_REASON, Engine, Keys, Owner, Socket, open_lane},
    },
};

/// Accepts and makes connections on one socket, as [`quinn::Endpoint`] does.
///
/// Clones are handles of the same endpoint. It runs until they and its connections are gone.
#[derive(Clone)]
pub struct Endpoint {
    handle: EndpointRef,
    local_addr: SocketAddr,
    keys: Keys,
    default_client_config: Option<ClientConfig>,
}

impl Endpoint {
    /// Opens one of [`Datapath::into_sockets`](crate::Datapath::into_sockets)' sockets on the
    /// calling thread. Without a configuration the endpoint only dials out.
    ///
    /// # Panics
    ///
    /// Outside a [`tokio::runtime::LocalRuntime`] or a [`tokio::task::LocalSet`] that has I/O and
    /// time enabled.
    pub fn new(socket: Socket, config: Option<ServerConfig>) -> Result<Self, Error> {
        let config = config.map(|config| Keys(socket.identity.token_key).apply(config));
        let (endpoint, driver) = Self::open(socket, config, Owner::Caller)?;
        spawn_local(async move {
            if let Ok(Err(error)) = driver.await {
                tracing::error!("an endpoint's socket has failed: {error}; bind a new one");
            }
        });
        Ok(endpoint)
    }

    /// The next client, or `None` once the endpoint is closed.
    ///
    /// Once a few handshakes have begun, it waits until the loop has served the other connections.
    pub async fn accept(&self) -> Option<Incoming> {
        let next = || match self.handle.state().next_incoming() {
            Poll::Ready(next) => Some(next),
            Poll::Pending => None,
        };
        let incoming = self.handle.waiters.until(Topic::Incoming, next).await?;
        Some(Incoming::new(incoming, self.handle.clone()))
    }

    /// Sets the configuration that [`Self::connect`] uses, for this handle and its later clones.
    pub fn set_default_client_config(&mut self, config: ClientConfig) {
        self.default_client_config = Some(config);
    }

    /// Dials `address`, whose certificate must be valid for `server_name`.
    pub fn connect(
        &self,
        address: SocketAddr,
        server_name: &str,
    ) -> Result<Connecting, ConnectError> {
        let config = self.default_client_config.clone();
        self.connect_with(
            config.ok_or(ConnectError::NoDefaultClientConfig)?,
            address,
            server_name,
        )
    }

    /// As [`Self::connect`], with a configuration of its own.
    pub fn connect_with(
        &self,
        config: ClientConfig,
        address: SocketAddr,
        server_name: &str,
    ) -> Result<Connecting, ConnectError> {
        let mut state = self.handle.state();
        if state.closed.is_some() || !state.has_loop {
            return Err(ConnectError::EndpointStopping);
        }
        let address = match (self.local_addr, address) {
            (SocketAddr::V4(_), SocketAddr::V6(_)) => {
                return Err(ConnectError::InvalidRemoteAddress(address));
            }
            // That is how a dual-stack socket reports the answers.
            (SocketAddr::V6(_), SocketAddr::V4(v4)) => (v4.ip().to_ipv6_mapped(), v4.port()).into(),
            _ => address,
        };
        let (id, proto) = (state.proto).connect(Instant::now(), config, address, server_name)?;
        state.stats.outgoing_handshakes += 1;
        Ok(Connecting::new(state.add(id, proto)))
    }

    /// Replaces the configuration for new clients. It gets the datapath's [`Keys`].
    pub fn set_server_config(&self, config: Option<ServerConfig>) {
        let config = config.map(|config| self.keys.apply(config));
        self.handle
            .state()
            .proto
            .set_server_config(config.map(Arc::new));
    }

    /// The address that it is bound to. This never fails.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.local_addr)
    }

    /// How many connections it has, those that are closing included.
    pub fn open_connections(&self) -> usize {
        self.handle.state().open_connections
    }

    /// How many handshakes it has begun and declined.
    pub fn stats(&self) -> EndpointStats {
        self.handle.state().stats
    }

    /// Closes every connection now, and refuses new ones.
    pub fn close(&self, code: VarInt, reason: &[u8]) {
        self.handle
            .state()
            .close(code, Bytes::copy_from_slice(reason));
    }

    /// Resolves when no connection is left, so that their peers have had time to hear of a close.
    pub async fn wait_idle(&self) {
        let is_idle = || self.handle.state().is_idle().then_some(());
        self.handle.waiters.until(Topic::Idle, is_idle).await;
    }
}

impl Engine for Endpoint {
    type Config = ServerConfig;

    fn open(
        socket: Socket,
        config: Option<ServerConfig>,
        owner: Owner,
    ) -> Result<(Self, JoinHandle<io::Result<()>>), Error> {
        let (endpoint_config, settings) = (endpoint_config(&socket), socket.settings.clone());
        let keys = Keys(socket.identity.token_key);
        // Neither the endpoint nor its loop is `Send`.
        let lane = open_lane(socket.lane, true)?;
        let discovers_mtu = !lane.may_fragment;
        let proto = quinn_proto::Endpoint::new(
            Arc::new(endpoint_config.clone()),
            config.map(Arc::new),
            discovers_mtu,
            None,
        );
        let shared = Rc::new(SharedEndpoint::new(proto, lane.counters.clone()));
        let endpoint = Self {
            handle: EndpointRef::new(shared.clone()),
            local_addr: lane.local_addr,
            keys,
            default_client_config: None,
        };
        let driver = Driver::new(
            shared,
            lane,
            &settings,
            &endpoint_config,
            owner.on_receive(),
        );
        Ok((endpoint, spawn_local(driver.run())))
    }

    fn set_server_config(&self, config: ServerConfig) {
        (self.handle.state().proto).set_server_config(Some(Arc::new(config)));
    }

    fn close(&self) {
        self.close(0u32.into(), CLOSE_REASON);
    }

    fn wait_idle(&self) -> impl Future<Output = ()> {
        self.wait_idle()
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint")
            .field("local_addr", &self.local_addr)
            .finish_non_exhaustive()
    }
}
