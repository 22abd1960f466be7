//! What a worker's thread has received lately.
//!
//! A busy worker lets packets pile up for a moment before it waits for them, as a NIC's interrupt
//! moderation does. Each wake-up costs a worker more than a packet does, and so does each of the
//! acknowledgements that it causes.
//!
//! The pause delays whoever waits for an answer. So a worker pauses only during a long upload, or
//! while many peers together keep it busy.

use std::{
    cell::RefCell,
    time::{Duration, Instant},
};

use tokio::sync::watch;

use crate::packet::datagram::RecvMeta;

const WINDOW: Duration = Duration::from_millis(2);
/// How many bits of the 64-bit bitmap of ports make a crowd. About 30 peers set that many.
const CROWD_BITS: u32 = 24;
/// With longer gaps, a pause gathers little and the worker has time to spare: at 40,000 requests a
/// second, each would take 1.37× as long as on stock quinn. With no pause at all for a crowd, the
/// benchmark's rpc does 0.87× the work per CPU.
const LONGEST_GAP_IN_CROWD: Duration = Duration::from_micros(20);
/// Half a gigabit a second.
const UPLOAD_BYTES: usize = 128 * 1024;
/// A short datagram ends a message, and the senders of shorter messages wait for replies.
const BYTES_PER_MESSAGE: usize = 256 * 1024;

thread_local!(static TRAFFIC: RefCell<Traffic> = RefCell::default());

/// Notes what one of this thread's lanes has received.
pub(super) fn observe(batches: &[RecvMeta]) {
    TRAFFIC.with_borrow_mut(|traffic| traffic.observe(batches));
}

/// Resolves when this thread next receives a datagram.
pub(super) async fn next_datagram() {
    let mut arrival = TRAFFIC.with_borrow_mut(|it| it.waiting.get_or_insert_default().subscribe());
    // It ends when the sender is dropped.
    let _ = arrival.changed().await;
}

/// Whether this thread, which has run out of work, should pause before it waits.
pub(super) fn is_pause_due() -> bool {
    TRAFFIC.with_borrow_mut(|traffic| traffic.is_pause_due(Instant::now()))
}

#[derive(Default)]
struct Traffic {
    window: Window,
    window_start: Option<Instant>,
    was_heavy: bool,
    has_received: bool,
    /// While no task waits, telling of a datagram costs one branch.
    waiting: Option<watch::Sender<()>>,
}

#[derive(Default)]
struct Window {
    peers: u64,
    batches: u32,
    bytes: usize,
    messages: usize,
    full_size: usize,
}

impl Traffic {
    fn observe(&mut self, batches: &[RecvMeta]) {
        self.waiting = None;
        let window = &mut self.window;
        for batch in batches {
            self.has_received = true;
            window.peers |= 1 << peer_bit(batch);
            window.batches = window.batches.saturating_add(1);
            window.bytes = window.bytes.saturating_add(batch.len);
            window.full_size = window.full_size.max(batch.stride);
            let ends_short = !batch.len.is_multiple_of(window.full_size);
            window.messages = window.messages.saturating_add(ends_short.into());
        }
    }

    /// Each window decides for the next.
    fn is_pause_due(&mut self, now: Instant) -> bool {
        let age = now - *self.window_start.get_or_insert(now);
        if age >= WINDOW {
            self.was_heavy = std::mem::take(&mut self.window).is_heavy(age) && age < 4 * WINDOW;
            self.window_start = Some(now);
        }
        std::mem::take(&mut self.has_received) && self.was_heavy
    }
}

impl Window {
    fn is_heavy(&self, age: Duration) -> bool {
        let is_upload =
            self.bytes >= UPLOAD_BYTES && self.bytes / BYTES_PER_MESSAGE >= self.messages;
        let is_crowd =
            self.peers.count_ones() >= CROWD_BITS && age <= LONGEST_GAP_IN_CROWD * self.batches;
        is_upload || is_crowd
    }
}

/// Clients choose their ports at random, so the port alone tells them apart well enough.
fn peer_bit(batch: &RecvMeta) -> u16 {
    batch.source.port().wrapping_mul(40_503) >> 10
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of turns that end in a pause, when each brings a batch of 1,400-byte datagrams.
    fn share_of_pauses(peers: u16, batch_len: usize, interval_micros: u64) -> f64 {
        let (mut traffic, start) = (Traffic::default(), Instant::now());
        let pauses = (0..1000).filter(|&turn| {
            traffic.observe(&[RecvMeta {
                source: ([10, 0, 0, 2], 5000 + turn % peers).into(),
                len: batch_len,
                stride: batch_len.min(1400),
                ..RecvMeta::default()
            }]);
            let now = start + Duration::from_micros(interval_micros) * turn.into();
            let is_due = traffic.is_pause_due(now);
            assert!(!traffic.is_pause_due(now), "a pause that brought nothing");
            is_due
        });
        pauses.count() as f64 / 1000.0
    }

    #[test]
    fn uploads_and_crowds_bring_pauses() {
        assert!(share_of_pauses(1, 14_000, 50) > 0.9);
        assert!(share_of_pauses(64, 60, 18) > 0.8);
    }

    #[test]
    fn peers_that_wait_for_replies_and_light_traffic_bring_none() {
        assert_eq!(share_of_pauses(1, 60, 20), 0.0);
        assert_eq!(share_of_pauses(8, 60, 10), 0.0);
        assert_eq!(share_of_pauses(1, 60_100, 50), 0.0, "60 KB requests");
        assert_eq!(
            share_of_pauses(64, 60, 25),
            0.0,
            "a crowd with time to spare"
        );
        assert_eq!(share_of_pauses(1000, 60, 200), 0.0);
        assert_eq!(share_of_pauses(1, 14_000, 1000), 0.0);
    }
}
