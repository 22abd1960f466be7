//! quinn's socket traits, and nothing else, so that a new version of them changes one file.

use std::{
    fmt,
    io::{self, IoSliceMut},
    net::SocketAddr,
    pin::Pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use quinn::{
    AsyncUdpSocket, UdpPoller,
    udp::{RecvMeta, Transmit},
};
use tokio::{
    runtime::Handle,
    time::{Sleep, sleep},
};

use super::{
    Lane,
    backpressure::{Refusal, Seat},
    separate::Separator,
};
use crate::{
    kernel::{MAX_SEGMENTS, datagram_count},
    lock,
};

pub(super) struct Adapter {
    /// quinn wants `Sync`. A worker has one thread, so this is never contended.
    pub(super) lane: Mutex<Lane>,
    separator: Option<Mutex<Separator>>,
    /// `try_send` does not say whose datagrams it has, but a connection polls for writability
    /// just before it, and again just after a refusal. These hold a [`Poller::id`], or zero.
    polled_last: AtomicUsize,
    refused: AtomicUsize,
    refusal: Mutex<Refusal>,
    runtime: Handle,
    local_addr: SocketAddr,
    max_transmit_segments: usize,
    may_fragment: bool,
}

impl Adapter {
    pub(super) fn new(
        lane: Lane,
        separator: Option<Separator>,
        max_transmit_segments: usize,
        may_fragment: bool,
    ) -> Self {
        Self {
            local_addr: lane.local_addr,
            lane: Mutex::new(lane),
            separator: separator.map(Mutex::new),
            polled_last: AtomicUsize::new(0),
            refused: AtomicUsize::new(0),
            refusal: Mutex::new(Refusal::Full),
            runtime: Handle::current(),
            max_transmit_segments,
            may_fragment,
        }
    }
}

impl AsyncUdpSocket for Adapter {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(Poller {
            adapter: self,
            seat: Seat::default(),
            pause: None,
        })
    }

    /// Any error but `WouldBlock` kills the connection, so what the kernel refuses is only counted.
    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        if datagram_count(transmit) > MAX_SEGMENTS {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let sender = self.polled_last.load(Relaxed);
        self.polled_last.store(0, Relaxed);
        lock(&self.lane).send(transmit).map_err(|refusal| {
            *lock(&self.refusal) = refusal;
            self.refused.store(sender, Relaxed);
            io::ErrorKind::WouldBlock.into()
        })
    }

    fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let mut receive = |buffers: &mut [IoSliceMut<'_>], metas: &mut [RecvMeta]| {
            lock(&self.lane).unless_failed(|lane| lane.poll_receive(cx, buffers, metas))
        };
        let received = match &self.separator {
            Some(separator) => lock(separator).receive(buffers, metas, receive),
            None => receive(buffers, metas),
        };
        match received {
            Ok(0) => Poll::Pending,
            result => Poll::Ready(result),
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.local_addr)
    }

    fn max_transmit_segments(&self) -> usize {
        self.max_transmit_segments
    }

    /// quinn sizes its buffers by this and by the longest datagram that it allows a peer. So with
    /// one segment a longer datagram is cut off, and cannot stand in for a batch.
    fn max_receive_segments(&self) -> usize {
        if self.separator.is_some() {
            1
        } else {
            MAX_SEGMENTS
        }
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
            seat,
            pause,
        } = &mut *self;
        if adapter.refused.load(Relaxed) == id {
            adapter.refused.store(0, Relaxed);
            let refusal = *lock(&adapter.refusal);
            match refusal {
                Refusal::Full if lock(&adapter.lane).parked.park(seat, cx.waker()) => {
                    return Poll::Pending;
                }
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
