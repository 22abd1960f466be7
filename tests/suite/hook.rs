//! The interface's XDP hook: as it passes from one process to another, and when the operator's own
//! program has it, which is the example in `ebpf/examples`.

use std::{fs, process::Command, time::Duration};

use quicpath_app::perf::ALPN;
use quicpath_lab::{Lab, Process};
use rustix::process::Signal;
use tempfile::TempDir;

use crate::support::*;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_takeover_replaces_the_program_in_the_same_link() {
    let flags = format!("{XDP} --user nobody");
    let mut served = Served::new(lab(), &flags);
    let (link, program) = (
        served.descriptor_info("link_id:"),
        served.lab.server.xdp_program().unwrap(),
    );
    assert_eq!(link.len(), 1);
    let old_connection = served.perf(V4).await;

    served.fail_a_takeover(&flags);
    eventually("the old program", || {
        served.lab.server.xdp_program().unwrap() == program
    })
    .await;

    let _old = served.take_over(&flags);
    assert_eq!(served.descriptor_info("link_id:"), link);
    assert_ne!(served.lab.server.xdp_program().unwrap(), program);
    served.expect_fast_flow(V4).await;
    transfer(&old_connection, 1000, 1000).await;

    served.process.stop(Signal::KILL).unwrap();
    expect_no_program(&served.lab).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_successor_on_another_back_end_leaves_no_program() {
    let served = Served::new(lab(), XDP);
    let _keeps_the_old_one = served.perf(V4).await;
    let _new = Process::serve(&mut served.successor(served.quicpath(""), URING)).unwrap();
    expect_no_program(&served.lab).await;
}

#[tokio::test]
async fn a_server_that_found_the_hook_taken_moves_to_af_xdp_when_it_is_free() {
    let lab = lab();
    let mut other = quicpath(&lab.server, "serve --iface eth0 --listen [::]:443");
    let mut other = Process::serve(&mut other).unwrap();
    let served = Served::new(lab, "--iface eth0");
    assert_eq!(served.process.ready_field("backend"), Some("uring"));
    let connection = served.perf(V4).await;
    transfer(&connection, 100_000, 100_000).await;

    other.terminate().unwrap();
    served.expect_fast_path(&connection).await;
    eventually("no fallback", || served.fallback("xdp").is_none()).await;
    // The announcement has the mode.
    served.await_log("zero_copy=false").await;
    transfer(&connection, 1_000_000, 1_000_000).await;
}

#[tokio::test]
async fn the_log_and_the_doctor_tell_beforehand_that_the_link_will_go_down() {
    let (lab, cost) = (lab(), "link goes down");
    let doctor = Doctor::ask(posing_as(&lab, "ixgbe"), "");
    assert_names(&doctor.says("interruptions"), &[cost]);
    assert_names(&doctor.says("driver"), &["6.1", "7.3"]);
    let served = Served::launched(lab, XDP, |lab, _| posing_as(lab, "ixgbe"));
    served.await_log(cost).await;
}

#[test]
fn the_doctor_tells_which_drivers_interrupt_traffic_at_a_takeover_too() {
    let lab = lab();
    for (driver, does) in [("bnxt_en", true), ("mana", true), ("ice", false)] {
        let said = Doctor::ask(posing_as(&lab, driver), "").says("interruptions");
        assert_eq!(
            said.contains("also at a takeover"),
            does,
            "{driver}: {said}"
        );
    }
}

#[tokio::test]
async fn a_link_that_the_operator_detaches_is_announced_and_left_so() {
    let served = Served::new(lab(), XDP);
    let connection = served.perf(V4).await;
    let id = &served.descriptor_info("link_id:")[0];
    served.run(&format!("bpftool link detach id {id}"));
    busy_until(
        || transfer(&connection, 1000, 1000),
        || served.fallback("xdp").is_some(),
    )
    .await;
    assert_names(&served.await_fallback("xdp").await, &["eth0"]);
    transfer(&connection, 100_000, 100_000).await;
    eventually("no queue", || served.per_queue("rx_frames").is_empty()).await;
    assert_eq!(served.lab.server.xdp_program().unwrap(), None);
}

#[tokio::test]
async fn mlx5_at_a_jumbo_mtu_gets_the_flag_that_it_needs() {
    let (lab, remedy) = (lab(), "ethtool --set-priv-flags eth0 rx_striding_rq off");
    run(&lab.server, "ip link set eth0 mtu 9000");
    let doctor = Doctor::ask(posing_as(&lab, "mlx5_core"), "");
    assert_names(&doctor.says("jumbo_frames"), &[remedy]);
    Served::launched(lab, XDP, |lab, _| posing_as(lab, "mlx5_core"))
        .await_log(remedy)
        .await;
}

const EXAMPLE: &str = include_str!("../../ebpf/examples/blocklist.bpf.c");

/// The example, loaded and pinned.
struct Blocklist {
    /// A BPF file system that goes with the process that has mounted it.
    pins: String,
    _mount: Process,
    folder: TempDir,
}

impl Blocklist {
    fn new() -> Self {
        // libbpf would turn the dot of the usual prefix into an underscore.
        let folder = TempDir::with_prefix("quicpath-").unwrap();
        let point = folder.path().join("bpf");
        fs::create_dir(&point).unwrap();
        let script = "mount -t bpf bpf $0; echo ready; exec sleep 600";
        let mut unshare = Command::new("unshare");
        let mount =
            Process::serve(unshare.args(["--mount", "sh", "-ec", script]).arg(&point)).unwrap();
        let pins = format!("/proc/{}/root{}", mount.id(), point.display());
        Self {
            pins,
            _mount: mount,
            folder,
        }
    }

    fn on(lab: &Lab) -> Self {
        let blocklist = Self::new();
        blocklist.load(lab, EXAMPLE);
        blocklist.attach(lab);
        blocklist
    }

    /// In place of one that was loaded before.
    fn load(&self, lab: &Lab, source: &str) {
        fs::write(self.folder.path().join("blocklist.bpf.c"), source).unwrap();
        let (folder, pins) = (self.folder.path().display(), &self.pins);
        let script = format!(
            "cd {folder}
             clang -O2 -g -Wall -Wextra -Werror -target bpf -I/usr/include/$(uname -m)-linux-gnu -c blocklist.bpf.c
             rm -f {pins}/blocklist {pins}/next {pins}/blocked
             bpftool prog load blocklist.bpf.o {pins}/blocklist pinmaps {pins}"
        );
        run(&lab.server, &script);
    }

    fn attach(&self, lab: &Lab) {
        let command = format!(
            "bpftool net attach xdpdrv pinned {}/blocklist dev eth0 overwrite",
            self.pins
        );
        run(&lab.server, &command);
    }

    fn flags(&self) -> String {
        format!("{XDP} --tail-call {}/next", self.pins)
    }

    fn is_slot_filled(&self, lab: &Lab) -> bool {
        let dump = lab.server.run(&format!(
            "bpftool --json map lookup pinned {}/next key 0 0 0 0",
            self.pins
        ));
        dump.is_ok_and(|dump| dump.contains("0x"))
    }
}

#[tokio::test]
async fn packets_come_through_the_operators_program_with_or_without_frags() {
    for section in ["SEC(\"xdp\")", "SEC(\"xdp.frags\")"] {
        let (lab, blocklist) = (lab(), Blocklist::new());
        blocklist.load(&lab, &EXAMPLE.replace("SEC(\"xdp\")", section));
        blocklist.attach(&lab);
        let program = lab.server.xdp_program().unwrap();
        let mut served = Served::new(lab, &blocklist.flags());
        let connection = served.perf(V4).await;
        served.expect_fast_path(&connection).await;
        // The log names the map through which packets arrive.
        served.await_log(&blocklist.pins).await;
        eventually("no fallback", || served.fallback("tail_call").is_none()).await;
        assert!(blocklist.is_slot_filled(&served.lab));

        let block = format!(
            "bpftool map update pinned {}/blocked key 10 77 0 2 value 1",
            blocklist.pins
        );
        served.run(&block);
        let dialling = served.client().dial(V4, &[ALPN]);
        tokio::time::timeout(Duration::from_millis(300), dialling)
            .await
            .unwrap_err();
        served.expect_fast_flow(V6).await;

        served.process.signal(Signal::TERM).unwrap();
        served.process.stop(Signal::INT).unwrap();
        assert_eq!(served.lab.server.xdp_program().unwrap(), program);
    }
}

#[tokio::test]
async fn a_stop_empties_the_slot_and_what_a_crash_leaves_there_drops_nothing() {
    let lab = lab();
    let blocklist = Blocklist::on(&lab);
    let mut served = Served::new(lab, &format!("{} --deny 10.77.0.2", blocklist.flags()));
    served.process.stop(Signal::KILL).unwrap();
    assert!(blocklist.is_slot_filled(&served.lab));
    let start = |flags: &str| {
        Process::serve(&mut served.quicpath(&format!("serve --perf {flags}"))).unwrap()
    };
    let plain = start(UDP);
    transfer(&served.perf(V4).await, 1000, 1000).await;
    drop(plain);

    let mut again = start(&blocklist.flags());
    let connection = served.perf(V4).await;
    served.expect_fast_path(&connection).await;
    connection.close(0u32.into(), b"");
    again.signal(Signal::TERM).unwrap();
    eventually("an empty slot", || !blocklist.is_slot_filled(&served.lab)).await;
    again.finish().unwrap();
    assert!(!fs::exists(format!("{}/next_quicpath_0_eth0", blocklist.pins)).unwrap());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_takeover_keeps_the_connections_and_the_fast_path_and_so_does_one_that_fails() {
    for user in ["", "--user nobody"] {
        let lab = lab();
        let blocklist = Blocklist::on(&lab);
        let (program, flags) = (
            lab.server.xdp_program().unwrap(),
            format!("{} {user}", blocklist.flags()),
        );
        let mut served = Served::new(lab, &flags);
        let old_connection = served.perf(V4).await;

        served.fail_a_takeover(&flags);
        if user.is_empty() {
            served.expect_fast_path(&old_connection).await;
        }

        let mut old = served.take_over(&flags);
        transfer(&old_connection, 100_000, 100_000).await;
        old_connection.close(0u32.into(), b"");
        old.finish().unwrap();
        served.expect_fast_flow(V4).await;
        assert_eq!(served.lab.server.xdp_program().unwrap(), program);
    }
}

#[tokio::test]
async fn it_tells_when_no_packet_arrives_that_way_and_follows_a_program_that_is_loaded_anew() {
    let (lab, blocklist) = (lab(), Blocklist::new());
    blocklist.load(&lab, EXAMPLE);
    let served = Served::new(lab, &blocklist.flags());
    assert_names(&served.await_fallback("tail_call").await, &["eth0"]);

    let connection = served.perf(V4).await;
    blocklist.attach(&served.lab);
    served.expect_fast_path(&connection).await;
    eventually("no fallback", || served.fallback("tail_call").is_none()).await;

    blocklist.load(&served.lab, &EXAMPLE.replace("&next, 0", "&next, 1"));
    blocklist.attach(&served.lab);
    let other = served
        .lab
        .server
        .xdp_program()
        .unwrap()
        .unwrap()
        .to_string();
    let blames_it = || {
        served
            .fallback("tail_call")
            .is_some_and(|it| it.contains(&other))
    };
    busy_until(|| transfer(&connection, 1000, 1000), blames_it).await;
    served.await_fallback("tail_call").await;

    blocklist.load(&served.lab, EXAMPLE);
    blocklist.attach(&served.lab);
    served.expect_fast_path(&connection).await;
}

#[tokio::test]
async fn a_wrong_map_or_slot_is_refused_and_nobodys_program_is_replaced() {
    let lab = lab();
    let blocklist = Blocklist::on(&lab);
    let (pins, served) = (&blocklist.pins, Served::new(lab, &blocklist.flags()));
    let refusal = |flags: String| {
        complaint(&mut served.quicpath(&format!("serve --listen [::]:443 {XDP} {flags}")))
    };
    for (map, flags, culprit) in [
        ("none", "", "/none\""),
        ("blocked", "", "/blocked\""),
        ("blocklist", "", "/blocklist\""),
        ("next", "--tail-call-slot 1", "slot 1"),
        // Another quicpath has the slot, and the queue.
        ("next", "", "queue"),
    ] {
        assert_names(
            &refusal(format!("--tail-call {pins}/{map} {flags}")),
            &[culprit],
        );
    }
    let second_nic =
        "ip link add eth1 type veth peer name eth2; ip link set eth1 up; ip link set eth2 up";
    served.run(second_nic);
    let elsewhere =
        format!("serve --listen [::]:443 --backend xdp --iface eth1 --tail-call {pins}/next");
    let message = complaint(&mut served.quicpath(&elsewhere));
    assert_names(&message, &["slot 0", "ID "]);
    served.expect_fast_flow(V4).await;

    let fill =
        format!("bpftool map update pinned {pins}/next key 0 0 0 0 value pinned {pins}/blocklist");
    served.run(&fill);
    let occupant = served.lab.server.xdp_program().unwrap().unwrap();
    assert_names(
        &refusal(format!("--tail-call {pins}/next")),
        &["slot 0", &format!("ID {occupant}")],
    );
}

#[test]
fn the_doctor_names_the_program_on_the_hook_and_points_to_the_tail_call() {
    let lab = lab();
    let blocklist = Blocklist::on(&lab);
    let alone = Doctor::ask(quicpath(&lab.server, ""), "");
    assert_names(
        &alone.says("xdp_program"),
        &["\"blocklist\"", "--tail-call"],
    );
    assert!(!alone.says("xdp_program").contains("quicpath stats"));
    assert_eq!(alone.verdict(), ("uring", false));
    let tail_call = format!("--tail-call {}/next", blocklist.pins);
    let shared = Doctor::ask(quicpath(&lab.server, ""), &tail_call);
    assert_eq!(shared.verdict(), ("xdp", false));
    assert!(!blocklist.is_slot_filled(&lab));
}

#[test]
fn the_doctor_knows_a_running_quicpath_on_the_hook() {
    let served = Served::new(lab(), XDP);
    let doctor = Doctor::ask(served.quicpath(""), "");
    assert_names(&doctor.says("xdp_program"), &["quicpath stats"]);
}
