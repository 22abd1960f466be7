//! The fast path shares the host with everything else.

use std::{
    io::{Read, Write},
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream},
};

use etherparse::PacketBuilder;
use quicpath::{Backend, Builder};
use quicpath_lab::{Host, Lab, Profile, SERVER_V4, SERVER_V6};
use socket2::{Domain, Protocol, Socket, Type};

use crate::support::*;

#[tokio::test]
async fn tcp_arp_neighbour_discovery_and_other_udp_are_untouched() {
    let served = Served::new(lab(), XDP);
    let Lab { server, client, .. } = &served.lab;
    let tcp = inside(server, || TcpListener::bind("[::]:4433").unwrap());
    let (mut other, mut sender) = (
        Raw::plain(server, "[::]:4434"),
        Raw::plain(client, "[::]:0"),
    );
    for address in [V4, V6] {
        let _there = client.enter().unwrap();
        TcpStream::connect_timeout(&address, PATIENCE)
            .unwrap()
            .write_all(b"over TCP")
            .unwrap();
        let mut text = [0; 8];
        tcp.accept().unwrap().0.read_exact(&mut text).unwrap();
        assert_eq!(&text, b"over TCP");
    }
    for address in [V4, V6] {
        other
            .meet(&mut sender, SocketAddr::new(address.ip(), 4434))
            .await;
    }
    assert!(served.outcome("pass_not_ip") > 0, "ARP");
    assert_eq!(served.outcome("pass_not_ours"), 2);
    assert_eq!(served.total("rx_xsk") + served.total("rx_socket"), 0);
}

fn add_rules(host: &Host, rules: &str) {
    host.run(&format!("nft 'table inet lab {{\n{rules}\n}}'"))
        .unwrap();
}

#[tokio::test]
async fn a_nat_rule_may_redirect_another_port_to_ours() {
    for flags in BACKENDS {
        let served = Served::new(lab(), flags);
        let redirect = "chain in { type nat hook prerouting priority dstnat; udp dport 443 redirect to :4433; }";
        add_rules(&served.lab.server, redirect);
        let contents = served.put_file(5_000_000);
        for server in [V4, V6] {
            let http3 = served.http3((server.ip(), 443).into()).await;
            if flags.contains("xdp") {
                let before = served.total("off_ring_refused");
                busy_until(
                    || http3.ping(),
                    || served.total("off_ring_refused") > before,
                )
                .await;
            }
            http3.expect_file(&contents).await;
        }
        assert_eq!(
            served.total("tx_ring"),
            0,
            "the TX ring would skip the translation"
        );
    }
}

#[tokio::test]
async fn egress_may_allow_established_flows_only() {
    for flags in BACKENDS {
        let served = Served::new(lab(), flags);
        let established = "chain out { type filter hook output priority 0; policy drop;
            ct state established,related accept; meta l4proto ipv6-icmp accept; }";
        add_rules(&served.lab.server, established);
        let contents = served.put_file(5_000_000);
        for server in [V4, V6] {
            let http3 = served.leased_http3(&served.client(), server).await;
            http3.expect_file(&contents).await;
        }
        assert_eq!(served.total("tx_ring") > 0, flags.contains("xdp"));
        assert_eq!(served.total("drop_tx_refused"), 0);
    }
}

#[tokio::test]
async fn a_frame_that_claims_to_come_from_loopback_is_never_delivered() {
    for backend in [Backend::Xdp, Backend::Uring, Backend::Udp] {
        expect_impossible_sources_dropped(backend).await;
    }
}

async fn expect_impossible_sources_dropped(backend: Backend) {
    let lab = lab();
    let mut server = Raw::quicpath(
        &lab.server,
        Builder::new().interface("eth0").backend(backend),
    );
    let mut client = Raw::plain(&lab.client, "[::]:0");
    let v4 = |from: Ipv4Addr| PacketBuilder::ipv4(from.octets(), SERVER_V4.octets(), 64);
    let v6 = |from: Ipv6Addr| PacketBuilder::ipv6(from.octets(), SERVER_V6.octets(), 64);
    let loopback = Ipv4Addr::LOCALHOST;
    for (to, ip) in [
        (V4, v4(loopback)),
        (V4, v4(SERVER_V4)),
        (V6, v6(Ipv6Addr::LOCALHOST)),
        (V6, v6(loopback.to_ipv6_mapped())),
    ] {
        server.meet(&mut client, to).await;
        let mut packet = Vec::new();
        ip.udp(5000, 4433).write(&mut packet, &[0x40; 99]).unwrap();
        let with_own_header = Some(Protocol::from(libc::IPPROTO_RAW));
        let raw = || Socket::new(Domain::for_address(to), Type::RAW, with_own_header);
        let raw = inside(&lab.client, raw).unwrap();
        raw.send_to(&packet, &SocketAddr::new(to.ip(), 0).into())
            .unwrap();
        // The first is too short for the fast path, and so queues behind what the kernel took.
        for marker in [&[1][..], &[2; 30]] {
            client.send(&Datagram::to(to, marker)).await;
            assert_eq!(server.receive().await.payload, marker);
        }
    }
    assert_eq!(server.count("drop_rx_mapped_source"), 1);
    if backend == Backend::Xdp {
        assert_eq!(server.stats().steering.get("pass_source"), Some(1));
    }
}

#[tokio::test]
async fn a_client_behind_a_gateway_and_one_on_the_same_host_are_served() {
    let served = Served::new(lab(), &format!("{XDP_RING} --lease 25s"));
    let (far, server) = (
        served.lab.add_far_host(Profile::Wire).unwrap(),
        &served.lab.server,
    );

    let contents = served.put_file(5_000_000);
    let behind_gateway = served.leased_http3(&Client::on(&far), V4).await;
    behind_gateway.expect_file(&contents).await;
    assert!(served.total("tx_ring") > 3000);
    Client::on(server)
        .http3(V4)
        .await
        .expect_file(&contents)
        .await;
    assert!(served.total("off_ring_no_lease") > 3000);
}

#[tokio::test]
async fn an_address_added_later_joins_the_fast_path() {
    let lab = lab();
    let mut server = Raw::quicpath(&lab.server, Builder::new().interface("eth0"));
    let mut client = Raw::plain(&lab.client, "0.0.0.0:0");
    run(&lab.server, "ip address add 10.77.0.50/24 dev eth0");
    let address = "10.77.0.50:4433".parse().unwrap();
    server.meet(&mut client, address).await;
    assert!(server.count("rx_xsk") > 0 && server.count("tx_ring") > 0);
}

fn lab_with_local_routes() -> Lab {
    let lab = lab();
    let local = "ip route add local 2001:db8:a::/64 dev lo; ip route add local 192.0.2.0/24 dev lo";
    run(&lab.server, local);
    let routes = format!(
        "ip route add 2001:db8:a::/64 via {SERVER_V6}; ip route add 192.0.2.0/24 via {SERVER_V4}"
    );
    run(&lab.client, &routes);
    lab
}

#[tokio::test]
async fn every_address_of_a_local_route_is_served() {
    for flags in BACKENDS {
        let served = Served::new(lab_with_local_routes(), flags);
        let contents = served.put_file(300_000);
        for address in ["192.0.2.5:4433", "[2001:db8:a::5]:4433"] {
            let http3 = served
                .leased_http3(&served.client(), address.parse().unwrap())
                .await;
            http3.expect_file(&contents).await;
        }
        assert_eq!(served.total("drop_tx_refused"), 0);
        assert!(!served.process.log().contains("GSO"));
    }
}

#[tokio::test]
async fn an_address_of_a_local_route_or_a_tentative_one_can_be_listened_on() {
    let lab = lab_with_local_routes();
    // With that many probes, it stays tentative until it is added again.
    let tentative = "echo 1000 > /proc/sys/net/ipv6/conf/eth0/dad_transmits
        ip address add fd77::9/64 dev eth0";
    run(&lab.server, tentative);
    let addresses = ["192.0.2.5:4433", "[2001:db8:a::5]:4433", "[fd77::9]:4433"];
    let listen = addresses.join(" --listen ");
    let flags = format!("{XDP} --https --metrics [fd77::9]:9464 --listen {listen}");
    let served = Served::new(lab, &flags);
    let settled = "ip address delete fd77::9/64 dev eth0; ip address add fd77::9/64 dev eth0 nodad";
    served.run(settled);
    for address in addresses {
        let address = address.parse().unwrap();
        served.perf(address).await;
        let _there = served.lab.client.enter().unwrap();
        TcpStream::connect_timeout(&address, PATIENCE).unwrap();
    }
    for foreign in ["--listen [fd77::8]:1443", "--metrics [fd77::8]:9464"] {
        assert_names(
            &complaint(&mut served.quicpath(&format!("serve {foreign}"))),
            &["fd77::8"],
        );
    }
}

#[tokio::test]
async fn nothing_is_sent_from_a_multicast_address() {
    let lab = lab();
    let mut server = Raw::quicpath(&lab.server, Builder::new().backend(Backend::Udp));
    let mut client = Raw::plain(&lab.client, "[::]:0");
    let mut reply = server.meet(&mut client, V6).await;
    reply.local = "ff0e::1".parse().ok();
    server.send(&reply).await;
    server.await_count("drop_tx_refused", 1).await;
}
