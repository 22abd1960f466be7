//! Reads a kernel socket with `recvmmsg`, straight into the caller's buffers.

use std::{
    io::{self, IoSliceMut},
    os::fd::BorrowedFd,
    task::Context,
};

use super::{
    control::describe_received,
    messages::{RECEIVE_SLOTS, ReceiveMessages},
};
use crate::{io::reactor::Watch, packet::datagram::RecvMeta};

pub(super) struct Reader {
    messages: ReceiveMessages,
    /// Whether the socket may hold datagrams that the watch will not report again.
    pub(super) has_more: bool,
}

impl Reader {
    pub(super) fn new() -> Self {
        Self {
            messages: ReceiveMessages::new(),
            has_more: false,
        }
    }

    /// Fills some of the buffers, or returns zero and has `cx` woken when it can.
    pub(super) fn poll_receive(
        &mut self,
        cx: &mut Context<'_>,
        socket: BorrowedFd<'_>,
        readable: &mut dyn Watch,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> io::Result<usize> {
        // A UDP socket always names an IP source, and there is room for every message we ask for.
        let describe =
            |name: &_, control: &_, len| describe_received(name, control, len).unwrap_or_default();
        while self.has_more || readable.poll_event(cx)?.is_ready() {
            self.has_more = true;
            match self.messages.recvmmsg(socket, 0, buffers, metas, describe) {
                Ok(count) => {
                    // A short read emptied the socket, which saves asking again.
                    self.has_more = count == buffers.len().min(RECEIVE_SLOTS);
                    return Ok(count);
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.has_more = false,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(0)
    }
}
