//! Answering clients, sharing the loop, and an endpoint's end.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::Bytes;
use quinn::{
    ConnectError, ConnectionError, TransportErrorCode, VarInt, crypto::rustls::QuicServerConfig,
};
use rustls::{
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use tokio::task::{LocalSet, spawn_local};

use super::*;

#[tokio::test(flavor = "local")]
async fn a_client_is_retried_ignored_or_refused() {
    let pair = Pair::new();
    let dialling = pair.client.connect(V6, "localhost").unwrap();
    let next = async || soon(pair.server.accept()).await.unwrap();
    next().await.ignore();
    let mut incoming = next().await;
    while !incoming.remote_address_validated() {
        incoming.retry().unwrap();
        incoming = next().await;
    }
    assert_eq!(incoming.local_ip(), Some(V6.ip()));
    incoming.retry().unwrap_err().into_incoming().refuse();
    let Err(ConnectionError::ConnectionClosed(close)) = soon(dialling).await else {
        panic!("it was not refused");
    };
    assert_eq!(close.error_code, TransportErrorCode::CONNECTION_REFUSED);
    let stats = pair.server.stats();
    assert_eq!((stats.ignored_handshakes, stats.refused_handshakes), (1, 1));
}

#[tokio::test(flavor = "local")]
async fn the_first_of_a_burst_of_clients_is_answered_before_the_last_is_accepted() {
    let pair = Pair::new();
    let _dialling = [(); 20].map(|()| pair.client.connect(V4, "localhost").unwrap());
    let mut accepted = Vec::new();
    while accepted.len() < 20 {
        let connecting = soon(pair.server.accept()).await.unwrap().accept().unwrap();
        accepted.push(connecting.into_0rtt().unwrap().0);
    }
    let unanswered = accepted
        .iter()
        .filter(|it| it.stats().udp_tx.datagrams == 0);
    assert!(unanswered.count() <= 4);
}

#[tokio::test(flavor = "local")]
async fn closing_an_endpoint_ends_its_connections_and_its_accept_loop() {
    let pair = Pair::new();
    let ((client, _server), server) = (pair.connect().await, pair.server.clone());
    let accepting = spawn_local(async move { server.accept().await.is_none() });
    tokio::task::yield_now().await;
    pair.server.close(5u32.into(), b"");
    assert!(soon(accepting).await.unwrap());
    assert!(matches!(
        soon(client.closed()).await,
        ConnectionError::ApplicationClosed(_)
    ));
    assert!(
        soon(pair.client.connect(V4, "localhost").unwrap())
            .await
            .is_err()
    );
    let dialled = pair.server.connect_with(perf_config(), V4, "x");
    assert_eq!(dialled.unwrap_err(), ConnectError::EndpointStopping);
}

#[tokio::test(flavor = "local")]
async fn the_port_is_kept_for_a_connection_and_freed_after_the_last_handle() {
    let pair = Pair::new();
    let (client, server) = pair.connect().await;
    drop(pair.server);
    expect_alive(&client, &server).await;
    drop(server);
    expect_no_program(&pair.lab).await;
}

#[tokio::test]
async fn when_the_loop_is_dropped_nobody_waits_for_it() {
    let tasks = LocalSet::new();
    let start = async {
        let pair = Pair::new();
        (pair.connect().await, pair)
    };
    let ((client, _), pair) = tasks.run_until(start).await;
    drop(tasks);
    let reason = soon(client.closed()).await.to_string();
    assert!(reason.contains("runtime"), "{reason}");
    assert!(soon(pair.server.accept()).await.is_none());
    soon(pair.server.wait_idle()).await;
}

const WIDE_WINDOW: u64 = u32::MAX as u64;

#[tokio::test(flavor = "local")]
async fn a_panic_in_one_connection_spares_the_others() {
    let (pair, mut transport) = (Pair::new(), TransportConfig::default());
    let is_doomed = Arc::new(AtomicBool::new(false));
    let panics = is_doomed.clone();
    let on_sent = move || assert!(!panics.swap(false, Relaxed), "asked to panic");
    transport.congestion_controller_factory(FixedWindow::new(WIDE_WINDOW, on_sent));
    let (doomed, _server) = pair.connect_with(client_config(&[ALPN], transport)).await;
    let (client, server) = pair.connect().await;
    is_doomed.store(true, Relaxed);
    doomed.send_datagram(Bytes::new()).unwrap();
    let reason = soon(doomed.closed()).await.to_string();
    assert!(reason.contains("panic"), "{reason}");
    expect_alive(&client, &server).await;
    assert_eq!(pair.client.open_connections(), 1);
}

#[derive(Debug)]
struct NoCertificate;

impl ResolvesServerCert for NoCertificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        panic!("asked to panic")
    }
}

#[tokio::test(flavor = "local")]
async fn a_panic_in_a_tls_callback_fails_that_handshake_alone() {
    let mut tls = server_tls();
    tls.cert_resolver = Arc::new(NoCertificate);
    let pair = Pair::with(ServerConfig::with_crypto(Arc::new(
        QuicServerConfig::try_from(tls).unwrap(),
    )));
    let _dialling = pair.client.connect(V4, "localhost").unwrap();
    let incoming = soon(pair.server.accept()).await.unwrap();
    let reason = soon(incoming).await.unwrap_err().to_string();
    assert!(reason.contains("panic"), "{reason}");
    soon(pair.server.wait_idle()).await;
}

/// The window never closes, so the connection fills its share of every turn.
#[tokio::test(flavor = "local")]
async fn timers_fire_on_a_connection_that_always_has_more_to_send() {
    let pair = Pair::with_transport(|it| {
        it.congestion_controller_factory(FixedWindow::new(WIDE_WINDOW, || ()));
        it.send_window(u64::MAX)
            .max_idle_timeout(Some(VarInt::from_u32(1000).into()));
    });
    let mut wide = TransportConfig::default();
    wide.stream_receive_window(VarInt::MAX);
    let (client, server) = pair.connect_with(client_config(&[ALPN], wide)).await;
    expect_alive(&client, &server).await;
    run(&pair.lab.client, "ip address flush dev eth0");
    let (mut send, chunk) = (
        server.open_uni().await.unwrap(),
        Bytes::from(vec![0; 1 << 20]),
    );
    send.write_all_chunks(&mut vec![chunk; 100_000])
        .await
        .unwrap();
    assert_eq!(soon(server.closed()).await, ConnectionError::TimedOut);
    assert!(server.stats().udp_tx.bytes < WIDE_WINDOW - 1_000_000);
}

/// Both ends run on this thread, so the count of datagrams does not depend on the machine's speed.
#[tokio::test(flavor = "local")]
async fn a_download_that_no_window_holds_back_does_not_starve_a_request() {
    let pair = Pair::with_transport(|it| {
        it.congestion_controller_factory(FixedWindow::new(WIDE_WINDOW, || ()));
        it.send_window(u64::MAX);
    });
    let mut wide = TransportConfig::default();
    wide.stream_receive_window(u32::MAX.into());
    let (_downloader, bulk) = pair.connect_with(client_config(&[ALPN], wide)).await;
    let (client, server) = pair.connect().await;
    let mut send = bulk.open_uni().await.unwrap();
    soon(send.write_chunk(vec![0; 100_000_000].into()))
        .await
        .unwrap();
    expect_alive(&client, &server).await;
    let sent = bulk.stats().udp_tx.bytes;
    assert!((1..20_000_000).contains(&sent), "{sent}");
}

#[tokio::test]
async fn workers_serve_dial_out_and_drain() {
    let lab = lab();
    let datapath = bind(&lab, xdp().listen(V4).dial_from(V4.ip()).workers(2));
    let serve = async |endpoint: Endpoint, worker: quicpath::Worker<Endpoint>| {
        let dialler = worker.client().unwrap().local_addr()?.port().to_be_bytes();
        while let Some(incoming) = endpoint.accept().await {
            let (connection, worker) = (incoming.await?, worker.clone());
            spawn_local(async move {
                connection
                    .send_datagram(Bytes::copy_from_slice(&dialler))
                    .unwrap();
                worker.stopping().await;
                connection.send_datagram("leaving".into()).unwrap();
                connection.closed().await
            });
        }
        Ok(())
    };
    let server = datapath.serve_direct(server_config(), serve).unwrap();
    let connection = Client::on(&lab.client).perf(V4).await;
    let port = soon(connection.read_datagram()).await.unwrap();
    assert_ne!(port, V4.port().to_be_bytes()[..]);
    server.shutdown();
    assert_eq!(soon(connection.read_datagram()).await.unwrap(), "leaving");
    connection.close(0u32.into(), b"");
    soon(server.stopped()).await;
    server.wait().unwrap();
}
