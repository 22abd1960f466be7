//! A lane as quinn's socket.

use std::{
    cell::Cell,
    io::{self, IoSliceMut},
    net::SocketAddr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use quinn::{AsyncUdpSocket, UdpPoller, udp};

use crate::{
    lane::sender::Refusal,
    packet::datagram::{Ecn, Transmit},
    stack::shared::{SharedLane, Wait},
};

// `try_send` does not say whose datagrams it has. But a connection polls for writability just
// before it, and again just after a refusal, all on one thread. These hold a `Poller::id`.
thread_local! {
    static POLLED_LAST: Cell<usize> = const { Cell::new(0) };
    static REFUSED: Cell<Option<(usize, Refusal)>> = const { Cell::new(None) };
}

impl AsyncUdpSocket for SharedLane {
    fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [udp::RecvMeta],
    ) -> Poll<io::Result<usize>> {
        self.poll_receive(cx, buffers, metas, |ours| udp::RecvMeta {
            addr: ours.source,
            dst_ip: ours.destination,
            ecn: udp::EcnCodepoint::from_bits(Ecn::bits(ours.ecn)),
            len: ours.len,
            stride: ours.stride,
        })
    }

    fn try_send(&self, transmit: &udp::Transmit<'_>) -> io::Result<()> {
        let transmit = Transmit {
            destination: transmit.destination,
            source: transmit.src_ip,
            ecn: transmit.ecn.and_then(|ecn| Ecn::from_bits(ecn as u8)),
            contents: transmit.contents,
            segment_size: transmit.segment_size,
        };
        let sender = POLLED_LAST.take();
        self.queue(&transmit)?.map_err(|refusal| {
            REFUSED.set(Some((sender, refusal)));
            io::ErrorKind::WouldBlock.into()
        })
    }

    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(Poller {
            lane: self,
            wait: Wait::default(),
        })
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.local_addr)
    }

    fn max_transmit_segments(&self) -> usize {
        self.max_transmit_segments
    }

    fn max_receive_segments(&self) -> usize {
        self.max_receive_segments
    }

    fn may_fragment(&self) -> bool {
        self.may_fragment
    }
}

/// One for each connection.
#[derive(Debug)]
struct Poller {
    lane: Arc<SharedLane>,
    wait: Wait,
}

impl Poller {
    fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

impl UdpPoller for Poller {
    fn poll_writable(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let id = self.id();
        let Self { lane, wait } = &mut *self;
        if let Some((refused, refusal)) = REFUSED.get()
            && refused == id
        {
            REFUSED.set(None);
            ready!(wait.after(refusal, lane, cx));
        }
        ready!(wait.poll_pause(cx));
        POLLED_LAST.set(id);
        Poll::Ready(Ok(()))
    }
}
