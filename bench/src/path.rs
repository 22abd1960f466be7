//! What lies between a client and its server: many addresses, a lossy link, a bottleneck or a flood.

use std::{
    collections::VecDeque,
    io::IoSliceMut,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    ops::Range,
    os::fd::AsRawFd,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use nix::{
    errno::Errno,
    sys::{
        socket::{ControlMessageOwned, MsgFlags, recvmsg, setsockopt, sockopt},
        time::TimeSpec,
    },
};
use quicpath_app::measure::{pairs::Bursts, stock};
use quicpath_ebpf::{QP_HANDSHAKE_BURST, QP_JUNK_BURST};
use quicpath_lab::{CLIENT_V4, Entered, Host, Junk, Lab, Profile, SERVER_V4};
use socket2::{Domain, Socket, Type};
use tokio::{
    net::UdpSocket,
    task::JoinSet,
    time::{Instant, sleep, sleep_until},
};

use crate::catalog::Path;

/// Where the client's sockets are, and whom they talk to.
pub(crate) struct Place {
    /// `None` outside the lab.
    host: Option<Host>,
    pub(crate) server: SocketAddr,
    pub(crate) is_scattered: bool,
}

/// What a path keeps from run to run.
pub(crate) enum Obstacle {
    None,
    Lossy(LossyLink),
    Bottleneck(Bottleneck),
}

impl Place {
    pub(crate) fn new(lab: Option<&Lab>, server: SocketAddr) -> Self {
        Self {
            host: lab.map(|lab| lab.client.clone()),
            server,
            is_scattered: false,
        }
    }

    pub(crate) fn take_path(
        &mut self,
        path: Path,
        lab: Option<&Lab>,
        profile: Profile,
    ) -> Result<Obstacle> {
        let lab = lab.context("this path is only in the lab");
        Ok(match path {
            Path::Direct => Obstacle::None,
            Path::Scattered => self.scatter(lab?).map(|()| Obstacle::None)?,
            Path::Lossy(loss) => Obstacle::Lossy(LossyLink::insert(self, loss)?),
            Path::Bottleneck => {
                let lab = lab?;
                self.host = Some(lab.add_far_host(profile)?);
                Obstacle::Bottleneck(Bottleneck::on(lab.client.clone())?)
            }
        })
    }

    /// Each client then dials an address of its own in 10.78.0.0/16, and the client's host turns
    /// that into its source. As many sockets would take gigabytes of quinn's buffers.
    fn scatter(&mut self, lab: &Lab) -> Result<()> {
        lab.server
            .run(&format!("ip route add 10.78.0.0/16 via {CLIENT_V4}"))?;
        lab.client.run(&format!(
            "ip route add 10.78.0.0/16 via {SERVER_V4}
             nft 'table ip scatter {{
                 chain leaving {{
                     type filter hook postrouting priority 0
                     ip daddr 10.78.0.0/16 ip saddr set ip daddr ip daddr set {SERVER_V4}
                 }}
                 chain arriving {{
                     type filter hook prerouting priority 0
                     ip daddr 10.78.0.0/16 ip saddr set ip daddr ip daddr set {CLIENT_V4}
                 }}
             }}'"
        ))?;
        self.is_scattered = true;
        Ok(())
    }

    pub(crate) fn server_for(&self, client: usize) -> SocketAddr {
        if !self.is_scattered {
            return self.server;
        }
        let [.., high, low] = client.to_be_bytes();
        ([10, 78, high, low], self.server.port()).into()
    }

    pub(crate) fn enter(&self) -> Result<Option<Entered>> {
        self.host.as_ref().map(Host::enter).transpose()
    }

    pub(crate) fn socket(&self) -> Result<std::net::UdpSocket> {
        let _there = self.enter()?;
        Ok(stock::towards(self.server)?)
    }
}

impl Obstacle {
    /// Both sides of a pair have had as many runs, and so get the same losses.
    pub(crate) fn start_run(&self) {
        if let Self::Lossy(link) = self {
            link.runs.fetch_add(1, Relaxed);
        }
    }

    /// What has passed a bottleneck since the last call.
    pub(crate) fn bursts(&mut self) -> Result<Option<Bursts>> {
        match self {
            Self::Bottleneck(bottleneck) => bottleneck.read().map(Some),
            _ => Ok(None),
        }
    }
}

/// 50 Mbit/s.
const BYTE_TIME: Duration = Duration::from_nanos(160);
const ONE_WAY_DELAY: Duration = Duration::from_millis(10);
const QUEUE: Duration = Duration::from_millis(20);

/// A long, slow and lossy link, as a relay beside the client, so that it needs no netem. It relays
/// for one socket until it is dropped. Each run has its own sequence of losses.
pub(crate) struct LossyLink {
    runs: Arc<AtomicU64>,
    _relay: JoinSet<Result<()>>,
}

impl LossyLink {
    /// Points `place` at the relay.
    fn insert(place: &mut Place, loss: f64) -> Result<Self> {
        let near = UdpSocket::from_std(place.socket()?)?;
        let far = UdpSocket::from_std(place.socket()?)?;
        let loopback: IpAddr = match place.server {
            SocketAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
            SocketAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
        };
        let entrance = SocketAddr::new(loopback, near.local_addr()?.port());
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

const QDISC: &str = "tbf rate 100mbit burst 5k limit 45k";
/// What the slow link takes for one full frame. Frames that come faster than this queue up.
const FRAME_TIME: Duration = Duration::from_micros(120);

const IPV4: u16 = 0x0800;
const SOURCE_ADDRESS: Range<usize> = 12..16;

/// A router with a slow link and a shallow queue, and what it sees of a server's bursts.
pub(crate) struct Bottleneck {
    router: Host,
    /// Holds a whole run's packets, so that nothing reads while the run lasts.
    capture: Socket,
    drops_seen: u64,
}

impl Bottleneck {
    fn on(router: Host) -> Result<Self> {
        router.run(&format!(
            "ethtool -K eth0 gro off; tc qdisc add dev eth1 root {QDISC}"
        ))?;
        let _there = router.enter()?;
        let protocol = i32::from(IPV4.to_be()).into();
        let capture = Socket::new(Domain::PACKET, Type::DGRAM, Some(protocol))?;
        setsockopt(&capture, sockopt::RcvBufForce, &(128 << 20))?;
        setsockopt(&capture, sockopt::ReceiveTimestampns, &true)?;
        Ok(Self {
            router,
            capture,
            drops_seen: 0,
        })
    }

    fn read(&mut self) -> Result<Bursts> {
        let qdisc = self
            .router
            .json("tc -json -statistics qdisc show dev eth1")?;
        let drops = qdisc[0]["drops"].as_u64().context("tc shows no drops")?;
        let lost = drops - std::mem::replace(&mut self.drops_seen, drops);
        let arrivals = self.arrivals()?;
        let [typical, largest] = burst_sizes(&arrivals);
        Ok(Bursts {
            typical,
            largest,
            loss: lost as f64 / arrivals.len().max(1) as f64,
        })
    }

    fn arrivals(&self) -> Result<Vec<Duration>> {
        let (mut arrivals, mut control) = (Vec::new(), nix::cmsg_space!(TimeSpec));
        loop {
            let mut header = [0; 20];
            let buffers = &mut [IoSliceMut::new(&mut header)];
            let received = recvmsg::<()>(
                self.capture.as_raw_fd(),
                buffers,
                Some(&mut control),
                MsgFlags::MSG_DONTWAIT,
            );
            let timestamp = match received {
                Err(Errno::EAGAIN) => return Ok(arrivals),
                received => received?.cmsgs()?.next(),
            };
            if let Some(ControlMessageOwned::ScmTimestampns(time)) = timestamp
                && header[SOURCE_ADDRESS] == SERVER_V4.octets()
            {
                arrivals.push(time.into());
            }
        }
    }
}

/// The size of the burst that the median frame is in, and of the largest.
fn burst_sizes(arrivals: &[Duration]) -> [usize; 2] {
    let bursts = arrivals.chunk_by(|earlier, later| later.saturating_sub(*earlier) < FRAME_TIME);
    let mut by_frame: Vec<usize> = bursts
        .flat_map(|burst| vec![burst.len(); burst.len()])
        .collect();
    by_frame.sort_unstable();
    [by_frame.get(by_frame.len() / 2), by_frame.last()].map(|size| size.copied().unwrap_or(0))
}

/// Each kind of junk has a budget of its own, and is more than a sixteenth of the flood.
const WHOLE_BURST: u64 = 16 * QP_HANDSHAKE_BURST as u64;
/// For the credit that builds up while the other servers have their turn.
const TOP_UP: u64 = 4 * QP_JUNK_BURST as u64;
const SLICE: Duration = Duration::from_millis(50);
const LONGEST: Duration = Duration::from_secs(60);

/// Junk at a server for the length of a run, with its allowance for it used up.
pub(crate) struct Flood {
    port: u16,
    /// New for each wave, since an Initial that comes again passes for a real client's.
    seed: u64,
}

/// Sends until it is dropped.
pub(crate) struct Wave {
    junk: Junk,
    start: Instant,
}

impl Flood {
    pub(crate) fn new(port: u16) -> Self {
        Self { port, seed: 0 }
    }

    pub(crate) async fn spend_burst(&mut self, lab: &Lab) -> Result<()> {
        self.send(lab, WHOLE_BURST).await
    }

    /// The top-up is a wave apart, because it has the core to itself and would inflate the rate.
    pub(crate) async fn start(&mut self, lab: &Lab) -> Result<Wave> {
        self.send(lab, TOP_UP).await?;
        self.wave(lab)
    }

    async fn send(&mut self, lab: &Lab, datagrams: u64) -> Result<()> {
        let (start, mut sent) = (Instant::now(), 0);
        while sent < datagrams {
            ensure!(
                start.elapsed() < LONGEST,
                "only {sent} of {datagrams} junk datagrams went out; is the client's core busy?"
            );
            let wave = self.wave(lab)?;
            sleep(SLICE).await;
            sent += wave.junk.stop()?;
        }
        Ok(())
    }

    fn wave(&mut self, lab: &Lab) -> Result<Wave> {
        self.seed += 1;
        Ok(Wave {
            junk: Junk::start(lab, self.port, self.seed, LONGEST)?,
            start: Instant::now(),
        })
    }
}

impl Wave {
    /// Ends it, and returns its datagrams a second.
    pub(crate) fn rate(self) -> Result<f64> {
        let elapsed = self.start.elapsed();
        Ok(self.junk.stop()? as f64 / elapsed.as_secs_f64())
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

    #[test]
    fn a_gap_of_a_frame_time_ends_a_burst() {
        let arrivals = [0, 120, 500, 619, 900, 901, 902].map(Duration::from_micros);
        assert_eq!(burst_sizes(&arrivals), [2, 3]);
    }
}
