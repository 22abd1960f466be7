//! Generated frames go to the fast path and to a plain socket, and both deliver the same datagrams.
//! Each is a frame of a flow that has a lease, or a mutation of one.

use std::{
    collections::BTreeSet,
    io::Write,
    net::{Ipv4Addr, Ipv6Addr},
};

use etherparse::checksum::Sum16BitWords;
use fastrand::Rng;
use quicpath_lab::{CLIENT_MAC, CLIENT_V4, CLIENT_V6, Lab, SERVER_MAC, SERVER_V4, SERVER_V6};

use crate::support::*;

const FRAMES: u32 = 20_000;
/// Fewer than a veth's receive queue holds.
const BATCH: usize = 100;
/// The kernel takes the first, which is too short for a connection ID. Each arrives last on its way.
const MARKERS: [&[u8]; 2] = [&[0x7f], &[0x7f; 30]];

/// The documented differences, which a frame may be made to show.
#[derive(Clone, Copy, PartialEq)]
enum Difference {
    None,
    /// Only the socket checks it.
    WrongUdpChecksum,
    /// Only the socket takes it.
    MappedSource,
}

/// Usually the first.
fn mostly<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[if rng.u8(..16) == 0 {
        rng.usize(..choices.len())
    } else {
        0
    }]
    .clone()
}

fn checksum(parts: &[&[u8]]) -> [u8; 2] {
    Sum16BitWords::new()
        .add_slice(&parts.concat())
        .to_ones_complement_with_no_zero()
        .to_ne_bytes()
}

/// A length that is usually right.
fn length(rng: &mut Rng, len: usize) -> [u8; 2] {
    (mostly(
        rng,
        &[len, len, len + 1, len.saturating_sub(1), 0, 7, 65_535],
    ) as u16)
        .to_be_bytes()
}

/// Usually with the DSCP that the lease is for.
fn traffic_class(rng: &mut Rng) -> u8 {
    rng.u8(..) & mostly(rng, &[0b11, 0xff])
}

/// The payload carries the frame's number, if it is long enough.
fn udp(rng: &mut Rng, number: u32, addresses: &[u8], difference: &mut Difference) -> Vec<u8> {
    let mut payload = vec![0; mostly(rng, &[40, 6, 17, 18, 19, 1200, 1400])];
    rng.fill(&mut payload);
    // A short header, usually.
    payload[0] &= mostly(rng, &[0x7f, 0xff]);
    payload[1..5].copy_from_slice(&number.to_be_bytes());
    let ports = [
        mostly(rng, &[5000u16, 0, 4433, 65_535]),
        mostly(rng, &[4433, 4434, 0]),
    ]
    .map(u16::to_be_bytes);
    let len = length(rng, 8 + payload.len());
    let mut udp = [&ports[0][..], &ports[1], &len, &[0; 2], &payload].concat();
    let covered = udp.len().min(u16::from_be_bytes(len).into());
    let right = checksum(&[addresses, &[0, 17], &len, &udp[..covered]]);
    let wrong = if right == [1, 1] { [2, 2] } else { [1, 1] };
    let sum = mostly(rng, &[right, [0; 2], wrong]);
    if sum == wrong && *difference == Difference::None {
        *difference = Difference::WrongUdpChecksum;
    }
    udp[6..8].copy_from_slice(&sum);
    udp
}

fn ipv4(rng: &mut Rng, number: u32, difference: &mut Difference) -> Vec<u8> {
    let odd = "0.0.0.0 0.1.2.3 127.0.0.1 224.0.0.1 240.0.0.1 255.255.255.255 10.77.0.255 10.77.0.0 10.77.0.3 169.254.1.1 192.0.2.1";
    let odd: Vec<Ipv4Addr> = odd.split(' ').map(|ip| ip.parse().unwrap()).collect();
    let source = mostly(rng, &[&[CLIENT_V4, SERVER_V4][..], &odd].concat());
    let addresses = [
        source.octets(),
        mostly(rng, &[&[SERVER_V4][..], &odd].concat()).octets(),
    ]
    .concat();
    let udp = udp(rng, number, &addresses, difference);
    let options: &[u8] = mostly(
        rng,
        &[
            &[][..],
            &[1, 1, 1, 0],
            &[0x94, 4, 0, 0],
            &[0x83, 7, 4, 1, 2, 3, 4, 0],
            &[7, 99, 0, 0],
        ],
    );
    let first = 0x45 + options.len() as u8 / 4;
    let mut header = [
        &[mostly(rng, &[first, first, 0x44, 0x65]), traffic_class(rng)][..],
        &length(rng, 20 + options.len() + udp.len()),
        &(number as u16).to_be_bytes(),
        &mostly(rng, &[[0x40, 0], [0, 0], [0x80, 0], [0x20, 0], [0, 1]]),
        &[
            mostly(rng, &[64, 0, 1, 255]),
            mostly(rng, &[17, 17, 6, 136]),
            0,
            0,
        ],
        &addresses,
        options,
    ]
    .concat();
    let right = checksum(&[&header]);
    header[10..12].copy_from_slice(&mostly(rng, &[right, right, [!right[0], 1]]));
    [&[8, 0][..], &header, &udp].concat()
}

fn ipv6(rng: &mut Rng, number: u32, difference: &mut Difference) -> Vec<u8> {
    let odd = ":: ::1 ::2 ::10.77.0.2 ::ffff:10.77.0.1 ::ffff:127.0.0.1 fe80::2 fec0::2 ff02::1 fd77:: fd77::3 2001:db8::1";
    let odd: Vec<Ipv6Addr> = odd.split(' ').map(|ip| ip.parse().unwrap()).collect();
    let source = mostly(rng, &[&[CLIENT_V6, SERVER_V6][..], &odd].concat());
    if source.to_ipv4_mapped().is_some() {
        *difference = Difference::MappedSource;
    }
    let addresses = [
        source.octets(),
        mostly(rng, &[&[SERVER_V6][..], &odd].concat()).octets(),
    ]
    .concat();
    let udp = udp(rng, number, &addresses, difference);
    let (padding, atomic_fragment) = (
        &[17, 0, 1, 4, 0, 0, 0, 0][..],
        &[17, 0, 0, 0, 0, 0, 0, 1][..],
    );
    let (next, extension) = mostly(
        rng,
        &[
            (17, &[][..]),
            (0, padding),
            (60, padding),
            (44, atomic_fragment),
            (43, padding),
            (59, &[]),
        ],
    );
    let class = traffic_class(rng);
    [
        &[
            0x86,
            0xdd,
            mostly(rng, &[0x60, 0x60, 0x40]) | class >> 4,
            class << 4 | rng.u8(..16),
            rng.u8(..),
            rng.u8(..),
        ][..],
        &length(rng, extension.len() + udp.len()),
        &[next, mostly(rng, &[64, 0, 1, 255])],
        &addresses,
        extension,
        &udp,
    ]
    .concat()
}

fn frame(rng: &mut Rng, number: u32) -> (Vec<u8>, Difference) {
    let mut difference = Difference::None;
    let packet = if rng.bool() { ipv4 } else { ipv6 }(rng, number, &mut difference);
    let to = mostly(rng, &[SERVER_MAC, [0xff; 6], [2; 6], [1, 0, 0x5e, 0, 0, 1]]);
    let tag: &[u8] = mostly(
        rng,
        &[
            &[][..],
            &[0x81, 0, 0, 0],
            &[0x81, 0, 0, 7],
            &[0x88, 0xa8, 0, 7],
        ],
    );
    let mut frame = [
        &to[..],
        &mostly(rng, &[CLIENT_MAC, SERVER_MAC, [0; 6]]),
        tag,
        &packet,
    ]
    .concat();
    let (len, cut) = (frame.len(), rng.usize(18..frame.len()));
    frame.resize(mostly(rng, &[len, len + 1, len + 18, len - 1, cut]), 0xee);
    (frame, difference)
}

/// What the server's socket delivers, sorted.
async fn deliveries(
    lab: &Lab,
    server: &mut Raw,
    frames: &[(Vec<u8>, Difference)],
) -> Vec<Datagram> {
    let (mut client, mut delivered) = (Raw::plain(&lab.client, "0.0.0.0:6000"), Vec::new());
    server.meet(&mut client, V4).await;
    let mut leased = Raw::plain(&lab.client, "[::]:5000");
    for address in [V4, V6] {
        server.meet(&mut leased, address).await;
    }
    let mut wire = lab.client.packet_socket("eth0").unwrap();
    // On one CPU, so that nothing overtakes.
    let mut one = rustix::thread::CpuSet::new();
    one.set(rustix::thread::sched_getcpu());
    rustix::thread::sched_setaffinity(None, &one).unwrap();
    for batch in frames.chunks(BATCH) {
        for (frame, _) in batch {
            wire.write_all(frame).unwrap();
        }
        for marker in MARKERS {
            client.send(&Datagram::to(V4, marker)).await;
        }
        let mut markers = 0;
        while markers < MARKERS.len() {
            match server.receive().await {
                marker if marker.peer.port() == 6000 => markers += 1,
                datagram => delivered.push(datagram),
            }
        }
    }
    delivered.sort_by(|a, b| (&a.payload, a.peer).cmp(&(&b.payload, b.peer)));
    delivered
}

#[tokio::test]
async fn the_fast_path_delivers_what_a_socket_does() {
    let seed = std::env::var("QUICPATH_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut rng = Rng::with_seed(seed);
    let frames: Vec<_> = (0..FRAMES).map(|number| frame(&mut rng, number)).collect();
    let labs = [lab(), lab()];
    for lab in &labs {
        run(
            &lab.server,
            "for file in /proc/sys/net/ipv4/conf/*/rp_filter; do echo 0 > $file; done",
        );
    }
    let mut fast = Raw::quicpath(&labs[0].server, xdp().lease(LONG_LEASE));
    let ours = deliveries(&labs[0], &mut fast, &frames).await;
    let oracle = deliveries(
        &labs[1],
        &mut Raw::plain(&labs[1].server, "[::]:4433"),
        &frames,
    )
    .await;

    let origin = |datagram: &Datagram| {
        Some(&frames[u32::from_be_bytes(*datagram.payload.get(1..)?.first_chunk()?) as usize])
    };
    let except = |delivered: &[Datagram], excused| -> Vec<Datagram> {
        let counts = |datagram: &&Datagram| {
            origin(datagram).is_none_or(|(_, difference)| *difference != excused)
        };
        delivered.iter().filter(counts).cloned().collect()
    };
    let (same, expected) = (
        except(&ours, Difference::WrongUdpChecksum),
        except(&oracle, Difference::MappedSource),
    );
    assert!(
        same.len() < ours.len() && expected.len() < oracle.len(),
        "both differences were seen"
    );
    for (ours, oracle) in same.iter().zip(&expected) {
        assert_eq!(
            ours,
            oracle,
            "seed {seed}, from {:02x?} and {:02x?}",
            origin(ours).map(|it| &it.0),
            origin(oracle).map(|it| &it.0)
        );
    }
    assert_eq!(same.len(), expected.len());

    let steering = fast.stats().steering;
    assert!(fast.count("rx_xsk") > 5000 && steering.get("pass_other_link") > Some(500));
    let unseen = steering
        .iter()
        .filter(|&(name, count)| count == 0 && name.starts_with("pass_"));
    assert_eq!(
        BTreeSet::from_iter(unseen.map(|(name, _)| name)),
        ["pass_older_process", "pass_other_queue", "pass_too_long"].into()
    );
}
