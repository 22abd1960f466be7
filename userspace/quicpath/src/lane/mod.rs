//! A lane is one worker's share of one listener: everything behind one `quinn::Endpoint`.

mod adapter;
mod backpressure;
mod busy_poll;
mod flush;
mod gather;
mod pacing;
mod peers;
mod receive;
mod rewire;
mod ring_sender;
mod send;
mod strays;

use std::{
    fmt, io,
    net::{SocketAddr, UdpSocket},
    sync::Arc,
    task::Waker,
    time::Duration,
};

use quinn::{
    AsyncUdpSocket, Endpoint, EndpointConfig, ServerConfig, TokioRuntime, udp::UdpSocketState,
};
use tokio::{sync::watch, task::JoinHandle};

pub(crate) use pacing::Pacing;
pub(crate) use rewire::Wiring;
pub(crate) use strays::{Inbox, Strays};

use crate::{
    Error, Sources,
    capture::Capture,
    cid::Generator,
    error::During,
    kernel::{IdleRing, KernelSocket},
    stats::LaneCounters,
    steer::Steering,
    xsk::WatchedRxRing,
};
use adapter::Adapter;
use backpressure::Parked;
use gather::Gather;
use pacing::Pacer;
use ring_sender::RingSender;

/// One worker's socket for one address, ready to be moved to that worker's thread.
///
/// Connections are spread over all sockets of a datapath, so each must be opened and served.
pub struct Socket {
    pub(crate) worker: u32,
    pub(crate) is_client: bool,
    pub(crate) local_addr: SocketAddr,
    pub(crate) generator: Generator,
    pub(crate) sources: Option<Sources>,
    pub(crate) endpoint_config: EndpointConfig,
    pub(crate) udp: Arc<UdpSocket>,
    pub(crate) udp_state: UdpSocketState,
    pub(crate) uring: Option<IdleRing>,
    pub(crate) pacing: Pacing,
    pub(crate) cpu: usize,
    pub(crate) wiring: Option<Wiring>,
    pub(crate) busy_poll: Option<Duration>,
    pub(crate) capture: Option<Arc<Capture>>,
    pub(crate) strays: Option<Strays>,
    pub(crate) steering: Option<Arc<Steering>>,
    pub(crate) counters: Arc<LaneCounters>,
}

pub(crate) struct OpenSocket {
    pub(crate) socket: Arc<dyn AsyncUdpSocket>,
    pub(crate) config: EndpointConfig,
    /// Ends before the socket only if something is badly wrong.
    pub(crate) flush_task: JoinHandle<io::Result<()>>,
}

impl OpenSocket {
    pub(crate) fn endpoint(&self, server: Option<ServerConfig>) -> Result<Endpoint, Error> {
        let (config, socket) = (self.config.clone(), self.socket.clone());
        Endpoint::new_with_abstract_socket(config, server, socket, Arc::new(TokioRuntime))
            .during("create an endpoint")
    }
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
        self.is_client
    }

    /// The address that it is bound to.
    pub fn local_addr(&self) -> SocketAddr {
        self.local_addr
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
        self.start().map(|open| (open.socket, open.config))
    }

    pub(crate) fn start(self) -> Result<OpenSocket, Error> {
        let (generator, mut config) = (self.generator, self.endpoint_config);
        config.cid_generator(move || Box::new(generator.clone()));

        let may_fragment = self.udp_state.may_fragment();
        let (traffic, heard) = self.busy_poll.map(|_| watch::channel(())).unzip();
        let mut lane = Lane {
            local_addr: self.local_addr,
            socket: KernelSocket::open(self.udp, self.udp_state, self.uring)
                .during("watch a UDP socket")?,
            xsks: Vec::new(),
            ring: None,
            wiring: self.wiring,
            traffic,
            capture: self.capture,
            strays: self.strays,
            sources: self.sources,
            first_source: 0,
            gather: Gather::default(),
            pacer: Pacer::new(self.pacing),
            parked: Parked::default(),
            flush_task: Waker::noop().clone(),
            receiver: Waker::noop().clone(),
            failure: None,
            counters: self.counters,
            _steering: self.steering,
        };
        lane.rewire().during("watch an AF_XDP socket")?;
        let socket = Arc::new(Adapter::new(
            lane,
            self.pacing.max_transmit_segments(),
            may_fragment,
        ));
        if let Some((heard, window)) = heard.zip(self.busy_poll) {
            tokio::spawn(busy_poll::run(Arc::downgrade(&socket), heard, window));
        }
        Ok(OpenSocket {
            flush_task: tokio::spawn(flush::run(Arc::downgrade(&socket))),
            socket,
            config,
        })
    }
}

impl fmt::Debug for Socket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Socket")
            .field("worker", &self.worker)
            .field("local_addr", &self.local_addr)
            .finish_non_exhaustive()
    }
}

struct Lane {
    local_addr: SocketAddr,
    socket: KernelSocket,
    xsks: Vec<WatchedRxRing>,
    ring: Option<RingSender>,
    /// `None` without AF_XDP.
    wiring: Option<Wiring>,
    /// Tells the task that polls busily, if there is one.
    traffic: Option<watch::Sender<()>>,
    capture: Option<Arc<Capture>>,
    /// Both are `None` for a client's port.
    strays: Option<Strays>,
    sources: Option<Sources>,
    first_source: usize,
    gather: Gather,
    pacer: Pacer,
    parked: Parked,
    flush_task: Waker,
    receiver: Waker,
    failure: Option<Arc<io::Error>>,
    counters: Arc<LaneCounters>,
    /// The programs stay attached until the last lane is gone.
    _steering: Option<Arc<Steering>>,
}

impl Lane {
    /// Runs a step of the receiver or the flush task. Once either has failed, both do, so that
    /// whoever watches one of them learns of it.
    fn unless_failed<T>(&mut self, step: impl FnOnce(&mut Self) -> io::Result<T>) -> io::Result<T> {
        let failure = match self.failure.clone() {
            Some(failure) => failure,
            None => match step(self) {
                Ok(value) => return Ok(value),
                Err(error) => Arc::new(error),
            },
        };
        if self.failure.replace(failure.clone()).is_none() {
            self.flush_task.wake_by_ref();
            self.receiver.wake_by_ref();
        }
        Err(io::Error::other(failure))
    }
}

impl Drop for Lane {
    /// What a socket has accepted still leaves, such as a last CONNECTION_CLOSE.
    fn drop(&mut self) {
        if !self.flush_socket() {
            self.socket.await_sends();
            self.flush_socket();
        }
        self.flush_ring();
        self.flush_task.wake_by_ref();
    }
}
