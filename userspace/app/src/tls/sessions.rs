//! The TLS sessions that QUIC clients can resume, once each, on any worker.
//!
//! A ticket holds its own session and a serial number, sealed by rustls's ticketer. The server
//! keeps only a bit that says whether the number was used (RFC 8446, section 8.1).
//!
//! rustls allows early data only with a session store, and then makes up the tickets itself. So
//! three calls follow each other: rustls calls `put` with its ticket, `seal_tickets` swaps that for
//! a sealed one on its way to the client, and rustls calls `take` when the client brings it back.

use std::{
    fmt,
    num::NonZeroUsize,
    sync::{Arc, Mutex},
};

use anyhow::Result;
use lru::LruCache;
use rustls::{
    crypto::aws_lc_rs::Ticketer,
    server::{ProducesTickets, StoresServerSessions},
};

use super::hello::Reader;
use crate::lock;

const NEW_SESSION_TICKET: u8 = 4;
/// A worker has two at a time. More are left only by connections that fail in between.
const MAX_UNSEALED: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// How many of the latest tickets are remembered. That takes 1 MiB, and with two tickets for each
/// handshake it lasts for 69 minutes at 1,000 handshakes a second.
const WINDOW: u64 = 1 << 23;

pub(super) struct Sessions {
    ticketer: Arc<dyn ProducesTickets>,
    /// By rustls's own ticket.
    unsealed: Mutex<LruCache<Vec<u8>, Vec<u8>>>,
    replay_window: Mutex<ReplayWindow>,
}

impl Sessions {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            ticketer: Ticketer::new()?,
            unsealed: Mutex::new(LruCache::new(MAX_UNSEALED)),
            replay_window: Mutex::new(ReplayWindow::new()),
        })
    }

    /// Rewrites a run of NewSessionTicket messages, which no transcript covers (RFC 8446, section
    /// 4.6.1). After `None`, a ticket that is sent as it was costs its client a full handshake.
    pub(super) fn seal_tickets(&self, messages: &[u8]) -> Option<Vec<u8>> {
        let (mut messages, mut rewritten) = (Reader(messages), Vec::new());
        while let Some(kind) = messages.bytes(1) {
            if kind != [NEW_SESSION_TICKET] {
                return None;
            }
            let mut old = messages.vector(3)?;
            let (_lifetime, age_add, nonce) = (old.bytes(4)?, old.bytes(4)?, old.vector(1)?.0);
            let (ticket, extensions) = (self.seal(old.vector(2)?.0)?, old.0);
            let body = [
                &self.ticketer.lifetime().to_be_bytes(),
                age_add,
                &[u8::try_from(nonce.len()).ok()?],
                nonce,
                &u16::try_from(ticket.len()).ok()?.to_be_bytes(),
                &ticket,
                extensions,
            ]
            .concat();
            rewritten.extend([NEW_SESSION_TICKET, 0]);
            rewritten.extend(u16::try_from(body.len()).ok()?.to_be_bytes());
            rewritten.extend(body);
        }
        Some(rewritten)
    }

    fn seal(&self, ticket: &[u8]) -> Option<Vec<u8>> {
        let mut session = lock(&self.unsealed).pop(ticket)?;
        session.extend(lock(&self.replay_window).issue().to_be_bytes());
        self.ticketer.encrypt(&session)
    }
}

impl StoresServerSessions for Sessions {
    fn put(&self, ticket: Vec<u8>, session: Vec<u8>) -> bool {
        lock(&self.unsealed).put(ticket, session);
        true
    }

    /// Only TLS 1.2 looks at a session without using it up.
    fn get(&self, _: &[u8]) -> Option<Vec<u8>> {
        None
    }

    fn take(&self, ticket: &[u8]) -> Option<Vec<u8>> {
        let opened = self.ticketer.decrypt(ticket)?;
        let (session, &number) = opened.split_last_chunk()?;
        let was_unused = lock(&self.replay_window).redeem(u64::from_be_bytes(number));
        was_unused.then(|| session.into())
    }

    fn can_cache(&self) -> bool {
        true
    }
}

/// The contents are secrets.
impl fmt::Debug for Sessions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sessions").finish_non_exhaustive()
    }
}

/// Prevents replay: one bit for each recent ticket says whether it is still unused.
struct ReplayWindow {
    issued: u64,
    /// A circular bitmap, in which a new number takes the bit of the one that leaves the window.
    unused: Box<[u8]>,
}

impl ReplayWindow {
    fn new() -> Self {
        Self {
            issued: 0,
            unused: vec![0; WINDOW as usize / 8].into(),
        }
    }

    /// The number for a new ticket.
    fn issue(&mut self) -> u64 {
        let number = self.issued;
        self.issued += 1;
        let (byte, bit) = self.place(number);
        *byte |= bit;
        number
    }

    /// True at most once for each number.
    fn redeem(&mut self, number: u64) -> bool {
        if !(self.issued.saturating_sub(WINDOW)..self.issued).contains(&number) {
            return false;
        }
        let (byte, bit) = self.place(number);
        let was_unused = *byte & bit != 0;
        *byte &= !bit;
        was_unused
    }

    fn place(&mut self, number: u64) -> (&mut u8, u8) {
        let index = (number % WINDOW) as usize;
        (&mut self.unused[index / 8], 1 << (index % 8))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn issue(sessions: &Sessions, session: &[u8]) -> Vec<u8> {
        sessions.put(vec![1], session.into());
        sessions.seal(&[1]).unwrap()
    }

    #[test]
    fn a_ticket_works_once_unchanged_and_where_it_was_issued() {
        let [sessions, others] = [(); 2].map(|()| Sessions::new().unwrap());
        let (ticket, _) = (issue(&sessions, b"secret"), issue(&others, b"secret"));
        assert_eq!(others.take(&ticket), None);
        for at in 0..ticket.len() {
            let mut changed = ticket.clone();
            changed[at] ^= 1;
            assert_eq!(sessions.take(&changed), None);
            assert_eq!(sessions.take(&ticket[..at]), None);
        }
        assert_eq!(sessions.take(&ticket), Some(b"secret".into()));
        assert_eq!(sessions.take(&ticket), None);
    }

    #[test]
    fn five_minutes_of_handshakes_take_no_memory_and_push_no_ticket_out() {
        let sessions = Sessions::new().unwrap();
        let first = issue(&sessions, b"first");
        let memory = allocation_counter::measure(|| {
            for _ in 0..2 * 1000 * 300 {
                issue(&sessions, &[0; 100]);
            }
        });
        assert_eq!(memory.bytes_current, 0);
        assert_eq!(sessions.take(&first), Some(b"first".into()));
    }

    #[test]
    fn a_number_outlasts_an_hour_of_handshakes_and_never_works_again() {
        let mut window = ReplayWindow::new();
        let [used, kept, late] = [(); 3].map(|()| window.issue());
        assert_eq!([used; 2].map(|it| window.redeem(it)), [true, false]);
        assert!(!window.redeem(late + 1), "it is yet to be issued");

        for _ in 0..2 * 1000 * 3600 {
            window.issue();
        }
        assert_eq!([kept; 2].map(|it| window.redeem(it)), [true, false]);

        while window.issue() < late + WINDOW {}
        for number in [used, kept, late] {
            assert!(!window.redeem(number), "its bit is another's by now");
            assert!(window.redeem(number + WINDOW));
        }
    }
}
