//! One worker's endpoints, and the few things that a server does to all of them.

use std::{cell::RefCell, fmt, io};

use futures_util::future::{join_all, select_all};
use tokio::task::JoinHandle;

use super::socket::{OnReceive, Owner, Socket};
use crate::{
    error::{BoxError, Error},
    lane::gate::{Progress, Stage},
    takeover::keys::TokenKey,
};

pub(super) const CLOSE_REASON: &[u8] = b"shutting down";

/// An endpoint of one of the front ends.
pub(crate) trait Engine: Clone {
    type Config: EngineConfig;

    /// Also returns a task that ends before the endpoint only if its socket breaks.
    fn open(
        socket: Socket,
        config: Option<Self::Config>,
        owner: Owner,
    ) -> Result<(Self, JoinHandle<io::Result<()>>), Error>;
    fn set_server_config(&self, config: Self::Config);
    fn close(&self);
    fn wait_idle(&self) -> impl Future<Output = ()>;
}

/// A stack's configuration for servers.
pub(crate) trait EngineConfig: Clone + Send + Sync + 'static {
    fn set_token_key(&mut self, key: TokenKey);
    /// Without any configuration, a stack would answer a new client with a stateless reset.
    fn ignore_new_clients(&mut self);

    fn with_token_key(mut self, key: Option<TokenKey>) -> Self {
        if let Some(key) = key {
            self.set_token_key(key);
        }
        self
    }
}

/// A datapath's key for Retry and address tokens, for a configuration that quicpath never sees.
///
/// With a [key file](crate::Builder::key_file), or if [upgradable](crate::Builder::upgradable), tokens
/// hold across processes. quinn keeps their key in its `ServerConfig`, and has no hook on a new one.
/// So pass each configuration through here before you give it to a `quinn::Endpoint` yourself.
#[derive(Clone, Copy)]
pub struct Keys(pub(crate) Option<TokenKey>);

impl Keys {
    /// Returns the configuration with the datapath's key, or unchanged if that has none to keep.
    pub fn apply(&self, config: quinn::ServerConfig) -> quinn::ServerConfig {
        config.with_token_key(self.0)
    }

    /// As [`Self::apply`], for noq.
    #[cfg(feature = "noq")]
    pub fn apply_noq(&self, config: noq::ServerConfig) -> noq::ServerConfig {
        config.with_token_key(self.0)
    }
}

impl fmt::Debug for Keys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Keys").finish_non_exhaustive()
    }
}

pub(crate) struct Endpoints<E: Engine> {
    /// One for each address.
    pub(crate) servers: Vec<E>,
    pub(crate) client: Option<E>,
    config: RefCell<E::Config>,
    /// All of its lanes share it.
    progress: Progress,
}

impl<E: Engine> Endpoints<E> {
    /// Opens at least one socket. Also returns a future that resolves only if a socket breaks.
    pub(crate) fn open(
        sockets: Vec<Socket>,
        config: E::Config,
        on_receive: OnReceive,
    ) -> Result<(Self, impl Future<Output = BoxError>), Error> {
        let (mut servers, mut client, mut tasks) = (Vec::new(), None, Vec::new());
        let progress = Progress::default();
        for mut socket in sockets {
            let is_client = socket.is_client();
            socket.lane.progress = progress.clone();
            let config = (!is_client).then(|| config.clone());
            let (endpoint, task) = E::open(socket, config, Owner::Worker(on_receive))?;
            if is_client {
                client = Some(endpoint);
            } else {
                servers.push(endpoint);
            }
            tasks.push(task);
        }
        let breakage = async {
            match select_all(tasks).await.0 {
                Ok(Ok(())) => {
                    "its endpoint has given up its socket; do not rebind a worker's endpoint".into()
                }
                Ok(Err(error)) => error.into(),
                Err(error) => error.into(),
            }
        };
        let endpoints = Self {
            servers,
            client,
            config: config.into(),
            progress,
        };
        Ok((endpoints, breakage))
    }

    pub(crate) fn set_server_config(&self, mut config: E::Config) {
        if self.progress.has_reached(Stage::Draining) {
            config.ignore_new_clients();
        }
        for endpoint in &self.servers {
            endpoint.set_server_config(config.clone());
        }
        self.config.replace(config);
    }

    /// The lanes drop first packets, whatever configuration the application sets. Ours also stops
    /// the clients that come back from a Retry, which have one of our IDs.
    pub(crate) fn ignore_new_clients(&self) {
        self.progress.advance_to(Stage::Draining);
        let config = self.config.borrow().clone();
        self.set_server_config(config);
    }

    /// Resolves when no accepted connection is left.
    pub(crate) async fn servers_idle(&self) {
        join_all(self.servers.iter().map(E::wait_idle)).await;
    }

    /// Closes every connection now. The future resolves when their peers have had time to hear of it.
    pub(crate) fn close(&self) -> impl Future {
        self.progress.advance_to(Stage::Closing);
        let all = || self.servers.iter().chain(&self.client);
        for endpoint in all() {
            endpoint.close();
        }
        join_all(all().map(E::wait_idle))
    }
}
