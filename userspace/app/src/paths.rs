//! The round-trip times and losses of a worker's connections.
//!
//! quinn counts them for each connection anyway, so they are only copied now and then.

use std::{
    convert::Infallible,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use serde::{Serialize, Serializer};
use tokio::time::sleep;

use crate::{admission::count, engine::Connection};

/// Prometheus's usual interval.
const INTERVAL: Duration = Duration::from_secs(15);
/// The upper ends of the histogram's buckets, in milliseconds. One more has no end.
const RTT_BOUNDS: [u32; 11] = [1, 2, 5, 10, 25, 50, 100, 150, 250, 500, 1000];

#[derive(Debug, Default, Serialize)]
pub(crate) struct Paths {
    packets_sent: AtomicU64,
    packets_lost: AtomicU64,
    congestion_events: AtomicU64,
    #[serde(serialize_with = "by_bound")]
    rtt_samples_by_seconds: [AtomicU64; RTT_BOUNDS.len() + 1],
    rtt_sum_micros: AtomicU64,
}

fn by_bound<S: Serializer>(counts: &[AtomicU64], serializer: S) -> Result<S::Ok, S::Error> {
    let bounds = RTT_BOUNDS.map(|millis| (f64::from(millis) / 1e3).to_string());
    serializer.collect_map(bounds.into_iter().chain(["+Inf".into()]).zip(counts))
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
        count(&paths.rtt_samples_by_seconds[bucket]);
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
