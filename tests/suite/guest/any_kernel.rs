//! VLANs on a real driver, fq and cgroups, which a developer's kernel may lack.

use quicpath_lab::Host;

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
async fn vlans_take_the_fast_path_as_they_come() {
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
        served.expect_fast_flow(address).await;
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
        run(&lab.server, "tc qdisc replace dev eth0 root fq");
        let served = Served::new(lab, &format!("{flags} --workers 1"));
        transfer(&served.perf(V4).await, 0, 300_000).await;
        let qdisc = served.run("tc -statistics qdisc show dev eth0");
        let (_, count) = qdisc.rsplit_once("throttled ").unwrap();
        let held_back: u64 = count.split_whitespace().next().unwrap().parse().unwrap();
        assert_eq!(held_back > 0, has_ceiling, "{flags}: {qdisc}");
        assert_eq!(served.fallback("pacing"), None);
        served.run("tc qdisc delete dev eth0 root");
    }
}

#[tokio::test]
#[ignore = "runs in `cargo xtask vm`"]
async fn a_cgroups_quota_lowers_the_workers_and_unpins_them() {
    let lab = super::virtio(1);
    run(
        &lab.server,
        "mount -t cgroup2 none /sys/fs/cgroup; mkdir /sys/fs/cgroup/small",
    );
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
    served.perf(V4).await;
    // Every thread may use both of the guest's CPUs.
    assert!(
        served
            .thread_status("Cpus_allowed")
            .iter()
            .all(|&mask| mask == 3)
    );
    served.await_log("pinned").await;
}
