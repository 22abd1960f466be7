//! A veth is left without the XDP program while it gets mostly bulk.

use std::{
    env,
    net::{SocketAddr, UdpSocket},
    time::{Duration, Instant},
};

use quicpath::{Builder, FallbackKind, Monitor};
use quicpath_lab::{Lab, Process};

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
    let connection = Client::on(&lab.client).perf(address).await;

    assert!(send_until(&lab, SMALL, PATIENCE, || is_attached(&lab)).await);
    assert_eq!(lab.server.xdp_program().unwrap(), owners);
    send_bulk_until_detached(&lab).await;
    drop(owner);
    busy_until(|| expect_echo(&connection, 100), || !waits()).await;
    expect_all_by_xdp(&lab.server, || expect_echo(&connection, 100)).await;
}

#[tokio::test]
async fn it_is_told_if_another_program_takes_the_hook_meanwhile() {
    let lab = lab();
    let monitor = serve(&lab, Builder::new(), V4);
    send_bulk_until_detached(&lab).await;
    // To a server that cannot see its pins, a hold is just another program.
    let mounts = Mounts::new();
    mounts.run(&lab.server, "hold --iface eth0");
    eventually("a fallback", || lacks(&monitor, FallbackKind::Xdp)).await;
    assert!(!lacks(&monitor, FallbackKind::Bulk));
    expect_echo(&Client::on(&lab.client).perf(V4).await, 1000).await;
}

#[tokio::test]
async fn the_program_stays_if_its_back_end_was_named() {
    let lab = lab();
    let _monitor = serve(&lab, xdp(), V4);
    assert!(!send_until(&lab, BULK, Duration::from_secs(1), || !is_attached(&lab)).await);
}
