//! `--capture` and `SSLKEYLOGFILE`, as tshark reads them.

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
        let client = served.http3(server).await;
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

    let mut refused = served.lab.server.command(built("quicpath"));
    let complaint = output(refused.args(["serve", "--capture", "/dev/full"])).unwrap_err();
    assert!(
        complaint.to_string().contains("cannot write the capture"),
        "{complaint}"
    );
}
