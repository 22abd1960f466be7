//! Which NICs a server takes when none is named, or several are.

use std::net::{Ipv4Addr, SocketAddr};

use futures_util::future::join_all;
use quicpath::{Backend, Builder, FallbackKind, Monitor, Server};
use quicpath_lab::{Host, Lab, Process, Profile, SERVER_V4, output};

use super::{given_socket, serve_echo, serve_on};
use crate::support::*;

const ANY: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::UNSPECIFIED), 4433);
const ON_ETH1: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::new(10, 78, 0, 1)), 4433);

/// Gives the server an `eth1`, and returns the host at its other end.
fn second_network(lab: &Lab, queues: u32) -> Host {
    let other = Host::new().unwrap();
    lab.server.connect("eth1", &other, "eth0", queues).unwrap();
    for (host, name, ip) in [
        (&other, "eth0", "10.78.0.2"),
        (&lab.server, "eth1", "10.78.0.1"),
    ] {
        host.bring_up(name, Profile::Wire).unwrap();
        run(host, &format!("ip address add {ip}/24 dev {name}"));
    }
    other.await_carrier("eth0").unwrap();
    other
}

fn attached(lab: &Lab) -> [bool; 2] {
    ["eth0", "eth1"].map(|name| !lab.server.link(name).unwrap()["xdp"].is_null())
}

fn serve(lab: &Lab, builder: Builder) -> (Server, Monitor) {
    let _there = lab.server.enter().unwrap();
    let datapath = builder.bind().unwrap();
    let monitor = datapath.monitor();
    let server = datapath.serve(server_config(), |endpoint, _| serve_echo(endpoint));
    (server.unwrap(), monitor)
}

/// Several clients on each host, all at once.
async fn expect_fast(lab: &Lab, routes: &[(&Host, SocketAddr)]) {
    let connect = async |&(host, server): &(&Host, _)| Client::on(host).perf(server).await;
    let connections = join_all(routes.repeat(4).iter().map(connect)).await;
    let round = async || _ = join_all(connections.iter().map(|it| expect_echo(it, 500))).await;
    expect_both_ways_by_xdp(&lab.server, round).await;
}

#[tokio::test]
async fn the_one_call_on_a_wildcard_is_fast_on_two_nics_at_once() {
    let lab = lab();
    let other = second_network(&lab, 2);
    let endpoint = serve_on(&lab, given_socket(&lab, ANY, |_| Ok(())));
    expect_fast(&lab, &[(&lab.client, V4), (&other, ON_ETH1)]).await;
    endpoint.close(0u32.into(), b"");
    drop(endpoint);
    eventually("no program", || attached(&lab) == [false; 2]).await;
}

/// With so many sockets no worker has one away from home, so each NIC's clients must get its readers.
#[tokio::test]
async fn workers_are_fast_on_two_nics_with_different_numbers_of_queues() {
    let lab = lab_with_queues(8);
    let other = second_network(&lab, 9);
    let (_server, monitor) = serve(&lab, Builder::new().listen(ANY).workers(9));
    assert_eq!(monitor.interfaces(), ["eth0", "eth1"]);
    expect_fast(&lab, &[(&lab.client, V4), (&other, ON_ETH1)]).await;
}

#[tokio::test]
async fn a_name_an_address_or_a_bound_device_restricts_the_choice() {
    let lab = lab();
    let _other = second_network(&lab, 1);
    let any = || Builder::new().listen(ANY).workers(1);
    for (builder, expected) in [
        (any().interface("eth1"), [false, true]),
        (any().interface("eth0").interface("eth1"), [true, true]),
        (any().backend(Backend::Udp), [false, false]),
        (Builder::new().listen(V4), [true, false]),
        (Builder::new().listen(V4).listen(ON_ETH1), [true, true]),
        (
            Builder::new().listen(([127, 0, 0, 1], 4433).into()),
            [false, false],
        ),
        (Builder::new().dial_from(ANY.ip()), [false, false]),
    ] {
        let datapath = inside(&lab.server, || builder.bind().unwrap());
        assert_eq!(attached(&lab), expected, "{datapath:?}");
        drop(datapath);
        eventually("no program", || attached(&lab) == [false; 2]).await;
    }
    let _bound = serve_on(
        &lab,
        given_socket(&lab, ANY, |it| it.bind_device(Some(b"eth1"))),
    );
    assert_eq!(attached(&lab), [false, true]);
    let _on_eth0 = serve_on(&lab, given_socket(&lab, (SERVER_V4, 1).into(), |_| Ok(())));
    expect_fast(&lab, &[(&lab.client, (SERVER_V4, 1).into())]).await;
}

#[tokio::test]
async fn a_balancers_address_on_loopback_is_fast() {
    let (lab, service) = (lab(), "192.0.2.7:4433".parse().unwrap());
    run(&lab.server, "ip address add 192.0.2.7/32 dev lo");
    run(
        &lab.client,
        &format!("ip route add 192.0.2.7 via {SERVER_V4}"),
    );
    let _endpoint = serve_on(&lab, given_socket(&lab, service, |_| Ok(())));
    expect_fast(&lab, &[(&lab.client, service)]).await;
}

#[tokio::test]
async fn a_nic_that_gets_its_address_later_is_taken_then() {
    let lab = lab();
    let (_server, monitor) = serve(&lab, Builder::new().listen(ANY).workers(2));
    let other = second_network(&lab, 1);
    eventually("eth1", || monitor.interfaces() == ["eth0", "eth1"]).await;
    expect_fast(&lab, &[(&lab.client, V4), (&other, ON_ETH1)]).await;
}

#[tokio::test]
async fn a_nic_that_refuses_xdp_or_has_tc_filters_costs_the_other_nothing() {
    let filter = "tc qdisc add dev eth1 clsact; tc filter add dev eth1 ingress u32 match u32 0 0";
    // veth wants a receive queue for each of its peer's transmit queues.
    for (spoil, is_refused) in [("ethtool -L eth1 rx 1", true), (filter, false)] {
        let lab = lab();
        let other = second_network(&lab, 2);
        run(&other, "ethtool -L eth0 tx 2");
        run(&lab.server, spoil);
        let (_server, monitor) = serve(&lab, Builder::new().listen(ANY).workers(1));
        assert_eq!(attached(&lab), [true, !is_refused]);
        let fallbacks = monitor.fallbacks();
        let left_out = fallbacks
            .iter()
            .find(|it| it.kind == FallbackKind::Interface);
        assert_eq!(
            left_out.is_some_and(|it| it.to_string().contains("eth1")),
            is_refused
        );
        expect_fast(&lab, &[(&lab.client, V4)]).await;

        let connection = Client::on(&other).perf(ON_ETH1).await;
        let index = lab.server.link("eth1").unwrap()["ifindex"]
            .as_u64()
            .unwrap();
        let is_named =
            || (monitor.kernel_flows().iter()).any(|it| u64::from(it.interface) == index);
        busy_until(|| expect_echo(&connection, 500), is_named).await;
    }
}

#[tokio::test]
async fn containers_veths_and_tunnels_are_left_alone() {
    let (lab, container) = (lab(), Host::new().unwrap());
    lab.server.connect("eth1", &container, "eth0", 1).unwrap();
    let script = "ip link add docker0 up type bridge; ip link set eth1 master docker0 up
        ip address add 172.17.0.1/16 dev docker0
        ip tuntap add tun0 mode tun; ip address add 10.8.0.1/24 dev tun0";
    run(&lab.server, script);
    let (_server, monitor) = serve(&lab, Builder::new().listen(ANY).workers(1));
    assert_eq!(monitor.interfaces(), ["eth0"]);
    assert_eq!(attached(&lab), [true, false]);
    assert!(
        monitor
            .fallbacks()
            .iter()
            .all(|it| it.kind != FallbackKind::Interface)
    );
}

#[tokio::test]
async fn a_nic_whose_link_would_go_down_is_taken_only_under_a_default_route_or_by_name() {
    let both = "ip route add default nexthop via 10.77.0.2 nexthop via 10.78.0.2";
    for (routes, flags, expected) in [
        ("", "", [false, false]),
        ("ip route add default via 10.78.0.2", "", [false, true]),
        ("ip -6 route add default via fd77::2", "", [true, false]),
        (both, "", [true, true]),
        ("", "--iface eth0 --iface eth1", [true, true]),
    ] {
        let lab = lab();
        let _other = second_network(&lab, 1);
        run(&lab.server, routes);
        let mut command = posing_as(&lab, "i40e");
        let server = Process::serve(command.arg("serve").args(flags.split_whitespace())).unwrap();
        assert_eq!(attached(&lab), expected, "{routes}{flags}");
        if let Some(left_out) = expected.iter().position(|is_taken| !is_taken) {
            let stats = output(&mut quicpath(&lab.server, "stats --json")).unwrap();
            assert_names(&stats, &[&format!("eth{left_out}"), "--iface"]);
        }
        drop(server);
    }
}
