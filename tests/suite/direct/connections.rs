//! Handshakes, datagrams, the path, and a connection's end.

use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use quinn::{
    ConnectionError, SendDatagramError, StoppedError, WriteError,
    crypto::rustls::{HandshakeData, QuicClientConfig, QuicServerConfig},
};
use tokio::task::{spawn_blocking, spawn_local};

use super::*;

fn early_server_config() -> ServerConfig {
    let mut tls = server_tls();
    tls.max_early_data_size = u32::MAX;
    ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls).unwrap()))
}

#[tokio::test(flavor = "local")]
async fn early_data_arrives_or_its_streams_learn_of_the_rejection_and_touch_no_later_one() {
    let pair = Pair::with(early_server_config());
    let mut tls = quicpath_app::Trust::Anyone.client_config(ALPN).unwrap();
    tls.enable_early_data = true;
    let config = ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls).unwrap()));
    let (client, server) = pair.connect_with(config.clone()).await;
    expect_alive(&client, &server).await;

    for is_accepted in [true, false] {
        if !is_accepted {
            pair.server.set_server_config(Some(early_server_config()));
        }
        let dialling = pair
            .client
            .connect_with(config.clone(), V4, "localhost")
            .unwrap();
        let (client, accepted) = dialling.into_0rtt().unwrap();
        let mut early = client.open_uni().await.unwrap();
        early.write_all(b"early").await.unwrap();
        let stopped = spawn_local(early.stopped());
        let mut connecting = soon(pair.server.accept()).await.unwrap().accept().unwrap();
        let hello = soon(connecting.handshake_data()).await.unwrap();
        assert_eq!(
            hello.downcast::<HandshakeData>().unwrap().protocol.unwrap(),
            ALPN
        );
        let (server, _) = connecting.into_0rtt().unwrap();
        if is_accepted {
            early.finish().unwrap();
            let mut stream = soon(server.accept_uni()).await.unwrap();
            assert_eq!(soon(stream.read_to_end(5)).await.unwrap(), b"early");
        }
        assert_eq!(soon(accepted).await, is_accepted);
        if !is_accepted {
            assert_eq!(
                soon(stopped).await.unwrap(),
                Err(StoppedError::ZeroRttRejected)
            );
            let mut later = client.open_uni().await.unwrap();
            assert_eq!(later.id(), early.id());
            assert_eq!(early.write(b"x").await, Err(WriteError::ZeroRttRejected));
            assert!(early.finish().is_err());
            drop(early);
            later.write_all(b"later").await.unwrap();
            later.finish().unwrap();
            let mut stream = soon(server.accept_uni()).await.unwrap();
            assert_eq!(soon(stream.read_to_end(5)).await.unwrap(), b"later");
        }
        expect_alive(&client, &server).await;
    }
}

#[tokio::test(flavor = "local")]
async fn a_sender_of_datagrams_waits_for_room_and_none_is_lost() {
    let pair = Pair::with_transport(|it| _ = it.datagram_send_buffer_size(3000));
    let (client, server) = pair.connect().await;
    let too_large = Bytes::from(vec![0; 2000]);
    assert_eq!(
        server.send_datagram(too_large),
        Err(SendDatagramError::TooLarge)
    );
    let send = async {
        for number in 0..50 {
            server
                .send_datagram_wait(vec![number; 1000].into())
                .await
                .unwrap();
        }
    };
    let receive = async {
        let mut numbers = Vec::new();
        while numbers.len() < 50 {
            numbers.push(client.read_datagram().await.unwrap()[999]);
        }
        numbers
    };
    let ((), mut numbers) = soon(async { tokio::join!(send, receive) }).await;
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::from_iter(0..50));
}

#[tokio::test(flavor = "local")]
async fn the_mtu_is_discovered_and_keys_change_and_are_exported() {
    let pair = Pair::new();
    let (client, server) = pair.connect().await;
    let both = [&client, &server];
    eventually("the full MTU", || {
        both.iter().all(|end| end.stats().path.current_mtu == 1452)
    })
    .await;
    for end in both {
        end.force_key_update();
        expect_alive(&client, &server).await;
    }
    let [ours, theirs] = both.map(|end| {
        let mut secret = [0; 16];
        end.export_keying_material(&mut secret, b"label", b"")
            .unwrap();
        secret
    });
    assert!(ours == theirs && ours != [0; 16]);
}

#[tokio::test(flavor = "local")]
async fn a_close_wakes_every_waiter_on_both_ends_and_what_came_before_it_can_be_read() {
    let pair = Pair::with_transport(|it| _ = it.max_concurrent_bidi_streams(0u32.into()));
    let (client, server) = pair.connect().await;
    let mut send = client.open_uni().await.unwrap();
    send.write_all(b"last").await.unwrap();
    send.finish().unwrap();
    soon(send.stopped()).await.unwrap();

    let mut waiters = Vec::new();
    for end in [&client, &server, &client] {
        let [a, b, c] = [(); 3].map(|()| end.clone());
        waiters.push(spawn_local(async move { a.closed().await }));
        waiters.push(spawn_local(async move { b.accept_bi().await.unwrap_err() }));
        waiters.push(spawn_local(
            async move { c.read_datagram().await.unwrap_err() },
        ));
    }
    let opener = client.clone();
    waiters.push(spawn_local(
        async move { opener.open_bi().await.unwrap_err() },
    ));
    tokio::task::yield_now().await;
    server.close(9u32.into(), b"why");
    for waiter in waiters {
        match soon(waiter).await.unwrap() {
            ConnectionError::ApplicationClosed(close) => assert_eq!(close.reason, "why"),
            other => assert_eq!(other, ConnectionError::LocallyClosed),
        }
    }
    let mut stream = server.accept_uni().now_or_never().unwrap().unwrap();
    assert_eq!(stream.read_to_end(4).await.unwrap(), b"last");
}

#[tokio::test(flavor = "local")]
async fn the_last_handle_closes_the_connection_and_a_stream_is_one() {
    let pair = Pair::new();
    let (client, server) = pair.connect().await;
    let mut send = client.open_uni().await.unwrap();
    drop(client);
    send.write_all(b"x").await.unwrap();
    let _stream = soon(server.accept_uni()).await.unwrap();
    drop(send);
    let reason = soon(server.closed()).await;
    assert!(
        matches!(reason, ConnectionError::ApplicationClosed(_)),
        "{reason}"
    );
    soon(pair.client.wait_idle()).await;
    soon(pair.server.wait_idle()).await;
    assert_eq!(pair.server.open_connections(), 0);
}

#[tokio::test(flavor = "local")]
async fn a_silent_peer_times_out() {
    let idle = Duration::from_secs(2).try_into().ok();
    let pair = Pair::with_transport(|it| _ = it.max_idle_timeout(idle));
    let (client, server) = pair.connect().await;
    for end in [client, server] {
        assert_eq!(soon(end.closed()).await, ConnectionError::TimedOut);
    }
}

/// No timer of QUIC's is left that could hide a lost wake-up.
#[tokio::test(flavor = "local")]
async fn a_sleeping_loop_is_woken_from_a_timer_a_channel_and_a_blocking_task() {
    let pair = Pair::with_transport(|it| _ = it.max_idle_timeout(None));
    let mut transport = TransportConfig::default();
    transport.max_idle_timeout(None);
    let (client, server) = pair.connect_with(client_config(&[ALPN], transport)).await;
    let quiet = Duration::from_millis(300);
    tokio::time::sleep(quiet).await;
    expect_alive(&client, &server).await;
    spawn_blocking(move || std::thread::sleep(quiet))
        .await
        .unwrap();
    expect_alive(&client, &server).await;
    let (done, is_done) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || (std::thread::sleep(quiet), done.send(())));
    is_done.await.unwrap();
    expect_alive(&client, &server).await;
}

#[tokio::test(flavor = "local")]
async fn a_connection_follows_its_client_to_another_port() {
    let pair = Pair::new();
    let client = Client::on(&pair.lab.client);
    let accepting = async { pair.server.accept().await.unwrap().await.unwrap() };
    let (theirs, ours) = tokio::join!(client.perf(V4), soon(accepting));
    let expect_a_stream = async || {
        let mut send = soon(ours.open_uni()).await.unwrap();
        send.write_all(b"x").await.unwrap();
        soon(theirs.accept_uni()).await.unwrap();
    };
    expect_a_stream().await;
    client.change_port(&pair.lab.client);
    let port = client.0.local_addr().unwrap().port();
    eventually("the migration", || ours.remote_address().port() == port).await;
    expect_a_stream().await;
}
