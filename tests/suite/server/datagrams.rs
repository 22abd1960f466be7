//! What `serve --perf` does with DATAGRAM frames, on both engines.

use quicpath_app::measure::load::{FAN_OUT_ALPN, Until, echo, fan_out};
use quicpath_lab::output;
use serde_json::Value;

use crate::support::*;

#[tokio::test]
async fn a_datagram_is_echoed_on_perf_and_discarded_on_http3() {
    for engine in ENGINES {
        let served = Served::new(lab(), &format!("{XDP} {engine}"));
        let connection = served.perf(V4).await;
        let echoed = soon(echo(&[connection], 1000, Until::Requests(50)))
            .await
            .unwrap();
        assert_eq!((echoed.requests(), echoed.lost), (50, 0));

        let http3 = served.http3(V4).await;
        http3.quic.send_datagram("unwanted".into()).unwrap();
        eventually("the drop", || served.total("datagrams_dropped") == 1).await;
        assert_eq!(http3.quic.stats().frame_rx.datagram, 0);
    }
}

#[tokio::test]
async fn a_datagram_fans_out_to_the_others_on_all_workers_once() {
    for engine in ENGINES {
        let served = Served::new(lab(), &format!("{UDP} --workers 3 {engine}"));
        let (bystander, mut members) = (served.perf(V4).await, Vec::new());
        while members.len() < 8 || served.per_worker("connections_open").iter().any(|&n| n < 2) {
            members.push(
                soon(served.client().dial(V4, &[FAN_OUT_ALPN]))
                    .await
                    .unwrap(),
            );
        }
        eventually("the handshakes", || served.total("handshakes_open") == 0).await;
        let others = members.len() as u64 - 1;
        let done = soon(fan_out(&members, 200, Until::Requests(members.len())))
            .await
            .unwrap();
        assert_eq!((done.requests(), done.lost), (others * (others + 1), 0));
        for member in &members {
            assert_eq!(member.stats().frame_rx.datagram, others);
        }
        assert_eq!(bystander.stats().frame_rx.datagram, 0);
    }
}

#[tokio::test]
async fn a_member_that_cannot_keep_up_loses_datagrams_and_they_are_counted() {
    for engine in ENGINES {
        let served = Served::new(lab(), &format!("{UDP} --max-peer-rate 1M {engine}"));
        let join = async || {
            soon(served.client().dial(V4, &[FAN_OUT_ALPN]))
                .await
                .unwrap()
        };
        let (sender, _slow) = (join().await, join().await);
        for _ in 0..3000 {
            soon(sender.send_datagram_wait(vec![0; 1000].into()))
                .await
                .unwrap();
        }
        eventually("the drops", || served.total("datagrams_dropped") > 1000).await;
    }
}

#[test]
fn perf_has_both_loads() {
    let served = Served::new(lab(), XDP);
    for engine in ENGINES {
        for (load, sent, each_reaches) in [("echo", 40, 1), ("fan-out", 40, 3)] {
            let words = format!("perf {V4} --datagrams {load} -c 4 -n {sent} --json {engine}");
            let report = output(&mut quicpath(&served.lab.client, &words)).unwrap();
            let report: Value = serde_json::from_str(&report).unwrap();
            let [delivered, lost] =
                ["requests", "datagrams_lost"].map(|name| report[name].as_u64().unwrap());
            assert!(
                delivered + lost == sent * each_reaches && lost < 4,
                "{report}"
            );
        }
    }
}
