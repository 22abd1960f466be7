//! The main job: bytes arrive intact, by the way that was asked for.

use std::time::Duration;

use quicpath_lab::{Lab, Profile};

use crate::support::*;

/// Returns how many datagrams the server's kernel UDP stack received and sent.
fn download_with_ngtcp2(flags: &str, server: std::net::SocketAddr) -> (Served, u64, u64) {
    // Earning a lease of the default length could take most of the download.
    let served = Served::new(lab(), &format!("{flags} --lease 400ms"));
    let contents = served.put_file(100_000_000);
    served.expect_file_by_ngtcp2(server.ip(), &contents);
    let kernel = served.lab.server.udp_counters().unwrap();
    (served, kernel.received, kernel.sent)
}

/// On a busy machine, much of one download may be over before it has earned its leases.
#[test]
fn ngtcp2_gets_100_mb_while_the_kernel_receives_little() {
    within_attempts("a download on AF_XDP", || {
        let (served, received, _) = download_with_ngtcp2("--iface eth0", V4);
        assert_eq!(served.process.ready_field("backend"), Some("xdp"));
        // Copy mode leaves long trains to GSO.
        let [rx_xsk, trains] = ["rx_xsk", "off_ring_trains"].map(|name| served.total(name));
        println!("{rx_xsk} against {received} received, and {trains} sent in trains");
        rx_xsk > received.max(100) && trains > 30_000
    });
}

#[test]
fn with_tx_xdp_the_kernel_sends_little_too() {
    for server in [V4, V6] {
        within_attempts("a download on the rings", || {
            let (served, received, sent) = download_with_ngtcp2(XDP_RING, server);
            let errors = run(
                &served.lab.client,
                "nstat -asz | grep -E 'InCsumErrors|InHdrErrors'",
            );
            assert!(
                errors
                    .lines()
                    .all(|row| row.split_whitespace().nth(1) == Some("0")),
                "{errors}"
            );
            let [rx_xsk, tx_ring] = ["rx_xsk", "tx_ring"].map(|name| served.total(name));
            println!("{rx_xsk} against {received} received, {tx_ring} against {sent} sent");
            rx_xsk > received && tx_ring > sent.max(35_000)
        });
    }
}

#[test]
fn ngtcp2_gets_100_mb_from_kernel_sockets() {
    for flags in [URING, UDP] {
        let (served, received, _) = download_with_ngtcp2(flags, V6);
        assert!(received > 100);
        assert!(
            served.total("tx_socket") > 2 * served.total("tx_socket_trains"),
            "GSO is in use"
        );
    }
}

#[tokio::test]
async fn perf_requests_work_both_ways_on_every_back_end() {
    for (flags, server) in BACKENDS
        .into_iter()
        .flat_map(|flags| [(flags, V4), (flags, V6)])
    {
        let served = Served::new(lab(), flags);
        let connection = served.perf(server).await;
        if flags.contains("xdp") {
            served.expect_fast_path(&connection).await;
        }
        for (upload, download) in [(0, 0), (0, 1), (5_000_000, 3), (1, 5_000_000)] {
            transfer(&connection, upload, download).await;
        }
        assert_eq!(
            connection.stats().path.current_mtu,
            1452,
            "MTU discovery works"
        );
    }
}

#[tokio::test]
async fn the_perf_size_is_big_endian_and_the_response_follows_fin() {
    let served = Served::new(lab(), XDP);
    let connection = served.perf(V4).await;
    let (mut send, mut receive) = connection.open_bi().await.unwrap();
    send.write_all(b"\0\0\0\0\0\0\x01\x02any upload")
        .await
        .unwrap();
    let early = tokio::time::timeout(Duration::from_millis(200), receive.read(&mut [0])).await;
    assert!(early.is_err());
    send.finish().unwrap();
    assert_eq!(soon(receive.read_to_end(1000)).await.unwrap().len(), 258);
}

#[tokio::test]
async fn an_upload_with_default_offloads_is_intact() {
    for example in ["examples/echo_on_quinn", "examples/echo_on_quicpath"] {
        let lab = Lab::new(Profile::Veth).unwrap();
        let _server =
            quicpath_lab::Process::serve(lab.server.command(built(example)).arg(V4.to_string()))
                .unwrap();
        let connection = soon(Client::on(&lab.client).dial(V4, &[])).await.unwrap();
        let echo = |len| expect_echo(&connection, len);
        if example.ends_with("quicpath") {
            expect_all_by_xdp(&lab.server, || echo(10_000)).await;
        }
        echo(30_000_000).await;
    }
}
