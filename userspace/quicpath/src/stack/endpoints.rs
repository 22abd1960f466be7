//! One worker's endpoints, and the few things that a server does to all of them.

use std::{io, sync::Arc};

use futures_util::future::{join_all, select_all};
use quinn::{ServerConfig, VarInt};
use tokio::task::JoinHandle;

use super::socket::{OnReceive, Socket};
use crate::{
    error::{BoxError, Error},
    takeover::keys::TokenKey,
};

pub(crate) fn set_token_key(config: &mut ServerConfig, key: TokenKey) {
    config.token_key(Arc::new(key));
}

/// An endpoint of one of the front ends.
pub(crate) trait Engine: Clone {
    /// Also returns a task that ends before the endpoint only if its socket breaks.
    fn open(
        socket: Socket,
        config: Option<ServerConfig>,
        on_receive: OnReceive,
    ) -> Result<(Self, JoinHandle<io::Result<()>>), Error>;
    fn set_server_config(&self, config: Option<ServerConfig>);
    fn close(&self, code: VarInt, reason: &[u8]);
    fn wait_idle(&self) -> impl Future<Output = ()>;
}

pub(crate) struct Endpoints<E> {
    /// One for each address.
    pub(crate) servers: Vec<E>,
    pub(crate) client: Option<E>,
    config: ServerConfig,
}

impl<E: Engine> Endpoints<E> {
    /// Opens at least one socket. Also returns a future that resolves only if a socket breaks.
    pub(crate) fn open(
        sockets: Vec<Socket>,
        config: ServerConfig,
        on_receive: OnReceive,
    ) -> Result<(Self, impl Future<Output = BoxError>), Error> {
        let (mut servers, mut client, mut tasks) = (Vec::new(), None, Vec::new());
        for socket in sockets {
            let is_client = socket.is_client();
            let (endpoint, task) =
                E::open(socket, (!is_client).then(|| config.clone()), on_receive)?;
            if is_client {
                client = Some(endpoint);
            } else {
                servers.push(endpoint);
            }
            tasks.push(task);
        }
        let breakage = async {
            match select_all(tasks).await.0 {
                Ok(Ok(())) => "its socket is gone".into(),
                Ok(Err(error)) => error.into(),
                Err(error) => error.into(),
            }
        };
        Ok((
            Self {
                servers,
                client,
                config,
            },
            breakage,
        ))
    }

    pub(crate) fn ignore_new_clients(&self) {
        // Without any configuration, quinn would answer a new client with a stateless reset.
        let mut config = self.config.clone();
        config.max_incoming(0);
        for endpoint in &self.servers {
            endpoint.set_server_config(Some(config.clone()));
        }
    }

    /// Resolves when no accepted connection is left.
    pub(crate) async fn servers_idle(&self) {
        join_all(self.servers.iter().map(E::wait_idle)).await;
    }

    /// Closes every connection now. The future resolves when their peers have had time to hear of it.
    pub(crate) fn close(&self) -> impl Future {
        let all = || self.servers.iter().chain(&self.client);
        for endpoint in all() {
            endpoint.close(0u32.into(), b"shutting down");
        }
        join_all(all().map(E::wait_idle))
    }
}
