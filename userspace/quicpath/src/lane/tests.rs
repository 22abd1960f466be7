//! Drives a lane on each back end, with no QUIC stack and no async runtime: an echo server.

use std::{
    io::{self, IoSliceMut},
    net::{SocketAddr, UdpSocket},
    num::NonZeroU64,
    sync::Arc,
    task::Context,
    thread,
    time::{Duration, Instant},
};

use quicpath_lab::{CLIENT_V4, Lab, Profile, SERVER_V4};

use super::{
    Lane, Refusal,
    pacing::Pacing,
    parts::LaneParts,
    router::{FastPathParts, Tx},
};
use crate::{
    host::{memory::raise_buffers, sys},
    io::{
        epoll::Epoll,
        udp::{
            bind::prepare_for_reports,
            socket::IdleSocket,
            uring::{
                driver::IdleUring,
                probe::{UringFeatures, UringOptions},
            },
        },
        xsk::fast_path::FastPath,
    },
    packet::{
        cid::{CidCodec, tests::short_packet},
        counters::LaneCounters,
        datagram::{RecvMeta, Sink, Transmit},
        lease::Asker,
        topology::{Listener, Topology},
    },
};

const PORT: u16 = 4433;
const ROUNDS: u8 = 100;
const SLOTS: usize = 8;

/// A stack's receive buffers, as simple as they can be.
#[derive(Default)]
struct Received(Vec<(RecvMeta, Vec<u8>)>);

impl Sink for Received {
    fn room(&self) -> usize {
        SLOTS - self.0.len()
    }

    fn push(&mut self, meta: RecvMeta, payload: &[u8]) {
        self.0.push((meta, payload.into()));
    }

    fn lend(
        &mut self,
        fill: impl FnOnce(&mut [IoSliceMut<'_>], &mut [RecvMeta]) -> io::Result<usize>,
    ) -> io::Result<()> {
        let mut storage = vec![vec![0; 1 << 16]; self.room()];
        let mut buffers = Vec::from_iter(storage.iter_mut().map(|buffer| IoSliceMut::new(buffer)));
        let mut metas = vec![RecvMeta::default(); buffers.len()];
        let filled = fill(&mut buffers, &mut metas)?;
        for (meta, buffer) in metas[..filled].iter().zip(&buffers) {
            self.push(*meta, &buffer[..meta.len]);
        }
        Ok(())
    }
}

/// All that a driver of a lane has to do. Returns when it has echoed this many datagrams.
fn echo(lane: &mut Lane, epoll: &Epoll, mut datagrams: u64) {
    let waker = epoll.waker();
    let cx = &mut Context::from_waker(&waker);
    loop {
        let (now, mut received) = (Instant::now(), Received::default());
        lane.receive(cx, now, &mut received).unwrap();
        for (meta, batch) in &received.0 {
            let train = Transmit {
                destination: meta.source,
                source: meta.destination,
                ecn: meta.ecn,
                contents: batch,
                segment_size: Some(meta.stride),
            };
            lane.send(now, &train).unwrap();
            datagrams -= meta.datagram_count();
        }
        let flushed = lane.flush(cx, now).unwrap();
        if datagrams == 0 && flushed.retry_at.is_none() {
            return;
        }
        if received.0.is_empty() {
            epoll.sleep(flushed.retry_at);
        }
    }
}

fn datagram(destination: SocketAddr, contents: &[u8]) -> Transmit<'_> {
    Transmit {
        destination,
        source: None,
        ecn: None,
        contents,
        segment_size: None,
    }
}

/// A plain kernel socket.
fn parts(lab: &Lab) -> LaneParts {
    let _there = lab.server.enter().unwrap();
    LaneParts {
        socket: IdleSocket::new(UdpSocket::bind((SERVER_V4, PORT)).unwrap(), None).unwrap(),
        fast_path: None,
        admission: None,
        pacing: Pacing {
            max_burst: 64,
            max_rate: None,
        },
        capture: None,
        steering: None,
        counters: Arc::default(),
        progress: Default::default(),
        companion: None,
    }
}

fn client(lab: &Lab) -> UdpSocket {
    let _there = lab.client.enter().unwrap();
    let client = UdpSocket::bind((CLIENT_V4, 0)).unwrap();
    client.connect((SERVER_V4, PORT)).unwrap();
    client
        .set_read_timeout(Some(Duration::from_secs(60)))
        .unwrap();
    client
}

/// Has a client send datagrams that start with `head`, and checks each echo.
fn expect_echoes(lab: &Lab, parts: LaneParts, head: &[u8]) -> Arc<LaneCounters> {
    let (epoll, counters, client) = (Epoll::new(), parts.counters.clone(), client(lab));
    let mut lane = Lane::open(parts, epoll.clone(), Instant::now()).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            for round in 0..ROUNDS {
                let (datagram, mut reply) = (
                    [head, &vec![round; 10 * usize::from(round) + 1]].concat(),
                    [0; 1500],
                );
                client.send(&datagram).unwrap();
                let len = client.recv(&mut reply).unwrap();
                assert_eq!(reply[..len], datagram);
                // So that the lane has to sleep, and a run has the time to end.
                thread::sleep(Duration::from_millis(2));
            }
        });
        echo(&mut lane, &epoll, ROUNDS.into());
    });
    counters
}

#[test]
fn a_lane_echoes_on_a_kernel_socket() {
    let lab = Lab::new(Profile::Veth).unwrap();
    let counters = expect_echoes(&lab, parts(&lab), &[]);
    assert_eq!(
        [counters.rx_socket.get(), counters.tx_socket.get()],
        [u64::from(ROUNDS); 2]
    );
    assert_eq!(counters.uring_enters.get(), 0);
}

fn parts_with_uring(lab: &Lab) -> LaneParts {
    let mut parts = parts(lab);
    let udp = parts.socket.udp.try_clone().unwrap();
    let features = UringFeatures::probe(UringOptions::default(), &Default::default()).unwrap();
    let uring = IdleUring::new(&udp, features).unwrap();
    parts.socket = IdleSocket::new(udp, Some(uring)).unwrap();
    parts
}

#[test]
fn order_holds_as_long_batches_take_recvmmsg_and_short_ones_io_uring_again() {
    let (lab, epoll, mut rng) = (
        Lab::new(Profile::Veth).unwrap(),
        Epoll::new(),
        fastrand::Rng::with_seed(7),
    );
    let (parts, client, waker) = (parts_with_uring(&lab), client(&lab), epoll.waker());
    raise_buffers(&parts.socket.udp).unwrap();
    sys::set_option(&client, libc::SOL_UDP, libc::UDP_SEGMENT, [1000]).unwrap();
    let (counters, cx) = (parts.counters.clone(), &mut Context::from_waker(&waker));
    let mut lane = Lane::open(parts, epoll.clone(), Instant::now()).unwrap();
    let (mut sent, mut received) = (0u16, 0u16);
    for round in 0..600 {
        for _ in 0..rng.usize(1..50) {
            let datagrams = if round % 100 < 3 { rng.u16(1..20) } else { 1 };
            let train =
                (sent..sent + datagrams).flat_map(|number| number.to_be_bytes().repeat(500));
            client.send(&Vec::from_iter(train)).unwrap();
            sent += datagrams;
        }
        while received < sent {
            let (now, mut batches) = (Instant::now(), Received::default());
            lane.receive(cx, now, &mut batches).unwrap();
            for datagram in batches.0.iter().flat_map(|(_, batch)| batch.chunks(1000)) {
                assert_eq!(datagram[..2], received.to_be_bytes());
                received += 1;
            }
            let Some((meta, _)) = batches.0.first() else {
                epoll.sleep(None);
                continue;
            };
            // Two trains enter the ring, which also runs its receive.
            for len in (1..=2).filter(|_| rng.bool()) {
                lane.send(now, &datagram(meta.source, &[0; 2][..len]))
                    .unwrap();
            }
            lane.flush(cx, now).unwrap();
        }
    }
    assert!(counters.uring_receives_armed.get() > 6);
}

#[test]
fn a_lane_echoes_on_io_uring() {
    let lab = Lab::new(Profile::Veth).unwrap();
    let counters = expect_echoes(&lab, parts_with_uring(&lab), &[]);
    assert_eq!(
        [counters.rx_socket.get(), counters.tx_socket.get()],
        [u64::from(ROUNDS); 2]
    );
    assert!(counters.uring_enters.get() > 0);
}

#[test]
fn a_lane_echoes_on_af_xdp() {
    let (lab, codec) = (Lab::new(Profile::Veth).unwrap(), CidCodec::random(1, 1));
    let _there = lab.server.enter().unwrap();
    let mut parts = parts(&lab);
    let topology = Topology {
        listeners: 1,
        workers: 1,
        ..Topology::default()
    };
    let listeners = [Listener::new(parts.socket.local_addr, &[])];
    let mut xdp = FastPath::for_test(topology, &listeners, &codec, Duration::from_millis(100));
    xdp.run().unwrap();
    prepare_for_reports(&parts.socket.udp).unwrap();
    (xdp.fast_path.steering.attach_filter(&[&parts.socket.udp])).unwrap();
    let (mailbox, asker) = (xdp.mailboxes[0].clone(), Asker::worker(0, 0));
    parts.fast_path = Some(FastPathParts::new(
        &xdp.fast_path,
        mailbox,
        asker,
        Some(codec),
        Tx::Xdp,
    ));
    let counters = expect_echoes(&lab, parts, &short_packet(&codec.issue(0)));
    // The first take the socket, until the flow has its leases.
    let LaneCounters {
        rx_xsk,
        rx_socket,
        tx_ring,
        tx_socket,
        ..
    } = &*counters;
    for (fast, slow) in [(rx_xsk, rx_socket), (tx_ring, tx_socket)] {
        assert!(fast.get() > 0 && slow.get() >= 8);
        assert_eq!(fast.get() + slow.get(), u64::from(ROUNDS));
    }
}

#[test]
fn a_rate_ceiling_goes_by_the_callers_time_alone() {
    let lab = Lab::new(Profile::Veth).unwrap();
    let mut parts = parts(&lab);
    // A thousand bytes an hour, near enough.
    parts.pacing.max_rate = NonZeroU64::new(2);
    let datagram = datagram((CLIENT_V4, 9).into(), &[0; 1000]);
    let start = Instant::now();
    let mut lane = Lane::open(parts, Epoll::new(), start).unwrap();

    lane.send(start, &datagram).unwrap();
    let Err(Refusal::OverRate(wait)) = lane.send(start, &datagram) else {
        panic!("the ceiling does not hold");
    };
    assert!((3999..=4000).contains(&wait.as_secs()));
    assert!(lane.send(start + wait / 2, &datagram).is_err());
    // The refused ones have cost nothing.
    lane.send(start + Duration::from_secs(4000), &datagram)
        .unwrap();
}
