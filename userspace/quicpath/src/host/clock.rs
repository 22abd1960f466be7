//! The clocks that the standard library does not reveal: that of `SO_TXTIME`, and those of CPU time.

use std::{
    sync::OnceLock,
    time::{Duration, Instant},
};

use nix::time::ClockId;

use super::sys;

/// The instant at which `CLOCK_MONOTONIC` read zero.
pub(crate) fn monotonic_epoch() -> Instant {
    // A reading that the scheduler interrupted comes out too late, so the earliest is the best.
    let reading = || {
        let since = read(ClockId::CLOCK_MONOTONIC).unwrap_or_default();
        let now = Instant::now();
        now.checked_sub(since).unwrap_or(now)
    };
    reading().min(reading()).min(reading())
}

/// Lets other threads read how much CPU time one thread has used, at no cost to that thread.
#[derive(Default)]
pub(crate) struct ThreadClock(OnceLock<Option<libc::clockid_t>>);

impl ThreadClock {
    pub(crate) fn follow_this_thread(&self) {
        self.0.get_or_init(sys::thread_cpu_clock);
    }

    /// `None` before it follows a thread, and after that thread's end.
    pub(crate) fn cpu_time(&self) -> Option<Duration> {
        read(ClockId::from_raw((*self.0.get()?)?))
    }
}

pub(crate) fn process_cpu_time() -> Option<Duration> {
    read(ClockId::CLOCK_PROCESS_CPUTIME_ID)
}

/// Through libc, because rustix's own look-up of the vDSO crashes under valgrind.
fn read(clock: ClockId) -> Option<Duration> {
    clock.now().ok().map(Duration::from)
}
