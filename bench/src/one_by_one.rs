//! The weak baseline of published work: quinn's own socket, held to one datagram for each call.

use std::{
    io::{self, IoSliceMut},
    net::{SocketAddr, UdpSocket},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use anyhow::Result;
use nix::sys::socket::{setsockopt, sockopt::UdpGroSegment};
use quinn::{
    AsyncUdpSocket, Runtime, TokioRuntime, UdpPoller,
    udp::{RecvMeta, Transmit},
};

#[derive(Debug)]
pub(crate) struct OneByOne(Arc<dyn AsyncUdpSocket>);

impl OneByOne {
    pub(crate) fn new(socket: UdpSocket) -> Result<Self> {
        let inner = TokioRuntime.wrap_udp_socket(socket.try_clone()?)?;
        setsockopt(&socket, UdpGroSegment, &false)?;
        Ok(Self(inner))
    }
}

/// The trait's defaults say that there is neither GSO nor GRO.
impl AsyncUdpSocket for OneByOne {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        self.0.clone().create_io_poller()
    }

    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        self.0.try_send(transmit)
    }

    fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        self.0.poll_recv(cx, &mut buffers[..1], &mut metas[..1])
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }

    fn may_fragment(&self) -> bool {
        self.0.may_fragment()
    }
}
