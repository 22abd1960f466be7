//! AF_XDP's RX and TX rings under pressure.

use quicpath::Tx;

use crate::support::*;

fn gauge(server: &Raw, name: &str) -> u64 {
    server.stats().queues[0].get(name).unwrap()
}

#[tokio::test]
async fn queued_frames_all_leave_without_a_further_send() {
    let lab = lab();
    let (server, mut client, hello) = Raw::pair(&lab, xdp().lease(LONG_LEASE)).await;
    // The second burst exceeds the quota of frames.
    for burst in [500, 5000] {
        let before = server.count("tx_ring");
        for number in 0..burst {
            server.send(&hello.reply(numbered(number))).await;
        }
        for number in 0..burst {
            assert_eq!(client.receive().await.payload, numbered(number));
        }
        assert_eq!(server.count("tx_ring") - before, burst);
        eventually("completions", || gauge(&server, "tx_frames_in_flight") == 0).await;
    }
}

#[tokio::test]
async fn a_stalled_worker_counts_its_drops_leaks_no_frame_and_recovers() {
    const BURST: u64 = 11_000;
    const RX_RING_LEN: u64 = 8192;
    let lab = lab();
    let (mut server, mut client, _) = Raw::pair(&lab, xdp().lease(LONG_LEASE)).await;
    for stalls in 1..=3 {
        for number in 0..BURST {
            client.send(&Datagram::to(V4, numbered(number))).await;
        }
        let lost_on_link = sent(&lab.client, "eth0", "dropped");
        server
            .await_count(
                "drop_rx_ring_full",
                stalls * (BURST - RX_RING_LEN) - lost_on_link,
            )
            .await;
        for _ in 0..RX_RING_LEN {
            assert_eq!(server.receive().await.payload.len(), 100);
        }
        assert_eq!(server.meet(&mut client, V4).await.payload.len(), 30);
        assert_eq!(
            gauge(&server, "rx_frames_in_fill_ring"),
            gauge(&server, "rx_frames")
        );
        assert_eq!(server.count("drop_rx_no_frame"), 0);
    }
}

#[tokio::test]
async fn a_long_train_takes_gso_and_nothing_overtakes_it() {
    let lab = lab();
    let (server, mut client, hello) = Raw::pair(&lab, xdp().lease(LONG_LEASE)).await;
    let before = server.count("tx_ring");
    server.send(&hello.reply(numbered(0))).await;
    let train: Vec<u8> = (1..=60).flat_map(numbered).collect();
    server.send_train(&hello.reply(train), Some(100)).await;
    server.send(&hello.reply(numbered(61))).await;
    for number in 0..=61 {
        assert_eq!(client.receive().await.payload, numbered(number));
    }
    assert_eq!(
        (
            server.count("tx_ring") - before,
            server.count("off_ring_trains")
        ),
        (1, 61)
    );

    tokio::time::sleep(std::time::Duration::from_millis(150)).await;
    server.send(&hello).await;
    assert_eq!(
        server.count("tx_ring") - before,
        2,
        "back on the TX ring after a pause"
    );
}

#[tokio::test]
async fn the_tx_ring_follows_a_neighbour_whose_mac_changes() {
    let lab = lab();
    let (server, mut client, hello) = Raw::pair(&lab, xdp().lease(LONG_LEASE).tx(Tx::Xdp)).await;
    let before = server.count("off_ring_observed");
    run(&lab.client, "ip link set eth0 address 02:00:00:77:00:99");
    run(&lab.server, "ip neighbour flush dev eth0");
    tokio::time::sleep(std::time::Duration::from_millis(200)).await;
    // Only outward: the inbound lease is for the old address until it ends.
    let on_ring = server.count("tx_ring");
    soon(async {
        while server.count("tx_ring") == on_ring {
            server.send(&hello.reply(numbered(fastrand::u64(..)))).await;
            client.receive().await;
            tokio::task::yield_now().await;
        }
    })
    .await;
    assert!(server.count("off_ring_observed") > before);
}

/// With two labels, the peer's GRO would pass a train up before the ring's datagrams that it holds.
#[tokio::test]
async fn the_tx_ring_and_the_socket_send_the_same_flow_label() {
    let lab = lab();
    let note_labels = "nft 'add table ip6 labels
        add set ip6 labels seen { typeof ip6 flowlabel; flags dynamic; }
        add chain ip6 labels in { type filter hook input priority 0; }
        add rule ip6 labels in udp sport 4433 add @seen { ip6 flowlabel }'";
    run(&lab.client, note_labels);
    let mut server = Raw::quicpath(&lab.server, xdp());
    let mut client = Raw::plain(&lab.client, "[::]:0");
    let hello = server.meet(&mut client, V6).await;
    server.send_train(&hello.reply([0; 400]), Some(100)).await;
    for _ in 0..4 {
        client.receive().await;
    }
    assert!(server.count("tx_ring") > 0 && server.count("off_ring_trains") > 0);
    let set = lab
        .client
        .json("nft --json list set ip6 labels seen")
        .unwrap();
    let labels = set["nftables"][1]["set"]["elem"].as_array().unwrap();
    assert!(matches!(&labels[..], [label] if label != 0), "{labels:?}");
}
