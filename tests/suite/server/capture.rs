//! `--capture` and `SSLKEYLOGFILE`, as tshark reads them, and files that cannot be written.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use quicpath_lab::output;

use crate::support::*;

#[tokio::test]
async fn tshark_decrypts_a_capture_that_has_every_datagram() {
    for (flags, server) in [(XDP, V4), (XDP_RING, V6), (URING, V4)] {
        let folder = tempfile::tempdir().unwrap();
        let [capture, keys] = ["capture.pcapng", "keys"].map(|name| folder.path().join(name));
        let mut served = Served::launched(
            lab(),
            &format!("{flags} --capture {}", capture.display()),
            |lab, _| {
                let mut command = lab.server.command(built("quicpath"));
                command.env("SSLKEYLOGFILE", &keys);
                command
            },
        );
        served.put("file", "only the keys show this. ".repeat(4000));
        let client = served.leased_http3(&served.client(), server).await;
        assert_eq!(client.get("/file").await.body.len(), 100_000);
        client.quic.close(0x100u32.into(), b"");
        eventually("the close", || served.total("connections_open") == 0).await;
        // The server answers the close.
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        let moved = [["rx_xsk", "tx_ring"], ["rx_socket", "tx_socket"]]
            .map(|names| names.map(|name| served.total(name)).iter().sum::<u64>());
        // The operator is warned of the secrets.
        assert_names(
            &served.process.terminate().unwrap(),
            &["SSLKEYLOGFILE", keys.to_str().unwrap()],
        );

        let tshark = |filter: &str| {
            let mut command = Command::new("tshark");
            command
                .args("-n -d udp.port==4433,quic -T fields -e frame.interface_name -Y".split(' '))
                .arg(filter);
            command
                .arg("-o")
                .arg(format!("tls.keylog_file:{}", keys.display()));
            output(command.arg("-r").arg(&capture)).unwrap()
        };
        let ways = tshark("quic");
        assert_eq!(
            ["AF_XDP", "kernel socket"].map(|way| ways.matches(way).count() as u64),
            moved,
            "{flags}"
        );
        assert!(
            tshark(r#"quic.stream_data contains "only the keys""#)
                .lines()
                .count()
                > 60
        );
        for file in [capture, keys] {
            assert_eq!(
                fs::metadata(file).unwrap().permissions().mode() & 0o777,
                0o600
            );
        }
    }
}

#[tokio::test]
async fn a_capture_that_cannot_keep_up_is_counted_and_stalls_nobody() {
    let folder = tempfile::tempdir().unwrap();
    let pipe = folder.path().join("pipe");
    output(Command::new("mkfifo").arg(&pipe)).unwrap();
    let _never_read = fs::File::options()
        .read(true)
        .write(true)
        .open(&pipe)
        .unwrap();
    let mut served = Served::new(lab(), &format!("{XDP_RING} --capture {}", pipe.display()));
    transfer(&served.perf(V4).await, 0, 30_000_000).await;
    assert!(served.total("drop_capture") > 1000);
    served.process.terminate().unwrap();
}

/// Serving goes on, and the log has one line on the file: with the cause, and a remedy after `;`.
async fn expect_service_and_one_warning(mut served: Served, file: &str, names: &[&str]) {
    for _ in 0..3 {
        transfer(&served.perf(V4).await, 0, 1_000_000).await;
    }
    let log = served.process.terminate().unwrap();
    let lines = Vec::from_iter(log.lines().filter(|line| line.contains(file)));
    assert_eq!(lines.len(), 1, "{log}");
    assert_names(lines[0], &[names, &["; "]].concat());
}

/// Each flag, with the start of the path as the log quotes it.
const CAPTURE: [&str; 2] = ["--capture out/file", "\"out/file"];
const QLOG: [&str; 2] = ["--qlog out", "\"out"];
const KEY_FILE: [&str; 2] = ["--key-file out/file", "\"out/file"];

fn serve_after(script: &str, flag: &str) -> Served {
    Served::after_script(
        lab(),
        &format!("{UDP} {flag}"),
        &format!("mkdir out; {script}"),
    )
}

#[tokio::test]
async fn a_full_disk_a_limit_on_sizes_or_a_pipe_without_a_reader_costs_one_line() {
    let small = "mount -t tmpfs -o size=16k none out";
    let full = format!("{small}; head -c 16384 /dev/zero > out/filler");
    let no_inodes = "mount -t tmpfs -o nr_inodes=1 none out";
    let pipe = "mkfifo out/file; (head -c 100 out/file > /dev/null 2>&1 &)";
    let (no_space, too_large) = (&["No space left"][..], &["File too large", "ulimit -f"][..]);
    for (script, files, names) in [
        (small, &[CAPTURE, QLOG][..], no_space),
        (&full, &[CAPTURE, KEY_FILE], no_space),
        (no_inodes, &[CAPTURE, QLOG], no_space),
        ("prlimit --pid $$ --fsize=72", &[KEY_FILE], too_large),
        ("prlimit --pid $$ --fsize=4096", &[CAPTURE, QLOG], too_large),
        (pipe, &[CAPTURE], &["Broken pipe"]),
    ] {
        for [flag, file] in files {
            expect_service_and_one_warning(serve_after(script, flag), file, names).await;
        }
    }
}

#[tokio::test]
async fn a_removed_folder_costs_one_line() {
    for ([flag, file], names) in [(QLOG, &["No such file"][..]), (CAPTURE, &[])] {
        let served = serve_after("true", flag);
        fs::remove_dir_all(served.root().join("out")).unwrap();
        expect_service_and_one_warning(served, file, names).await;
    }
}

#[tokio::test]
async fn a_failure_to_write_secrets_is_told_once_and_serving_goes_on() {
    for (script, path, cause) in [
        ("true", "/dev/full", "No space left"),
        ("prlimit --pid $$ --fsize=1000", "file", "File too large"),
        ("true", "missing/file", "No such file"),
        ("true", "out", "Is a directory"),
        ("mkfifo pipe", "pipe", "nothing reads"),
    ] {
        let served = serve_after(
            &format!("{script}; export SSLKEYLOGFILE={path}"),
            "--workers 2",
        );
        served.perf(V4).await;
        expect_service_and_one_warning(served, cause, &[path, "SSLKEYLOGFILE"]).await;
    }
}
