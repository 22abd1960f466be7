//! quinn's own socket, and the same socket with some or all of its batching taken away.

use std::{
    fmt,
    io::{self, IoSlice, IoSliceMut},
    net::{SocketAddr, UdpSocket},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use anyhow::{Result, ensure};
use nix::sys::socket::{setsockopt, sockopt::UdpGroSegment};
use quinn::{
    AsyncUdpSocket, Runtime, TokioRuntime, UdpPoller,
    udp::{EcnCodepoint, RecvMeta, Transmit},
};
use rustix::net::{MMsgHdr, SendAncillaryBuffer, SendFlags, SocketAddrAny, sendmmsg, sockopt};

/// The most that quinn hands over in one call.
const BATCH: usize = 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Batching {
    /// One datagram for each call, both ways.
    Sendmsg,
    /// `sendmmsg` and `recvmmsg`, without GSO or GRO.
    Sendmmsg,
    /// quinn as it comes.
    Gso,
}

impl fmt::Display for Batching {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl Batching {
    pub(crate) fn wrap(self, socket: UdpSocket) -> Result<Arc<dyn AsyncUdpSocket>> {
        let stock = TokioRuntime.wrap_udp_socket(socket.try_clone()?)?;
        if self == Self::Gso {
            ensure!(
                stock.max_transmit_segments() > 1,
                "this kernel has no UDP GSO"
            );
            return Ok(stock);
        }
        setsockopt(&socket, UdpGroSegment, &false)?;
        // What quinn asks for with each send, and `sendmmsg` below leaves out.
        sockopt::set_ip_tos(&socket, EcnCodepoint::Ect0 as u8)?;
        Ok(Arc::new(WithoutOffload {
            stock,
            socket,
            batching: self,
        }))
    }
}

#[derive(Debug)]
struct WithoutOffload {
    stock: Arc<dyn AsyncUdpSocket>,
    socket: UdpSocket,
    batching: Batching,
}

impl AsyncUdpSocket for WithoutOffload {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        self.stock.clone().create_io_poller()
    }

    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        let Some(size) = transmit.segment_size else {
            return self.stock.try_send(transmit);
        };
        let peer = SocketAddrAny::from(transmit.destination);
        let datagrams: Vec<_> = transmit
            .contents
            .chunks(size)
            .map(|bytes| [IoSlice::new(bytes)])
            .collect();
        let mut controls: [SendAncillaryBuffer<'_, '_, '_>; BATCH] = Default::default();
        let mut messages: Vec<_> = (datagrams.iter().zip(&mut controls))
            .map(|(datagram, control)| MMsgHdr::new_with_addr(&peer, datagram, control))
            .collect();
        // quinn recovers what a full buffer refuses, as it does any loss.
        let _ = sendmmsg(&self.socket, &mut messages, SendFlags::empty());
        Ok(())
    }

    fn max_transmit_segments(&self) -> usize {
        if self.batching == Batching::Sendmsg {
            1
        } else {
            BATCH
        }
    }

    fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let most = if self.batching == Batching::Sendmsg {
            1
        } else {
            buffers.len()
        };
        self.stock
            .poll_recv(cx, &mut buffers[..most], &mut metas[..most])
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.stock.local_addr()
    }

    fn may_fragment(&self) -> bool {
        self.stock.may_fragment()
    }
}
