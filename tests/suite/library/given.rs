//! The one call on a socket that the caller has made, with the caller's settings.

use std::{
    io::ErrorKind,
    net::{TcpListener, UdpSocket},
    os::fd::OwnedFd,
    sync::Arc,
    time::Duration,
};

use quicpath_lab::{CLIENT_V4, Lab, Tap};
use quinn::{Endpoint, EndpointConfig, TokioRuntime};
use quinn_proto::RandomConnectionIdGenerator;
use socket2::{SockFilter, SockRef, Socket};

use super::{expect_echoes, given_socket, serve_echo, serve_on};
use crate::support::*;

async fn expect_fast(lab: &Lab, server: std::net::SocketAddr) {
    let connection = Client::on(&lab.client).perf(server).await;
    expect_both_ways_by_xdp(&lab.server, || expect_echo(&connection, 500)).await;
}

#[tokio::test]
async fn the_dscp_the_mark_and_the_buffers_hold_on_both_paths() {
    const DSCP: u32 = 46;
    const BUFFER: usize = 200_000;
    let lab = lab();
    // A lease is earned only if the replies have the mark.
    let only_marked = "nft 'table inet t { chain out { type filter hook output priority 0
        udp sport 4433 meta mark != 7 drop; }; }'";
    run(&lab.server, only_marked);
    let socket = given_socket(&lab, "[::]:4433".parse().unwrap(), |it| {
        it.set_tos_v4(DSCP << 2)?;
        it.set_tclass_v6(DSCP << 2)?;
        it.set_mark(7)?;
        it.set_recv_buffer_size(BUFFER)
    });
    let (copy, tap) = (socket.try_clone().unwrap(), Tap::on(&lab.client).unwrap());
    let _endpoint = serve_on(&lab, socket);
    tokio::join!(expect_fast(&lab, V4), expect_fast(&lab, V6));

    let seen = tap.take();
    for server in [V4, V6] {
        let of_server = || seen.iter().filter(move |it| it.source == server);
        assert!(of_server().any(|it| it.ecn != 0), "{seen:?}");
        assert!(of_server().all(|it| it.dscp == DSCP as u8), "{seen:?}");
    }
    assert_eq!(SockRef::from(&copy).recv_buffer_size().unwrap(), 2 * BUFFER);
}

#[tokio::test]
async fn connection_ids_of_any_length_are_the_callers_own() {
    let lab = lab();
    for (len, port) in [(0, 1), (20, 2)] {
        let mut config = EndpointConfig::default();
        config.cid_generator(move || {
            let mut ids = RandomConnectionIdGenerator::new(len);
            ids.set_lifetime(Duration::from_secs(60));
            Box::new(ids)
        });
        let address = (V4.ip(), port).into();
        let (socket, runtime) = (
            given_socket(&lab, address, |_| Ok(())),
            Arc::new(TokioRuntime),
        );
        let open = || quicpath::endpoint(config, Some(server_config()), socket, runtime);
        tokio::spawn(serve_echo(inside(&lab.server, open).unwrap()));
        expect_fast(&lab, address).await;
    }
}

/// As a supervisor's does, the socket outlives its endpoint.
#[tokio::test]
async fn the_socket_alone_serves_an_endpoint_and_then_another() {
    let lab = lab();
    let given = given_socket(&lab, V4, |_| Ok(()));
    for _ in 0..2 {
        let socket = inside(&lab.server, || quicpath::socket(given.try_clone().unwrap()));
        let (config, runtime) = (Some(server_config()), Arc::new(TokioRuntime));
        let endpoint = Endpoint::new_with_abstract_socket(
            Default::default(),
            config,
            socket.unwrap(),
            runtime,
        );
        let endpoint = endpoint.unwrap();
        tokio::spawn(serve_echo(endpoint.clone()));
        expect_fast(&lab, V4).await;
        endpoint.close(0u32.into(), b"");
        drop(endpoint);
        expect_no_program(&lab).await;
    }
}

#[tokio::test]
async fn a_socket_that_af_xdp_would_cheat_serves_with_nothing_attached() {
    const KEEP_ALL: [SockFilter; 1] = [SockFilter::new(0x06, 0, 0, u32::MAX)];
    let setups: [fn(&Socket) -> std::io::Result<()>; 2] =
        [|it| it.attach_filter(&KEEP_ALL), ask_for_time_stamps];
    for setup in setups {
        let lab = lab();
        let _endpoint = serve_on(&lab, given_socket(&lab, V4, setup));
        expect_echoes(&lab, 1, 10_000).await;
        assert_eq!(lab.server.xdp_program().unwrap(), None);
    }
}

fn ask_for_time_stamps(socket: &Socket) -> std::io::Result<()> {
    use nix::sys::socket::{TimestampingFlag, setsockopt, sockopt::Timestamping};
    let flags = TimestampingFlag::SOF_TIMESTAMPING_RX_SOFTWARE;
    Ok(setsockopt(socket, Timestamping, &flags)?)
}

#[tokio::test]
async fn a_connected_socket_gets_quinns_own_code_and_a_tcp_socket_an_error() {
    let lab = lab();
    let client = Client::on(&lab.client);
    let socket = given_socket(&lab, V4, |_| Ok(()));
    let port = client.0.local_addr().unwrap().port();
    socket.connect((CLIENT_V4, port)).unwrap();
    let _endpoint = serve_on(&lab, socket);
    expect_echo(&client.perf(V4).await, 10_000).await;

    let _there = lab.server.enter().unwrap();
    let tcp = UdpSocket::from(OwnedFd::from(TcpListener::bind(V4).unwrap()));
    assert_eq!(
        quicpath::socket(tcp).unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
    assert_eq!(lab.server.xdp_program().unwrap(), None);
}
