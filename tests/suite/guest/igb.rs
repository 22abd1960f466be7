//! Zero-copy mode on Intel's igb driver. The lab's server has that NIC, and its client a virtio one.

use std::{process::Command, time::Duration};

use quicpath_app::{
    digest,
    perf::{self},
};
use quicpath_lab::{Lab, SERVER_V4, output};
use quinn::TransportConfig;
use rustix::process::Signal;
use tokio::{sync::watch, time::timeout};

use super::{
    host_traffic::{await_ping, expect_pings_during, expect_tcp},
    virtio,
};
use crate::support::*;

pub(super) const DEFAULT: &str = "--iface eth0";
const LEN: usize = 50_000_000;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    Copy,
    ZeroCopy,
}

pub(super) fn igb(queues: u32) -> Lab {
    let lab = virtio(queues);
    assert!(lab.server.has_igb().unwrap());
    lab
}

/// Waits until both queues are bound in that mode, and packets of the MTU arrive.
pub(super) async fn expect_mode_and_mtu(served: &Served, mode: Mode, mtu: u32) {
    let gauges = [u64::from(mode == Mode::ZeroCopy); 2];
    eventually("the mode", || served.per_queue("zero_copy") == gauges).await;
    await_ping(&served.lab, mtu).await;
    served.expect_fast_flow(V4).await;
}

#[tokio::test]
#[ignore = "runs in `cargo xtask vm`"]
async fn the_default_command_moves_50_mb_each_way_and_the_host_stays_reachable() {
    let lab = igb(2);
    assert_eq!(
        Doctor::ask(quicpath(&lab.server, ""), "").verdict(),
        ("xdp", true)
    );
    let served = Served::new(lab, DEFAULT);
    assert_eq!(served.process.ready_field("zero_copy"), Some("true"));
    expect_mode_and_mtu(&served, Mode::ZeroCopy, 1500).await;
    let (lab, contents) = (&served.lab, served.put_file(LEN));
    let most_packets = LEN as u64 / 1500 / 2;

    expect_pings_during(lab, async {
        served.expect_file_by_ngtcp2(SERVER_V4.into(), &contents)
    })
    .await;
    assert!(served.total("tx_ring") > most_packets);

    let expected = output(Command::new("sha256sum").arg(served.root().join("file"))).unwrap();
    let before = served.total("rx_xsk");
    expect_pings_during(lab, async {
        let connection = soon(served.client().dial(V6, &[digest::ALPN])).await;
        let (mut send, mut receive) = connection.unwrap().open_bi().await.unwrap();
        for part in contents.chunks(1 << 20) {
            soon(send.write_all(part)).await.unwrap();
        }
        send.finish().unwrap();
        let sum = soon(receive.read_to_end(32)).await.unwrap();
        assert_eq!(hex::encode(sum), expected[..64]);
    })
    .await;
    assert!(served.total("rx_xsk") - before > most_packets);

    expect_tcp(lab);
    assert_eq!(served.per_queue("zero_copy"), [1, 1]);
}

#[tokio::test]
#[ignore = "runs in `cargo xtask vm`"]
async fn the_default_command_serves_through_a_default_deny_firewall_only_while_its_port_is_open() {
    let lab = igb(2);
    let nft = |lab: &Lab, rules: &str| run(&lab.server, &format!("nft '{rules}'"));
    nft(
        &lab,
        "add table ip wall; add chain ip wall in { type filter hook input priority 0; policy drop; }",
    );
    let served = Served::new(lab, DEFAULT);
    assert_eq!(served.process.ready_field("zero_copy"), Some("true"));
    let client = served.client();
    let dialling = client.dial(V4, &[perf::ALPN]);
    eventually("three attempts", || served.outcome("pass_long_header") >= 3).await;
    assert_eq!(served.total("rx_xsk") + served.total("rx_socket"), 0);

    nft(&served.lab, "add rule ip wall in udp dport 4433 accept");
    drop(dialling);
    served.expect_file_by_ngtcp2(SERVER_V4.into(), &served.put_file(2_000_000));
    let connection = client.perf(V4).await;
    served.expect_fast_path(&connection).await;
    assert_eq!(served.stats()["fallbacks"], serde_json::json!([]));

    nft(&served.lab, "flush chain ip wall in");
    tokio::time::sleep(Duration::from_secs(5)).await;
    let request = perf::request(&connection, 100, 100);
    assert!(timeout(Duration::from_secs(2), request).await.is_err());
}

/// With an XDP program, the driver lets the MTU grow only as far as its present buffers allow.
/// So this starts with large ones.
#[tokio::test]
#[ignore = "runs in `cargo xtask vm`"]
async fn copy_mode_takes_over_while_the_mtu_is_too_large_for_zero_copy() {
    let (lab, cause) = (igb(2), "3030");
    set_mtu(&lab, 3030);
    let served = Served::new(lab, DEFAULT);
    expect_mode_and_mtu(&served, Mode::ZeroCopy, 3030).await;

    set_mtu(&served.lab, 3031);
    expect_mode_and_mtu(&served, Mode::Copy, 3031).await;
    assert_names(&served.await_fallback("zero_copy").await, &[cause]);
    assert_names(
        &Doctor::ask(served.quicpath(""), "").says("zero_copy"),
        &[cause],
    );
    let refusal =
        complaint(&mut served.quicpath("serve --iface eth0 --zero-copy on --listen [::]:443"));
    assert_names(&refusal, &[cause, "ip link set eth0 mtu 1500"]);

    set_mtu(&served.lab, 1500);
    expect_mode_and_mtu(&served, Mode::ZeroCopy, 1500).await;
}

/// A zero-copy socket that comes or goes on such a queue can make the driver free a packet twice.
#[tokio::test]
#[ignore = "runs in `cargo xtask vm`"]
async fn queues_with_separate_rx_and_tx_interrupts_rule_out_zero_copy() {
    let (served, remedy) = (Served::new(igb(2), DEFAULT), "ethtool -L eth0 combined 8");
    expect_mode_and_mtu(&served, Mode::ZeroCopy, 1500).await;

    served.run("ethtool -L eth0 combined 2");
    served.await_log(remedy).await;
    expect_mode_and_mtu(&served, Mode::Copy, 1500).await;
    let report = Doctor::ask(served.quicpath(""), "").says("zero_copy");
    let refusal =
        complaint(&mut served.quicpath("serve --iface eth0 --zero-copy on --listen [::]:443"));
    for text in [report, refusal] {
        assert_names(&text, &["crash", remedy]);
    }

    served.run(remedy);
    eventually("zero-copy mode", || served.per_queue("zero_copy") == [1; 8]).await;
}

#[tokio::test]
#[ignore = "runs in `cargo xtask vm`"]
async fn an_untested_driver_gets_zero_copy_only_on_request() {
    let (lab, remedy) = (igb(2), "quicpath trial serve --iface eth0 --zero-copy on");
    // Its source has been read, and it wants the same frames as igb.
    let untested = |lab: &Lab| posing_as(lab, "ixgbe");
    let doctor = Doctor::ask(untested(&lab), "");
    assert_names(&doctor.says("zero_copy"), &[remedy]);
    assert_eq!(doctor.verdict(), ("xdp", false));

    let served = Served::launched(lab, DEFAULT, |lab, _| untested(lab));
    expect_mode_and_mtu(&served, Mode::Copy, 1500).await;
    served.await_log(remedy).await;

    let Served { process, lab, .. } = served;
    drop(process);
    let flags = format!("{DEFAULT} --zero-copy on");
    let served = Served::launched(lab, &flags, |lab, _| untested(lab));
    expect_mode_and_mtu(&served, Mode::ZeroCopy, 1500).await;
}

#[tokio::test]
#[ignore = "runs in `cargo xtask vm`"]
async fn the_doctor_knows_the_largest_mtu_that_the_driver_allows_xdp() {
    let lab = igb(1);
    set_mtu(&lab, 3047);
    let doctor = Doctor::ask(quicpath(&lab.server, ""), "");
    assert_names(&doctor.says("mtu"), &["3046"]);
    assert_eq!(doctor.verdict(), ("uring", false));
    set_mtu(&lab, 3046);
    let served = Served::new(lab, DEFAULT);
    assert_eq!(served.process.ready_field("backend"), Some("xdp"));
}

#[tokio::test]
#[ignore = "runs in `cargo xtask vm`"]
async fn the_umem_follows_the_length_of_the_drivers_ring() {
    let served = Served::new(igb(2), DEFAULT);
    expect_mode_and_mtu(&served, Mode::ZeroCopy, 1500).await;
    let with_256 = served.per_queue("rx_frames")[0];
    for len in [4096, 256] {
        served.run(&format!("ethtool -G eth0 rx {len}"));
        eventually("a new UMEM", || {
            served.per_queue("rx_frames") == [with_256 - 256 + len; 2]
        })
        .await;
        expect_mode_and_mtu(&served, Mode::ZeroCopy, 1500).await;
    }
}

#[tokio::test]
#[ignore = "runs in `cargo xtask vm`"]
async fn only_the_queues_that_rss_uses_get_a_umem() {
    let lab = igb(2);
    run(&lab.server, "ethtool -X eth0 weight 0 1");
    let served = Served::new(lab, DEFAULT);
    assert_eq!(served.per_queue("zero_copy"), [0, 1]);
    assert_eq!(served.per_queue("rx_frames")[0], 0);
    for _ in 0..4 {
        served.expect_fast_flow(V4).await;
    }

    served.run("ethtool -X eth0 equal 2");
    expect_mode_and_mtu(&served, Mode::ZeroCopy, 1500).await;
}

/// igb resets its link for each attach and detach, so a takeover must do without them.
///
/// Before each takeover a client connects, and it keeps asking until the next but one.
pub(super) async fn expect_takeovers_without_a_reset(count: usize, idle_timeout: Duration) {
    let (lab, flags) = (igb(2), format!("{DEFAULT} --workers 2 --user nobody"));
    let at_first = sent(&lab.server, "eth0", "carrier_changes");
    let mut served = Served::new(lab, &flags);
    assert_eq!(
        sent(&served.lab.server, "eth0", "carrier_changes"),
        at_first + 2,
        "one reset, which is over"
    );

    let ((takeovers, _), mut clients, mut old) = (watch::channel(0), Vec::new(), Vec::new());
    for takeover in 1..=count {
        let mut transport = TransportConfig::default();
        transport.max_idle_timeout(Some(idle_timeout.try_into().unwrap()));
        let dialling = served.client().dial_with(V4, &[perf::ALPN], transport);
        let (connection, done) = (soon(dialling).await.unwrap(), takeovers.subscribe());
        // The first stays to the end.
        let last = if takeover == 1 { count } else { takeover + 1 };
        clients.push(tokio::spawn(async move {
            while *done.borrow() <= last {
                transfer(&connection, 2000, 20_000).await;
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
            connection.close(0u32.into(), b"");
        }));
        old.push(served.take_over(&flags));
        let new = &served.process;
        assert_eq!(new.ready_field("zero_copy"), Some("true"), "{}", new.log());
        takeovers.send_replace(takeover);
    }
    takeovers.send_replace(usize::MAX);
    for client in clients {
        soon(client).await.unwrap();
    }
    for mut process in old {
        process.finish().unwrap();
    }
    expect_mode_and_mtu(&served, Mode::ZeroCopy, 1500).await;
    assert_eq!(
        sent(&served.lab.server, "eth0", "carrier_changes"),
        at_first + 2
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "runs in `cargo xtask vm`"]
async fn a_start_resets_the_link_once_and_a_takeover_never() {
    expect_takeovers_without_a_reset(2, PATIENCE).await;
}

#[tokio::test]
#[ignore = "runs in `cargo xtask vm`"]
async fn a_restart_on_a_held_nic_resets_no_link() {
    let (mut lab, mounts) = (igb(2), Mounts::new());
    let resets = |lab: &Lab| sent(&lab.server, "eth0", "carrier_changes") / 2;
    let at_first = resets(&lab);
    mounts.run(&lab.server, "hold --iface eth0");
    assert_eq!(resets(&lab), at_first + 1);

    let flags = format!("{DEFAULT} --workers 2 --user nobody");
    for signal in [Signal::KILL, Signal::INT, Signal::KILL] {
        let mut served = Served::launched(lab, &flags, |lab, _| mounts.quicpath(&lab.server, ""));
        expect_mode_and_mtu(&served, Mode::ZeroCopy, 1500).await;
        if signal == Signal::INT {
            // The second signal ends the drain.
            served.process.signal(Signal::TERM).unwrap();
        }
        served.process.stop(signal).unwrap();
        lab = served.lab;
        await_ping(&lab, 1500).await;
        assert_eq!(resets(&lab), at_first + 1);
    }

    mounts.run(&lab.server, "release --iface eth0");
    assert_eq!(lab.server.xdp_program().unwrap(), None);
}

/// Closing a zero-copy socket on such queues is safe only once the program is detached.
#[tokio::test]
#[ignore = "runs in `cargo xtask vm`"]
async fn separate_rx_and_tx_interrupts_end_a_hold_and_say_so() {
    let (lab, mounts) = (igb(2), Mounts::new());
    mounts.run(&lab.server, "hold --iface eth0");
    let mut served = Served::launched(lab, DEFAULT, |lab, _| mounts.quicpath(&lab.server, ""));
    expect_mode_and_mtu(&served, Mode::ZeroCopy, 1500).await;

    served.run("ethtool -L eth0 combined 2");
    served.await_log("quicpath hold").await;
    expect_mode_and_mtu(&served, Mode::Copy, 1500).await;
    served.process.stop(Signal::KILL).unwrap();
    expect_no_program(&served.lab).await;
}
