//! A lane's sockets, and the four calls by which packets come from them and go to them.

use std::{
    io::{self, IoSliceMut},
    task::Context,
};

use super::{
    udp::{
        batch::Spacing,
        socket::{Intake, KernelSocket},
    },
    xsk::rings::{TxRing, WatchedRxRing},
};
use crate::packet::datagram::{FrameSink, RecvMeta, Transmit};

/// Where packets enter and leave a lane. Whatever wants to see them all, as a capture does, wraps
/// a device in another.
pub(crate) trait Device: Send {
    /// Direct access, past any wrapper: for flushing, waiting and asking for room.
    fn sockets(&mut self) -> &mut Sockets;

    /// Passes on a batch of frames from one RX ring, or has `cx` woken for the next.
    fn receive_frames(
        &mut self,
        cx: &mut Context<'_>,
        ring: usize,
        sink: &mut dyn FrameSink,
    ) -> io::Result<()>;

    /// Fills some of the buffers from the kernel socket, or returns zero and has `cx` woken.
    fn receive_datagrams(
        &mut self,
        cx: &mut Context<'_>,
        intake: Intake,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> io::Result<usize>;

    /// Has `fill` write a frame for a TX ring. False if none of that length is to be had.
    fn send_frame(&mut self, ring: usize, len: usize, fill: &mut dyn FnMut(&mut [u8])) -> bool;

    /// Queues datagrams for the kernel socket. With a mark, the kernel reports on them.
    fn send_datagrams(&mut self, transmit: &Transmit<'_>, spacing: Spacing, mark: Option<u64>);
}

/// The kernel socket is always there. The AF_XDP rings come and go with the interface.
pub(crate) struct Sockets {
    pub(crate) udp: KernelSocket,
    /// One for each queue that the lane reads.
    pub(crate) rx_rings: Vec<WatchedRxRing>,
    /// One for each NIC that it can send on.
    pub(crate) tx_rings: Vec<TxRing>,
}

impl Device for Sockets {
    fn sockets(&mut self) -> &mut Sockets {
        self
    }

    fn receive_frames(
        &mut self,
        cx: &mut Context<'_>,
        ring: usize,
        sink: &mut dyn FrameSink,
    ) -> io::Result<()> {
        self.rx_rings[ring].poll_receive(cx, sink)
    }

    fn receive_datagrams(
        &mut self,
        cx: &mut Context<'_>,
        intake: Intake,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> io::Result<usize> {
        self.udp.poll_receive(cx, intake, buffers, metas)
    }

    fn send_frame(&mut self, ring: usize, len: usize, fill: &mut dyn FnMut(&mut [u8])) -> bool {
        (self.tx_rings.get_mut(ring)).is_some_and(|ring| ring.write(len, fill))
    }

    fn send_datagrams(&mut self, transmit: &Transmit<'_>, spacing: Spacing, mark: Option<u64>) {
        self.udp.push(transmit, spacing, mark);
    }
}

impl Sockets {
    pub(crate) fn has_frames(&mut self) -> bool {
        self.rx_rings.iter_mut().any(WatchedRxRing::has_frames)
    }
}

/// For busy polling.
impl Sockets {
    /// Whether [`Self::has_arrivals`] can see anything.
    pub(crate) fn can_poll_without_syscall(&self) -> bool {
        !self.rx_rings.is_empty() || self.udp.receives_by_uring()
    }

    /// Reads the indices of the RX rings and of io_uring, without a system call.
    pub(crate) fn has_arrivals(&mut self) -> bool {
        self.has_frames() || self.udp.uring_has_work()
    }

    pub(crate) fn poll_drivers(&mut self) {
        self.udp.poll_driver();
        for ring in &self.rx_rings {
            ring.poll_driver();
        }
    }
}
