//! One seeded script of streams runs on quinn and on the direct engine, over a bad path and with
//! futures that are dropped unfinished. Both ends must see the same on both.
//!
//! Each half of each stream has a task of its own and no time-out, so a lost wake-up is a hang.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hasher},
    net::SocketAddr,
    pin::pin,
    task::{Context, Poll, Waker},
    time::Duration,
};

use bytes::Bytes;
use fastrand::Rng;
use quicpath_app::engine::{self, Connection, Incoming, RecvStream, SendStream};
use quicpath_lab::Host;
use quinn::{ReadError, VarInt, WriteError};
use tokio::task::{JoinSet, spawn_local};

use super::*;

const STREAMS: u64 = 60;
/// `QUICPATH_TEST_SEEDS` asks for more.
const SEEDS: u64 = 3;

/// What becomes of one direction of a stream.
#[derive(Debug, Clone, Copy)]
enum Fate {
    Finished,
    /// It is finished by being dropped.
    Dropped,
    Reset,
    /// The reader stops it, while the writer goes on and on.
    Stopped,
}

/// What each task saw, by the stream's number and the task's role.
type Transcript = BTreeMap<(u64, &'static str), String>;

/// Both ends derive the same plan for a direction from its seed.
struct Plan {
    fate: Fate,
    len: usize,
    code: VarInt,
    rng: Rng,
}

impl Plan {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let fates = [
            Fate::Finished,
            Fate::Finished,
            Fate::Dropped,
            Fate::Reset,
            Fate::Stopped,
        ];
        let longest = 1 << rng.u32(..17);
        Self {
            fate: rng.choice(fates).unwrap(),
            len: rng.usize(..longest),
            code: rng.u32(1..).into(),
            rng,
        }
    }
}

/// Now and then it first starts a future with a waker that wakes nobody, and drops that future.
macro_rules! after_false_starts {
    ($rng:expr, $future:expr) => {
        loop {
            if $rng.bool() {
                break $future.await;
            }
            if let Poll::Ready(done) = pin!($future).poll(&mut Context::from_waker(Waker::noop())) {
                break done;
            }
            if $rng.bool() {
                tokio::task::yield_now().await;
            }
        }
    };
}

async fn write(mut stream: impl SendStream, mut plan: Plan) -> String {
    let mut left = [Bytes::from(random_bytes(plan.len))];
    loop {
        if left[0].is_empty() {
            match plan.fate {
                Fate::Finished => return format!("{:?}", stream.finish()),
                Fate::Dropped => return "dropped".into(),
                Fate::Reset => return format!("{:?}", stream.reset(plan.code)),
                Fate::Stopped => left[0] = vec![0; 5000].into(),
            }
        }
        let stopped = stream.stopped();
        let written = tokio::select! {
            biased;
            written = async { after_false_starts!(plan.rng, stream.write_chunks(&mut left)) } => written,
            // quinn does not tell a writer of this while the connection's window is full.
            code = stopped, if matches!(plan.fate, Fate::Stopped) => {
                Err(WriteError::Stopped(code.unwrap().unwrap()))
            }
        };
        if let Err(error) = written {
            assert_eq!(error, WriteError::Stopped(plan.code));
            return error.to_string();
        }
    }
}

async fn read(mut stream: impl RecvStream, mut plan: Plan) -> String {
    let mut received = Vec::new();
    loop {
        if matches!(plan.fate, Fate::Stopped) && received.len() >= plan.len {
            return format!("{:?}", stream.stop(plan.code));
        }
        let most = 1 << plan.rng.u32(4..16);
        match after_false_starts!(plan.rng, stream.read_chunk(most, true)) {
            Ok(Some(chunk)) => received.extend(chunk.bytes),
            Ok(None) => break,
            Err(error) => {
                assert_eq!(error, ReadError::Reset(plan.code));
                return error.to_string();
            }
        }
    }
    assert!(received == random_bytes(plan.len), "the bytes differ");
    let mut digest = DefaultHasher::new();
    digest.write(&received);
    format!("{} bytes, {:x}", received.len(), digest.finish())
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Client,
    Server,
}

async fn play(quic: &impl Connection, side: Side, seed: u64) -> Transcript {
    let (mut tasks, mut rng) = (JoinSet::new(), Rng::with_seed(seed));
    for number in 0..STREAMS {
        let opened = match side {
            Side::Client => after_false_starts!(rng, quic.open_bi()),
            Side::Server => after_false_starts!(rng, quic.accept_bi()),
        };
        let (send, receive) = opened.unwrap();
        let [up, down] = [0, 1].map(|direction| Plan::new(seed << 32 | number << 1 | direction));
        let (written, to_read) = if side == Side::Client {
            (up, down)
        } else {
            (down, up)
        };
        tasks.spawn_local(async move { ((number, "wrote"), write(send, written).await) });
        tasks.spawn_local(async move { ((number, "read"), read(receive, to_read).await) });
    }
    tasks.join_all().await.into_iter().collect()
}

/// So small that every kind of credit runs out again and again.
fn tight_limits() -> TransportConfig {
    let mut transport = TransportConfig::default();
    transport
        .max_concurrent_bidi_streams(6u32.into())
        .stream_receive_window(6000u32.into())
        .receive_window(20_000u32.into())
        .send_window(15_000);
    transport
}

fn tight_server() -> ServerConfig {
    let mut config = server_config();
    config.transport_config(tight_limits().into());
    config
}

async fn run(
    client: impl engine::Endpoint,
    server: impl engine::Endpoint,
    path: SocketAddr,
    seed: u64,
) -> [Transcript; 2] {
    let dialling = client.connect_with(client_config(&[ALPN], tight_limits()), path, "localhost");
    let dial = async {
        let quic = dialling.unwrap().await.unwrap();
        (play(&quic, Side::Client, seed).await, quic)
    };
    let answer = async {
        let quic = server
            .accept()
            .await
            .unwrap()
            .accept()
            .unwrap()
            .await
            .unwrap();
        (play(&quic, Side::Server, seed).await, quic)
    };
    let ((theirs, _open), (ours, quic)) = soon(async { tokio::join!(dial, answer) }).await;
    assert!(quic.stats().path.lost_packets > 0, "the path lost nothing");
    [theirs, ours]
}

#[tokio::test(flavor = "local")]
async fn both_engines_see_the_same_under_loss_reordering_and_cancelled_futures() {
    let seeds = std::env::var("QUICPATH_TEST_SEEDS").map_or(SEEDS, |count| count.parse().unwrap());
    for seed in 0..seeds {
        println!("seed {seed}");
        let backend = [Backend::Xdp, Backend::Uring, Backend::Udp][seed as usize % 3];
        let direct_server = |lab| server(lab, xdp().backend(backend), tight_server());
        let quinn_server = |lab: &Lab| {
            let _there = lab.server.enter().unwrap();
            quinn::Endpoint::server(tight_server(), V4).unwrap()
        };
        let labs = [(); 4].map(|()| lab());
        let [a, b, c, d] = labs
            .each_ref()
            .map(|lab| unreliable_path(&lab.client, V4, seed));
        let quinn_client = |lab: &Lab| Client::on(&lab.client).0;
        let (expected, as_server, as_client, as_both) = tokio::join!(
            run(quinn_client(&labs[0]), quinn_server(&labs[0]), a, seed),
            run(quinn_client(&labs[1]), direct_server(&labs[1]), b, seed),
            run(client(&labs[2]), quinn_server(&labs[2]), c, seed),
            run(client(&labs[3]), direct_server(&labs[3]), d, seed),
        );
        assert_eq!([&as_server, &as_client, &as_both], [&expected; 3]);
    }
}

/// A held datagram leaves after this long, unless others overtake it sooner.
const LONGEST_HOLD: Duration = Duration::from_millis(5);

/// Returns an address on `host` whose path to `server` loses, repeats and reorders datagrams both
/// ways, as the seed decides. It lasts as long as the runtime.
fn unreliable_path(host: &Host, server: SocketAddr, seed: u64) -> SocketAddr {
    let mut ends = [
        Raw::plain(host, "127.0.0.1:0"),
        Raw::plain(host, "0.0.0.0:0"),
    ];
    let address = ends[0].socket.local_addr().unwrap();
    spawn_local(async move {
        let (mut rng, mut client, mut held) = (Rng::with_seed(seed), address, Vec::new());
        loop {
            let [front, back] = &mut ends;
            let arrival = tokio::select! {
                request = front.receive() => {
                    client = request.peer;
                    Some((1, Datagram::to(server, request.payload)))
                }
                reply = back.receive() => Some((0, Datagram::to(client, reply.payload))),
                () = tokio::time::sleep(LONGEST_HOLD), if !held.is_empty() => None,
            };
            let leaving = match (arrival, rng.u8(..100)) {
                (None, _) => std::mem::take(&mut held),
                (Some(_), 0..3) => Vec::new(),
                (Some(arrival), 3..5) => vec![arrival.clone(), arrival],
                (Some(arrival), 5..10) => {
                    held.push(arrival);
                    Vec::new()
                }
                (Some(arrival), _) => [arrival].into_iter().chain(held.pop()).collect(),
            };
            for (end, datagram) in leaving {
                ends[end].send(&datagram).await;
            }
        }
    });
    address
}
