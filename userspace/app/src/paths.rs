//! The round-trip times and losses of a worker's connections.
//!
//! quinn counts them for each connection anyway, so they are only copied now and then.

use std::{
    convert::Infallible,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use quicpath::{
    Counters, counters,
    counters::{Declaration, Kind, Reading},
};
use tokio::time::sleep;

use crate::engine::Connection;

/// Prometheus's usual interval.
const INTERVAL: Duration = Duration::from_secs(15);
/// The upper ends of the histogram's buckets, in milliseconds. One more has no end.
const RTT_BOUNDS: [u32; 11] = [1, 2, 5, 10, 25, 50, 100, 150, 250, 500, 1000];

counters! {
    #[derive(Debug, Default)]
    pub(crate) struct Paths {
        /// QUIC packets sent on established connections, read every 15 s and at their end.
        packets_sent: AtomicU64 = Kind::Count,
        /// Those of the QUIC packets sent that were declared lost.
        packets_lost: AtomicU64 = Kind::Count,
        /// Times that a connection slowed down for a loss or an ECN mark.
        congestion_events: AtomicU64 = Kind::Count,
        ;
        rtt_samples: [AtomicU64; RTT_BOUNDS.len() + 1],
        rtt_sum_micros: AtomicU64,
    }
}

/// The round trips and losses of all workers.
#[derive(Debug)]
pub struct PathTotals {
    /// Packets sent and lost, and congestion events.
    pub counters: Counters,
    /// Each bucket's upper bound in seconds, and the samples for which that is the least bound.
    pub rtt_samples: Vec<(f64, u64)>,
    /// The sum of the samples.
    pub rtt_sum_micros: u64,
}

impl PathTotals {
    /// What [`Self::counters`] has.
    pub const DECLARED: &[Declaration] = Paths::DECLARED;

    pub(crate) fn new(workers: &[&Paths]) -> Self {
        let bounds = RTT_BOUNDS.iter().map(|&millis| f64::from(millis) / 1e3);
        let samples =
            (0..).map(|bucket| workers.iter().map(|it| it.rtt_samples[bucket].get()).sum());
        Self {
            counters: workers.iter().map(|it| it.read()).sum(),
            rtt_samples: bounds.chain([f64::INFINITY]).zip(samples).collect(),
            rtt_sum_micros: workers.iter().map(|it| it.rtt_sum_micros.get()).sum(),
        }
    }
}

/// Adds an established connection's figures to its worker's, for the last time when it is dropped.
pub(crate) struct Sampler<'a, C: Connection> {
    quic: &'a C,
    paths: &'a Paths,
    /// Packets sent, packets lost and congestion events, at the last sample.
    counted: [u64; 3],
}

impl<'a, C: Connection> Sampler<'a, C> {
    pub(crate) fn new(quic: &'a C, paths: &'a Paths) -> Self {
        Self {
            quic,
            paths,
            counted: [0; 3],
        }
    }

    fn sample(&mut self) {
        let (path, paths) = (self.quic.stats().path, self.paths);
        let now = [path.sent_packets, path.lost_packets, path.congestion_events];
        let before = std::mem::replace(&mut self.counted, now);
        if now == before {
            return;
        }
        let totals = [
            &paths.packets_sent,
            &paths.packets_lost,
            &paths.congestion_events,
        ];
        for (total, (now, before)) in totals.into_iter().zip(now.into_iter().zip(before)) {
            total.fetch_add(now.saturating_sub(before), Relaxed);
        }
        let bucket =
            RTT_BOUNDS.partition_point(|&millis| Duration::from_millis(millis.into()) < path.rtt);
        paths.rtt_samples[bucket].fetch_add(1, Relaxed);
        (paths.rtt_sum_micros).fetch_add(path.rtt.as_micros() as u64, Relaxed);
    }
}

pub(crate) async fn keep_sampling(sampler: Option<Sampler<'_, impl Connection>>) -> Infallible {
    let Some(mut sampler) = sampler else {
        return std::future::pending().await;
    };
    loop {
        sleep(INTERVAL).await;
        sampler.sample();
    }
}

impl<C: Connection> Drop for Sampler<'_, C> {
    fn drop(&mut self) {
        self.sample();
    }
}
