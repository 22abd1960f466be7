//! All that the datapath needs of an event loop: to be woken when a descriptor is ready.

use std::{
    io,
    net::UdpSocket,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    task::{Context, Poll},
};

pub(crate) trait Reactor: Send + Sync {
    fn watch(&self, fd: Arc<dyn Descriptor>, interest: Interest) -> io::Result<Box<dyn Watch>>;

    /// Whether a lane is only ever called, and dropped, on the thread that opened it.
    fn is_single_threaded(&self) -> bool;
}

/// An edge-triggered watch on one descriptor, for as long as it is kept.
pub(crate) trait Watch: Send {
    /// Ready once if the descriptor has become ready since the last time, or was at the start.
    fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>>;
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Interest {
    Readable,
    Writable,
}

/// Keeps one and the same descriptor open for as long as it lives.
pub(crate) trait Descriptor: AsFd + Send + Sync {}
impl Descriptor for OwnedFd {}
impl Descriptor for UdpSocket {}
