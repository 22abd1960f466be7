//! Holds the XDP program's steering of leased flows to a model in Rust that has no memory.

use std::{collections::BTreeSet, net::IpAddr, num::NonZeroU32};

use quicpath_lab::{CLIENT_V4, CLIENT_V6, SERVER_V4, SERVER_V6};

use super::fixtures::{Rig, frame};
use crate::packet::{
    cid::{
        CidCodec, Claim, has_short_header,
        tests::{long_packet, short_packet},
    },
    topology::{LaneId, Topology},
};

const FLOWS: [(IpAddr, IpAddr); 2] = [
    (IpAddr::V4(CLIENT_V4), IpAddr::V4(SERVER_V4)),
    (IpAddr::V6(CLIENT_V6), IpAddr::V6(SERVER_V6)),
];

struct Model {
    codec: CidCodec,
    topology: Topology,
    sheds: bool,
}

impl Model {
    fn outcome(&self, packet: &[u8], queue: u32) -> (&'static str, Option<u32>) {
        let (counter, worker) = match self.codec.claim(packet) {
            _ if packet.len() < 18 => return ("pass_no_id", None),
            _ if !has_short_header(packet) => return ("pass_long_header", None),
            Claim::Worker(worker) => ("redirect_by_id", worker),
            Claim::OtherProcess { .. } => return ("pass_older_process", None),
            _ if self.sheds => return ("pass_no_id", None),
            _ => ("redirect_unknown_id", 0),
        };
        let listener = 0;
        if !self.topology.has_socket(LaneId { listener, worker }, queue) {
            return ("pass_other_queue", None);
        }
        (counter, Some(worker))
    }

    fn change(&mut self, rig: &Rig, rng: &mut fastrand::Rng) {
        let steering = &rig.fast_path.steering;
        (self.codec.other_generations, self.sheds) = (rng.u64(..8) & !1, rng.bool());
        (steering.set_older_generations(self.codec.other_generations)).unwrap();
        (steering.shed_above(NonZeroU32::new(self.sheds.into()))).unwrap();
        for (source, server) in FLOWS {
            rig.lease(&frame(source, (server, 4433), &[0; 30]));
        }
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
            sheds: false,
        };
        model.change(&rig, &mut rng);
        let mut packet = Vec::new();
        for _ in 0..1500 {
            // A flow's packet often comes again, whole or nearly, and after a change too.
            match rng.u8(..20) {
                0 => model.change(&rig, &mut rng),
                1..=3 if packet.len() > 12 => packet[rng.usize(..13)] ^= 1 << rng.u8(..8),
                4..=11 => packet = model.packet(&mut rng),
                _ => {}
            }
            let ((source, server), queue) = (rng.choice(FLOWS).unwrap(), rng.u32(..queues));
            let outcome = rig.run(&frame(source, (server, 4433), &packet), queue);
            assert_eq!(
                outcome,
                model.outcome(&packet, queue),
                "{source} {packet:02x?}"
            );
            seen.insert(outcome.0);
        }
    }
    assert_eq!(seen.len(), 6, "{seen:?}");
}
