//! Reading, writing and ending streams.

use bytes::Bytes;
use futures_util::FutureExt;
use quinn::{ReadError, ReadExactError, ReadToEndError, VarInt, WriteError};
use tokio::{io::AsyncWriteExt, task::spawn_local};

use super::*;

const CODE: VarInt = VarInt::from_u32(7);

#[tokio::test(flavor = "local")]
async fn every_way_to_read_and_write_keeps_the_bytes_and_their_order() {
    let (pair, contents) = (Pair::new(), Bytes::from(random_bytes(6_000_000)));
    let (client, server) = pair.connect().await;
    let (mut send, mut rest) = (client.open_uni().await.unwrap(), contents.clone());
    spawn_local(async move {
        let mut part = || rest.split_to(1_500_000);
        send.write_all(&part()).await.unwrap();
        send.write_chunk(part()).await.unwrap();
        send.write_all_chunks(&mut [Bytes::new(), part(), Bytes::new()])
            .await
            .unwrap();
        AsyncWriteExt::write_all(&mut send, &part()).await.unwrap();
        send.shutdown().await.unwrap();
    });
    let (mut stream, mut read) = (soon(server.accept_uni()).await.unwrap(), vec![0; 2_000_000]);
    soon(stream.read_exact(&mut read)).await.unwrap();
    assert_eq!(stream.read(&mut []).await, Ok(Some(0)));
    let chunk = soon(stream.read_chunk(10, true)).await.unwrap().unwrap();
    assert!(chunk.offset == 2_000_000 && chunk.bytes.len() <= 10);
    read.extend(chunk.bytes);
    let mut chunks = [const { Bytes::new() }; 3];
    let count = soon(stream.read_chunks(&mut chunks))
        .await
        .unwrap()
        .unwrap();
    read.extend(chunks[..count].concat());
    soon(tokio::io::copy(&mut stream, &mut read)).await.unwrap();
    assert!(read == contents);
    assert_eq!(stream.read(&mut [0]).await, Ok(None));
    assert_eq!(stream.received_reset().await, Ok(None));
}

#[tokio::test(flavor = "local")]
async fn a_read_says_why_it_cannot_have_what_it_asked_for() {
    let pair = Pair::new();
    let (client, server) = pair.connect().await;
    let next = async || {
        client
            .open_uni()
            .await
            .unwrap()
            .write_all(b"four")
            .await
            .unwrap();
        soon(server.accept_uni()).await.unwrap()
    };
    let too_short = soon(next().await.read_exact(&mut [0; 5])).await;
    assert_eq!(too_short, Err(ReadExactError::FinishedEarly(4)));
    assert_eq!(
        soon(next().await.read_to_end(3)).await,
        Err(ReadToEndError::TooLong)
    );
    let mut stream = next().await;
    soon(stream.read_chunk(1, false)).await.unwrap();
    assert_eq!(
        stream.read(&mut [0]).await,
        Err(ReadError::IllegalOrderedRead)
    );
    assert_eq!(soon(stream.received_reset()).await, Ok(None));
}

#[tokio::test(flavor = "local")]
async fn a_reset_wakes_the_reader_and_is_never_taken_for_the_end() {
    let pair = Pair::new();
    let (client, server) = pair.connect().await;
    for waits_for_the_reset_itself in [false, true] {
        let mut send = client.open_uni().await.unwrap();
        send.write_all(b"x").await.unwrap();
        let mut stream = soon(server.accept_uni()).await.unwrap();
        soon(stream.read_exact(&mut [0])).await.unwrap();
        send.reset(CODE).unwrap();
        assert!(send.finish().is_err());
        if waits_for_the_reset_itself {
            assert_eq!(soon(stream.received_reset()).await, Ok(Some(CODE)));
        }
        for _ in 0..2 {
            assert_eq!(
                soon(stream.read(&mut [0])).await,
                Err(ReadError::Reset(CODE))
            );
        }
    }
}

#[tokio::test(flavor = "local")]
async fn stopping_wakes_a_blocked_writer_and_all_who_wait_and_frees_the_stream() {
    let pair = Pair::with_transport(|it| _ = it.max_concurrent_uni_streams(1u32.into()));
    let (client, server) = pair.connect().await;
    for code in [CODE, 0u32.into()] {
        let mut send = soon(client.open_uni()).await.unwrap();
        let watchers = [send.stopped(), send.stopped()].map(spawn_local);
        let writer = spawn_local(async move { send.write_all(&vec![0; 9_000_000]).await });
        let mut stream = soon(server.accept_uni()).await.unwrap();
        assert!(client.open_uni().now_or_never().is_none(), "over the limit");
        if code == CODE {
            stream.stop(code).unwrap();
        }
        drop(stream);
        assert_eq!(soon(writer).await.unwrap(), Err(WriteError::Stopped(code)));
        for watcher in watchers {
            let stopped = soon(watcher).await.unwrap();
            assert_eq!(stopped, Ok(Some(code)));
        }
    }
    let mut send = soon(client.open_uni()).await.unwrap();
    send.finish().unwrap();
    assert_eq!(soon(send.stopped()).await, Ok(None));
}

#[tokio::test(flavor = "local")]
async fn a_writer_learns_of_a_stop_while_the_connections_window_is_full() {
    let pair = Pair::new();
    let (client, server) = pair.connect().await;
    let mut send = client.open_uni().await.unwrap();
    send.write_all(b"x").await.unwrap();
    client.set_send_window(0);
    soon(server.accept_uni()).await.unwrap().stop(CODE).unwrap();
    assert_eq!(soon(send.write(b"y")).await, Err(WriteError::Stopped(CODE)));
}

/// Any packet would give the connection a turn, and so hide that it was not scheduled.
async fn await_silence(connection: &Connection) {
    let traffic = || connection.stats().udp_rx.datagrams + connection.stats().udp_tx.datagrams;
    let mut before = 0;
    while std::mem::replace(&mut before, traffic()) != before {
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
    }
}

#[tokio::test(flavor = "local")]
async fn a_reset_stream_that_is_given_up_unread_makes_room_for_the_next() {
    for is_stopped in [false, true] {
        let pair = Pair::with_transport(|it| _ = it.max_concurrent_uni_streams(1u32.into()));
        let (client, server) = pair.connect().await;
        client.open_uni().await.unwrap().reset(CODE).unwrap();
        let mut stream = soon(server.accept_uni()).await.unwrap();
        await_silence(&server).await;
        if is_stopped {
            stream.stop(CODE).unwrap();
        } else {
            drop(stream);
        }
        soon(client.open_uni()).await.unwrap();
    }
}

#[tokio::test(flavor = "local")]
async fn a_write_that_flow_control_refuses_tells_the_peer() {
    const WINDOW: u32 = 1000;
    for (connection_window, stream_window) in [(WINDOW, u32::MAX), (u32::MAX, WINDOW)] {
        let pair = Pair::with_transport(|it| {
            it.receive_window(connection_window.into());
            it.stream_receive_window(stream_window.into());
        });
        let (client, server) = pair.connect().await;
        let mut send = client.open_uni().await.unwrap();
        send.write_all(&[0; WINDOW as usize]).await.unwrap();
        await_silence(&client).await;
        assert!(send.write(b"x").now_or_never().is_none());
        eventually("a frame that says so", || {
            let frames = server.stats().frame_rx;
            frames.data_blocked + frames.stream_data_blocked > 0
        })
        .await;
    }
}

#[tokio::test(flavor = "local")]
async fn a_finished_stream_that_is_stopped_is_reset_when_it_is_dropped() {
    let pair = Pair::new();
    let (client, server) = pair.connect().await;
    let mut send = client.open_uni().await.unwrap();
    send.write_all(&vec![0; 1_000_000]).await.unwrap();
    send.finish().unwrap();
    soon(server.accept_uni()).await.unwrap().stop(CODE).unwrap();
    assert_eq!(soon(send.stopped()).await, Ok(Some(CODE)));
    drop(send);
    eventually("the reset", || server.stats().frame_rx.reset_stream > 0).await;
}

#[tokio::test(flavor = "local")]
async fn a_stream_with_a_higher_priority_goes_first() {
    let pair = Pair::new();
    let (client, server) = pair.connect().await;
    for priority in [0, 1] {
        let mut send = client.open_uni().await.unwrap();
        send.set_priority(priority).unwrap();
        assert_eq!(send.priority(), Ok(priority));
        send.write_all(&vec![0; 1_000_000]).await.unwrap();
    }
    let mut low = soon(server.accept_uni()).await.unwrap();
    let mut high = soon(server.accept_uni()).await.unwrap();
    // A few round trips in, the congestion window is still far too small for all of `high`.
    soon(high.read_exact(&mut vec![0; 30_000])).await.unwrap();
    let mut context = std::task::Context::from_waker(std::task::Waker::noop());
    assert!(
        std::pin::pin!(low.read(&mut [0]))
            .poll(&mut context)
            .is_pending()
    );
}

#[tokio::test(flavor = "local")]
async fn h3_runs_on_both_ends() {
    use quicpath::direct::h3::{Connection as Transport, OpenStreams};
    // As with h3-quinn, the same names serve any type of body.
    let _: Option<h3::server::Connection<Transport, &[u8]>> = None;
    let _: Option<h3::client::SendRequest<OpenStreams, &[u8]>> = None;
    let (pair, contents) = (Pair::new(), Bytes::from(random_bytes(3_000_000)));
    let ((client, server), body) = (pair.connect().await, contents.clone());
    spawn_local(async move {
        let mut http = h3::server::Connection::new(Transport::new(server))
            .await
            .unwrap();
        while let Ok(Some(request)) = http.accept().await {
            let (_, mut stream) = request.resolve_request().await.unwrap();
            stream.send_response(Default::default()).await.unwrap();
            stream.send_data(body.clone()).await.unwrap();
            stream.finish().await.unwrap();
        }
    });
    let mut fetcher = soon(quicpath_app::fetch::Fetcher::new(client))
        .await
        .unwrap();
    let mut response = soon(fetcher.get("https://localhost/".parse().unwrap()))
        .await
        .unwrap();
    let mut read = Vec::new();
    while let Some(chunk) = soon(response.next_chunk()).await.unwrap() {
        read.extend(chunk);
    }
    assert!(read == contents);
}
