//! What the tests share. Everything here panics where a test cannot go on.

mod client;
mod container;
mod deaf;
mod noq_socket;
mod posing;
mod raw;
mod relay;
mod served;

use std::{
    net::SocketAddr,
    path::PathBuf,
    time::{Duration, Instant},
};

use quicpath::{Backend, Builder};
use quicpath_lab::{Host, Lab, Profile, SERVER_V4, SERVER_V6};

pub(crate) use client::{Client, Http3, client_config};
pub(crate) use container::{Container, IMAGE_USER, Options};
pub(crate) use deaf::DeafClient;
pub(crate) use posing::posing_as;
pub(crate) use raw::{Datagram, Raw};
pub(crate) use relay::Relay;
pub(crate) use served::{AS_NOBODY, Served, public_copy, public_folder};

/// Far more than anything takes. No test asserts a speed.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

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
pub(crate) const URING: &str = "--backend uring";
pub(crate) const UDP: &str = "--backend udp";
pub(crate) const XDP: &str = "--backend xdp --iface eth0";
pub(crate) const XDP_RING: &str = "--backend xdp --iface eth0 --tx xdp";

/// The library's builder for xdp, uring and udp.
pub(crate) fn each_back_end() -> [Builder; 3] {
    [Backend::Xdp, Backend::Uring, Backend::Udp]
        .map(|it| Builder::new().interface("eth0").backend(it))
}

/// What a command that must fail says.
pub(crate) fn complaint(command: &mut std::process::Command) -> String {
    let output = command.output().unwrap();
    assert!(!output.status.success(), "{command:?} succeeded");
    String::from_utf8(output.stderr).unwrap()
}

pub(crate) fn lab() -> Lab {
    Lab::new(Profile::Wire).unwrap()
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
    let mut this_program = std::process::Command::new(std::env::current_exe().unwrap());
    let output = this_program
        .args(["--exact", name])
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

pub(crate) fn random_bytes(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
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
    let by_kernel = || host.udp_counters().unwrap().received;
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

/// The sum of a counter over the workers.
pub(crate) fn total(monitor: &quicpath::Monitor, name: &str) -> u64 {
    let workers = monitor.stats().unwrap().workers;
    workers.iter().map(|worker| worker.get(name).unwrap()).sum()
}
