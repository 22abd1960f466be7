//! Makes requests in a closed or an open loop, and records how long each takes.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::Result;
use hdrhistogram::Histogram;
use rustix::time::{
    ClockId, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, clock_gettime,
    timerfd_create, timerfd_settime,
};
use tokio::{io::AsyncReadExt, net::unix::pipe, task::JoinSet};

use crate::lock;

/// Bounds an open loop whose server does not keep up.
const MAX_OUTSTANDING: usize = 1 << 16;
const LONGEST_NANOS: u64 = 3_600_000_000_000;

/// When requests start.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Pace {
    /// This many are outstanding: each starts when an earlier one ends.
    Closed(usize),
    /// One starts at this interval, whatever became of the others. Its latency counts from when
    /// it was due, so a stall is not hidden by the requests that it held up.
    Open(Duration),
}

/// When requests stop starting. Those that are outstanding then are waited for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Until {
    /// After this long.
    Time(Duration),
    /// After this many.
    Requests(usize),
}

/// What a run got done.
#[derive(Debug, Clone)]
pub struct Outcome {
    /// To the end of the last request.
    pub elapsed: Duration,
    /// Requests that an open loop did not start, because too many were outstanding.
    pub skipped: u64,
    nanos: Histogram<u64>,
}

impl Outcome {
    pub(crate) fn empty() -> Result<Self> {
        Ok(Self {
            elapsed: Duration::ZERO,
            skipped: 0,
            nanos: Histogram::new_with_max(LONGEST_NANOS, 3)?,
        })
    }

    pub(crate) fn record(&mut self, latency: Duration) {
        self.nanos.saturating_record(latency.as_nanos() as u64);
    }

    /// How many requests completed.
    pub fn requests(&self) -> u64 {
        self.nanos.len()
    }

    /// The time within which this percentage of them did, to three digits.
    pub fn latency(&self, percentile: f64) -> Duration {
        Duration::from_nanos(self.nanos.value_at_percentile(percentile))
    }

    /// The times of the slowest requests, from the slowest down.
    pub fn slowest(&self) -> impl Iterator<Item = Duration> {
        let buckets: Vec<_> = self.nanos.iter_recorded().collect();
        buckets.into_iter().rev().flat_map(|bucket| {
            std::iter::repeat_n(
                Duration::from_nanos(bucket.value_iterated_to()),
                bucket.count_at_value() as usize,
            )
        })
    }

    /// Adds a run that took place at the same time.
    pub fn merge(mut self, other: Self) -> Self {
        self.elapsed = self.elapsed.max(other.elapsed);
        self.skipped += other.skipped;
        self.nanos += other.nanos;
        self
    }
}

/// Calls `request` with a number that no other call gets, until the first error.
///
/// In a closed loop of `n`, the numbers of outstanding requests differ modulo `n`.
pub async fn run<R, F>(pace: Pace, until: Until, request: R) -> Result<Outcome>
where
    R: Fn(usize) -> F + Send + Sync + 'static,
    F: Future<Output = Result<()>> + Send + 'static,
{
    drive(pace, until, request, |tasks, run, work| {
        _ = tasks.spawn(run.perform(work))
    })
    .await
}

/// As [`run`], in local tasks.
pub async fn run_locally<R, F>(pace: Pace, until: Until, request: R) -> Result<Outcome>
where
    R: Fn(usize) -> F + 'static,
    F: Future<Output = Result<()>> + 'static,
{
    drive(pace, until, request, |tasks, run, work| {
        _ = tasks.spawn_local(run.perform(work))
    })
    .await
}

/// What one task does.
enum Work {
    /// One request after another, whose numbers are `step` apart.
    Repeat {
        first: usize,
        step: usize,
    },
    Once {
        number: usize,
        due: Instant,
    },
}

type Spawn<R> = fn(&mut JoinSet<Result<()>>, Arc<Run<R>>, Work);

async fn drive<R, F>(pace: Pace, until: Until, request: R, spawn: Spawn<R>) -> Result<Outcome>
where
    R: Fn(usize) -> F,
    F: Future<Output = Result<()>>,
{
    let run = Arc::new(Run {
        nanos: Mutex::new(Histogram::new_with_max(LONGEST_NANOS, 3)?),
        start: Instant::now(),
        request,
        until,
    });
    let (mut tasks, mut skipped) = (JoinSet::new(), 0);
    match pace {
        Pace::Closed(count) => {
            for first in 0..count {
                spawn(&mut tasks, run.clone(), Work::Repeat { first, step: count });
            }
        }
        Pace::Open(interval) => {
            skipped = run
                .clone()
                .keep_starting(interval, &mut tasks, spawn)
                .await?
        }
    }
    while let Some(ended) = tasks.join_next().await {
        ended??;
    }
    let nanos = lock(&run.nanos);
    Ok(Outcome {
        elapsed: run.start.elapsed(),
        skipped,
        nanos: nanos.clone(),
    })
}

struct Run<R> {
    request: R,
    until: Until,
    start: Instant,
    nanos: Mutex<Histogram<u64>>,
}

impl<R, F> Run<R>
where
    R: Fn(usize) -> F,
    F: Future<Output = Result<()>>,
{
    fn includes(&self, number: usize, due: Instant) -> bool {
        match self.until {
            Until::Time(time) => due - self.start < time,
            Until::Requests(count) => number < count,
        }
    }

    /// Returns when the request ended.
    async fn time(&self, number: usize, due: Instant) -> Result<Instant> {
        (self.request)(number).await?;
        let end = Instant::now();
        let mut nanos = lock(&self.nanos);
        nanos.saturating_record((end - due).as_nanos() as u64);
        Ok(end)
    }

    async fn perform(self: Arc<Self>, work: Work) -> Result<()> {
        match work {
            Work::Repeat { first, step } => self.repeat(first, step).await,
            Work::Once { number, due } => self.time(number, due).await.map(drop),
        }
    }

    async fn repeat(&self, mut number: usize, step: usize) -> Result<()> {
        let mut due = self.start;
        while self.includes(number, due) {
            due = self.time(number, due).await?;
            number += step;
        }
        Ok(())
    }

    /// Returns how many it skipped.
    async fn keep_starting(
        self: Arc<Self>,
        interval: Duration,
        tasks: &mut JoinSet<Result<()>>,
        spawn: Spawn<R>,
    ) -> Result<u64> {
        let ((mut ticker, mut due), mut skipped) = (Ticker::new(interval)?, 0);
        for number in 0.. {
            if !self.includes(number, due) {
                break;
            }
            while Instant::now() < due {
                ticker.tick().await?;
            }
            while let Some(ended) = tasks.try_join_next() {
                ended??;
            }
            if tasks.len() < MAX_OUTSTANDING {
                spawn(tasks, self.clone(), Work::Once { number, due });
            } else {
                skipped += 1;
            }
            due += interval;
            tokio::task::consume_budget().await;
        }
        Ok(skipped)
    }
}

/// tokio's own timers are a millisecond coarse, which is many round trips.
struct Ticker(pipe::Receiver);

impl Ticker {
    /// Also returns the time that the ticks count from.
    fn new(interval: Duration) -> Result<(Self, Instant)> {
        let (start, on_timers_clock) = (Instant::now(), clock_gettime(ClockId::Monotonic));
        let flags = TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC;
        let (timer, interval) = (
            timerfd_create(TimerfdClockId::Monotonic, flags)?,
            interval.try_into()?,
        );
        let every = Itimerspec {
            it_interval: interval,
            it_value: on_timers_clock + interval,
        };
        timerfd_settime(&timer, TimerfdTimerFlags::ABSTIME, &every)?;
        // It reads like a pipe, and that wrapper needs no `unsafe`.
        Ok((Self(pipe::Receiver::from_owned_fd_unchecked(timer)?), start))
    }

    async fn tick(&mut self) -> Result<()> {
        Ok(self.0.read_u64().await.map(drop)?)
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::Barrier;

    use super::*;

    const MILLI: Duration = Duration::from_millis(1);

    #[tokio::test]
    async fn a_closed_loop_makes_each_request_once() {
        let seen = Arc::new(Mutex::new(Vec::new()));
        let noted = seen.clone();
        let outcome = run(Pace::Closed(3), Until::Requests(10), move |number| {
            noted.lock().unwrap().push(number);
            async { Ok(()) }
        });
        assert_eq!(outcome.await.unwrap().requests(), 10);
        seen.lock().unwrap().sort_unstable();
        assert_eq!(*seen.lock().unwrap(), Vec::from_iter(0..10));
    }

    #[tokio::test]
    async fn an_open_loop_does_not_wait_for_replies() {
        let all_started = Arc::new(Barrier::new(20));
        let outcome = run(Pace::Open(MILLI), Until::Requests(20), move |_| {
            let all_started = all_started.clone();
            async move { Ok(_ = all_started.wait().await) }
        });
        assert!(outcome.await.unwrap().latency(100.0) >= 19 * MILLI);
    }

    #[tokio::test]
    async fn a_stall_counts_against_the_requests_that_it_held_up() {
        let outcome = run(
            Pace::Open(MILLI),
            Until::Requests(20),
            |number| async move {
                std::thread::sleep(if number == 0 {
                    100 * MILLI
                } else {
                    Duration::ZERO
                });
                Ok(())
            },
        );
        assert!(outcome.await.unwrap().latency(50.0) >= 80 * MILLI);
    }

    #[tokio::test]
    async fn an_error_ends_the_run() {
        for pace in [Pace::Closed(2), Pace::Open(MILLI)] {
            let failing = |_| async { anyhow::bail!("refused") };
            assert!(
                run(pace, Until::Time(Duration::MAX), failing)
                    .await
                    .is_err()
            );
        }
    }
}
