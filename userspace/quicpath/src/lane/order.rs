//! Keeps a flow's datagrams in order while it moves between the rings and the kernel socket. QUIC
//! takes three packets of reordering for loss.

use std::time::{Duration, Instant};

use crate::packet::lease::{RENEWAL_RUN, Terms};

const QUIET_TIME: Duration = Duration::from_millis(100);
/// A TX ring that takes longer to drain is stuck.
const RING_PATIENCE: Duration = Duration::from_millis(10);

/// For how long one input may wait for another that has older datagrams, and is never empty.
pub(super) struct ReadOrder {
    terms: Terms,
    /// Of the term whose frames may still be on the rings.
    term_end: Instant,
    turns_waited: u32,
}

impl ReadOrder {
    pub(super) fn new(terms: Terms, now: Instant) -> Self {
        Self {
            terms,
            term_end: terms.end_after(now),
            turns_waited: 0,
        }
    }

    /// When a term ends, all flows move at once, and the rings get no more for a while.
    pub(super) fn must_yield(&self, now: Instant) -> bool {
        self.turns_waited >= if now >= self.term_end { 64 } else { 8 }
    }

    pub(super) fn end_turn(&mut self, now: Instant, has_one_waited: bool) {
        self.turns_waited = if has_one_waited {
            self.turns_waited + 1
        } else {
            0
        };
        if !has_one_waited && now >= self.term_end + self.terms.len / RENEWAL_RUN {
            self.term_end = self.terms.end_after(now);
        }
    }
}

/// Which way a flow's datagrams have gone.
#[derive(Default)]
pub(super) struct SendOrder {
    /// If that was the way of its last send.
    pub(super) on_ring: Option<RingUse>,
    trains: Option<TrainPeriod>,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct RingUse {
    pub(super) ring: usize,
    /// How many frames the ring had been given by then, this send's included.
    pub(super) frames: u64,
    pub(super) at: Instant,
}

impl RingUse {
    /// Whether a send by another way could overtake it, if the driver has taken so many frames.
    pub(super) fn is_pending(self, taken: u64, now: Instant) -> bool {
        taken < self.frames && now < self.at + RING_PATIENCE
    }
}

struct TrainPeriod {
    review_at: Instant,
    last_send: Instant,
}

impl SendOrder {
    /// Whether this send belongs to a period on the socket, which a long train or datagram starts.
    ///
    /// The TX ring overtakes whatever waits in a qdisc. So the period ends after a time without
    /// those, once the socket is drained, or has had nothing for this peer for as long.
    pub(super) fn stays_on_socket(
        &mut self,
        is_long: bool,
        now: Instant,
        socket_is_drained: impl FnOnce() -> bool,
    ) -> bool {
        let review_at = match &self.trains {
            _ if is_long => Some(now + QUIET_TIME),
            None => return false,
            Some(period) if now < period.review_at => Some(period.review_at),
            Some(period) if now >= period.last_send + QUIET_TIME || socket_is_drained() => None,
            Some(_) => Some(now + QUIET_TIME),
        };
        self.trains = review_at.map(|review_at| TrainPeriod {
            review_at,
            last_send: now,
        });
        self.trains.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_input_waits_for_ever() {
        let (start, len) = (Instant::now(), Duration::from_secs(4));
        let mut order = ReadOrder::new(Terms { start, len }, start);
        let turns_waited = [1000, 4050, 4100].map(|millis| {
            let now = start + Duration::from_millis(millis);
            let waits = |_: &u32| {
                let waits = !order.must_yield(now);
                order.end_turn(now, waits);
                waits
            };
            (0..100).take_while(waits).count()
        });
        assert_eq!(turns_waited, [8, 64, 8]);
    }

    #[test]
    fn trains_stick_until_a_quiet_time_and_a_drained_socket() {
        let (mut order, start) = (SendOrder::default(), Instant::now());
        let mut rides = |is_long, millis, drained| {
            order.stays_on_socket(is_long, start + Duration::from_millis(millis), || drained)
        };
        assert!(!rides(false, 0, true));
        assert!(rides(true, 0, true));
        assert!(rides(false, 99, true));
        assert!(
            rides(false, 150, false),
            "earlier packets still wait in the qdisc"
        );
        assert!(
            rides(false, 240, true),
            "the socket is asked once per period"
        );
        assert!(!rides(false, 260, true));

        assert!(rides(true, 300, false));
        assert!(
            !rides(false, 400, false),
            "nothing of this peer's can be waiting"
        );
    }
}
