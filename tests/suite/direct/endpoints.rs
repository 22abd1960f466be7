//! Answering clients, sharing the loop, and an endpoint's end.

use std::{
    any::Any,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Instant,
};

use bytes::Bytes;
use quinn::{
    ConnectError, ConnectionError, TransportErrorCode, VarInt,
    congestion::{Controller, ControllerFactory},
    crypto::rustls::QuicServerConfig,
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
    let dialled = pair
        .server
        .connect_with(client_config(&[ALPN], Default::default()), V4, "x");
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
    assert!(reason.contains("its runtime has ended"), "{reason}");
    assert!(soon(pair.server.accept()).await.is_none());
    soon(pair.server.wait_idle()).await;
}

const WIDE_WINDOW: u64 = u32::MAX as u64;

/// A fixed window, and a panic on request.
#[derive(Clone, Default)]
struct Brittle(Arc<AtomicBool>);

impl Controller for Brittle {
    fn on_sent(&mut self, _: Instant, _: u64, _: u64) {
        assert!(!self.0.swap(false, Relaxed), "asked to panic");
    }
    fn on_congestion_event(&mut self, _: Instant, _: Instant, _: bool, _: u64) {}
    fn on_mtu_update(&mut self, _: u16) {}
    fn window(&self) -> u64 {
        self.initial_window()
    }
    fn initial_window(&self) -> u64 {
        WIDE_WINDOW
    }
    fn clone_box(&self) -> Box<dyn Controller> {
        Box::new(self.clone())
    }
    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}

impl ControllerFactory for Brittle {
    fn build(self: Arc<Self>, _: Instant, _: u16) -> Box<dyn Controller> {
        self.clone_box()
    }
}

#[tokio::test(flavor = "local")]
async fn a_panic_in_one_connection_spares_the_others() {
    let (pair, brittle, mut transport) =
        (Pair::new(), Brittle::default(), TransportConfig::default());
    transport.congestion_controller_factory(Arc::new(brittle.clone()));
    let (doomed, _server) = pair.connect_with(client_config(&[ALPN], transport)).await;
    let (client, server) = pair.connect().await;
    brittle.0.store(true, Relaxed);
    doomed.send_datagram(Bytes::new()).unwrap();
    let reason = soon(doomed.closed()).await.to_string();
    assert!(reason.contains("panicked"), "{reason}");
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
    let mut tls = crate::library::server_tls();
    tls.cert_resolver = Arc::new(NoCertificate);
    let pair = Pair::with(ServerConfig::with_crypto(Arc::new(
        QuicServerConfig::try_from(tls).unwrap(),
    )));
    let _dialling = pair.client.connect(V4, "localhost").unwrap();
    let incoming = soon(pair.server.accept()).await.unwrap();
    let reason = soon(incoming).await.unwrap_err().to_string();
    assert!(reason.contains("panicked"), "{reason}");
    soon(pair.server.wait_idle()).await;
}

/// The window never closes, so the connection fills its share of every turn.
#[tokio::test(flavor = "local")]
async fn timers_fire_on_a_connection_that_always_has_more_to_send() {
    let pair = Pair::with_transport(|it| {
        it.congestion_controller_factory(Arc::new(Brittle::default()));
        it.send_window(u64::MAX)
            .max_idle_timeout(Some(VarInt::from_u32(1000).into()));
    });
    let mut wide = TransportConfig::default();
    wide.stream_receive_window(VarInt::MAX);
    let (client, server) = pair.connect_with(client_config(&[ALPN], wide)).await;
    expect_alive(&client, &server).await;
    pair.lab.client.run("ip address flush dev eth0").unwrap();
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
        it.congestion_controller_factory(Arc::new(Brittle::default()));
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
    let datapath = {
        let _there = lab.server.enter().unwrap();
        xdp()
            .listen(V4)
            .dial_from(V4.ip())
            .workers(2)
            .bind()
            .unwrap()
    };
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
