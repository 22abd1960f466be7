//! quinn's socket traits, and nothing else, so that a new version of them changes one file.

use std::{
    fmt,
    io::{self, IoSliceMut},
    net::SocketAddr,
    pin::Pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll},
};

use quinn::{
    AsyncUdpSocket, UdpPoller,
    udp::{RecvMeta, Transmit},
};

use super::{Lane, backpressure::Seat};
use crate::{
    kernel::{MAX_SEGMENTS, datagram_count},
    lock,
};

pub(super) struct Adapter {
    /// quinn wants `Sync`. A worker has one thread, so this is never contended.
    pub(super) lane: Mutex<Lane>,
    just_refused: AtomicBool,
    local_addr: SocketAddr,
    may_fragment: bool,
}

impl Adapter {
    pub(super) fn new(lane: Lane, may_fragment: bool) -> Self {
        Self {
            local_addr: lane.local_addr,
            lane: Mutex::new(lane),
            just_refused: AtomicBool::new(false),
            may_fragment,
        }
    }
}

impl AsyncUdpSocket for Adapter {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(Poller {
            adapter: self,
            seat: Seat::default(),
        })
    }

    /// Any error but `WouldBlock` kills the connection, so what the kernel refuses is only counted.
    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        if datagram_count(transmit) > MAX_SEGMENTS {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        if lock(&self.lane).send(transmit) {
            return Ok(());
        }
        self.just_refused.store(true, Relaxed);
        Err(io::ErrorKind::WouldBlock.into())
    }

    fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        match lock(&self.lane).poll_receive(cx, buffers, metas) {
            Ok(0) => Poll::Pending,
            result => Poll::Ready(result),
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.local_addr)
    }

    fn max_transmit_segments(&self) -> usize {
        MAX_SEGMENTS
    }

    fn max_receive_segments(&self) -> usize {
        MAX_SEGMENTS
    }

    fn may_fragment(&self) -> bool {
        self.may_fragment
    }
}

impl fmt::Debug for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "quicpath socket on {}", self.local_addr)
    }
}

#[derive(Debug)]
struct Poller {
    adapter: Arc<Adapter>,
    seat: Seat,
}

impl UdpPoller for Poller {
    fn poll_writable(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { adapter, seat } = &mut *self;
        let was_refused =
            adapter.just_refused.load(Relaxed) && adapter.just_refused.swap(false, Relaxed);
        match was_refused && lock(&adapter.lane).parked.park(seat, cx.waker()) {
            true => Poll::Pending,
            false => Poll::Ready(Ok(())),
        }
    }
}
