//! The server and the doctor in containers, set up as the manual says.

use quicpath_lab::{Lab, Process, output};
use rustix::process::Signal;
use serde_json::Value;

use crate::{fallback::finding, support::*};

const IO_URING: [&str; 3] = ["io_uring_setup", "io_uring_enter", "io_uring_register"];
const UNPRIVILEGED: Options<'_> = Options {
    user: IMAGE_USER,
    capabilities: &[],
    denied: &IO_URING,
    quota: None,
    mark: Some(".dockerenv"),
    variable: "HOME=/",
};
const FOR_XDP: Options<'_> = Options {
    user: 0,
    capabilities: &[
        "BPF",
        "NET_ADMIN",
        "NET_RAW",
        "IPC_LOCK",
        "SETUID",
        "SETGID",
    ],
    ..UNPRIVILEGED
};

fn diagnose(lab: &Lab, options: Options<'_>, flags: &str) -> Value {
    let container = Container::new(&lab.server, options);
    let doctor = format!("doctor --iface eth0 --json {flags}");
    serde_json::from_str(&output(&mut container.quicpath(doctor.trim())).unwrap()).unwrap()
}

#[track_caller]
fn expect_advice(diagnosis: &Value, name: &str, advice: &str) {
    let found = finding(diagnosis, name);
    let remedy = found["remedy"].as_str().unwrap_or_default();
    assert!(remedy.contains(advice), "{found}");
}

#[track_caller]
fn expect_fallback(stats: &Value, kind: &str, cause: &str) {
    let is_it = |it: &Value| it["kind"] == kind && it["message"].to_string().contains(cause);
    assert!(
        stats["fallbacks"].as_array().unwrap().iter().any(is_it),
        "{stats}"
    );
}

/// The doctor must foresee the back end. Returns its findings, and the server's report.
async fn serve_a_file(options: Options<'_>, flags: &str, backend: &str) -> (Value, Value) {
    let lab = lab();
    let diagnosis = diagnose(&lab, options, "");
    assert_eq!(diagnosis["backend"], backend, "{diagnosis:#}");

    let (container, contents) = (
        Container::new(&lab.server, options),
        random_bytes(1_000_000),
    );
    container.put_file(&contents);
    let serve = format!("serve --iface eth0 --root /srv --drain-time 1s {flags}");
    let mut server = Process::serve(&mut container.quicpath(serve.trim())).unwrap();
    assert_eq!(server.ready_field("backend"), Some(backend));
    let http3 = Client::on(&lab.client).http3(V4).await;
    http3.expect_file(&contents).await;
    let stats = output(
        lab.server
            .command(built("quicpath"))
            .args(["stats", "--json"]),
    );
    let stats: Value = serde_json::from_str(&stats.unwrap()).unwrap();
    assert_eq!(stats["pid"], 1);
    if backend == "xdp" {
        expect_all_by_xdp(&lab.server, || http3.expect_file(&contents)).await;
    }

    assert!(server.stop(Signal::TERM).unwrap().success());
    expect_no_program(&lab).await;
    for fallback in stats["fallbacks"].as_array().unwrap() {
        assert!(
            server.log().contains(fallback["message"].as_str().unwrap()),
            "{fallback}"
        );
    }
    (diagnosis, stats)
}

#[tokio::test]
async fn with_capabilities_it_serves_on_af_xdp_as_the_images_user() {
    let (diagnosis, _) = serve_a_file(FOR_XDP, "--user quicpath", "xdp").await;
    let engine = finding(&diagnosis, "container")["detail"].to_string();
    assert!(engine.contains("Docker"), "{engine}");
    expect_advice(&diagnosis, "network", "--network host");
}

#[tokio::test]
async fn unprivileged_it_serves_on_plain_sockets_where_seccomp_denies_io_uring() {
    let (diagnosis, stats) = serve_a_file(UNPRIVILEGED, "", "udp").await;
    expect_fallback(&stats, "uring", "seccomp");
    expect_advice(&diagnosis, "capabilities", "--user 0 --cap-add BPF");
    expect_advice(&diagnosis, "memlock", "--cap-add IPC_LOCK");
    expect_advice(&diagnosis, "io_uring", "--security-opt seccomp=");
}

#[tokio::test]
async fn unprivileged_it_serves_on_io_uring_where_that_is_allowed() {
    // The locked memory of io_uring is counted for each user, over all processes.
    let options = Options {
        denied: &[],
        user: IMAGE_USER - 1,
        ..UNPRIVILEGED
    };
    serve_a_file(options, "--workers 1", "uring").await;
}

#[tokio::test]
async fn a_profile_that_denies_bpf_is_named_although_the_capabilities_are_there() {
    let options = Options {
        denied: &["bpf", "io_uring_setup"],
        mark: None,
        variable: "container=podman",
        ..FOR_XDP
    };
    let (diagnosis, stats) = serve_a_file(options, "--user quicpath", "udp").await;
    expect_fallback(&stats, "xdp", "seccomp");
    assert!(finding(&diagnosis, "capabilities")["remedy"].is_null());
    expect_advice(&diagnosis, "system_calls", "bpf");
    expect_advice(&diagnosis, "system_calls", "Podman");
}

#[tokio::test]
async fn a_cpu_quota_lowers_the_workers_and_a_pod_gets_its_own_advice() {
    let options = Options {
        quota: Some(100),
        variable: "KUBERNETES_SERVICE_HOST=192.0.2.1",
        ..UNPRIVILEGED
    };
    let (diagnosis, stats) = serve_a_file(options, "", "udp").await;
    assert_eq!(stats["workers"].as_array().unwrap().len(), 1);
    expect_advice(&diagnosis, "capabilities", "securityContext.capabilities");
    expect_advice(&diagnosis, "network", "hostNetwork: true");
    let too_many = diagnose(&lab(), options, "--workers 2");
    expect_advice(&too_many, "cpus", "quota");
}
