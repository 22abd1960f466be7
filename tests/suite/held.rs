//! `quicpath hold`: a NIC that stays attached from one server to the next.

use quicpath_lab::{Lab, Process, output};
use rustix::process::Signal;

use crate::support::*;

const HOLD: &str = "hold --iface eth0";
const RELEASE: &str = "release --iface eth0";
const SECOND_SERVER: &str = "serve --listen [::]:443 --iface eth0";

fn held_lab(flags: &str) -> (Lab, Mounts) {
    let (lab, mounts) = (lab(), Mounts::new());
    mounts.run(&lab.server, &format!("{HOLD} {flags}"));
    (lab, mounts)
}

fn serve(lab: Lab, mounts: &Mounts, flags: &str) -> Served {
    Served::launched(lab, flags, |lab, _| mounts.quicpath(&lab.server, ""))
}

fn is_attached(lab: &Lab) -> bool {
    lab.server.xdp_program().unwrap().is_some()
}

#[tokio::test]
async fn each_server_uses_the_same_link_and_leaves_it_passing_everything() {
    let ((mut lab, mounts), (_folder, program)) = (held_lab("--user nobody"), public_copy());
    // As a unit with `ProtectSystem=strict` sees it.
    let mut remount = mounts.command(&lab.server, &[], "mount");
    output(remount.args(["-o", "remount,bind,ro", "/run/quicpath-held"])).unwrap();
    let mut links = Vec::new();
    for (user, flags, signal) in [
        (&[][..], "", Signal::KILL),
        (&AS_SERVICE, "--user nobody", Signal::KILL),
        (&AS_SERVICE, "--user nobody", Signal::INT),
        (&[], "--user daemon", Signal::INT),
    ] {
        let launch = |lab: &Lab, _: &_| mounts.command(&lab.server, user, &program);
        let mut served = Served::launched(lab, &format!("{XDP} {flags}"), launch);
        let connection = served.perf(V4).await;
        served.expect_fast_path(&connection).await;
        links.extend(served.descriptor_info("link_id:"));
        let maps = served.descriptor_info("map_id:");
        if signal == Signal::INT {
            // The second signal ends the drain.
            served.process.signal(Signal::TERM).unwrap();
        }
        served.process.stop(signal).unwrap();

        assert!(is_attached(&served.lab));
        // The flow had a lease, and a plain socket gets its packets now.
        let mut plain = Raw::plain(&served.lab.server, "10.77.0.1:4433");
        connection.close(0u32.into(), b"");
        plain.receive().await;
        let exists = |id: &&String| served.lab.server.run(&format!("bpftool map show id {id}"));
        eventually("only the empty array to be left of its maps", || {
            maps.iter().filter(|id| exists(id).is_ok()).count() == 1
        })
        .await;
        lab = served.lab;
    }
    assert_eq!(links, [links[0].as_str(); 4]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn only_a_takeover_gets_the_link_from_a_running_server() {
    let ((lab, mounts), flags) = (held_lab(""), format!("{XDP} --user nobody"));
    let mut served = serve(lab, &mounts, &flags);
    let host = served.lab.server.clone();
    let (link, program) = (
        served.descriptor_info("link_id:"),
        host.xdp_program().unwrap(),
    );
    served.fail_a_takeover(&flags);
    eventually("the old program", || host.xdp_program().unwrap() == program).await;

    let successor = Process::serve(&mut served.successor(mounts.quicpath(&host, ""), &flags));
    let mut old = std::mem::replace(&mut served.process, successor.unwrap());
    old.finish().unwrap();
    assert_eq!(served.descriptor_info("link_id:"), link);

    let program = host.xdp_program().unwrap();
    let doctor = Doctor::ask(mounts.quicpath(&host, ""), "");
    assert_names(&doctor.says("xdp_program"), &["quicpath stats"]);
    let second = Process::serve(&mut mounts.quicpath(&host, SECOND_SERVER)).unwrap();
    assert_eq!(second.ready_field("backend"), Some("uring"));
    mounts.run(&host, HOLD);
    assert_eq!(host.xdp_program().unwrap(), program);
    drop(second);
    served.expect_fast_flow(V4).await;
}

#[tokio::test]
async fn a_server_that_waits_gets_the_link_when_its_user_ends() {
    let (lab, mounts) = held_lab("");
    let mut first = Process::serve(&mut mounts.quicpath(&lab.server, SECOND_SERVER)).unwrap();
    let served = serve(lab, &mounts, "--iface eth0");
    assert_eq!(served.process.ready_field("backend"), Some("uring"));
    first.stop(Signal::KILL).unwrap();
    served.expect_fast_flow(V4).await;
}

#[tokio::test]
async fn a_release_detaches_at_once_or_when_the_server_ends() {
    let (lab, mounts) = held_lab("");
    let doctor = Doctor::ask(mounts.quicpath(&lab.server, ""), "");
    assert_eq!(doctor.verdict(), ("xdp", false));
    for _ in 0..2 {
        mounts.run(&lab.server, RELEASE);
        assert!(!is_attached(&lab));
    }

    mounts.run(&lab.server, HOLD);
    let mut served = serve(lab, &mounts, XDP);
    mounts.run(&served.lab.server, RELEASE);
    let refusal = complaint(&mut mounts.quicpath(&served.lab.server, HOLD));
    assert_names(&refusal, &["eth0"]);
    served.expect_fast_flow(V4).await;
    served.process.stop(Signal::KILL).unwrap();
    expect_no_program(&served.lab).await;
}

#[test]
fn another_user_can_neither_use_nor_lock_nor_release_it() {
    let ((lab, mounts), (_folder, program)) = (held_lab("--user daemon"), public_copy());
    let idle = lab.server.xdp_program().unwrap();
    for (args, remedy) in [
        ("serve --backend xdp --iface eth0", "--user 65534"),
        (RELEASE, "sudo"),
        (HOLD, "sudo"),
    ] {
        let mut command = mounts.command(&lab.server, &AS_SERVICE, &program);
        assert_names(&complaint(command.args(args.split(' '))), &[remedy]);
    }
    let script = "cd /run/quicpath-held; for it in net*; do
        flock -n $it true || bpftool link detach pinned $it || mv $it moved || echo refused; done";
    let said = output(
        mounts
            .command(&lab.server, &AS_NOBODY, "sh")
            .args(["-c", script]),
    );
    assert_eq!(said.unwrap(), "refused\nrefused\n");
    assert_eq!(lab.server.xdp_program().unwrap(), idle);
}

#[tokio::test]
async fn a_nic_of_the_same_name_and_index_in_another_namespace_is_another_nic() {
    let ((first, mounts), second) = (held_lab(""), lab());
    let index = |lab: &Lab| lab.server.link("eth0").unwrap()["ifindex"].take();
    assert_eq!(index(&first), index(&second));
    let idle = first.server.xdp_program().unwrap();
    mounts.run(&second.server, RELEASE);
    mounts.run(&second.server, HOLD);
    let served = serve(second, &mounts, XDP);
    served.expect_fast_flow(V4).await;
    mounts.run(&served.lab.server, RELEASE);
    assert_eq!(first.server.xdp_program().unwrap(), idle);
}

#[test]
fn a_device_that_is_made_anew_is_not_held_and_its_old_pin_goes() {
    let (lab, mounts) = held_lab("");
    let pins = || {
        output(
            mounts
                .command(&lab.server, &[], "ls")
                .arg("/run/quicpath-held"),
        )
        .unwrap()
    };
    let before = pins();
    run(
        &lab.server,
        "ip link delete eth0; ip link add eth0 type veth peer name eth1",
    );
    mounts.run(&lab.server, HOLD);
    assert!(is_attached(&lab));
    assert_ne!(pins(), before);
    assert_eq!(pins().lines().count(), before.lines().count());
}

#[test]
fn a_start_interrupts_nothing_unless_the_driver_minds_a_swap_too() {
    let (lab, mounts) = held_lab("");
    for (driver, does) in [("ixgbe", false), ("bnxt_en", true)] {
        let (posing, mut command) = (posing_as(&lab, driver), mounts.quicpath(&lab.server, ""));
        command.envs(posing.get_envs().map(|(name, it)| (name, it.unwrap())));
        let said = Doctor::ask(command, "").says("interruptions");
        assert_eq!(!said.starts_with("none"), does, "{driver}: {said}");
    }
}

#[test]
fn it_refuses_where_its_mount_would_end_with_it() {
    let lab = lab();
    let mut command = lab.server.command("unshare");
    let script = format!("mount -t tmpfs run /run; exec \"$0\" {HOLD}");
    command.args(["--mount", "sh", "-ec", &script]);
    assert_names(&complaint(command.arg(built("quicpath"))), &["nsenter"]);
    assert!(!is_attached(&lab));
}

#[test]
fn a_folder_that_a_refused_hold_has_left_is_no_hold() {
    let (served, mounts) = (Served::new(lab(), XDP), Mounts::new());
    let (host, (_folder, program)) = (&served.lab.server, public_copy());
    output(
        mounts
            .command(host, &[], "mkdir")
            .args(["-m700", "/run/quicpath-held"]),
    )
    .unwrap();
    let mut doctor = mounts.command(host, &AS_SERVICE, program);
    let said = output(doctor.args(["doctor", "--listen", "4434"])).unwrap();
    assert!(!said.contains("quicpath hold"), "{said}");
}
