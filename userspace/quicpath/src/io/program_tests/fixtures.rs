//! Runs every branch of the two steering programs in the kernel, and compares them with their Rust twins.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    sync::Arc,
    time::Duration,
};

use aya::programs::TestRunOptions;
use etherparse::PacketBuilder;
use quicpath_ebpf::qp_stats;
use quicpath_lab::{
    CLIENT_MAC, CLIENT_V4, CLIENT_V6, Host, Lab, Profile, SERVER_MAC, SERVER_V4, SERVER_V6,
};

use crate::{
    bpf::steering::Steering,
    host::link::Link,
    io::{
        udp::bind::bind_listener,
        xsk::{fast_path::FastPath, mailbox::Mailbox},
    },
    packet::{
        cid::{
            CidCodec, Claim,
            tests::{long_packet, short_packet},
        },
        headers::{SentFrame, parse_sent},
        lease::Asker,
        topology::{Listener, Topology},
    },
};

const XDP_PASS: u32 = 2;
const XDP_REDIRECT: u32 = 4;

pub(super) const FIRST_CLIENT_PORT: u16 = 6000;

pub(super) const PEER_PORT: u16 = 5000;
pub(super) const TERM: Duration = Duration::from_millis(800);

pub(super) const IP: usize = 14;
pub(super) const UDP_V4: usize = IP + 20;
pub(super) const UDP_V6: usize = IP + 40;

/// The one counter that `run` raised by one, and the worker that it steered to, if any.
pub(super) fn observe(steering: &Steering, run: impl FnOnce()) -> (&'static str, Option<u32>) {
    let read = || {
        let steered =
            (0..steering.topology().workers).map(|worker| steering.steered_to(worker).unwrap());
        (steering.outcomes().unwrap(), steered.collect::<Vec<_>>())
    };
    let before = read();
    run();
    let after = read();
    let changes =
        (before.0.iter().zip(after.0.iter())).map(|((name, old), (_, new))| (name, new - old));
    let changes: Vec<_> = changes.filter(|&(_, change)| change > 0).collect();
    let [(counter, 1)] = changes[..] else {
        panic!("not exactly one outcome: {changes:?}");
    };
    let worker = (before.1.iter().zip(&after.1)).position(|(old, new)| old != new);
    (counter, worker.map(|worker| worker as u32))
}

fn counters_where(chosen: impl Fn(&str) -> bool) -> BTreeSet<&'static str> {
    let names = qp_stats::default().named().map(|(name, _)| name);
    names.into_iter().filter(|name| chosen(name)).collect()
}

pub(super) struct Rig {
    pub(super) fast_path: Arc<FastPath>,
    _rings: Vec<Arc<Mailbox>>,
    pub(super) codec: CidCodec,
    link: Link,
    pub(super) lab: Lab,
}

impl Rig {
    pub(super) fn new(workers: u32, queues: u32) -> Self {
        let lab = Lab::with_queues(Profile::Veth, queues, 8).unwrap();
        // Nothing but the fixtures may reach the program.
        lab.client.run("ip link set eth0 down").unwrap();
        lab.server
            .run("ip address add 10.77.0.9/24 dev eth0; ip address add fe80::1/64 dev eth0 nodad")
            .unwrap();
        let _there = lab.server.enter().unwrap();
        let addresses = ["[::]:4433", "10.77.0.9:443"].map(|address| address.parse().unwrap());
        let listeners = addresses.map(|address| Listener::new(address, &addresses));
        let clients = (0..workers).map(|worker| {
            let mut client = Listener::client(Ipv6Addr::UNSPECIFIED.into(), worker);
            client.address.set_port(FIRST_CLIENT_PORT + worker as u16);
            client
        });
        let listeners: Vec<_> = listeners.into_iter().chain(clients).collect();
        let (link, codec) = (Link::named("eth0").unwrap(), CidCodec::random(2, workers));
        let topology = Topology {
            listeners: 2,
            has_clients: true,
            workers,
            seats: 0,
            queues,
        };
        let started = FastPath::for_test(topology, &listeners, &codec, TERM);
        Self {
            fast_path: started.fast_path,
            _rings: started.mailboxes,
            codec,
            link,
            lab,
        }
    }

    /// Asks for a lease on the flow of this frame, as the first worker that its port can have.
    pub(super) fn add_flow(&self, frame: &[u8]) -> (SocketAddr, SocketAddr) {
        let SentFrame {
            hop,
            source_port,
            destination,
            ..
        } = parse_sent(frame).unwrap();
        let (listener, worker) = match destination.port() {
            4433 => (0, 0),
            443 => (1, 0),
            client => (2, (client - FIRST_CLIENT_PORT).into()),
        };
        let peer = (hop.source, source_port).into();
        assert!((self.fast_path.steering).add_flow(
            peer,
            destination,
            Asker::worker(listener, worker)
        ));
        (peer, destination)
    }

    /// Gives the flow a lease for frames like this one, without asking the host.
    pub(super) fn lease(&self, frame: &[u8]) {
        let steering = &self.fast_path.steering;
        let (peer, local) = self.add_flow(frame);
        // Twice, to start afresh if it was known.
        for _ in 0..2 {
            steering.remove_flow(peer, local, Asker::worker(0, 0));
        }
        self.add_flow(frame);
        assert_eq!(self.run(frame, 0).0, "pass_observed");
        assert!(steering.force_lease(peer, local));
    }

    pub(super) fn run(&self, frame: &[u8], queue: u32) -> (&'static str, Option<u32>) {
        self.run_program("qp_xdp", frame, queue)
    }

    fn run_program(
        &self,
        name: &'static str,
        frame: &[u8],
        queue: u32,
    ) -> (&'static str, Option<u32>) {
        let _there = self.lab.server.enter().unwrap();
        let steering = &self.fast_path.steering;
        let xdp_md = [0, frame.len() as u32, 0, self.link.index, queue, 0].map(u32::to_ne_bytes);
        let mut verdict = 0;
        let outcome = observe(steering, || {
            let options = TestRunOptions {
                data_in: Some(frame),
                ctx_in: Some(xdp_md.as_flattened()),
                ..TestRunOptions::default()
            };
            verdict = steering.run_xdp(name, options);
        });
        steering.force_arrivals();
        let named = [("redirect", XDP_REDIRECT), ("pass", XDP_PASS)];
        assert!(
            named.contains(&(outcome.0.split('_').next().unwrap(), verdict)),
            "{outcome:?}"
        );
        assert_eq!(outcome.1.is_some(), verdict == XDP_REDIRECT);
        outcome
    }
}

pub(super) fn frame(
    source: impl Into<IpAddr>,
    destination: impl Into<SocketAddr>,
    payload: &[u8],
) -> Vec<u8> {
    let (ethernet, destination) = (
        PacketBuilder::ethernet2(CLIENT_MAC, SERVER_MAC),
        destination.into(),
    );
    let ip = match (source.into(), destination.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => ethernet.ipv4(from.octets(), to.octets(), 64),
        (IpAddr::V6(from), IpAddr::V6(to)) => ethernet.ipv6(from.octets(), to.octets(), 64),
        _ => unreachable!(),
    };
    let mut frame = Vec::new();
    ip.udp(PEER_PORT, destination.port())
        .write(&mut frame, payload)
        .unwrap();
    frame
}

pub(super) fn v4(payload: &[u8]) -> Vec<u8> {
    frame(CLIENT_V4, (SERVER_V4, 4433), payload)
}

pub(super) fn v6(payload: &[u8]) -> Vec<u8> {
    frame(CLIENT_V6, (SERVER_V6, 4433), payload)
}

/// Overwrites bytes, and leaves an IPv4 header's checksum right.
pub(super) fn edit(mut frame: Vec<u8>, at: usize, bytes: &[u8]) -> Vec<u8> {
    frame[at..][..bytes.len()].copy_from_slice(bytes);
    if frame[12..14] == [8, 0] && at != IP + 10 {
        frame[IP + 10..IP + 12].fill(0);
        let checksum = internet_checksum::checksum(&frame[IP..UDP_V4]);
        frame[IP + 10..IP + 12].copy_from_slice(&checksum);
    }
    frame
}

#[test]
#[rustfmt::skip]
fn every_xdp_branch_ends_in_its_counter() {
    let rig = Rig::new(2, 2);
    let tagged = |control: u16, frame: Vec<u8>| [&frame[..12], &[0x81, 0], &control.to_be_bytes(), &frame[12..]].concat();
    let id = rig.codec.issue(0);
    let ours = short_packet(&id);
    let from_v4 = |source: &str| frame(source.parse::<Ipv4Addr>().unwrap(), (SERVER_V4, 4433), &ours);
    let from_v6 = |source: &str| frame(source.parse::<Ipv6Addr>().unwrap(), (SERVER_V6, 4433), &ours);
    let to_v4 = |to: &str| frame(CLIENT_V4, to.parse::<SocketAddr>().unwrap(), &ours);
    let to_v6 = |to: &str| frame(CLIENT_V6, to.parse::<SocketAddr>().unwrap(), &ours);
    let sized = |frame_len: usize| v4(&[&ours[..], &vec![0; frame_len - 42 - ours.len()]].concat());
    let wrong_checksum = v4(&ours)[IP + 10] ^ 1;
    let from_port = |port: u16, frame| edit(frame, UDP_V4, &port.to_be_bytes());
    let on_vlan = |control| tagged(control, from_port(7, v4(&ours)));
    for leased in [v4(&ours), v6(&ours), to_v4("10.77.0.9:443"), to_v4("10.77.0.1:6001"), on_vlan(7)] {
        rig.lease(&leased);
    }
    rig.add_flow(&from_port(8, v4(&ours)));

    let fixtures = [
        ("redirect_by_id", "IPv4, short header", v4(&ours)),
        ("redirect_by_id", "IPv6, short header", v6(&ours)),
        ("pass_long_header", "IPv4, our ID", v4(&long_packet(&id))),
        ("pass_long_header", "IPv6, our ID", v6(&long_packet(&id))),
        ("redirect_by_id", "greased fixed bit", edit(v4(&ours), UDP_V4 + 8, &[0])),
        ("redirect_by_id", "padding", [v4(&ours), vec![0; 9]].concat()),
        ("redirect_by_id", "no UDP checksum", edit(v4(&ours), UDP_V4 + 6, &[0, 0])),
        ("redirect_by_id", "the longest frame", sized(1792)),
        ("redirect_by_id", "the shortest payload", v4(&ours[..18])),
        ("redirect_by_id", "the second listener", to_v4("10.77.0.9:443")),
        ("redirect_unknown_id", "foreign ID", v4(&short_packet(&[7; 12]))),
        ("redirect_unknown_id", "no such lane", v4(&short_packet(&rig.codec.issue(4)))),
        ("redirect_by_port", "another worker's ID", to_v4("10.77.0.1:6001")),
        ("pass_not_ip", "ARP", edit(v4(&ours), 12, &[8, 6])),
        ("pass_not_ip", "802.1ad", edit(v4(&ours), 12, &[0x88, 0xa8])),
        ("pass_not_ip", "two tags", tagged(7, tagged(7, v4(&ours)))),
        ("pass_malformed", "cut tag", tagged(7, v4(&ours))[..IP + 3].into()),
        ("pass_malformed", "cut payload, tagged", tagged(7, v4(&ours))[..UDP_V4 + 12 + ours.len() - 1].into()),
        ("pass_not_udp", "TCP", edit(v4(&ours), IP + 9, &[6])),
        ("pass_not_udp", "ICMPv6", edit(v6(&ours), IP + 6, &[58])),
        ("pass_not_udp", "IPv6 fragment", edit(v6(&ours), IP + 6, &[44])),
        ("pass_ip_options", "24-byte header", edit(v4(&ours), IP, &[0x46])),
        ("pass_fragment", "first", edit(v4(&ours), IP + 6, &[0x20, 0])),
        ("pass_fragment", "last", edit(v4(&ours), IP + 6, &[0, 1])),
        ("pass_malformed", "cut IPv4 header", v4(&ours)[..UDP_V4 - 1].into()),
        ("pass_malformed", "cut IPv6 header", v6(&ours)[..UDP_V6 - 1].into()),
        ("pass_malformed", "cut UDP header, IPv4", v4(&ours)[..UDP_V4 + 7].into()),
        ("pass_malformed", "cut UDP header, IPv6", v6(&ours)[..UDP_V6 + 7].into()),
        ("pass_malformed", "cut payload", v4(&ours)[..UDP_V4 + 8 + ours.len() - 1].into()),
        ("pass_malformed", "version, IPv4", edit(v4(&ours), IP, &[0x65])),
        ("pass_malformed", "version, IPv6", edit(v6(&ours), IP, &[0x40])),
        ("pass_malformed", "16-byte header", edit(v4(&ours), IP, &[0x44])),
        ("pass_malformed", "total length", edit(v4(&ours), IP + 2, &[0, 19])),
        ("pass_malformed", "UDP length", edit(v6(&ours), UDP_V6 + 4, &[0, 30])),
        ("pass_not_ours", "port", to_v4("10.77.0.1:4434")),
        ("pass_no_lease", "another listener's port", to_v4("10.77.0.1:443")),
        ("pass_no_lease", "IPv4 address", to_v4("10.77.0.3:4433")),
        ("pass_no_lease", "IPv6 address", to_v6("[fd77::3]:4433")),
        ("pass_no_lease", "loopback", to_v4("127.0.0.1:4433")),
        ("pass_source", "mapped destination", to_v6("[::ffff:10.77.0.1]:4433")),
        ("pass_bad_checksum", "IPv4 header", edit(v4(&ours), IP + 10, &[wrong_checksum])),
        ("pass_bad_checksum", "none, IPv6", edit(v6(&ours), UDP_V6 + 6, &[0, 0])),
        ("pass_link_local", "source", from_v6("fe80::2")),
        ("pass_source", "mapped source", from_v6("::ffff:10.77.0.2")),
        ("pass_no_lease", "another peer", from_v4("10.77.0.3")),
        ("pass_no_lease", "another peer's port", from_port(9, v4(&ours))),
        ("pass_observed", "a flow that has just been added", from_port(8, v4(&ours))),
        ("redirect_by_id", "its VLAN", on_vlan(7)),
        ("pass_other_link", "another VLAN", on_vlan(8)),
        ("pass_other_link", "no VLAN", from_port(7, v4(&ours))),
        ("pass_other_link", "only a priority", tagged(0, v4(&ours))),
        ("pass_other_link", "destination MAC", edit(v4(&ours), 0, &[4])),
        ("pass_other_link", "source MAC", edit(v6(&ours), 11, &[4])),
        ("pass_other_link", "TTL", edit(v4(&ours), IP + 8, &[63])),
        ("pass_other_link", "hop limit", edit(v6(&ours), IP + 7, &[63])),
        ("pass_other_link", "DSCP, IPv4", edit(v4(&ours), IP + 1, &[4])),
        ("pass_other_link", "DSCP, IPv6", edit(v6(&ours), IP + 1, &[0x40])),
        ("redirect_by_id", "ECN, IPv4", edit(v4(&ours), IP + 1, &[3])),
        ("redirect_by_id", "ECN, IPv6", edit(v6(&ours), IP + 1, &[0x30])),
        ("pass_too_long", "one byte over", sized(1793)),
        ("pass_no_id", "empty", v4(&[])),
        ("pass_no_id", "short, then padding", [v4(&ours[..17]), vec![0; 9]].concat()),
        ("pass_long_header", "7-byte ID", v6(&long_packet(&[7; 7]))),
        ("redirect_by_id", "a migration to another queue", v4(&short_packet(&rig.codec.issue(1)))),
    ];
    for (counter, what, frame) in &fixtures {
        for program in ["qp_xdp", "qp_xdp_nofrags"] {
            assert_eq!(rig.run_program(program, frame, 0).0, *counter, "{what}, {program}");
        }
    }
    let covered: BTreeSet<_> = fixtures.iter().map(|(counter, ..)| *counter).chain(["pass_other_queue", "pass_older_process"]).collect();
    assert_eq!(covered, counters_where(|name| name.starts_with("redirect_") || name.starts_with("pass_")));
}

#[test]
fn a_client_port_names_its_worker_on_every_queue() {
    let rig = Rig::new(3, 4);
    for (worker, queue) in (0..3).flat_map(|worker| (0..4).map(move |queue| (worker, queue))) {
        let to = (SERVER_V6, FIRST_CLIENT_PORT + worker as u16);
        let reset = frame(CLIENT_V6, to, &short_packet(&[queue as u8; 12]));
        rig.lease(&reset);
        assert_eq!(rig.run(&reset, queue), ("redirect_by_port", Some(worker)));
    }
}

#[test]
fn among_many_queues_a_worker_has_sockets_only_on_its_own() {
    let rig = Rig::new(8, 8);
    let packet = v4(&short_packet(&rig.codec.issue(1)));
    rig.lease(&packet);
    assert_eq!(rig.run(&packet, 1), ("redirect_by_id", Some(1)));
    assert_eq!(rig.run(&packet, 0), ("pass_other_queue", None));
}

#[test]
fn frames_that_end_where_a_buffer_might_are_noted_whatever_their_protocol() {
    let rig = Rig::new(1, 1);
    let (tcp, icmp) = (
        edit(v4(&[0; 1400]), IP + 9, &[6]),
        edit(v6(&[0; 1400]), IP + 6, &[58]),
    );
    rig.lease(&v4(&[0; 600]));
    for frame in [
        &v4(&[0; 1400])[..1024],
        &tcp[..1024],
        &icmp[..1008],
        &tcp[..1000],
        &v4(&[0; 700]),
        &tcp[..128],
    ] {
        rig.run(frame, 0);
    }
    let seen = rig.fast_path.steering.arrivals().unwrap();
    assert_eq!((seen.frames, seen.cut, seen.longest_whole), (7, 3, 742));
    assert!([1008, 1024].contains(&seen.cut_at));
}

#[test]
fn a_queue_added_later_does_not_alias_another_workers_slot() {
    let rig = Rig::new(2, 2);
    rig.lab.server.run("ethtool -L eth0 rx 4").unwrap();
    let packet = v4(&short_packet(&rig.codec.issue(0)));
    rig.lease(&packet);
    assert_eq!(rig.run(&packet, 3), ("pass_other_queue", None));
}

/// The kernel has no `test_run` for this type of program, so these are real datagrams.
#[test]
fn every_reuseport_branch_ends_in_its_counter_and_socket() {
    let host = Host::new().unwrap();
    let _there = host.enter().unwrap();
    let codec = CidCodec::random(2, 3);
    let mut listeners =
        ["127.0.0.1:0", "[::1]:0"].map(|address| Listener::new(address.parse().unwrap(), &[]));
    let sockets: Vec<_> = listeners
        .iter_mut()
        .flat_map(|listener| bind_listener(listener, 3).unwrap())
        .collect();
    let topology = Topology {
        listeners: 2,
        workers: 3,
        ..Topology::default()
    };
    let steering = Steering::load(topology, &codec).unwrap();
    steering.attach_reuseport(&sockets).unwrap();

    let mut covered = BTreeSet::new();
    let mut send = |listener: usize, packet: &[u8], sockets: &[UdpSocket]| {
        let mut received_by = None;
        let outcome = observe(&steering, || {
            let client = UdpSocket::bind("[::]:0").unwrap();
            client.send_to(packet, listeners[listener].address).unwrap();
            let ready = sockets
                .iter()
                .map(|socket| rustix::event::PollFd::new(socket, rustix::event::PollFlags::IN));
            let mut ready: Vec<_> = ready.collect();
            let patience = Duration::from_secs(10).try_into().unwrap();
            assert_eq!(rustix::event::poll(&mut ready, Some(&patience)), Ok(1));
            let index = ready
                .iter()
                .position(|fd| !fd.revents().is_empty())
                .unwrap();
            assert_eq!(sockets[index].recv(&mut [0; 100]).unwrap(), packet.len());
            assert_eq!(index / 3, listener);
            received_by = Some(index as u32 % 3);
        });
        assert!(outcome.1.is_none() || outcome.1 == received_by);
        covered.insert(outcome.0);
        outcome
    };
    for (listener, byte) in (0..2).flat_map(|listener| (0..30).map(move |byte| (listener, byte))) {
        let id = codec.issue(u32::from(byte) % 3);
        let foreign = vec![byte; usize::from(byte) % 21];
        let (short, long) = (short_packet, long_packet);
        for packet in [
            short(&id),
            long(&id),
            short(&foreign),
            long(&foreign),
            foreign,
        ] {
            let expected = match codec.claim(&packet) {
                Claim::Worker(worker) => ("socket_by_id", Some(worker)),
                Claim::FirstPacket(hash) => ("socket_first_packet", Some(hash % 3)),
                Claim::OtherProcess { .. } => unreachable!(),
                Claim::UnknownId(hash) | Claim::DeadId(hash) => {
                    ("socket_unknown_id", Some(hash % 3))
                }
                Claim::NoId => ("socket_no_id", None),
            };
            assert_eq!(send(listener, &packet, &sockets), expected);
        }
    }
    // Through the map, because a process that another test is forking may hold the descriptor.
    steering.remove_socket(5);
    assert_eq!(
        send(1, &short_packet(&codec.issue(2)), &sockets),
        ("socket_closed", None)
    );
    assert_eq!(covered, counters_where(|name| name.starts_with("socket_")));
}
