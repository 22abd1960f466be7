//! Turns a server's report into metrics, and those into Prometheus's text.

use std::collections::HashMap;

use prometheus::{Counter, Gauge, Opts, Registry, TextEncoder};
use serde_json::Value;

use MetricKind::{Counter as Count, Gauge as Level};

/// One value of a metric.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Metric {
    /// Such as `quicpath_worker_drops_total`.
    pub name: &'static str,
    /// What it measures.
    pub help: &'static str,
    /// How it changes.
    pub kind: MetricKind,
    /// Each label's name and value. Values of the same metric have the same labels.
    pub labels: Vec<(&'static str, String)>,
    /// For a counter, the total since the start.
    pub value: f64,
}

/// How a metric changes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MetricKind {
    /// It only rises.
    Counter,
    /// It rises and falls.
    Gauge,
}

/// A metric's kind, name, labels and help.
type Family = (
    MetricKind,
    &'static str,
    &'static [&'static str],
    &'static str,
);

#[rustfmt::skip]
mod families {
    use super::{Count, Family, Level};

    pub(super) const INFO: Family = (Level, "quicpath_info", &["version", "backend"], "Always 1, with the release and the back end that carries packets now.");
    pub(super) const FALLBACK: Family = (Level, "quicpath_fallback", &["kind"], "Always 1, for each thing that the datapath does without.");
    pub(super) const STEERING: Family = (Count, "quicpath_steering_total", &["outcome"], "Runs of the BPF programs, by how they ended.");
    pub(super) const HTTPS: Family = (Count, "quicpath_https_events_total", &["event"], "What the TCP listeners did.");
    pub(super) const LOG: Family = (Count, "quicpath_log_events_total", &["event"], "What the log could not keep.");
    pub(super) const BUDGET_EVENTS: Family = (Count, "quicpath_budget_events_total", &["event"], "Clients and requests that were refused or closed to stay within the limits.");
    pub(super) const BUDGET: Family = (Level, "quicpath_budget", &["name"], "What all clients hold, and what they may.");
    pub(super) const EVENTS: Family = (Count, "quicpath_worker_events_total", &["worker", "event"], "What each worker received, sent and decided.");
    pub(super) const DROPS: Family = (Count, "quicpath_worker_drops_total", &["worker", "reason"], "Datagrams that each worker dropped, by reason.");
    pub(super) const OPEN: Family = (Level, "quicpath_worker_open", &["worker", "kind"], "What each worker has in hand.");
    pub(super) const QUEUES: Family = (Level, "quicpath_queue_state", &["queue", "name"], "The frames and the mode of each AF_XDP queue.");
}

/// Whether a value of a worker or of the budget is a level, and not a count of events.
pub fn is_gauge(name: &str) -> bool {
    ["_open", "_held", "_limit"]
        .iter()
        .any(|ending| name.ends_with(ending))
}

/// A section that the report lacks gives no metrics.
pub fn metrics_of(report: &Value) -> Vec<Metric> {
    use families::*;

    let mut metrics = Vec::new();
    let mut add = |(kind, name, labels, help): Family, values: &[&str], value: f64| {
        let labels = labels
            .iter()
            .copied()
            .zip(values.iter().map(|&it| it.into()))
            .collect();
        metrics.push(Metric {
            name,
            help,
            kind,
            labels,
            value,
        });
    };
    let backend = report["backend"].as_str().unwrap_or_default();
    add(INFO, &[env!("CARGO_PKG_VERSION"), backend], 1.0);
    for fallback in report["fallbacks"].as_array().into_iter().flatten() {
        add(
            FALLBACK,
            &[fallback["kind"].as_str().unwrap_or_default()],
            1.0,
        );
    }
    for (section, family) in [("steering", STEERING), ("https", HTTPS), ("log", LOG)] {
        for (name, value) in values(&report[section]) {
            add(family, &[name], value);
        }
    }
    for (name, value) in values(&report["budget"]) {
        add(
            if is_gauge(name) {
                BUDGET
            } else {
                BUDGET_EVENTS
            },
            &[name],
            value,
        );
    }
    for (worker, name, value) in numbered(&report["workers"]) {
        match name.strip_prefix("drop_") {
            Some(reason) => add(DROPS, &[&worker, reason], value),
            None if is_gauge(name) => add(OPEN, &[&worker, name.trim_end_matches("_open")], value),
            None => add(EVENTS, &[&worker, name], value),
        }
    }
    for (queue, name, value) in numbered(&report["queues"]) {
        add(QUEUES, &[&queue, name], value);
    }
    metrics
}

/// Prometheus's text format.
pub fn exposition(metrics: &[Metric]) -> prometheus::Result<String> {
    let registry = Registry::new();
    for metric in metrics {
        let labels = metric
            .labels
            .iter()
            .map(|(name, value)| (name.to_string(), value.clone()));
        let options = Opts::new(metric.name, metric.help).const_labels(HashMap::from_iter(labels));
        match metric.kind {
            Count => {
                let counter = Counter::with_opts(options)?;
                counter.inc_by(metric.value);
                registry.register(Box::new(counter))?;
            }
            Level => {
                let gauge = Gauge::with_opts(options)?;
                gauge.set(metric.value);
                registry.register(Box::new(gauge))?;
            }
        }
    }
    TextEncoder::new().encode_to_string(&registry.gather())
}

fn values(object: &Value) -> impl Iterator<Item = (&str, f64)> {
    (object.as_object().into_iter().flatten())
        .filter_map(|(name, value)| Some((name.as_str(), value.as_f64()?)))
}

fn numbered(objects: &Value) -> impl Iterator<Item = (String, &str, f64)> {
    (objects.as_array().into_iter().flatten().enumerate()).flat_map(|(index, object)| {
        values(object).map(move |(name, value)| (index.to_string(), name, value))
    })
}
