//! The `msghdr`s that the kernel reads and writes, and the calls that take them.

#![allow(unsafe_code)]

use std::{
    io::{self, IoSliceMut},
    mem,
    os::fd::{AsRawFd, BorrowedFd},
    ptr,
    task::Context,
};

use rustix::{io::Errno, net::SocketAddrAny};

use super::{
    batch::SendQueue,
    control::{CONTROL_LEN, Control, Dscp, describe_received},
};
use crate::{
    io::reactor::Watch,
    packet::datagram::{RecvMeta, Transmit},
};

/// The most datagrams or GRO batches that one call receives.
pub(super) const RECEIVE_SLOTS: usize = 32;

/// What the header of one train points to.
struct Parts {
    destination: SocketAddrAny,
    control: Control,
    payload: libc::iovec,
}

impl Parts {
    fn new(transmit: &Transmit<'_>, control: Control) -> Self {
        Self {
            destination: transmit.destination.into(),
            control,
            payload: libc::iovec {
                iov_base: transmit.contents.as_ptr().cast_mut().cast(),
                iov_len: transmit.contents.len(),
            },
        }
    }

    /// It points into `self`.
    fn header(&self) -> libc::mmsghdr {
        // SAFETY: the structure has only integers and raw pointers.
        let mut header: libc::mmsghdr = unsafe { mem::zeroed() };
        let (message, control) = (&mut header.msg_hdr, self.control.as_bytes());
        message.msg_name = self.destination.as_ptr().cast_mut().cast();
        message.msg_namelen = self.destination.addr_len();
        message.msg_iov = (&raw const self.payload).cast_mut();
        message.msg_iovlen = 1;
        message.msg_control = control.as_ptr().cast_mut().cast();
        message.msg_controllen = control.len() as _;
        header
    }
}

/// Returns whether the kernel took the train.
pub(super) fn sendmsg(socket: BorrowedFd<'_>, train: &Transmit<'_>, dscp: Dscp) -> bool {
    let parts = Parts::new(train, Control::for_transmit(train, dscp, None, false));
    // SAFETY: the header points into `parts` and `train`, which outlive the call and are only read.
    unsafe { libc::sendmsg(socket.as_raw_fd(), &parts.header().msg_hdr, 0) >= 0 }
}

/// Kept between calls to reuse its memory.
#[derive(Default)]
pub(super) struct SendMessages {
    dscp: Dscp,
    parts: Vec<Parts>,
    headers: Vec<libc::mmsghdr>,
}

// SAFETY: the pointers inside are never followed here, only handed to the kernel.
unsafe impl Send for SendMessages {}

impl SendMessages {
    pub(super) fn new(dscp: Dscp) -> Self {
        Self {
            dscp,
            ..Self::default()
        }
    }

    /// One header for each train. They point into `sends` and `self`, so they are valid until
    /// either is changed or dropped. Moving either is harmless: the data is on the heap.
    pub(super) fn describe(&mut self, sends: &SendQueue) -> &mut [libc::mmsghdr] {
        self.parts.clear();
        for (transmit, train) in sends.transmits().zip(&sends.trains) {
            let is_marked = train.mark.is_some();
            let control = Control::for_transmit(&transmit, self.dscp, train.departure, is_marked);
            self.parts.push(Parts::new(&transmit, control));
        }
        self.headers.clear();
        self.headers.extend(self.parts.iter().map(Parts::header));
        &mut self.headers
    }

    /// Gives an outcome to at least the first train of a queue that is not empty.
    pub(super) fn sendmmsg(&mut self, socket: BorrowedFd<'_>, sends: &mut SendQueue) {
        let headers = self.describe(sends);
        let (first, count) = (headers.as_mut_ptr(), headers.len() as u32);
        // SAFETY: the headers were just made, and nothing they point to changes during the call.
        // The kernel writes only to their `msg_len`.
        let sent = unsafe { libc::sendmmsg(socket.as_raw_fd(), first, count, 0) };
        // An error after the first message is not reported. The next call will meet it first.
        let (settled, outcome) = match usize::try_from(sent) {
            Ok(sent) => (sent, Ok(())),
            Err(_) => (
                1,
                Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
            ),
        };
        for train in sends.trains.iter_mut().take(settled) {
            train.outcome = Some(outcome);
        }
    }
}

/// Where the kernel writes the source and the control messages of one datagram or batch.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
struct Slot {
    /// A caller's socket may ask for more, such as time stamps, and those come before ours.
    control: [u8; 2 * CONTROL_LEN],
    name: [u8; size_of::<libc::sockaddr_in6>()],
}

/// Kept between calls only to reuse its memory.
pub(super) struct ReceiveMessages(Box<[Slot; RECEIVE_SLOTS]>);

impl ReceiveMessages {
    pub(super) fn new() -> Self {
        let empty = Slot {
            control: [0; _],
            name: [0; _],
        };
        Self(Box::new([empty; _]))
    }

    /// Returns how many of the buffers it filled. `describe` gets each one's source, control
    /// messages and length.
    pub(super) fn recvmmsg<T>(
        &mut self,
        socket: BorrowedFd<'_>,
        flags: libc::c_int,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [T],
        describe: impl Fn(&[u8], &[u8], usize) -> T,
    ) -> io::Result<usize> {
        let count = buffers.len().min(metas.len()).min(RECEIVE_SLOTS);
        // SAFETY: the structures have only integers and raw pointers.
        let mut headers: [libc::mmsghdr; RECEIVE_SLOTS] = unsafe { mem::zeroed() };
        for ((header, slot), buffer) in headers.iter_mut().zip(&mut *self.0).zip(buffers) {
            let message = &mut header.msg_hdr;
            message.msg_name = slot.name.as_mut_ptr().cast();
            message.msg_namelen = slot.name.len() as _;
            // The standard library promises that an `IoSliceMut` is an `iovec`.
            message.msg_iov = ptr::from_mut(buffer).cast();
            message.msg_iovlen = 1;
            message.msg_control = slot.control.as_mut_ptr().cast();
            message.msg_controllen = slot.control.len() as _;
        }
        let (fd, first) = (socket.as_raw_fd(), headers.as_mut_ptr());
        // SAFETY: the first `count` headers were just filled in. All that they point to is borrowed
        // exclusively for this function, and the kernel writes only within the lengths given.
        let received =
            unsafe { libc::recvmmsg(fd, first, count as u32, flags as _, ptr::null_mut()) };
        let received = usize::try_from(received).map_err(|_| io::Error::last_os_error())?;
        for ((header, slot), meta) in headers[..received].iter().zip(&*self.0).zip(metas) {
            let control_len: usize = header.msg_hdr.msg_controllen as _;
            let control = slot.control.get(..control_len).unwrap_or_default();
            *meta = describe(&slot.name, control, header.msg_len as usize);
        }
        Ok(received)
    }
}

/// Reads a socket's datagrams straight into the caller's buffers.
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
