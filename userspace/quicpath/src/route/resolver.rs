//! The workers' handle on the routing thread. None of its calls waits.

use std::{
    os::fd::OwnedFd,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
        mpsc::{Receiver, SyncSender, sync_channel},
    },
    thread::{self, JoinHandle},
};

use rustix::event::{EventfdFlags, eventfd};

use super::{Follower, Link, Query, Routes, Ticket, watcher::Watcher};
use crate::{Error, error::During, kernel::Listener, steer::Steering};

pub(super) const MAX_WAITING_QUERIES: usize = 1024;

pub(crate) struct Resolver {
    shared: Arc<Shared>,
    queries: SyncSender<(Query, Ticket)>,
    thread: OnceLock<JoinHandle<()>>,
}

/// The routing thread before it starts, which it must not do with privileges that are to be dropped.
pub(crate) struct Routing {
    watcher: Watcher,
    inbox: Receiver<(Query, Ticket)>,
}

pub(super) struct Shared {
    pub(super) epoch: AtomicU64,
    pub(super) stop: AtomicBool,
    pub(super) is_in_doubt: AtomicBool,
    pub(super) doorbell: OwnedFd,
}

impl Resolver {
    /// Fills the address maps.
    pub(crate) fn new(
        link: Link,
        listeners: Vec<Listener>,
        steering: Arc<Steering>,
        follower: Follower,
    ) -> Result<(Self, Routing), Error> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        let shared = Arc::new(Shared {
            epoch: AtomicU64::new(0),
            stop: AtomicBool::new(false),
            is_in_doubt: AtomicBool::new(false),
            doorbell: eventfd(0, flags).during("create an eventfd")?,
        });
        let (queries, inbox) = sync_channel(MAX_WAITING_QUERIES);
        let watcher = Watcher::new(shared.clone(), link, listeners, steering, follower)?;
        let thread = OnceLock::new();
        Ok((
            Self {
                shared,
                queries,
                thread,
            },
            Routing { watcher, inbox },
        ))
    }

    /// Keeps the maps current and answers queries from now on.
    pub(crate) fn start(&self, Routing { watcher, inbox }: Routing) -> Result<(), Error> {
        let thread = (thread::Builder::new().name("quicpath-route".into()))
            .spawn(move || watcher.run(&inbox))
            .during("start the routing thread")?;
        self.thread.get_or_init(|| thread);
        Ok(())
    }

    /// Has the thread look at the interface again. rtnetlink announces no change of queues.
    pub(crate) fn doubt_link(&self) {
        if !self.shared.is_in_doubt.swap(true, Relaxed) {
            self.ring();
        }
    }

    fn ring(&self) {
        // It fails only when the counter is full, and then the thread is awake.
        let _ = rustix::io::write(&self.shared.doorbell, &1u64.to_ne_bytes());
    }
}

impl Routes for Resolver {
    fn epoch(&self) -> u64 {
        self.shared.epoch.load(Relaxed)
    }

    fn ask(&self, query: Query) -> Option<Ticket> {
        let ticket = Ticket::default();
        self.queries.try_send((query, ticket.clone())).ok()?;
        self.ring();
        Some(ticket)
    }
}

impl Drop for Resolver {
    fn drop(&mut self) {
        self.shared.stop.store(true, Relaxed);
        self.ring();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
