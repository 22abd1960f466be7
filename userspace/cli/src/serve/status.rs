//! What the server adds to its datapath's counters, metrics and health.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::BoxFuture;
use quicpath::{Counters, Metric, counters::Kind, observe::Program};
use quicpath_app::{HttpsTally, LogReport, Service, Tally, Totals};
use serde_json::{Map, Value, json};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use crate::backend_flags::Engine;

const HEALTH_CHECK_TIMEOUT: Duration = Duration::from_secs(1);

const BUDGET: Metric = Metric::gauge(
    "quicpath_budget",
    "What all clients hold, and what they may. See `quicpath stats --explain`.",
);
const BUDGET_EVENTS: Metric = Metric::counter(
    "quicpath_budget_events_total",
    "Clients and requests that were refused or closed to stay within the limits. See `quicpath stats --explain`.",
);
const HTTPS: Metric = Metric::counter(
    "quicpath_https_events_total",
    "TCP connections that were served, refused at a limit, or from a denied source.",
);
const LOG: Metric = Metric::counter(
    "quicpath_log_events_total",
    "Lines that the log, the qlog files or SSLKEYLOGFILE could not keep.",
);
const HANDSHAKE_FAILURES: Metric = Metric::counter(
    "quicpath_handshake_failures_total",
    "QUIC handshakes that failed: without an acceptable hello, by a timeout after it, or aborted after it.",
);
const RESPONSES: Metric = Metric::counter(
    "quicpath_responses_total",
    "HTTP responses that were begun, over h3 and http1.",
);
const BODY_BYTES: Metric = Metric::counter(
    "quicpath_response_bytes_total",
    "The bytes of HTTP responses' bodies.",
);
const ROUND_TRIPS: Metric = Metric::counter(
    "quicpath_rtt_seconds",
    "Smoothed round-trip times of established QUIC connections, sampled every 15 s and at their end if they have sent something.",
);
const EXPIRY: Metric = Metric::gauge(
    "quicpath_certificate_expiry_timestamp_seconds",
    "When the first certificate of the chain in service expires.",
);
/// For the counters of [`quicpath_app::PathTotals`], in their order.
const PATH_METRICS: [&str; 3] = [
    "quicpath_packets_sent_total",
    "quicpath_packets_lost_total",
    "quicpath_congestion_events_total",
];
const _: () = assert!(PATH_METRICS.len() == quicpath_app::PathTotals::DECLARED.len());

pub(super) struct Status {
    engine: Engine,
    pub(super) service: Service,
    pub(super) tallies: Vec<Arc<Tally>>,
    pub(super) https: Arc<HttpsTally>,
    /// Set once it takes no new clients.
    pub(super) closing: watch::Sender<bool>,
    /// The number of the latest health check, and the latest that each worker has answered.
    health_check: watch::Sender<u64>,
    answered: Vec<AtomicU64>,
}

impl Status {
    pub(super) fn new(service: Service, engine: Engine, workers: usize) -> Self {
        Self {
            engine,
            service,
            tallies: (0..workers).map(|_| Arc::default()).collect(),
            https: Arc::default(),
            closing: watch::Sender::new(false),
            health_check: watch::Sender::new(0),
            answered: (0..workers).map(|_| 0.into()).collect(),
        }
    }

    /// Runs on the worker for as long as that does.
    pub(super) async fn answer_health_checks(self: Arc<Self>, worker: usize) {
        let mut checks = self.health_check.subscribe();
        loop {
            self.answered[worker].store(*checks.borrow_and_update(), Relaxed);
            // It cannot fail while `self` holds the sender.
            let _ = checks.changed().await;
        }
    }

    async fn check_health(&self) -> Option<String> {
        if *self.closing.borrow() {
            return Some("draining".into());
        }
        self.health_check.send_modify(|number| *number += 1);
        let number = *self.health_check.borrow();
        let deadline = Instant::now() + HEALTH_CHECK_TIMEOUT;
        loop {
            let silent = (self.answered.iter()).position(|it| it.load(Relaxed) < number)?;
            if Instant::now() > deadline {
                return Some(format!("worker {silent} does not answer"));
            }
            sleep(Duration::from_millis(1)).await;
        }
    }
}

impl Program for Status {
    fn worker_counters(&self, worker: usize) -> Counters {
        self.tallies[worker].read()
    }

    fn report(&self) -> Map<String, Value> {
        let totals = Totals::new(&self.tallies, &self.https);
        let bound = |bound: f64| bound.to_string().replace("inf", "+Inf");
        let samples = totals.paths.rtt_samples.iter();
        let mut paths = json!(totals.paths.counters);
        paths["rtt_samples_by_seconds"] = samples.map(|&(it, count)| (bound(it), count)).collect();
        paths["rtt_sum_micros"] = json!(totals.paths.rtt_sum_micros);
        let responses = totals.responses.map(|(protocol, it)| {
            let by_status = Value::from_iter(it.by_status);
            (
                protocol,
                json!({ "by_status": by_status, "body_bytes": it.body_bytes }),
            )
        });
        let members = [
            ("engine", json!(self.engine)),
            ("budget", json!(self.service.budget().report().read())),
            ("https", json!(self.https.read())),
            ("log", json!(LogReport::now().read())),
            (
                "certificate_expiry",
                json!(self.service.certificate_expiry()),
            ),
            ("handshake_failures", json!(totals.handshake_failures)),
            ("paths", paths),
            ("responses", Value::from_iter(responses)),
        ];
        Map::from_iter(members.map(|(name, value)| (name.into(), value)))
    }

    fn metrics(&self) -> Vec<Metric> {
        let totals = Totals::new(&self.tallies, &self.https);
        let mut metrics = Vec::new();
        for (counter, value) in self.service.budget().report().read().declared() {
            let metric = match counter.kind {
                Kind::Gauge => BUDGET.label("name", counter.name),
                _ => BUDGET_EVENTS.label("event", counter.name),
            };
            metrics.push(metric.at(value as f64));
        }
        for (metric, label, counters) in [
            (HTTPS, "event", self.https.read()),
            (LOG, "event", LogReport::now().read()),
            (HANDSHAKE_FAILURES, "reason", totals.handshake_failures),
        ] {
            for (name, value) in counters.iter() {
                metrics.push(metric.clone().label(label, name).at(value as f64));
            }
        }
        for (protocol, responses) in totals.responses {
            for (status, count) in responses.by_status {
                let metric = RESPONSES.label("protocol", protocol);
                metrics.push(metric.label("status", status).at(count as f64));
            }
            let bytes = responses.body_bytes as f64;
            metrics.push(BODY_BYTES.label("protocol", protocol).at(bytes));
        }
        let paths = totals.paths;
        for (name, (counter, value)) in PATH_METRICS.into_iter().zip(paths.counters.declared()) {
            metrics.push(Metric::counter(name, counter.meaning).at(value as f64));
        }
        let seconds = paths.rtt_sum_micros as f64 / 1e6;
        metrics.push(ROUND_TRIPS.buckets(paths.rtt_samples).at(seconds));
        let expiry = self.service.certificate_expiry();
        metrics.extend(expiry.map(|seconds| EXPIRY.at(seconds as f64)));
        metrics
    }

    fn health_problem(&self) -> BoxFuture<'_, Option<String>> {
        Box::pin(self.check_health())
    }
}
