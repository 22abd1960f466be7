//! A veth is left without the XDP program while it gets mostly bulk.

use std::{
    env,
    net::{SocketAddr, UdpSocket},
    time::{Duration, Instant},
};

use quicpath::{Builder, FallbackKind, Monitor};
use quicpath_lab::{Lab, Process, output};

use super::{privileges::this_test, serve_echo};
use crate::support::*;

const IS_PROGRAM: &str = "QUICPATH_TEST_IS_PROGRAM";
const BULK: usize = 60_000;
const SMALL: usize = 50;

/// Sends to another of the server's ports. Returns whether `holds` did within the time.
async fn send_until(lab: &Lab, len: usize, time: Duration, holds: impl Fn() -> bool) -> bool {
    let sink = SocketAddr::new(V4.ip(), 9);
    let _sink = inside(&lab.server, || UdpSocket::bind(sink).unwrap());
    let socket = inside(&lab.client, || UdpSocket::bind("0.0.0.0:0").unwrap());
    let (payload, start) = (vec![0; len], Instant::now());
    while !holds() && start.elapsed() < time {
        // A server without packets of its own stops looking at the interface.
        socket.send_to(&[0x40; SMALL], V4).unwrap();
        for _ in 0..200 {
            socket.send_to(&payload, sink).unwrap();
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    holds()
}

fn is_attached(lab: &Lab) -> bool {
    lab.server.xdp_program().unwrap().is_some()
}

fn serve(lab: &Lab, builder: Builder, address: SocketAddr) -> Monitor {
    let datapath = bind(lab, builder.listen(address).workers(1));
    let monitor = datapath.monitor();
    tokio::spawn(serve_echo(datapath.into_server(server_config()).unwrap()));
    monitor
}

fn lacks(monitor: &Monitor, kind: FallbackKind) -> bool {
    monitor.fallbacks().iter().any(|it| it.kind == kind)
}

/// Runs the calling test again as a service with the one call, in which this never returns.
async fn start_service() -> (Lab, tempfile::TempDir, Process) {
    if env::var_os(IS_PROGRAM).is_some() {
        let endpoint = quicpath::server(server_config(), V4).unwrap();
        quicpath::drop_capabilities().unwrap();
        eprintln!("serving");
        panic!("{:?}", serve_echo(endpoint).await);
    }
    let (lab, folder) = (lab(), public_folder());
    let mut command = this_test(&folder, &lab, &AS_SERVICE);
    let mut program = Process::start(command.env(IS_PROGRAM, "1")).unwrap();
    (program.wait_until(|it| Ok(it.log().contains("serving\n")))).unwrap();
    (lab, folder, program)
}

async fn send_bulk_until_detached(lab: &Lab) {
    assert!(send_until(lab, BULK, PATIENCE, || !is_attached(lab)).await);
}

#[tokio::test]
async fn the_one_call_steps_aside_and_comes_back_without_its_capabilities() {
    let (lab, _folder, program) = start_service().await;
    let connection = Client::on(&lab.client).perf(V4).await;
    expect_all_by_xdp(&lab.server, || expect_echo(&connection, 10_000)).await;

    send_bulk_until_detached(&lab).await;
    expect_echo(&connection, 1_000_000).await;
    eventually("a line", || program.log().contains("bulk")).await;
    assert!(send_until(&lab, SMALL, PATIENCE, || is_attached(&lab)).await);
    expect_both_ways_by_xdp(&lab.server, || expect_echo(&connection, 1000)).await;
}

#[tokio::test]
async fn a_server_that_starts_meanwhile_gets_the_hook_only_once_its_owner_ends() {
    let (lab, _folder, owner) = start_service().await;
    let owners = lab.server.xdp_program().unwrap();
    send_bulk_until_detached(&lab).await;
    let address = SocketAddr::new(V4.ip(), 4434);
    let second = serve(&lab, Builder::new(), address);
    let waits = || lacks(&second, FallbackKind::Xdp);
    assert!(waits() && !is_attached(&lab));
    let mut insisting = quicpath(&lab.server, "serve --backend xdp --listen 10.77.0.1:4435");
    assert_names(&complaint(&mut insisting), &["eth0", "queue 0"]);
    let connection = Client::on(&lab.client).perf(address).await;

    assert!(send_until(&lab, SMALL, PATIENCE, || is_attached(&lab)).await);
    assert_eq!(lab.server.xdp_program().unwrap(), owners);
    send_bulk_until_detached(&lab).await;
    drop(owner);
    busy_until(|| expect_echo(&connection, 100), || !waits()).await;
    expect_all_by_xdp(&lab.server, || expect_echo(&connection, 100)).await;
}

#[tokio::test]
async fn a_program_that_has_the_hook_meanwhile_is_announced_and_outlasted() {
    let (lab, _folder, service) = start_service().await;
    let ours = lab.server.xdp_program().unwrap();
    send_bulk_until_detached(&lab).await;
    // To a server that cannot see its pins, a hold is just another program.
    let mounts = Mounts::new();
    mounts.run(&lab.server, "hold --iface eth0");
    let connection = Client::on(&lab.client).perf(V4).await;
    let exchange = || expect_echo(&connection, 100);
    let (is_told, is_back) = (
        || service.log().contains("Builder::tail_call"),
        || lab.server.xdp_program().unwrap() == ours,
    );
    exchange().await;
    assert!(send_until(&lab, SMALL, PATIENCE, is_told).await);

    mounts.run(&lab.server, "release --iface eth0");
    assert!(send_until(&lab, SMALL, PATIENCE, is_back).await);
    expect_all_by_xdp(&lab.server, exchange).await;
}

#[tokio::test]
async fn the_program_stays_if_its_back_end_was_named() {
    let lab = lab();
    let _monitor = serve(&lab, xdp(), V4);
    assert!(!send_until(&lab, BULK, Duration::from_secs(1), || !is_attached(&lab)).await);
}

#[tokio::test]
async fn the_doctor_knows_meanwhile_that_another_server_would_get_no_xdp() {
    let served = Served::new(lab(), "--iface eth0");
    send_bulk_until_detached(&served.lab).await;
    let words = "doctor --json --iface eth0 --listen 10.77.0.1:4434";
    let report = output(&mut quicpath(&served.lab.server, words)).unwrap();
    assert!(!is_attached(&served.lab));
    let report: serde_json::Value = serde_json::from_str(&report).unwrap();
    assert_ne!(report["backend"], "xdp", "{report}");
    assert_names(report["why_no_xdp"].as_str().unwrap(), &["eth0", "process"]);
}

#[tokio::test]
async fn a_takeover_meanwhile_keeps_the_connections_and_gets_the_hook() {
    let mut served = Served::new(lab(), "--iface eth0");
    let connection = served.perf(V4).await;
    served.expect_fast_path(&connection).await;
    send_bulk_until_detached(&served.lab).await;
    let _old = served.take_over("--iface eth0");
    transfer(&connection, 100_000, 100_000).await;
    served.expect_fast_flow(V4).await;
}
