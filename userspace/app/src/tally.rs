//! The counters that the server adds to its datapath's.
//!
//! To add one, declare it in [`Tally`] and [`count`] it. `quicpath stats` and the metrics follow.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use http::StatusCode;
use quicpath::{
    Counters, counters,
    counters::{Kind, Reading},
};

use crate::{
    log_file,
    paths::{PathTotals, Paths},
};

/// Those that the server gives. All are reported from the start, so that the first of a kind shows
/// as a rise.
const STATUSES: [u16; 12] = [200, 206, 301, 304, 400, 403, 404, 405, 412, 416, 431, 503];

counters! {
    /// What one worker has done, and has in hand.
    #[derive(Debug, Default)]
    pub struct Tally {
        /// New QUIC clients that were accepted.
        connections_accepted: AtomicU64 = Kind::Count,
        /// New QUIC clients that were refused at a limit.
        connections_refused: AtomicU64 = Kind::Count,
        /// New QUIC clients that were asked to prove their address first.
        retries_sent: AtomicU64 = Kind::Count,
        /// First packets that were junk, and handshakes that failed or took too long.
        handshakes_failed: AtomicU64 = Kind::Count,
        /// HTTP/3 requests.
        requests: AtomicU64 = Kind::Count,
        /// Requests that got H3_REQUEST_REJECTED, after GOAWAY or for lack of memory. They may be repeated.
        requests_rejected: AtomicU64 = Kind::Count,
        /// With --perf: DATAGRAM frames not passed on, as the receiver was behind or the protocol has no use for them.
        datagrams_dropped: AtomicU64 = Kind::Count,
        /// QUIC connections, established or not.
        connections_open: Gauge = Kind::Gauge,
        /// QUIC connections that are not yet established.
        handshakes_open: Gauge = Kind::Gauge,
        ;
        pub(crate) details: Details,
    }
}

/// What is reported only as a sum over the workers.
#[derive(Debug, Default)]
pub(crate) struct Details {
    pub(crate) responses: Responses,
    pub(crate) paths: Paths,
    handshake_failures: HandshakeFailures,
}

counters! {
    #[derive(Debug, Default)]
    struct HandshakeFailures {
        /// No acceptable ClientHello came: junk, a scanner, or a client that asks for another protocol.
        hello: AtomicU64 = Kind::Count,
        /// The client fell silent after its hello: its address is forged, or replies do not reach it.
        timeout: AtomicU64 = Kind::Count,
        /// The connection was closed after the hello: the client distrusts the certificate, or gave up.
        aborted: AtomicU64 = Kind::Count,
    }
}

pub(crate) enum HandshakeFailure {
    Hello,
    Timeout,
    Aborted,
}

impl Tally {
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

counters! {
    /// What the TCP listeners have done.
    #[derive(Debug, Default)]
    pub struct HttpsTally {
        /// TCP connections that were served.
        connections_accepted: AtomicU64 = Kind::Count,
        /// TCP connections that were refused at a limit.
        connections_refused: AtomicU64 = Kind::Count,
        /// TCP connections from a source that is denied, or not allowed.
        connections_denied: AtomicU64 = Kind::Count,
        ;
        pub(crate) responses: Responses,
    }
}

counters! {
    /// The state of a [`Budget`](crate::Budget).
    #[derive(Debug)]
    pub struct BudgetReport {
        /// The bytes that all clients together may hold.
        memory_limit: u64 = Kind::Gauge,
        /// The bytes that clients are charged for now.
        memory_held: u64 = Kind::Gauge,
        /// Connections and requests that were refused for lack of memory.
        refused_for_memory: u64 = Kind::Count,
        /// Connections of a greedy source that were closed to free memory for another.
        evicted_for_memory: u64 = Kind::Count,
        /// The open files and TCP connections that all clients together may hold.
        descriptors_limit: u64 = Kind::Gauge,
        /// The open files and TCP connections that clients hold now.
        descriptors_held: u64 = Kind::Gauge,
        /// Connections and requests that were refused for lack of descriptors.
        refused_for_descriptors: u64 = Kind::Count,
        /// Connections of a greedy source that were closed to free descriptors for another.
        evicted_for_descriptors: u64 = Kind::Count,
        /// The QUIC connections that all clients together may have.
        connections_limit: u64 = Kind::Gauge,
        /// The QUIC connections that clients are charged for now.
        connections_held: u64 = Kind::Gauge,
        /// QUIC connections that were refused at the limit on their number.
        refused_for_connections: u64 = Kind::Count,
        /// QUIC connections of a greedy source that were closed to make a place for another.
        evicted_for_connections: u64 = Kind::Count,
        /// Times that a larger window or more read-ahead was denied, which slows a transfer.
        slowed_for_memory: u64 = Kind::Count,
        /// Connections closed because the process outgrew its limit, and they may have held more than their charge.
        evicted_by_audit: u64 = Kind::Count,
        /// Connections closed for a frame on the HTTP/3 control stream that is over 64 KiB, or in very many pieces.
        evicted_for_long_frame: u64 = Kind::Count,
    }
}

counters! {
    /// What the logs have lost.
    #[derive(Debug)]
    pub struct LogReport {
        /// Lines of the log, the qlog files or SSLKEYLOGFILE that were lost, as to a full disk or a slow reader.
        lines_dropped: u64 = Kind::Count,
    }
}

impl LogReport {
    /// Of this process.
    pub fn now() -> Self {
        let lines_dropped = log_file::lines_dropped();
        Self { lines_dropped }
    }
}

pub(crate) fn count(counter: &AtomicU64) {
    counter.fetch_add(1, Relaxed);
}

/// Counts its handles.
#[derive(Debug, Default)]
pub(crate) struct Gauge(Arc<()>);

pub(crate) struct GaugeGuard {
    _handle: Arc<()>,
}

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

impl Reading for Gauge {
    fn get(&self) -> u64 {
        Self::get(self)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Responses {
    /// The last is for any other status.
    by_status: [AtomicU64; STATUSES.len() + 1],
    body_bytes: AtomicU64,
}

impl Responses {
    pub(crate) fn count(&self, status: StatusCode) {
        let place = STATUSES.iter().position(|&known| status == known);
        count(&self.by_status[place.unwrap_or(STATUSES.len())]);
    }

    pub(crate) fn add_bytes(&self, len: u64) {
        self.body_bytes.fetch_add(len, Relaxed);
    }
}

/// What is reported for the server as a whole.
#[derive(Debug)]
pub struct Totals {
    /// Failed QUIC handshakes, by reason.
    pub handshake_failures: Counters,
    /// Round trips and losses.
    pub paths: PathTotals,
    /// For `h3` and `http1`.
    pub responses: [(&'static str, ResponseTotals); 2],
}

/// The responses of one protocol.
#[derive(Debug)]
pub struct ResponseTotals {
    /// Those that were begun.
    pub by_status: Vec<(String, u64)>,
    /// The bytes of their bodies.
    pub body_bytes: u64,
}

impl Totals {
    /// What [`Self::handshake_failures`] has.
    pub const HANDSHAKE_FAILURES: &[counters::Declaration] = HandshakeFailures::DECLARED;

    /// Adds up the workers' figures.
    pub fn new(workers: &[Arc<Tally>], https: &HttpsTally) -> Self {
        let details = || workers.iter().map(|tally| &tally.details);
        let h3 = Vec::from_iter(details().map(|it| &it.responses));
        Self {
            handshake_failures: details().map(|it| it.handshake_failures.read()).sum(),
            paths: PathTotals::new(&Vec::from_iter(details().map(|it| &it.paths))),
            responses: [
                ("h3", ResponseTotals::new(&h3)),
                ("http1", ResponseTotals::new(&[&https.responses])),
            ],
        }
    }
}

impl ResponseTotals {
    fn new(parts: &[&Responses]) -> Self {
        let names = STATUSES.iter().map(u16::to_string).chain(["other".into()]);
        let counts = (0..).map(|place| parts.iter().map(|it| it.by_status[place].get()).sum());
        Self {
            by_status: names.zip(counts).collect(),
            body_bytes: parts.iter().map(|it| it.body_bytes.get()).sum(),
        }
    }
}
