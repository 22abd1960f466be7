//! Decides what becomes of a client's first packet, and counts connections.

use std::{
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use crate::{
    budget::{Account, Budget, Resource, Source},
    input,
    paths::Paths,
    responses::Responses,
};

/// From this many unfinished handshakes on one worker, new clients must prove their address.
const PRESSURE: u64 = 256;
/// quinn, rustls and h3 take some tens of KB for a quiet connection.
const CONNECTION_MEMORY: u64 = 64 << 10;

/// What one worker has done, and has in hand.
#[derive(Debug, Default, serde::Serialize)]
pub struct Tally {
    pub(crate) connections_accepted: AtomicU64,
    pub(crate) connections_refused: AtomicU64,
    pub(crate) retries_sent: AtomicU64,
    pub(crate) handshakes_failed: AtomicU64,
    pub(crate) requests: AtomicU64,
    pub(crate) requests_rejected: AtomicU64,
    pub(crate) datagrams_dropped: AtomicU64,
    #[serde(serialize_with = "gauge")]
    pub(crate) connections_open: Gauge,
    #[serde(serialize_with = "gauge")]
    pub(crate) handshakes_open: Gauge,
    #[serde(skip)]
    pub(crate) details: Details,
}

/// What is reported only as a sum over the workers.
#[derive(Debug, Default, serde::Serialize)]
pub(crate) struct Details {
    pub(crate) responses: Responses,
    pub(crate) paths: Paths,
    handshake_failures: HandshakeFailures,
}

#[derive(Debug, Default, serde::Serialize)]
struct HandshakeFailures {
    hello: AtomicU64,
    timeout: AtomicU64,
    aborted: AtomicU64,
}

pub(crate) enum HandshakeFailure {
    /// No acceptable ClientHello came. Junk ends here.
    Hello,
    /// The client fell silent after its hello, as a forged one does.
    Timeout,
    /// It was closed after the hello, as by a client that distrusts the certificate.
    Aborted,
}

impl Tally {
    /// Responses, failed handshakes, round trips and losses, as nested objects of counters.
    pub fn details(&self) -> impl serde::Serialize {
        &self.details
    }

    pub(crate) fn count_failure(&self, failure: HandshakeFailure) {
        let failures = &self.details.handshake_failures;
        count(&self.handshakes_failed);
        count(match failure {
            HandshakeFailure::Hello => &failures.hello,
            HandshakeFailure::Timeout => &failures.timeout,
            HandshakeFailure::Aborted => &failures.aborted,
        });
    }
}

fn gauge<S: serde::Serializer>(gauge: &Gauge, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_u64(gauge.get())
}

/// Counts its handles.
#[derive(Debug, Default)]
pub(crate) struct Gauge(Arc<()>);

impl Gauge {
    pub(crate) fn get(&self) -> u64 {
        Arc::strong_count(&self.0) as u64 - 1
    }

    /// It is one higher until the result is dropped.
    pub(crate) fn raise(&self) -> GaugeGuard {
        GaugeGuard {
            _handle: self.0.clone(),
        }
    }
}

pub(crate) struct GaugeGuard {
    _handle: Arc<()>,
}

pub(crate) enum Verdict {
    Accept(Account),
    Retry,
    Refuse,
}

pub(crate) struct Admission {
    pub(crate) budget: Budget,
    pub(crate) always_retries: bool,
}

impl Admission {
    /// Only clients with a `proved` address can take the last places, so forged ones cannot.
    pub(crate) fn judge(&self, proved: Option<IpAddr>, tally: &Tally) -> Verdict {
        let is_under_pressure =
            || tally.handshakes_open.get() >= PRESSURE || self.budget.is_under_pressure();
        if proved.is_none() && (self.always_retries || is_under_pressure()) {
            return Verdict::Retry;
        }
        let costs = [
            (Resource::Connections, 1),
            (Resource::Memory, CONNECTION_MEMORY + input::FIRST_CHARGE),
        ];
        let source = proved.map_or(Source::Unproved, Source::from);
        (self.budget.open(source, costs)).map_or(Verdict::Refuse, Verdict::Accept)
    }
}

pub(crate) fn count(counter: &AtomicU64) {
    counter.fetch_add(1, Relaxed);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pressure_brings_retries_and_the_limit_refusals() {
        let client = Some([192, 0, 2, 1].into());
        let verdicts = |handshakes, open| {
            let admission = Admission {
                budget: Budget::default(),
                always_retries: false,
            };
            admission.budget.set_limit(Resource::Connections, 1000);
            let tally = Tally::default();
            let _open = Vec::from_iter((0..open).map(|_| admission.judge(client, &tally)));
            let _handshakes =
                Vec::from_iter((0..handshakes).map(|_| tally.handshakes_open.raise()));
            [None, client].map(|proved| match admission.judge(proved, &tally) {
                Verdict::Accept(_) => "accept",
                Verdict::Retry => "retry",
                Verdict::Refuse => "refuse",
            })
        };
        assert_eq!(verdicts(255, 749), ["accept", "accept"]);
        assert_eq!(verdicts(256, 256), ["retry", "accept"]);
        assert_eq!(verdicts(0, 999), ["retry", "accept"]);
        assert_eq!(verdicts(0, 1000), ["retry", "refuse"]);
    }
}
