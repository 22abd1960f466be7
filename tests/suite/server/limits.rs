//! The budget for all clients together. The servers here must find their own rlimits.
//!
//! The client's IPv4 address is the greedy source, and its IPv6 address is another client.

use std::{net::TcpStream, time::Duration};

use futures_util::{StreamExt, future::join_all, stream};
use quicpath_app::perf;
use quicpath_lab::{Lab, Process, Profile, UNFINISHED_HEADERS, get_request, output};
use quinn::{Connection, ConnectionError, RecvStream, SendStream, TransportConfig};
use tokio::time::sleep;

use crate::support::*;

const MB: u64 = 1_000_000;
/// Loading BPF programs leaves freed memory behind that would hide growth.
const WITHOUT_BPF: &str = "--backend udp --workers 1 --junk-rate off";
const H3_EXCESSIVE_LOAD: u32 = 0x107;

fn serve_with_rlimits(lab: Lab, rlimits: &str, flags: &str) -> Served {
    Served::launched(lab, flags, |lab, _| quicpath_with_rlimits(lab, rlimits))
}

fn quicpath_with_rlimits(lab: &Lab, rlimits: &str) -> std::process::Command {
    let mut command = lab.server.command("prlimit");
    command.args(rlimits.split(' ')).arg(built("quicpath"));
    command
}

fn budget(served: &Served, name: &str) -> u64 {
    served.counters().get("budget", name).unwrap()
}

type StalledClient = (Connection, Vec<(SendStream, RecvStream)>);

/// Asks for `/file` a hundred times, and reads nothing. `None` if the server refuses.
async fn request_without_reading(client: &Client, stream_window: u32) -> Option<StalledClient> {
    let mut transport = TransportConfig::default();
    transport.stream_receive_window(stream_window.into());
    let quic = soon(client.dial_h3_with(V4, transport)).await.ok()?;
    let mut streams = Vec::new();
    for _ in 0..100 {
        let (mut send, receive) = quic.open_bi().await.ok()?;
        send.write_all(&get_request("/file")).await.ok()?;
        send.finish().ok()?;
        streams.push((send, receive));
    }
    Some((quic, streams))
}

/// Waits for the first byte of each response. Returns how many streams ended without one.
async fn await_first_bytes(stalled: &mut [Option<StalledClient>]) -> usize {
    let mut unanswered = 0;
    for (_, streams) in stalled.iter_mut().flatten() {
        for (_, receive) in streams {
            unanswered += usize::from(soon(receive.read_exact(&mut [0])).await.is_err());
        }
    }
    unanswered
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Pieces {
    TrainsInOrder,
    TrainsAfterAGap,
    LongDatagramsAfterAGap,
    PaddedAfterAGap,
}

/// Sends 100 requests a byte at a time, each byte among filler.
async fn send_tiny_pieces(lab: &Lab, protocols: &[&[u8]], rounds: usize, pieces: Pieces) {
    let pads = pieces == Pieces::PaddedAfterAGap;
    let mut client = DeafClient::connect(&lab.client, V4, protocols, pads).await;
    let streams = [0; 100].map(|_| client.open());
    for round in 0..rounds {
        let bytes: &[u8] = if round == 0 {
            &UNFINISHED_HEADERS
        } else {
            &[0]
        };
        for (index, stream) in streams.into_iter().enumerate() {
            let packet = client.packet_with(stream, bytes);
            match (pieces, round) {
                (_, 0) if pieces != Pieces::TrainsInOrder => {}
                (Pieces::PaddedAfterAGap, _) => client.send_alone(packet).await,
                (Pieces::LongDatagramsAfterAGap, _) => client.send_in_long_datagram(packet).await,
                _ => client.send_in_train(packet).await,
            }
            // The server's socket would drop most of a faster flood.
            if index % 4 == 0 {
                sleep(Duration::from_millis(1)).await;
            }
        }
    }
}

#[tokio::test]
async fn tiny_pieces_do_not_keep_their_batches() {
    const H3: &[&[u8]] = &[b"h3"];
    for (command, protocols, pieces) in [
        ("quicpath serve --workers 1", H3, Pieces::TrainsInOrder),
        (
            "quicpath serve --workers 1 --perf",
            H3,
            Pieces::TrainsAfterAGap,
        ),
        (
            "quicpath serve --workers 1 --perf --engine quinn",
            H3,
            Pieces::LongDatagramsAfterAGap,
        ),
        (
            "examples/echo_on_quicpath [::]:4433",
            &[],
            Pieces::TrainsAfterAGap,
        ),
    ] {
        let lab = Lab::new(Profile::Veth).unwrap();
        set_mtu(&lab, 65_000);
        let (program, words) = command.split_once(' ').unwrap();
        let mut capped = lab.server.command("prlimit");
        capped.arg("--as=1500000000").arg(built(program));
        let server = Process::serve(capped.args(words.split(' '))).unwrap();
        let before = server.memory("VmRSS").unwrap();
        send_tiny_pieces(&lab, protocols, 30, pieces).await;
        soon(Client::on(&lab.client).dial(V6, protocols))
            .await
            .unwrap();
        let growth = server.memory("VmHWM").unwrap() - before;
        assert!(growth < 30 * MB, "{growth} bytes in {command}");
    }
}

/// quinn compacts a stream only once its datagrams take 32 KB, and each connection has 100 streams.
#[tokio::test]
async fn connections_that_hold_more_than_their_charge_are_closed() {
    let lab = Lab::new(Profile::Veth).unwrap();
    let served = serve_with_rlimits(
        lab,
        "--as=1500000000",
        &format!("{WITHOUT_BPF} --max-memory 20MB"),
    );
    let (before, other) = (
        served.process.memory("VmRSS").unwrap(),
        served.http3(V6).await,
    );
    let hoard = || send_tiny_pieces(&served.lab, &[perf::ALPN], 24, Pieces::PaddedAfterAGap);
    soon(async {
        while budget(&served, "evicted_by_audit") == 0 {
            join_all([(); 8].map(|()| hoard())).await;
        }
    })
    .await;
    assert_eq!(other.get("/").await.status, 404);
    let growth = served.process.memory("VmHWM").unwrap() - before;
    assert!(growth < 60 * MB, "{growth} bytes");
}

#[tokio::test]
async fn clients_that_ask_for_much_and_take_nothing_stay_within_the_memory() {
    let served = serve_with_rlimits(lab(), "--as=1500000000", &format!("{XDP} --workers 2"));
    let (contents, before) = (
        served.put_file(3_000_000),
        served.process.memory("VmRSS").unwrap(),
    );
    let (client, mut stalled) = (served.client(), Vec::new());
    // The client sends its requests, and hears nothing more once it has left its port.
    for _ in 0..250 {
        let silent = served.client();
        stalled.extend(request_without_reading(&silent, 1 << 30).await);
        sleep(Duration::from_millis(5)).await;
        let _there = served.lab.client.enter().unwrap();
        let nowhere = std::net::UdpSocket::bind("[::1]:0").unwrap();
        silent.0.rebind(nowhere).unwrap();
        let growth = served.process.memory("VmHWM").unwrap() - before;
        assert!(growth < 500 * MB, "{growth} bytes");
    }
    client.http3(V6).await.expect_file(&contents).await;
    assert_eq!(budget(&served, "memory_limit"), 500 * MB);
}

#[tokio::test]
async fn the_greediest_source_gives_way_when_memory_runs_out() {
    let served = serve_with_rlimits(lab(), "--as=1500000000", "--workers 2 --max-memory 30MB");
    let (contents, client) = (served.put_file(3_000_000), served.client());
    let (before, early) = (
        served.process.memory("VmRSS").unwrap(),
        client.http3(V6).await,
    );
    let mut stalled = join_all((0..30).map(|_| request_without_reading(&client, 100))).await;
    eventually("a refusal", || budget(&served, "refused_for_memory") > 0).await;
    // There is room, so one source gets far more than its share.
    eventually("a full budget", || budget(&served, "memory_held") > 29 * MB).await;
    // quinn never sends the close of a connection whose congestion window is full at that moment.
    await_first_bytes(&mut stalled).await;
    early.expect_file(&contents).await;
    client.http3(V6).await.expect_file(&contents).await;

    assert!(budget(&served, "evicted_for_memory") > 0);
    let is_evicted = |(quic, _): &StalledClient| matches!(quic.close_reason(), Some(ConnectionError::ApplicationClosed(close)) if close.error_code == H3_EXCESSIVE_LOAD.into());

    eventually("an eviction", || stalled.iter().flatten().any(is_evicted)).await;
    let growth = served.process.memory("VmHWM").unwrap() - before;
    assert!(growth < 55 * MB, "{growth} bytes");
    served.await_log("10.77.0.2").await;
    let warnings = served.process.log().matches("--max-memory").count();
    assert!(warnings < 10, "{warnings} lines");

    client.0.close(0u32.into(), b"");
    for held in ["memory_held", "descriptors_held"] {
        eventually(held, || budget(&served, held) == 0).await;
    }
}

#[tokio::test]
async fn the_operator_and_others_are_served_when_one_source_wants_every_descriptor() {
    let mut served = serve_with_rlimits(
        lab(),
        "--nofile=4096",
        &format!("{XDP} --metrics --workers 2"),
    );
    let (contents, client) = (served.put_file(3_000_000), served.client());
    let mut stalled = join_all((0..45).map(|_| request_without_reading(&client, 100))).await;
    // Each has its answer begun, so the server has tried to open each file.
    assert_eq!(await_first_bytes(&mut stalled).await, 0);
    let health = "curl --noproxy '*' -sSm 20 127.0.0.1:9464/healthz";
    assert_eq!(served.run(health), "ok\n");
    assert!(budget(&served, "refused_for_descriptors") > 0);
    served.await_log("--max-descriptors").await;
    client.http3(V6).await.expect_file(&contents).await;
    assert!(budget(&served, "evicted_for_descriptors") > 0);
    let metrics = served.lab.server.run(&health.replace("healthz", "metrics"));
    assert!(
        metrics
            .unwrap()
            .contains(r#"quicpath_budget_events_total{event="evicted_for_descriptors"} 1"#)
    );

    output(&mut served.quicpath("sources --deny 192.0.2.1")).unwrap();
    let _old = served.take_over(&format!("{XDP} --workers 2"));
    client.http3(V6).await.expect_file(&contents).await;
}

#[tokio::test]
async fn a_request_that_gets_no_thread_fails_alone() {
    let served = Served::as_nobody(lab(), WITHOUT_BPF, &[]);
    // So large that a write to it could still be under way, which only another thread may wait for.
    let file = std::fs::File::create(served.root().join("file")).unwrap();
    file.set_len(5 << 30).unwrap();
    let http3 = served.http3(V4).await;
    let mut prlimit = served.lab.server.command_with(&AS_NOBODY, "prlimit");
    output(
        prlimit
            .arg("--nproc=1")
            .arg(format!("--pid={}", served.process.id())),
    )
    .unwrap();
    for _ in 0..2 {
        assert_eq!(http3.request(http::Method::HEAD, "/file").await.status, 503);
    }
}

fn silent_tcp_connections(lab: &Lab, count: usize) -> Vec<TcpStream> {
    quicpath_app::raise_open_file_limit().unwrap();
    let _there = lab.client.enter().unwrap();
    (0..count)
        .map(|_| TcpStream::connect(V4).unwrap())
        .collect()
}

#[test]
fn silent_tcp_connections_of_one_source_keep_nobody_else_out() {
    if passed_alone() {
        return;
    }
    for rlimits in ["--nofile=4096", "--nofile=8192 --as=1500000000"] {
        let served = serve_with_rlimits(lab(), rlimits, "--https --workers 2");
        served.put("file", "served");
        let _silent = silent_tcp_connections(&served.lab, 4100);
        let curl = format!("curl --noproxy '*' -sSgkm 15 https://{V6}/file");
        assert_eq!(run(&served.lab.client, &curl), "served");
        assert!(served.stats()["https"]["connections_refused"].as_u64() > Some(0));
    }
}

#[tokio::test]
async fn one_source_cannot_keep_all_the_connections() {
    let served = Served::new(lab(), "--max-connections 4 --workers 2");
    let client = served.client();
    let mut own = Vec::new();
    for _ in 0..4 {
        own.push(client.perf(V4).await);
        transfer(own.last().unwrap(), 0, 1).await;
    }
    soon(client.dial(V4, &[perf::ALPN])).await.unwrap_err();
    let other = client.perf(V6).await;
    transfer(&other, 0, 1).await;
    soon(own[0].closed()).await;
    assert!(own[1..].iter().all(|quic| quic.close_reason().is_none()));
}

/// The client is cut off before its last flight, so it is no more than a forged first packet.
#[tokio::test]
async fn an_unfinished_handshake_is_not_charged_to_its_address() {
    let served = Served::new(lab(), &format!("{UDP} --max-connections 8"));
    let deaf = "nft 'add table inet deaf
        add chain inet deaf in { type filter hook input priority 0; }
        add rule inet deaf in ip saddr 10.77.0.1 udp sport 4433 drop'";
    run(&served.lab.client, deaf);
    let client = served.client();
    let _forged = [0; 8].map(|_| client.dial(V4, &[perf::ALPN]));
    let mut real = Vec::new();
    eventually("a retry", || served.total("retries_sent") > 0).await;
    for _ in 0..3 {
        real.push(client.perf(V6).await);
    }
    served.await_log("--max-connections").await;
    assert!(!served.process.log().contains("10.77.0.2"));
}

#[tokio::test]
#[ignore = "runs in `cargo xtask slow`"]
async fn streams_that_end_before_their_headers_leave_nothing_behind() {
    let served = serve_with_rlimits(lab(), "--as=1500000000", WITHOUT_BPF);
    let quic = soon(served.client().dial(V4, &[b"h3"])).await.unwrap();
    let end_early = async |number: usize| {
        let (mut send, mut receive) = quic.open_bi().await.unwrap();
        if number.is_multiple_of(2) {
            send.finish().unwrap();
        } else {
            send.reset(0x10cu32.into()).unwrap();
        }
        let _ = receive.read_to_end(100).await;
    };
    let peak_after = async |count| {
        let streams = stream::iter(0..count);
        streams
            .for_each_concurrent(100, |number| soon(end_early(number)))
            .await;
        served.process.memory("VmHWM").unwrap()
    };
    // A set of that many IDs takes 4.7 MB, and half as much again while it grows.
    let (early, late) = (peak_after(20_000).await, peak_after(230_000).await);
    assert!(late < early + 3 * MB, "{early} bytes, then {late}");
}

#[tokio::test]
async fn the_memory_of_a_crowd_goes_back_to_the_system_when_it_leaves() {
    let served = Served::new(lab(), WITHOUT_BPF);
    let resident_kib = || served.process.memory("VmRSS").unwrap() / 1024;
    let (client, idle) = (served.client(), resident_kib());
    let mut crowd = Vec::new();
    for _ in 0..1000 {
        // On a busy machine, the first would time out before the last has come.
        let mut transport = TransportConfig::default();
        transport.keep_alive_interval(Some(Duration::from_secs(10)));
        let dialling = client.dial_with(V4, &[perf::ALPN], transport);
        crowd.push(soon(dialling).await.unwrap());
    }
    let taken = resident_kib() - idle;
    assert!(taken > 20_000, "{taken} KiB");
    drop(crowd);
    eventually("its return", || resident_kib() < idle + taken / 3).await;
}

/// Waits for the memory of a peak to be returned, while clients keep coming and going.
async fn expect_peak_memory_returned(served: &Served, before: u64, visit: impl AsyncFn()) {
    let peak = served.process.memory("VmHWM").unwrap() - before;
    assert!(peak > 30 * MB, "{peak} bytes are no peak");
    soon(async {
        while served.process.memory("VmRSS").unwrap() > before + peak / 4 {
            visit().await;
            sleep(Duration::from_millis(600)).await;
        }
    })
    .await;
}

#[tokio::test]
async fn the_memory_of_a_peak_over_quic_is_returned_during_a_trickle() {
    let served = serve_with_rlimits(lab(), "--as=1500000000", WITHOUT_BPF);
    let (before, client) = (served.process.memory("VmRSS").unwrap(), served.client());
    let crowd = stream::iter(0..1500).map(|_| client.http3(V4));
    let crowd: Vec<_> = crowd.buffer_unordered(20).collect().await;
    for visitor in crowd {
        visitor.quic.close(0x100u32.into(), b"");
        tokio::task::yield_now().await;
    }
    let visit = async || client.perf(V6).await.close(0u32.into(), b"");
    expect_peak_memory_returned(&served, before, visit).await;
}

#[tokio::test]
async fn the_memory_of_a_peak_over_tcp_is_returned_during_a_trickle() {
    use std::io::Write;
    if passed_alone() {
        return;
    }
    let served = serve_with_rlimits(lab(), "--as=1500000000", &format!("{WITHOUT_BPF} --https"));
    let before = served.process.memory("VmRSS").unwrap();
    let mut crowd = silent_tcp_connections(&served.lab, 1500);
    // Three full TLS records, with most of a ClientHello that declares 60,000 bytes.
    let mut record = [&[22, 3, 1, 0x40, 0][..], &[0; 0x4000]].concat();
    let rest = record.repeat(2);
    record[5..9].copy_from_slice(&[1, 0, 0xea, 0x60]);
    for tcp in &mut crowd {
        tcp.write_all(&[&record[..], &rest].concat()).unwrap();
    }
    eventually("the peak", || {
        served.process.memory("VmRSS").unwrap() > before + 60 * MB
    })
    .await;
    drop(crowd);
    let visit = async || drop(silent_tcp_connections(&served.lab, 1));
    expect_peak_memory_returned(&served, before, visit).await;
}

#[test]
fn the_defaults_follow_a_cgroup_and_impossible_limits_are_refused() {
    // A stand-in for the cgroup file system, which only the server can see.
    let script = "mount -t tmpfs none /sys/fs/cgroup; mkdir /sys/fs/cgroup/memory
        echo 600000000 | tee /sys/fs/cgroup/memory.max >/sys/fs/cgroup/memory/memory.limit_in_bytes";
    let served = Served::after_script(lab(), UDP, script);
    assert_eq!(budget(&served, "memory_limit"), 200 * MB);
    for (flags, remedy) in [
        ("--max-memory 512", "512MiB"),
        ("--max-memory 2GB", "1.4 GiB"),
        ("--max-descriptors 5000", "ulimit -Hn"),
    ] {
        let mut command = quicpath_with_rlimits(&served.lab, "--as=1500000000 --nofile=4096");
        let said = complaint(command.args(["serve", "--check"]).args(flags.split(' ')));
        assert_names(&said, &[remedy]);
    }
}
