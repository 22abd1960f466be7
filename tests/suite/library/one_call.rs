//! One endpoint on the caller's runtime. Without a `tracing` subscriber, its program reads of every
//! fallback on stderr.

use std::{
    env, fs,
    io::ErrorKind,
    num::NonZeroU64,
    process::{Command, Stdio},
    sync::Arc,
};

use quicpath::{Builder, Error};
use quicpath_lab::{Lab, Process, output};
use rustix::process::Signal;

use super::{expect_echoes, expect_echoes_by_xdp, is_port_free, serve_echo};
use crate::support::*;

async fn expect_every_queue_to_be_read() {
    let lab = lab_with_queues(4);
    let endpoint = inside(&lab.server, || {
        quicpath::server(server_config(), V4).unwrap()
    });
    assert_eq!(endpoint.local_addr().unwrap(), V4);
    tokio::spawn(serve_echo(endpoint.clone()));
    expect_echoes_by_xdp(&lab, 24, 100_000).await;

    endpoint.close(0u32.into(), b"");
    drop(endpoint);
    expect_no_program(&lab).await;
    eventually("a free port", || is_port_free(&lab)).await;
}

#[tokio::test]
async fn it_reads_every_queue_of_the_addresss_interface_on_one_thread() {
    expect_every_queue_to_be_read().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn it_reads_every_queue_of_the_addresss_interface_on_several_threads() {
    expect_every_queue_to_be_read().await;
}

#[test]
fn the_example_moves_over_by_one_line() {
    let folder = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../userspace/quicpath/examples"
    );
    let diff = Command::new("diff")
        .current_dir(folder)
        .args(["echo_on_quinn.rs", "echo_on_quicpath.rs"])
        .output();
    let diff = String::from_utf8(diff.unwrap().stdout).unwrap();
    let changed = diff.lines().filter(|line| line.starts_with(['<', '>']));
    assert_eq!(changed.count(), 2, "{diff}");
}

/// `cargo xtask install-test` runs this too, on the same program in a project of its own.
#[tokio::test]
async fn the_echo_server_serves_and_says_what_it_lacks_without_a_log() {
    let program = std::env::var_os("QUICPATH_TEST_ECHO");
    let (program, folder) = (
        program.map_or_else(|| built("examples/echo_on_quicpath"), Into::into),
        public_folder(),
    );
    output(
        Command::new("install")
            .arg(program)
            .arg(folder.path().join("echo")),
    )
    .unwrap();
    for (user, address, warning) in [
        (&[][..], "10.77.0.1:4433", None),
        (&[], "[::ffff:10.77.0.1]:4433", None),
        (&[], "[::]:4433", None),
        (&AS_NOBODY, "10.77.0.1:4433", Some("setcap")),
    ] {
        let lab = lab();
        let mut command = lab.server.command_with(user, folder.path().join("echo"));
        let server = Process::serve(command.arg(address)).unwrap();
        let connection = soon(Client::on(&lab.client).dial(V4, &[])).await.unwrap();
        expect_echo(&connection, 1_000_000).await;
        match warning {
            Some(text) => eventually(text, || server.log().contains(text)).await,
            None => expect_all_by_xdp(&lab.server, || expect_echo(&connection, 10_000)).await,
        }
        assert_eq!(
            lab.server.xdp_program().unwrap().is_some(),
            warning.is_none()
        );
    }
}

#[test]
fn without_a_runtime_or_the_port_it_names_the_remedy_and_attaches_nothing() {
    let lab = lab();
    let _there = lab.server.enter().unwrap();
    let error = quicpath::server(server_config(), V4).unwrap_err();
    assert!(error.to_string().contains("#[tokio::main]"), "{error}");
    let datapath = Builder::new()
        .backend(quicpath::Backend::Udp)
        .listen(V6)
        .bind()
        .unwrap();
    let error = datapath
        .into_sockets()
        .unwrap()
        .remove(0)
        .open()
        .unwrap_err();
    assert_names(&error.to_string(), &["#[tokio::main]"]);

    let (runtime, _taken) = (
        tokio::runtime::Runtime::new().unwrap(),
        std::net::UdpSocket::bind(V4).unwrap(),
    );
    let _inside = runtime.enter();
    let error = quicpath::server(server_config(), V4).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::AddrInUse);
    assert!(matches!(error.downcast(), Ok(Error::AddressInUse { .. })));
    assert_eq!(lab.server.xdp_program().unwrap(), None);
    let on = |port| Builder::new().listen((V4.ip(), port).into());
    for (builder, remedy) in [
        (on(1).workers(2), "workers(1)"),
        (on(1).listen(V6), "quicpath::server"),
        (on(1).dial_from(V4.ip()), "dial_from"),
    ] {
        // It would fail otherwise if it got as far as the interface.
        let early = builder
            .clone()
            .interface("none")
            .into_server(server_config());
        assert_names(&early.unwrap_err().to_string(), &[remedy]);
        let late = builder.backend(quicpath::Backend::Udp).bind().unwrap();
        let late = late.into_server(server_config());
        assert_names(&late.unwrap_err().to_string(), &[remedy]);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn connections_on_many_threads_all_finish_under_a_rate_ceiling() {
    for builder in each_back_end() {
        let (lab, rate) = (lab(), NonZeroU64::new(8_000_000).unwrap());
        let datapath = bind(&lab, builder.workers(1).max_peer_rate(rate));
        let monitor = datapath.monitor();
        tokio::spawn(serve_echo(datapath.into_server(server_config()).unwrap()));
        expect_echoes(&lab, 8, 300_000).await;
        assert_ne!(total(&monitor, "tx_over_rate"), 0);
    }
}

/// Each sender has a peer of its own, and sends it trains with these numbers of datagrams.
async fn send_from_many_threads(lab: &Lab, server: &Arc<Raw>, trains: &[u16], in_order: bool) {
    let senders = (0..4).map(|_| {
        let (server, mut peer) = (server.clone(), Raw::plain(&lab.client, "10.77.0.2:0"));
        let (address, trains) = (peer.socket.local_addr().unwrap(), trains.to_vec());
        tokio::spawn(async move {
            let (total, mut received) = (trains.iter().sum(), Vec::new());
            let send = async {
                let mut numbers = 0..total;
                for len in trains {
                    let train = (numbers.by_ref().take(len.into()))
                        .flat_map(|it: u16| it.to_be_bytes().repeat(600));
                    server
                        .send_train(&Datagram::to(address, Vec::from_iter(train)), Some(1200))
                        .await;
                }
            };
            let receive = async {
                for _ in 0..total {
                    received.push(u16::from_be_bytes(
                        *peer.receive().await.payload.first_chunk().unwrap(),
                    ));
                }
            };
            tokio::join!(send, receive);
            if !in_order {
                received.sort();
            }
            assert!(received.iter().copied().eq(0..total), "{received:?}");
        })
    });
    futures_util::future::try_join_all(senders).await.unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn senders_on_many_threads_lose_nothing_and_keep_their_order() {
    for builder in each_back_end() {
        let lab = lab();
        let mut server = Raw::quicpath(&lab.server, builder.listen(V4));
        server
            .meet(&mut Raw::plain(&lab.client, "0.0.0.0:0"), V4)
            .await;
        let server = Arc::new(server);
        // A short train may leave past the lane, but never ahead of a long one that waits there.
        let mixed = [1, 1, 10, 1, 2].repeat(10);
        soon(async {
            while server.count("tx_contended") < 200 {
                send_from_many_threads(&lab, &server, &mixed, true).await;
            }
        })
        .await;

        // So slow that senders on a busy machine outrun it too.
        // A qdisc that is served from two CPUs may reorder.
        let slow_link = "tc qdisc add dev eth0 root tbf rate 40mbit burst 100000 limit 50000000";
        run(&lab.server, slow_link);
        soon(async {
            while server.count("tx_blocked") == 0 {
                send_from_many_threads(&lab, &server, &[10; 300], false).await;
            }
        })
        .await;
    }
}

const ENTRY_POINT: &str = "QUICPATH_TEST_ENTRY_POINT";

/// Serves until its standard input closes.
async fn be_the_program(entry_point: &str) {
    let endpoint = if entry_point == "server" {
        quicpath::server(server_config(), V4).unwrap()
    } else {
        let builder = Builder::new().interface("eth0").listen(V4).workers(1);
        let datapath = builder.bind().unwrap();
        datapath.into_server(server_config()).unwrap()
    };
    tokio::spawn(serve_echo(endpoint));
    let input = tokio::task::spawn_blocking(|| std::io::read_to_string(std::io::stdin()));
    input.await.unwrap().unwrap();
}

#[tokio::test]
async fn every_entry_point_says_when_af_xdp_is_missing_starts_late_and_stops() {
    if let Ok(entry_point) = env::var(ENTRY_POINT) {
        return be_the_program(&entry_point).await;
    }
    for entry_point in ["server", "builder"] {
        let (lab, stderr) = (lab(), tempfile::NamedTempFile::new().unwrap());
        let mut other = quicpath(&lab.server, "serve --iface eth0 --listen [::]:443");
        let mut other = Process::serve(&mut other).unwrap();
        let mut program = (lab.server.command(env::current_exe().unwrap()))
            .args(["--exact", std::thread::current().name().unwrap()])
            .env(ENTRY_POINT, entry_point)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(stderr.reopen().unwrap())
            .spawn()
            .unwrap();
        let times_said = |text| fs::read_to_string(&stderr).unwrap().matches(text).count();
        let expect = async |text| eventually(text, || times_said(text) == 1).await;

        // The remedy for a hook that is taken.
        expect("Builder::tail_call").await;
        other.stop(Signal::TERM).unwrap();
        // The kernel does not tell when a hook comes free, so the program looks when it has traffic.
        let connection = Client::on(&lab.client).perf(V4).await;
        expect_all_by_xdp(&lab.server, || expect_echo(&connection, 1000)).await;
        expect("zero_copy=false").await;
        run(&lab.server, "ip link delete eth0");
        expect("gone").await;
        assert!(program.wait().unwrap().success());
    }
}
