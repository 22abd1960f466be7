//! Junk, blocked sources, and more clients than there is room for.

use std::time::Duration;

use quicpath_app::perf::{ALPN, request};
use quicpath_lab::{Junk, output};
use quinn::{ConnectionError, TransportErrorCode};
use tokio::time::timeout;

use crate::support::*;

const SILENCE: Duration = Duration::from_millis(500);

#[tokio::test]
async fn allow_and_deny_hold_on_every_back_end_and_change_at_run_time() {
    let without_filter = format!("{URING} --junk-rate off");
    for flags in [XDP, URING, UDP, &without_filter] {
        let served = Served::new(lab(), &format!("{flags} --deny fd77::/16"));
        let denied = || {
            served.total("drop_rx_denied")
                + served.stats()["steering"]["drop_denied"]
                    .as_u64()
                    .unwrap_or(0)
        };
        let sources = |args| output(&mut served.quicpath(&format!("sources {args}"))).unwrap();
        let (client, connection) = (served.client(), served.perf(V4).await);
        let mut shut_out = client.dial(V6, &[ALPN]);
        eventually("a denial", || denied() > 0).await;
        timeout(SILENCE, &mut shut_out).await.unwrap_err();
        if flags == XDP {
            served.expect_fast_path(&connection).await;
        }

        assert_eq!(
            sources("--remove fd77::/16 --allow fd77::2"),
            "allow fd77::2/128\n"
        );
        soon(shut_out).await.unwrap();
        timeout(SILENCE, request(&connection, 0, 1))
            .await
            .unwrap_err();
        assert_eq!(sources("--remove fd77::2"), "");
        transfer(&connection, 0, 1).await;
        assert_eq!(
            served.total("drop_rx_denied") > 0,
            flags == without_filter,
            "a BPF program drops them first"
        );
    }
}

#[tokio::test]
async fn denying_a_source_takes_root_and_ends_its_lease_at_once() {
    let served = Served::new(lab(), &format!("{XDP} --lease 25s"));
    let connection = served.perf(V4).await;
    served.expect_fast_path(&connection).await;

    let (_folder, program) = public_copy();
    let mut as_stranger = served.lab.server.command_with(&AS_NOBODY, program);
    assert!(complaint(as_stranger.args(["sources", "--deny", "10.77.0.2"])).contains("sudo"));
    output(&mut served.quicpath("sources --deny 10.77.0.2")).unwrap();
    timeout(SILENCE, request(&connection, 0, 1))
        .await
        .unwrap_err();
    assert!(served.outcome("drop_denied") > 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn under_junk_connections_go_on_and_new_ones_get_in() {
    for flags in [XDP, URING, UDP] {
        expect_service_under_junk(Served::new(lab(), &format!("{flags} --workers 1"))).await;
    }
}

async fn expect_service_under_junk(served: Served) {
    let contents = served.put_file(2_000_000);
    let old = served.leased_http3(&served.client(), V4).await;
    let junk = Junk::start(&served.lab, 4433, 7, 3 * PATIENCE).unwrap();
    let kinds = [
        "drop_runt",
        "drop_short_initial",
        "drop_initial_rate",
        "drop_unknown_id_rate",
        "drop_early_rate",
    ];
    eventually("the shedding", || {
        served.outcome("drop_initial_rate") >= 1000
    })
    .await;
    old.expect_file(&contents).await;
    for new in futures_util::future::join_all((0..10).map(|_| served.http3(V4))).await {
        new.expect_file(&contents).await;
    }
    let sent = junk.stop().unwrap();
    let dropped: u64 = kinds.map(|kind| served.outcome(kind)).iter().sum();
    assert!(kinds[..3].iter().all(|kind| served.outcome(kind) > 0) && dropped <= sent);
    assert_eq!(served.total("connections_accepted"), 11);
}

/// None of them has heard the server yet, so none has earned its packets back.
#[tokio::test]
async fn a_crowd_behind_one_address_is_not_shed_and_more_workers_take_a_larger_one() {
    for (flags, workers) in [(XDP, 1), (URING, 1), (UDP, 3)] {
        let served = Served::new(lab(), &format!("{flags} --workers {workers} --junk-rate 1"));
        let nat = Raw::plain(&served.lab.client, "0.0.0.0:0");
        let clients: u64 = 4000 * workers;
        for client in 0..clients {
            let mut initial = [&[0xc0, 0, 0, 0, 1, 8][..], &client.to_be_bytes()].concat();
            initial.resize(1200, 0);
            // A post-quantum hello takes two.
            for _ in 0..2 {
                nat.send(&Datagram::to(V4, initial.clone())).await;
            }
        }
        // The link of a busy machine may lose a few.
        let shed = || served.outcome("drop_initial_rate");
        let has_judged_most = || served.outcome("keep_in_budget") + shed() > clients * 3 / 2;
        eventually("the crowd's arrival", has_judged_most).await;
        assert_eq!(shed(), 0, "{flags}");
    }
}

#[tokio::test]
async fn fragments_that_xdp_passes_are_shed_at_the_socket() {
    let served = Served::new(lab(), XDP);
    let narrow = "ip route add 10.77.0.1 dev eth0 mtu 600";
    run(&served.lab.client, narrow);
    served.send_short_initial();
    eventually("a drop", || served.outcome("drop_short_initial") == 1).await;
    assert!(served.outcome("pass_fragment") > 1);
    assert_eq!(
        served.total("rx_socket") + served.total("drop_rx_socket"),
        0
    );
}

#[tokio::test]
async fn the_filter_is_that_of_the_process_that_serves() {
    let (sheds, keeps) = (URING.to_owned(), format!("{URING} --junk-rate off"));
    let expect_filter_of = async |served: &Served, flags: &str| {
        let count = || {
            if flags == sheds {
                served.outcome("drop_short_initial")
            } else {
                served.total("rx_socket")
            }
        };
        let before = count();
        eventually(flags, || {
            served.send_short_initial();
            count() > before
        })
        .await;
    };
    for (old, new) in [(&sheds, &keeps), (&keeps, &sheds), (&sheds, &sheds)] {
        let mut served = Served::new(lab(), &format!("{old} --workers 1"));
        served.fail_a_takeover(new);
        served.await_log(TAKEOVER_FAILED).await;
        expect_filter_of(&served, old).await;

        served.take_over(new);
        expect_filter_of(&served, new).await;
        assert_eq!(served.total("drop_rx_socket"), 0);
    }
}

#[tokio::test]
async fn unfinished_handshakes_turn_retry_on() {
    let served = Served::new(lab(), &format!("{XDP} --workers 1"));
    served.perf(V4).await;
    assert_eq!(served.total("retries_sent"), 0);
    let rule =
        "table ip f { chain in { type filter hook input priority 0; udp sport 4433 drop; }; }";
    run(&served.lab.client, &format!("nft 'add {rule}'"));
    let deaf = served.client();
    let _unanswered = Vec::from_iter((0..300).map(|_| deaf.dial(V4, &[ALPN])));
    eventually("retries", || served.total("retries_sent") >= 44).await;
    assert!(served.total("handshakes_open") <= 256);
    transfer(&served.perf(V6).await, 0, 1).await;
}

#[tokio::test]
async fn a_connection_past_the_limit_is_refused_until_another_ends() {
    let served = Served::new(lab(), "--max-connections 2 --workers 2");
    let (first, _second) = (served.perf(V4).await, served.perf(V6).await);
    let refusal = soon(served.client().dial(V4, &[ALPN])).await.unwrap_err();
    assert!(
        matches!(&refusal, ConnectionError::ConnectionClosed(close) if close.error_code == TransportErrorCode::CONNECTION_REFUSED),
        "{refusal}"
    );
    eventually("its count", || served.total("connections_refused") > 0).await;
    first.close(0u32.into(), b"");
    eventually("room", || served.total("connections_open") == 1).await;
    served.perf(V4).await;
}
