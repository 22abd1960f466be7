//! A worker's socket, and what any front end needs to open it.

use std::{
    fmt,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use quinn::EndpointConfig;
use tokio::runtime::Handle;

use super::reactor::TokioReactor;
use crate::{
    error::Error,
    host::clock::ThreadClock,
    lane::{gate::Progress, parts::LaneParts, seam::Lane},
    packet::{counters::LaneCounters, datagram::RecvMeta},
    takeover::identity::LaneIdentity,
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

    /// On the current tokio runtime.
    pub(super) fn open_lane(self, stays_on_thread: bool) -> Result<OpenLane, Error> {
        let (Self { lane, settings, .. }, runtime) = (self, current_runtime()?);
        let reactor = Arc::new(TokioReactor {
            runtime: runtime.clone(),
            stays_on_thread,
        });
        Ok(OpenLane {
            runtime,
            local_addr: lane.socket.local_addr,
            max_transmit_segments: lane.pacing.max_transmit_segments(),
            has_rate_ceiling: lane.pacing.max_rate.is_some(),
            may_fragment: lane.socket.may_fragment,
            busy_poll: settings.busy_poll,
            whole_batches: settings.whole_batches,
            counters: lane.counters.clone(),
            progress: lane.progress.clone(),
            lane: Lane::open(lane, reactor, Instant::now())?,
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

/// A lane, with the settings for the endpoint on it.
pub(super) struct OpenLane {
    pub(super) lane: Lane,
    pub(super) runtime: Handle,
    pub(super) local_addr: SocketAddr,
    pub(super) max_transmit_segments: usize,
    pub(super) may_fragment: bool,
    pub(super) busy_poll: Option<Duration>,
    pub(super) whole_batches: bool,
    pub(super) has_rate_ceiling: bool,
    pub(super) counters: Arc<LaneCounters>,
    pub(super) progress: Progress,
}
