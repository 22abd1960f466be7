//! The cases of each scenario.

mod adoption;
mod terms;

use std::time::Duration;

use quicpath_app::load::{Pace, Until};

use crate::{
    case::{Case, Handshake, LEASE, Load, Probe},
    contender::Contender::{self, *},
    scenario::Scenario,
    setup::{Path, Protocol},
};
use terms::{FEWEST_PAIRS, MOST_SOCKETS, RUN_TIME, compare, once, point, repeated, step};

const MB: u64 = 1_000_000;
const REPLY: u64 = 1024;
const DATAGRAM: u64 = 200;
/// A server buffers about a megabyte of each long response.
const MOST_OUTSTANDING_BYTES: u64 = 135 * MB;

const OURS: [Contender; 4] = [Quinn, Xdp, Uring, Udp];
const ON_QUINN_ENGINE: [Contender; 3] = [XdpQuinn, UringQuinn, UdpQuinn];
const PEERS: [Contender; 5] = [Ngtcp2, S2nQuic, S2nQuicXdp, Msquic, QuicGo];

/// `cores` is how many the server's host has.
pub(crate) fn cases(scenario: Scenario, cores: usize) -> Vec<Case> {
    let headline = |connections, load| {
        let contenders = everyone_and(&[XdpRing, QuinnTuned]);
        Case::new(connections, &contenders, [compare("", load).pairs(12)]).budget(6)
    };
    let datagrams = |protocol, load| headline(64, load).with(|setup| setup.protocol = protocol);
    match scenario {
        Scenario::Download => vec![headline(1, download())],
        Scenario::Upload => vec![headline(1, upload())],
        Scenario::Rpc => vec![headline(64, rpc(64))],
        Scenario::Echo => vec![datagrams(Protocol::Echo, echo(DATAGRAM))],
        Scenario::FanOut => vec![datagrams(Protocol::FanOut, repeated(DATAGRAM, 1))],
        Scenario::Latency => vec![light_latency(), heavy_latency()],
        Scenario::Handshakes => vec![handshakes()],
        Scenario::Adoption => adoption::work(cores),
        Scenario::AdoptionLatency => adoption::latency(cores),
        Scenario::Ladder => vec![ladder()],
        Scenario::Ttlb => ttlb(),
        Scenario::Sizes => vec![sizes()],
        Scenario::Concurrency => [1, 64, 1024, 8192].map(concurrency).into(),
        Scenario::Files => [(Xdp, XdpFiles), (Uring, UringFiles)].map(files).into(),
        Scenario::Crowd => vec![crowd()],
        Scenario::Leases => leases(),
        Scenario::Junk => [(Xdp, XdpJunk), (Uring, UringJunk)].map(junk).into(),
        Scenario::Breakdown => breakdown(),
        Scenario::Matrix => matrix(),
        Scenario::Lossy => [(0.0, 3), (0.1, 7), (1.0, 25)].map(lossy).into(),
        Scenario::Bottleneck => vec![bottleneck()],
        Scenario::Packets => packets(),
        Scenario::Scaling => scaling(cores),
        Scenario::Memory => vec![memory()],
        Scenario::Unbatched => vec![unbatched()],
        Scenario::UringOptions => uring_options(),
        Scenario::All => Vec::new(),
    }
}

fn everyone_and(more: &[Contender]) -> Vec<Contender> {
    [&OURS[..], &ON_QUINN_ENGINE, &PEERS, more].concat()
}

fn light_latency() -> Case {
    let fixed_rate = Load {
        pace: Pace::Open(Duration::from_micros(200)),
        until: Until::Time(2 * RUN_TIME),
        ..rpc(1)
    };
    let steps = [
        compare("one outstanding", rpc(1)),
        compare("5,000 a second", fixed_rate),
    ];
    let contenders = everyone_and(&[XdpBusy, UringBusy, QuinnTuned]);
    Case::new(1, &contenders, steps).budget(4)
}

/// A worker pauses to gather packets from 30,000 a second on. One rate is on each side of that.
fn heavy_latency() -> Case {
    let fixed_rate = Load {
        pace: Pace::Open(Duration::from_micros(50)),
        until: Until::Time(2 * RUN_TIME),
        ..rpc(64)
    };
    let steps = [
        compare("20,000 a second on 64 connections", fixed_rate),
        compare(
            "40,000 a second on 64 connections",
            Load {
                pace: Pace::Open(Duration::from_micros(25)),
                ..fixed_rate
            },
        ),
        compare("64 outstanding", rpc(64)),
    ];
    Case::new(64, &[&OURS[..], &ON_QUINN_ENGINE].concat(), steps).budget(4)
}

fn handshakes() -> Case {
    let steps = [
        compare("full", repeated(1, 16).after(Handshake::Full)),
        compare("resumed", repeated(1, 16).after(Handshake::Resumed)),
        compare("144 at once", once(0, 144).after(Handshake::Full)),
    ];
    Case::new(0, &everyone_and(&[QuinnTuned]), steps).with(|setup| setup.sockets = 144)
}

fn ladder() -> Case {
    let contenders = [
        Quinn, Sendmsg, Sendmmsg, Udp, Uring, Xdp, XdpRing, Nginx, NginxTcp,
    ];
    Case::new(
        1,
        &contenders,
        [compare("", once(100 * MB, 10)).pairs(pairs_for(1000 * MB))],
    )
    .with(|setup| (setup.protocol, setup.counts_syscalls) = (Protocol::Http, true))
}

fn ttlb() -> Vec<Case> {
    let case = |contenders: &[Contender], sizes: &[u64]| {
        let steps = sizes.iter().flat_map(|megabytes| {
            [1, 11, 51].map(|clients| {
                let load = once(megabytes * MB, clients).after(Handshake::Full);
                point(
                    &format!("{megabytes} MB"),
                    clients as u64,
                    &format!("× {clients}"),
                    load,
                )
                .pairs(pairs_for(megabytes * MB * clients as u64))
            })
        });
        Case::new(0, contenders, steps)
            .with(|setup| (setup.sockets, setup.counts_syscalls) = (51, true))
            .budget(2)
    };
    // The control leaves out the runs that take minutes.
    vec![
        case(&[Xdp, Uring], &[1, 10, 50, 80]),
        case(&[Quinn], &[1, 10]),
    ]
}

fn sizes() -> Case {
    let steps = ["2 KB", "20 KB", "200 KB", "2 MB", "20 MB", "200 MB", "2 GB"];
    let steps = (3..).zip(steps).map(|(exponent, name)| {
        let size = 2 * 10u64.pow(exponent);
        point("", size, name, repeated(size, 1)).pairs(pairs_for(size))
    });
    Case::new(1, &OURS, steps).budget(2)
}

fn concurrency(connections: usize) -> Case {
    let steps = [("9 B", 9), ("12 KB", 12_000), ("2.1 MB", 2_100_000)].map(|(name, size)| {
        let outstanding = connections.min((MOST_OUTSTANDING_BYTES / size) as usize);
        let text = if outstanding < connections {
            format!("× {connections}, {outstanding} at once")
        } else {
            format!("× {connections}")
        };
        point(name, connections as u64, &text, repeated(size, outstanding))
    });
    let contenders = [Quinn, Xdp, Uring, UringSqpoll, Nginx, NginxTcp];
    Case::new(connections, &contenders, steps)
        .with(|setup| setup.protocol = Protocol::Http)
        .budget(2)
}

fn files((plain, files): (Contender, Contender)) -> Case {
    let step = compare(&plain.to_string(), download()).pairs(12);
    Case::new(1, &[plain, files], [step]).against(plain)
}

fn crowd() -> Case {
    // So that the warm-up and each run reach every connection.
    let round = Load {
        until: Until::Requests(10_000),
        ..rpc(64)
    };
    // A connection that is asked again within 25 ms saves an ACK. At this rate none is.
    let fixed_rate = Load {
        pace: Pace::Open(Duration::from_micros(100)),
        ..round
    };
    let steps = [("10,000 a second", fixed_rate), ("64 outstanding", round)]
        .map(|(name, load)| compare(name, load).pairs(8));
    Case::new(1_000, &[Xdp, XdpCrowd], steps).against(Xdp)
}

fn leases() -> Vec<Case> {
    let load = Load {
        until: Until::Time(LEASE),
        ..rpc(64)
    };
    let busy = |connections, probe| {
        let step = step(&format!("{connections} flows"), probe).pairs(6);
        Case::new(connections, &[Xdp], [step])
    };
    let short = [("handshake", 0), ("one request", REPLY)]
        .map(|(name, len)| compare(name, repeated(len, 16).after(Handshake::Full)).pairs(30));
    let short = Case::new(0, &[Xdp], short);
    let probes = [Probe::Compare(load), Probe::Shares(load)].into_iter();
    let cases = probes.flat_map(|probe| [64, 10_000].map(|connections| busy(connections, probe)));
    let scatter = |case: Case| case.against(Udp).with(|setup| setup.path = Path::Scattered);
    cases.chain([short]).map(scatter).collect()
}

fn junk((calm, flooded): (Contender, Contender)) -> Case {
    let fixed_rate = Load {
        pace: Pace::Open(Duration::from_micros(500)),
        until: Until::Time(5 * RUN_TIME),
        ..rpc(64)
    };
    let steps = [("2,000 a second", fixed_rate), ("rpc", rpc(64))]
        .map(|(name, load)| compare(&format!("{calm}, {name}"), load).pairs(6));
    Case::new(64, &[calm, flooded], steps).against(calm)
}

fn breakdown() -> Vec<Case> {
    let case = |(name, connections, load)| {
        Case::new(
            connections,
            &[Quinn, Xdp, XdpRing, Uring],
            [step(name, Probe::Profile(load))],
        )
        .budget(2)
    };
    basic_loads().map(case).into()
}

fn matrix() -> Vec<Case> {
    let case = |(name, connections, load)| {
        Case::new(
            connections,
            &[Quinn, Xdp, XdpClient, XdpBoth],
            [compare(name, load)],
        )
        .with(|setup| setup.sockets = 1)
    };
    basic_loads().map(case).into()
}

fn lossy((percent, pairs): (f64, u16)) -> Case {
    let size = if percent < 1.0 { 2 * MB } else { MB / 2 };
    Case::new(
        1,
        &OURS,
        [compare(&format!("{percent}% loss"), once(size, 1)).pairs(pairs)],
    )
    .with(|setup| setup.path = Path::Lossy(percent / 100.0))
}

fn bottleneck() -> Case {
    Case::new(1, &[Quinn, Xdp, Uring], [compare("", once(2 * MB, 1))])
        .with(|setup| setup.path = Path::Bottleneck)
}

fn packets() -> Vec<Case> {
    vec![
        Case::new(64, &OURS, [compare("echo", echo(100))])
            .with(|setup| setup.protocol = Protocol::UdpEcho),
        Case::new(0, &[Xdp], [step("XDP program", Probe::XdpProgram)]),
    ]
}

fn scaling(cores: usize) -> Vec<Case> {
    let doubling = (0..)
        .map(|power| 1 << power)
        .take_while(|&workers| workers < cores);
    let case = |workers: usize, contenders: &[Contender], step| {
        Case::new(256, contenders, [step]).with(|setup| setup.workers = workers)
    };
    let sweep = doubling.chain([cores]).map(|workers| {
        case(
            workers,
            &OURS,
            point(
                "",
                workers as u64,
                &format!("{workers} of {cores} cores"),
                rpc(256),
            ),
        )
    });
    // Stock quinn is left out: a connection whose port changes may reach another endpoint, and end.
    let migration = step(&format!("{cores} workers"), Probe::Migration(rpc(256)));
    sweep
        .chain([case(cores, &[Xdp, Uring], migration)])
        .collect()
}

fn memory() -> Case {
    let counts = [("idle", 0), ("1,000", 1_000), ("10,000", 10_000)];
    let steps = counts.map(|(name, count)| step(name, Probe::Memory(count)));
    Case::new(0, &[&OURS[..], &PEERS].concat(), steps).with(|setup| setup.sockets = MOST_SOCKETS)
}

fn unbatched() -> Case {
    let fetch = |size| repeated(size, 1).after(Handshake::Resumed);
    let steps = [
        compare("a connection for each 1 KB", fetch(REPLY)),
        compare("a connection for each 1 MB", fetch(MB)),
        compare("a connection for 80 MB", fetch(80 * MB)),
        compare("two downloads of 50 MB", once(50 * MB, 2)),
    ];
    Case::new(2, &[Sendmsg, Uring], steps)
        .with(|setup| setup.counts_syscalls = true)
        .against(Sendmsg)
}

fn uring_options() -> Vec<Case> {
    let case = |(name, connections, load)| {
        Case::new(connections, &[UringZc, UringSqpoll], [compare(name, load)]).against(Uring)
    };
    basic_loads().map(case).into()
}

/// Runs of a gigabyte take seconds, and get one pair in each order.
fn pairs_for(bytes: u64) -> u16 {
    if bytes < 1000 * MB { FEWEST_PAIRS } else { 2 }
}

/// Each with its name and its number of connections.
fn basic_loads() -> [(&'static str, usize, Load); 3] {
    [
        ("download", 1, download()),
        ("upload", 1, upload()),
        ("rpc", 64, rpc(64)),
    ]
}

fn download() -> Load {
    once(50 * MB, 1)
}

fn upload() -> Load {
    Load {
        upload: 50 * MB,
        ..once(0, 1)
    }
}

fn echo(size: u64) -> Load {
    Load {
        upload: size,
        ..repeated(size, 64)
    }
}

fn rpc(outstanding: usize) -> Load {
    repeated(REPLY, outstanding)
}
