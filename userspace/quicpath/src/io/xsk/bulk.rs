//! Tells when a veth is better off without the XDP program.
//!
//! For any program, veth copies each frame, and has the other end send them one by one. Small packets
//! more than win that back. But with the program an upload has 0.55 to 0.87 of a socket's rate, even
//! if all its frames are passed. That holds for TCP too, so this goes by the interface's counters.

use std::time::{Duration, Instant};

use crate::host::link::Received;

const INTERVAL: Duration = Duration::from_millis(250);
/// Looks end this long after the last busy interval. A packet that takes a kernel socket starts them
/// again, and some of each flow do.
const LONGEST_SILENCE: Duration = Duration::from_secs(5);
/// An attach or a detach may lose the frames that are queued, so traffic cannot cause many.
const SHORTEST_ABSENCE: Duration = Duration::from_secs(4);

/// The mean of an interval. A full QUIC packet has at least this much.
const LEAST_BULK_LEN: u64 = 1200;
const LEAST_BULK_BYTES_A_SECOND: f64 = 25e6;
const LEAST_BUSY_PACKETS_A_SECOND: f64 = 1000.0;

/// What has filled an interval.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Traffic {
    Bulk,
    Other,
}

#[derive(Default)]
pub(super) struct BulkWatch {
    reading: Option<(Instant, Received)>,
    busy_at: Option<Instant>,
    bulk_at: Option<Instant>,
}

impl BulkWatch {
    /// `None` while the program should stay as it is.
    pub(super) fn look(&mut self, now: Instant, received: Received) -> Option<Traffic> {
        if self.reading.is_some_and(|(at, _)| now < at + INTERVAL) {
            return None;
        }
        let Some((at, before)) = self.reading.replace((now, received)) else {
            self.busy_at = Some(now);
            return None;
        };
        let packets = received.packets.saturating_sub(before.packets);
        let bytes = received.bytes.saturating_sub(before.bytes);
        let a_second = |count: u64| count as f64 / (now - at).as_secs_f64();
        if a_second(bytes) >= LEAST_BULK_BYTES_A_SECOND
            && bytes >= packets.saturating_mul(LEAST_BULK_LEN)
        {
            (self.busy_at, self.bulk_at) = (Some(now), Some(now));
            return Some(Traffic::Bulk);
        }
        let is_busy = a_second(packets) >= LEAST_BUSY_PACKETS_A_SECOND;
        // A rate over a long rest would hide what has just begun.
        if is_busy || (now >= at + LONGEST_SILENCE && packets > 0) {
            self.busy_at = Some(now);
        }
        let is_past = (self.bulk_at).is_none_or(|at| now >= at + SHORTEST_ABSENCE);
        (is_past && is_busy).then_some(Traffic::Other)
    }

    pub(super) fn next_look(&self) -> Option<Instant> {
        let (at, _) = self.reading?;
        (at < self.busy_at? + LONGEST_SILENCE).then_some(at + INTERVAL)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The verdict on each interval, from how many packets it has and their length.
    fn verdicts(intervals: &[(u64, u64)]) -> (Vec<Option<Traffic>>, BulkWatch) {
        let (mut watch, mut now) = (BulkWatch::default(), Instant::now());
        let mut received = Received::default();
        assert_eq!(watch.look(now, received), None);
        let verdict = |&(packets, len): &(u64, u64)| {
            received.packets += packets;
            received.bytes += packets * len;
            assert_eq!(watch.look(now + INTERVAL / 2, received), None);
            now += INTERVAL;
            watch.look(now, received)
        };
        (intervals.iter().map(verdict).collect(), watch)
    }

    #[test]
    fn only_much_traffic_is_a_reason_to_change() {
        for (interval, verdict) in [
            ((5000, 1500), Some(Traffic::Bulk)),
            ((100, 65_000), Some(Traffic::Bulk)),
            ((4000, 1500), Some(Traffic::Other)),
            ((100_000, 1100), Some(Traffic::Other)),
            ((250, 100), Some(Traffic::Other)),
            ((249, 100), None),
            ((0, 0), None),
        ] {
            assert_eq!(verdicts(&[interval]).0, [verdict], "{interval:?}");
        }
    }

    #[test]
    fn other_traffic_counts_only_four_seconds_after_the_last_bulk() {
        let mut intervals = [(1000, 100); 20];
        intervals[1] = (5000, 1500);
        let after_bulk = verdicts(&intervals).0.split_off(2);
        assert_eq!(after_bulk.iter().position(Option::is_some), Some(15));
    }

    #[test]
    fn a_silent_interface_is_left_alone_until_it_is_busy() {
        let mut intervals = vec![(0, 0); 19];
        for (next, goes_on) in [((1, 100), false), ((250, 100), true)] {
            intervals.push(next);
            assert_eq!(verdicts(&intervals).1.next_look().is_some(), goes_on);
        }
    }
}
