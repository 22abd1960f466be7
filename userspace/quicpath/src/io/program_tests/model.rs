//! Holds the XDP program to a model in Rust that has no memory of flows, and tests its budgets.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr},
    num::NonZeroU32,
    thread,
    time::Duration,
};

use aya::programs::TestRunOptions;
use quicpath_ebpf::QP_HANDSHAKE_BURST;
use quicpath_lab::{CLIENT_V4, CLIENT_V6, SERVER_V4, SERVER_V6};

use super::fixtures::{DEFENCE_OUTCOMES, FIRST_CLIENT_PORT, Rig, frame, v4};
use crate::{
    bpf::{rules::Rules, steering::Steering},
    host::cpus::{allowed_cpus, pin_to},
    packet::{
        cid::{
            CidCodec, Claim,
            tests::{long_packet, short_packet},
        },
        topology::{LaneId, Topology},
    },
};

struct Model {
    codec: CidCodec,
    topology: Topology,
    rules: Rules,
    sheds: bool,
}

impl Model {
    /// While no budget is spent.
    fn outcome(&self, source: IpAddr, packet: &[u8], queue: u32) -> (&'static str, Option<u32>) {
        let readers: Vec<u32> = (0..self.topology.workers)
            .filter(|&worker| self.topology.reads_queue(worker, queue))
            .collect();
        let reader = |hash: u32| Some(readers[hash as usize % readers.len()]);
        let is_initial = packet.first().is_some_and(|first| first & 0xb0 == 0x80);
        match self.codec.claim(packet) {
            _ if !self.rules.admits(source) => ("drop_denied", None),
            _ if self.sheds && packet.len() < 21 => ("drop_runt", None),
            _ if self.sheds && is_initial && packet.len() < 1200 => ("drop_short_initial", None),
            Claim::Worker(worker)
                if self.topology.has_socket(
                    LaneId {
                        listener: 0,
                        worker,
                    },
                    queue,
                ) =>
            {
                ("redirect_by_id", Some(worker))
            }
            Claim::Worker(_) => ("pass_other_queue", None),
            Claim::OtherProcess { .. } => ("pass_older_process", None),
            Claim::FirstPacket(hash) => ("redirect_first_packet", reader(hash)),
            Claim::UnknownId(hash) | Claim::DeadId(hash) => ("redirect_unknown_id", reader(hash)),
            Claim::NoId => ("pass_no_id", None),
        }
    }

    fn change(&mut self, steering: &Steering, rng: &mut fastrand::Rng) {
        let prefixes = [
            "10.77.0.0/24",
            "10.77.0.2/32",
            "10.0.0.0/9",
            "0.0.0.0/0",
            "fd77::/16",
            "fd77::2/128",
            "::/0",
        ];
        let mut some = |one_in| {
            Vec::from_iter(
                prefixes
                    .iter()
                    .filter(|_| rng.u8(..one_in) == 0)
                    .map(|net| net.parse().unwrap()),
            )
        };
        self.rules = Rules::new(&some(12), &some(9)).unwrap();
        (self.codec.other_generations, self.sheds) = (rng.u64(..8) & !1, rng.bool());
        steering.set_rules(&self.rules).unwrap();
        steering
            .set_older_generations(self.codec.other_generations)
            .unwrap();
        steering
            .shed_above(NonZeroU32::new(self.sheds.into()))
            .unwrap();
    }

    fn packet(&self, rng: &mut fastrand::Rng) -> Vec<u8> {
        let issuer = CidCodec {
            generation: rng.choice([0, 0, 0, 1, 2, 63]).unwrap(),
            ..self.codec
        };
        let id: Vec<u8> = match rng.u8(..3) {
            0 => (0..rng.usize(..21)).map(|_| rng.u8(..)).collect(),
            _ => issuer.issue(rng.u32(..=self.codec.lanes)).into(),
        };
        let mut packet = rng.choice([short_packet(&id), long_packet(&id)]).unwrap();
        packet[0] = packet[0] & 0x80 | rng.u8(..0x80);
        packet.resize(
            rng.choice([0, 17, 18, 20, 21, 60, 60, 1199, 1200, 1200])
                .unwrap(),
            0,
        );
        packet
    }
}

#[test]
fn the_xdp_program_agrees_with_its_model_while_the_settings_change() {
    let (mut rng, mut seen) = (fastrand::Rng::with_seed(5), BTreeSet::new());
    for (workers, queues) in [(1, 1), (2, 4), (3, 4), (4, 4), (6, 4), (6, 6), (5, 1)] {
        let rig = Rig::new(workers, queues);
        let steering = &rig.fast_path.steering;
        let topology = Topology {
            queues,
            ..steering.topology()
        };
        let mut model = Model {
            codec: rig.codec,
            topology,
            rules: Rules::default(),
            sheds: false,
        };
        let mut packet = Vec::new();
        for _ in 0..1500 {
            // A flow's packet often comes again, whole or nearly, and after a change too.
            match rng.u8(..20) {
                0 => model.change(steering, &mut rng),
                1..=3 if packet.len() > 12 => packet[rng.usize(..13)] ^= 1 << rng.u8(..8),
                4..=11 => packet = model.packet(&mut rng),
                _ => {}
            }
            let sources: [(IpAddr, IpAddr); 3] = [
                (CLIENT_V4.into(), SERVER_V4.into()),
                ([10, 128, 0, 1].into(), SERVER_V4.into()),
                (CLIENT_V6.into(), SERVER_V6.into()),
            ];
            let ((source, server), queue) = (rng.choice(sources).unwrap(), rng.u32(..queues));
            let outcome = rig.run(&frame(source, (server, 4433), &packet), queue);
            assert_eq!(
                outcome,
                model.outcome(source, &packet, queue),
                "{source} {packet:02x?}"
            );
            seen.insert(outcome.0);
        }
    }
    assert!(DEFENCE_OUTCOMES[..4].iter().all(|name| seen.contains(name)));
}

/// The budgets then grow by less than a packet in any test's time, and the test stays on one CPU,
/// whose memory of flows is its own.
pub(super) fn make_stingy(steering: &Steering) {
    pin_to(&allowed_cpus().unwrap()[..1]).unwrap();
    steering.stop_refilling_budgets();
}

fn stingy_rig() -> Rig {
    let rig = Rig::new(1, 1);
    make_stingy(&rig.fast_path.steering);
    rig
}

fn run_often(rig: &Rig, frame: &[u8], repeat: u32) {
    let options = TestRunOptions {
        data_in: Some(frame),
        repeat,
        ..TestRunOptions::default()
    };
    rig.fast_path.steering.run_xdp("qp_xdp", options);
}

fn spend_budget(rig: &Rig, frame: &[u8], repeat: u32) {
    run_often(rig, frame, repeat);
    // A budget that was spent within one tick of the coarse clock has credit again at the next.
    thread::sleep(Duration::from_millis(20));
    run_often(rig, frame, 1);
}

pub(super) fn padded(mut packet: Vec<u8>) -> Vec<u8> {
    packet.resize(1200, 0);
    packet
}

#[test]
fn a_flood_of_initials_leaves_room_for_other_sources_repeats_and_real_handshakes() {
    let rig = stingy_rig();
    let initial = |host: u8, id: u8| {
        frame(
            Ipv4Addr::new(198, 18, 0, host),
            (SERVER_V4, 4433),
            &padded(long_packet(&[id; 8])),
        )
    };
    let is_admitted = |host, id| match rig.run(&initial(host, id), 0).0 {
        "drop_initial_rate" => false,
        other => other == "redirect_first_packet" || panic!("{other}"),
    };
    spend_budget(&rig, &initial(1, 0), 2 * QP_HANDSHAKE_BURST);
    assert!(!is_admitted(1, 1), "one source gets half");
    assert!(
        is_admitted(2, 2) || is_admitted(3, 3),
        "two sources may share a budget"
    );
    for host in 2..6 {
        spend_budget(&rig, &initial(host, 0), QP_HANDSHAKE_BURST);
    }
    assert_eq!(
        [is_admitted(9, 4), is_admitted(9, 4)],
        [false, true],
        "a client tries again"
    );

    let handshake = v4(&padded(long_packet(&rig.codec.issue(0))));
    assert_eq!(rig.run(&handshake, 0).0, "redirect_by_id");
    spend_budget(&rig, &handshake, 100);
    assert_eq!(
        (10..30).filter(|&host| is_admitted(host, host)).count(),
        4,
        "an ID earns once"
    );
}

/// At 200 ms, 2,000 of them are always under way, and have yet to earn anything back.
#[test]
fn ten_thousand_handshakes_a_second_from_one_distant_source_are_not_shed() {
    const UNDER_WAY: u64 = 2000;
    let rig = stingy_rig();
    let steering = &rig.fast_path.steering;
    let send = |packet: &[u8]| run_often(&rig, &v4(&padded(packet.into())), 1);
    for client in 0..10 * UNDER_WAY {
        // A post-quantum hello, and a request in 0-RTT.
        let initial = long_packet(&client.to_be_bytes());
        let early = [&[0xd0], &initial[1..]].concat();
        for packet in [&initial, &initial, &early, &early] {
            send(packet);
        }
        if client >= UNDER_WAY {
            send(&long_packet(&rig.codec.issue(0)));
        }
    }
    let outcomes = steering.outcomes().unwrap();
    assert_eq!(outcomes.get("drop_initial_rate"), Some(0));
    assert_eq!(outcomes.get("drop_early_rate"), Some(0));
    assert_eq!(outcomes.get("redirect_first_packet"), Some(40 * UNDER_WAY));
}

#[test]
fn unknown_ids_starve_neither_resets_nor_connections_nor_client_ports() {
    let rig = stingy_rig();
    let stranger =
        |host: u8, packet: &[u8]| frame(Ipv4Addr::new(198, 18, 0, host), (SERVER_V4, 4433), packet);
    let exhaust = |packet: &[u8], counter: &str| {
        let outcome = |host| rig.run(&stranger(host, packet), 0).0;
        spend_budget(&rig, &stranger(1, packet), QP_HANDSHAKE_BURST);
        assert_eq!(outcome(1), counter, "one source gets half");
        assert!((2..4).any(|host| outcome(host).starts_with("redirect")));
        for host in 2..6 {
            spend_budget(&rig, &stranger(host, packet), QP_HANDSHAKE_BURST);
        }
        assert_eq!(outcome(9), counter);
    };
    let (unknown, own) = (
        short_packet(&rig.codec.issue(99)),
        short_packet(&rig.codec.issue(0)),
    );
    let dead = short_packet(
        &CidCodec {
            generation: 9,
            ..rig.codec
        }
        .issue(0),
    );
    let early = [&[0xd0], &long_packet(&[7; 8])[1..]].concat();
    exhaust(&unknown, "drop_unknown_id_rate");
    exhaust(&early, "drop_early_rate");
    assert_eq!(rig.run(&v4(&own), 0).0, "redirect_by_id");
    assert_eq!(
        rig.run(&v4(&unknown), 0).0,
        "redirect_unknown_id",
        "a peer's reset"
    );
    assert_eq!(
        rig.run(&stranger(1, &dead), 0).0,
        "redirect_unknown_id",
        "it calls for a reset"
    );
    let to_client = frame(CLIENT_V4, (SERVER_V4, FIRST_CLIENT_PORT), &unknown);
    assert_eq!(rig.run(&to_client, 0).0, "redirect_by_port");
    exhaust(&dead, "drop_reset_rate");
}
