//! A flow takes the kernel for a moment in each term, to renew its leases.

use std::time::{Duration, Instant};

use quicpath::{Backend, Builder};
use quicpath_app::perf::request;

use crate::support::*;

/// It differs from the others at both ends, as a QUIC packet does.
fn numbered(number: u64) -> Vec<u8> {
    let number = number.to_be_bytes();
    [&[0x40; 16][..], &number, &[0; 70], &number].concat()
}

#[tokio::test]
async fn bursts_keep_their_order_both_ways_and_lose_nothing() {
    /// A renewal then lasts longer than a tick of XDP's clock.
    const LEASE: Duration = Duration::from_secs(1);
    /// More than one read takes.
    const BURST: u64 = 60;
    let lab = lab();
    let builder = Builder::new().interface("eth0").backend(Backend::Xdp);
    let mut server = Raw::quicpath(&lab.server, builder.lease(LEASE));
    let mut client = Raw::plain(&lab.client, "0.0.0.0:0");
    // The bursts earn the leases, so that those allow their rate and last until the term ends.
    client.send(&Datagram::to(V4, numbered(0))).await;
    let hello = server.receive().await;

    let counts = |server: &Raw| {
        ["rx_xsk", "rx_socket", "tx_ring", "off_ring_observed"].map(|way| server.count(way))
    };
    let (start, mut before, mut renewals, mut sent) = (Instant::now(), counts(&server), 0, 0);
    while renewals < 10 {
        assert!(start.elapsed() < PATIENCE, "only {renewals} renewals");
        for number in sent..sent + BURST {
            client.send(&Datagram::to(V4, numbered(number))).await;
            server.send(&hello.reply(numbered(number))).await;
        }
        for number in sent..sent + BURST {
            for (end, name) in [(&mut server, "server"), (&mut client, "client")] {
                assert_eq!(
                    end.receive().await.payload,
                    numbered(number),
                    "to the {name}"
                );
            }
        }
        sent += BURST;
        let now = counts(&server);
        let took_every_way = now.iter().zip(before).all(|(&now, before)| now > before);
        if took_every_way && start.elapsed() > renewals * LEASE {
            (before, renewals) = (now, renewals + 1);
        }
    }
}

#[tokio::test]
async fn over_95_percent_of_a_busy_flow_take_the_fast_path_each_way() {
    let served = Served::new(lab(), XDP);
    let connection = served.client().perf(V4).await;
    served.expect_fast_path(&connection).await;
    let ways = [["rx_xsk", "rx_socket"], ["tx_ring", "tx_socket"]];
    let counts = || ways.map(|names| names.map(|name| served.total(name)));
    let (before, start) = (counts(), Instant::now());
    // Two terms, at a pace that a busy machine keeps too.
    while start.elapsed() < Duration::from_secs(8) {
        soon(request(&connection, 100, 100)).await.unwrap();
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    for ((names, after), before) in ways.iter().zip(counts()).zip(before) {
        let [fast, slow] = [0, 1].map(|way| after[way] - before[way]);
        assert!(slow > 0 && fast > 19 * slow, "{names:?}: {fast}, {slow}");
    }
}
