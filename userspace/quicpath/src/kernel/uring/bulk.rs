//! Reads long GRO batches with `recvmmsg`, straight into quinn's buffers.
//!
//! The ring receives into buffers of its own, and for an upload the extra copy costs more than
//! the ring saves. So the multishot receive rests for as long as such batches keep coming.

use std::{
    io::{self, IoSliceMut},
    os::fd::OwnedFd,
    sync::Arc,
    task::{Context, Poll},
};

use quinn::udp::{BATCH_SIZE, RecvMeta, UdpSocketState};
use tokio::io::unix::AsyncFd;

const LONG_BATCH: usize = 8 * 1024;
/// Reads without a long batch, after which the ring takes over again.
const SPELL: u32 = 32;

pub(super) struct BulkReader {
    state: UdpSocketState,
    reads_left: u32,
    /// Whether the socket may hold datagrams that the watch will not report again.
    has_more: bool,
}

impl BulkReader {
    pub(super) fn new(state: UdpSocketState) -> Self {
        Self {
            state,
            reads_left: 0,
            has_more: false,
        }
    }

    pub(super) fn is_active(&self) -> bool {
        self.reads_left > 0
    }

    /// Looks at what was just received, by either way.
    pub(super) fn observe(&mut self, received: &[RecvMeta]) {
        self.has_more |= !self.is_active();
        self.reads_left = match received.iter().any(|meta| meta.len >= LONG_BATCH) {
            true => SPELL,
            false => self.reads_left.saturating_sub(1),
        };
    }

    pub(super) fn poll_receive(
        &mut self,
        cx: &mut Context<'_>,
        socket: &AsyncFd<Arc<OwnedFd>>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> io::Result<usize> {
        loop {
            if !self.has_more {
                let Poll::Ready(ready) = socket.poll_read_ready(cx) else {
                    return Ok(0);
                };
                ready?.clear_ready();
            }
            match self.state.recv(socket.into(), buffers, metas) {
                Ok(count) => {
                    self.has_more = count == buffers.len().min(BATCH_SIZE);
                    return Ok(count);
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.has_more = false,
                Err(error) => return Err(error),
            }
        }
    }
}
