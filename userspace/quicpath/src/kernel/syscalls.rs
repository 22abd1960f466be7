//! Drives a kernel socket with `recvmmsg` and `sendmmsg`.

use std::{
    io::{self, IoSliceMut},
    net::UdpSocket,
    os::fd::AsFd,
    sync::Arc,
    task::{Context, Poll},
};

use quinn::udp::{BATCH_SIZE, RecvMeta, UdpSocketState};
use tokio::io::{Interest, unix::AsyncFd};

use super::{batch::Batch, messages::Messages};
use crate::sys;

pub(super) struct Syscalls {
    readable: AsyncFd<Arc<UdpSocket>>,
    state: UdpSocketState,
    messages: Messages,
}

impl Syscalls {
    pub(super) fn new(socket: Arc<UdpSocket>, state: UdpSocketState) -> io::Result<Self> {
        Ok(Self {
            readable: sys::watch(socket, Interest::READABLE)?,
            state,
            messages: Messages::default(),
        })
    }

    pub(super) fn poll_receive(
        &mut self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> io::Result<usize> {
        while let Poll::Ready(ready) = self.readable.poll_read_ready(cx) {
            let mut ready = ready?;
            match self
                .state
                .recv(self.readable.get_ref().into(), buffers, metas)
            {
                Ok(count) => {
                    // A short batch emptied the socket, which saves asking again.
                    if count < buffers.len().min(BATCH_SIZE) {
                        ready.clear_ready();
                    }
                    return Ok(count);
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => ready.clear_ready(),
                Err(error) => return Err(error),
            }
        }
        Ok(0)
    }

    pub(super) fn send(&mut self, batch: &mut Batch) {
        self.messages.sendmmsg(self.readable.as_fd(), batch);
    }
}
