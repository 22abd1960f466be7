//! Runs every branch of the socket filter, with real datagrams over loopback.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use quicpath_ebpf::QP_HANDSHAKE_BURST;
use quicpath_lab::Host;

use super::fixtures::observe;
use crate::{
    bpf::{
        filter::{Losses, replace_filter},
        rules::Rules,
        steering::Steering,
    },
    fallback::Fallbacks,
    host::{
        cpus::{allowed_cpus, pin_to},
        sys,
    },
    packet::{
        cid::{
            CidCodec,
            tests::{long_packet, short_packet},
        },
        topology::Topology,
    },
};

const BATCH: usize = 32;

/// A dual-stack socket with stingy budgets.
struct Filtered {
    steering: Arc<Steering>,
    codec: CidCodec,
    server: Arc<UdpSocket>,
    host: Host,
}

impl Filtered {
    fn new() -> Self {
        let (host, codec) = (Host::new().unwrap(), CidCodec::random(1, 1));
        let _there = host.enter().unwrap();
        let topology = Topology {
            listeners: 1,
            workers: 1,
            ..Topology::default()
        };
        let steering = Arc::new(Steering::load(topology, &codec).unwrap());
        // Each CPU has its own memory of flows.
        pin_to(&allowed_cpus().unwrap()[..1]).unwrap();
        steering.stop_refilling_budgets();
        let server = Arc::new(UdpSocket::bind("[::]:4433").unwrap());
        server.set_nonblocking(true).unwrap();
        sys::set_option(&server, libc::SOL_UDP, libc::UDP_GRO, [1]).unwrap();
        put_filter(Some(&steering), &server);
        Self {
            steering,
            codec,
            server,
            host,
        }
    }

    fn client(&self, ip: impl Into<IpAddr>) -> UdpSocket {
        let (_there, ip) = (self.host.enter().unwrap(), ip.into());
        let client = UdpSocket::bind((ip, 0)).unwrap();
        client.connect((ip, 4433)).unwrap();
        client
    }

    fn stranger(&self, host: u8) -> UdpSocket {
        self.client([127, 0, 1, host])
    }

    /// Sends one batch, and checks that all of it or nothing arrives, as its counter says.
    fn outcome(&self, client: &UdpSocket, batch: &[&[u8]]) -> &'static str {
        let before = self.steering.outcomes().unwrap();
        let (counter, _) = observe(&self.steering, || {
            send(client, batch);
            await_that(|| self.steering.outcomes().unwrap() != before);
        });
        let mut buffer = vec![0; 1 << 16];
        if counter.starts_with("keep") {
            await_that(|| self.server.peek(&mut buffer).is_ok());
        }
        let received = self.server.recv(&mut buffer).ok();
        let expected = counter.starts_with("keep").then(|| batch.concat());
        assert_eq!(received.map(|len| buffer[..len].to_vec()), expected);
        counter
    }

    /// Returns how many datagrams get in, of batches that each have an ID of their own.
    fn exhaust(&self, host: u8, packet: impl Fn(u16) -> Vec<u8>) -> u32 {
        let client = self.stranger(host);
        let is_kept =
            |&id: &u16| self.outcome(&client, &[&packet(id)[..]; BATCH]) == "keep_in_budget";
        let mut ids = 0..=u16::MAX;
        let mut batches = ids.by_ref().take_while(is_kept).count();
        // A budget that was spent within one tick of the coarse clock has credit again at the next.
        thread::sleep(Duration::from_millis(20));
        batches += ids.take_while(is_kept).count();
        (BATCH * batches) as u32
    }
}

fn send(client: &UdpSocket, batch: &[&[u8]]) {
    let stride = if batch.len() > 1 { batch[0].len() } else { 0 };
    sys::set_option(client, libc::SOL_UDP, libc::UDP_SEGMENT, [stride as u32]).unwrap();
    client.send(&batch.concat()).unwrap();
}

pub(super) fn await_that(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(10);
    while !holds() {
        assert!(Instant::now() < deadline);
        thread::yield_now();
    }
}

fn padded(mut packet: Vec<u8>) -> Vec<u8> {
    packet.resize(1200, 0);
    packet
}

fn initial(id: &[u8]) -> Vec<u8> {
    padded(long_packet(id))
}

#[test]
#[rustfmt::skip]
fn what_cannot_be_quic_or_is_denied_is_dropped_over_both_families() {
    let rig = Filtered::new();
    let issuer = |generation| CidCodec { generation, ..rig.codec };
    let (own, older) = (rig.codec.issue(0), issuer(5).issue(0));
    rig.steering.set_older_generations(1 << 5).unwrap();
    let (first, unknown) = (initial(&[7; 8]), short_packet(&[7; 12]));
    let fixtures: [(&str, &str, &[&[u8]]); _] = [
        ("keep_own_id", "short header", &[&short_packet(&own)]),
        ("keep_own_id", "the shortest packet", &[&short_packet(&own)[..21]]),
        ("keep_own_id", "an older process's", &[&short_packet(&older)]),
        ("keep_own_id", "a server's short Initial", &[&long_packet(&own)]),
        ("keep_in_budget", "Initial", &[&first]),
        ("keep_in_budget", "a batch with a runt at its end", &[&first, &first, &[0]]),
        ("keep_in_budget", "unknown ID", &[&unknown]),
        ("keep_in_budget", "no ID", &[&initial(&[])]),
        ("drop_runt", "empty", &[&[]]),
        ("drop_runt", "one byte short", &[&short_packet(&own)[..20]]),
        ("drop_runt", "a batch", &[&unknown[..20], &unknown[..20]]),
        ("drop_short_initial", "one byte short", &[&first[..1199]]),
        ("drop_short_initial", "a batch", &[&first[..1199], &first[..1199]]),
    ];
    for ip in [IpAddr::from([127, 0, 0, 2]), Ipv6Addr::LOCALHOST.into()] {
        let client = rig.client(ip);
        for (counter, what, batch) in fixtures {
            assert_eq!(rig.outcome(&client, batch), counter, "{what} from {ip}");
        }
        rig.steering.set_rules(&Rules::new(&[], &[ip.into()]).unwrap()).unwrap();
        assert_eq!(rig.outcome(&client, &[&short_packet(&own)]), "drop_denied");
        assert_eq!(rig.outcome(&rig.client(Ipv4Addr::LOCALHOST), &[&unknown]), "keep_in_budget");
    }
}

#[test]
fn a_batch_pays_for_each_initial_and_each_handshake_in_one_earns() {
    let rig = Filtered::new();
    let exhaust = |host| {
        rig.exhaust(host, |id| {
            initial(&[&[host; 6][..], &id.to_be_bytes()].concat())
        })
    };
    // The last batch may overdraw a budget.
    let about = |packets| packets..=packets + BATCH as u32;
    let (one, others) = (exhaust(1), (2..6).map(exhaust).sum::<u32>());
    assert!(about(QP_HANDSHAKE_BURST / 2).contains(&one), "{one}");
    assert!(
        about(QP_HANDSHAKE_BURST).contains(&(one + others)),
        "{others}"
    );

    let outcome = |host| rig.outcome(&rig.stranger(host), &[&initial(&[host; 8])]);
    assert_eq!(
        [outcome(9), outcome(9)],
        ["drop_initial_rate", "keep_in_budget"],
        "a client tries again"
    );

    let (replayer, replayed) = (rig.stranger(8), initial(&[8; 8]));
    let replays = [(); 3].map(|()| rig.outcome(&replayer, &[&replayed[..]; 50]));
    assert_eq!(
        replays,
        ["drop_initial_rate", "keep_in_budget", "drop_initial_rate"],
        "fifty repeats take five seconds to pay for"
    );

    let mut hosts = 10..;
    let mut earned_by = |handshakes| {
        let batch = Vec::from_iter((0..handshakes).map(|_| initial(&rig.codec.issue(0))));
        let batch = Vec::from_iter(batch.iter().map(Vec::as_slice));
        assert_eq!(rig.outcome(&rig.stranger(9), &batch), "keep_own_id");
        let outcomes = hosts.by_ref().take(60).map(outcome);
        outcomes.filter(|&kept| kept == "keep_in_budget").count()
    };
    assert!(earned_by(10) > 0, "the overdraft is paid");
    assert_eq!(earned_by(3), 3 * 4);

    let handshake = initial(&rig.codec.issue(0));
    assert_eq!(
        rig.outcome(&rig.stranger(9), &[&handshake[..]; 50]),
        "keep_own_id"
    );
    let admitted = (200..220).filter(|&host| outcome(host) == "keep_in_budget");
    assert_eq!(admitted.count(), 4, "an ID earns once");
}

/// At 200 ms, 2,000 of them are always under way, and have yet to earn anything back.
#[test]
fn ten_thousand_handshakes_a_second_from_one_distant_source_are_not_shed() {
    const UNDER_WAY: u64 = 2000;
    let rig = Filtered::new();
    let source = rig.stranger(1);
    for client in 0..10 * UNDER_WAY {
        // A post-quantum hello, and a request in 0-RTT.
        let hello = initial(&client.to_be_bytes());
        let early = [&[0xd0], &hello[1..]].concat();
        send(&source, &[&hello, &hello]);
        send(&source, &[&early, &early]);
        if client >= UNDER_WAY {
            send(&source, &[&initial(&rig.codec.issue(0))]);
        }
    }
    let count = |name| rig.steering.outcomes().unwrap().get(name).unwrap();
    await_that(|| count("keep_own_id") == 9 * UNDER_WAY);
    assert_eq!(count("keep_in_budget"), 20 * UNDER_WAY);
}

#[test]
fn a_spent_budget_starves_neither_resets_nor_a_packet_that_is_joined_to_junk() {
    let rig = Filtered::new();
    let exhaust = |packet: &[u8], counter| {
        for host in 1..6 {
            rig.exhaust(host, |_| packet.into());
        }
        assert_eq!(rig.outcome(&rig.stranger(9), &[packet]), counter);
    };
    let issuer = |generation| CidCodec {
        generation,
        ..rig.codec
    };
    let [own, unknown, dead] =
        [(0, 0), (0, 99), (9, 0)].map(|(of, lane)| short_packet(&issuer(of).issue(lane)));
    exhaust(&unknown, "drop_unknown_id_rate");
    exhaust(
        &[&[0xd0], &long_packet(&[7; 8])[1..]].concat(),
        "drop_early_rate",
    );

    let (peer, mut batch) = (rig.stranger(10), [&unknown[..]; 64]);
    assert_eq!(rig.outcome(&peer, &batch), "drop_unknown_id_rate");
    batch[63] = &own;
    assert_eq!(rig.outcome(&peer, &batch), "keep_own_id");
    assert_eq!(rig.outcome(&peer, &[&unknown]), "keep_in_budget", "a reset");
    assert_eq!(
        rig.outcome(&rig.stranger(1), &[&dead]),
        "keep_in_budget",
        "it calls for a reset"
    );
    exhaust(&dead, "drop_reset_rate");
}

#[test]
fn a_sockets_losses_leave_out_what_was_shed_and_what_came_before() {
    let rig = Filtered::new();
    let (client, own) = (rig.stranger(1), padded(short_packet(&rig.codec.issue(0))));
    let overflow = || {
        rustix::net::sockopt::set_socket_recv_buffer_size(&rig.server, 4096).unwrap();
        let kept = || rig.steering.outcomes().unwrap().get("keep_own_id").unwrap();
        let before = kept();
        for _ in 0..100 {
            send(&client, &[&own]);
        }
        await_that(|| kept() == before + 100);
        100 - std::iter::from_fn(|| rig.server.recv(&mut [0]).ok()).count() as u64
    };
    let shed = || {
        assert_eq!(rig.outcome(&client, &[&[0]]), "drop_runt");
        assert_eq!(rig.outcome(&client, &[&[0; 9][..]; 5]), "drop_runt");
    };
    shed();
    assert!(overflow() > 0);
    let losses = Losses::from_now(&rig.server, Some(&rig.steering));
    shed();
    assert_eq!(losses.count(), 0);
    let lost = overflow();
    assert_eq!(losses.count(), lost);
}

#[test]
fn a_process_that_sheds_nothing_takes_anothers_filter_off() {
    let rig = Filtered::new();
    let (client, unshedding) = (
        rig.stranger(1),
        Steering::load(rig.steering.topology(), &rig.codec),
    );
    for steering in [None, Some(&unshedding.unwrap())] {
        put_filter(Some(&rig.steering), &rig.server);
        assert_eq!(rig.outcome(&client, &[&[0]]), "drop_runt");
        put_filter(steering, &rig.server);
        send(&client, &[&[0]]);
        await_that(|| rig.server.recv(&mut [0]).is_ok());
    }
}

fn put_filter(steering: Option<&Steering>, socket: &UdpSocket) {
    let fallbacks = Fallbacks::default();
    replace_filter(steering, &[socket], &fallbacks);
    assert!(fallbacks.all().is_empty(), "{:?}", fallbacks.all());
}
