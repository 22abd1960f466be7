//! A lane as noq's socket.

use std::{
    io::{self, IoSliceMut},
    net::SocketAddr,
    num::NonZeroUsize,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use noq::{AsyncUdpSocket, UdpSender, udp};

use crate::{
    packet::datagram::{Ecn, Transmit},
    stack::shared::{SharedLane, Wait},
};

#[derive(Debug)]
pub(super) struct Adapter(pub(super) Arc<SharedLane>);

impl AsyncUdpSocket for Adapter {
    fn poll_recv(
        &mut self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [udp::RecvMeta],
    ) -> Poll<io::Result<usize>> {
        self.0.poll_receive(cx, buffers, metas, |ours| {
            let mut theirs = udp::RecvMeta::default();
            (theirs.addr, theirs.dst_ip) = (ours.source, ours.destination);
            (theirs.len, theirs.stride) = (ours.len, ours.stride);
            theirs.ecn = udp::EcnCodepoint::from_bits(Ecn::bits(ours.ecn));
            theirs
        })
    }

    fn create_sender(&self) -> Pin<Box<dyn UdpSender>> {
        Box::pin(Sender {
            lane: self.0.clone(),
            wait: Wait::default(),
        })
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.0.local_addr)
    }

    fn max_receive_segments(&self) -> NonZeroUsize {
        at_least_one(self.0.max_receive_segments)
    }

    fn may_fragment(&self) -> bool {
        self.0.may_fragment
    }
}

/// One for each connection, and one for the endpoint's own answers.
#[derive(Debug)]
struct Sender {
    lane: Arc<SharedLane>,
    wait: Wait,
}

impl UdpSender for Sender {
    /// It tries even during a pause: the endpoint's next answer is for another peer.
    fn poll_send(
        mut self: Pin<&mut Self>,
        transmit: &udp::Transmit<'_>,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        let transmit = Transmit {
            destination: transmit.destination,
            source: transmit.src_ip,
            ecn: transmit.ecn.and_then(|ecn| Ecn::from_bits(ecn as u8)),
            contents: transmit.contents,
            segment_size: transmit.segment_size,
        };
        let Self { lane, wait } = &mut *self;
        while let Err(refusal) = lane.queue(&transmit)? {
            ready!(wait.after(refusal, lane, cx));
        }
        Poll::Ready(Ok(()))
    }

    fn max_transmit_segments(&self) -> NonZeroUsize {
        at_least_one(self.lane.max_transmit_segments)
    }
}

fn at_least_one(count: usize) -> NonZeroUsize {
    NonZeroUsize::new(count).unwrap_or(NonZeroUsize::MIN)
}
