//! `quicpath doctor` and `serve --check` foresee what a start does.

use std::{fs, net::UdpSocket, process::Command, time::Duration};

use quicpath_lab::{Lab, Process, Quicpath, output};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{changes::add_cable, support::*};

fn diagnose(mut quicpath: Command, flags: &str) -> Value {
    quicpath.args(["doctor", "--json"]);
    serde_json::from_str(&output(quicpath.args(flags.split_whitespace())).unwrap()).unwrap()
}

fn two_nics() -> Lab {
    let lab = lab();
    add_cable(&lab);
    lab
}

fn names_of_nics(diagnosis: &Value, taken: bool) -> Vec<&str> {
    let nics = diagnosis["nics"].as_array().unwrap().iter();
    let nics = nics.filter(|it| it["taken"] == taken);
    nics.map(|it| it["name"].as_str().unwrap()).collect()
}

fn hook_finding(diagnosis: &Value) -> &Value {
    crate::fallback::finding(diagnosis, "xdp_program")
}

/// Holds the plan to a real start with the same flags, and returns it.
fn expect_true_plan(lab: &Lab, quicpath: impl Fn() -> Command, flags: &str) -> Value {
    let programs = || ["eth0", "eth2"].map(|it| (it, lab.server.link(it).unwrap()["xdp"].take()));
    let (before, plan) = (programs(), diagnose(quicpath(), flags));
    assert_eq!(programs(), before);
    let mut serve = quicpath();
    serve.arg("serve").args(flags.split_whitespace());
    if plan["refusal"].is_string() {
        complaint(&mut serve);
        return plan;
    }
    let mut server = Process::serve(&mut serve).unwrap();
    let context = format!("{flags}: {plan:#}");
    assert_eq!(
        server.ready_field("backend"),
        plan["backend"].as_str(),
        "{context}"
    );
    let changed = programs().into_iter().filter(|it| !before.contains(it));
    let mut taken = names_of_nics(&plan, true);
    taken.sort_unstable();
    assert_eq!(Vec::from_iter(changed.map(|it| it.0)), taken, "{context}");
    server.stop(Signal::TERM).unwrap();
    plan
}

#[test]
fn the_plan_for_two_nics_is_what_a_start_does() {
    let (lab, folder) = (two_nics(), tempfile::tempdir().unwrap());
    run(&lab.server, "ip address add 192.0.2.1 dev lo");
    let config = folder.path().join("a.toml");
    fs::write(&config, "iface = ['eth2', 'eth0']\nperf = true").unwrap();
    let from_file = format!("--config {}", config.display());
    for (flags, backend, taken, left_out) in [
        ("", "xdp", &["eth0", "eth2"][..], &[][..]),
        ("--listen 192.0.2.1:443", "xdp", &["eth0", "eth2"], &[]),
        ("--listen 10.77.2.1:443", "xdp", &["eth2"], &[]),
        ("--listen 127.0.0.1:443", "uring", &[], &[]),
        ("--iface eth2", "xdp", &["eth2"], &["eth0"]),
        (
            "--iface eth0 --listen 10.77.2.1:443",
            "udp",
            &["eth0"],
            &["eth2"],
        ),
        (&from_file, "xdp", &["eth2", "eth0"], &[]),
        (&format!("{from_file} --backend udp"), "udp", &[], &[]),
        (URING, "uring", &[], &[]),
    ] {
        let plan = expect_true_plan(&lab, || quicpath(&lab.server, ""), flags);
        assert!(plan["refusal"].is_null(), "{plan:#}");
        assert_eq!(plan["backend"], backend, "{flags}");
        assert_eq!(names_of_nics(&plan, true), taken, "{flags}");
        assert_eq!(names_of_nics(&plan, false), left_out, "{flags}");
    }
    let text = output(&mut quicpath(&lab.server, "doctor --iface eth2")).unwrap();
    assert_names(&text, &["`--iface eth2 --iface eth0`", "backend=xdp"]);
}

#[test]
fn a_nic_that_cannot_have_xdp_stops_only_a_start_that_needs_it() {
    let lab = two_nics();
    run(&lab.server, "ip link set eth0 mtu 9000");
    let plan = |flags: &str| expect_true_plan(&lab, || posing_as(&lab, "ixgbe"), flags);
    let both = "--listen 10.77.0.1:4433 --listen 10.77.2.1:4433";
    let insisting = format!("{both} --backend xdp");
    for flags in [both, &insisting, "--iface eth0 --iface eth2"] {
        let plan = plan(flags);
        assert_eq!(names_of_nics(&plan, true), ["eth2"]);
        assert!(plan["nics"][1]["interruption"].is_string(), "{plan:#}");
        let findings = plan["findings"].as_array().unwrap().iter();
        let mtus = findings.filter(|it| it["name"] == "mtu");
        let mtus = Vec::from_iter(mtus.map(|it| json!([it["nic"], it["remedy"].is_string()])));
        assert_eq!(mtus, [json!(["eth0", true]), json!(["eth2", false])]);
    }
    let _other = inside(&lab.server, || UdpSocket::bind("0.0.0.0:443").unwrap());
    for (flags, cause) in [
        ("--listen 443", "in use"),
        ("--metrics 192.0.2.1:9100", "192.0.2.1"),
        ("--backend xdp --iface eth0 --iface eth2", "9000"),
        ("--root /missing", "/missing"),
    ] {
        assert_names(plan(flags)["refusal"].as_str().unwrap(), &[cause]);
    }
    assert_eq!(plan("--iface eth0")["backend"], "uring");
    // Its link would reset, and no default route says that clients use it.
    assert!(names_of_nics(&plan(""), false).contains(&"eth2"));
    let mut doctor = posing_as(&lab, "ixgbe");
    let text = output(doctor.arg("doctor").args(both.split(' '))).unwrap();
    assert_names(&text, &["eth2: 1500"]);
}

#[test]
fn the_service_user_is_told_of_the_running_server() {
    let (_folder, program) = public_copy();
    let served = Served::new(two_nics(), "--iface eth0 --user nobody");
    let (lab, pid) = (&served.lab, served.process.id());
    let as_its_user = || lab.server.command_with(&AS_NOBODY, &program);

    let own = diagnose(as_its_user(), "--iface eth0 --user nobody");
    assert!(hook_finding(&own)["remedy"].is_null(), "{own:#}");
    assert_eq!(own["running"]["pid"], pid);
    let as_root = diagnose(served.quicpath(""), "--iface eth0");
    assert_eq!(names_of_nics(&as_root, true), ["eth0"]);

    let other = diagnose(as_its_user(), "--listen 4434");
    let hook = hook_finding(&other).to_string();
    assert_names(&hook, &[&pid.to_string(), "[::]:4433", "--config"]);
    assert!(other["running"].is_null() && !hook.contains("bpftool"));
    let second = expect_true_plan(lab, || served.quicpath(""), "--listen 4434");
    assert_eq!(names_of_nics(&second, true), ["eth2"]);
    let stats = Quicpath::on(&lab.server, &program).stats().unwrap();
    assert_eq!(stats.0["nics"], json!(["eth0"]));
}

#[test]
fn a_check_passes_and_warns_where_there_will_be_no_af_xdp() {
    let (served, (_folder, program)) = (Served::new(lab(), ""), public_copy());
    for (user, flags, cause) in [
        (&AS_NOBODY[..], "", Some("CAP_BPF")),
        (&AS_NOBODY, UDP, None),
        (&[], "--takeover", None),
        (&[], "--listen 127.0.0.1:443", Some("loopback")),
        (&[], "--listen 443", Some("[::]:4433")),
    ] {
        let mut check = served.lab.server.command_with(user, &program);
        check
            .args(["serve", "--check"])
            .args(flags.split_whitespace());
        let checked = check.output().unwrap();
        let said = String::from_utf8(checked.stderr).unwrap();
        assert!(
            checked.status.success() && checked.stdout == b"ok\n",
            "{said}"
        );
        assert_eq!(said.contains("AF_XDP"), cause.is_some(), "{flags}: {said}");
        assert_names(&said, cause.as_slice());
    }
}

/// Whether a first datagram from the client arrives. The wait for one that must is long.
fn arrives(lab: &Lab, is_expected: bool) -> bool {
    let server = inside(&lab.server, || UdpSocket::bind(V4).unwrap());
    let client = inside(&lab.client, || UdpSocket::bind("0.0.0.0:0").unwrap());
    client.send_to(&[0], V4).unwrap();
    let wait = if is_expected {
        PATIENCE
    } else {
        Duration::from_millis(20)
    };
    server.set_read_timeout(Some(wait)).unwrap();
    server.recv(&mut [0]).is_ok()
}

#[test]
fn the_firewall_is_called_open_or_closed_only_where_packets_agree() {
    let lab = lab();
    let states = |quicpath, flags| {
        let ports = diagnose(quicpath, flags)["firewall"].take();
        let ports = ports.as_array().unwrap().iter();
        Vec::from_iter(ports.map(|it| it["state"].as_str().unwrap().to_owned())).join(" ")
    };
    let nft = |policy: &str, rules: &str| {
        format!(
            "nft 'table inet f {{ set ports {{ type inet_service; elements = {{ 53, 4433 }}; }}
                chain web {{ udp dport 4000-5000 accept; }}; chain none {{ tcp dport 4433 accept; }}
                chain in {{ type filter hook input priority 0; policy {policy}; iif lo accept
                    ct state vmap {{ established : accept, invalid : drop }}; meta l4proto ipv6-icmp accept
                    {rules} }}; }}'"
        )
    };
    let closed = nft("drop", "udp dport 443 accept; jump none;");
    let second_chain = "nft 'table ip g { chain in { type filter hook input priority 5; udp dport 4433 drop; }; }'";
    let redirect = "nft 'table ip n { chain in { type nat hook prerouting priority 0; udp dport 4433 redirect to 443; }; }'";
    for (script, expected) in [
        ("true".into(), "open"),
        (closed.clone(), "closed"),
        (nft("accept", "counter reject;"), "closed"),
        (nft("accept", "udp dport != { 53, 443 } drop;"), "closed"),
        (nft("drop", "udp dport @ports counter accept;"), "open"),
        (nft("drop", "jump none; ct state new goto web;"), "open"),
        (nft("drop", "meta nfproto ipv4 jump web;"), "open closed"),
        (
            nft("drop", "ip saddr 10.0.0.0/8 jump web;"),
            "unknown closed",
        ),
        (
            nft("accept", "meta l4proto vmap { tcp : accept, * : drop };"),
            "unknown",
        ),
        (nft("drop", "iifname eth0 accept;"), "unknown"),
        (nft("drop", "limit rate 5/second accept;"), "unknown"),
        (
            format!("{}; {second_chain}", nft("drop", "jump web;")),
            "closed open",
        ),
        (
            format!("{closed}; nft 'add table inet f {{ flags dormant; }}'"),
            "unknown",
        ),
        (redirect.into(), "unknown open"),
        (
            "iptables-nft -A INPUT -p udp -j REJECT".into(),
            "closed open",
        ),
    ] {
        run(&lab.server, &format!("nft flush ruleset; {script}"));
        assert_eq!(states(quicpath(&lab.server, ""), UDP), expected, "{script}");
        if !expected.starts_with("unknown") {
            let is_open = expected.starts_with("open");
            assert_eq!(arrives(&lab, is_open), is_open, "{script}");
        }
    }

    let (_folder, program) = public_copy();
    let unprivileged = lab.server.command_with(&AS_NOBODY, program);
    assert_eq!(states(unprivileged, UDP), "unknown");

    run(&lab.server, &format!("nft flush ruleset; {closed}"));
    let remedy = diagnose(quicpath(&lab.server, ""), UDP)["firewall"][0]["remedy"].take();
    run(
        &lab.server,
        remedy.as_str().unwrap().split('`').nth(1).unwrap(),
    );
    assert!(arrives(&lab, true));
}
