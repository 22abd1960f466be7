//! The workers' handle on the routing thread. None of its calls waits.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
        mpsc::{Receiver, SyncSender, sync_channel},
    },
    thread::{self, JoinHandle},
};

use rustix::event::{EventfdFlags, eventfd};

use super::{
    query::{Query, Routes, Ticket},
    watcher::{MAX_WAITING_QUERIES, Observer, Shared, Watcher},
};
use crate::{
    error::{During, Error},
    host::link::Link,
};

pub(crate) struct Resolver {
    shared: Arc<Shared>,
    queries: SyncSender<(Query, Ticket)>,
    thread: OnceLock<JoinHandle<()>>,
}

/// The routing thread before it starts, which it must not do with privileges that are to be dropped.
pub(crate) struct RoutingThread {
    watcher: Watcher,
    inbox: Receiver<(Query, Ticket)>,
}

impl Resolver {
    /// Tells the observer the present state.
    pub(crate) fn new(
        link: Link,
        observer: Box<dyn Observer>,
    ) -> Result<(Self, RoutingThread), Error> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        let shared = Arc::new(Shared {
            epoch: AtomicU64::new(0),
            stop: AtomicBool::new(false),
            must_recheck_link: AtomicBool::new(false),
            wake_up: eventfd(0, flags).during("create an eventfd")?,
        });
        let (queries, inbox) = sync_channel(MAX_WAITING_QUERIES);
        let watcher = Watcher::new(shared.clone(), link, observer)?;
        let thread = OnceLock::new();
        Ok((
            Self {
                shared,
                queries,
                thread,
            },
            RoutingThread { watcher, inbox },
        ))
    }

    /// Keeps the observer informed and answers queries from now on.
    pub(crate) fn start(
        &self,
        RoutingThread { watcher, inbox }: RoutingThread,
    ) -> Result<(), Error> {
        let thread = (thread::Builder::new().name("quicpath-route".into()))
            .spawn(move || watcher.run(&inbox))
            .during("start the routing thread")?;
        self.thread.get_or_init(|| thread);
        Ok(())
    }

    /// Has the thread look at the interface again. rtnetlink announces no change of queues.
    pub(crate) fn recheck_link(&self) {
        if !self.shared.must_recheck_link.swap(true, Relaxed) {
            self.wake_thread();
        }
    }

    fn wake_thread(&self) {
        // It fails only when the counter is full, and then the thread is awake.
        let _ = rustix::io::write(&self.shared.wake_up, &1u64.to_ne_bytes());
    }
}

impl Routes for Resolver {
    fn epoch(&self) -> u64 {
        self.shared.epoch.load(Relaxed)
    }

    fn ask(&self, query: Query) -> Option<Ticket> {
        let ticket = Ticket::default();
        self.queries.try_send((query, ticket.clone())).ok()?;
        self.wake_thread();
        Some(ticket)
    }
}

impl Drop for Resolver {
    fn drop(&mut self) {
        self.shared.stop.store(true, Relaxed);
        self.wake_thread();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
