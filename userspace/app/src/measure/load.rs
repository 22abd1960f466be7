//! The loads: requests in a closed or an open loop, and DATAGRAM frames (RFC 9221) that a server
//! echoes or fans out. Each records how long its requests take.

use std::{
    hash::{BuildHasher, RandomState},
    ops::Range,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use bytes::{BufMut, Bytes};
use futures_util::{StreamExt, TryStreamExt, future::try_join_all, stream};
use hdrhistogram::Histogram;
use rustix::time::{
    ClockId, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, clock_gettime,
    timerfd_create, timerfd_settime,
};
use tokio::{io::AsyncReadExt, net::unix::pipe, task::JoinSet, time::timeout};

pub use crate::datagrams::FAN_OUT_ALPN;
use crate::{engine::Connection, lock};

const HANDSHAKES_AT_ONCE: usize = 32;
/// Bounds an open loop whose server does not keep up.
const MAX_OUTSTANDING: usize = 1 << 16;
const LONGEST_NANOS: u64 = 3_600_000_000_000;
/// A datagram starts with its run's tag and its own number.
const HEADER_LEN: usize = 2 * size_of::<u64>();
/// QUIC does not send a datagram again, so one that takes longer than this counts as lost.
const PATIENCE: Duration = Duration::from_secs(1);

/// When requests start.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Pace {
    /// This many are outstanding: each starts when an earlier one ends.
    Closed(usize),
    /// One starts at this interval, whatever became of the others. Its latency counts from when
    /// it was due, so a stall is not hidden by the requests that it held up.
    Open(Duration),
}

/// When requests stop starting. Those that are outstanding then are waited for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Until {
    /// After this long.
    Time(Duration),
    /// After this many.
    Requests(usize),
}

/// What a run got done.
#[derive(Debug, Clone)]
pub struct Outcome {
    /// To the end of the last request.
    pub elapsed: Duration,
    /// Requests that an open loop did not start, because too many were outstanding.
    pub skipped: u64,
    /// Datagrams that did not reach a connection in time. Each one that did is a request.
    pub lost: u64,
    nanos: Histogram<u64>,
}

impl Outcome {
    /// How many requests completed.
    pub fn requests(&self) -> u64 {
        self.nanos.len()
    }

    /// The time within which this percentage of them did, to three digits.
    pub fn latency(&self, percentile: f64) -> Duration {
        Duration::from_nanos(self.nanos.value_at_percentile(percentile))
    }

    /// The times of the slowest requests, from the slowest down.
    pub(super) fn slowest(&self) -> impl Iterator<Item = Duration> {
        let buckets: Vec<_> = self.nanos.iter_recorded().collect();
        buckets.into_iter().rev().flat_map(|bucket| {
            std::iter::repeat_n(
                Duration::from_nanos(bucket.value_iterated_to()),
                bucket.count_at_value() as usize,
            )
        })
    }

    /// Adds a run that took place at the same time.
    pub fn merge(mut self, other: Self) -> Self {
        self.elapsed = self.elapsed.max(other.elapsed);
        self.skipped += other.skipped;
        self.lost += other.lost;
        self.nanos += other.nanos;
        self
    }
}

/// Opens a connection for each number, a few at a time.
pub async fn connect<C, F: Future<Output = Result<C>>>(
    numbers: Range<usize>,
    open: impl FnMut(usize) -> F,
) -> Result<Vec<C>> {
    let opening = stream::iter(numbers).map(open);
    (opening.buffer_unordered(HANDSHAKES_AT_ONCE).try_collect()).await
}

/// A run that is under way. `load` makes its requests or its datagrams.
struct Run<L> {
    load: L,
    until: Until,
    start: Instant,
    outcome: Mutex<Outcome>,
}

impl<L> Run<L> {
    fn new(load: L, until: Until) -> Result<Self> {
        let outcome = Mutex::new(Outcome {
            elapsed: Duration::ZERO,
            skipped: 0,
            lost: 0,
            nanos: Histogram::new_with_max(LONGEST_NANOS, 3)?,
        });
        Ok(Self {
            load,
            until,
            start: Instant::now(),
            outcome,
        })
    }

    fn includes(&self, number: usize, due: Instant) -> bool {
        match self.until {
            Until::Time(time) => due - self.start < time,
            Until::Requests(count) => number < count,
        }
    }

    /// Notes that a request has ended, and returns when.
    fn record(&self, due: Instant) -> Instant {
        let end = Instant::now();
        let nanos = (end - due).as_nanos() as u64;
        lock(&self.outcome).nanos.saturating_record(nanos);
        end
    }

    fn end(&self) -> Outcome {
        Outcome {
            elapsed: self.start.elapsed(),
            ..lock(&self.outcome).clone()
        }
    }
}

/// Calls `request` with a number that no other call gets, until the first error.
///
/// In a closed loop of `n`, the numbers of outstanding requests differ modulo `n`.
pub async fn run<R, F>(pace: Pace, until: Until, request: R) -> Result<Outcome>
where
    R: Fn(usize) -> F + Send + Sync + 'static,
    F: Future<Output = Result<()>> + Send + 'static,
{
    let spawn: Spawn<R> = |tasks, run, work| _ = tasks.spawn(run.perform(work));
    Arc::new(Run::new(request, until)?).drive(pace, spawn).await
}

/// As [`run`], in local tasks.
pub async fn run_locally<R, F>(pace: Pace, until: Until, request: R) -> Result<Outcome>
where
    R: Fn(usize) -> F + 'static,
    F: Future<Output = Result<()>> + 'static,
{
    let spawn: Spawn<R> = |tasks, run, work| _ = tasks.spawn_local(run.perform(work));
    Arc::new(Run::new(request, until)?).drive(pace, spawn).await
}

/// What one task does: a request, and in a closed loop those whose numbers follow `step` apart.
struct Work {
    number: usize,
    due: Instant,
    step: Option<usize>,
}

type Spawn<R> = fn(&mut JoinSet<Result<()>>, Arc<Run<R>>, Work);

impl<R: Fn(usize) -> F, F: Future<Output = Result<()>>> Run<R> {
    async fn drive(self: Arc<Self>, pace: Pace, spawn: Spawn<R>) -> Result<Outcome> {
        let mut tasks = JoinSet::new();
        match pace {
            Pace::Closed(count) => {
                let (due, step) = (self.start, Some(count));
                for number in 0..count {
                    spawn(&mut tasks, self.clone(), Work { number, due, step });
                }
            }
            Pace::Open(interval) => self.keep_starting(interval, &mut tasks, spawn).await?,
        }
        while let Some(ended) = tasks.join_next().await {
            ended??;
        }
        Ok(self.end())
    }

    async fn keep_starting(
        self: &Arc<Self>,
        interval: Duration,
        tasks: &mut JoinSet<Result<()>>,
        spawn: Spawn<R>,
    ) -> Result<()> {
        let ((mut ticks, mut due), step) = (ticker(interval)?, None);
        for number in 0.. {
            if !self.includes(number, due) {
                break;
            }
            while Instant::now() < due {
                ticks.read_u64().await?;
            }
            while let Some(ended) = tasks.try_join_next() {
                ended??;
            }
            if tasks.len() < MAX_OUTSTANDING {
                spawn(tasks, self.clone(), Work { number, due, step });
            } else {
                lock(&self.outcome).skipped += 1;
            }
            due += interval;
            tokio::task::consume_budget().await;
        }
        Ok(())
    }

    async fn perform(self: Arc<Self>, mut work: Work) -> Result<()> {
        while self.includes(work.number, work.due) {
            (self.load)(work.number).await?;
            work.due = self.record(work.due);
            let Some(step) = work.step else { break };
            work.number += step;
        }
        Ok(())
    }
}

/// A timer to read ticks from, and the time that they count from. tokio's own timers are a
/// millisecond coarse, which is many round trips.
fn ticker(interval: Duration) -> Result<(pipe::Receiver, Instant)> {
    let (start, on_timers_clock) = (Instant::now(), clock_gettime(ClockId::Monotonic));
    let flags = TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC;
    let timer = timerfd_create(TimerfdClockId::Monotonic, flags)?;
    let it_interval = interval.try_into()?;
    let every = Itimerspec {
        it_interval,
        it_value: on_timers_clock + it_interval,
    };
    timerfd_settime(&timer, TimerfdTimerFlags::ABSTIME, &every)?;
    // It reads like a pipe, and that wrapper needs no `unsafe`.
    Ok((pipe::Receiver::from_owned_fd_unchecked(timer)?, start))
}

/// Each connection sends a datagram of `size` bytes, and the next when that has come back.
///
/// [`Until::Requests`] counts the datagrams that all connections send.
pub async fn echo(connections: &[impl Connection], size: usize, until: Until) -> Result<Outcome> {
    let run = &Datagrams::start(size, 1, until)?;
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
    Ok(run.end())
}

/// The connections take turns to send a datagram of `size` bytes. A turn ends when all the others
/// have received it.
///
/// [`Until::Requests`] counts the turns.
pub async fn fan_out(
    connections: &[impl Connection],
    size: usize,
    until: Until,
) -> Result<Outcome> {
    ensure!(
        connections.len() > 1,
        "a fan-out takes at least two connections"
    );
    let run = Datagrams::start(size, connections.len() - 1, until)?;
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
    Ok(run.end())
}

/// A time-out is no error: what is missing stays counted as lost.
async fn patiently<T>(receiving: impl Future<Output = Result<T>>) -> Result<()> {
    let in_time = timeout(PATIENCE, receiving).await.ok();
    in_time.transpose().map(drop)
}

/// At most one awaited datagram is on its way to each connection, so no two of them can share a
/// packet. Each is numbered, and one that comes after its time-out is ignored. If it started the
/// next one instead, two would be outstanding from then on, and the rate would double.
struct Datagrams {
    /// Sets them apart from those of earlier runs and of other clients.
    tag: u64,
    size: usize,
    receivers_of_each: usize,
}

struct Sent {
    datagram: Bytes,
    at: Instant,
}

impl Datagrams {
    fn start(size: usize, receivers_of_each: usize, until: Until) -> Result<Run<Self>> {
        ensure!(
            size >= HEADER_LEN,
            "a datagram takes at least {HEADER_LEN} bytes, for its number"
        );
        let datagrams = Self {
            tag: RandomState::new().hash_one(()),
            size,
            receivers_of_each,
        };
        Run::new(datagrams, until)
    }
}

impl Run<Datagrams> {
    /// Returns nothing once the run is over. A datagram counts as lost until it is received.
    fn send(&self, connection: &impl Connection, number: usize) -> Result<Option<Sent>> {
        let at = Instant::now();
        if !self.includes(number, at) {
            return Ok(None);
        }
        let mut datagram = Vec::with_capacity(self.load.size);
        datagram.put_u64(self.load.tag);
        datagram.put_u64(number as u64);
        datagram.extend((HEADER_LEN..self.load.size).map(|offset| (number + offset) as u8));
        let datagram = Bytes::from(datagram);
        connection.send_datagram(datagram.clone())?;
        lock(&self.outcome).lost += self.load.receivers_of_each as u64;
        Ok(Some(Sent { datagram, at }))
    }

    /// Skips every datagram but this one.
    async fn receive(&self, connection: &impl Connection, sent: &Sent) -> Result<()> {
        loop {
            let received = connection.read_datagram().await?;
            if received.starts_with(&sent.datagram[..HEADER_LEN]) {
                ensure!(received == sent.datagram, "the server changed a datagram");
                self.record(sent.at);
                lock(&self.outcome).lost -= 1;
                return Ok(());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use quinn::{ClientConfig, Connection, Endpoint, ServerConfig};
    use rustls::RootCertStore;
    use tokio::sync::Barrier;

    use super::*;

    const MILLI: Duration = Duration::from_millis(1);

    #[tokio::test]
    async fn a_closed_loop_makes_each_request_once() {
        let seen = Arc::new(Mutex::new(Vec::new()));
        let noted = seen.clone();
        let outcome = run(Pace::Closed(3), Until::Requests(10), move |number| {
            noted.lock().unwrap().push(number);
            async { Ok(()) }
        });
        assert_eq!(outcome.await.unwrap().requests(), 10);
        seen.lock().unwrap().sort_unstable();
        assert_eq!(*seen.lock().unwrap(), Vec::from_iter(0..10));
    }

    #[tokio::test]
    async fn an_open_loop_does_not_wait_for_replies() {
        let all_started = Arc::new(Barrier::new(20));
        let outcome = run(Pace::Open(MILLI), Until::Requests(20), move |_| {
            let all_started = all_started.clone();
            async move { Ok(_ = all_started.wait().await) }
        });
        assert!(outcome.await.unwrap().latency(100.0) >= 19 * MILLI);
    }

    #[tokio::test]
    async fn a_stall_counts_against_the_requests_that_it_held_up() {
        let outcome = run(
            Pace::Open(MILLI),
            Until::Requests(20),
            |number| async move {
                std::thread::sleep(if number == 0 {
                    100 * MILLI
                } else {
                    Duration::ZERO
                });
                Ok(())
            },
        );
        assert!(outcome.await.unwrap().latency(50.0) >= 80 * MILLI);
    }

    #[tokio::test]
    async fn an_error_ends_the_run() {
        for pace in [Pace::Closed(2), Pace::Open(MILLI)] {
            let failing = |_| async { anyhow::bail!("refused") };
            assert!(
                run(pace, Until::Time(Duration::MAX), failing)
                    .await
                    .is_err()
            );
        }
    }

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

    fn counts(outcome: Result<Outcome>) -> (u64, u64) {
        let outcome = outcome.unwrap();
        (outcome.requests(), outcome.lost)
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
        assert!(echo(&clients, SIZE, Until::Requests(1)).await.is_err());
        assert!(clients[0].close_reason().is_none());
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
