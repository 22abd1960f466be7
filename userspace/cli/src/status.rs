//! What a running server knows of itself.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use quicpath::{BoxError, Datapath, Monitor};
use quicpath_app::{HttpsTally, Service, Tally};
use quicpath_control::Subject;
use serde_json::{Value, json};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use crate::backend_flags::Engine;

const HEALTH_CHECK_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Status {
    engine: Engine,
    addresses: Vec<SocketAddr>,
    monitor: Monitor,
    service: Service,
    pub(crate) tallies: Vec<Arc<Tally>>,
    pub(crate) https: Arc<HttpsTally>,
    /// Set once it takes no new clients.
    pub(crate) closing: watch::Sender<bool>,
    /// The number of the latest health check, and the latest that each worker has answered.
    health_check: watch::Sender<u64>,
    answered: Vec<AtomicU64>,
}

impl Status {
    pub(crate) fn new(datapath: &Datapath, engine: Engine, service: Service) -> Self {
        let workers = 0..datapath.workers();
        Self {
            engine,
            addresses: datapath.local_addrs().into(),
            monitor: datapath.monitor(),
            service,
            tallies: workers.clone().map(|_| Arc::default()).collect(),
            https: Arc::default(),
            closing: watch::Sender::new(false),
            health_check: watch::Sender::new(0),
            answered: workers.map(|_| 0.into()).collect(),
        }
    }

    /// Runs on the worker for as long as that does.
    pub(crate) async fn answer_health_checks(self: Arc<Self>, worker: usize) {
        let mut checks = self.health_check.subscribe();
        loop {
            self.answered[worker].store(*checks.borrow_and_update(), Relaxed);
            // It cannot fail while `self` holds the sender.
            let _ = checks.changed().await;
        }
    }
}

/// Both have the same shape, unless `sum` is still null.
fn add_up(sum: &mut Value, more: Value) {
    if let Value::Object(members) = more {
        for (name, member) in members {
            add_up(&mut sum[name], member);
        }
    } else {
        let [before, more] = [&*sum, &more].map(|count| count.as_u64().unwrap_or(0));
        *sum = before.wrapping_add(more).into();
    }
}

impl Subject for Status {
    fn report(&self) -> Result<Value, BoxError> {
        let mut report = self.monitor.report()?;
        for (worker, tally) in self.tallies.iter().enumerate() {
            if let (Some(counters), Value::Object(more)) =
                (report["workers"][worker].as_object_mut(), json!(**tally))
            {
                counters.extend(more);
            }
        }
        report["engine"] = json!(self.engine);
        report["listen"] = json!(self.addresses);
        report["budget"] = Value::from_iter(self.service.budget().report());
        report["https"] = json!(*self.https);
        report["log"] = json!({ "lines_dropped": crate::log::lines_dropped() });
        report["certificate_expiry"] = json!(self.service.certificate_expiry());
        let mut details = Value::Null;
        for tally in &self.tallies {
            add_up(&mut details, json!(tally.details()));
        }
        report["handshake_failures"] = details["handshake_failures"].take();
        report["paths"] = details["paths"].take();
        report["responses"] =
            json!({ "h3": details["responses"], "http1": self.https.responses() });
        Ok(report)
    }

    async fn health_problem(&self) -> Option<String> {
        if *self.closing.borrow() {
            return Some("draining".into());
        }
        self.health_check.send_modify(|number| *number += 1);
        let (number, deadline) = (
            *self.health_check.borrow(),
            Instant::now() + HEALTH_CHECK_TIMEOUT,
        );
        loop {
            let silent = self
                .answered
                .iter()
                .position(|answered| answered.load(Relaxed) < number)?;
            if Instant::now() > deadline {
                return Some(format!("worker {silent} does not answer"));
            }
            sleep(Duration::from_millis(1)).await;
        }
    }
}
