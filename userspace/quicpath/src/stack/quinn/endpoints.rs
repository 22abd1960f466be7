//! One worker's endpoints, and the few things that a server does to all of them.

use std::sync::Arc;

use futures_util::future::{join_all, select_all};
use quinn::{Endpoint, ServerConfig};

use super::{adapter::OnReceive, socket::Socket};
use crate::{
    error::{BoxError, Error},
    takeover::keys::TokenKey,
};

pub(crate) fn set_token_key(config: &mut ServerConfig, key: TokenKey) {
    config.token_key(Arc::new(key));
}

pub(crate) struct Endpoints {
    /// One for each address.
    pub(crate) servers: Vec<Endpoint>,
    pub(crate) client: Option<Endpoint>,
    config: ServerConfig,
}

impl Endpoints {
    /// Opens at least one socket. Also returns a future that resolves only if a socket breaks.
    pub(crate) fn open(
        sockets: Vec<Socket>,
        config: ServerConfig,
        on_receive: OnReceive,
    ) -> Result<(Self, impl Future<Output = BoxError>), Error> {
        let (mut servers, mut client, mut flush_tasks) = (Vec::new(), None, Vec::new());
        for socket in sockets {
            let is_client = socket.is_client();
            let open = socket.start(on_receive)?;
            if is_client {
                client = Some(open.endpoint(None)?);
            } else {
                servers.push(open.endpoint(Some(config.clone()))?);
            }
            flush_tasks.push(open.flush_task);
        }
        let breakage = async {
            match select_all(flush_tasks).await.0 {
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
        join_all(self.servers.iter().map(Endpoint::wait_idle)).await;
    }

    /// Closes every connection now. The future resolves when their peers have had time to hear of it.
    pub(crate) fn close(&self) -> impl Future {
        let all = || self.servers.iter().chain(&self.client);
        for endpoint in all() {
            endpoint.close(0u32.into(), b"shutting down");
        }
        join_all(all().map(Endpoint::wait_idle))
    }
}
