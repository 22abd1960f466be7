//! The clock of `SO_TXTIME`, which an `Instant` runs on but does not reveal.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

/// The instant at which `CLOCK_MONOTONIC` read zero.
pub(crate) fn monotonic_epoch() -> Instant {
    // A reading that the scheduler interrupted comes out too late, so the earliest is the best.
    let reading = || {
        let since: Duration = clock_gettime(ClockId::Monotonic)
            .try_into()
            .unwrap_or_default();
        let now = Instant::now();
        now.checked_sub(since).unwrap_or(now)
    };
    reading().min(reading()).min(reading())
}
