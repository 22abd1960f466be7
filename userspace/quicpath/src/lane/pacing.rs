//! Keeps batching from undoing a stack's pacing: a limit on bursts, and a ceiling on rates.
//!
//! Nothing here holds a datagram back to merge it with one that the stack has yet to release.
//!
//! Departure times come from the ceiling, because quinn gives its socket none. `SO_MAX_PACING_RATE`
//! would not do: it is set for a socket, and one socket carries all of a worker's connections.

use std::{
    net::SocketAddr,
    num::NonZeroU64,
    time::{Duration, Instant},
};

use lru::LruCache;

use super::flows::{PeerKey, peer_table};
use crate::{
    io::udp::batch::{Spacing, TRAIN_SPAN},
    packet::datagram::MAX_SEGMENTS,
};

/// How far ahead of the clock departures are planned. It covers timers that count milliseconds.
const HORIZON: Duration = Duration::from_millis(4);

#[derive(Debug, Clone, Copy)]
pub(crate) struct Pacing {
    pub(crate) max_burst: usize,
    /// Bits of UDP payload per second.
    pub(crate) max_rate: Option<NonZeroU64>,
}

impl Default for Pacing {
    fn default() -> Self {
        Self {
            // Two full trains.
            max_burst: 90,
            max_rate: None,
        }
    }
}

impl Pacing {
    /// The most datagrams that a stack may hand over at once.
    pub(crate) fn max_transmit_segments(self) -> usize {
        let per_train =
            |rate: NonZeroU64| rate.get() as f64 / 8.0 * TRAIN_SPAN.as_secs_f64() / 1500.0;
        let by_rate = self
            .max_rate
            .map_or(usize::MAX, |rate| per_train(rate) as usize);
        by_rate.min(self.max_burst).clamp(1, MAX_SEGMENTS)
    }
}

pub(crate) struct Pacer {
    pub(crate) pacing: Pacing,
    /// When the monotonic clock read zero.
    epoch: Instant,
    /// The peer that the queue ends with, and how many datagrams in a row are for it.
    burst: Option<(SocketAddr, usize)>,
    /// When each peer has paid for what it was sent, on the monotonic clock.
    paid_until: LruCache<PeerKey, Duration>,
}

impl Pacer {
    pub(super) fn new(pacing: Pacing, epoch: Instant) -> Self {
        Self {
            pacing,
            epoch,
            burst: None,
            paid_until: peer_table(),
        }
    }

    /// When the peer's next datagrams may leave, or how long they must wait before being queued.
    pub(super) fn plan(&self, peer: SocketAddr, now: Instant) -> Result<Spacing, Duration> {
        let mut spacing = Spacing {
            max_segments: self.pacing.max_burst,
            departure: None,
        };
        if self.pacing.max_rate.is_some() {
            let now = now - self.epoch;
            let departure = self
                .paid_until
                .peek(&PeerKey(peer))
                .map_or(now, |&paid| paid.max(now));
            if departure > now + HORIZON {
                return Err(departure - now - HORIZON / 2);
            }
            spacing.departure = Some(departure);
        }
        Ok(spacing)
    }

    pub(super) fn charge(&mut self, peer: SocketAddr, spacing: Spacing, bytes: usize) {
        if let (Some(rate), Some(departure)) = (self.pacing.max_rate, spacing.departure) {
            let nanos = (bytes as u64 * 8 * 1_000_000_000).div_ceil(rate.get());
            self.paid_until
                .put(PeerKey(peer), departure + Duration::from_nanos(nanos));
        }
    }

    /// Counts datagrams into the burst, and returns whether the queue must be flushed first.
    pub(super) fn starts_new_burst(&mut self, peer: SocketAddr, datagrams: usize) -> bool {
        let so_far = self
            .burst
            .filter(|&(last, _)| last == peer)
            .map_or(0, |(_, len)| len);
        let is_over = so_far + datagrams > self.pacing.max_burst;
        self.burst = Some((
            peer,
            if is_over {
                datagrams
            } else {
                so_far + datagrams
            },
        ));
        is_over
    }

    pub(super) fn end_burst(&mut self) {
        self.burst = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn peer(port: u16) -> SocketAddr {
        ([10, 0, 0, 2], port).into()
    }

    fn pacing(max_burst: usize, rate: u64) -> Pacing {
        let max_rate = NonZeroU64::new(rate);
        Pacing {
            max_burst,
            max_rate,
        }
    }

    #[test]
    fn departures_are_spaced_by_the_rate_up_to_the_horizon() {
        let (epoch, ms) = (Instant::now(), Duration::from_millis);
        let mut pacer = Pacer::new(pacing(90, 8_000_000), epoch);
        let mut send = |port, now| {
            let spacing = pacer.plan(peer(port), epoch + ms(now))?;
            pacer.charge(peer(port), spacing, 2000);
            Ok(spacing.departure.unwrap())
        };
        assert_eq!(
            [100; 4].map(|now| send(1, now)),
            [Ok(ms(100)), Ok(ms(102)), Ok(ms(104)), Err(ms(4))]
        );
        assert_eq!(send(2, 100), Ok(ms(100)), "another peer");
        assert_eq!(send(1, 104), Ok(ms(106)));
        assert_eq!(
            [900; 2].map(|now| send(1, now)),
            [Ok(ms(900)), Ok(ms(902))],
            "idling earns no credit"
        );
    }

    #[test]
    fn a_burst_ends_at_the_limit_with_another_peer_or_with_a_flush() {
        let mut pacer = Pacer::new(pacing(25, 0), Instant::now());
        let flushes = [1, 1, 1, 1, 2, 1, 1].map(|port| pacer.starts_new_burst(peer(port), 10));
        assert_eq!(flushes, [false, false, true, false, false, false, false]);
        pacer.end_burst();
        assert!(!pacer.starts_new_burst(peer(1), 25));
    }

    #[test]
    fn a_stack_hands_over_no_more_than_a_burst_or_a_millisecond() {
        let segments = [(90, 0), (3, 0), (90, 1), (90, 60_000_000)];
        assert_eq!(
            segments.map(|(burst, rate)| pacing(burst, rate).max_transmit_segments()),
            [64, 3, 1, 5]
        );
    }
}
