//! VLANs, bonds and fq, which a developer's kernel may lack.

use quicpath_app::perf::request;
use quicpath_lab::{Host, Lab};

use super::{has_zero_copy, virtio};
use crate::support::*;

fn add_vlan(host: &Host, id: u16, last: u8) {
    host.run(&format!(
        "ip link add link eth0 name v{id} type vlan id {id}; ip link set v{id} addrgenmode none up
         ip address add 10.{id}.0.{last}/24 dev v{id}; ip address add fd{id}::{last}/64 dev v{id} nodad"
    ))
    .unwrap();
}

#[tokio::test]
#[ignore = "runs in `cargo xtask vm`"]
async fn vlans_take_the_fast_path_as_they_come_and_go() {
    let lab = virtio(1);
    add_vlan(&lab.server, 10, 1);
    for id in [10, 20] {
        add_vlan(&lab.client, id, 2);
    }
    let mode = if has_zero_copy() { "on" } else { "auto" };
    let served = Served::new(
        lab,
        &format!("--iface v10 --tx xdp --workers 1 --zero-copy {mode}"),
    );
    assert_eq!(
        served.process.ready_field("zero_copy"),
        Some(&*has_zero_copy().to_string())
    );
    let (contents, server) = (served.put_file(2_000_000), &served.lab.server);
    let add_another = || {
        add_vlan(server, 20, 1);
        server
            .run("ip link set v20 address 02:00:00:20:00:01")
            .unwrap();
    };
    let first = "10.10.0.1:4433".parse().unwrap();
    served
        .http3(first)
        .await
        .expect_file_despite(&contents, &[&add_another])
        .await;
    for address in [first, "[fd20::1]:4433".parse().unwrap(), V4] {
        served
            .expect_fast_path(&served.client().perf(address).await)
            .await;
    }

    // The address stays, but the kernel takes nothing from that VLAN. Nor would the NIC's filter.
    let client = Raw::plain(&served.lab.client, "0.0.0.0:0");
    server
        .run(
            "ip link set eth0 promisc on; ip link delete v10; ip address add 10.10.0.1/32 dev eth0",
        )
        .unwrap();
    soon(async {
        while served.outcome("pass_other_vlan") == 0 {
            client.send(&Datagram::to(first, [0x40; 50])).await;
            tokio::task::yield_now().await;
        }
    })
    .await;
    server.run("ip link set eth0 promisc off").unwrap();
}

#[test]
#[ignore = "runs in `cargo xtask vm`"]
fn stripped_tags_are_announced_and_a_vrf_is_refused() {
    let log_after = |script: &str| {
        let lab = lab();
        lab.server.run(script).unwrap();
        let mut served = Served::new(lab, "--iface eth0 --workers 1");
        served.process.stop(rustix::process::Signal::KILL).unwrap();
        served.process.log()
    };
    assert!(
        log_after("ip link add link eth0 name v7 type vlan id 7")
            .contains("ethtool -K eth0 rxvlan off")
    );
    assert!(
        log_after("ip link add red type vrf table 7; ip link set eth0 master red")
            .contains("not using AF_XDP: eth0 is in a VRF")
    );
}

/// `eth0` and `eth1` become the ports of `bond0`, which gets the lab's IPv4 address.
fn bond(lab: &Lab) {
    lab.server.connect("eth1", &lab.client, "eth1", 1).unwrap();
    for (host, last) in [(&lab.server, 1), (&lab.client, 2)] {
        host.run(&format!(
            "ip address flush dev eth0; ip link set eth0 down
             ip link add bond0 type bond mode active-backup miimon 50 all_slaves_active 1
             ip link set eth0 master bond0; ip link set eth1 master bond0
             ip address add 10.77.0.{last}/24 dev bond0; ip link set bond0 up"
        ))
        .unwrap();
    }
    lab.server.await_carrier("bond0").unwrap();
}

#[tokio::test]
#[ignore = "runs in `cargo xtask vm`"]
async fn a_transfer_survives_a_bonds_failover() {
    for (iface, backend) in [("bond0", "uring"), ("eth0", "xdp")] {
        let lab = lab();
        bond(&lab);
        let served = Served::new(lab, &format!("--iface {iface} --workers 1"));
        assert_eq!(served.process.ready_field("backend"), Some(backend));
        let contents = served.put_file(5_000_000);
        let fail_over = || _ = served.lab.client.run("ip link set eth0 down").unwrap();
        served
            .http3(V4)
            .await
            .expect_file_despite(&contents, &[&fail_over])
            .await;
        assert!(
            served.lab.server.link("eth1").unwrap()["stats64"]["tx"]["bytes"].as_u64()
                > Some(1_000_000)
        );
        assert_eq!(served.total("rx_xsk") > 0, backend == "xdp");
        assert_eq!(
            served.process.log().contains("bond0 bundles other devices"),
            backend == "uring"
        );
    }
}

#[tokio::test]
#[ignore = "runs in `cargo xtask vm`"]
async fn fq_holds_trains_until_their_departure_times() {
    for (flags, has_ceiling) in [
        ("--backend udp", false),
        ("--backend uring --max-peer-rate 1M", true),
        ("--iface eth0 --max-peer-rate 1M", true),
    ] {
        let lab = virtio(1);
        lab.server.run("tc qdisc replace dev eth0 root fq").unwrap();
        let served = Served::new(lab, &format!("{flags} --workers 1"));
        soon(request(&served.client().perf(V4).await, 0, 300_000))
            .await
            .unwrap();
        let qdisc = served
            .lab
            .server
            .run("tc -statistics qdisc show dev eth0")
            .unwrap();
        let held_back: u64 = qdisc
            .rsplit("throttled ")
            .next()
            .unwrap()
            .split_whitespace()
            .next()
            .unwrap()
            .parse()
            .unwrap();
        assert_eq!(held_back > 0, has_ceiling, "{flags}: {qdisc}");
        assert!(!served.process.log().contains("fq qdisc"));
        served
            .lab
            .server
            .run("tc qdisc delete dev eth0 root")
            .unwrap();
    }
}

#[tokio::test]
#[ignore = "runs in `cargo xtask vm`"]
async fn a_cgroups_quota_lowers_the_workers_and_unpins_them() {
    let lab = super::virtio(1);
    lab.server
        .run("mount -t cgroup2 none /sys/fs/cgroup; mkdir /sys/fs/cgroup/small")
        .unwrap();
    super::set_machine_wide("/sys/fs/cgroup/cgroup.subtree_control", "+cpu");
    super::set_machine_wide("/sys/fs/cgroup/small/cpu.max", "100000 100000");
    let served = Served::launched(lab, UDP, |lab, _| {
        let mut shell = lab.server.command("sh");
        shell.args([
            "-ec",
            "echo $$ > /sys/fs/cgroup/small/cgroup.procs; exec $0 $@",
        ]);
        shell.arg(built("quicpath"));
        shell
    });
    assert!(std::thread::available_parallelism().unwrap().get() > 1);
    assert_eq!(served.process.ready_field("workers"), Some("1"));
    served.await_log("workers are not pinned").await;
}
