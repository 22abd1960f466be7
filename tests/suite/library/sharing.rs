//! Many endpoints of the one call in one process, which share each NIC's program and queues.

use std::{
    fs,
    net::{SocketAddr, UdpSocket},
    sync::{Arc, mpsc},
};

use futures_util::future::join_all;
use quicpath_lab::{CLIENT_V4, Lab, SERVER_V4, output};
use quinn::{Connection, Endpoint, TokioRuntime};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use serde_json::Value;
use socket2::Socket;

use super::{given_socket, is_port_free, serve_echo, serve_on};
use crate::support::*;

fn on_port(port: u16) -> SocketAddr {
    (SERVER_V4, port).into()
}

fn serve(lab: &Lab, address: SocketAddr) -> Endpoint {
    serve_on(lab, given_socket(lab, address, |_| Ok(())))
}

async fn connect(lab: &Lab, server: SocketAddr) -> Connection {
    Client::on(&lab.client).perf(server).await
}

async fn expect_all_fast(lab: &Lab, connections: &[Connection]) {
    let round = async || _ = join_all(connections.iter().map(|it| expect_echo(it, 500))).await;
    expect_both_ways_by_xdp(&lab.server, round).await;
}

/// A counter of the shared program or queues. The endpoint answers on this runtime.
async fn shared_count(lab: &Lab, endpoint: SocketAddr, pointer: &str) -> u64 {
    let mut stats = quicpath(&lab.server, &format!("stats --json --listen {endpoint}"));
    let report = tokio::task::spawn_blocking(move || output(&mut stats).unwrap());
    let report: Value = serde_json::from_str(&report.await.unwrap()).unwrap();
    report.pointer(pointer).unwrap().as_u64().unwrap()
}

/// The runtime does not run between the calls, so the earlier lanes' rings must be recalled.
#[tokio::test]
async fn five_ports_are_all_fast_and_the_program_goes_with_the_last() {
    let lab = lab_with_queues(2);
    let mut endpoints = Vec::from_iter((1..=5).map(|port| serve(&lab, on_port(port))));
    let program = lab.server.xdp_program().unwrap();
    let mut connections = join_all((1..=5).map(|port| connect(&lab, on_port(port)))).await;
    expect_all_fast(&lab, &connections).await;

    for endpoint in endpoints.drain(..4) {
        endpoint.close(0u32.into(), b"");
    }
    connections.drain(..4);
    expect_all_fast(&lab, &connections).await;
    assert_eq!(lab.server.xdp_program().unwrap(), program);
    endpoints.remove(0).close(0u32.into(), b"");
    expect_no_program(&lab).await;
}

/// Handshakes give each socket a second descriptor, which must hold neither a queue nor the port.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_endpoint_that_is_busy_with_handshakes_lets_go_of_its_rings_and_its_port() {
    if passed_alone() {
        return;
    }
    let lab = lab();
    let mut endpoints = vec![serve(&lab, V4)];
    let (client, idle) = (Client::on(&lab.client), write_watches());
    let shake_hands = async || {
        join_all((0..40).map(|_| client.perf(V4))).await;
        assert_eq!(write_watches(), idle + 2);
    };
    shake_hands().await;
    endpoints.extend([1, 2].map(|port| serve(&lab, on_port(port))));
    let connections = join_all([V4, on_port(2)].map(|it| connect(&lab, it))).await;
    expect_all_fast(&lab, &connections).await;
    busy_until(
        || expect_echo(&connections[0], 100),
        || write_watches() == idle,
    )
    .await;

    shake_hands().await;
    for endpoint in endpoints {
        endpoint.close(0u32.into(), b"");
    }
    expect_no_program(&lab).await;
    eventually("a free port", || is_port_free(&lab)).await;
}

/// How many descriptors this process has epoll watch for room alone.
fn write_watches() -> usize {
    let files = fs::read_dir("/proc/self/fdinfo").unwrap().flatten();
    let texts = files.flat_map(|it| fs::read_to_string(it.path()));
    // `EPOLLET | EPOLLHUP | EPOLLERR | EPOLLOUT`. tokio has several descriptors for its one epoll.
    let watches = |text: String| text.matches("events: 8000001c").count();
    texts.map(watches).max().unwrap()
}

#[tokio::test]
async fn ipv4_beside_ipv6_only_on_one_port_and_a_client_beside_both() {
    let lab = lab();
    let only_v6 = given_socket(&lab, "[::]:4433".parse().unwrap(), |it| {
        it.set_only_v6(true)
    });
    let _servers = [
        serve_on(&lab, only_v6),
        serve(&lab, "0.0.0.0:4433".parse().unwrap()),
    ];
    let mut connections = join_all([V4, V6].map(|it| connect(&lab, it))).await;
    expect_all_fast(&lab, &connections).await;

    let remote = SocketAddr::from((CLIENT_V4, 443));
    let upstream = inside(&lab.client, || Endpoint::server(server_config(), remote));
    tokio::spawn(serve_echo(upstream.unwrap()));
    let client = inside(&lab.server, || quicpath::client("[::]:0".parse().unwrap()));
    connections.push(Client(client.unwrap()).perf(remote).await);
    expect_all_fast(&lab, &connections).await;
}

/// Each has a runtime of its own, which stalls once it is sent a channel, until that closes.
fn serve_on_thread(
    lab: &Lab,
    socket: UdpSocket,
) -> tokio::sync::oneshot::Sender<mpsc::Receiver<()>> {
    let ((stall, stalled), (ready, is_ready)) = (tokio::sync::oneshot::channel(), mpsc::channel());
    let run = async move {
        let (config, runtime) = (Some(server_config()), Arc::new(TokioRuntime));
        let endpoint = quicpath::endpoint(Default::default(), config, socket, runtime).unwrap();
        tokio::spawn(serve_echo(endpoint));
        ready.send(()).unwrap();
        let _ = stalled.await.map(|until: mpsc::Receiver<()>| until.recv());
    };
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_all().build().unwrap();
    inside(&lab.server, || {
        std::thread::spawn(move || runtime.block_on(run))
    });
    is_ready.recv().unwrap();
    stall
}

/// An endpoint that got another's packet would not know its connection.
#[tokio::test]
async fn each_thread_gets_the_flows_that_the_kernel_gives_its_socket() {
    let lab = lab_with_queues(2);
    let shared = || given_socket(&lab, V4, |it: &Socket| it.set_reuse_port(true));
    let _threads = [(); 3].map(|()| serve_on_thread(&lab, shared()));
    let connections = join_all((0..12).map(|_| connect(&lab, V4))).await;
    expect_all_fast(&lab, &connections).await;
}

#[tokio::test]
async fn an_endpoint_that_stalls_with_a_full_ring_holds_up_neither_the_others_nor_new_ones() {
    let lab = lab();
    let stall = serve_on_thread(&lab, given_socket(&lab, V4, |_| Ok(())));
    let _healthy = serve(&lab, on_port(1));
    let socket = inside(&lab.client, || UdpSocket::bind("0.0.0.0:0").unwrap());
    let (flood, runtime) = (socket.try_clone().unwrap(), Arc::new(TokioRuntime));
    let client = Client(Endpoint::new(Default::default(), None, socket, runtime).unwrap());
    let mut connections = vec![client.perf(V4).await, connect(&lab, on_port(1)).await];
    expect_all_fast(&lab, &connections).await;

    let (_until_the_end, until) = mpsc::channel();
    stall.send(until).unwrap();
    connections.remove(0);
    let count = |pointer| shared_count(&lab, on_port(1), pointer);
    let redirected = || count("/steering/redirect_by_port");
    let more_than_all_frames = redirected().await + count("/queues/0/rx_frames").await;
    // A lease allows only some times the rate that was observed, so this may take several.
    soon(async {
        while redirected().await < more_than_all_frames {
            for number in 0..500 {
                flood.send_to(&numbered(number), V4).unwrap();
            }
        }
    })
    .await;
    expect_all_fast(&lab, &connections).await;

    let _third = serve(&lab, on_port(2));
    connections.push(connect(&lab, on_port(2)).await);
    expect_all_fast(&lab, &connections).await;
}

/// Capabilities are the thread's own, so no other test loses them.
#[tokio::test]
async fn endpoints_come_and_go_without_privileges_while_a_seat_is_free() {
    let lab = lab();
    let _first = serve(&lab, V4);
    let held = capabilities(None).unwrap();
    let mut unprivileged = held;
    unprivileged.effective = CapabilitySet::empty();
    let serve_unprivileged = |port| {
        let socket = given_socket(&lab, on_port(port), |_| Ok(()));
        let _there = lab.server.enter().unwrap();
        set_capabilities(None, unprivileged).unwrap();
        let (config, runtime) = (Some(server_config()), Arc::new(TokioRuntime));
        let endpoint = quicpath::endpoint(Default::default(), config, socket, runtime);
        set_capabilities(None, held).unwrap();
        tokio::spawn(serve_echo(endpoint.as_ref().unwrap().clone()));
        endpoint.unwrap()
    };
    for port in 1..=2 {
        let endpoint = serve_unprivileged(port);
        expect_all_fast(&lab, &[connect(&lab, on_port(port)).await]).await;
        let _one_too_many = serve_unprivileged(port + 10);
        expect_echo(&connect(&lab, on_port(port + 10)).await, 500).await;

        endpoint.close(0u32.into(), b"");
        drop(endpoint);
        let is_free = || inside(&lab.server, || UdpSocket::bind(on_port(port)).is_ok());
        eventually("a free port", is_free).await;
    }
}

#[tokio::test]
async fn an_endpoint_joins_a_builders_workers_and_outlives_them() {
    let lab = lab_with_queues(2);
    let datapath = bind(&lab, xdp().workers(2).listen(V4));
    let server = datapath.serve(server_config(), |endpoint, _| serve_echo(endpoint));
    let (server, _endpoint) = (server.unwrap(), serve(&lab, on_port(1)));
    let mut connections = join_all([V4, V4, on_port(1)].map(|it| connect(&lab, it))).await;
    expect_all_fast(&lab, &connections).await;

    for connection in connections.drain(..2) {
        connection.close(0u32.into(), b"");
    }
    server.shutdown();
    soon(server.finished()).await.unwrap();
    expect_all_fast(&lab, &connections).await;

    let late = bind(&lab, quicpath::Builder::new().listen(on_port(2)));
    assert_names(&late.fallbacks().concat(), &["quicpath::endpoint"]);
}

#[tokio::test]
async fn a_worker_that_makes_an_endpoint_keeps_its_rings() {
    let lab = lab();
    let (made, mut is_made) = tokio::sync::mpsc::unbounded_channel();
    let work = move |endpoint, _| {
        let made = made.clone();
        async move {
            tokio::task::yield_now().await;
            made.send(quicpath::client("[::]:0".parse()?)?)?;
            serve_echo(endpoint).await
        }
    };
    let datapath = bind(&lab, xdp().workers(1).listen(V4));
    let monitor = datapath.monitor();
    let _server = inside(&lab.server, || datapath.serve(server_config(), work)).unwrap();
    let _client = soon(is_made.recv()).await.unwrap();
    assert_eq!(monitor.stats().unwrap().backend, quicpath::Backend::Xdp);
    expect_all_fast(&lab, &[connect(&lab, V4).await]).await;
}

#[tokio::test]
async fn a_lease_ends_when_the_kernel_gives_its_flow_to_another_socket() {
    let lab = lab();
    let shared = |address| given_socket(&lab, address, |it: &Socket| it.set_reuse_port(true));
    let _first = serve_on(&lab, shared("0.0.0.0:4433".parse().unwrap()));
    let client = Client::on(&lab.client);
    expect_all_fast(&lab, &[client.perf(V4).await]).await;

    let _more_specific = serve_on(&lab, shared(V4));
    let connection = client.perf(V4).await;
    expect_echo(&connection, 500).await;
    assert!(connection.stats().path.lost_packets < 3);
    expect_all_fast(&lab, &[connection]).await;
}

#[tokio::test]
async fn an_endpoint_stays_fast_when_an_older_one_on_its_socket_ends() {
    let lab = lab();
    let socket = given_socket(&lab, V4, |_| Ok(()));
    let old = serve_on(&lab, socket.try_clone().unwrap());
    let _new = serve_on(&lab, socket);
    old.close(0u32.into(), b"");
    drop(old);
    expect_all_fast(&lab, &[connect(&lab, V4).await]).await;
}
