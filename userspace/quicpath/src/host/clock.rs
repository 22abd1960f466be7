//! The clock of `SO_TXTIME`, which an `Instant` runs on but does not reveal.

use std::time::Instant;

use super::sys;

/// The instant at which `CLOCK_MONOTONIC` read zero.
pub(crate) fn monotonic_epoch() -> Instant {
    // A reading that the scheduler interrupted comes out too late, so the earliest is the best.
    let reading = || {
        let since = sys::monotonic_time();
        let now = Instant::now();
        now.checked_sub(since).unwrap_or(now)
    };
    reading().min(reading()).min(reading())
}
