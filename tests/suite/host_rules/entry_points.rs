//! The library's servers and its clients obey their host as `quicpath serve` does.

use std::{
    collections::BTreeSet,
    net::Ipv4Addr,
    sync::Arc,
    time::{Duration, Instant},
};

use quicpath::{BoxError, Monitor};
use quicpath_lab::{Host, Lab, Tap};

use super::{
    load::{Flow, SIZE, expect_no_handshake, expect_stop},
    rule_sets::{CHAINS, UFW, UFW_ALLOW},
};
use crate::support::*;

const LEASE: Duration = Duration::from_millis(400);

async fn answer_by_noq(incoming: noq::Incoming) -> Result<(), BoxError> {
    let connection = incoming.await?;
    loop {
        let (mut send, mut receive) = connection.accept_bi().await?;
        receive.read_to_end(usize::MAX).await?;
        send.write_all(&[0; SIZE as usize]).await?;
    }
}

/// Waits for a hundred answers, of whose packets few took the kernel in either direction.
async fn expect_fast_path(flow: &Flow, by_kernel: impl Fn() -> [u64; 2]) {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let before = by_kernel();
        flow.expect_answers(100).await;
        let after = by_kernel();
        if after[0] - before[0] < 10 && after[1] - before[1] < 10 {
            return;
        }
        assert!(Instant::now() < deadline, "{before:?} rose to {after:?}");
    }
}

fn through_udp(host: &Host) -> [u64; 2] {
    let counters = host.udp_counters().unwrap();
    [counters.received, counters.sent]
}

async fn expect_closed_until_allowed(lab: &Lab) {
    assert!(lab.server.xdp_program().unwrap().is_some());
    expect_no_handshake(&lab.client, V4).await;
    run(&lab.server, UFW_ALLOW);
    let flow = Flow::start(Client::on(&lab.client).0, V4).await;
    expect_fast_path(&flow, || through_udp(&lab.server)).await;
}

#[tokio::test]
async fn the_one_call_is_behind_the_firewall() {
    let lab = lab();
    run(&lab.server, UFW);
    let endpoint = inside(&lab.server, || {
        quicpath::server(server_config(), V4).unwrap()
    });
    spawn_perf(endpoint);
    expect_closed_until_allowed(&lab).await;
}

#[tokio::test]
async fn noq_is_behind_the_firewall() {
    let lab = lab();
    run(&lab.server, UFW);
    let tls = noq::crypto::rustls::QuicServerConfig::try_from(server_tls()).unwrap();
    let endpoint = inside(&lab.server, || {
        quicpath::noq_server(noq::ServerConfig::with_crypto(Arc::new(tls)), V4).unwrap()
    });
    tokio::spawn(async move {
        while let Some(incoming) = endpoint.accept().await {
            tokio::spawn(answer_by_noq(incoming));
        }
    });
    expect_closed_until_allowed(&lab).await;
}

/// A client on AF_XDP behind these rules, and a server on a plain socket.
async fn dial_behind(lab: &Lab, rules: &str) -> (Flow, Monitor) {
    run(&lab.client, CHAINS);
    run(&lab.client, rules);
    spawn_perf(inside(&lab.server, || {
        quinn::Endpoint::server(server_config(), V4).unwrap()
    }));
    let builder = xdp().dial_from(Ipv4Addr::UNSPECIFIED.into()).workers(1);
    let datapath = inside(&lab.client, || builder.lease(LEASE).bind().unwrap());
    let monitor = datapath.monitor();
    let flow = Flow::start(datapath.into_client().unwrap(), V4).await;
    (flow, monitor)
}

#[tokio::test]
async fn a_client_is_masqueraded() {
    let lab = lab();
    let tap = Tap::on(&lab.server).unwrap();
    let rule = "nft add rule inet host srcnat meta l4proto udp masquerade to :1000-1023";
    let (flow, monitor) = dial_behind(&lab, rule).await;
    tokio::time::sleep(LEASE * 2).await;
    flow.expect_answers(100).await;
    let ports = BTreeSet::from_iter(tap.take().iter().map(|it| it.source.port()));
    assert!(ports.len() == 1 && ports.last() < Some(&1024), "{ports:?}");
    assert_eq!(["rx_xsk", "tx_ring"].map(|it| total(&monitor, it)), [0, 0]);
}

#[tokio::test]
async fn a_client_that_masquerade_leaves_alone_is_fast_until_it_is_banned() {
    let lab = lab();
    let rules = "nft add rule inet host srcnat masquerade; ipset create banned hash:ip
                 iptables-nft -A OUTPUT -m set --match-set banned dst -j DROP";
    let (flow, _) = dial_behind(&lab, rules).await;
    expect_fast_path(&flow, || through_udp(&lab.client)).await;
    run(&lab.client, "ipset add banned 10.77.0.1");
    expect_stop(LEASE, || through_udp(&lab.server)[0]).await;
}
