//! The back end that is reported is the one that carries packets now.

use quicpath_app::perf::request;
use quicpath_lab::output;

use super::{assert_has, opening, scrape};
use crate::{changes::add_cable, fallback::add_bridge, support::*};

const AS_USER: &str = "--iface eth0 --user nobody --workers 1 --metrics";

/// Waits until the JSON has this back end and these fallbacks, and holds the metrics to the same.
async fn expect(served: &Served, backend: &str, kinds: &[&str]) {
    eventually(&format!("{backend} with {kinds:?}"), || {
        let stats = served.stats();
        let fallbacks = stats["fallbacks"].as_array().unwrap().iter();
        // veth has no such mode.
        let found = fallbacks
            .map(|it| &it["kind"])
            .filter(|&it| it != "zero_copy");
        stats["backend"] == backend && found.eq(kinds)
    })
    .await;
    let metrics = scrape(served);
    assert_has(
        &metrics,
        &[&format!("quicpath_info{{backend=\"{backend}\"")],
    );
    for kind in kinds {
        assert_has(&metrics, &[&format!("_fallback{{kind=\"{kind}\"}} 1")]);
    }
}

/// The message of the fallback of this kind.
fn fallback(served: &Served, kind: &str) -> String {
    let stats = served.stats();
    let mut fallbacks = stats["fallbacks"].as_array().unwrap().iter();
    let found = fallbacks.find(|it| it["kind"] == kind).expect(kind);
    found["message"].as_str().unwrap().into()
}

/// The summary, which must give this fallback's cause and remedy.
fn opening_with(served: &Served, kind: &str) -> String {
    let (text, message) = (opening(served), fallback(served, kind));
    assert_has(&text, &Vec::from_iter(message.split("; ")));
    text
}

fn run(served: &Served, script: &str) {
    served.lab.server.run(script).unwrap();
}

#[tokio::test]
async fn after_user_the_mtu_rises_past_what_the_driver_allows() {
    let flags = format!("{AS_USER} --zero-copy off");
    let served = Served::launched(lab(), &flags, |lab, _| posing_as(lab, "ixgbe"));
    expect(&served, "xdp", &[]).await;
    run(&served, "ip link set eth0 mtu 9000");
    expect(&served, "udp", &["xdp"]).await;
    let text = opening_with(&served, "xdp");
    assert_has(
        &text,
        &["backend=udp", "eth0", "9000", "mtu 1500", "take over"],
    );
}

#[tokio::test]
async fn after_user_the_mtu_outgrows_the_frames_and_returns() {
    let served = Served::new(lab(), AS_USER);
    run(&served, "ip link set eth0 mtu 3000");
    expect(&served, "xdp", &["new_queues"]).await;
    let connection = served.client().perf(V4).await;
    served.expect_fast_path(&connection).await;
    run(&served, "ip link set eth0 mtu 1500");
    expect(&served, "xdp", &[]).await;
}

#[tokio::test]
async fn after_user_the_device_goes_down_returns_and_is_removed() {
    let served = Served::new(lab(), AS_USER);
    run(&served, "ip link set eth0 down");
    expect(&served, "udp", &["interface"]).await;
    run(&served, "ip link set eth0 up");
    expect(&served, "xdp", &[]).await;
    run(&served, "ip link delete eth0");
    expect(&served, "udp", &["xdp"]).await;
    assert_has(&opening_with(&served, "xdp"), &["take over"]);
}

#[tokio::test]
async fn the_address_is_another_nics_until_it_moves() {
    let lab = lab();
    add_cable(&lab);
    let served = Served::new(lab, &format!("{AS_USER} --listen 10.77.2.1:4433"));
    assert_eq!(served.process.ready_field("backend"), Some("udp"));
    let address = "10.77.2.1:4433".parse().unwrap();
    let connection = served.client().perf(address).await;
    soon(request(&connection, 1000, 1000)).await.unwrap();
    expect(&served, "udp", &["interface"]).await;
    let said = fallback(&served, "interface");
    assert_has(&said, &["10.77.2.1", "eth2"]);
    served.await_log(&said).await;
    opening_with(&served, "interface");
    let doctor = output(&mut served.quicpath("doctor --iface eth0 --listen 10.77.2.1:443"));
    assert_has(
        &doctor.unwrap(),
        &["10.77.2.1", said.rsplit("; ").next().unwrap()],
    );

    run(
        &served,
        "ip link delete eth2; ip address add 10.77.2.1/24 dev eth0",
    );
    expect(&served, "xdp", &[]).await;
}

#[tokio::test]
async fn clients_that_are_routed_to_another_nics_address_prove_that_xdp_serves() {
    let lab = lab();
    add_cable(&lab);
    lab.client
        .run("ip route add 10.77.2.1 via 10.77.0.1")
        .unwrap();
    let served = Served::new(lab, &format!("{AS_USER} --listen 10.77.2.1:4433"));
    let connection = served
        .client()
        .perf("10.77.2.1:4433".parse().unwrap())
        .await;
    served.expect_fast_path(&connection).await;
    expect(&served, "xdp", &[]).await;
}

#[tokio::test]
async fn only_addresses_that_no_client_can_reach_through_the_nic_count() {
    for (listen, backend, kinds) in [
        ("127.0.0.1:4433", "udp", &["interface"][..]),
        ("127.0.0.1:4433 --listen 10.77.0.1:4433", "xdp", &[]),
        (
            "10.77.2.1:4433 --listen 10.77.0.1:4433",
            "xdp",
            &["interface"],
        ),
        ("192.0.2.1:4433", "xdp", &[]),
    ] {
        let lab = lab();
        add_cable(&lab);
        lab.server.run("ip address add 192.0.2.1 dev lo").unwrap();
        let served = Served::new(lab, &format!("{AS_USER} --listen {listen}"));
        assert_eq!(served.process.ready_field("backend"), Some(backend));
        expect(&served, backend, kinds).await;
    }
}

#[tokio::test]
async fn a_bridge_that_comes_over_the_nic_is_no_fallback() {
    let served = Served::new(lab(), AS_USER);
    add_bridge(&served.lab, "br0", "eth0");
    served
        .expect_fast_path(&served.client().perf(V4).await)
        .await;
    expect(&served, "xdp", &[]).await;
}

#[tokio::test]
async fn a_port_that_joins_the_named_bridge_later_is_a_fallback_until_it_leaves() {
    let lab = lab();
    add_bridge(&lab, "br0", "eth0");
    add_cable(&lab);
    let served = Served::new(lab, &AS_USER.replace("eth0", "br0"));
    expect(&served, "xdp", &[]).await;
    run(&served, "ip link set eth2 master br0");
    expect(&served, "xdp", &["bridge"]).await;
    assert_has(&fallback(&served, "bridge"), &["eth2"]);
    run(&served, "ip link set eth2 nomaster");
    expect(&served, "xdp", &[]).await;
}
