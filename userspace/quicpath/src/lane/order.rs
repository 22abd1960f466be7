//! Keeps a flow's datagrams in order while it moves between the rings and the kernel socket. QUIC
//! takes three packets of reordering for loss.

use std::time::{Duration, Instant};

use crate::packet::lease::{FIRST_RUN, RENEWAL_RUN, Terms};

/// One input yields to the others after so many turns, even if it has older datagrams.
const MOST_TURNS_FIRST: u32 = 64;
const QUIET_TIME: Duration = Duration::from_millis(100);
/// A TX ring that takes longer to drain is stuck.
const RING_PATIENCE: Duration = Duration::from_millis(10);

/// Where the older datagrams are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Older {
    /// The leases have just ended.
    OnRings,
    /// A flow is being observed, and may get its lease at any moment.
    OnSocket,
    Anywhere,
}

pub(super) struct ReadOrder {
    terms: Terms,
    /// Of the term whose frames may still be on the rings.
    term_end: Instant,
    grant_expected_until: Instant,
    turns_first: u32,
}

impl ReadOrder {
    pub(super) fn new(terms: Terms, now: Instant) -> Self {
        Self {
            terms,
            term_end: terms.end_after(now),
            grant_expected_until: now,
            turns_first: 0,
        }
    }

    /// A busy flow was heard by the kernel socket.
    pub(super) fn expect_grant(&mut self, now: Instant) {
        self.grant_expected_until = now + 2 * self.terms.len / FIRST_RUN;
    }

    pub(super) fn older(&self, now: Instant) -> Older {
        if self.turns_first >= MOST_TURNS_FIRST {
            Older::Anywhere
        } else if now >= self.term_end {
            Older::OnRings
        } else if now < self.grant_expected_until {
            Older::OnSocket
        } else {
            Older::Anywhere
        }
    }

    /// After each turn. `is_drained` unless the input with the older datagrams kept others waiting.
    pub(super) fn end_turn(&mut self, now: Instant, is_drained: bool) {
        self.turns_first = if is_drained { 0 } else { self.turns_first + 1 };
        // XDP's clock lags by up to a tick, and no run is over this soon.
        if is_drained && now >= self.term_end + self.terms.len / RENEWAL_RUN / 2 {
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
