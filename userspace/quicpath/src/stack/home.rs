//! Keeps a connection's task on the worker that has its packets, whichever thread accepts it.

use std::{io, pin::Pin};

use tokio::runtime::Handle;

use crate::lane::gate::{Progress, Stage};

#[derive(Debug)]
pub(super) struct Home {
    pub(super) worker: Handle,
    pub(super) progress: Progress,
}

impl Home {
    /// A worker that closes may never run the task, and the handshake would hang. On the caller's
    /// runtime the task finds its endpoint closed, and the handshake fails.
    pub(super) fn spawn(&self, task: Pin<Box<dyn Future<Output = ()> + Send>>) {
        if self.progress.has_reached(Stage::Closing)
            && let Ok(caller) = Handle::try_current()
        {
            caller.spawn(task);
        } else {
            self.worker.spawn(task);
        }
    }
}

/// A stack asks its runtime for a socket only in `rebind`.
pub(super) fn refuse_rebind() -> io::Error {
    let message = "`rebind` would cut a worker off from its clients; start a new datapath on the other address";
    tracing::warn!("{message}");
    io::Error::new(io::ErrorKind::Unsupported, message)
}
