//! What the tests share. Everything here panics where a test cannot go on.

mod client;
mod container;
mod deaf;
mod library;
mod mounts;
mod noq_socket;
mod posing;
mod raw;
mod served;

use std::{
    net::SocketAddr,
    path::PathBuf,
    process::Command,
    time::{Duration, Instant},
};

use quicpath_lab::{Host, Lab, Profile, Quicpath, SERVER_V4, SERVER_V6, output};
use serde_json::Value;

pub(crate) use client::{Client, Http3, client_config, expect_echo, perf_config, transfer};
pub(crate) use container::{Container, IMAGE_USER, Options};
pub(crate) use deaf::DeafClient;
pub(crate) use library::*;
pub(crate) use mounts::{AS_SERVICE, Mounts};
pub(crate) use posing::posing_as;
pub(crate) use quicpath_lab::{PATIENCE, UDP, URING, XDP, XDP_RING, random_bytes};
pub(crate) use raw::{Datagram, Raw, Relay, numbered};
pub(crate) use served::{AS_NOBODY, Served, public_copy, public_folder};

/// In the log of a server whose successor has given up.
pub(crate) const TAKEOVER_FAILED: &str = "takeover failed";

/// For exact counters: no renewal comes for this long after the start.
pub(crate) const LONG_LEASE: Duration = Duration::from_secs(25);

pub(crate) const V4: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(SERVER_V4), 4433);
pub(crate) const V6: SocketAddr = SocketAddr::new(std::net::IpAddr::V6(SERVER_V6), 4433);

/// The flags of each way that `quicpath serve` can move packets.
pub(crate) const BACKENDS: [&str; 7] = [
    "--backend xdp --iface eth0 --engine quinn",
    "--backend uring --engine quinn",
    XDP,
    XDP_RING,
    URING,
    "--uring-sqpoll --uring-zero-copy",
    UDP,
];
pub(crate) const ENGINES: [&str; 2] = ["--engine direct", "--engine quinn"];

/// What a command that must fail says.
pub(crate) fn complaint(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(!output.status.success(), "{command:?} succeeded");
    String::from_utf8(output.stderr).unwrap()
}

pub(crate) fn lab() -> Lab {
    Lab::new(Profile::Wire).unwrap()
}

pub(crate) fn lab_with_queues(queues: u32) -> Lab {
    Lab::with_queues(Profile::Wire, queues, queues).unwrap()
}

/// Runs a shell script on a host, and returns its output.
#[track_caller]
pub(crate) fn run(host: &Host, script: &str) -> String {
    host.run(script).unwrap()
}

/// The sockets and threads that `work` makes stay on the host.
pub(crate) fn inside<T>(host: &Host, work: impl FnOnce() -> T) -> T {
    let _there = host.enter().unwrap();
    work()
}

pub(crate) fn set_mtu(lab: &Lab, mtu: u32) {
    for host in [&lab.client, &lab.server] {
        run(host, &format!("ip link set eth0 mtu {mtu}"));
    }
}

/// One of the statistics of what an interface has sent.
pub(crate) fn sent(host: &Host, interface: &str, name: &str) -> u64 {
    let links = host
        .json(&format!("ip -json -s -s link show {interface}"))
        .unwrap();
    links[0]["stats64"]["tx"][name].as_u64().unwrap()
}

/// `quicpath` on a host. Spaces separate the arguments.
pub(crate) fn quicpath(host: &Host, args: &str) -> Command {
    Quicpath::on(host, built("quicpath")).command(args)
}

/// What `quicpath doctor` finds on `eth0`.
pub(crate) struct Doctor(Value);

impl Doctor {
    /// `quicpath` is the command up to `doctor`.
    pub(crate) fn ask(mut quicpath: Command, flags: &str) -> Self {
        quicpath.args(["doctor", "--json", "--iface", "eth0"]);
        let report = output(quicpath.args(flags.split_whitespace())).unwrap();
        Self(serde_json::from_str(&report).unwrap())
    }

    /// The back end that a server would have, and whether in zero-copy mode.
    pub(crate) fn verdict(&self) -> (&str, bool) {
        (
            self.0["backend"].as_str().unwrap(),
            self.0["zero_copy"] == true,
        )
    }

    /// One finding's detail and remedy.
    pub(crate) fn says(&self, name: &str) -> String {
        let mut findings = self.0["findings"].as_array().unwrap().iter();
        let finding = findings.find(|it| it["name"] == name).expect(name);
        (["detail", "remedy"].map(|part| finding[part].as_str().unwrap_or_default())).join("; ")
    }
}

/// A message must name these things: flags, paths, values or commands, and never its own wording.
#[track_caller]
pub(crate) fn assert_names(message: &str, names: &[&str]) {
    for name in names {
        assert!(message.contains(name), "{name:?} is not in: {message}");
    }
}

/// A file that cargo built with these tests.
pub(crate) fn built(name: &str) -> PathBuf {
    let this_program = std::env::current_exe().unwrap();
    let path = this_program.ancestors().nth(2).unwrap().join(name);
    assert!(
        path.exists(),
        "{path:?} is not built; run `cargo xtask test`"
    );
    path
}

/// Runs the calling test in a process of its own, unless it is there already. A child that
/// another test starts holds a copy of every descriptor for a moment, which delays a close.
///
/// True if the test has passed in that other process, so that the caller has nothing left to do.
pub(crate) fn passed_alone() -> bool {
    const ALONE: &str = "QUICPATH_TEST_IS_ALONE";
    let test = std::thread::current();
    let Some(name) = test
        .name()
        .filter(|&name| name != "main" && std::env::var_os(ALONE).is_none())
    else {
        return false;
    };
    let mut this_program = Command::new(std::env::current_exe().unwrap());
    let output = this_program
        .args(["--include-ignored", "--exact", name])
        .env(ALONE, "1")
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(
        output.status.success() && report.contains(" 1 passed"),
        "{report}"
    );
    true
}

pub(crate) async fn expect_no_program(lab: &Lab) {
    eventually("the XDP program to go", || {
        lab.server.xdp_program().unwrap().is_none()
    })
    .await;
}

/// Awaits `future`, and panics if that takes longer than `PATIENCE`.
///
/// Unlike tokio's `timeout` it does not poll once more at the end, which would hide a lost wake-up.
#[track_caller]
pub(crate) fn soon<T>(future: impl IntoFuture<Output = T>) -> impl Future<Output = T> {
    let caller = std::panic::Location::caller();
    async move {
        tokio::select! {
            biased;
            () = tokio::time::sleep(PATIENCE) => panic!("timed out at {caller}"),
            value = future => value,
        }
    }
}

pub(crate) async fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "never happened: {what}");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

/// Enough exchanges for a flow to count as busy, however slow its test is between them.
async fn keep_busy(exchange: impl AsyncFn()) {
    for _ in 0..20 {
        exchange().await;
        tokio::time::sleep(Duration::from_millis(3)).await;
    }
}

/// Keeps a flow busy until something holds.
pub(crate) async fn busy_until(exchange: impl AsyncFn(), mut holds: impl FnMut() -> bool) {
    soon(async {
        while !holds() {
            keep_busy(&exchange).await;
        }
    })
    .await;
}

/// Repeats `round` until the host's UDP stack receives none of it, so its flows have inbound leases.
pub(crate) async fn expect_all_by_xdp(host: &Host, round: impl AsyncFn()) {
    repeat_until_unseen(|| host.udp_counters().unwrap().received, round).await;
}

/// The same until the stack sends none of it either.
pub(crate) async fn expect_both_ways_by_xdp(host: &Host, round: impl AsyncFn()) {
    let by_kernel = || host.udp_counters().map(|it| it.received + it.sent).unwrap();
    repeat_until_unseen(by_kernel, round).await;
}

async fn repeat_until_unseen(by_kernel: impl Fn() -> u64, round: impl AsyncFn()) {
    soon(async {
        loop {
            let before = by_kernel();
            round().await;
            if by_kernel() == before {
                return;
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    })
    .await;
}

/// For what a busy machine can spoil now and then. More attempts would hide a fault.
#[track_caller]
pub(crate) fn within_attempts(what: &str, mut holds: impl FnMut() -> bool) {
    assert!((0..5).any(|_| holds()), "not in five attempts: {what}");
}
