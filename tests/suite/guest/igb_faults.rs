//! Zero-copy mode on igb while things go wrong.

use std::{
    net::UdpSocket,
    sync::Arc,
    time::{Duration, Instant},
};

use quicpath_app::perf::request;
use quicpath_lab::Junk;
use quinn::{Endpoint, TokioRuntime};
use rustix::process::Signal;

use super::{
    host_traffic::{answers_ping, await_ping, expect_tcp},
    igb::{DEFAULT, Mode, expect_mode_and_mtu, igb},
    set_mtu,
};
use crate::{fallback::fallback, support::*};

/// Longer than the watchdog looks back.
const WATCHED: Duration = Duration::from_secs(8);

/// With one queue, the pings cannot get past the stopped server on another.
///
/// This holds on igb with need-wakeup too: `igb_run_xdp_zc` chooses to stop the queue, but then falls
/// through to the case that drops.
#[tokio::test]
#[ignore = "runs in `cargo xtask vm`"]
async fn a_stopped_server_with_a_full_rx_ring_does_not_hold_up_the_host() {
    let served = Served::new(igb(1), &format!("{DEFAULT} --workers 1 --junk-rate off"));
    await_ping(&served.lab, 1500).await;
    let socket = {
        let _there = served.lab.client.enter().unwrap();
        UdpSocket::bind("0.0.0.0:0").unwrap()
    };
    // The kernel renews the flow's lease by itself, and without a junk rate any datagram has a part in it.
    let (config, runtime) = (Default::default(), Arc::new(TokioRuntime));
    let endpoint = Endpoint::new(config, None, socket.try_clone().unwrap(), runtime);
    let connection = Client(endpoint.unwrap()).perf(V4).await;
    served.expect_fast_path(&connection).await;
    served.process.signal(Signal::STOP).unwrap();
    for _ in 0..100 {
        for _ in 0..100 {
            let datagram = [&[0x40; 92][..], &fastrand::u64(..).to_be_bytes()].concat();
            socket.send_to(&datagram, V4).unwrap();
        }
        assert!((0..3).any(|_| answers_ping(&served.lab.client, 1500)));
    }
    expect_tcp(&served.lab);
    served.process.signal(Signal::CONT).unwrap();
    assert!(served.total("drop_rx_ring_full") > 1000);
    served
        .expect_fast_path(&served.client().perf(V4).await)
        .await;
    assert_eq!(served.per_queue("zero_copy"), [1]);
}

/// ice's frames suit igb at an MTU of 2,000, and are too small at 1,500.
#[tokio::test]
#[ignore = "runs in `cargo xtask vm`"]
async fn with_frames_that_are_too_small_it_steps_down_to_copy_mode_and_keeps_its_connections() {
    let lab = igb(2);
    set_mtu(&lab, 2000);
    let flags = format!("{DEFAULT} --zero-copy on");
    let served = Served::launched(lab, &flags, |lab, _| posing_as(lab, "ice"));
    expect_mode_and_mtu(&served, Mode::ZeroCopy, 2000).await;
    let connection = served.client().perf(V4).await;

    set_mtu(&served.lab, 1500);
    // The watchdog has nothing to see while no long frame comes.
    eventually("the step down", || {
        answers_ping(&served.lab.client, 1500);
        fallback(&served.lab, "zero_copy").is_some()
    })
    .await;
    expect_mode_and_mtu(&served, Mode::Copy, 1500).await;
    let fault = fallback(&served.lab, "zero_copy").unwrap();
    assert!(fault.contains("1024"), "{fault}");
    served.await_log(&fault).await;
    soon(request(&connection, 100_000, 100_000)).await.unwrap();
}

#[tokio::test]
#[ignore = "runs in `cargo xtask vm`"]
async fn without_privileges_it_steps_down_to_kernel_sockets_and_saves_the_host() {
    let flags = format!("{DEFAULT} --zero-copy on --user nobody");
    let served = Served::launched(igb(2), &flags, |lab, _| posing_as(lab, "ice"));
    assert_eq!(served.process.ready_field("zero_copy"), Some("true"));
    assert!(!answers_ping(&served.lab.client, 1500));
    expect_tcp(&served.lab);
    for kind in ["zero_copy", "xdp"] {
        eventually(kind, || fallback(&served.lab, kind).is_some()).await;
        served
            .await_log(&fallback(&served.lab, kind).unwrap())
            .await;
    }
    await_ping(&served.lab, 1500).await;
    soon(request(&served.client().perf(V4).await, 100_000, 100_000))
        .await
        .unwrap();
}

#[tokio::test]
#[ignore = "runs in `cargo xtask vm`"]
async fn a_soak_of_migrations_floods_flaps_and_silence_stays_in_zero_copy_mode() {
    let served = Served::new(igb(2), &format!("{DEFAULT} --workers 2"));
    let (lab, contents, client) = (&served.lab, served.put_file(1_000_000), served.client());
    let http3 = client.http3(V4).await;
    let verify_while_migrating = async |time| {
        let start = Instant::now();
        while start.elapsed() < time {
            client.change_port(&lab.client);
            http3.expect_file(&contents).await;
        }
    };
    // One of so many ports is all but sure to belong to the other queue.
    for _ in 0..12 {
        client.change_port(&lab.client);
        let leased = served.total("rx_xsk");
        busy_until(
            async || http3.ping().await,
            || served.total("rx_xsk") > leased,
        )
        .await;
    }
    assert_eq!(served.outcome("pass_other_queue"), 0);

    let junk = Junk::start(lab, V4.port(), 1, WATCHED).unwrap();
    verify_while_migrating(WATCHED).await;
    assert!(junk.stop().unwrap() > 0);
    tokio::time::sleep(WATCHED).await;
    verify_while_migrating(WATCHED / 4).await;

    let flap = || {
        _ = lab
            .server
            .run("ip link set eth0 down; ip link set eth0 up")
            .unwrap()
    };
    http3.expect_file_despite(&contents, &[&flap]).await;
    verify_while_migrating(WATCHED).await;

    expect_mode_and_mtu(&served, Mode::ZeroCopy, 1500).await;
    eventually("all frames to be back", || {
        served.per_queue("tx_frames_in_flight") == [0, 0]
    })
    .await;
    // The watchdog's verdict would stay for good.
    assert_eq!(fallback(&served.lab, "zero_copy"), None);
}
