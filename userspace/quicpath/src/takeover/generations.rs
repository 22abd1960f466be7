//! Which other processes share this one's ports, and how datagrams are forwarded to the older ones.

use std::{
    collections::HashMap,
    io::IoSlice,
    os::fd::OwnedFd,
    sync::{
        Arc, RwLock,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
};

use rustix::net::{SendFlags, sendmsg};

use super::envelope;
use crate::{
    lane::misrouted::{Inbox, OtherProcesses},
    packet::datagram::RecvMeta,
    sync::{read_lock, write_lock},
};

/// By generation.
type Channels = HashMap<u32, Arc<OwnedFd>>;

#[derive(Default)]
pub(crate) struct Generations {
    /// A bit for each generation that may have connections.
    running: AtomicU64,
    is_retired: AtomicBool,
    older: RwLock<Channels>,
}

impl OtherProcesses for Generations {
    fn running(&self) -> u64 {
        self.running.load(SeqCst)
    }

    fn is_retired(&self) -> bool {
        self.is_retired.load(SeqCst)
    }

    fn forward(&self, generation: u32, lane: u32, meta: &RecvMeta, bytes: &[u8]) -> bool {
        let envelope = envelope::seal(lane, meta);
        let parts = [IoSlice::new(&envelope), IoSlice::new(bytes)];
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        (read_lock(&self.older).get(&generation))
            .is_some_and(|channel| sendmsg(channel, &parts, &mut Default::default(), flags).is_ok())
    }
}

impl Generations {
    /// Takes the generations with these bits to be running, beside the older ones.
    pub(super) fn expect_newer(&self, newer: u64) {
        let all =
            (read_lock(&self.older).keys()).fold(newer, |bits, generation| bits | 1 << generation);
        self.running.store(all, SeqCst);
    }

    /// Whether the lanes with these inboxes read the kernel sockets, or leave them to another process.
    pub(super) fn set_reading(&self, reads: bool, inboxes: &[Inbox]) {
        self.is_retired.store(!reads, SeqCst);
        for inbox in inboxes {
            inbox.wake();
        }
    }

    pub(super) fn older(&self) -> Channels {
        read_lock(&self.older).clone()
    }

    pub(super) fn change_older(&self, change: impl FnOnce(&mut Channels)) {
        change(&mut write_lock(&self.older));
        self.expect_newer(0);
    }
}
