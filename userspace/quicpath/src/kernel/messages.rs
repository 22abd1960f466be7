//! A batch of trains as the `msghdr`s that the kernel reads, and `sendmmsg` of them.

#![allow(unsafe_code)]

use std::{
    io, mem,
    os::fd::{AsRawFd, BorrowedFd},
};

use rustix::io::Errno;
use socket2::SockAddr;

use super::{batch::Batch, control::Control};

struct Envelope {
    destination: SockAddr,
    control: Control,
    payload: libc::iovec,
}

/// Kept between calls only to reuse its memory.
#[derive(Default)]
pub(super) struct Messages {
    envelopes: Vec<Envelope>,
    headers: Vec<libc::mmsghdr>,
}

// SAFETY: the pointers inside are never followed here, only handed to the kernel.
unsafe impl Send for Messages {}

impl Messages {
    /// One header for each train. They point into `batch` and `self`, so they are valid until
    /// either is changed or dropped. Moving either is harmless: the data is on the heap.
    pub(super) fn describe(&mut self, batch: &Batch) -> &mut [libc::mmsghdr] {
        self.envelopes.clear();
        self.envelopes.extend(
            batch
                .transmits()
                .zip(&batch.trains)
                .map(|(transmit, train)| Envelope {
                    destination: transmit.destination.into(),
                    control: Control::for_transmit(&transmit, train.departure),
                    payload: libc::iovec {
                        iov_base: transmit.contents.as_ptr().cast_mut().cast(),
                        iov_len: transmit.contents.len(),
                    },
                }),
        );
        self.headers.clear();
        self.headers.extend(self.envelopes.iter().map(|envelope| {
            // SAFETY: the structure has only integers and raw pointers.
            let mut header: libc::mmsghdr = unsafe { mem::zeroed() };
            let (message, control) = (&mut header.msg_hdr, envelope.control.as_bytes());
            message.msg_name = envelope.destination.as_ptr().cast_mut().cast();
            message.msg_namelen = envelope.destination.len();
            message.msg_iov = (&raw const envelope.payload).cast_mut();
            message.msg_iovlen = 1;
            message.msg_control = control.as_ptr().cast_mut().cast();
            message.msg_controllen = control.len() as _;
            header
        }));
        &mut self.headers
    }

    /// Gives an outcome to at least the first train of a batch that is not empty.
    pub(super) fn sendmmsg(&mut self, socket: BorrowedFd<'_>, batch: &mut Batch) {
        let headers = self.describe(batch);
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
        for train in batch.trains.iter_mut().take(settled) {
            train.outcome = Some(outcome);
        }
    }
}
