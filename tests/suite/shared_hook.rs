//! quicpath behind the operator's own XDP program, which is the example in `ebpf/examples`.

use std::{fs, mem, process::Command, time::Duration};

use quicpath_app::perf::{ALPN, request};
use quicpath_lab::{Lab, Process, output};
use rustix::process::Signal;
use tempfile::TempDir;

use crate::support::*;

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
        lab.server.run(&script).unwrap();
    }

    fn attach(&self, lab: &Lab) {
        let command = format!(
            "bpftool net attach xdpdrv pinned {}/blocklist dev eth0 overwrite",
            self.pins
        );
        lab.server.run(&command).unwrap();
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

fn fallbacks(served: &Served) -> String {
    served.stats()["fallbacks"].to_string()
}

#[tokio::test]
async fn packets_come_through_the_operators_program_with_or_without_frags() {
    for section in ["SEC(\"xdp\")", "SEC(\"xdp.frags\")"] {
        let (lab, blocklist) = (lab(), Blocklist::new());
        blocklist.load(&lab, &EXAMPLE.replace("SEC(\"xdp\")", section));
        blocklist.attach(&lab);
        let program = lab.server.xdp_program().unwrap();
        let mut served = Served::new(lab, &blocklist.flags());
        let connection = served.client().perf(V4).await;
        served.expect_fast_path(&connection).await;
        served.await_log("packets arrive by the tail call").await;
        assert!(blocklist.is_slot_filled(&served.lab));

        let block = format!(
            "bpftool map update pinned {}/blocked key 10 77 0 2 value 1",
            blocklist.pins
        );
        served.lab.server.run(&block).unwrap();
        let dialling = served.client().dial(V4, &[ALPN]);
        tokio::time::timeout(Duration::from_millis(300), dialling)
            .await
            .unwrap_err();
        served
            .expect_fast_path(&served.client().perf(V6).await)
            .await;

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
    soon(request(&served.client().perf(V4).await, 1000, 1000))
        .await
        .unwrap();
    drop(plain);

    let mut again = start(&blocklist.flags());
    let connection = served.client().perf(V4).await;
    served.expect_fast_path(&connection).await;
    connection.close(0u32.into(), b"");
    again.signal(Signal::TERM).unwrap();
    eventually("an empty slot", || !blocklist.is_slot_filled(&served.lab)).await;
    assert!(again.wait().unwrap().success());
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
        let old_connection = served.client().perf(V4).await;

        // It fails after it has put its own program into the slot.
        let socket = served.root().join("socket");
        std::os::unix::net::UnixDatagram::bind(&socket).unwrap();
        let failing = format!("{flags} --capture {}", socket.display());
        assert!(
            complaint(&mut served.successor(served.quicpath(""), &failing)).contains("capture")
        );
        if user.is_empty() {
            served.expect_fast_path(&old_connection).await;
        }

        let new = Process::serve(&mut served.successor(served.quicpath(""), &flags)).unwrap();
        let mut old = mem::replace(&mut served.process, new);
        soon(request(&old_connection, 100_000, 100_000))
            .await
            .unwrap();
        old_connection.close(0u32.into(), b"");
        assert!(old.wait().unwrap().success());
        served
            .expect_fast_path(&served.client().perf(V4).await)
            .await;
        assert_eq!(served.lab.server.xdp_program().unwrap(), program);
    }
}

#[tokio::test]
async fn it_tells_when_no_packet_arrives_that_way_and_follows_a_program_that_is_loaded_anew() {
    let (lab, blocklist) = (lab(), Blocklist::new());
    blocklist.load(&lab, EXAMPLE);
    let served = Served::new(lab, &blocklist.flags());
    served.await_log("eth0 has no XDP program").await;
    assert!(fallbacks(&served).contains("tail_call"));

    let connection = served.client().perf(V4).await;
    blocklist.attach(&served.lab);
    served.expect_fast_path(&connection).await;
    eventually("no fallback", || !fallbacks(&served).contains("tail_call")).await;

    blocklist.load(&served.lab, &EXAMPLE.replace("&next, 0", "&next, 1"));
    blocklist.attach(&served.lab);
    soon(async {
        while !served.process.log().contains("has not called ours") {
            request(&connection, 1000, 1000).await.unwrap();
        }
    })
    .await;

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
    for (flags, remedy) in [
        (
            format!("--tail-call {pins}/none"),
            "load your XDP program first",
        ),
        (
            format!("--tail-call {pins}/blocked"),
            "is not a program array",
        ),
        (format!("--tail-call {pins}/blocklist"), "/blocklist\""),
        (
            format!("--tail-call {pins}/next --tail-call-slot 1"),
            "choose one below 1",
        ),
        // Another quicpath has the slot, and the queue.
        (format!("--tail-call {pins}/next"), "queue"),
    ] {
        let message = refusal(flags);
        assert!(message.contains(remedy), "{message}");
    }
    let second_nic =
        "ip link add eth1 type veth peer name eth2; ip link set eth1 up; ip link set eth2 up";
    served.lab.server.run(second_nic).unwrap();
    let elsewhere =
        format!("serve --listen [::]:443 --backend xdp --iface eth1 --tail-call {pins}/next");
    let message = complaint(&mut served.quicpath(&elsewhere));
    assert!(message.contains("holds another program"), "{message}");
    served
        .expect_fast_path(&served.client().perf(V4).await)
        .await;

    let fill =
        format!("bpftool map update pinned {pins}/next key 0 0 0 0 value pinned {pins}/blocklist");
    served.lab.server.run(&fill).unwrap();
    assert!(refusal(format!("--tail-call {pins}/next")).contains("holds another program"));
}

#[test]
fn the_doctor_names_the_program_on_the_hook_and_points_to_the_tail_call() {
    let lab = lab();
    let blocklist = Blocklist::on(&lab);
    let doctor = |flags: &[&str]| {
        let mut command = lab.server.command(built("quicpath"));
        output(command.args(["doctor", "--iface", "eth0"]).args(flags)).unwrap()
    };
    let alone = doctor(&[]);
    assert!(
        alone.contains("named \"blocklist\"") && alone.contains("--tail-call"),
        "{alone}"
    );
    assert!(alone.contains("backend=uring"), "{alone}");
    assert!(!alone.contains("a running quicpath"), "{alone}");
    let shared = doctor(&["--tail-call", &format!("{}/next", blocklist.pins)]);
    assert!(shared.contains("backend=xdp, in copy mode"), "{shared}");
    assert!(!blocklist.is_slot_filled(&lab));
}

#[test]
fn the_doctor_knows_a_running_quicpath_on_the_hook() {
    let served = Served::new(lab(), XDP);
    let mut command = served.lab.server.command(built("quicpath"));
    let said = output(command.args(["doctor", "--iface", "eth0"])).unwrap();
    assert!(
        said.contains("a running quicpath, and `quicpath stats`"),
        "{said}"
    );
}
