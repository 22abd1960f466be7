//! Closed loops of DATAGRAM frames (RFC 9221), which have a server echo them or fan them out.
//!
//! At most one awaited datagram is on its way to each connection, so no two of them can share a
//! packet. Each is numbered, and one that comes after its time-out is ignored. If it started the
//! next one instead, two would be outstanding from then on, and the rate would double.

use std::{
    hash::{BuildHasher, RandomState},
    sync::Mutex,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use bytes::{BufMut, Bytes};
use futures_util::future::try_join_all;
use tokio::time::timeout;

pub use crate::datagrams::FAN_OUT_ALPN;
use crate::{
    engine::Connection,
    load::{Outcome, Until},
    lock,
};

/// A datagram starts with its run's tag and its own number.
const HEADER_LEN: usize = 2 * size_of::<u64>();
/// QUIC does not send a datagram again, so one that takes longer than this counts as lost.
const PATIENCE: Duration = Duration::from_secs(1);

/// What a run got done.
#[derive(Debug, Clone)]
pub struct Deliveries {
    /// Each datagram that reached a connection in time is one request.
    pub outcome: Outcome,
    /// How many did not.
    pub lost: u64,
}

/// Each connection sends a datagram of `size` bytes, and the next when that has come back.
///
/// [`Until::Requests`] counts the datagrams that all connections send.
pub async fn echo(
    connections: &[impl Connection],
    size: usize,
    until: Until,
) -> Result<Deliveries> {
    let run = &Run::new(size, until)?;
    let repeat = |(first, connection)| async move {
        for number in (first..).step_by(connections.len()) {
            let Some(sent) = run.send(connection, number)? else {
                break;
            };
            patiently(run.receive(connection, &sent)).await?;
        }
        anyhow::Ok(())
    };
    try_join_all(connections.iter().enumerate().map(repeat)).await?;
    Ok(run.end(1))
}

/// The connections take turns to send a datagram of `size` bytes. A turn ends when all the others
/// have received it.
///
/// [`Until::Requests`] counts the turns.
pub async fn fan_out(
    connections: &[impl Connection],
    size: usize,
    until: Until,
) -> Result<Deliveries> {
    ensure!(
        connections.len() > 1,
        "a fan-out takes at least two connections"
    );
    let run = Run::new(size, until)?;
    for number in 0.. {
        let sender = number % connections.len();
        let Some(sent) = run.send(&connections[sender], number)? else {
            break;
        };
        let others = connections[..sender]
            .iter()
            .chain(&connections[sender + 1..]);
        patiently(try_join_all(others.map(|other| run.receive(other, &sent)))).await?;
    }
    Ok(run.end(connections.len() as u64 - 1))
}

/// A time-out is no error: [`Run::end`] counts what is missing.
async fn patiently<T>(receiving: impl Future<Output = Result<T>>) -> Result<()> {
    let in_time = timeout(PATIENCE, receiving).await.ok();
    in_time.transpose().map(drop)
}

struct Run {
    /// Sets its datagrams apart from those of earlier runs and of other clients.
    tag: u64,
    size: usize,
    until: Until,
    start: Instant,
    progress: Mutex<Progress>,
}

struct Progress {
    sent: u64,
    outcome: Outcome,
}

struct Sent {
    datagram: Bytes,
    at: Instant,
}

impl Run {
    fn new(size: usize, until: Until) -> Result<Self> {
        ensure!(
            size >= HEADER_LEN,
            "a datagram takes at least {HEADER_LEN} bytes, for its number"
        );
        let outcome = Outcome::empty()?;
        Ok(Self {
            tag: RandomState::new().hash_one(()),
            size,
            until,
            start: Instant::now(),
            progress: Mutex::new(Progress { sent: 0, outcome }),
        })
    }

    /// Returns nothing once the run is over.
    fn send(&self, connection: &impl Connection, number: usize) -> Result<Option<Sent>> {
        let at = Instant::now();
        let is_over = match self.until {
            Until::Time(time) => at - self.start >= time,
            Until::Requests(count) => number >= count,
        };
        if is_over {
            return Ok(None);
        }
        let mut datagram = Vec::with_capacity(self.size);
        datagram.put_u64(self.tag);
        datagram.put_u64(number as u64);
        datagram.extend((HEADER_LEN..self.size).map(|offset| (number + offset) as u8));
        let datagram = Bytes::from(datagram);
        connection.send_datagram(datagram.clone())?;
        lock(&self.progress).sent += 1;
        Ok(Some(Sent { datagram, at }))
    }

    /// Skips every datagram but this one.
    async fn receive(&self, connection: &impl Connection, sent: &Sent) -> Result<()> {
        loop {
            let received = connection.read_datagram().await?;
            if received.starts_with(&sent.datagram[..HEADER_LEN]) {
                ensure!(received == sent.datagram, "the server changed a datagram");
                lock(&self.progress).outcome.record(sent.at.elapsed());
                return Ok(());
            }
        }
    }

    fn end(&self, receivers_of_each: u64) -> Deliveries {
        let elapsed = self.start.elapsed();
        let Progress { sent, outcome } = &mut *lock(&self.progress);
        outcome.elapsed = elapsed;
        Deliveries {
            lost: *sent * receivers_of_each - outcome.requests(),
            outcome: outcome.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{net::Ipv4Addr, sync::Arc};

    use quinn::{ClientConfig, Connection, Endpoint, ServerConfig};
    use rustls::RootCertStore;

    use super::*;

    const SIZE: usize = 200;

    /// The clients' ends and the server's.
    async fn connect(count: usize) -> (Vec<Connection>, Vec<Connection>) {
        let made = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
        let (certificate, mut roots) = (made.cert.der().clone(), RootCertStore::empty());
        roots.add(certificate.clone()).unwrap();
        let server = ServerConfig::with_single_cert(vec![certificate], made.signing_key.into());
        let mut endpoint =
            Endpoint::server(server.unwrap(), (Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        endpoint.set_default_client_config(
            ClientConfig::with_root_certificates(Arc::new(roots)).unwrap(),
        );
        let (address, mut ends) = (endpoint.local_addr().unwrap(), Vec::new());
        for _ in 0..count {
            let dialling = endpoint.connect(address, "localhost").unwrap();
            let accepting = async { endpoint.accept().await.unwrap().await };
            ends.push(tokio::try_join!(dialling, accepting).unwrap());
        }
        ends.into_iter().unzip()
    }

    fn forward(from: &Connection, to: Vec<Connection>, change: fn(&mut Vec<u8>)) {
        let from = from.clone();
        tokio::spawn(async move {
            while let Ok(datagram) = from.read_datagram().await {
                let mut datagram = datagram.to_vec();
                change(&mut datagram);
                for receiver in &to {
                    receiver.send_datagram(datagram.clone().into()).unwrap();
                }
            }
        });
    }

    fn counts(deliveries: Result<Deliveries>) -> (u64, u64) {
        let Deliveries { outcome, lost } = deliveries.unwrap();
        (outcome.requests(), lost)
    }

    #[tokio::test]
    async fn each_echo_counts_once() {
        let (clients, servers) = connect(3).await;
        for server in &servers {
            forward(server, vec![server.clone(); 2], |_| {});
        }
        for _ in 0..2 {
            assert_eq!(
                counts(echo(&clients, SIZE, Until::Requests(10)).await),
                (10, 0)
            );
        }
    }

    #[tokio::test]
    async fn a_late_echo_does_not_pass_for_the_next() {
        let (clients, servers) = connect(1).await;
        let answer_only_the_first = async {
            let first = servers[0].read_datagram().await.unwrap();
            servers[0].read_datagram().await.unwrap();
            servers[0].send_datagram(first).unwrap();
        };
        let (deliveries, ()) = tokio::join!(
            echo(&clients, SIZE, Until::Requests(2)),
            answer_only_the_first
        );
        assert_eq!(counts(deliveries), (0, 2));
    }

    #[tokio::test]
    async fn a_changed_datagram_ends_the_run() {
        let (clients, servers) = connect(1).await;
        forward(&servers[0], servers.clone(), |bytes| bytes[SIZE - 1] ^= 1);
        let error = echo(&clients, SIZE, Until::Requests(1)).await.unwrap_err();
        assert_eq!(error.to_string(), "the server changed a datagram");
    }

    #[tokio::test]
    async fn a_fan_out_counts_each_receiver() {
        let (clients, servers) = connect(4).await;
        // The last connection has no turn, and is left out of the first one.
        forward(&servers[0], servers[1..3].into(), |_| {});
        forward(&servers[1], servers.clone(), |_| {});
        forward(&servers[2], servers.clone(), |_| {});
        assert_eq!(
            counts(fan_out(&clients, SIZE, Until::Requests(3)).await),
            (8, 1)
        );
    }
}
