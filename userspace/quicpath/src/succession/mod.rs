//! Hands the ports to a new process without losing a connection.
//!
//! The new process inherits the kernel sockets and the secret. The old one lets go of XDP and the
//! queues, and serves through those sockets while the new one attaches. Only once the new one
//! serves does the old one stop reading. Its datagrams, told apart by the generation in their ID,
//! are then forwarded to it. It goes on sending by the sockets itself.

mod channel;
pub(crate) mod envelope;
mod incumbent;
mod predecessor;
pub(crate) mod restart;

use std::{
    collections::HashMap,
    io::IoSlice,
    os::fd::OwnedFd,
    sync::{
        Arc, PoisonError, RwLock,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
};

use quinn::udp::RecvMeta;
use rustix::net::{SendFlags, sendmsg};

pub(crate) use channel::server_runs;
pub(crate) use incumbent::{Estate, Incumbent, Orders};
pub use predecessor::Predecessor;

type Channels = HashMap<u32, Arc<OwnedFd>>;

/// The other processes that share this one's ports.
#[derive(Default)]
pub(crate) struct Relatives {
    /// A bit for each generation that may have connections.
    running: AtomicU64,
    is_retired: AtomicBool,
    /// To the older ones, by generation.
    elders: RwLock<Channels>,
}

impl Relatives {
    pub(crate) fn running(&self) -> u64 {
        self.running.load(SeqCst)
    }

    /// Whether a newer process reads the listeners' sockets.
    pub(crate) fn is_retired(&self) -> bool {
        self.is_retired.load(SeqCst)
    }

    /// Returns whether the process took the datagrams. It never waits.
    pub(crate) fn forward(
        &self,
        generation: u32,
        lane: u32,
        meta: &RecvMeta,
        bytes: &[u8],
    ) -> bool {
        let elders = self.elders.read().unwrap_or_else(PoisonError::into_inner);
        elders.get(&generation).is_some_and(|channel| {
            let envelope = envelope::seal(lane, meta);
            let parts = [IoSlice::new(&envelope), IoSlice::new(bytes)];
            sendmsg(
                channel,
                &parts,
                &mut Default::default(),
                SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
            )
            .is_ok()
        })
    }

    /// Takes these generations to be running, beside the elders.
    pub(crate) fn expect(&self, newer: u64) {
        let all = (self.elders().keys()).fold(newer, |bits, generation| bits | 1 << generation);
        self.running.store(all, SeqCst);
    }

    fn elders(&self) -> Channels {
        self.elders
            .read()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
    }

    fn change_elders(&self, change: impl FnOnce(&mut Channels)) {
        change(&mut self.elders.write().unwrap_or_else(PoisonError::into_inner));
        self.expect(0);
    }
}
