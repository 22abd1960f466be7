//! Opens a lane as the socket and the settings of one quinn endpoint.

use std::{
    fmt, io,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use quinn::{AsyncUdpSocket, Endpoint, EndpointConfig, ServerConfig, TokioRuntime};
use tokio::{runtime::Handle, sync::watch, task::JoinHandle};

use super::{
    adapter::{Adapter, OnReceive, Properties, keep_flushing},
    buffers::ReceiveBuffers,
    busy_poll::keep_polling,
};
use crate::{
    error::{During, Error},
    lane::{parts::LaneParts, seam::Lane},
    stack::reactor::TokioReactor,
    takeover::identity::LaneIdentity,
};

/// One worker's socket for one address, ready to be moved to that worker's thread.
///
/// Connections are spread over all sockets of a datapath, so each must be opened and served.
pub struct Socket {
    pub(crate) worker: u32,
    pub(crate) cpu: usize,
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

    /// Returns the arguments for [`quinn::Endpoint::new_with_abstract_socket`]. The configuration
    /// may be changed, except for its connection ID generator and its reset key.
    ///
    /// On a current-thread runtime, the socket must be polled and dropped on the calling thread.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime that has I/O and time enabled.
    pub fn open(self) -> Result<(Arc<dyn AsyncUdpSocket>, EndpointConfig), Error> {
        self.start(|_| {}).map(|open| (open.socket, open.config))
    }

    pub(crate) fn into_client_endpoint(self) -> Result<Endpoint, Error> {
        self.start(|_| {})?.endpoint(None)
    }

    pub(super) fn start(self, on_receive: OnReceive) -> Result<OpenSocket, Error> {
        let Self {
            lane,
            identity,
            settings,
            ..
        } = self;
        let reset_key = Arc::new(identity.clone());
        let mut config =
            (settings.endpoint_config).unwrap_or_else(|| EndpointConfig::new(reset_key.clone()));
        config.reset_key(reset_key);
        config.cid_generator(move || Box::new(identity.clone()));

        let buffers = if settings.whole_batches {
            ReceiveBuffers::for_whole_batches()
        } else {
            ReceiveBuffers::for_single_datagrams()
        };
        let properties = Properties {
            local_addr: lane.socket.local_addr,
            max_transmit_segments: lane.pacing.max_transmit_segments(),
            max_receive_segments: buffers.max_segments(),
            may_fragment: lane.socket.may_fragment,
        };
        let lane = Lane::open(
            lane,
            Arc::new(TokioReactor(Handle::current())),
            Instant::now(),
        )?;
        let (traffic, heard) = settings.busy_poll.map(|_| watch::channel(())).unzip();
        let socket = Arc::new(Adapter::new(lane, buffers, on_receive, traffic, properties));
        if let Some((heard, window)) = heard.zip(settings.busy_poll) {
            tokio::spawn(keep_polling(Arc::downgrade(&socket), heard, window));
        }
        let flush_task = tokio::spawn(keep_flushing(Arc::downgrade(&socket)));
        Ok(OpenSocket {
            socket,
            config,
            flush_task,
        })
    }
}

impl fmt::Debug for Socket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Socket")
            .field("worker", &self.worker)
            .field("local_addr", &self.local_addr())
            .finish_non_exhaustive()
    }
}

pub(super) struct OpenSocket {
    socket: Arc<dyn AsyncUdpSocket>,
    config: EndpointConfig,
    /// Ends before the socket only if something is badly wrong.
    pub(super) flush_task: JoinHandle<io::Result<()>>,
}

impl OpenSocket {
    pub(super) fn endpoint(&self, server: Option<ServerConfig>) -> Result<Endpoint, Error> {
        let (config, socket) = (self.config.clone(), self.socket.clone());
        Endpoint::new_with_abstract_socket(config, server, socket, Arc::new(TokioRuntime))
            .during("create an endpoint")
    }
}
