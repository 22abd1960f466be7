//! A worker's socket, and what every kind of endpoint on one has in common.

use std::{
    fmt, io,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use quinn::EndpointConfig;
use tokio::{runtime::Handle, task::JoinHandle};

use super::reactor::TokioReactor;
use crate::{
    error::Error,
    host::clock::ThreadClock,
    lane::{Lane, parts::LaneParts},
    packet::datagram::RecvMeta,
    takeover::{identity::LaneIdentity, keys::TokenKey},
};

/// Is shown all that a lane receives, on the thread that received it.
pub(crate) type OnReceive = fn(&[RecvMeta]);

/// Whose runtime a lane is opened on.
#[derive(Clone, Copy)]
pub(crate) enum Owner {
    /// One of our workers, which never leaves its thread.
    Worker(OnReceive),
    /// The program's own, which may run on any thread.
    Caller,
}

impl Owner {
    pub(super) fn is_worker(self) -> bool {
        matches!(self, Self::Worker(_))
    }

    pub(super) fn on_receive(self) -> OnReceive {
        match self {
            Self::Worker(on_receive) => on_receive,
            Self::Caller => |_| {},
        }
    }
}

pub(crate) fn current_runtime() -> Result<Handle, Error> {
    Handle::try_current().map_err(|_| {
        Error::unavailable(
            "an endpoint needs a tokio runtime, and this thread has none",
            "make it inside `#[tokio::main]` or `Runtime::block_on`",
        )
    })
}

/// One worker's socket for one address, ready to be moved to that worker's thread.
///
/// Connections are spread over all sockets of a datapath, so each must be opened and served. If one
/// is dropped, the others take its new clients.
pub struct Socket {
    pub(crate) worker: u32,
    pub(crate) cpu: usize,
    /// All of a worker's sockets share it.
    pub(crate) worker_clock: Arc<ThreadClock>,
    pub(crate) lane: LaneParts,
    pub(crate) identity: LaneIdentity,
    pub(crate) settings: FrontEndSettings,
}

/// The settings that the lane itself has no use for.
#[derive(Debug, Clone, Default)]
pub(crate) struct FrontEndSettings {
    pub(crate) endpoint_config: Option<EndpointConfig>,
    pub(crate) busy_poll: Option<Duration>,
    pub(crate) whole_batches: bool,
}

impl Socket {
    /// The worker that this socket belongs to, counted from zero.
    pub fn worker(&self) -> usize {
        self.worker as usize
    }

    /// The CPU that [`Datapath::serve`](crate::Datapath::serve) would pin that worker to: the one
    /// with its queue's interrupt, where that is known and free.
    pub fn cpu(&self) -> usize {
        self.cpu
    }

    /// Whether this is the worker's port for [dialling out](crate::Builder::dial_from).
    pub fn is_client(&self) -> bool {
        self.lane.admission.is_none()
    }

    /// The address that it is bound to.
    pub fn local_addr(&self) -> SocketAddr {
        self.lane.socket.local_addr
    }
}

/// On the current tokio runtime.
pub(super) fn open_lane(parts: LaneParts, stays_on_thread: bool) -> Result<Lane, Error> {
    let reactor = TokioReactor {
        runtime: current_runtime()?,
        stays_on_thread,
    };
    Lane::open(parts, Arc::new(reactor), Instant::now())
}

impl fmt::Debug for Socket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Socket")
            .field("worker", &self.worker)
            .field("local_addr", &self.local_addr())
            .finish_non_exhaustive()
    }
}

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
