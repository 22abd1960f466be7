//! A client's TCP socket, with the kernel's buffers kept within what the client is charged. They
//! count against a cgroup's limit, and the kernel would let them grow to megabytes each way.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};

use super::BUFFER_LEN;
use crate::{
    budget::{Account, Need, Resource},
    http3::STALL_TIMEOUT,
};

/// The default maximum of `net.ipv4.tcp_wmem`.
const LARGEST_SEND_BUFFER: u64 = 4 << 20;

pub(super) struct Socket {
    tcp: TcpStream,
    account: Account,
    /// What can be written before the send buffer needs a charge or a limit. `None` once it has one.
    prepaid: Option<usize>,
}

impl Socket {
    pub(super) fn new(tcp: TcpStream, account: Account) -> io::Result<Self> {
        let options = SockRef::from(&tcp);
        options.set_tcp_nodelay(true)?;
        // This also ends a client that stops reading.
        options.set_tcp_user_timeout(Some(STALL_TIMEOUT))?;
        options.set_recv_buffer_size(BUFFER_LEN as usize)?;
        Ok(Self {
            tcp,
            account,
            prepaid: Some(2 * BUFFER_LEN as usize),
        })
    }

    fn note_written(&mut self, len: usize) -> io::Result<usize> {
        let Some(prepaid) = self.prepaid else {
            return Ok(len);
        };
        self.prepaid = prepaid.checked_sub(len);
        if self.prepaid.is_none()
            && !(self.account).take_until_close(Resource::Memory, LARGEST_SEND_BUFFER, Need::Speed)
        {
            SockRef::from(&self.tcp).set_send_buffer_size(BUFFER_LEN as usize)?;
        }
        Ok(len)
    }
}

/// After an orderly close, the kernel would keep what an evicted client has not taken.
impl Drop for Socket {
    fn drop(&mut self) {
        if self.account.is_closed() {
            let _ = SockRef::from(&self.tcp).set_linger(Some(Duration::ZERO));
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let len = ready!(Pin::new(&mut self.tcp).poll_write_vectored(cx, slices))?;
        Poll::Ready(self.note_written(len))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_shutdown(cx)
    }
}
