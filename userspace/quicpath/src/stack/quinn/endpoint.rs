//! Opens a lane as the socket of one quinn endpoint.

use std::{io, sync::Arc};

use quinn::{AsyncUdpSocket, Endpoint, EndpointConfig, Runtime, ServerConfig, TokioRuntime};
use tokio::task::JoinHandle;

use super::endpoint_config;
use crate::{
    error::{During, Error},
    stack::{
        endpoints::{CLOSE_REASON, Engine, EngineConfig},
        shared::SharedLane,
        socket::{Owner, Socket},
    },
    takeover::keys::TokenKey,
};

impl Socket {
    /// Returns the arguments for [`quinn::Endpoint::new_with_abstract_socket`]. The configuration
    /// may be changed, except for its connection ID generator and its reset key.
    ///
    /// The socket works on any thread, for as long as the current tokio runtime runs.
    ///
    /// # Panics
    ///
    /// If that runtime lacks I/O or time.
    pub fn open(self) -> Result<(Arc<dyn AsyncUdpSocket>, EndpointConfig), Error> {
        let config = endpoint_config(&self);
        Ok((SharedLane::open(self, Owner::Caller)?.0, config))
    }
}

impl Engine for Endpoint {
    type Config = ServerConfig;

    fn open(
        socket: Socket,
        config: Option<ServerConfig>,
        owner: Owner,
    ) -> Result<(Self, JoinHandle<io::Result<()>>), Error> {
        let settings = endpoint_config(&socket);
        let (lane, flush_task) = SharedLane::open(socket, owner)?;
        let runtime: Arc<dyn Runtime> = match owner {
            Owner::Worker(_) => Arc::new(lane.home()),
            Owner::Caller => Arc::new(TokioRuntime),
        };
        let endpoint = Self::new_with_abstract_socket(settings, config, lane, runtime);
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
