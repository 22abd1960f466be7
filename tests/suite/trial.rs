//! `quicpath trial`. No figure is judged here: the unit tests of its report do that.

use std::{
    io::{ErrorKind, Read, Write},
    net::{IpAddr, SocketAddr, TcpStream, UdpSocket},
    process::{Command, Stdio},
    time::Duration,
};

use quicpath_lab::{
    CLIENT_V4, CLIENT_V6, Host, Lab, Process, Profile, SERVER_V4, SERVER_V6, output,
};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;

const PORT: u16 = 4440;
const BRIEFLY: &str = "--pairs 2 --run-time 10ms";

fn quicpath(host: &Host, words: &str) -> Command {
    let mut command = host.command(built("quicpath"));
    command.args(words.split_whitespace());
    command
}

pub(crate) fn offer(mut quicpath: Command, flags: &str) -> Process {
    Process::serve((quicpath.args(["trial", "serve"])).args(flags.split_whitespace())).unwrap()
}

fn offer_in(lab: &Lab, flags: &str) -> Process {
    offer(quicpath(&lab.server, ""), flags)
}

pub(crate) fn drive(lab: &Lab, server: &Process, flags: &str) -> Command {
    quicpath(&lab.client, &drive_words(server, flags))
}

fn drive_words(server: &Process, flags: &str) -> String {
    let token = server.ready_field("token").unwrap();
    format!("trial drive {SERVER_V4} --token {token} {BRIEFLY} {flags}")
}

fn report(command: &mut Command) -> Value {
    serde_json::from_str(&output(command.arg("--json")).unwrap()).unwrap()
}

pub(crate) fn mode<'a>(report: &'a Value, name: &str) -> &'a Value {
    let mut modes = report["modes"].as_array().unwrap().iter();
    modes.find(|mode| mode["mode"] == name).unwrap()
}

/// All that a trial might change.
pub(crate) fn interface_settings(host: &Host) -> String {
    let script =
        "ip -oneline link show eth0; ip -brief address show eth0; ethtool -k eth0; ethtool -l eth0";
    host.run(script).unwrap()
}

/// A client that speaks the control protocol itself, and so can stop at any point.
struct Control {
    stream: TcpStream,
    welcome: Value,
}

impl Control {
    fn open(lab: &Lab, server: &Process, ip: impl Into<IpAddr>) -> Self {
        let mut control = Self {
            stream: connect(lab, ip),
            welcome: Value::Null,
        };
        let token = hex::decode(server.ready_field("token").unwrap()).unwrap();
        control.stream.write_all(&token).unwrap();
        assert_eq!(control.receive(), 2);
        assert_eq!(control.receive()["Ok"], json!([PORT, PORT + 1, PORT + 2]));
        control.send(b"true");
        control.welcome = control.receive()["Ok"].take();
        control
    }

    fn send(&mut self, bytes: &[u8]) {
        let len = u16::try_from(bytes.len()).unwrap().to_be_bytes();
        self.stream.write_all(&[&len, bytes].concat()).unwrap();
    }

    fn receive(&mut self) -> Value {
        let mut len = [0; 2];
        self.stream.read_exact(&mut len).unwrap();
        let mut json = vec![0; u16::from_be_bytes(len).into()];
        self.stream.read_exact(&mut json).unwrap();
        serde_json::from_slice(&json).unwrap()
    }

    fn ask(&mut self, request: Value) -> Value {
        self.send(request.to_string().as_bytes());
        self.receive()
    }

    fn start(&mut self, mode: &str) {
        assert_eq!(self.ask(json!({"start": mode})), json!({"Ok": PORT + 1}));
    }

    fn refusal(&mut self, request: Value) -> String {
        self.ask(request)["Err"].as_str().unwrap().into()
    }
}

fn connect(lab: &Lab, ip: impl Into<IpAddr>) -> TcpStream {
    let _there = lab.client.enter().unwrap();
    let stream = TcpStream::connect((ip.into(), PORT)).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

#[test]
fn between_two_hosts_it_measures_every_mode_and_load_and_leaves_no_trace() {
    let lab = Lab::with_queues(Profile::Wire, 2, 2).unwrap();
    let settings = interface_settings(&lab.server);
    let mut server = offer_in(&lab, "--iface eth0 --workers 2");
    let loads = ["rpc", "echo", "download", "upload", "latency"];
    // Another boot ID makes the client take itself for a second host.
    let boot_id = tempfile::NamedTempFile::new().unwrap();
    let mask = "mount --bind \"$0\" /proc/sys/kernel/random/boot_id && exec \"$@\"";
    let mut client = lab.client.command("unshare");
    (client
        .args(["--mount", "sh", "-c", mask])
        .arg(boot_id.path()))
    .arg(built("quicpath"))
    .args(drive_words(&server, "--loads").split(' '));
    let report = report(client.arg(loads.join(",")));
    assert!(server.wait().unwrap().success());
    assert_eq!(interface_settings(&lab.server), settings);

    for name in "udp udp-quinn uring uring-quinn xdp xdp-quinn".split(' ') {
        let mode = mode(&report, name);
        assert_eq!(mode["status"], "passed", "{mode}");
        // On a slow machine, the runs that earn the leases are a large part of so short a trial.
        let is_on_xdp = mode["fast_path_share"].as_f64() > Some(0.25);
        assert_eq!(is_on_xdp, name.starts_with("xdp"), "{mode}");
        let rows = mode["loads"].as_array().unwrap();
        assert_eq!(Vec::from_iter(rows.iter().map(|row| &row["load"])), loads);
        for row in rows {
            let [server, machine] = ["per_server_cpu_second", "per_machine_cpu_second"];
            assert!(row[machine].as_f64() <= row[server].as_f64(), "{row}");
            for figure in [server, machine, "p50"] {
                let spread = &row["against_stock"][figure];
                let quartiles = ["q1", "median", "q3"].map(|it| spread[it].as_f64().unwrap());
                assert!(quartiles.is_sorted() && quartiles[2] > 0.0, "{row}");
            }
        }
    }
    assert_eq!(mode(&report, "zero-copy")["status"], "not_tried");
    assert_eq!(report["stock"].as_array().unwrap().len(), loads.len());
    assert_eq!(report["setting"], "two_hosts");
    assert_eq!(report["verdict"]["judged_by"], "machine");
    assert_eq!(report["host_packet_bytes"], 1500);
    let host = &report["host"];
    assert!(host["driver"].to_string().contains("veth"), "{host}");
    assert_eq!(host["queues"], "2 of 2 active");
    assert_eq!(host["kernel"], lab.server.run("uname -r").unwrap().trim());
    assert!(!report.to_string().contains("10.77."), "{report}");
}

#[test]
fn alone_it_makes_a_lab_and_without_privileges_it_takes_loopback() {
    let (host, flags) = (Host::new().unwrap(), "--modes udp,xdp --loads rpc");
    let links = host.run("ip link").unwrap();
    let words = format!("trial {BRIEFLY} {flags}");
    let report = report(&mut quicpath(&host, &words));
    assert_eq!(report["setting"], "lab");
    assert_eq!(report["verdict"]["judged_by"], "server");
    assert_eq!(mode(&report, "xdp")["status"], "passed", "{report}");
    assert!(report["notes"].to_string().contains("trial serve --iface"));
    assert_eq!(host.run("ip link").unwrap(), links);

    let (_folder, program) = public_copy();
    let mut unprivileged = host.command_with(&AS_NOBODY, program);
    let text = output(unprivileged.args(words.split(' ')).arg("--markdown")).unwrap();
    let has_row = |server| text.contains(&format!("| {server} "));
    assert_eq!(
        ["stock quinn", "udp", "xdp"].map(has_row),
        [true, true, false],
        "{text}"
    );
    assert!(text.contains(" xdp: "), "{text}");
    let last = text.lines().last().unwrap();
    assert!(
        last.contains("--backend udp`") || last.contains("No gain here"),
        "{text}"
    );
}

#[test]
fn it_tells_when_the_link_is_the_limit_and_when_xdp_is_on_the_wrong_interface() {
    let (lab, elsewhere) = (lab(), Host::new().unwrap());
    lab.server.connect("eth1", &elsewhere, "eth0", 1).unwrap();
    lab.server.bring_up("eth1", Profile::Wire).unwrap();
    elsewhere.bring_up("eth0", Profile::Wire).unwrap();
    let slow = "tc qdisc add dev eth0 root tbf rate 16mbit burst 3000 limit 1000000";
    lab.server.run(slow).unwrap();
    let server = offer_in(&lab, "--iface eth1");
    let flags = "--modes udp,xdp --loads download";
    let report = report(&mut drive(&lab, &server, flags));
    let spare_cores =
        report["host"]["cores"].as_f64().unwrap() - report["background_cores"].as_f64().unwrap();
    let limit = if spare_cores < 0.5 {
        "other_work"
    } else {
        "link"
    };
    assert_eq!(report["stock"][0]["limit"], limit, "{report}");
    assert!(report["stock"][0]["per_second"].as_f64().unwrap() < 16e6 / 8.0 * 1.2);
    let xdp = mode(&report, "xdp");
    assert_eq!(xdp["status"], "not_tried");
    assert_eq!(xdp["fast_path_share"], 0.0);
}

#[tokio::test]
async fn when_the_server_goes_away_the_report_keeps_what_was_measured() {
    let lab = lab();
    let server = offer_in(&lab, "--iface eth0");
    let flags = "--modes udp,xdp,xdp-quinn --loads rpc --json";
    let mut client = drive(&lab, &server, flags);
    let client = client.stdout(Stdio::piped()).stderr(Stdio::null());
    let client = client.spawn().unwrap();
    eventually("XDP is attached", || {
        lab.server.xdp_program().unwrap().is_some()
    })
    .await;
    server.signal(Signal::INT).unwrap();

    let ended = client.wait_with_output().unwrap();
    assert_eq!(ended.status.code(), Some(1));
    let report: Value = serde_json::from_slice(&ended.stdout).unwrap();
    assert_eq!(mode(&report, "udp")["status"], "passed", "{report}");
    assert_ne!(mode(&report, "xdp-quinn")["status"], "passed", "{report}");
}

#[test]
fn only_the_holder_of_the_token_is_answered_and_only_once() {
    let lab = lab();
    let server = offer_in(&lab, "--iface eth0");
    let silent = Vec::from_iter((0..100).map(|_| connect(&lab, SERVER_V4)));
    let is_closed_without_a_byte = |mut stream: &TcpStream| match stream.read(&mut [0]) {
        Ok(len) => len == 0,
        Err(error) => error.kind() == ErrorKind::ConnectionReset,
    };
    assert!(
        is_closed_without_a_byte(&silent[0]),
        "the oldest makes room"
    );
    let wrong = format!("trial drive {SERVER_V4} --token {}", "0".repeat(32));
    assert!(complaint(&mut quicpath(&lab.client, &wrong)).contains("token"));

    let _control = Control::open(&lab, &server, SERVER_V4);
    assert!(silent.iter().all(is_closed_without_a_byte));
    assert!(complaint(&mut drive(&lab, &server, "")).contains(&format!("{SERVER_V4}:{PORT}")));
    let _there = lab.client.enter().unwrap();
    let again = TcpStream::connect((SERVER_V4, PORT));
    assert_eq!(again.unwrap_err().kind(), ErrorKind::ConnectionRefused);
}

#[test]
fn the_servers_under_test_answer_no_other_address() {
    for (server_ip, peer, stranger) in [
        (
            IpAddr::from(SERVER_V4),
            IpAddr::from(CLIENT_V4),
            "10.77.0.3",
        ),
        (SERVER_V6.into(), CLIENT_V6.into(), "fd77::3"),
    ] {
        let lab = lab();
        let server = offer_in(&lab, "--iface eth0");
        let mut control = Control::open(&lab, &server, server_ip);
        assert_eq!(control.welcome["stock_port"], PORT);
        (lab.client
            .run(&format!("ip address add {stranger} dev eth0 nodad")))
        .unwrap();
        let [peer, stranger] = [peer, stranger.parse().unwrap()].map(|ip| {
            let _there = lab.client.enter().unwrap();
            UdpSocket::bind((ip, 0)).unwrap()
        });
        peer.set_read_timeout(Some(PATIENCE)).unwrap();
        // Any QUIC server answers a version that it does not know.
        let mut probe = [&[0xc0, 0x1a, 0x2a, 0x3a, 0x4a, 8][..], &[7; 8], &[0]].concat();
        probe.resize(1200, 0);
        for mode in ["uring", "xdp"] {
            control.start(mode);
            for address in (PORT..PORT + 3).map(|port| SocketAddr::new(server_ip, port)) {
                stranger.send_to(&probe, address).unwrap();
                peer.send_to(&probe, address).unwrap();
                assert_eq!(peer.recv_from(&mut [0; 1200]).unwrap().1, address);
            }
        }
        stranger
            .set_read_timeout(Some(Duration::from_millis(100)))
            .unwrap();
        assert!(stranger.recv(&mut [0]).is_err());
    }
}

#[tokio::test]
async fn however_it_ends_the_interface_is_as_it_was() {
    let lab = lab();
    let settings = interface_settings(&lab.server);
    let attached = || {
        let server = offer_in(&lab, "--iface eth0");
        let mut control = Control::open(&lab, &server, SERVER_V4);
        control.start("xdp");
        assert!(lab.server.xdp_program().unwrap().is_some());
        (server, control)
    };
    let expect_clean_end = |mut server: Process| {
        assert_eq!(server.wait().unwrap().code(), Some(1));
        assert_eq!(interface_settings(&lab.server), settings);
    };

    for signal in [Signal::INT, Signal::TSTP] {
        let (server, _control) = attached();
        server.signal(signal).unwrap();
        expect_clean_end(server);
    }

    let (server, control) = attached();
    drop(control);
    expect_clean_end(server);

    let (server, mut control) = attached();
    control.send(&[b'['; 65_535]);
    expect_clean_end(server);

    let (server, _control) = attached();
    server.signal(Signal::KILL).unwrap();
    expect_no_program(&lab).await;
}

#[tokio::test]
async fn a_mode_is_undone_when_the_peer_falls_silent() {
    let lab = lab();
    let server = offer_in(&lab, "--iface eth0 --undo-after 2s");
    let mut control = Control::open(&lab, &server, SERVER_V4);
    control.start("xdp");
    expect_no_program(&lab).await;
    assert!(control.refusal(json!("health")).contains("--undo-after"));
    control.start("udp");
}

#[test]
fn it_asks_before_it_resets_a_link_and_resets_it_no_more_often_than_it_said() {
    let lab = lab();
    let mut unasked = posing_as(&lab, "igb");
    let refusal = complaint(
        unasked
            .args(["trial", "serve", "--iface", "eth0"])
            .stdin(Stdio::null()),
    );
    for part in ["eth0", " 2 ", "--yes"] {
        assert!(refusal.contains(part), "{refusal}");
    }

    let server = offer(posing_as(&lab, "igb"), "--iface eth0 --yes");
    let mut control = Control::open(&lab, &server, SERVER_V4);
    control.start("xdp");
    // XDP would slow stock quinn's packets, and so flatter the mode.
    assert!(control.refusal(json!({"meters": "stock"})).contains("XDP"));
    let link = || run(&lab.server, "ip link show eth0");
    let before = link();
    assert!(before.contains("prog/xdp id"), "{before}");
    for mode in ["xdp", "zero-copy"] {
        assert!(control.refusal(json!({"start": mode})).contains(mode));
        assert_eq!(link(), before);
    }
}

#[test]
fn behind_a_firewall_the_client_names_the_ports_and_the_token_still_holds() {
    let lab = lab();
    let mut server = offer_in(&lab, "");
    assert_eq!(server.ready_field("udp"), Some("4440-4442"));
    let chain =
        "nft flush ruleset; nft 'table inet f { chain in { type filter hook input priority 0;";
    let flags = "--modes udp,xdp --loads rpc";
    for (rule, named) in [
        ("tcp dport 4440 reject", "4440 to 4442"),
        ("udp dport { 4440, 4441 } drop", "[4440, 4441]"),
    ] {
        run(&lab.server, &format!("{chain} {rule}; }}; }}'"));
        assert_names(&complaint(&mut drive(&lab, &server, flags)), &[named]);
    }
    run(&lab.server, "nft flush ruleset");
    let report = report(&mut drive(&lab, &server, flags));
    assert_eq!(mode(&report, "udp")["status"], "passed", "{report}");
    // The operator has named no interface, so none is taken.
    assert_eq!(mode(&report, "xdp")["status"], "not_tried", "{report}");
    assert!(server.wait().unwrap().success());
}

#[test]
fn it_names_a_port_that_is_taken_and_ends_if_nobody_comes() {
    let lab = lab();
    let lonely = complaint(&mut quicpath(&lab.server, "trial serve --wait 1ms"));
    assert!(lonely.contains("1ms"), "{lonely}");

    let _there = lab.server.enter().unwrap();
    let _taken = UdpSocket::bind((SERVER_V4, PORT + 2)).unwrap();
    let clash = complaint(&mut quicpath(&lab.server, "trial serve"));
    assert!(
        clash.contains("[::]:4442") && clash.contains("--listen"),
        "{clash}"
    );
}
