//! A datapath's metrics, and Prometheus's text format.

use std::collections::{BTreeMap, HashSet};

use prometheus::{TextEncoder, proto};
use serde_json::json;

use crate::{
    error::{During, Error},
    packet::{
        counters::{Declaration, Kind},
        lease::Direction,
    },
    setup::monitor::{Monitor, Stats},
};

const INFO: Metric = Metric::gauge(
    "quicpath_info",
    "Always 1, with the release and the back end that carries packets now.",
);
const INTERFACE: Metric = Metric::gauge(
    "quicpath_interface_info",
    "Always 1, for each interface on which AF_XDP is wanted.",
);
const FALLBACK: Metric = Metric::gauge(
    "quicpath_fallback",
    "Always 1, for each thing that the datapath does without now. The log has the cause.",
);
const STEERING: Metric = Metric::counter(
    "quicpath_steering_total",
    "Runs of the BPF programs by how they ended, drops included. See `quicpath stats --explain`.",
);
const EVENTS: Metric = Metric::counter(
    "quicpath_worker_events_total",
    "What each worker received, sent and decided. See `quicpath stats --explain`.",
);
const DROPS: Metric = Metric::counter(
    "quicpath_worker_drops_total",
    "Datagrams that each worker dropped. See drop_REASON in `quicpath stats --explain`.",
);
const OPEN: Metric = Metric::gauge(
    "quicpath_worker_open",
    "What each worker has in hand. See KIND_open in `quicpath stats --explain`.",
);
const BYTES: Metric = Metric::counter(
    "quicpath_worker_bytes_total",
    "The UDP payload that each worker received and sent.",
);
const QUEUES: Metric = Metric::gauge(
    "quicpath_queue_state",
    "The frames and the mode of each AF_XDP queue. See `quicpath stats --explain`.",
);
const WORKER_CPU: Metric = Metric::counter(
    "quicpath_worker_cpu_seconds_total",
    "The CPU time of each worker's thread. The kernel's work in interrupts may not be part of it.",
);
const CPU: Metric = Metric::counter(
    "quicpath_cpu_seconds_total",
    "The CPU time of the whole process.",
);

/// One value of a metric.
#[derive(Debug, Clone, PartialEq)]
pub struct Metric {
    /// Such as `quicpath_worker_drops_total`.
    pub name: &'static str,
    /// What it measures.
    pub help: &'static str,
    /// How it changes.
    pub kind: MetricKind,
    /// Each label's name and value. Values of the same metric have the same labels.
    pub labels: Vec<(&'static str, String)>,
    /// For a counter, the total since the start or the takeover.
    pub value: f64,
    /// Empty unless it is a histogram. A datapath itself has none.
    buckets: Vec<(f64, u64)>,
}

/// How a metric changes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MetricKind {
    /// It only rises.
    Counter,
    /// It rises and falls.
    Gauge,
}

impl Metric {
    /// One that only rises, without labels and at zero.
    pub const fn counter(name: &'static str, help: &'static str) -> Self {
        Self {
            name,
            help,
            kind: MetricKind::Counter,
            labels: Vec::new(),
            value: 0.0,
            buckets: Vec::new(),
        }
    }

    /// One that rises and falls, without labels and at zero.
    pub const fn gauge(name: &'static str, help: &'static str) -> Self {
        let mut metric = Self::counter(name, help);
        metric.kind = MetricKind::Gauge;
        metric
    }

    /// Adds a label.
    pub fn label(mut self, name: &'static str, value: impl ToString) -> Self {
        self.labels.push((name, value.to_string()));
        self
    }

    /// Sets the value.
    pub fn at(self, value: f64) -> Self {
        Self { value, ..self }
    }

    /// Makes it a histogram, whose value is the sum of its samples. Each bucket has its upper bound,
    /// and the number of samples for which that is the least bound. The last bound is infinite.
    pub fn buckets(self, buckets: Vec<(f64, u64)>) -> Self {
        Self { buckets, ..self }
    }
}

impl Monitor {
    /// The current values with the names and labels of `/metrics`, for a registry of your own.
    pub fn metrics(&self) -> Result<Vec<Metric>, Error> {
        Ok(self.metrics_with(&self.stats()?))
    }

    /// The same in Prometheus's text format, for a route of your own.
    pub fn prometheus(&self) -> Result<String, Error> {
        exposition(self.metrics()?)
    }

    pub(super) fn metrics_with(&self, stats: &Stats) -> Vec<Metric> {
        let info = INFO.label("version", env!("CARGO_PKG_VERSION"));
        let mut metrics = vec![info.label("backend", stats.backend).at(1.0)];
        for name in &self.interfaces() {
            metrics.push(INTERFACE.label("name", name).at(1.0));
        }
        // Several NICs may each have one of a kind.
        let mut kinds = HashSet::new();
        for fallback in self.fallbacks().iter().filter(|it| kinds.insert(it.kind)) {
            let kind = json!(fallback.kind);
            metrics.extend(kind.as_str().map(|it| FALLBACK.label("kind", it).at(1.0)));
        }
        for (name, value) in stats.steering.iter() {
            metrics.push(STEERING.label("outcome", name).at(value as f64));
        }
        for (worker, counters) in stats.workers.iter().enumerate() {
            for (counter, value) in counters.declared() {
                metrics.push(of_worker(worker, counter).at(value as f64));
            }
        }
        for (queue, gauges) in stats.queues.iter().enumerate() {
            for (name, value) in gauges.iter() {
                let metric = QUEUES.label("queue", queue).label("name", name);
                metrics.push(metric.at(value as f64));
            }
        }
        let cpu = self.cpu_time();
        for (worker, seconds) in cpu.worker_seconds.iter().enumerate() {
            metrics.extend(seconds.map(|it| WORKER_CPU.label("worker", worker).at(it)));
        }
        metrics.extend(cpu.process_seconds.map(|it| CPU.at(it)));
        metrics
    }
}

fn of_worker(worker: usize, &Declaration { name, kind, .. }: &Declaration) -> Metric {
    let (metric, label, value) = match kind {
        Kind::Dropped(_) | Kind::Unrecorded => (DROPS, "reason", name.trim_start_matches("drop_")),
        Kind::Gauge => (OPEN, "kind", name.trim_end_matches("_open")),
        Kind::Bytes(Direction::In) => (BYTES, "direction", "in"),
        Kind::Bytes(Direction::Out) => (BYTES, "direction", "out"),
        _ => (EVENTS, "event", name),
    };
    metric.label("worker", worker).label(label, value)
}

/// Prometheus's text format, with metrics and labels in the order of their names.
pub(super) fn exposition(metrics: Vec<Metric>) -> Result<String, Error> {
    let mut families = BTreeMap::<_, proto::MetricFamily>::new();
    for metric in metrics {
        let family = families.entry(metric.name).or_default();
        family.set_name(metric.name.into());
        family.set_help(metric.help.into());
        let (kind, sample) = sample(metric);
        family.set_field_type(kind);
        family.mut_metric().push(sample);
    }
    let families = Vec::from_iter(families.into_values());
    (TextEncoder::new().encode_to_string(&families)).during("format the metrics")
}

fn sample(mut metric: Metric) -> (proto::MetricType, proto::Metric) {
    metric.labels.sort();
    let labels = metric.labels.into_iter().map(|(name, value)| {
        let mut label = proto::LabelPair::default();
        label.set_name(name.into());
        label.set_value(value);
        label
    });
    let mut sample = proto::Metric::from_label(labels.collect());
    let kind = if !metric.buckets.is_empty() {
        sample.set_histogram(histogram(&metric.buckets, metric.value));
        proto::MetricType::HISTOGRAM
    } else if metric.kind == MetricKind::Gauge {
        let mut gauge = proto::Gauge::default();
        gauge.set_value(metric.value);
        sample.set_gauge(gauge);
        proto::MetricType::GAUGE
    } else {
        let mut counter = proto::Counter::default();
        counter.set_value(metric.value);
        sample.set_counter(counter);
        proto::MetricType::COUNTER
    };
    (kind, sample)
}

fn histogram(counts: &[(f64, u64)], sum: f64) -> proto::Histogram {
    let (mut buckets, mut samples) = (Vec::new(), 0);
    for &(bound, count) in counts {
        samples += count;
        // The encoder adds the bucket without an end.
        if bound.is_finite() {
            let mut bucket = proto::Bucket::default();
            bucket.set_upper_bound(bound);
            bucket.set_cumulative_count(samples);
            buckets.push(bucket);
        }
    }
    let mut histogram = proto::Histogram::default();
    histogram.set_bucket(buckets);
    histogram.set_sample_count(samples);
    histogram.set_sample_sum(sum);
    histogram
}
