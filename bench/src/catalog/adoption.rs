//! An ordinary program against itself, after each step of moving it to quicpath.

use std::time::Duration;

use quicpath_app::load::{Pace, Until};

use super::{
    DATAGRAM, download, echo, rpc,
    terms::{RUN_TIME, compare, repeated},
    upload,
};
use crate::{
    case::{Case, Handshake, Load},
    contender::Contender::{self, *},
    setup::Protocol,
};

const STEPS: [Contender; 5] = [OneCall, OneCallUring, OneCallUdp, Acceptor, Closure];

/// A second thread shares its core with the client on a small machine.
fn runtimes(cores: usize) -> impl Iterator<Item = (usize, &'static str)> {
    [(1, "one thread"), (2, "two threads")]
        .into_iter()
        .take(cores)
}

pub(super) fn work(cores: usize) -> Vec<Case> {
    let loads = [
        ("rpc", Protocol::Perf, 64, rpc(64)),
        ("echo", Protocol::Echo, 64, echo(DATAGRAM)),
        ("fan-out", Protocol::FanOut, 64, repeated(DATAGRAM, 1)),
        ("download", Protocol::Perf, 1, download()),
        ("upload", Protocol::Perf, 1, upload()),
        (
            "handshakes",
            Protocol::Perf,
            0,
            repeated(1, 16).after(Handshake::Full),
        ),
    ];
    let cases = |baseline, contenders: &'static [Contender], workers, program: &'static str| {
        loads.map(|(name, protocol, connections, load)| {
            let step = compare(&format!("{name}, {program}"), load).pairs(12);
            Case::new(connections, contenders, [step])
                .against(baseline)
                .with(|setup| {
                    (setup.protocol, setup.workers) = (protocol, workers);
                    setup.sockets = if connections == 0 { 64 } else { connections };
                })
        })
    };
    let on_quinn =
        runtimes(cores).flat_map(|(workers, name)| cases(Ordinary, &STEPS, workers, name));
    on_quinn
        .chain(cases(Noq, &[NoqOneCall], 1, "noq"))
        .collect()
}

pub(super) fn latency(cores: usize) -> Vec<Case> {
    let steady = Load {
        pace: Pace::Open(Duration::from_micros(500)),
        until: Until::Time(2 * RUN_TIME),
        ..rpc(16)
    };
    let case = |(workers, runtime)| {
        let steps = [
            ("one outstanding", rpc(1)),
            ("2,000 a second", steady),
            (
                "the same beside handshakes",
                steady.after(Handshake::Beside),
            ),
        ];
        let steps =
            steps.map(|(name, load)| compare(&format!("{name}, {runtime}"), load).pairs(10));
        Case::new(16, &STEPS, steps)
            .against(Ordinary)
            .with(|setup| setup.workers = workers)
    };
    runtimes(cores).map(case).collect()
}
