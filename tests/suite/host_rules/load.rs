//! A light and steady stream of small requests.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use quicpath_app::perf;
use quicpath_lab::Host;
use quinn::{Connection, Endpoint, TransportConfig};
use tokio::{
    task::{JoinHandle, JoinSet},
    time::{sleep, timeout},
};

use crate::support::*;

/// The longest that a new block may take to stop a flow.
const BAN_TIME: Duration = Duration::from_secs(5);
/// The bytes of a request, and of its answer.
pub(super) const SIZE: u64 = 200;
/// So many answers together are still no train for GSO.
const OUTSTANDING: usize = 8;
const PAUSE: Duration = Duration::from_millis(2);

/// One busy connection. Dropping it closes it.
pub(super) struct Flow {
    pub(super) client: Client,
    pub(super) connection: Connection,
    answers: Arc<AtomicU64>,
    requests: JoinHandle<()>,
}

impl Flow {
    pub(super) async fn start(endpoint: Endpoint, server: SocketAddr) -> Self {
        let client = Client(endpoint);
        let connection = soon(dial(&client, server)).await.unwrap();
        let answers = Arc::new(AtomicU64::new(0));
        Self {
            requests: tokio::spawn(keep_busy(connection.clone(), answers.clone())),
            client,
            connection,
            answers,
        }
    }

    pub(super) fn answers(&self) -> u64 {
        self.answers.load(Relaxed)
    }

    pub(super) fn port(&self) -> u16 {
        self.client.0.local_addr().unwrap().port()
    }

    /// Waits for so many more answers.
    pub(super) async fn expect_answers(&self, count: u64) {
        let wanted = self.answers() + count;
        eventually("more answers", || {
            assert_eq!(self.connection.close_reason(), None);
            self.answers() >= wanted
        })
        .await;
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        self.requests.abort();
        self.connection.close(0u32.into(), b"");
    }
}

async fn keep_busy(connection: Connection, answers: Arc<AtomicU64>) {
    let mut requests = JoinSet::new();
    loop {
        let (connection, answers) = (connection.clone(), answers.clone());
        requests.spawn(async move {
            if perf::request(&connection, SIZE, SIZE).await.is_ok() {
                answers.fetch_add(1, Relaxed);
            }
        });
        sleep(PAUSE).await;
        if requests.len() == OUTSTANDING {
            requests.join_next().await;
        }
    }
}

/// It repeats a lost first packet sooner than quinn's default.
fn dial(client: &Client, server: SocketAddr) -> quinn::Connecting {
    let mut transport = TransportConfig::default();
    transport.initial_rtt(Duration::from_millis(50));
    client.dial_with(server, &[perf::ALPN], transport)
}

pub(super) async fn expect_no_handshake(host: &Host, server: SocketAddr) {
    let client = Client::on(host);
    let handshake = timeout(Duration::from_secs(1), dial(&client, server)).await;
    assert!(handshake.is_err(), "{server} answered");
}

/// `packets` must stop rising within `BAN_TIME`, and then stay for longer than a lease.
pub(super) async fn expect_stop(lease: Duration, packets: impl Fn() -> u64) {
    let start = Instant::now();
    let (mut count, mut looked, mut quiet_since) = (packets(), start, start);
    while quiet_since.elapsed() < lease + Duration::from_millis(600) {
        sleep(Duration::from_millis(100)).await;
        let (now, new_count) = (Instant::now(), packets());
        if new_count != count {
            // All that is sure on a busy machine is that they came after the last look.
            assert!(looked - start < BAN_TIME, "packets still get through");
            (count, quiet_since) = (new_count, Instant::now());
        }
        looked = now;
    }
}
