//! Decides what becomes of a client's first packet, and counts connections.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

/// From this many unfinished handshakes on one worker, new clients must prove their address.
const PRESSURE: u64 = 256;

/// What one worker has done, and has in hand.
#[derive(Debug, Default, serde::Serialize)]
pub struct Tally {
    pub(crate) connections_accepted: AtomicU64,
    pub(crate) connections_refused: AtomicU64,
    pub(crate) retries_sent: AtomicU64,
    pub(crate) handshakes_failed: AtomicU64,
    pub(crate) requests: AtomicU64,
    #[serde(serialize_with = "gauge")]
    pub(crate) connections_open: Gauge,
    #[serde(serialize_with = "gauge")]
    pub(crate) handshakes_open: Gauge,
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
    pub(crate) fn raise(&self) -> impl Send + use<> {
        self.0.clone()
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Accept,
    Retry,
    Refuse,
}

pub(crate) struct Admission {
    pub(crate) max_connections: u64,
    pub(crate) always_retries: bool,
    /// Of all workers.
    pub(crate) open: Gauge,
}

impl Admission {
    /// Only validated clients can take the last places, so forged addresses cannot fill them.
    pub(crate) fn judge(&self, is_validated: bool, tally: &Tally) -> Verdict {
        let open = self.open.get();
        let is_pressed =
            tally.handshakes_open.get() >= PRESSURE || open >= self.max_connections / 4 * 3;
        match () {
            () if open >= self.max_connections => Verdict::Refuse,
            () if !is_validated && (self.always_retries || is_pressed) => Verdict::Retry,
            () => Verdict::Accept,
        }
    }
}

pub(crate) fn count(counter: &AtomicU64) {
    counter.fetch_add(1, Relaxed);
}

#[cfg(test)]
mod tests {
    use super::{Verdict::*, *};

    #[test]
    fn pressure_brings_retries_and_the_limit_refusals() {
        let admission = Admission {
            max_connections: 1000,
            always_retries: false,
            open: Gauge::default(),
        };
        let verdicts = |handshakes, open| {
            let tally = Tally::default();
            let _handshakes =
                Vec::from_iter((0..handshakes).map(|_| tally.handshakes_open.raise()));
            let _open = Vec::from_iter((0..open).map(|_| admission.open.raise()));
            [false, true].map(|is_validated| admission.judge(is_validated, &tally))
        };
        assert_eq!(verdicts(255, 749), [Accept, Accept]);
        assert_eq!(verdicts(256, 256), [Retry, Accept]);
        assert_eq!(verdicts(0, 999), [Retry, Accept]);
        assert_eq!(verdicts(0, 1000), [Refuse, Refuse]);
    }
}
