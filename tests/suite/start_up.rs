//! Starting, failing to start, and starting again.

use std::{fs, process::Command};

use quicpath::{Backend, Builder, Error, Tx, ZeroCopy};
use quicpath_app::perf::request;
use quicpath_lab::{Lab, Process};
use rustix::process::Signal;

use crate::support::*;

const NETWORK_CAPABILITIES: [&str; 2] = [
    "--inh-caps=+bpf,+net_admin,+net_raw,+ipc_lock",
    "--ambient-caps=+bpf,+net_admin,+net_raw,+ipc_lock",
];

pub(crate) fn serve(lab: &Lab, flags: &str) -> Command {
    let mut command = lab.server.command(built("quicpath"));
    command.arg("serve").args(flags.split_whitespace());
    command
}

/// Returns the one line of a failing exit, which has a remedy and leaves the interface as it was.
pub(crate) fn refusal(lab: &Lab, command: &mut Command) -> String {
    let interface = || {
        // A bridge's own line has timers.
        lab.server
            .run("ip -details link show eth0 | grep -v '^ *bridge '; ethtool -k eth0")
            .unwrap()
    };
    let before = interface();
    let output = command.output().unwrap();
    let error = String::from_utf8(output.stderr).unwrap();
    assert_eq!(
        (output.status.code(), &output.stdout[..]),
        (Some(1), &[][..]),
        "{error}"
    );
    assert_eq!(error.lines().count(), 1, "{error}");
    assert!(error.contains("; "), "{error}");
    assert_eq!(interface(), before);
    error
}

/// The line must name the culprit and what mends it, such as a value, a flag or a command.
pub(crate) fn assert_refused(lab: &Lab, command: &mut Command, culprit: &str, mend: &str) {
    let line = refusal(lab, command);
    assert!(line.contains(culprit) && line.contains(mend), "{line}");
}

#[test]
fn a_check_and_a_bind_refuse_the_same_settings_with_the_same_error() {
    let lab = lab();
    let _there = lab.server.enter().unwrap();
    let on = |name| Builder::new().interface(name);
    let at = |builder: Builder, address: &str| builder.listen(address.parse().unwrap());
    let refuse = |builder: Builder| {
        let (foreseen, error) = (builder.check().unwrap_err(), builder.bind().unwrap_err());
        assert_eq!(foreseen.to_string(), error.to_string());
        error
    };
    for builder in [
        on("eth9"),
        on("a-name-that-is-too-long").backend(Backend::Udp),
    ] {
        assert!(matches!(refuse(builder), Error::UnknownInterface { .. }));
    }
    for builder in [
        on("lo").backend(Backend::Xdp),
        on("eth0").zero_copy(ZeroCopy::On),
    ] {
        assert!(matches!(refuse(builder), Error::Unavailable { .. }));
    }
    for builder in [
        Builder::new()
            .backend(Backend::Xdp)
            .dial_from([0; 4].into()),
        on("eth0").backend(Backend::Udp).tx(Tx::Xdp),
        on("eth0").workers(0),
        Builder::new().backend(Backend::Udp).uring_sqpoll(true),
        Builder::new().max_burst(0),
        at(at(Builder::new(), "[::]:4433"), "[::]:4433"),
        at(at(Builder::new(), "10.77.0.1:443"), "0.0.0.0:443"),
    ] {
        assert!(matches!(refuse(builder), Error::InvalidSettings(_)));
    }
    let absent = refuse(at(on("eth0"), "10.77.0.3:4433"));
    assert!(matches!(absent, Error::Listen { .. }));
}

#[test]
fn bad_flags_get_one_line_with_the_remedy() {
    let lab = lab();
    for (flags, named) in [
        ("--iface eth9", &["eth9", "ip -brief link"][..]),
        (
            "--iface a-name-that-is-too-long --backend udp",
            &["too-long", "ip -brief link"],
        ),
        ("--iface lo --backend xdp", &["lo "]),
        ("--backend xdp --listen 127.0.0.1:4433", &["loopback"]),
        ("--iface eth0 --zero-copy on", &["eth0", "zero-copy"]),
        ("--iface eth0 --backend udp --tx xdp", &["TX", "udp"]),
        ("--iface eth0 --workers 0", &["workers", "1024"]),
        ("--backend udp --uring-sqpoll", &["SQPOLL", "udp"]),
        ("--max-burst 0", &["burst"]),
        (
            "--iface eth0 --listen 10.77.0.3:4433",
            &["10.77.0.3:4433", "ip -brief address"],
        ),
        ("--listen 4433 --listen 4433", &[":4433"]),
        (
            "--listen 10.77.0.1:443 --listen 0.0.0.0:443",
            &["10.77.0.1:443", "0.0.0.0:443"],
        ),
        (
            "--metrics 10.77.0.3:9464",
            &["10.77.0.3:9464", "ip -brief address"],
        ),
        (
            "--iface eth0 --root /no/such/folder",
            &["/no/such/folder", "--root"],
        ),
    ] {
        let line = refusal(&lab, &mut serve(&lab, flags));
        assert!(named.iter().all(|name| line.contains(name)), "{line}");
    }
    let mut stats = lab.server.command(built("quicpath"));
    assert!(refusal(&lab, stats.arg("stats")).contains("quicpath serve"));
}

#[tokio::test]
async fn a_port_in_use_is_refused_even_if_its_owner_would_share_it() {
    for flags in BACKENDS {
        let served = Served::new(lab(), &format!("{flags} --workers 2"));
        for second in [
            "--workers 2",
            "--workers 1",
            "--iface eth0 --listen 10.77.0.1:4433",
        ] {
            let mut command = serve(&served.lab, second);
            assert_refused(&served.lab, &mut command, ":4433", "ss -ulpn");
        }
        soon(request(&served.client().perf(V4).await, 0, 10))
            .await
            .unwrap();
    }
}

#[test]
fn missing_privilege_is_named() {
    let (lab, (_folder, program)) = (lab(), public_copy());
    for (flags, cause, remedy) in [
        (XDP, "CAP_NET_ADMIN, CAP_NET_RAW, CAP_BPF", "setcap"),
        ("--listen [::]:443", "[::]:443", "CAP_NET_BIND_SERVICE"),
    ] {
        let mut command = lab.server.command_with(&AS_NOBODY, &program);
        command.arg("serve").args(flags.split(' '));
        assert_refused(&lab, &mut command, cause, remedy);
    }
}

#[tokio::test]
async fn four_capabilities_are_enough() {
    let served = Served::as_nobody(
        lab(),
        &format!("{XDP_RING} --workers 2"),
        &NETWORK_CAPABILITIES,
    );
    let connection = served.client().perf(V4).await;
    served.expect_fast_path(&connection).await;
    soon(async {
        while served.total("tx_ring") <= 500 {
            request(&connection, 0, 1_000_000).await.unwrap();
        }
    })
    .await;
}

#[tokio::test]
async fn keys_are_read_as_people_save_them_or_refused_by_name() {
    let (lab, folder) = (lab(), tempfile::tempdir().unwrap());
    let [ours, other] =
        [0, 1].map(|_| rcgen::generate_simple_self_signed(["localhost".into()]).unwrap());
    let (cert, key) = (ours.cert.pem(), ours.signing_key.serialize_pem());
    let serve_with = |cert: &[u8], key: Option<&[u8]>| {
        let (cert_file, key_file) = (
            folder.path().join("cert.pem"),
            folder.path().join("key.pem"),
        );
        fs::write(&cert_file, cert).unwrap();
        key.map_or_else(
            || fs::remove_file(&key_file),
            |key| fs::write(&key_file, key),
        )
        .unwrap();
        let mut command = serve(&lab, XDP);
        command
            .arg("--cert")
            .arg(cert_file)
            .arg("--key")
            .arg(key_file);
        command
    };

    let (other_key, encrypted) = (
        other.signing_key.serialize_pem(),
        key.replace("PRIVATE", "ENCRYPTED PRIVATE"),
    );
    for (cert, key, file, mend) in [
        (&*cert, Some(&*other_key), "key.pem", "cert.pem"),
        (&cert, None, "key.pem", "os error 2"),
        (&cert, Some(&cert), "key.pem", "BEGIN PRIVATE KEY"),
        (&cert, Some(&encrypted), "key.pem", "openssl pkey"),
        (&cert[..200], Some(&key), "cert.pem", "BEGIN CERTIFICATE"),
    ] {
        let mut command = serve_with(cert.as_bytes(), key.map(str::as_bytes));
        assert_refused(&lab, &mut command, file, mend);
    }

    let savers: [fn(&str) -> Vec<u8>; 4] = [
        |pem| pem.into(),
        |pem| format!("\u{feff}{}", pem.replace('\n', "\r\n")).into(),
        |pem| {
            format!("\u{feff}{pem}")
                .encode_utf16()
                .flat_map(u16::to_le_bytes)
                .collect()
        },
        |pem| format!("Issued for a café\n  {}", pem.replace('\n', " \n  ")).into(),
    ];
    for save in savers {
        let _server = Process::serve(&mut serve_with(&save(&cert), Some(&save(&key)))).unwrap();
        let identity = Client::on(&lab.client)
            .http3(V4)
            .await
            .quic
            .peer_identity()
            .unwrap();
        let chain = identity
            .downcast::<Vec<rustls::pki_types::CertificateDer>>()
            .unwrap();
        assert_eq!(chain[..], [ours.cert.der().clone()]);
    }
}

#[tokio::test]
async fn a_hundred_restarts_each_get_the_fast_path_and_leave_nothing_attached() {
    let lab = Lab::with_queues(quicpath_lab::Profile::Wire, 2, 2).unwrap();
    for restart in 0..100 {
        let mut server = Process::serve(&mut serve(
            &lab,
            "--iface eth0 --workers 3 --perf --lease 200ms",
        ))
        .unwrap();
        assert_eq!(
            server.ready_field("backend"),
            Some("xdp"),
            "restart {restart}"
        );
        let connection = Client::on(&lab.client).perf(V4).await;
        let exchange = async || request(&connection, 0, 10).await.unwrap();
        expect_all_by_xdp(&lab.server, exchange).await;
        let signal = [Signal::KILL, Signal::TERM, Signal::KILL, Signal::INT][restart % 4];
        assert_eq!(
            server.stop(signal).unwrap().success(),
            signal != Signal::KILL
        );
        if restart % 10 == 8 {
            expect_no_program(&lab).await;
        }
    }
    assert_eq!(lab.server.xdp_program().unwrap(), None);
}

#[test]
fn a_user_who_matches_already_gets_the_groups_too_or_an_error() {
    let (lab, (_folder, program)) = (lab(), public_copy());
    for groups in [
        ["--regid=1", "--clear-groups"],
        ["--regid=65534", "--groups=2"],
    ] {
        let start = |capabilities: &[&str]| {
            let options = [&["--reuid=65534"], &groups[..], capabilities].concat();
            let mut command = lab.server.command_with(&options, &program);
            command.args(["serve", "--backend", "udp", "--user", "65534"]);
            command
        };
        let may_change = ["--inh-caps=+setgid", "--ambient-caps=+setgid"];
        let server = Process::serve(&mut start(&may_change)).unwrap();
        let status = fs::read_to_string(format!("/proc/{}/status", server.id())).unwrap();
        let mut ids = (status.lines())
            .filter(|line| line.starts_with("Gid:") || line.starts_with("Groups:"))
            .flat_map(|line| line.split_whitespace().skip(1));
        assert!(ids.all(|id| id == "65534"), "{status}");
        drop(server);
        assert_refused(&lab, &mut start(&[]), "65534", "groups");
    }
}
