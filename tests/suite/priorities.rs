//! Which HTTP/3 response goes first (RFC 9218), on both engines.

use std::{cell::RefCell, time::Duration};

use futures_util::future::join_all;
use http::Method;

use crate::support::*;

#[tokio::test]
async fn an_urgent_request_overtakes_six_downloads() {
    for engine in ENGINES {
        let served = Served::new(lab(), &format!("{XDP} --max-peer-rate 8M {engine}"));
        let (_, small) = (served.put_file(5_000_000), random_bytes(200_000));
        served.put("small", &small);
        let http3 = served.http3(V4).await;
        let get = async |path, priority| {
            let mut reply = http3
                .request_with(Method::GET, path, &[("priority", priority)])
                .await;
            reply.read_to(usize::MAX).await.unwrap();
            reply.body
        };
        let received = || http3.quic.stats().udp_rx.bytes;
        let urgent = async {
            while received() < 300_000 {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            let before = received();
            assert!(get("/small", "u=0").await == small);
            received() - before
        };
        tokio::select! {
            _ = join_all((0..6).map(|_| get("/file", "u=7, i"))) => panic!("the downloads ended first"),
            bytes = soon(urgent) => assert!(bytes < 500_000, "{engine}: {bytes} bytes"),
        }
    }
}

#[tokio::test]
async fn responses_that_are_not_incremental_come_one_after_another() {
    const LEN: usize = 400_000;
    for engine in ENGINES {
        let served = Served::new(lab(), &format!("{UDP} --max-peer-rate 16M {engine}"));
        served.put_file(LEN);
        let (http3, ends) = (served.http3(V4).await, RefCell::new(Vec::new()));
        let get = async |number| {
            let mut reply = http3
                .request_with(Method::GET, "/file", &[("priority", "u=2")])
                .await;
            reply.read_to(usize::MAX).await.unwrap();
            ends.borrow_mut()
                .push((number, http3.quic.stats().udp_rx.bytes));
        };
        join_all((0..5).map(get)).await;
        let ends = ends.into_inner();
        assert!(
            ends.is_sorted() && ends[0].1 < 3 * LEN as u64,
            "{engine}: {ends:?}"
        );
    }
}
