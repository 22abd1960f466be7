//! Where a back end cannot run, `auto` says why and takes the next, and `doctor` foresees it.

use std::{process::Command, thread};

use quicpath::{Backend, Builder, Datapath, Error, FallbackKind, Server};
use quicpath_app::perf::request;
use quicpath_lab::{Lab, Process, Profile, output};
use rustix::process::Signal;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use serde_json::Value;

use crate::{
    library::{bind, serve_perf, server_config},
    start_up::refusal,
    steering::download_while_the_port_changes,
    support::*,
};

/// One obstacle, and how it is to be reported.
struct Case<'a> {
    /// The back end that it rules out, which is also the fallback's kind, and the one that serves.
    backends: [&'a str; 2],
    /// The doctor's finding, unless only an attach can tell.
    finding: Option<&'a str>,
    /// The values and commands that the refusal must name.
    named: &'a [&'a str],
}

fn no_xdp<'a>(finding: Option<&'a str>, named: &'a [&'a str]) -> Case<'a> {
    Case {
        backends: ["xdp", "uring"],
        finding,
        named,
    }
}

/// The message of the fallback of this kind that the server on port 4433 has now.
pub(crate) fn fallback(lab: &Lab, kind: &str) -> Option<String> {
    let stats = output(as_root(lab)().args(["stats", "--listen", "4433", "--json"]));
    let stats: Value = serde_json::from_str(&stats.unwrap()).unwrap();
    let mut fallbacks = stats["fallbacks"].as_array().unwrap().iter();
    Some(
        fallbacks.find(|it| it["kind"] == kind)?["message"]
            .as_str()?
            .into(),
    )
}

pub(crate) fn finding<'a>(diagnosis: &'a Value, name: &str) -> &'a Value {
    let findings = diagnosis["findings"].as_array().unwrap();
    findings
        .iter()
        .find(|finding| finding["name"] == name)
        .expect(name)
}

fn diagnose(mut quicpath: Command) -> Value {
    serde_json::from_str(&output(quicpath.args(["doctor", "--iface", "eth0", "--json"])).unwrap())
        .unwrap()
}

async fn expect_refusal_and_fallback(lab: &Lab, quicpath: impl Fn() -> Command, case: Case<'_>) {
    let serve = |backend| {
        let mut command = quicpath();
        command
            .args("serve --iface eth0 --workers 1 --perf --backend".split(' '))
            .arg(backend);
        command
    };
    let expect_names =
        |text: &str| assert!(case.named.iter().all(|it| text.contains(it)), "{text}");
    let ([ruled_out, next], attached) = (case.backends, lab.server.xdp_program().unwrap());
    let refused = refusal(lab, &mut serve(ruled_out));
    expect_names(&refused);

    let mut server = Process::serve(&mut serve("auto")).unwrap();
    assert_eq!(
        server.ready_field("backend"),
        Some(next),
        "{}",
        server.log()
    );
    let connection = Client::on(&lab.client).perf(V4).await;
    soon(request(&connection, 100_000, 100_000)).await.unwrap();
    drop(connection);
    assert_eq!(lab.server.xdp_program().unwrap(), attached);
    let message = fallback(lab, ruled_out).unwrap();
    expect_names(&message);
    server.stop(Signal::TERM).unwrap();
    assert_eq!(
        server.log().matches(&message).count(),
        1,
        "{}",
        server.log()
    );

    if let Some(name) = case.finding {
        let diagnosis = diagnose(quicpath());
        assert_eq!(diagnosis["backend"], next);
        assert!(finding(&diagnosis, name)["remedy"].is_string());
        // The doctor names the server that has the hook, and a check passes beside one.
        if name != "xdp_program" {
            expect_names(&finding(&diagnosis, name).to_string());
            assert_eq!(refusal(lab, serve(ruled_out).arg("--check")), refused);
        }
    }
}

fn as_root(lab: &Lab) -> impl Fn() -> Command {
    || lab.server.command(built("quicpath"))
}

#[tokio::test]
async fn nobody_gets_io_uring_and_keeps_migrating_connections() {
    let served = Served::as_nobody(lab(), "--iface eth0 --workers 2", &[]);
    assert_eq!(served.process.ready_field("backend"), Some("uring"));
    download_while_the_port_changes(&served).await;
    assert!(served.total("strays_received") > 0 && served.total("uring_enters") > 0);

    let contents = served.put_file(10_000_000);
    served.expect_file_by_ngtcp2(V4.ip(), &contents);
    for kind in ["xdp", "socket_programs"] {
        let message = fallback(&served.lab, kind).expect(kind);
        assert!(message.contains("CAP_BPF"), "{message}");
        served.await_log(&message).await;
    }
}

/// For this thread, and all that it starts.
fn deny_system_call(number: libc::c_long) {
    let filter = SeccompFilter::new(
        [(number, vec![])].into(),
        SeccompAction::Allow,
        SeccompAction::Errno(libc::EPERM as u32),
        std::env::consts::ARCH.try_into().unwrap(),
    );
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
}

#[tokio::test]
async fn seccomp_denies_io_uring() {
    if passed_alone() {
        return;
    }
    let (lab, (_folder, program)) = (lab(), public_copy());
    deny_system_call(libc::SYS_io_uring_setup);
    let case = Case {
        backends: ["uring", "udp"],
        finding: Some("io_uring"),
        named: &["seccomp", "io_uring_setup"],
    };
    expect_refusal_and_fallback(&lab, || lab.server.command_with(&AS_NOBODY, &program), case).await;
}

/// The rings are made, and then the workers cannot enable them.
fn serve_with_failing_rings(datapath: Datapath) -> Result<Server, Error> {
    let serve = || {
        deny_system_call(libc::SYS_io_uring_register);
        datapath.serve(server_config(), serve_perf)
    };
    thread::spawn(serve).join().unwrap()
}

#[test]
fn a_ring_that_fails_after_the_bind_is_an_error_if_io_uring_was_named() {
    let lab = lab();
    let datapath = bind(&lab, Builder::new().backend(Backend::Uring).workers(2));
    let error = serve_with_failing_rings(datapath).unwrap_err();
    assert!(error.to_string().contains("io_uring_register"), "{error}");
}

#[tokio::test]
async fn a_ring_that_fails_after_the_bind_is_a_fallback_that_stats_show() {
    let lab = lab();
    let without_xdp = Builder::new().interface("lo").workers(2);
    let datapath = inside(&lab.server, || without_xdp.bind().unwrap());
    let monitor = datapath.monitor();
    assert_eq!(monitor.stats().unwrap().backend, Backend::Uring);
    let _server = serve_with_failing_rings(datapath).unwrap();
    let connection = Client::on(&lab.client).perf(V4).await;
    soon(request(&connection, 100_000, 100_000)).await.unwrap();
    assert_eq!(monitor.stats().unwrap().backend, Backend::Udp);
    let fallbacks = monitor.fallbacks();
    assert!(fallbacks.iter().any(|it| it.kind == FallbackKind::Uring));
}

#[tokio::test]
async fn root_is_only_root_of_a_user_namespace() {
    let (lab, (_folder, program)) = (lab(), public_copy());
    let rootless = || {
        let mut command = lab.server.command("unshare");
        command.args(["--user", "--map-root-user"]).arg(&program);
        command
    };
    let case = no_xdp(Some("capabilities"), &["user namespace", "rootless"]);
    expect_refusal_and_fallback(&lab, rootless, case).await;
}

#[tokio::test]
async fn the_mtu_is_9000_and_the_driver_has_no_jumbo_xdp() {
    let lab = lab();
    lab.server.run("ip link set eth0 mtu 9000").unwrap();
    let case = no_xdp(Some("mtu"), &["9000", "ip link set eth0 mtu 1500"]);
    expect_refusal_and_fallback(&lab, || posing_as(&lab, "ixgbe"), case).await;
}

/// The server's address moves to a bridge with a MAC address of its own.
pub(crate) fn add_bridge(lab: &Lab, bridge: &str, port: &str) {
    let script = format!("ip link add {bridge} address 02:00:00:00:00:99 type bridge; ip address flush dev {port}
        ip link set {port} master {bridge} up; ip address add 10.77.0.1/24 dev {bridge}; ip link set {bridge} up");
    lab.server.run(&script).unwrap();
    lab.server.await_carrier(bridge).unwrap();
    lab.client
        .run("ip neighbour flush dev eth0 nud all")
        .unwrap();
}

#[tokio::test]
async fn the_interface_is_a_bridge_without_ports() {
    let lab = lab();
    let script = "ip link set eth0 down name uplink; ip link set uplink up
        ip link add eth0 type bridge; ip link set eth0 up";
    lab.server.run(script).unwrap();
    lab.server.await_carrier("uplink").unwrap();
    let case = no_xdp(Some("xdp_features"), &["eth0", "port"]);
    expect_refusal_and_fallback(&lab, as_root(&lab), case).await;
}

#[tokio::test]
async fn another_xdp_program_is_attached() {
    let other = Served::new(lab(), &format!("{XDP} --listen [::]:443"));
    let id = other.lab.server.xdp_program().unwrap().unwrap();
    let named = [&*format!("bpftool prog show id {id}"), "--tail-call"];
    let case = no_xdp(Some("xdp_program"), &named);
    expect_refusal_and_fallback(&other.lab, as_root(&other.lab), case).await;
    let connection = other.client().perf((V4.ip(), 443).into()).await;
    other.expect_fast_path(&connection).await;
}

#[tokio::test]
async fn memlock_is_64_kib() {
    let (lab, (_folder, program)) = (lab(), public_copy());
    let limited = || {
        // The limit is shared by all of a user's processes, so this has a user to itself.
        let user = ["--reuid=65533", "--regid=65533", "--clear-groups"];
        let capabilities = [
            "--inh-caps=+bpf,+net_admin,+net_raw",
            "--ambient-caps=+bpf,+net_admin,+net_raw",
        ];
        let mut command = lab
            .server
            .command_with(&[&user[..], &capabilities].concat(), "prlimit");
        command.arg("--memlock=65536").arg(&program);
        command
    };
    let case = no_xdp(Some("memlock"), &["64 KiB", "ulimit -l"]);
    expect_refusal_and_fallback(&lab, limited, case).await;
}

#[tokio::test]
async fn the_driver_refuses_the_attach_and_its_remedy_works() {
    let lab = Lab::with_queues(Profile::Wire, 4, 4).unwrap();
    lab.server
        .run("ethtool -K eth0 gro off; ethtool -L eth0 rx 2")
        .unwrap();
    let remedy = "ethtool -L eth0 rx 4";
    let named = ["veth: XDP expects number of rx queues", remedy];
    expect_refusal_and_fallback(&lab, as_root(&lab), no_xdp(None, &named)).await;
    let channels = lab.server.run("ethtool -l eth0").unwrap();
    assert!(channels.contains("RX:\t\t2"), "{channels}");
    lab.server.run(remedy).unwrap();
    let served = Served::new(lab, "--iface eth0");
    assert_eq!(served.process.ready_field("backend"), Some("xdp"));
}

#[tokio::test]
async fn the_doctor_covers_everything_and_disturbs_no_server() {
    let lab = Lab::with_queues(Profile::Wire, 2, 8).unwrap();
    let healthy = diagnose(as_root(&lab)());
    assert_eq!(
        (&healthy["backend"], &healthy["zero_copy"]),
        (&"xdp".into(), &false.into())
    );
    for (name, detail) in [
        ("kernel", lab.server.run("uname -r").unwrap().trim()),
        ("capabilities", ""),
        ("driver", "veth"),
        ("xdp_features", ""),
        ("xdp_program", ""),
        ("queues", "2 of 8"),
        ("mtu", "1500"),
        ("memlock", ""),
        ("udp_flow_hashing", ""),
        ("socket_buffers", ""),
        ("io_uring", ""),
    ] {
        let found = finding(&healthy, name);
        assert!(
            found["detail"].as_str().unwrap().starts_with(detail) && found["remedy"].is_null(),
            "{found}"
        );
    }

    let served = Served::new(lab, XDP);
    let connection = served.client().perf(V4).await;
    let state = || {
        served
            .lab
            .server
            .run("ip -d link; ethtool -k eth0; ethtool -l eth0")
            .unwrap()
    };
    let before = state();
    let text = output(as_root(&served.lab)().args(["doctor", "--iface", "eth0"])).unwrap();
    assert!(
        text.contains("ok  xdp_program") && text.contains("backend=xdp"),
        "{text}"
    );
    assert_eq!(state(), before);
    served.expect_fast_path(&connection).await;
}
