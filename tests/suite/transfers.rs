//! The main job: bytes arrive intact, by the way that was asked for.

use std::{fs, time::Duration};

use quicpath_app::perf::request;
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

#[test]
fn ngtcp2_gets_100_mb_while_the_kernel_receives_little() {
    let (served, received, _) = download_with_ngtcp2("--iface eth0", V4);
    assert_eq!(served.process.ready_field("backend"), Some("xdp"));
    assert!(served.total("rx_xsk") > received.max(100), "{received}");
    assert!(
        served.total("off_ring_trains") > 30_000,
        "copy mode leaves long trains to GSO"
    );
}

#[test]
fn with_tx_xdp_the_kernel_sends_little_too() {
    for server in [V4, V6] {
        let (served, received, sent) = download_with_ngtcp2(XDP_RING, server);
        let [rx_xsk, tx_ring] = ["rx_xsk", "tx_ring"].map(|name| served.total(name));
        assert!(rx_xsk > received, "{rx_xsk} against {received}");
        assert!(tx_ring > sent.max(35_000), "{tx_ring} against {sent}");
        let errors = served
            .lab
            .client
            .run("nstat -asz | grep -E 'InCsumErrors|InHdrErrors'")
            .unwrap();
        assert!(
            errors
                .lines()
                .all(|row| row.split_whitespace().nth(1) == Some("0")),
            "{errors}"
        );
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
        let connection = served.client().perf(server).await;
        if flags.contains("xdp") {
            served.expect_fast_path(&connection).await;
        }
        for (upload, download) in [(0, 0), (0, 1), (5_000_000, 3), (1, 5_000_000)] {
            soon(request(&connection, upload, download)).await.unwrap();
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
    let connection = served.client().perf(V4).await;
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
        let echo = async |len| {
            let (mut send, mut receive) = connection.open_bi().await.unwrap();
            let contents = random_bytes(len);
            let upload = async {
                send.write_all(&contents).await.unwrap();
                send.finish().unwrap();
            };
            let ((), echoed) =
                soon(async { tokio::join!(upload, receive.read_to_end(usize::MAX)) }).await;
            assert!(echoed.unwrap() == contents);
        };
        if example.ends_with("quicpath") {
            expect_all_by_xdp(&lab.server, || echo(1_000_000)).await;
        }
        echo(30_000_000).await;
    }
}

#[tokio::test]
async fn the_memory_of_a_crowd_goes_back_to_the_system_when_it_leaves() {
    let served = Served::new(lab(), &format!("{UDP} --workers 1"));
    let resident_kib = || served.thread_status("VmRSS")[0];
    let (client, idle) = (served.client(), resident_kib());
    let mut crowd = Vec::new();
    for _ in 0..1000 {
        crowd.push(client.perf(V4).await);
    }
    let taken = resident_kib() - idle;
    assert!(taken > 20_000, "{taken} KiB");
    drop(crowd);
    eventually("its return", || resident_kib() < idle + taken / 3).await;
}

#[tokio::test]
async fn without_traffic_no_thread_wakes() {
    for flags in BACKENDS {
        let served = Served::new(lab(), flags);
        let connection = served.client().perf(V4).await;
        if flags.contains("xdp") {
            served.expect_fast_path(&connection).await;
        }
        soon(request(&connection, 1_000_000, 1_000_000))
            .await
            .unwrap();
        tokio::time::sleep(Duration::from_secs(1)).await;

        let fields = ["voluntary_ctxt_switches", "nonvoluntary_ctxt_switches"];
        let activity = || {
            let switches: u64 = fields
                .iter()
                .flat_map(|field| served.thread_status(field))
                .sum();
            let stat = fs::read_to_string(format!("/proc/{}/stat", served.process.id())).unwrap();
            let ticks = stat
                .split(' ')
                .skip(13)
                .take(2)
                .map(|ticks| ticks.parse::<u64>().unwrap());
            switches + ticks.sum::<u64>()
        };
        let before = activity();
        tokio::time::sleep(Duration::from_secs(2)).await;
        // The kernel may announce a change to a neighbour.
        assert!(activity() - before <= 3, "{flags}");
    }
}
