//! tokio as the datapath's event loop.

#![allow(unsafe_code)]

use std::{
    io,
    os::fd::{AsRawFd, RawFd},
    sync::Arc,
    task::{Context, Poll, ready},
};

use tokio::{io::unix::AsyncFd, runtime::Handle};

use crate::io::reactor::{Descriptor, Interest, Reactor, Watch};

pub(super) struct TokioReactor {
    pub(super) runtime: Handle,
    /// A runtime's flavour does not tell: one with a single thread can move to another.
    pub(super) stays_on_thread: bool,
}

impl Reactor for TokioReactor {
    fn watch(&self, fd: Arc<dyn Descriptor>, interest: Interest) -> io::Result<Box<dyn Watch>> {
        let events = match interest {
            Interest::Readable => tokio::io::Interest::READABLE,
            Interest::Writable => tokio::io::Interest::WRITABLE,
        };
        let _runtime = self.runtime.enter();
        // SAFETY: the `AsyncFd` shares ownership of a `Descriptor`, which keeps one and the same
        // descriptor open, and nothing swaps it for another.
        let fd = unsafe { AsyncFd::register_with_interest(Watched(fd), events) }?;
        Ok(Box::new(TokioWatch { fd, interest }))
    }

    fn is_single_threaded(&self) -> bool {
        self.stays_on_thread
    }
}

struct Watched(Arc<dyn Descriptor>);

impl AsRawFd for Watched {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }
}

struct TokioWatch {
    fd: AsyncFd<Watched>,
    interest: Interest,
}

impl Watch for TokioWatch {
    fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let event = match self.interest {
            Interest::Readable => self.fd.poll_read_ready(cx),
            Interest::Writable => self.fd.poll_write_ready(cx),
        };
        ready!(event)?.clear_ready();
        Poll::Ready(Ok(()))
    }
}
