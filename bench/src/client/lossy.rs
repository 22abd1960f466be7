//! A long, slow and lossy link, as a relay beside the client. It needs no netem. Each run has
//! its own sequence of losses, which is the same for every contender.

use std::{
    collections::VecDeque,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Result;
use tokio::{
    net::UdpSocket,
    task::JoinSet,
    time::{Instant, sleep_until},
};

use super::Place;

/// 50 Mbit/s.
const BYTE_TIME: Duration = Duration::from_nanos(160);
const ONE_WAY_DELAY: Duration = Duration::from_millis(10);
const QUEUE: Duration = Duration::from_millis(20);

/// Relays for one client socket until it is dropped.
pub(crate) struct LossyLink {
    runs: Arc<AtomicU64>,
    _relay: JoinSet<Result<()>>,
}

impl LossyLink {
    /// Points `place` at the relay.
    pub(crate) fn insert(place: &mut Place, loss: f64) -> Result<Self> {
        let (near, far) = (
            UdpSocket::from_std(place.socket()?)?,
            UdpSocket::from_std(place.socket()?)?,
        );
        let loopback = if place.server.is_ipv4() {
            "127.0.0.1"
        } else {
            "::1"
        };
        let entrance = SocketAddr::new(loopback.parse()?, near.local_addr()?.port());
        let server = std::mem::replace(&mut place.server, entrance);
        let (mut relay, runs) = (JoinSet::new(), Arc::new(AtomicU64::new(0)));
        let run = runs.clone();
        relay.spawn(async move {
            let client = near.peek_sender().await?;
            near.connect(client).await?;
            far.connect(server).await?;
            tokio::try_join!(
                carry(&near, &far, &run, Direction::new(loss, 1)),
                carry(&far, &near, &run, Direction::new(loss, 2))
            )?;
            Ok(())
        });
        Ok(Self {
            runs,
            _relay: relay,
        })
    }

    /// Both sides of a pair have had as many runs, and so get the same seed.
    pub(crate) fn next_seed(&self) {
        self.runs.fetch_add(1, Relaxed);
    }
}

async fn carry(
    from: &UdpSocket,
    to: &UdpSocket,
    run: &AtomicU64,
    mut direction: Direction,
) -> Result<()> {
    let (mut buffer, mut in_flight) = ([0; 2048], VecDeque::<(Instant, Vec<u8>)>::new());
    loop {
        let next_arrival = in_flight.front().map(|(arrival, _)| *arrival);
        tokio::select! {
            len = from.recv(&mut buffer) => {
                let datagram = &buffer[..len?];
                direction.enter(run.load(Relaxed));
                let arrival = direction.arrival(Instant::now(), datagram.len());
                in_flight.extend(arrival.map(|arrival| (arrival, datagram.into())));
            }
            () = sleep_until(next_arrival.unwrap_or_else(Instant::now)), if next_arrival.is_some() => {
                while let Some((_, datagram)) = in_flight.pop_front_if(|(arrival, _)| *arrival <= Instant::now()) {
                    to.send(&datagram).await?;
                }
            }
        }
    }
}

struct Direction {
    loss: f64,
    seed: u64,
    run: u64,
    dice: fastrand::Rng,
    busy_until: Instant,
}

impl Direction {
    fn new(loss: f64, seed: u64) -> Self {
        Self {
            loss,
            seed,
            run: 0,
            dice: fastrand::Rng::with_seed(seed),
            busy_until: Instant::now(),
        }
    }

    fn enter(&mut self, run: u64) {
        if std::mem::replace(&mut self.run, run) != run {
            self.dice.seed(run << 32 | self.seed);
        }
    }

    /// When a datagram that enters now comes out, unless it is lost or finds the queue full.
    fn arrival(&mut self, now: Instant, len: usize) -> Option<Instant> {
        if self.dice.f64() < self.loss || self.busy_until > now + QUEUE {
            return None;
        }
        self.busy_until = self.busy_until.max(now) + BYTE_TIME * len as u32;
        Some(self.busy_until + ONE_WAY_DELAY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_spaced_delayed_and_cut_off_by_the_queue() {
        let (mut direction, now) = (Direction::new(0.0, 1), Instant::now());
        let arrivals: Vec<_> = (0..200)
            .filter_map(|_| direction.arrival(now, 1250))
            .collect();
        assert_eq!(arrivals.len(), 101);
        assert_eq!(arrivals[0] - now, Duration::from_micros(10_200));
        assert_eq!(arrivals[1] - arrivals[0], Duration::from_micros(200));
    }

    #[test]
    fn a_run_has_its_own_losses_whatever_came_before() {
        let losses = |direction: &mut Direction, run, count| {
            let lost = |_: &usize| {
                direction.enter(run);
                direction.arrival(Instant::now(), 0).is_none()
            };
            Vec::from_iter((0..count).filter(lost))
        };
        let [mut one, mut other] = [(); 2].map(|()| Direction::new(0.1, 1));
        let first = losses(&mut one, 1, 500);
        losses(&mut other, 1, 7);
        let second = losses(&mut one, 2, 500);
        assert_ne!(first, second);
        assert_eq!(losses(&mut other, 2, 500), second);
    }

    #[test]
    fn the_stated_share_is_lost() {
        let (mut direction, now) = (Direction::new(0.01, 1), Instant::now());
        let lost = (0..100_000).filter(|_| direction.arrival(now, 0).is_none());
        assert!((900..1100).contains(&lost.count()));
    }
}
