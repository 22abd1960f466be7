//! The shortcut must give every frame the outcome that the full program gives it.

use std::num::NonZeroU32;

use quicpath_lab::{CLIENT_V4, SERVER_V4};

use super::fixtures::{IP, Rig, UDP_V4, UDP_V6, edit, frame, v4, v6};
use crate::{
    host::cpus::{allowed_cpus, pin_to},
    packet::cid::tests::short_packet,
};

const UDP_HEADER_LEN: usize = 8;

/// Each CPU has its own memory of flows.
fn rig_on_one_cpu(workers: u32, queues: u32) -> Rig {
    pin_to(&allowed_cpus().unwrap()[..1]).unwrap();
    Rig::new(workers, queues)
}

fn packet_of(len: usize, rig: &Rig) -> Vec<u8> {
    let mut packet = short_packet(&rig.codec.issue(1));
    packet.resize(len, 0);
    packet
}

/// The first frame makes the flow known, and the second opens the shortcut.
fn open_shortcut(rig: &Rig, frame: &[u8], queue: u32) {
    for _ in 0..2 {
        assert_eq!(rig.run(frame, queue), ("redirect_by_id", Some(1)));
    }
}

fn expect_same_outcome(rig: &Rig, usual: &[u8], other: &[u8], queue: u32) {
    // Setting this empties the memory of flows. The budget outlasts the test.
    let forget = || (rig.fast_path.steering).shed_above(NonZeroU32::new(1 << 20));
    forget().unwrap();
    let expected = rig.run(other, queue);
    forget().unwrap();
    open_shortcut(rig, usual, 1);
    assert_eq!(rig.run(other, queue), expected, "{other:02x?}");
}

#[test]
fn a_frame_that_differs_in_any_bit_or_in_length_fares_as_if_its_flow_were_new() {
    let rig = rig_on_one_cpu(2, 2);
    let packet = packet_of(40, &rig);
    for (usual, udp) in [(v4(&packet), UDP_V4), (v6(&packet), UDP_V6)] {
        let check = |other: &[u8]| expect_same_outcome(&rig, &usual, other, 1);
        for at in 0..udp + UDP_HEADER_LEN + 14 {
            for bit in 0..8 {
                let mut flipped = usual.clone();
                flipped[at] ^= 1 << bit;
                check(&flipped);
                // The same with a right header checksum.
                check(&edit(usual.clone(), at, &flipped[at..=at]));
            }
        }
        for len in IP..usual.len() {
            check(&usual[..len]);
        }
        check(&edit(usual.clone(), udp + 6, &[0, 0]));
        for len in [17, 18, 20, 21, 41, 1800] {
            let build = if udp == UDP_V4 { v4 } else { v6 };
            check(&build(&packet_of(len, &rig)));
        }
        check(&[&usual[..], &[0; 1800]].concat());
    }
}

#[test]
fn neither_another_queue_nor_mapped_addresses_take_a_flows_shortcut() {
    let rig = rig_on_one_cpu(8, 8);
    let usual = v4(&packet_of(100, &rig));
    expect_same_outcome(&rig, &usual, &usual, 0);
    let (source, server) = (CLIENT_V4.to_ipv6_mapped(), SERVER_V4.to_ipv6_mapped());
    let mapped = frame(source, (server, 4433), &packet_of(40, &rig));
    expect_same_outcome(&rig, &usual, &mapped, 1);
}

#[test]
fn the_watchdog_hears_of_a_known_flows_longer_and_cut_frames() {
    let rig = rig_on_one_cpu(2, 2);
    open_shortcut(&rig, &v4(&packet_of(600, &rig)), 1);
    let long = v4(&packet_of(1200, &rig));
    open_shortcut(&rig, &long, 1);
    rig.run(&long[..1024], 1);
    let seen = rig.fast_path.steering.arrivals().unwrap();
    assert_eq!((seen.longest_whole, seen.cut, seen.frames), (1242, 1, 5));
}
