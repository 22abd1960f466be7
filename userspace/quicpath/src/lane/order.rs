//! Keeps a flow's datagrams in order while it moves between the rings and the kernel socket. QUIC
//! takes three packets of reordering for loss.

use std::time::{Duration, Instant};

use crate::packet::lease::{RENEWAL_RUN, Terms};

const QUIET_TIME: Duration = Duration::from_millis(100);
/// A TX ring that takes longer to drain is stuck.
const RING_PATIENCE: Duration = Duration::from_millis(10);

/// Which inputs a turn reads first.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Lead {
    Rings,
    /// The kernel socket, and what other workers have passed on.
    Socket,
}

/// Has the inputs with the older datagrams read until they are empty, but never for long.
pub(super) struct ReadOrder {
    terms: Terms,
    /// Of the term whose frames may still be on the rings.
    term_end: Instant,
    /// It takes a turn to end this, since the worker may not have run until then.
    grant_expected_until: Option<Instant>,
    turns_waited: u32,
}

impl ReadOrder {
    pub(super) fn new(terms: Terms, now: Instant) -> Self {
        Self {
            terms,
            term_end: terms.end_after(now),
            grant_expected_until: None,
            turns_waited: 0,
        }
    }

    /// A flow is being observed, and may get its lease at any moment.
    pub(super) fn expect_grant(&mut self, now: Instant) {
        self.grant_expected_until = Some(now + 2 * self.terms.len / RENEWAL_RUN);
    }

    /// Also returns whether the others must wait until the lead is empty.
    pub(super) fn lead(&self, now: Instant) -> (Lead, bool) {
        let (older, other, most_turns) = if now >= self.term_end {
            (Lead::Rings, Lead::Socket, 64)
        } else if self.grant_expected_until.is_some() {
            (Lead::Socket, Lead::Rings, 8)
        } else {
            // A flow that has used up its lease goes on by the socket.
            (Lead::Rings, Lead::Socket, 2)
        };
        if self.turns_waited < most_turns {
            return (older, true);
        }
        (other, false)
    }

    pub(super) fn end_turn(&mut self, now: Instant, have_others_waited: bool) {
        self.turns_waited = if have_others_waited {
            self.turns_waited + 1
        } else {
            0
        };
        self.grant_expected_until
            .take_if(|until| !have_others_waited && now >= *until);
        // XDP's clock lags by up to a tick, and no run is over this soon.
        if !have_others_waited && now >= self.term_end + self.terms.len / RENEWAL_RUN / 2 {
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
    fn the_older_input_leads_and_the_other_is_never_starved() {
        let (start, len) = (Instant::now(), Duration::from_secs(4));
        let mut order = ReadOrder::new(Terms { start, len }, start);
        // Both are always full. Returns the lead, and for how many turns it kept the other waiting.
        let mut saturate = |millis, is_observed| {
            let now = start + Duration::from_millis(millis);
            if is_observed {
                order.expect_grant(now);
            }
            let (first, _) = order.lead(now);
            let waits = |_: &u32| {
                let (lead, is_strict) = order.lead(now);
                order.end_turn(now, is_strict);
                lead == first
            };
            (first, (0..100).take_while(waits).count())
        };
        assert_eq!(saturate(0, false), (Lead::Rings, 2));
        assert_eq!(saturate(1000, true), (Lead::Socket, 8));
        assert_eq!(saturate(4030, true), (Lead::Rings, 64));
        assert_eq!(saturate(4030, true), (Lead::Socket, 8));
        assert_eq!(saturate(4200, false), (Lead::Socket, 8), "after a stall");
        assert_eq!(saturate(4200, false), (Lead::Rings, 2));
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
