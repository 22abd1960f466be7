//! How flows get their leases and renew them, and what that leaves to the kernel.

use std::{
    net::Ipv4Addr,
    time::{Duration, Instant},
};

use quicpath::NoLease;

use crate::support::*;

#[tokio::test]
async fn bursts_keep_their_order_both_ways_and_lose_nothing() {
    const LEASE: Duration = Duration::from_millis(400);
    /// More than one read takes.
    const BURST: u64 = 60;
    let lab = lab();
    // At a lower rate than the bursts', so that these use the first leases up.
    let (mut server, mut client, hello) = Raw::pair(&lab, xdp().lease(LEASE)).await;

    let counts = |server: &Raw| {
        ["rx_xsk", "rx_socket", "tx_ring", "off_ring_observed"].map(|way| server.count(way))
    };
    let (start, mut before, mut renewals, mut sent) = (Instant::now(), counts(&server), 0, 0);
    while renewals < 10 {
        assert!(start.elapsed() < PATIENCE, "only {renewals} renewals");
        for number in sent..sent + BURST {
            client.send(&Datagram::to(V4, numbered(number))).await;
            server.send(&hello.reply(numbered(number))).await;
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
        // One burst behind, so that both ways have datagrams when a flow moves.
        for number in sent.saturating_sub(BURST)..sent {
            for (end, name) in [(&mut server, "server"), (&mut client, "client")] {
                assert_eq!(
                    end.receive().await.payload,
                    numbered(number),
                    "to the {name}"
                );
            }
        }
        sent += BURST;
        let now = counts(&server);
        let took_every_way = now.iter().zip(before).all(|(&now, before)| now > before);
        if took_every_way && start.elapsed() > renewals * LEASE {
            (before, renewals) = (now, renewals + 1);
        }
    }
}

/// QUIC drops a request that comes before the end of its handshake.
#[tokio::test]
async fn a_short_header_never_overtakes_a_long_one() {
    let lab = lab();
    let (mut server, client, _) = Raw::pair(&lab, xdp()).await;
    let (start, before, mut sent) = (Instant::now(), server.count("rx_xsk"), 0);
    while server.count("rx_xsk") < before + 100 {
        assert!(start.elapsed() < PATIENCE);
        let mut packets = [sent, sent + 1].map(numbered);
        packets[0][0] = 0xe0;
        for packet in &packets {
            client.send(&Datagram::to(V4, packet.clone())).await;
        }
        for packet in packets {
            assert_eq!(server.receive().await.payload, packet);
        }
        sent += 2;
    }
}

#[tokio::test]
async fn over_95_percent_of_a_busy_flow_take_the_fast_path_each_way() {
    let served = Served::new(lab(), XDP);
    let connection = served.perf(V4).await;
    served.expect_fast_path(&connection).await;
    let ways = [["rx_xsk", "rx_socket"], ["tx_ring", "tx_socket"]];
    let counts = || ways.map(|names| names.map(|name| served.total(name)));
    let (before, start) = (counts(), Instant::now());
    // Two terms, at a pace that a busy machine keeps too.
    while start.elapsed() < Duration::from_secs(8) {
        transfer(&connection, 100, 100).await;
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    for ((names, after), before) in ways.iter().zip(counts()).zip(before) {
        let [fast, slow] = [0, 1].map(|way| after[way] - before[way]);
        assert!(slow > 0 && fast > 19 * slow, "{names:?}: {fast}, {slow}");
    }
}

#[tokio::test]
async fn ten_times_as_many_flows_as_the_table_holds_are_all_served() {
    const TABLE: u32 = 16_384;
    const AT_ONCE: u32 = 64;
    let lab = lab();
    run(&lab.client, "ip route add local 10.80.0.0/14 dev lo");
    run(&lab.server, "ip route add 10.80.0.0/14 via 10.77.0.2");
    let (mut server, mut client, _) = Raw::pair(&lab, xdp().lease(LONG_LEASE)).await;

    let mut busy = Datagram::to(V4, [0x40; 8 * 30]);
    for first in (0..10 * TABLE).step_by(AT_ONCE as usize) {
        for flow in first..first + AT_ONCE {
            busy.local = Some(Ipv4Addr::from_bits(0x0a50_0001 + flow).into());
            client.send_train(&busy, Some(30)).await;
        }
        for count in 0..8 * AT_ONCE {
            let request = server.receive().await;
            if count % 8 == 7 {
                server.send(&request).await;
            }
        }
        for _ in 0..AT_ONCE {
            client.receive().await;
        }
    }
    let monitor = server.monitor.clone().unwrap();
    let is_refused = || {
        monitor
            .kernel_flows()
            .iter()
            .any(|it| it.reason == NoLease::TableFull)
    };
    server.meet(&mut client, V4).await;
    // They are named at the lane's next review.
    soon(async {
        while !is_refused() {
            server.meet(&mut client, V4).await;
        }
    })
    .await;
}
