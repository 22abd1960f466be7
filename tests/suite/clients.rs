//! `quicpath get` and `quicpath perf`.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
    process::{Command, Stdio},
};

use quicpath_app::Service;
use quicpath_lab::{Process, output};
use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::support::*;

/// The one line with which it fails.
fn one_line_error(command: &mut Command) -> String {
    let ended = command.output().unwrap();
    let text = String::from_utf8(ended.stderr).unwrap();
    assert_eq!(
        (ended.status.code(), text.lines().count()),
        (Some(1), 1),
        "{text}"
    );
    text
}

fn names_in(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    entries
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect()
}

#[tokio::test]
async fn get_downloads_intact_on_every_back_end() {
    let served = Served::new(lab_with_queues(4), UDP);
    let (contents, folder) = (served.put_file(20_000_000), tempfile::tempdir().unwrap());
    // In bytes, since the kernel counts a GRO batch as one datagram.
    let by_kernel = || -> u64 {
        let rows = run(&served.lab.client, "nstat -asz IpExtInOctets Ip6InOctets");
        let count = |row: &str| row.split_whitespace().nth(1)?.parse::<u64>().ok();
        rows.lines().filter_map(count).sum()
    };
    for (flags, server) in BACKENDS.into_iter().zip([V4, V6].into_iter().cycle()) {
        let copy = folder.path().join("copy");
        let get = format!("get -k https://{server}/file {flags} --lease 100ms -o");
        let bypasses_the_kernel = || {
            let before = by_kernel();
            output(quicpath(&served.lab.client, &get).arg(&copy)).unwrap();
            assert!(fs::read(&copy).unwrap() == contents, "{flags}");
            fs::remove_file(&copy).unwrap();
            by_kernel() - before < contents.len() as u64
        };
        if flags.contains("--iface") {
            // One download may be over before it has earned its lease.
            within_attempts(flags, bypasses_the_kernel);
        } else {
            assert!(!bypasses_the_kernel(), "{flags}");
        }
    }
}

#[test]
fn get_checks_the_certificate_unless_told_otherwise() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name).display().to_string();
    let issue = |name: &str, is_ca, last_year| {
        let (key, mut params) = (
            KeyPair::generate().unwrap(),
            CertificateParams::new(["example.test".into()]).unwrap(),
        );
        (params.is_ca, params.not_after) = (is_ca, rcgen::date_time_ymd(last_year, 1, 1));
        fs::write(path(name), params.self_signed(&key).unwrap().pem()).unwrap();
        fs::write(path(&format!("{name}.key")), key.serialize_pem()).unwrap();
    };
    let authority = IsCa::Ca(BasicConstraints::Unconstrained);
    issue("other", IsCa::NoCa, 4000);
    for (is_ca, last_year) in [
        (IsCa::NoCa, 4000),
        (authority, 4000),
        (IsCa::NoCa, 2001),
        (authority, 2001),
    ] {
        issue("own", is_ca, last_year);
        let served = Served::new(lab(), &format!("--cert {0} --key {0}.key", path("own")));
        served.put("index.html", "hello");
        let get = |flags: &str| {
            let mut command = quicpath(
                &served.lab.client,
                &format!("get --connect-to {V4} {flags}"),
            );
            command.env("SSL_CERT_FILE", path("other"));
            command
        };
        let mut trusting = get(&format!("https://example.test/ --cacert {}", path("own")));
        match last_year {
            2001 => assert!(one_line_error(&mut trusting).contains("expired")),
            _ => assert_eq!(output(&mut trusting).unwrap(), "hello"),
        }
        assert_eq!(
            output(&mut get("https://wrong.test/ --insecure")).unwrap(),
            "hello"
        );
        for flags in [
            "https://example.test/".into(),
            format!("https://example.test/ --cacert {}", path("other")),
            format!("https://wrong.test/ --cacert {}", path("own")),
        ] {
            assert!(
                one_line_error(&mut get(&flags)).contains("--insecure"),
                "{flags}"
            );
        }
    }
}

#[tokio::test]
async fn a_failed_get_says_why_and_leaves_the_old_file() {
    let (served, folder) = (
        Served::new(lab(), "--max-peer-rate 1M"),
        tempfile::tempdir().unwrap(),
    );
    served.put("folder/index.html", "new");
    served.put_file(50_000_000);
    let old = folder.path().join("old");
    fs::write(&old, "old").unwrap();
    let get = |target: &str, to: &Path| {
        let mut command = quicpath(&served.lab.client, &format!("get -k {target} -o"));
        command.arg(to);
        command
    };
    for (target, reason) in [
        ("10.77.0.1:4433/missing", "404"),
        ("10.77.0.1:4433/folder", "./folder/"),
        ("10.77.0.1:4434/ --connect-timeout 100ms", ":4434"),
    ] {
        assert_names(&one_line_error(&mut get(target, &old)), &[reason]);
    }
    for unwritable in [
        folder.path(),
        &folder.path().join("no/such"),
        Path::new("/dev/full"),
    ] {
        let error = one_line_error(&mut get("10.77.0.1:4433/file", unwritable));
        assert_names(&error, &[unwritable.to_str().unwrap()]);
    }

    for signal in [
        Signal::INT,
        Signal::TERM,
        Signal::HUP,
        Signal::QUIT,
        Signal::KILL,
    ] {
        let (before, mut slow) = (served.total("requests"), get("10.77.0.1:4433/file", &old));
        let mut slow = slow.stderr(Stdio::null()).spawn().unwrap();
        eventually("the request", || served.total("requests") > before).await;
        kill_process(Pid::from_child(&slow), signal).unwrap();
        // The tests themselves may run under `nohup`.
        if signal == Signal::HUP {
            kill_process(Pid::from_child(&slow), Signal::TERM).unwrap();
        }
        assert_eq!(
            slow.wait().unwrap().code(),
            (signal != Signal::KILL).then_some(1)
        );
        assert_eq!(names_in(&folder), ["old"]);
        assert_eq!(fs::read(&old).unwrap(), b"old");
    }

    fs::set_permissions(&old, fs::Permissions::from_mode(0o4700)).unwrap();
    symlink(&old, folder.path().join("link")).unwrap();
    output(&mut get(
        "10.77.0.1:4433/folder/",
        &folder.path().join("link"),
    ))
    .unwrap();
    assert_eq!(fs::read(&old).unwrap(), b"new");
    assert_eq!(
        fs::metadata(&old).unwrap().permissions().mode() & 0o7777,
        0o700
    );
}

#[tokio::test]
async fn get_outlives_a_hangup_under_nohup() {
    let (served, folder) = (Served::new(lab(), UDP), tempfile::tempdir().unwrap());
    let contents = served.put_file(10_000_000);
    let mut get = served.lab.client.command("nohup");
    get.current_dir(&folder)
        .arg(built("quicpath"))
        .args(["get", "-k", "10.77.0.1:4433/file"]);
    // It cannot end before its output is read.
    let get = get.stdout(Stdio::piped()).spawn().unwrap();
    eventually("the request", || served.total("requests") == 1).await;
    kill_process(Pid::from_child(&get), Signal::HUP).unwrap();
    let ended = get.wait_with_output().unwrap();
    assert!(ended.status.success() && ended.stdout == contents);
}

#[test]
fn perf_counts_what_crossed_in_both_loops_on_every_back_end() {
    let served = Served::new(lab_with_queues(2), "--workers 2");
    let sent = || sent(&served.lab.server, "eth0", "bytes");
    for (flags, pace) in BACKENDS
        .into_iter()
        .zip(["--streams 4", "--rate 2000"].into_iter().cycle())
    {
        let words = format!(
            "perf 10.77.0.1 --json -c 5 --workers 3 -n 101 --download 20k --upload 1KiB {pace} {flags}"
        );
        let before = sent();
        let report: Value =
            serde_json::from_str(&output(&mut quicpath(&served.lab.client, &words)).unwrap())
                .unwrap();
        assert_eq!(report["backend"] == "xdp", flags.contains("--iface"));
        assert_eq!(
            ["requests", "download_bytes", "upload_bytes"]
                .map(|name| report[name].as_u64().unwrap()),
            [101, 101 * 20_000, 101 * 1024]
        );
        let latencies = report["latency_us"].as_object().unwrap().values();
        assert!(latencies.map(|micros| micros.as_f64().unwrap()).is_sorted());
        assert!(
            report["latency_us"]["min"].as_f64().unwrap() > 0.0 && sent() - before > 101 * 20_000
        );
    }
    assert_eq!(
        served.total("connections_accepted"),
        5 * BACKENDS.len() as u64
    );
    let text = output(&mut quicpath(
        &served.lab.client,
        "perf fd77::1 -d 50ms --download 1",
    ))
    .unwrap();
    assert!(text.contains("p99.9"), "{text}");
}

#[test]
fn perf_spreads_its_connections_over_ports_and_so_over_the_servers_workers() {
    let served = Served::new(lab_with_queues(2), &format!("{XDP} --workers 2"));
    let perf = |flags: &str| {
        quicpath(
            &served.lab.client,
            &format!("perf {V4} -n 64 --download 1 {flags}"),
        )
    };
    let text = output(&mut perf("-c 64")).unwrap();
    let first = text.lines().next().unwrap();
    assert!(
        first.starts_with("client    backend=") && first.ends_with("ports=64"),
        "{text}"
    );
    let accepted = served.per_worker("connections_accepted");
    assert!(accepted.iter().all(|&count| count > 0), "{accepted:?}");

    for (flags, ports) in [("--iface eth0", 16), ("--ports 7 --workers 3", 7)] {
        let text = output(&mut perf(&format!("-c 20 {flags}"))).unwrap();
        assert!(
            text.contains(&format!("ports={ports}\nrequests  64 ")),
            "{text}"
        );
    }
    assert_eq!(served.total("connections_accepted"), 64 + 2 * 20);
    assert!(one_line_error(&mut perf("-c 2 --ports 3")).contains("--ports"));
}

#[test]
fn perf_names_the_flag_that_the_server_lacks() {
    let lab = lab();
    let _server = Process::serve(&mut quicpath(&lab.server, "serve")).unwrap();
    assert_names(
        &one_line_error(&mut quicpath(&lab.client, "perf 10.77.0.1")),
        &["--perf"],
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn get_reads_past_empty_frames_and_refuses_a_short_body() {
    let lab = lab();
    let endpoint = inside(&lab.server, || {
        quinn::Endpoint::server(Service::new(Default::default()).unwrap().config(), V4).unwrap()
    });
    tokio::spawn(async move {
        while let Some(incoming) = endpoint.accept().await {
            let quic = h3_quinn::Connection::new(incoming.await.unwrap());
            let mut connection = h3::server::Connection::new(quic).await.unwrap();
            let request = connection.accept().await.unwrap().unwrap();
            let (request, mut stream) = request.resolve_request().await.unwrap();
            let mut head = http::Response::builder();
            if let Some(announced_len) = request.uri().query() {
                head = head.header("content-length", announced_len);
            }
            stream.send_response(head.body(()).unwrap()).await.unwrap();
            for part in ["ab", "", "", "cd"] {
                stream.send_data(bytes::Bytes::from(part)).await.unwrap();
            }
            stream.finish().await.unwrap();
            tokio::spawn(async move { connection.accept().await.map(drop) });
        }
    });
    let get = |query: &str| quicpath(&lab.client, &format!("get -k {V4}/{query}"));
    for query in ["", "?4"] {
        assert_eq!(output(&mut get(query)).unwrap(), "abcd");
    }
    assert_names(&one_line_error(&mut get("?5")), &[" 5 ", " 4"]);
}
