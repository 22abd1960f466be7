//! How a lane gets its AF_XDP rings: at the start, and again whenever the interface changes.

use std::{
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::Waker,
};

use futures_util::task::AtomicWaker;

use crate::{
    lock,
    xsk::{RxRing, TxRing},
};

/// They replace all that the lane has. Empty ones leave it with its kernel socket.
#[derive(Default)]
pub(crate) struct Rings {
    pub(crate) rx: Vec<RxRing>,
    pub(crate) tx: Option<TxRing>,
}

/// Holds only the latest rings, so that a stalled worker piles up none.
#[derive(Default)]
pub(crate) struct Mailbox {
    has_mail: AtomicBool,
    rings: Mutex<Option<Rings>>,
    reader: AtomicWaker,
}

impl Mailbox {
    pub(super) fn post(&self, rings: Rings) {
        let unread = lock(&self.rings).replace(rings);
        self.has_mail.store(true, SeqCst);
        self.reader.wake();
        drop(unread);
    }

    /// Has `reader` woken by the next post.
    pub(crate) fn watch(&self, reader: &Waker) {
        self.reader.register(reader);
    }

    pub(crate) fn has_mail(&self) -> bool {
        self.has_mail.load(SeqCst)
    }

    pub(crate) fn take(&self) -> Option<Rings> {
        self.has_mail.store(false, SeqCst);
        lock(&self.rings).take()
    }
}
