//! Least privilege, watching a server, and the files that go with it.

use std::{
    fs,
    os::unix::net::UnixDatagram,
    process::{Command, Stdio},
};

use quicpath_app::perf::request;
use quicpath_lab::{Lab, Process, Profile, output};
use rustix::process::Signal;
use serde_json::Value;

use crate::support::*;

const CAPABILITIES: &str = "+bpf,+net_admin,+net_raw,+ipc_lock";

#[tokio::test]
async fn no_thread_keeps_a_privilege_under_user() {
    let folder = public_folder();
    output(Command::new("chown").arg("nobody").arg(folder.path())).unwrap();
    let xdp = format!(
        "{XDP} --user nobody --capture {}/capture",
        folder.path().display()
    );
    for served in [
        Served::new(lab(), &xdp),
        Served::new(lab(), "--uring-sqpoll --user 65534"),
        Served::as_nobody(
            lab(),
            &xdp,
            &["--inh-caps", CAPABILITIES, "--ambient-caps", CAPABILITIES],
        ),
    ] {
        served
            .http3(V4)
            .await
            .expect_file(&served.put_file(1_000_000))
            .await;
        if served.process.ready_field("backend") == Some("xdp") {
            served
                .expect_fast_path(&served.client().perf(V6).await)
                .await;
        }
        for (field, value) in [
            ("Uid", 65534),
            ("Gid", 65534),
            ("NoNewPrivs", 1),
            ("CapEff", 0),
            ("CapPrm", 0),
            ("CapInh", 0),
            ("CapAmb", 0),
        ] {
            let threads = served.thread_status(field);
            assert!(
                threads.len() >= 4 && threads.iter().all(|&own| own == value),
                "{field}: {threads:?}"
            );
        }
        output(&mut served.quicpath("sources --deny 192.0.2.0/24")).unwrap();
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn under_user_new_queues_take_a_takeover_and_the_old_ones_keep_working() {
    let flags = format!("{XDP} --user nobody --workers 1");
    let served = Served::new(Lab::with_queues(Profile::Wire, 1, 2).unwrap(), &flags);
    let connection = served.client().perf(V4).await;
    served
        .lab
        .server
        .run("ethtool -L eth0 rx 2 tx 2; ip address add 10.77.0.9/24 dev eth0")
        .unwrap();
    eventually("a fallback", || {
        let stats = served.stats();
        let mut fallbacks = stats["fallbacks"].as_array().unwrap().iter();
        fallbacks.any(|it| it["kind"] == "new_queues")
    })
    .await;
    served.await_log("take over").await;
    served.expect_fast_path(&connection).await;
    let _new = Process::serve(&mut served.successor(served.quicpath(""), &flags)).unwrap();
    eventually("two queues", || served.per_queue("rx_frames").len() == 2).await;
    soon(request(&connection, 1000, 1000)).await.unwrap();
}

#[tokio::test]
async fn promtool_accepts_the_metrics_and_health_follows_the_drain() {
    let served = Served::new(
        lab(),
        &format!("{XDP} --metrics --workers 1 --drain-time 2m"),
    );
    served.put_file(30_000_000);
    let http3 = served.http3(V4).await;
    let _unread = http3.request(http::Method::GET, "/file").await;
    let on_server = |script: &str| {
        served
            .lab
            .server
            .run(&format!("curl --noproxy '*' -sS {script}"))
            .unwrap()
    };
    let promtool = built("../prometheus/usr/bin/promtool");
    assert_eq!(
        on_server(&format!(
            "127.0.0.1:9464/metrics | {promtool:?} check metrics 2>&1"
        )),
        ""
    );
    let metrics = on_server("127.0.0.1:9464/metrics");
    for line in [
        r#"quicpath_worker_events_total{event="requests",worker="0"} 1"#,
        r#"quicpath_worker_open{kind="connections",worker="0"} 1"#,
        r#"quicpath_worker_drops_total{reason="rx_ring_full",worker="0"} 0"#,
        r#"quicpath_steering_total{outcome="drop_denied"} 0"#,
        r#"quicpath_queue_state{name="zero_copy",queue="0"} 0"#,
    ] {
        assert!(
            metrics.lines().any(|own| own == line),
            "{line} in {metrics}"
        );
    }
    served
        .lab
        .client
        .run("curl --noproxy '*' -sS 10.77.0.1:9464/metrics")
        .unwrap_err();
    let health = || on_server("-w %{http_code} 127.0.0.1:9464/healthz");
    eventually("health", || health() == "ok\n200").await;
    served.process.signal(Signal::TERM).unwrap();
    eventually("the drain", || health() == "draining\n503").await;
}

/// The workers have ended by then, and their datapath with them.
#[tokio::test]
async fn health_and_stats_answer_while_only_https_still_drains() {
    let served = Served::new(lab(), &format!("{UDP} --https --metrics --drain-time 1h"));
    served.put_file(30_000_000);
    // It stalls when the pipe is full, and ends when that is closed.
    let mut curl = served.lab.client.command("curl");
    curl.args(["--noproxy", "*", "-sk", &format!("https://{V4}/file")]);
    let mut curl = curl.stdout(Stdio::piped()).spawn().unwrap();
    let responses = || served.stats()["responses"]["http1"]["by_status"]["200"].clone();
    eventually("a response", || responses() == 1).await;
    served.process.signal(Signal::TERM).unwrap();
    let on_server = |script| served.lab.server.run(script).unwrap();
    eventually("the workers' end", || on_server("ss -Hua").is_empty()).await;
    let health = on_server("curl --noproxy '*' -sSw %{http_code} 127.0.0.1:9464/healthz");
    assert_eq!(health, "draining\n503");
    assert_eq!(responses(), 1);
    drop(curl.stdout.take());
    curl.wait().unwrap();
}

#[tokio::test]
async fn stats_can_be_watched_and_qlog_has_the_packets() {
    let folder = tempfile::tempdir().unwrap();
    let served = Served::new(
        lab(),
        &format!("{XDP} --workers 2 --qlog {}", folder.path().display()),
    );
    let connection = served.client().perf(V4).await;
    soon(request(&connection, 0, 100_000)).await.unwrap();
    connection.close(0u32.into(), b"");
    served
        .lab
        .client
        .run("bash -c 'echo runt > /dev/udp/10.77.0.1/4433'")
        .unwrap();
    let table = served
        .lab
        .server
        .run(&format!(
            "{:?} stats --watch | sed '/per second/q'",
            built("quicpath")
        ))
        .unwrap();
    assert!(
        ["worker 1", "queue 0", "drop_runt"]
            .iter()
            .all(|word| table.contains(word)),
        "{table}"
    );

    let file = fs::read_dir(&folder)
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    eventually("a whole qlog", || {
        let text = fs::read_to_string(&file).unwrap();
        let events: Result<Vec<Value>, _> = text
            .split('\x1e')
            .skip(1)
            .map(serde_json::from_str)
            .collect();
        events.is_ok_and(|events| {
            events
                .iter()
                .filter(|event| event["name"] == "transport:packet_sent")
                .count()
                > 60
        })
    })
    .await;
}

#[test]
fn systemd_hears_of_readiness_and_of_the_drain() {
    let folder = tempfile::tempdir().unwrap();
    let (path, mut message) = (folder.path().join("notify"), [0; 64]);
    let systemd = UnixDatagram::bind(&path).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    let served = Served::launched(lab(), UDP, |lab, _| {
        let mut command = lab.server.command(built("quicpath"));
        command.env("NOTIFY_SOCKET", &path);
        command
    });
    for expected in ["READY=1\n", "STOPPING=1\n"] {
        let len = systemd.recv(&mut message).unwrap();
        assert_eq!(&message[..len], expected.as_bytes());
        served.process.signal(Signal::TERM).unwrap();
    }
}

#[test]
fn the_generated_files_suit_their_readers() {
    let folder = tempfile::tempdir().unwrap();
    let script = r#"
        "$0" generate bash > completions; . ./completions
        COMP_WORDS=(quicpath serve --take); COMP_CWORD=2; _quicpath quicpath --take serve; echo "${COMPREPLY[@]}"
        for shell in zsh fish; do "$0" generate $shell | grep -c takeover > /dev/null; done
        "$0" generate man | groff -man -Tascii -P-cbou | grep -c -e '^QUICPATH SERVE' -e '^ *--takeover'
        "$0" generate systemd | sed "s|/usr/local/bin/quicpath|$0|" > quicpath@.service
        systemd-analyze verify "$PWD/quicpath@a.service" 2>&1 | grep quicpath || true"#;
    let said = output(
        Command::new("bash")
            .current_dir(&folder)
            .args(["-ec", script])
            .arg(built("quicpath")),
    );
    assert_eq!(said.unwrap(), "--takeover\n2\n");
}
