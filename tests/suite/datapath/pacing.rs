//! Bursts and rates.

use std::time::{Duration, Instant};

use quicpath::{Backend, Builder};

use crate::support::*;

#[tokio::test]
async fn no_train_exceeds_the_largest_burst() {
    for (flags, most) in [XDP, URING, UDP]
        .into_iter()
        .flat_map(|flags| [(flags, 4), (flags, 25)])
    {
        let served = Served::new(lab(), &format!("{flags} --max-burst {most}"));
        // netfilter sees a train whole, with one set of headers.
        let too_long = format!("ip length > {} counter", most * 1452 + 28);
        let rules = format!(
            "chain out {{ type filter hook output priority 0; {too_long}; ip length > 4000 counter; }}"
        );
        served.run(&format!("nft 'table ip lab {{\n{rules}\n}}'"));
        transfer(&served.perf(V4).await, 0, 10_000_000).await;

        let listed = served.run("nft list ruleset");
        let counts = listed
            .split("packets ")
            .skip(1)
            .map(|rest| rest.split(' ').next().unwrap().parse().unwrap());
        assert!(
            matches!(counts.collect::<Vec<u64>>()[..], [0, trains] if trains > 100),
            "{listed}"
        );
        assert!(served.total("tx_socket") <= most * served.total("tx_socket_batches"));
    }
}

#[tokio::test]
async fn a_train_never_waits_for_the_pacers_next_release() {
    for backend in [Backend::Uring, Backend::Udp] {
        let lab = lab();
        let mut server = Raw::quicpath(&lab.server, Builder::new().backend(backend));
        let mut client = Raw::plain(&lab.client, "0.0.0.0:0");
        let release = server.meet(&mut client, V4).await.reply([7; 12_000]);
        for releases in 1..=5 {
            for _ in 0..2 {
                server.send_train(&release, Some(1200)).await;
            }
            // Two turns of the scheduler, and no time.
            tokio::task::yield_now().await;
            tokio::task::yield_now().await;
            assert_eq!(
                (server.count("tx_socket_trains"), server.count("tx_socket")),
                (1 + releases, 1 + 20 * releases)
            );
        }
    }
}

#[tokio::test]
async fn each_peer_is_held_to_the_ceiling_without_loss_and_the_lack_of_fq_is_announced() {
    for flags in BACKENDS {
        let served = Served::new(lab(), &format!("{flags} --workers 1 --max-peer-rate 16M"));
        let download = async || {
            let (connection, start) = (served.perf(V4).await, Instant::now());
            transfer(&connection, 0, 1_000_000).await;
            let received = connection.stats().udp_rx;
            (start.elapsed(), received.bytes)
        };
        let (first, second) = tokio::join!(download(), download());
        for (elapsed, bytes) in [first, second] {
            // A lower bound, which no slow machine can break.
            assert!(elapsed > Duration::from_millis(490), "{flags}: {elapsed:?}");
            assert!(bytes < 1_200_000, "{flags}: {bytes} bytes");
        }
        assert!(
            (1..5000).contains(&served.total("tx_over_rate")),
            "held back, without a spin"
        );
        assert_eq!(
            served.total("drop_tx_refused"),
            0,
            "the kernel takes the departure times"
        );
        // fq is no remedy for the TX ring, which has no departure times.
        let message = served.await_fallback("pacing").await;
        assert_eq!(message.contains("root fq"), flags != XDP_RING, "{message}");
    }
}
