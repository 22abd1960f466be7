//! The TLS sessions that clients can resume, shared by all workers.
//!
//! rustls's own store searches all of its entries to take one out, under its lock, and at this
//! size that shows in every resumed handshake.

use std::{
    fmt,
    num::NonZeroUsize,
    sync::{Mutex, MutexGuard, PoisonError},
};

use lru::LruCache;
use rustls::server::StoresServerSessions;

/// Just under half of what 32,768 buckets hold. With more, removals make hashbrown double the table
/// long after it filled.
const CAPACITY: NonZeroUsize = NonZeroUsize::new(14_000).unwrap();

type Table = LruCache<Vec<u8>, Vec<u8>>;

pub(crate) struct Sessions(Mutex<Table>);

impl Sessions {
    pub(crate) fn new() -> Self {
        Self(Mutex::new(Table::new(CAPACITY)))
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl StoresServerSessions for Sessions {
    fn put(&self, ticket: Vec<u8>, session: Vec<u8>) -> bool {
        self.table().put(ticket, session);
        true
    }

    fn get(&self, ticket: &[u8]) -> Option<Vec<u8>> {
        self.table().peek(ticket).cloned()
    }

    fn take(&self, ticket: &[u8]) -> Option<Vec<u8>> {
        self.table().pop(ticket)
    }

    fn can_cache(&self) -> bool {
        true
    }
}

/// The entries are secrets.
impl fmt::Debug for Sessions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sessions").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ticket_works_once_and_the_oldest_makes_room() {
        let sessions = Sessions::new();
        for number in 0..=CAPACITY.get() {
            sessions.put(number.to_be_bytes().into(), vec![number as u8]);
        }
        let take = |number: usize| sessions.take(&number.to_be_bytes());
        assert_eq!([take(0), take(1), take(1)], [None, Some(vec![1]), None]);
    }

    #[test]
    fn a_full_store_does_not_grow_however_many_sessions_come_and_go() {
        let (sessions, mut tickets) = (Sessions::new(), 0u32..);
        let mut put = |stores: usize| {
            for ticket in tickets.by_ref().take(stores * CAPACITY.get()) {
                sessions.put(ticket.to_be_bytes().into(), vec![0; 100]);
            }
        };
        put(3);
        assert_eq!(allocation_counter::measure(|| put(100)).bytes_current, 0);
    }
}
