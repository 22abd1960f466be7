//! The medians, ratios and spread of one load, and what limited it.

use serde::Serialize;

use super::record::{Runs, Sample};
use crate::trial::client::Load;

/// A side that waits for the other now and then is still the limit.
const BUSY: f64 = 0.75;

/// The quartiles: half of the values lie from `q1` to `q3`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub(super) struct Spread {
    pub(super) q1: f64,
    pub(super) median: f64,
    pub(super) q3: f64,
}

#[derive(Serialize)]
pub(super) struct Row {
    pub(super) load: Load,
    /// What the work is counted in.
    unit: &'static str,
    #[serde(flatten)]
    pub(super) figures: Figures,
    /// `None` for stock quinn itself.
    pub(super) against_stock: Option<Ratios>,
}

/// Medians over the runs.
#[derive(Serialize)]
pub(super) struct Figures {
    pub(super) per_server_cpu_second: f64,
    pub(super) per_machine_cpu_second: f64,
    pub(super) per_second: f64,
    pub(super) p50_us: f64,
    pub(super) p99_us: f64,
    server_busy: f64,
    client_busy: f64,
    /// `None` for the load that only measures latency.
    pub(super) limit: Option<Limit>,
}

/// Over the pairs.
#[derive(Serialize)]
pub(super) struct Ratios {
    pub(super) per_server_cpu_second: Spread,
    pub(super) per_machine_cpu_second: Spread,
    per_second: Spread,
    pub(super) p50: Spread,
    p99: Spread,
}

/// What kept a load from going faster.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Limit {
    Server,
    Client,
    /// Neither side was busy, so it was the link's bandwidth or its round trips.
    Link,
    /// Neither side was busy, but other work left them no core to be busy on.
    OtherWork,
}

impl Spread {
    /// Interpolates, and leaves out values such as the ratio to a run that got nothing done.
    pub(super) fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        let mut sorted = Vec::from_iter(values.filter(|value| value.is_finite()));
        sorted.sort_by(f64::total_cmp);
        let last = sorted.len().checked_sub(1)?;
        let [q1, median, q3] = [0.25, 0.5, 0.75].map(|share| {
            let rank = share * last as f64;
            let (below, above) = (sorted[rank.floor() as usize], sorted[rank.ceil() as usize]);
            below + (above - below) * rank.fract()
        });
        Some(Self { q1, median, q3 })
    }
}

impl Row {
    pub(super) fn alone(load: Load, figures: Figures) -> Self {
        Self {
            load,
            unit: if load.is_bulk() { "bytes" } else { "requests" },
            figures,
            against_stock: None,
        }
    }

    pub(super) fn compared(runs: &Runs) -> Option<Self> {
        let ratio = |figure| Spread::of(runs.ratios(figure));
        Some(Self {
            against_stock: Some(Ratios {
                per_server_cpu_second: ratio(Sample::per_server_cpu_second)?,
                per_machine_cpu_second: ratio(Sample::per_machine_cpu_second)?,
                per_second: ratio(Sample::per_second)?,
                p50: ratio(|sample| sample.p50)?,
                p99: ratio(|sample| sample.p99)?,
            }),
            ..Self::alone(runs.load, Figures::of(runs.load, &runs.mode)?)
        })
    }
}

impl Figures {
    pub(super) fn of(load: Load, samples: &[Sample]) -> Option<Self> {
        let median = |figure: fn(&Sample) -> f64| {
            Spread::of(samples.iter().map(figure)).map(|spread| spread.median)
        };
        let (server_busy, client_busy) =
            (median(|it| it.server_busy)?, median(|it| it.client_busy)?);
        let limit = if server_busy.max(client_busy) < BUSY {
            Limit::Link
        } else if client_busy > server_busy {
            Limit::Client
        } else {
            Limit::Server
        };
        Some(Self {
            per_server_cpu_second: median(Sample::per_server_cpu_second)?,
            per_machine_cpu_second: median(Sample::per_machine_cpu_second)?,
            per_second: median(Sample::per_second)?,
            p50_us: median(|sample| sample.p50)? * 1e6,
            p99_us: median(|sample| sample.p99)? * 1e6,
            server_busy,
            client_busy,
            limit: (load != Load::Latency).then_some(limit),
        })
    }
}
