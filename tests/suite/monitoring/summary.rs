//! The plain lines of `quicpath stats` find the cause in labs that miss the fast path.

use std::net::SocketAddr;

use quicpath_app::perf::request;

use super::{assert_has, opening};
use crate::{changes::add_cable, support::*};

/// The client has left by the end, so the lines are about all of its packets.
async fn opening_after_a_client(served: &Served, address: SocketAddr, lens: [u64; 2]) -> String {
    let connection = served.client().perf(address).await;
    for _ in 0..100 {
        soon(request(&connection, lens[0], lens[1])).await.unwrap();
    }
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
    let served = Served::new(lab(), &format!("{XDP} --workers 2"));
    served.send_short_initial();
    let text = opening_after_a_client(&served, V4, [10, 10]).await;
    assert!(
        text.starts_with("backend=xdp zero_copy=false\nFast path:  100% of "),
        "{text}"
    );
    assert_has(
        &text,
        &["1 (not valid QUIC)", "the busiest worker, number "],
    );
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
    soon(request(&past, 1_000_000, 0)).await.unwrap();
    past.close(0u32.into(), b"");
    let connection = served
        .client()
        .perf("10.77.2.1:4433".parse().unwrap())
        .await;
    let text = soon(async {
        loop {
            let mut stats = served.stats_command();
            let stats = tokio::task::spawn_blocking(move || quicpath_lab::output(&mut stats));
            while !stats.is_finished() {
                request(&connection, 10, 10).await.unwrap();
            }
            let text = stats.await.unwrap().unwrap();
            if text.contains("Fast path:  0% of") && text.contains("out (now)") {
                return text;
            }
        }
    });
    assert_has(
        &text.await,
        &["do not arrive on eth0", "name that with `--iface`"],
    );
}

#[tokio::test]
async fn a_nat_rule_is_suspected() {
    let served = Served::new(lab(), XDP);
    let rule = "nft 'table ip nat { chain in { type nat hook prerouting priority dstnat; udp dport 443 dnat to 10.77.0.1:4433; }; }'";
    served.lab.server.run(rule).unwrap();
    let text = opening_after_a_client(&served, (V4.ip(), 443).into(), [10, 10]).await;
    assert_has(
        &text,
        &[
            "Fast path:  0% of",
            "a NAT rule",
            "the very address and port",
        ],
    );
}

#[tokio::test]
async fn jumbo_datagrams_are_named() {
    let lab = lab();
    for host in [&lab.server, &lab.client] {
        host.run("ip link set eth0 mtu 9000").unwrap();
    }
    let served = Served::new(lab, XDP);
    let client = Raw::plain(&served.lab.client, "0.0.0.0:0");
    client.send(&Datagram::to(V4, [0x40; 5000])).await;
    eventually("the datagram", || served.total("rx_socket") == 1).await;
    let said = [
        "0% of 1 packets in",
        "jumbo frames",
        "lower the MTU of eth0",
    ];
    assert_has(&opening(&served), &said);
}

#[tokio::test]
async fn replies_that_leave_by_another_route_are_named() {
    let lab = lab();
    add_cable(&lab);
    lab.server
        .run("ip route add 10.77.0.2 via 10.77.2.2")
        .unwrap();
    let served = Served::new(lab, XDP_RING);
    let text = opening_after_a_client(&served, V4, [10, 10]).await;
    assert_has(
        &text,
        &[
            "100% of",
            "in, 0% of",
            "leaves by another interface than eth0",
        ],
    );
}

#[tokio::test]
async fn bulk_data_on_the_kernel_socket_is_called_no_fault() {
    let served = Served::new(lab(), XDP);
    let text = opening_after_a_client(&served, V4, [0, 50_000]).await;
    assert_has(&text, &["UDP segmentation", "Remedy:   none is needed"]);
}
