//! The plain lines of `quicpath stats` find the cause in labs that miss the fast path.

use std::net::SocketAddr;

use quicpath::NoLease;
use quicpath_app::perf::request;
use quicpath_lab::{CLIENT_V4, Lab, output};
use serde_json::{Value, json};

use super::{assert_has, cause_of, opening};
use crate::{changes::add_cable, support::*};

/// A flow has to outweigh its first run, and a short lease keeps that short.
fn serve(lab: Lab, flags: &str) -> Served {
    Served::new(lab, &format!("{flags} --lease 1s"))
}

fn dwarfs(served: &Served, fast: &str, slow: &str) -> bool {
    served.total(fast) > 15 * served.total(slow)
}

/// The client has left by the end, so the lines are about all of its packets.
async fn opening_after_a_client(
    served: &Served,
    address: SocketAddr,
    [upload, download]: [u64; 2],
    is_enough: impl Fn() -> bool,
) -> String {
    let connection = served.client().perf(address).await;
    soon(async {
        while !is_enough() {
            for _ in 0..1000 {
                request(&connection, upload, download).await.unwrap();
            }
        }
    })
    .await;
    connection.close(0u32.into(), b"");
    eventually("its end", || served.total("connections_open") == 0).await;
    soon(async {
        loop {
            let text = opening(served);
            if text.contains("(since the start)") {
                return text;
            }
            tokio::task::yield_now().await;
        }
    })
    .await
}

#[tokio::test]
async fn a_healthy_server_has_no_cause_to_show_and_scripts_still_find_their_rows() {
    let served = serve(lab(), &format!("{XDP} --workers 2"));
    served.send_short_initial();
    let is_fast =
        || dwarfs(&served, "rx_xsk", "rx_socket") && dwarfs(&served, "tx_ring", "tx_socket");
    let text = opening_after_a_client(&served, V4, [10, 10], is_fast).await;
    assert!(
        text.starts_with("backend=xdp zero_copy=false\nFast path:  9"),
        "{text}"
    );
    let [junk, _] = cause_of("drop_short_initial");
    assert_has(&text, &[&*format!("1 ({junk})"), "\nLoad:", " of 2"]);
    assert!(!text.contains("Cause:"), "{text}");
    let stats = served.stats();
    for counters in [&stats["steering"], &stats["workers"][0]] {
        for name in counters.as_object().unwrap().keys() {
            assert!(!text.contains(name), "{name} in {text}");
        }
    }
}

#[tokio::test]
async fn traffic_that_goes_on_is_told_apart_from_the_past() {
    let lab = lab();
    add_cable(&lab);
    let served = Served::new(lab, XDP);
    let past = served.client().perf(V4).await;
    served.expect_fast_path(&past).await;
    soon(request(&past, 1_000_000, 0)).await.unwrap();
    past.close(0u32.into(), b"");
    let connection = served
        .client()
        .perf("10.77.2.1:4433".parse().unwrap())
        .await;
    let text = soon(async {
        loop {
            let mut stats = served.stats_command();
            let stats = tokio::task::spawn_blocking(move || output(&mut stats));
            while !stats.is_finished() {
                request(&connection, 10, 10).await.unwrap();
            }
            let text = stats.await.unwrap().unwrap();
            let parts = ["Fast path:  0% of", "out (now)", "eth2"];
            if parts.iter().all(|it| text.contains(it)) {
                return text;
            }
        }
    });
    assert_has(&text.await, &["Cause:", "`--iface eth0 --iface eth2`"]);
}

#[tokio::test]
async fn a_nat_rule_is_suspected() {
    let served = serve(lab(), XDP);
    let rule = "nft 'table ip nat { chain in { type nat hook prerouting priority dstnat; udp dport 443 dnat to 10.77.0.1:4433; }; }'";
    served.lab.server.run(rule).unwrap();
    let text = opening_after_a_client(&served, (V4.ip(), 443).into(), [10, 10], || {
        served.total("off_ring_refused") > 0
    })
    .await;
    assert_has(&text, &["Fast path:  0% of"]);
    assert_has(&text, &cause_of("pass_not_ours"));
    assert_eq!(served.stats()["slow_interfaces"], json!([]));
}

#[tokio::test]
async fn jumbo_datagrams_are_named() {
    let lab = lab();
    for host in [&lab.server, &lab.client] {
        host.run("ip link set eth0 mtu 9000").unwrap();
    }
    let served = serve(lab, XDP);
    let with_a_jumbo_copy = |packet: Vec<u8>| {
        let mut jumbo = packet.clone();
        jumbo.resize_with(5000, || fastrand::u8(..));
        let is_short_header = packet[0] < 0x80;
        Vec::from_iter(
            [vec![packet]]
                .into_iter()
                .chain(is_short_header.then(|| vec![jumbo])),
        )
    };
    let relay = Relay::new(&served.lab.client, V4, with_a_jumbo_copy);
    let too_long = || served.outcome("pass_too_long") > 3 * served.outcome("pass_observed");
    let text = opening_after_a_client(&served, relay.address, [10, 10], too_long).await;
    assert_has(&text, &cause_of("pass_too_long"));
}

#[tokio::test]
async fn a_flow_whose_replies_leave_by_another_route_is_named_but_not_to_strangers() {
    let lab = lab();
    add_cable(&lab);
    lab.server
        .run("ip route add 10.77.0.2 via 10.77.2.2")
        .unwrap();
    let served = Served::new(lab, XDP_RING);
    let (client, (_folder, program)) = (served.client(), public_copy());
    let peer = format!("{CLIENT_V4}:{}", client.0.local_addr().unwrap().port());
    let connection = client.perf(V4).await;
    let eth0 = served.lab.server.link("eth0").unwrap()["ifindex"].take();
    let named =
        json!([{ "peer": peer, "interface": eth0, "direction": "out", "reason": "unseen" }]);
    let exchange = async || request(&connection, 10, 10).await.unwrap();
    busy_until(exchange, || served.stats()["kernel_flows"] == named).await;
    assert_has(
        &opening(&served),
        &["in, 0% of", &format!("to {peer}: {}", NoLease::Unseen)],
    );

    let as_stranger = |args: &[&str]| {
        output(
            served
                .lab
                .server
                .command_with(&AS_NOBODY, &program)
                .args(args),
        )
        .unwrap()
    };
    let (report, text) = (as_stranger(&["stats", "--json"]), as_stranger(&["stats"]));
    for said in [&report, &text] {
        assert!(!said.contains(&CLIENT_V4.to_string()), "{said}");
    }
    let report: Value = serde_json::from_str(&report).unwrap();
    assert!(report["backend"] == "xdp" && report["kernel_flows"].is_null());
}

#[tokio::test]
async fn bulk_data_on_the_kernel_socket_is_called_no_fault() {
    let served = serve(lab(), XDP);
    let text = opening_after_a_client(&served, V4, [5000, 20_000], || {
        dwarfs(&served, "rx_xsk", "rx_socket")
    })
    .await;
    assert_has(&text, &cause_of("off_ring_trains"));
}
