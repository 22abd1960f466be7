//! Opens a lane as the socket of one noq endpoint.

use std::{io, net::UdpSocket, pin::Pin, sync::Arc, time::Instant};

use noq::{
    AsyncTimer, AsyncUdpSocket, Endpoint, EndpointConfig, Runtime, ServerConfig, TokioRuntime,
};
use tokio::task::JoinHandle;

use super::adapter::Adapter;
use crate::{
    error::{During, Error},
    stack::{
        endpoints::{CLOSE_REASON, Engine, EngineConfig},
        home::{Home, refuse_rebind},
        shared::SharedLane,
        socket::{Owner, Socket},
    },
    takeover::keys::TokenKey,
};

impl Socket {
    /// As [`Self::open`], for [`noq::Endpoint::new_with_abstract_socket`].
    pub fn open_noq(self) -> Result<(Box<dyn AsyncUdpSocket>, EndpointConfig), Error> {
        let config = endpoint_config(&self)?;
        let (lane, _) = SharedLane::open(self, Owner::Caller)?;
        Ok((Box::new(Adapter(lane)), config))
    }
}

fn endpoint_config(socket: &Socket) -> Result<EndpointConfig, Error> {
    if socket.settings.endpoint_config.is_some() {
        return Err(Error::InvalidSettings(
            "`Builder::endpoint_config` is for quinn; change the configuration that `Socket::open_noq` returns".into(),
        ));
    }
    let identity = socket.identity.clone();
    let mut config = EndpointConfig::new(Arc::new(identity.clone()));
    config.cid_generator(Arc::new(move || Box::new(identity.clone())));
    Ok(config)
}

impl Engine for Endpoint {
    type Config = ServerConfig;

    fn open(
        socket: Socket,
        config: Option<ServerConfig>,
        owner: Owner,
    ) -> Result<(Self, JoinHandle<io::Result<()>>), Error> {
        let settings = endpoint_config(&socket)?;
        let (lane, flush_task) = SharedLane::open(socket, owner)?;
        let runtime: Arc<dyn Runtime> = match owner {
            Owner::Worker(_) => Arc::new(lane.home()),
            Owner::Caller => Arc::new(TokioRuntime),
        };
        let endpoint =
            Self::new_with_abstract_socket(settings, config, Box::new(Adapter(lane)), runtime);
        Ok((endpoint.during("create an endpoint")?, flush_task))
    }

    fn set_server_config(&self, config: ServerConfig) {
        self.set_server_config(Some(config));
    }

    fn close(&self) {
        self.close(0u32.into(), CLOSE_REASON);
    }

    fn wait_idle(&self) -> impl Future<Output = ()> {
        self.wait_idle()
    }
}

impl EngineConfig for ServerConfig {
    fn set_token_key(&mut self, key: TokenKey) {
        self.token_key(Arc::new(key));
    }

    fn ignore_new_clients(&mut self) {
        self.max_incoming(0);
    }
}

impl Runtime for Home {
    fn new_timer(&self, deadline: Instant) -> Pin<Box<dyn AsyncTimer>> {
        TokioRuntime.new_timer(deadline)
    }

    fn spawn(&self, task: Pin<Box<dyn Future<Output = ()> + Send>>) {
        self.spawn(task);
    }

    fn wrap_udp_socket(&self, _: UdpSocket) -> io::Result<Box<dyn AsyncUdpSocket>> {
        Err(refuse_rebind())
    }

    fn now(&self) -> Instant {
        TokioRuntime.now()
    }
}
