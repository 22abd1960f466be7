//! Frame ownership against a model: two lanes share a queue's UMEM, and take random steps on real
//! sockets. A frame is known by its address, so the model says which one each step must see.

mod habits;
mod senders;

use std::{
    collections::{BTreeSet, VecDeque},
    net::{SocketAddr, UdpSocket},
    ops::Range,
    sync::Arc,
    task::{Context, Waker},
    thread,
    time::{Duration, Instant},
};

use etherparse::PacketBuilder;
use fastrand::Rng;
use quicpath_lab::{CLIENT_MAC, CLIENT_V4, Lab, Profile, SERVER_MAC, SERVER_V4};

use super::{
    fast_path::{FastPath, Started},
    frames::Frames,
    layout::RX_BATCH,
    queue::Queue,
    rings::{RxRing, TxRing},
};
use crate::packet::{
    cid::{CidCodec, tests::short_packet},
    counters::LaneCounters,
    datagram::{Backlog, FrameSink},
    headers::parse,
    lease::Asker,
    topology::{Listener, Topology},
};

const LANES: u32 = 2;
const FRAME_SIZE: usize = 2048;
const PORT: u16 = 4433;
/// Less than an RX ring holds, so that nothing is dropped.
const MOST_UNREAD: usize = 2000;
const PATIENCE: Duration = Duration::from_secs(60);

/// A frame's number, and the UDP payload in it.
type Filled = (usize, Vec<u8>);

/// One lane's rings, and the frames that the model gives it.
struct Lane {
    rx: RxRing,
    tx: TxRing,
    id: Vec<u8>,
    unread: VecDeque<Filled>,
    /// Those that are neither written nor on the ring are spare, or on their way back.
    quota: Range<usize>,
    written: Vec<Filled>,
    on_tx_ring: Vec<Filled>,
}

struct World {
    rng: Rng,
    lanes: Vec<Lane>,
    queue: Arc<Queue>,
    fill_ring: VecDeque<usize>,
    client: UdpSocket,
    counters: LaneCounters,
    received: usize,
    sent: usize,
}

struct Sink {
    room: usize,
    taken: Vec<Filled>,
}

impl FrameSink for Sink {
    fn room(&self) -> usize {
        self.room - self.taken.len()
    }

    fn push(&mut self, frame: &[u8]) {
        self.taken.push(filled(frame));
    }
}

fn number(frame: &[u8]) -> usize {
    frame.as_ptr().addr() / FRAME_SIZE
}

fn numbers(frames: &Frames) -> Vec<usize> {
    frames.contents(0).map(number).collect()
}

fn filled(frame: &[u8]) -> Filled {
    (number(frame), parse(frame).unwrap().payload.into())
}

fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "never happened: {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

fn gauge(queue: &Queue, name: &str) -> usize {
    queue.gauges().read().get(name).unwrap() as usize
}

fn attach(lab: &Lab, codec: &CidCodec) -> Started {
    let _there = lab.server.enter().unwrap();
    let address = SocketAddr::from((SERVER_V4, PORT));
    let topology = Topology {
        listeners: 1,
        workers: LANES,
        ..Topology::default()
    };
    FastPath::for_test(
        topology,
        &[Listener::new(address, &[address])],
        codec,
        PATIENCE,
    )
}

impl World {
    fn new(lab: &Lab, started: &Started, codec: &CidCodec, seed: u64) -> Self {
        let counters = LaneCounters::default();
        let lanes = (0..).zip(&started.mailboxes).map(|(lane, mailbox)| {
            let mut rings = mailbox.take(Waker::noop()).0.pop().unwrap();
            let mut tx = rings.tx.unwrap();
            assert!(tx.reserve(tx.quota as usize, &counters));
            let first = numbers(&tx.spare).into_iter().min().unwrap();
            Lane {
                rx: rings.rx.pop().unwrap(),
                id: codec.issue(lane).into(),
                unread: VecDeque::new(),
                quota: first..first + tx.spare(),
                written: Vec::new(),
                on_tx_ring: Vec::new(),
                tx,
            }
        });
        let lanes: Vec<Lane> = lanes.collect();
        assert_eq!(lanes[0].quota.end, lanes[1].quota.start);
        let (queue, first_rx) = (lanes[0].tx.queue.clone(), lanes[1].quota.end);

        let _there = lab.client.enter().unwrap();
        let client = UdpSocket::bind((CLIENT_V4, PORT)).unwrap();
        client.set_read_timeout(Some(PATIENCE)).unwrap();
        rustix::net::sockopt::set_socket_recv_buffer_size_force(&client, 16 << 20).unwrap();
        let (peer, local) = ((CLIENT_V4, PORT).into(), (SERVER_V4, PORT).into());
        let steering = &started.fast_path.steering;
        assert!(steering.add_flow(peer, local, Asker::worker(0, 0)));
        // Without a socket there, the server answers with ICMP, which an unconnected client ignores.
        client.send_to(&[0; 30], local).unwrap();
        eventually("a lease", || steering.force_lease(peer, local));
        Self {
            rng: Rng::with_seed(seed),
            fill_ring: (first_rx..first_rx + gauge(&queue, "rx_frames")).collect(),
            lanes,
            queue,
            client,
            counters,
            received: 0,
            sent: 0,
        }
    }

    fn step(&mut self) {
        let lane = self.rng.usize(..self.lanes.len());
        match self.rng.u8(..12) {
            0..4 => self.arrive(lane),
            4..6 => self.receive(lane),
            6..9 => self.write(lane),
            9 => self.transmit(lane),
            10 => self.complete(lane, 0),
            _ => self.flush(lane),
        }
        self.check();
    }

    fn payload(&mut self) -> Vec<u8> {
        let mut payload = vec![0; self.rng.usize(8..200)];
        self.rng.fill(&mut payload);
        payload
    }

    fn arrive(&mut self, lane: usize) {
        let room = MOST_UNREAD - self.lanes[lane].unread.len();
        for _ in 0..self.rng.usize(1..64).min(room) {
            let payload = [short_packet(&self.lanes[lane].id), self.payload()].concat();
            self.client.send_to(&payload, (SERVER_V4, PORT)).unwrap();
            let frame = self.fill_ring.pop_front().unwrap();
            self.lanes[lane].unread.push_back((frame, payload));
        }
    }

    fn receive(&mut self, lane: usize) {
        let (lane, room) = (&mut self.lanes[lane], self.rng.usize(1..300));
        let mut sink = Sink {
            room,
            taken: Vec::new(),
        };
        let mut cx = Context::from_waker(Waker::noop());
        lane.rx.poll_receive(&mut cx, &mut sink).unwrap();
        let count = lane.unread.len().min(room).min(RX_BATCH as usize);
        assert_eq!(sink.taken, Vec::from_iter(lane.unread.drain(..count)));
        (self.fill_ring).extend(sink.taken.iter().map(|(frame, _)| frame));
        self.received += count;
    }

    /// Now and then it asks for more frames than there are, or for too long a one.
    fn write(&mut self, lane: usize) {
        let most = if self.rng.u8(..20) == 0 { 1500 } else { 40 };
        for _ in 0..self.rng.usize(1..most) {
            let (payload, mut bytes) = (self.payload(), Vec::new());
            PacketBuilder::ethernet2(SERVER_MAC, CLIENT_MAC)
                .ipv4(SERVER_V4.octets(), CLIENT_V4.octets(), 64)
                .udp(PORT, PORT)
                .write(&mut bytes, &payload)
                .unwrap();
            let Lane { tx, written, .. } = &mut self.lanes[lane];
            let has_spare = tx.spare() > 0;
            if self.rng.u8(..50) == 0 {
                assert!(!tx.write(FRAME_SIZE, |_| panic!("it does not fit")));
            }
            let is_written = tx.write(bytes.len(), |frame| {
                frame.copy_from_slice(&bytes);
                written.push((number(frame), payload));
            });
            assert_eq!(is_written, has_spare);
        }
    }

    /// Without a kick, so that the frames stay on the ring as under a slow driver.
    fn transmit(&mut self, index: usize) {
        let lane = &mut self.lanes[index];
        let count = lane.tx.ring.transmit(&mut lane.tx.written);
        assert_eq!(count, lane.written.len());
        lane.on_tx_ring.append(&mut lane.written);
        self.complete(index, count);
    }

    fn complete(&mut self, lane: usize, transmitted: usize) {
        let tx = &mut self.lanes[lane].tx;
        self.queue.reclaim(tx.sender, transmitted, &mut tx.spare);
    }

    fn flush(&mut self, lane: usize) {
        let (lane, mut buffer) = (&mut self.lanes[lane], [0; FRAME_SIZE]);
        eventually("an empty TX ring", || {
            lane.tx.flush(&self.counters) == Backlog::Empty
        });
        for (_, payload) in lane.on_tx_ring.drain(..).chain(lane.written.drain(..)) {
            let len = self.client.recv(&mut buffer).unwrap();
            assert_eq!(buffer[..len], payload);
            self.sent += 1;
        }
    }

    fn check(&mut self) {
        let on_tx_rings: usize = self.lanes.iter().map(|lane| lane.on_tx_ring.len()).sum();
        eventually("gauges that agree with the model", || {
            gauge(&self.queue, "rx_frames_in_fill_ring") == self.fill_ring.len()
                && gauge(&self.queue, "tx_frames_in_flight") == on_tx_rings
        });
        for lane in &mut self.lanes {
            assert!(
                lane.tx
                    .written
                    .contents(0)
                    .map(filled)
                    .eq(lane.written.clone())
            );
            let unsent = lane.written.iter().chain(&lane.on_tx_ring);
            assert_eq!(lane.tx.unsent() as usize, unsent.clone().count());
            let mut owned = BTreeSet::new();
            for frame in unsent
                .map(|(frame, _)| *frame)
                .chain(numbers(&lane.tx.spare))
            {
                assert!(lane.quota.contains(&frame), "another owner's frame");
                assert!(owned.insert(frame), "a frame with two owners");
            }
        }
    }

    fn expect_every_frame_back(&mut self) {
        for lane in 0..self.lanes.len() {
            while !self.lanes[lane].unread.is_empty() {
                self.receive(lane);
            }
            self.flush(lane);
            self.check();
            self.complete(lane, 0);
            let spare = BTreeSet::from_iter(numbers(&self.lanes[lane].tx.spare));
            assert!(spare.into_iter().eq(self.lanes[lane].quota.clone()));
        }
        assert_eq!(self.fill_ring.len(), gauge(&self.queue, "rx_frames"));
    }
}

fn walk(seed: u64, steps: usize) -> World {
    println!("seed {seed}");
    let (lab, codec) = (Lab::new(Profile::Veth).unwrap(), CidCodec::random(1, LANES));
    let fast_path = attach(&lab, &codec);
    let mut world = World::new(&lab, &fast_path, &codec, seed);
    for _ in 0..steps {
        world.step();
    }
    world.expect_every_frame_back();
    world
}

#[test]
fn every_frame_has_one_owner_and_none_is_lost() {
    for seed in 1..=3 {
        let world = walk(seed, 3000);
        // Frames have come round again, in the order in which they were given back.
        assert!(world.received > 3 * gauge(&world.queue, "rx_frames"));
        assert!(world.sent > 3 * gauge(&world.queue, "tx_frames"));
    }
}

/// For `cargo xtask memcheck`.
#[test]
fn a_short_walk_takes_frames_both_ways() {
    let world = walk(0, 150);
    assert!(world.received > 0 && world.sent > 0);
}
