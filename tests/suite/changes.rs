//! The network changes under a running server, and is not just one cable.

use std::fs;

use quicpath::Tx;
use quicpath_app::perf::request;
use quicpath_lab::{Host, Lab, Profile};
use rustix::process::Signal;

use crate::support::*;

const FILE_LEN: usize = 20_000_000;

/// A second cable between the lab's hosts, `eth2` at both ends, as 10.77.2.0/24.
pub(crate) fn add_cable(lab: &Lab) {
    lab.server.connect("eth2", &lab.client, "eth2", 1).unwrap();
    for (host, last) in [(&lab.server, 1), (&lab.client, 2)] {
        run(
            host,
            &format!("ip address add 10.77.2.{last}/24 dev eth2; ip link set eth2 up"),
        );
        run(
            host,
            "for file in /proc/sys/net/ipv4/conf/*/rp_filter; do echo 0 > $file; done",
        );
    }
    lab.server.await_carrier("eth2").unwrap();
}

#[tokio::test]
async fn a_transfer_outlives_flushed_neighbours_a_new_gateway_mac_and_a_moved_route() {
    let served = Served::new(lab(), XDP_RING);
    let far = served.lab.add_far_host(Profile::Wire).unwrap();
    let (server, router) = (&served.lab.server, &served.lab.client);
    add_cable(&served.lab);
    run(router, "echo 1 > /proc/sys/net/ipv4/conf/eth0/arp_notify");
    let (contents, client) = (served.put_file(FILE_LEN), Client::on(&far));
    let changes: [&dyn Fn(); 4] = [
        &|| _ = run(server, "ip neighbour flush all"),
        &|| _ = run(router, "ip link set eth0 address 02:00:00:77:00:99"),
        &|| _ = run(server, "ip route replace 10.77.1.0/24 via 10.77.2.2"),
        &|| _ = run(server, "ip route replace 10.77.1.0/24 via 10.77.0.2"),
    ];
    served
        .leased_http3(&client, V4)
        .await
        .expect_file_despite(&contents, &changes)
        .await;
    assert!(served.total("off_ring_refused") > 500 && sent(server, "eth2", "bytes") > 500_000);
    served.expect_fast_path(&client.perf(V4).await).await;
}

#[tokio::test]
async fn a_policy_rule_sends_one_listeners_replies_by_another_interface() {
    let lab = lab();
    add_cable(&lab);
    run(
        &lab.server,
        "ip address add 10.77.0.9/24 dev eth0
        ip route add 10.77.0.0/24 via 10.77.2.2 table 7
        ip rule add from 10.77.0.9 table 7; ip rule add ipproto udp sport 443 table 7",
    );
    let served = Served::new(
        lab,
        &format!("{XDP_RING} --lease 25s --listen 0.0.0.0:4433 --listen 10.77.0.1:443"),
    );
    for (address, is_diverted) in [
        ("10.77.0.1:4433", false),
        ("10.77.0.9:4433", true),
        ("10.77.0.1:443", true),
    ] {
        let connection = served.perf(address.parse().unwrap()).await;
        let exchange = async || request(&connection, 0, 10).await.unwrap();
        let verdict = if is_diverted {
            "off_ring_refused"
        } else {
            "tx_ring"
        };
        let earlier = served.total(verdict);
        busy_until(exchange, || served.total(verdict) > earlier).await;
        expect_all_by_xdp(&served.lab.server, exchange).await;

        let before = (
            sent(&served.lab.server, "eth2", "bytes"),
            served.total("tx_ring"),
        );
        transfer(&connection, 0, 2_000_000).await;
        assert_eq!(
            sent(&served.lab.server, "eth2", "bytes") - before.0 > 2_000_000,
            is_diverted,
            "{address}"
        );
        assert_eq!(
            served.total("tx_ring") - before.1 > 500,
            !is_diverted,
            "{address}"
        );
    }
}

#[tokio::test]
async fn an_address_that_has_gone_is_served_no_longer() {
    let (lab, address) = (lab(), "10.77.0.50:4433".parse().unwrap());
    let mut server = Raw::quicpath(&lab.server, xdp());
    let mut client = Raw::plain(&lab.client, "0.0.0.0:0");
    run(&lab.server, "ip address add 10.77.0.50/24 dev eth0");
    server.meet(&mut client, address).await;
    run(
        &lab.client,
        "ip neighbour replace 10.77.0.50 lladdr 02:00:00:77:00:01 dev eth0",
    );
    run(&lab.server, "ip address delete 10.77.0.50/24 dev eth0");

    let outcome = |name| server.stats().steering.get(name).unwrap();
    let send = async || {
        let unique = [&[0x40; 30][..], &fastrand::u64(..).to_be_bytes()].concat();
        client.send(&Datagram::to(address, unique)).await;
    };
    let observed = outcome("pass_observed");
    busy_until(send, || outcome("pass_observed") > observed).await;
    let delivered = || ["redirect_unknown_id", "keep_in_budget"].map(outcome);
    let before = delivered();
    // That takes longer than earning a lease does.
    busy_until(send, || outcome("pass_observed") > observed + 200).await;
    assert_eq!(delivered(), before);
}

#[tokio::test]
async fn mtu_discovery_finds_a_smaller_hop_and_survives_its_shrinking() {
    for flags in [XDP, XDP_RING] {
        let served = Served::new(lab(), flags);
        let (far, router) = (
            served.lab.add_far_host(Profile::Wire).unwrap(),
            &served.lab.client,
        );
        run(router, "ip link set eth1 mtu 1400; ethtool -K eth0 gro off");
        let (contents, client) = (
            served.put_file(FILE_LEN / 2),
            served.leased_http3(&Client::on(&far), V4).await,
        );
        let before = client.quic.stats().udp_rx;
        client.expect_file(&contents).await;
        let after = client.quic.stats().udp_rx;
        let mean = (after.bytes - before.bytes) / (after.datagrams - before.datagrams);
        assert!((1300..=1372).contains(&mean), "{flags}: {mean}");
        let shrink_hop = || _ = run(router, "ip link set eth1 mtu 1280");
        client.expect_file_despite(&contents, &[&shrink_hop]).await;
    }
}

#[tokio::test]
async fn the_fast_path_follows_the_mtu_up_to_jumbo_frames() {
    let served = Served::new(lab(), XDP_RING);
    let (contents, connection) = (served.put_file(FILE_LEN), served.perf(V4).await);
    let at_first = served.xdp_sockets();
    let set_mtu = |mtu: u32| _ = served.run(&format!("ip link set eth0 mtu {mtu}"));
    (served.leased_http3(&served.client(), V4).await)
        .expect_file_despite(&contents, &[&|| set_mtu(1300), &|| set_mtu(3000)])
        .await;
    served.await_sockets_other_than(&at_first).await;
    served.expect_fast_path(&connection).await;

    let with_large_frames = served.xdp_sockets();
    set_mtu(9000);
    served.await_sockets_other_than(&with_large_frames).await;
    served.expect_fast_path(&connection).await;
    transfer(&connection, 100_000, 100_000).await;
}

#[tokio::test]
async fn where_the_driver_has_no_jumbo_xdp_kernel_sockets_serve_while_the_mtu_is_large() {
    let flags = format!("{XDP} --zero-copy off");
    let served = Served::launched(lab(), &flags, |lab, _| posing_as(lab, "ixgbe"));
    let connection = served.perf(V4).await;
    served.run("ip link set eth0 mtu 9000");
    expect_no_program(&served.lab).await;
    assert_names(&served.await_fallback("xdp").await, &["eth0", "9000"]);
    transfer(&connection, 100_000, 100_000).await;
    served.run("ip link set eth0 mtu 1500");
    served.expect_fast_path(&connection).await;
}

#[tokio::test]
async fn only_datagrams_that_fit_no_frame_take_the_kernel_socket() {
    // The MTU, the lengths of a request and its reply, and the counters that each is to raise.
    for (mtu, lens, ways) in [
        (3000, [2972, 2972], ["rx_xsk", "tx_ring"]),
        (9000, [1400, 1400], ["rx_xsk", "tx_ring"]),
        (9000, [1750, 1726], ["rx_xsk", "tx_ring"]),
        (9000, [1751, 1400], ["rx_socket", "tx_ring"]),
        (9000, [1400, 8972], ["rx_xsk", "off_ring_too_long"]),
        (9000, [8972, 8972], ["rx_socket", "off_ring_too_long"]),
    ] {
        let lab = lab();
        set_mtu(&lab, mtu);
        let tx = if mtu == 9000 { Tx::Xdp } else { Tx::Auto };
        let (mut server, mut client, _) = Raw::pair(&lab, xdp().tx(tx).lease(LONG_LEASE)).await;
        let before = ways.map(|way| server.count(way));
        let [request, reply] = lens.map(|len| [&[0x40][..], &random_bytes(len - 1)].concat());
        client.send(&Datagram::to(V4, &*request)).await;
        let received = server.receive().await;
        assert!(received.payload == request, "{lens:?}");
        server.send(&received.reply(&*reply)).await;
        assert!(client.receive().await.payload == reply, "{lens:?}");
        assert_eq!(
            ways.map(|way| server.count(way)),
            before.map(|count| count + 1),
            "{lens:?}"
        );
    }
}

#[tokio::test]
async fn queues_that_are_added_join_the_fast_path() {
    let served = Served::new(
        Lab::with_queues(Profile::Wire, 1, 4).unwrap(),
        &format!("{XDP_RING} --workers 1"),
    );
    let contents = served.put_file(FILE_LEN / 2);
    let add_queues = || {
        _ = [&served.lab.server, &served.lab.client].map(|host| run(host, "ethtool -L eth0 rx 4"))
    };
    let use_them = || _ = run(&served.lab.client, "ethtool -L eth0 tx 4");
    served
        .leased_http3(&served.client(), V4)
        .await
        .expect_file_despite(&contents, &[&add_queues, &use_them])
        .await;
    for _ in 0..16 {
        served.expect_fast_flow(V4).await;
    }
    eventually("four queues", || served.per_queue("rx_frames").len() == 4).await;
}

#[tokio::test]
async fn a_transfer_outlives_a_flap_and_a_device_that_is_made_anew() {
    for flags in [XDP, XDP_RING] {
        let served = Served::new(lab(), &format!("{flags} --workers 2"));
        let (contents, Lab { server, client, .. }) = (served.put_file(FILE_LEN), &served.lab);
        let make_anew = || {
            run(server, "ip link delete eth0");
            server.connect("eth0", client, "eth0", 1).unwrap();
            for (host, last) in [(server, 1), (client, 2)] {
                run(host, &format!("ip address add 10.77.0.{last}/24 dev eth0"));
                host.bring_up("eth0", Profile::Wire).unwrap();
            }
        };
        let flap = |host| {
            move || {
                _ = run(
                    host,
                    "ip link set eth0 down; sleep 0.1; ip link set eth0 up",
                )
            }
        };
        let changes: [&dyn Fn(); 3] = [&flap(server), &flap(client), &make_anew];
        served
            .leased_http3(&served.client(), V4)
            .await
            .expect_file_despite(&contents, &changes)
            .await;
        served.expect_fast_flow(V4).await;
        eventually("every frame", || {
            served.per_queue("tx_frames_in_flight") == [0]
        })
        .await;
        // The announcement of the new sockets has their mode.
        served.await_log("zero_copy=false").await;
    }
}

#[tokio::test]
async fn a_device_that_went_and_came_back_unseen_is_bound_again() {
    let (served, elsewhere) = (Served::new(lab(), XDP), Host::new().unwrap());
    let server = &served.lab.server;
    served.process.signal(Signal::STOP).unwrap();
    server.give("eth0", &elsewhere).unwrap();
    elsewhere.give("eth0", server).unwrap();
    run(
        server,
        "ip address add 10.77.0.1/24 dev eth0; ip link set eth0 up",
    );
    served.process.signal(Signal::CONT).unwrap();
    served.expect_fast_flow(V4).await;
}

#[tokio::test]
async fn running_out_of_descriptors_leaves_the_queues_bound() {
    let served = Served::new(lab_with_queues(2), XDP);
    let (id, sockets) = (served.process.id(), served.xdp_sockets());
    let limit = |files: u32| served.run(&format!("prlimit --pid {id} --nofile={files}:"));
    limit(1);
    // What comes by the kernel socket has the interface looked at.
    transfer(&Client::on(&served.lab.server).perf(V4).await, 0, 1).await;
    tokio::time::sleep(std::time::Duration::from_millis(300)).await;
    limit(1000);
    assert_eq!(served.per_queue("rx_frames").len(), 2);
    assert_eq!(
        (served.xdp_sockets(), served.fallback("xdp")),
        (sockets, None)
    );
}

#[tokio::test]
async fn shutdown_does_not_wait_for_a_dead_link() {
    for damage in ["ip link set eth0 down", "ip link delete eth0"] {
        let mut served = Served::new(lab(), XDP_RING);
        let connection = served.perf(V4).await;
        tokio::spawn(async move { request(&connection, 0, u64::MAX).await });
        eventually("load", || served.total("tx_ring") > 1000).await;
        served.run(damage);
        served.process.terminate().expect(damage);
    }
}

#[tokio::test]
async fn lost_announcements_lead_to_a_resync() {
    let served = Served::new(lab(), XDP);
    let (server, connection) = (&served.lab.server, served.perf(V4).await);
    served.expect_fast_path(&connection).await;
    served.process.signal(Signal::STOP).unwrap();
    let shaper = "tc qdisc add dev eth0 root tbf rate 100mbit burst 10000 limit 100000";
    let flood =
        "for n in $(seq 20000); do echo route add 172.16.$((n / 256)).$((n % 256)) dev eth0; done";
    run(server, &format!("{flood} | ip -batch -; {shaper}"));
    let sockets = fs::read_to_string(format!("/proc/{}/net/netlink", served.process.id())).unwrap();
    let drops = sockets
        .lines()
        .filter_map(|row| row.split_whitespace().nth(8)?.parse::<u64>().ok());
    assert!(
        drops.sum::<u64>() > 0,
        "the shaper's announcement was not lost"
    );
    served.process.signal(Signal::CONT).unwrap();
    // Watching the flow would not reveal it.
    let exchange = async || request(&connection, 10, 10).await.unwrap();
    busy_until(exchange, || {
        served.stats()["kernel_flows"][0]["reason"] == "shaped"
    })
    .await;
}

#[tokio::test]
async fn a_server_that_is_out_of_descriptors_keeps_its_program() {
    let served = Served::new(lab(), XDP);
    let (host, pid) = (&served.lab.server, served.process.id());
    let program = host.xdp_program().unwrap();
    let has_looked = || served.process.log().contains("can be listed");
    run(
        host,
        &format!("prlimit --pid {pid} --nofile=8:; ip address add 192.0.2.1 dev eth0"),
    );
    eventually("a look at the devices", has_looked).await;
    run(host, &format!("prlimit --pid {pid} --nofile=1024:"));
    assert_eq!(host.xdp_program().unwrap(), program);
    served.expect_fast_path(&served.perf(V4).await).await;
}
