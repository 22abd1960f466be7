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
use quicpath_app::{Budget, HttpsTally, Tally};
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
    budget: Budget,
    pub(crate) tallies: Vec<Arc<Tally>>,
    pub(crate) https: Arc<HttpsTally>,
    /// Set once it takes no new clients.
    pub(crate) closing: watch::Sender<bool>,
    /// The number of the latest health check, and the latest that each worker has answered.
    health_check: watch::Sender<u64>,
    answered: Vec<AtomicU64>,
}

impl Status {
    pub(crate) fn new(datapath: &Datapath, engine: Engine, budget: Budget) -> Self {
        let workers = 0..datapath.workers();
        Self {
            engine,
            addresses: datapath.local_addrs().into(),
            monitor: datapath.monitor(),
            budget,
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
        report["budget"] = Value::from_iter(self.budget.report());
        report["https"] = json!(*self.https);
        report["log"] = json!({ "lines_dropped": crate::log::lines_dropped() });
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
