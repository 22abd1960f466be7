//! A lane as quinn's socket: receiving, sending, and the task that flushes.

use std::{
    fmt,
    future::poll_fn,
    io::{self, IoSliceMut},
    net::SocketAddr,
    pin::{Pin, pin},
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker, ready},
    time::{Duration, Instant},
};

use quinn::{AsyncUdpSocket, UdpPoller, udp};
use tokio::{
    runtime::Handle,
    sync::watch,
    time::{Sleep, sleep},
};

use super::{
    buffers::ReceiveBuffers,
    gather::Gather,
    parked::{Parked, Registration},
};
use crate::{
    lane::{seam::Lane, sender::Refusal},
    packet::datagram::{Ecn, MAX_SEGMENTS, Transmit},
    stack::socket::OnReceive,
    sync::lock,
};

pub(super) struct Adapter {
    /// A worker has one thread, so this is never contended there.
    pub(super) state: Mutex<State>,
    /// `try_send` does not say whose datagrams it has, but a connection polls for writability
    /// just before it, and again just after a refusal. These hold a [`Poller::id`], or zero.
    polled_last: AtomicUsize,
    refused: AtomicUsize,
    properties: Properties,
    runtime: Handle,
}

/// What quinn may ask of its socket at any time.
pub(super) struct Properties {
    pub(super) local_addr: SocketAddr,
    pub(super) max_transmit_segments: usize,
    pub(super) max_receive_segments: usize,
    pub(super) may_fragment: bool,
}

pub(super) struct State {
    pub(super) lane: Lane,
    buffers: ReceiveBuffers,
    on_receive: OnReceive,
    /// Tells the task that polls busily, if there is one.
    traffic: Option<watch::Sender<()>>,
    gather: Gather,
    parked: Parked,
    last_refusal: Refusal,
    flush_task: Waker,
    failure: Option<Arc<io::Error>>,
}

impl Adapter {
    pub(super) fn new(
        lane: Lane,
        buffers: ReceiveBuffers,
        on_receive: OnReceive,
        traffic: Option<watch::Sender<()>>,
        properties: Properties,
    ) -> Self {
        Self {
            state: Mutex::new(State {
                lane,
                buffers,
                on_receive,
                traffic,
                gather: Gather::default(),
                parked: Parked::default(),
                last_refusal: Refusal::Full,
                flush_task: Waker::noop().clone(),
                failure: None,
            }),
            polled_last: AtomicUsize::new(0),
            refused: AtomicUsize::new(0),
            properties,
            runtime: Handle::current(),
        }
    }
}

impl AsyncUdpSocket for Adapter {
    fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [udp::RecvMeta],
    ) -> Poll<io::Result<usize>> {
        match lock(&self.state).unless_failed(|state| state.receive(cx, buffers, metas)) {
            Ok(0) => Poll::Pending,
            result => Poll::Ready(result),
        }
    }

    /// Any error but `WouldBlock` kills the connection, so what the kernel refuses is only counted.
    fn try_send(&self, transmit: &udp::Transmit<'_>) -> io::Result<()> {
        let transmit = Transmit {
            destination: transmit.destination,
            source: transmit.src_ip,
            ecn: transmit.ecn.and_then(|ecn| Ecn::from_bits(ecn as u8)),
            contents: transmit.contents,
            segment_size: transmit.segment_size,
        };
        if transmit.datagram_count() > MAX_SEGMENTS {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let sender = self.polled_last.load(Relaxed);
        self.polled_last.store(0, Relaxed);
        let mut state = lock(&self.state);
        if let Err(refusal) = state.send(&transmit) {
            state.last_refusal = refusal;
            self.refused.store(sender, Relaxed);
            return Err(io::ErrorKind::WouldBlock.into());
        }
        Ok(())
    }

    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(Poller {
            adapter: self,
            registration: Registration::default(),
            pause: None,
        })
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.properties.local_addr)
    }

    fn max_transmit_segments(&self) -> usize {
        self.properties.max_transmit_segments
    }

    fn max_receive_segments(&self) -> usize {
        self.properties.max_receive_segments
    }

    fn may_fragment(&self) -> bool {
        self.properties.may_fragment
    }
}

impl fmt::Debug for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "quicpath socket on {}", self.properties.local_addr)
    }
}

impl State {
    /// Returns how many buffers it filled. If none, `cx` is woken when there is more.
    fn receive(
        &mut self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [udp::RecvMeta],
    ) -> io::Result<usize> {
        let slots = buffers.len().min(metas.len());
        let mut sink = self.buffers.sink(&mut buffers[..slots]);
        self.lane.receive(cx, Instant::now(), &mut sink)?;
        let received = sink.filled();
        for (theirs, ours) in metas.iter_mut().zip(received) {
            *theirs = udp::RecvMeta {
                addr: ours.source,
                dst_ip: ours.destination,
                ecn: udp::EcnCodepoint::from_bits(Ecn::bits(ours.ecn)),
                len: ours.len,
                stride: ours.stride,
            };
        }
        if !received.is_empty() {
            (self.on_receive)(received);
            if let Some(traffic) = &self.traffic {
                traffic.send_replace(());
            }
        }
        Ok(received.len())
    }

    /// Queues all of the datagrams, or none.
    fn send(&mut self, transmit: &Transmit<'_>) -> Result<(), Refusal> {
        let request = transmit.request();
        let sent = self
            .lane
            .reserve(Instant::now(), request)
            .map(|room| room.commit(transmit.contents, transmit.segment_size, transmit.ecn));
        // A full lane needs a flush too, because only that releases the connection.
        if matches!(sent, Ok(()) | Err(Refusal::Full)) && self.gather.add(request.datagrams) {
            self.flush_task.wake_by_ref();
        }
        sent
    }

    /// One turn of the flush task. Returns when the next is due, if nothing else will wake it.
    fn flush(&mut self, cx: &mut Context<'_>) -> io::Result<Option<Instant>> {
        self.flush_task.clone_from(cx.waker());
        let now = Instant::now();
        if self.gather.wants_more(now) {
            // To the back of the run queue. tokio's `yield_now` would also cost an epoll call.
            cx.waker().wake_by_ref();
            return Ok(None);
        }
        let flushed = self.lane.flush(cx, now)?;
        if flushed.has_unblocked {
            self.parked.release();
        }
        Ok(flushed.retry_at)
    }

    /// Runs a step of the receiver or the flush task. Once either has failed, both do, so that
    /// whoever watches one of them learns of it.
    fn unless_failed<T>(&mut self, step: impl FnOnce(&mut Self) -> io::Result<T>) -> io::Result<T> {
        if let Some(failure) = &self.failure {
            return Err(io::Error::other(failure.clone()));
        }
        step(self).map_err(|error| {
            self.flush_task.wake_by_ref();
            self.lane.wake_receiver();
            io::Error::other(self.failure.insert(Arc::new(error)).clone())
        })
    }
}

impl Drop for State {
    /// So that the flush task sees that the socket is gone, and ends.
    fn drop(&mut self) {
        self.flush_task.wake_by_ref();
    }
}

/// The flush task. It runs until the socket is dropped, and does not keep the socket alive.
pub(super) async fn keep_flushing(adapter: Weak<Adapter>) -> io::Result<()> {
    let mut timer = pin!(sleep(Duration::ZERO));
    poll_fn(|cx| {
        let Some(adapter) = adapter.upgrade() else {
            return Poll::Ready(Ok(()));
        };
        if let Some(retry_at) = lock(&adapter.state).unless_failed(|state| state.flush(cx))? {
            timer.as_mut().reset(retry_at.into());
            if timer.as_mut().poll(cx).is_ready() {
                cx.waker().wake_by_ref();
            }
        }
        Poll::Pending
    })
    .await
}

/// Makes one connection wait after its send was refused.
#[derive(Debug)]
struct Poller {
    adapter: Arc<Adapter>,
    registration: Registration,
    pause: Option<Pin<Box<Sleep>>>,
}

impl Poller {
    fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

impl UdpPoller for Poller {
    fn poll_writable(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let id = self.id();
        let Self {
            adapter,
            registration,
            pause,
        } = &mut *self;
        if adapter.refused.load(Relaxed) == id {
            adapter.refused.store(0, Relaxed);
            let mut state = lock(&adapter.state);
            match state.last_refusal {
                Refusal::Full if state.lane.is_blocked() => {
                    state.parked.park(registration, cx.waker());
                    return Poll::Pending;
                }
                // A flush has made room since.
                Refusal::Full => {}
                Refusal::OverRate(wait) => {
                    let _timers = adapter.runtime.enter();
                    *pause = Some(Box::pin(sleep(wait)));
                }
            }
        }
        if let Some(sleep) = pause {
            ready!(sleep.as_mut().poll(cx));
            *pause = None;
        }
        adapter.polled_last.store(id, Relaxed);
        Poll::Ready(Ok(()))
    }
}
