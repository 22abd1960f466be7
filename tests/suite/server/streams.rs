//! How the streams of an HTTP/3 connection end, and how they share it.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures_util::future::join_all;
use http::Method;
use quicpath_lab::get_request;
use quinn::{TransportConfig, VarInt, WriteError};
use quinn_proto::coding::Codec;

use crate::support::*;

const H3_NO_ERROR: u32 = 0x100;
const DATA_FRAME: u64 = 0;

#[tokio::test]
async fn a_whole_request_is_never_told_to_stop_sending() {
    let served = Served::new(lab(), XDP);
    served.put("empty", "");
    let (contents, http3) = (served.put_file(300_000), served.http3(V4).await);
    // h3's client opens a unidirectional stream of a reserved type, which the server may stop.
    http3.expect_file(&contents).await;
    let quic = soon(served.client().dial(V4, &[b"h3"])).await.unwrap();
    let data_frame = [&[0x00, 0x80, 0x01, 0x00, 0x00][..], &[7; 1 << 16]].concat();
    let mut post = get_request("/file");
    post[4] = 0xd4;
    // A thousand times `accept: */*`, each a byte here and 41 when decoded.
    let too_large = [&[0x01, 0x43, 0xea, 0, 0][..], &[0xdd; 1000]].concat();
    for request in [
        get_request("/file"),
        get_request("/empty"),
        get_request("/missing"),
        [post, data_frame].concat(),
        too_large,
    ] {
        for fin_comes_late in [false, true] {
            let (mut send, mut receive) = quic.open_bi().await.unwrap();
            soon(send.write_all(&request)).await.unwrap();
            if !fin_comes_late {
                send.finish().unwrap();
            }
            assert_ne!(soon(receive.read_to_end(1 << 20)).await.unwrap(), b"");
            let _ = send.finish();
            assert_eq!(soon(send.stopped()).await.unwrap(), None);
        }
    }
    assert_eq!(quic.stats().frame_rx.stop_sending, 0);

    let tag = http3.get("/file").await.headers["etag"].clone();
    let before = http3.quic.stats().frame_rx.stop_sending;
    let condition = [("if-none-match", tag.to_str().unwrap())];
    let reply = http3.request_with(Method::GET, "/file", &condition).await;
    assert_eq!(reply.status, 304);
    http3.expect_file(&contents).await;
    assert_eq!(http3.quic.stats().frame_rx.stop_sending, before);
}

#[tokio::test]
async fn an_endless_request_body_is_stopped_with_a_code_of_http3() {
    let served = Served::new(lab(), XDP);
    let quic = soon(served.client().dial(V4, &[b"h3"])).await.unwrap();
    let (mut send, mut receive) = quic.open_bi().await.unwrap();
    let terabyte = (3u64 << 62 | 1 << 40).to_be_bytes();
    let request = [
        &get_request("/")[..],
        &[0x00],
        &terabyte,
        &vec![0; 20 << 20],
    ]
    .concat();
    let error = soon(send.write_all(&request)).await.unwrap_err();
    assert_eq!(error, WriteError::Stopped(H3_NO_ERROR.into()));
    assert_ne!(soon(receive.read_to_end(1000)).await.unwrap(), b"");
}

#[tokio::test]
async fn what_comes_on_a_qpack_stream_does_not_use_up_the_window() {
    let served = Served::new(lab(), XDP);
    let quic = soon(served.client().dial(V4, &[b"h3"])).await.unwrap();
    let (mut decoder, stream_cancellations) = (quic.open_uni().await.unwrap(), vec![0x40; 3 << 20]);
    decoder.write_all(&[0x03]).await.unwrap();
    soon(decoder.write_all(&stream_cancellations))
        .await
        .unwrap();
    let (mut send, mut receive) = quic.open_bi().await.unwrap();
    send.write_all(&get_request("/")).await.unwrap();
    assert_ne!(soon(receive.read_to_end(1000)).await.unwrap(), b"");
}

#[tokio::test]
async fn a_download_that_is_stopped_while_the_window_is_full_is_reset() {
    for engine in ENGINES {
        let served = Served::new(lab(), &format!("{UDP} {engine}"));
        served.put_file(5_000_000);
        let mut transport = TransportConfig::default();
        transport.receive_window(100_000u32.into());
        let quic = soon(served.client().dial_h3_with(V4, transport))
            .await
            .unwrap();
        let start = async || {
            let (mut send, receive) = quic.open_bi().await.unwrap();
            send.write_all(&get_request("/file")).await.unwrap();
            receive
        };
        // The first is never read, so it keeps the whole window.
        let _first = start().await;
        eventually("a full window", || quic.stats().udp_rx.bytes > 100_000).await;
        let mut second = start().await;
        eventually("the second request", || served.total("requests") == 2).await;
        second.stop(H3_NO_ERROR.into()).unwrap();
        eventually("the reset", || quic.stats().frame_rx.reset_stream > 0).await;
    }
}

/// Joins the payloads of a response's DATA frames, whose sizes follow the congestion window.
fn body_of(mut frames: &[u8]) -> Vec<u8> {
    let mut body = Vec::new();
    while !frames.is_empty() {
        let [kind, len] = [(); 2].map(|()| VarInt::decode(&mut frames).unwrap().into_inner());
        let payload = frames.split_off(..len as usize).unwrap();
        if kind == DATA_FRAME {
            body.extend_from_slice(payload);
        }
    }
    body
}

/// The link is the limit in one case, and the client's window for the connection in the other.
#[tokio::test]
async fn forty_downloads_on_a_slow_connection_all_advance_and_finish() {
    const LEN: usize = 1_000_000;
    for connection_window in [u32::MAX, 200_000] {
        let served = Served::new(lab(), &format!("{UDP} --max-peer-rate 100M"));
        let contents = served.put_file(LEN);
        let mut transport = TransportConfig::default();
        transport.receive_window(connection_window.into());
        let quic = soon(served.client().dial_h3_with(V4, transport)).await;
        let (quic, total) = (quic.unwrap(), AtomicUsize::new(0));
        let download = async || {
            let (mut send, mut receive) = quic.open_bi().await.unwrap();
            send.write_all(&get_request("/file")).await.unwrap();
            send.finish().unwrap();
            let (mut response, mut len_at_half_time) = (Vec::new(), 0);
            while let Some(chunk) = soon(receive.read_chunk(usize::MAX, true)).await.unwrap() {
                response.extend_from_slice(&chunk.bytes);
                if total.fetch_add(chunk.bytes.len(), Relaxed) < 20 * LEN {
                    len_at_half_time = response.len();
                }
            }
            assert!(body_of(&response) == contents, "a download differs");
            len_at_half_time
        };
        let shares = join_all((0..40).map(|_| download())).await;
        assert!(
            shares.iter().all(|&share| share > LEN / 5),
            "{connection_window}: {shares:?}"
        );
    }
}
