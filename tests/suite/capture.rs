//! `--capture` and `SSLKEYLOGFILE`, as tshark reads them, and files that cannot be written.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use quicpath_app::perf::request;
use quicpath_lab::output;
use rustix::process::Signal;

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
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        let moved = [["rx_xsk", "tx_ring"], ["rx_socket", "tx_socket"]]
            .map(|names| names.map(|name| served.total(name)).iter().sum::<u64>());
        assert!(served.process.stop(Signal::TERM).unwrap().success());
        assert!(served.process.log().contains("can decrypt this traffic"));

        let tshark = |filter: &str| {
            let mut command = Command::new("tshark");
            command.args([
                "-n",
                "-d",
                "udp.port==4433,quic",
                "-Y",
                filter,
                "-T",
                "fields",
                "-e",
                "frame.interface_name",
            ]);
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
    soon(request(&served.client().perf(V4).await, 0, 30_000_000))
        .await
        .unwrap();
    assert!(served.total("drop_capture") > 1000);
    assert!(served.process.stop(Signal::TERM).unwrap().success());
}

/// A server in a folder of its own, which has `out/`. `setup` is a script for its shell.
fn serve_after_script(setup: &str, flags: &str) -> Served {
    Served::launched(lab(), &format!("{UDP} {flags}"), |lab, root| {
        let mut command = lab.server.command("unshare");
        let script = format!("mkdir out; {setup}; exec \"$0\" \"$@\"");
        command.current_dir(root);
        command.args(["--mount", "sh", "-ec", &script]);
        command.arg(built("quicpath"));
        command
    })
}

/// Serving goes on, and the log has one line on the file, with the cause and its remedy.
async fn expect_service_and_one_warning(
    mut served: Served,
    file: &str,
    [cause, remedy]: [&str; 2],
) {
    for _ in 0..3 {
        let connection = served.client().perf(V4).await;
        soon(request(&connection, 0, 1_000_000)).await.unwrap();
    }
    assert!(served.process.stop(Signal::TERM).unwrap().success());
    let log = served.process.log();
    let lines: Vec<_> = log.lines().filter(|line| line.contains(file)).collect();
    assert!(
        matches!(lines[..], [line] if line.contains(cause) && line.contains(remedy)),
        "{log}"
    );
}

/// Each flag, with what the log calls its file.
const CAPTURE: [&str; 2] = ["--capture out/file", "capture"];
const QLOG: [&str; 2] = ["--qlog out", "qlog"];
const KEY_FILE: [&str; 2] = ["--key-file out/file", "key file"];

#[tokio::test]
async fn a_full_disk_costs_one_line() {
    let small = "mount -t tmpfs -o size=16k none out";
    let full = format!("{small}; head -c 16384 /dev/zero > out/filler");
    let no_inodes = "mount -t tmpfs -o nr_inodes=1 none out";
    for (setup, [flag, file]) in [
        (small, CAPTURE),
        (small, QLOG),
        (&full, CAPTURE),
        (&full, KEY_FILE),
        (no_inodes, CAPTURE),
        (no_inodes, QLOG),
    ] {
        let said = ["No space left", "free some space"];
        expect_service_and_one_warning(serve_after_script(setup, flag), file, said).await;
    }
}

#[tokio::test]
async fn a_limit_on_the_size_of_files_costs_one_line() {
    for (bytes, [flag, file]) in [(72, KEY_FILE), (4096, CAPTURE), (4096, QLOG)] {
        let served = serve_after_script(&format!("prlimit --pid $$ --fsize={bytes}"), flag);
        expect_service_and_one_warning(served, file, ["File too large", "ulimit -f"]).await;
    }
}

#[tokio::test]
async fn a_removed_folder_costs_one_line() {
    for ([flag, file], said) in [
        (QLOG, ["No such file", "make its folder"]),
        (CAPTURE, ["was removed", "take over"]),
    ] {
        let served = serve_after_script("true", flag);
        fs::remove_dir_all(served.root().join("out")).unwrap();
        expect_service_and_one_warning(served, file, said).await;
    }
}

#[tokio::test]
async fn a_pipe_whose_reader_has_left_costs_one_line() {
    let setup = "mkfifo out/file; (head -c 100 out/file > /dev/null 2>&1 &)";
    let [flag, file] = CAPTURE;
    expect_service_and_one_warning(
        serve_after_script(setup, flag),
        file,
        ["Broken pipe", "reader"],
    )
    .await;
}
