//! Turns a server's report into metrics, and those into Prometheus's text.

use std::collections::{BTreeSet, HashMap};

use prometheus::{Counter, Gauge, Opts, Registry, TextEncoder};
use serde_json::Value;

use crate::histogram::round_trips;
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
    pub(super) const INTERFACE: Family = (Level, "quicpath_interface_info", &["name"], "Always 1, with the interface on which AF_XDP is wanted.");
    pub(super) const BYTES: Family = (Count, "quicpath_worker_bytes_total", &["worker", "direction"], "The UDP payload that each worker received and sent.");
    pub(super) const WORKER_CPU: Family = (Count, "quicpath_worker_cpu_seconds_total", &["worker"], "The CPU time of each worker's thread.");
    pub(super) const CPU: Family = (Count, "quicpath_cpu_seconds_total", &[], "The CPU time of the whole process.");
    pub(super) const RESPONSES: Family = (Count, "quicpath_responses_total", &["protocol", "status"], "HTTP responses that were begun.");
    pub(super) const BODY_BYTES: Family = (Count, "quicpath_response_bytes_total", &["protocol"], "The bytes of HTTP responses' bodies.");
    pub(super) const HANDSHAKE_FAILURES: Family = (Count, "quicpath_handshake_failures_total", &["reason"], "QUIC handshakes that failed.");
    pub(super) const SENT: Family = (Count, "quicpath_packets_sent_total", &[], "QUIC packets sent on established connections.");
    pub(super) const LOST: Family = (Count, "quicpath_packets_lost_total", &[], "Those of the QUIC packets sent that were declared lost.");
    pub(super) const CONGESTION: Family = (Count, "quicpath_congestion_events_total", &[], "Times that a connection slowed down for a loss or an ECN mark.");
    pub(super) const EXPIRY: Family = (Level, "quicpath_certificate_expiry_timestamp_seconds", &[], "When the first certificate of the chain in service expires.");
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
    // Several NICs may each have one of a kind.
    let fallbacks = report["fallbacks"].as_array().into_iter().flatten();
    for kind in BTreeSet::from_iter(fallbacks.filter_map(|it| it["kind"].as_str())) {
        add(FALLBACK, &[kind], 1.0);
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
            None if name == "rx_bytes" => add(BYTES, &[&worker, "in"], value),
            None if name == "tx_bytes" => add(BYTES, &[&worker, "out"], value),
            None if is_gauge(name) => add(OPEN, &[&worker, name.trim_end_matches("_open")], value),
            None => add(EVENTS, &[&worker, name], value),
        }
    }
    for (queue, name, value) in numbered(&report["queues"]) {
        add(QUEUES, &[&queue, name], value);
    }
    if let Some(name) = report["interface"].as_str() {
        add(INTERFACE, &[name], 1.0);
    }
    let clocks = report["cpu"]["worker_seconds"].as_array();
    for (worker, seconds) in clocks.into_iter().flatten().enumerate() {
        if let Some(seconds) = seconds.as_f64() {
            add(WORKER_CPU, &[&worker.to_string()], seconds);
        }
    }
    for (protocol, responses) in report["responses"].as_object().into_iter().flatten() {
        for (status, value) in values(&responses["by_status"]) {
            add(RESPONSES, &[protocol, status], value);
        }
        if let Some(bytes) = responses["body_bytes"].as_f64() {
            add(BODY_BYTES, &[protocol], bytes);
        }
    }
    for (reason, value) in values(&report["handshake_failures"]) {
        add(HANDSHAKE_FAILURES, &[reason], value);
    }
    for (pointer, family) in [
        ("/cpu/process_seconds", CPU),
        ("/paths/packets_sent", SENT),
        ("/paths/packets_lost", LOST),
        ("/paths/congestion_events", CONGESTION),
        ("/certificate_expiry", EXPIRY),
    ] {
        if let Some(value) = report.pointer(pointer).and_then(Value::as_f64) {
            add(family, &[], value);
        }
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

/// All of `/metrics`.
pub(crate) fn page(report: &Value) -> prometheus::Result<String> {
    let mut text = exposition(&metrics_of(report))?;
    TextEncoder::new().encode_utf8(round_trips(report).as_slice(), &mut text)?;
    Ok(text)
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
