//! Takeovers, and restarts with a key file.

mod faults;
mod strangers;

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
};

use http::Method;
use quicpath_app::perf::request;
use quicpath_lab::{Lab, Process, output};
use quinn::ConnectionError;
use rustix::process::Signal;
use serde_json::json;
use socket2::{Domain, SockAddr, Socket, Type};

use crate::{
    start_up::{assert_refused, serve},
    support::*,
};

const UPGRADES: usize = 20;

/// Every process keeps a connection to the end, and one download spans them all.
async fn expect_lossless_upgrades(
    mut served: Served,
    flags: &str,
    program: impl Fn(&Lab) -> Command,
) {
    let (contents, small) = (served.put_file(42_000_000), Arc::new(random_bytes(30_000)));
    served.put("small", &*small);
    let (is_over, handshakes) = (
        Arc::new(AtomicBool::new(false)),
        Arc::new(AtomicU64::new(0)),
    );
    let load = [V4, V6, V4].map(|address| {
        let (host, small, is_over, handshakes) = (
            served.lab.client.clone(),
            small.clone(),
            is_over.clone(),
            handshakes.clone(),
        );
        tokio::spawn(async move {
            while !is_over.load(SeqCst) {
                let http3 = Client::on(&host).http3(address).await;
                assert!(http3.get("/small").await.body == *small);
                http3.quic.close(0x100u32.into(), b"");
                handshakes.fetch_add(1, SeqCst);
            }
        })
    });
    let mut load = Vec::from(load);
    let long = served.http3(V4).await;
    let mut download = long.request(Method::GET, "/file").await;
    let (mut old, mut kept, backend) = (
        Vec::new(),
        Vec::new(),
        served.process.ready_field("backend").unwrap().to_owned(),
    );
    for upgrade in 1..=UPGRADES {
        let (connection, is_over) = (served.perf(V6).await, is_over.clone());
        kept.push(connection.clone());
        load.push(tokio::spawn(async move {
            while !is_over.load(SeqCst) {
                transfer(&connection, 1000, 1000).await;
                tokio::time::sleep(std::time::Duration::from_millis(500)).await;
            }
        }));
        // Each engine takes over from itself and from the other.
        let flags = format!("{flags} {}", ENGINES[upgrade / 2 % 2]);
        let new = Process::serve(&mut served.successor(program(&served.lab), &flags)).unwrap();
        assert_eq!(new.ready_field("backend"), Some(&*backend));
        old.push(std::mem::replace(&mut served.process, new));
        download.read_to(upgrade * 2_000_000).await.unwrap();
        let before = handshakes.load(SeqCst);
        eventually("more handshakes", || {
            handshakes.load(SeqCst) > before + 3 || load.iter().any(|task| task.is_finished())
        })
        .await;
        transfer(&kept[upgrade / 2], 100_000, 100_000).await;
    }
    download.read_to(usize::MAX).await.unwrap();
    assert!(download.body == contents);
    is_over.store(true, SeqCst);
    for task in load {
        soon(task).await.unwrap();
    }
    for connection in kept.iter().chain([&long.quic]) {
        assert_eq!(connection.close_reason(), None);
    }
    for connection in kept {
        connection.close(0u32.into(), b"");
    }
    long.quic.close(0x100u32.into(), b"");
    for mut process in old {
        process.finish().unwrap();
    }
    assert_eq!(served.stats()["pid"], served.process.id());
    if backend == "xdp" {
        served.expect_fast_flow(V4).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn twenty_upgrades_on_xdp_lose_no_connection_and_fail_no_handshake() {
    // Each process must have time to lease the download's flow.
    let flags = format!("{XDP} --workers 2 --user nobody --lease 400ms");
    let lab = lab_with_queues(2);
    expect_lossless_upgrades(Served::new(lab, &flags), &flags, |lab| {
        quicpath(&lab.server, "")
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn twenty_upgrades_on_uring_do_the_same_without_privileges_and_with_retries() {
    let (flags, (_folder, program)) =
        (format!("{URING} --workers 2 --retry always"), public_copy());
    let as_nobody = |lab: &Lab| lab.server.command_with(&AS_NOBODY, &program);
    expect_lossless_upgrades(Served::as_nobody(lab(), &flags, &[]), &flags, as_nobody).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_successor_that_fails_or_may_not_leaves_the_old_server_serving() {
    let served = Served::new(lab(), &format!("{XDP} --workers 2"));
    let (connection, (_folder, program)) = (served.perf(V4).await, public_copy());
    let stranger = served.lab.server.command_with(&AS_NOBODY, program);
    let root = || served.quicpath("");

    for (command, flags, cause) in [
        (stranger, "", "root"),
        (root(), "--workers 3", "2 workers"),
        (root(), "--listen [::]:4433 --listen [::]:443", ":4433"),
        (root(), "--cert /missing --key /missing", "/missing"),
        (root(), "--iface eth0 --zero-copy on", "zero-copy"),
    ] {
        let said = complaint(&mut served.successor(command, flags));
        assert_names(&said, &[cause]);
        served.expect_fast_path(&connection).await;
        served.perf(V6).await;
    }
    served.fail_a_takeover("--iface eth0");
    served.expect_fast_path(&connection).await;
    served.perf(V6).await;
    assert_eq!(served.stats()["pid"], served.process.id());
    assert_eq!(served.fallback("socket_programs"), None);
}

/// The test poses as the running server. Of another release's offer, only the version is known.
#[test]
fn a_takeover_between_releases_that_cannot_says_which_is_older() {
    let lab = lab();
    let listener = inside(&lab.server, || {
        Socket::new(Domain::UNIX, Type::SEQPACKET, None).unwrap()
    });
    let name = SockAddr::unix("\0quicpath-takeover/[::]:4433").unwrap();
    listener.bind(&name).unwrap();
    listener.listen(1).unwrap();
    listener.set_read_timeout(Some(PATIENCE)).unwrap();
    for (version, flags, age) in [
        (1, "--takeover", "older"),
        (1, "--takeover --check", "older"),
        (1000, "--takeover", "newer"),
    ] {
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let (mut new, _) = listener.accept().unwrap();
                let offer = json!({ "Offer": { "version": version } });
                new.send(offer.to_string().as_bytes()).unwrap();
                let asked = std::io::Read::read(&mut new, &mut [0]).unwrap();
                assert_eq!(asked, 0, "it must ask for nothing");
            });
            assert_refused(&lab, &mut serve(&lab, flags), age, "stop");
        });
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn check_foresees_a_refused_takeover_and_neither_costs_the_old_server_af_xdp() {
    let flags = format!("{XDP} --workers 2 --user nobody --https");
    let served = Served::new(lab(), &flags);
    let folder = public_folder();
    let make = |name: &str, mode, mode_of_file| {
        let path = folder.path().join(name);
        fs::create_dir(&path).unwrap();
        fs::write(path.join("file"), "").unwrap();
        fs::set_permissions(path.join("file"), fs::Permissions::from_mode(mode_of_file)).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(mode)).unwrap();
    };
    make("closed", 0o700, 0o644);
    make("unreadable", 0o755, 0o600);
    make("closed/open", 0o755, 0o644);
    let successor = |more: &str| {
        let mut command = serve(
            &served.lab,
            &format!("{XDP} --user nobody --takeover {more}"),
        );
        command.current_dir(&folder);
        command
    };
    for (more, cause) in [
        ("--root closed", "closed"),
        ("--root unreadable", "unreadable"),
        ("--qlog unreadable", "unreadable"),
        ("--workers 3", "2 workers"),
        ("--listen 4433 --listen 443", ":4433"),
        ("--listen 4433 --listen [fd77::1]:4433", "[fd77::1]:4433"),
        ("--metrics 192.0.2.1:9464", "ip -brief address"),
        ("--https --metrics 4433", ":4433"),
    ] {
        let said = complaint(successor(more).arg("--check"));
        assert_names(&said, &[cause]);
        assert_eq!(said, complaint(&mut successor(more)));
    }
    // As on a new volume.
    make("unreadable/lost+found", 0o700, 0o644);
    fs::remove_file(folder.path().join("unreadable/file")).unwrap();
    output(&mut successor("--https --root unreadable --check")).unwrap();
    let checked = successor("--https --root closed/open --check")
        .output()
        .unwrap();
    assert_eq!(checked.stdout, b"ok\n");
    assert!(String::from_utf8_lossy(&checked.stderr).contains("SIGHUP"));
    served.expect_fast_flow(V4).await;
    assert!(!served.process.log().contains(TAKEOVER_FAILED));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_server_that_drains_on_one_worker_can_still_be_taken_over() {
    let flags = "--workers 2 --drain-time 1h --https --metrics";
    let served = Served::new(lab(), flags);
    let (contents, http3) = (served.put_file(3_000_000), served.http3(V4).await);
    let mut download = http3.request(Method::GET, "/file").await;
    served.process.signal(Signal::TERM).unwrap();
    served.await_log("signal again").await;
    let _new = Process::serve(&mut served.successor(served.quicpath(""), flags)).unwrap();
    served.perf(V4).await;
    download.read_to(usize::MAX).await.unwrap();
    assert!(download.body == contents);
}

/// As in two containers on the host's network, where neither sees the other's process ID.
#[test]
fn a_takeover_and_stats_cross_pid_namespaces() {
    let apart = |lab: &Lab| {
        let mut command = lab.server.command("unshare");
        command
            .args(["--pid", "--kill-child"])
            .arg(built("quicpath"));
        command
    };
    let mut served = Served::launched(lab(), UDP, |lab, _| apart(lab));
    let _new = Process::serve(&mut served.successor(apart(&served.lab), URING)).unwrap();
    served.process.finish().unwrap();
    assert!((output(apart(&served.lab).args(["stats", "--json"])).unwrap()).contains("uring"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn tcp_and_metrics_pass_to_a_successor_on_another_back_end_and_clients_are_asked_to_follow() {
    let flags = "--https --metrics --retire-time 1s";
    let mut served = Served::new(lab(), &format!("{UDP} {flags}"));
    let (contents, idle) = (served.put_file(3_000_000), served.http3(V4).await);
    idle.expect_file(&contents).await;
    let copy = served.root().with_file_name("copy");
    let mut slow = served.lab.client.command("curl");
    let words = "--noproxy * -sSk --limit-rate 1M https://10.77.0.1:4433/file -o";
    slow.args(words.split(' ')).arg(&copy);
    let mut slow = slow.spawn().unwrap();
    eventually("the download's start", || copy.exists()).await;

    let mut old = served.take_over(&format!("{XDP} {flags}"));
    assert!(matches!(
        soon(idle.quic.closed()).await,
        ConnectionError::ApplicationClosed(_)
    ));
    assert!(slow.wait().unwrap().success() && fs::read(copy).unwrap() == contents);
    old.finish().unwrap();
    let curl = |url| served.run(&format!("curl --noproxy '*' -sSkm 50 {url}"));
    assert!(curl("127.0.0.1:9464/metrics").contains("backend=\"xdp\""));
    assert!(curl("-I https://10.77.0.1:4433/file").starts_with("HTTP/1.1 200"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn with_a_key_file_the_clients_of_a_crashed_server_are_reset() {
    let folder = tempfile::tempdir().unwrap();
    for backend in [XDP, URING] {
        let flags = format!("{backend} --key-file {}/keys", folder.path().display());
        let mut served = Served::new(lab(), &format!("{flags} --workers 1"));
        let connection = served.perf(V4).await;
        served.process.stop(Signal::KILL).unwrap();
        served.take_over(&format!("{flags} --workers 1"));
        soon(request(&connection, 1000, 1)).await.unwrap_err();
        assert_eq!(connection.close_reason(), Some(ConnectionError::Reset));
    }
}

#[tokio::test]
async fn sigterm_cuts_a_download_off_at_the_deadline() {
    let mut served = Served::new(lab(), "--drain-time 200ms");
    served.put_file(30_000_000);
    let http3 = served.http3(V4).await;
    let _unread = http3.request(Method::GET, "/file").await;
    served.process.signal(Signal::TERM).unwrap();
    assert!(matches!(
        soon(http3.quic.closed()).await,
        ConnectionError::ApplicationClosed(_)
    ));
    served.process.finish().unwrap();
}

#[tokio::test]
async fn a_successor_keeps_changed_sources_and_the_old_capture_and_needs_no_standard_output() {
    let folder = tempfile::tempdir().unwrap();
    let capture = folder.path().join("traffic.pcapng");
    let flags = |denied: &str| {
        let denied = denied.replace('+', " --deny 192.0.2.");
        format!("{UDP} --capture {} {denied}", capture.display())
    };
    let mut served = Served::new(lab(), &flags("+1+2+3"));
    served.perf(V4).await.close(0u32.into(), b"");
    output(&mut served.quicpath("sources --remove 192.0.2.1 --deny 192.0.2.4")).unwrap();

    let mut second =
        Process::serve(&mut served.successor(served.quicpath(""), &flags("+1+2+5"))).unwrap();
    served.process.finish().unwrap();
    assert!(
        capture
            .with_added_extension(second.id().to_string())
            .exists()
    );
    let old = fs::metadata(&capture).unwrap();
    assert!(old.len() > 2400, "it has the handshake");

    let mut third = served.successor(served.quicpath(""), &flags("+1+2+5"));
    let full = fs::File::create("/dev/full").unwrap();
    let mut third = third.stdout(full).spawn().unwrap();
    second.finish().unwrap();
    let lists = output(&mut served.quicpath("sources"));
    third.kill().unwrap();
    third.wait().unwrap();
    assert_eq!(
        Vec::from_iter(lists.unwrap().lines()),
        [2, 4, 5].map(|host| format!("deny 192.0.2.{host}/32"))
    );
}

#[tokio::test]
async fn another_users_takeover_socket_does_not_keep_a_server_from_starting() {
    let served = Served::as_nobody(lab(), UDP, &[]);
    let said = complaint(&mut served.successor(served.quicpath(""), UDP));
    // It names the owner, and then only the port stops it.
    assert_names(&said, &["65534", "in use"]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_restart_serves_while_old_processes_finish_their_downloads() {
    for (backend, restart) in [(XDP, "--takeover"), (URING, "")] {
        let flags =
            format!("{backend} --workers 2 --drain-time 1h --user nobody --https --metrics");
        let mut served = Served::new(lab(), &flags);
        let contents = served.put_file(3_000_000);
        let (_old, downloads) = upgrade_thrice_and_kill_the_newest(&mut served, &flags).await;
        let mut command = served.quicpath(&format!("serve --perf {flags} {restart}"));
        served.process = Process::serve(&mut command).unwrap();
        let connection = served.perf(V4).await;
        if backend == XDP {
            served.expect_fast_path(&connection).await;
        }
        assert_eq!(served.total("connections_accepted"), 1);
        assert_eq!(served.fallback("socket_programs"), None);
        for download in downloads {
            assert!(download.await == contents);
        }
        // It can be taken over in turn.
        served.take_over(&flags);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_restart_with_other_workers_or_keys_has_old_processes_make_way() {
    let folder = tempfile::tempdir().unwrap();
    let new_keys = format!("--workers 2 --key-file {}/keys", folder.path().display());
    for change in ["--workers 1", &new_keys] {
        let flags = "--workers 2 --drain-time 1h";
        let mut served = Served::new(lab(), flags);
        served.put_file(3_000_000);
        let (old, _downloads) = upgrade_thrice_and_kill_the_newest(&mut served, flags).await;
        served.take_over(change);
        served.perf(V4).await;
        assert_eq!(served.fallback("key_file"), None);
        for mut process in old {
            process.finish().unwrap();
        }
    }
}

/// Leaves three old processes with a download each, and kills the one that took over last.
async fn upgrade_thrice_and_kill_the_newest(
    served: &mut Served,
    flags: &str,
) -> (Vec<Process>, Vec<impl Future<Output = Vec<u8>> + use<>>) {
    let (mut old, mut downloads) = (Vec::new(), Vec::new());
    for _ in 0..3 {
        let http3 = served.http3(V4).await;
        let mut download = http3.request(Method::GET, "/file").await;
        downloads.push(async move {
            download.read_to(usize::MAX).await.unwrap();
            drop(http3);
            download.body
        });
        old.push(served.take_over(flags));
    }
    // It answers once it has committed. Until then, the one before it would just go on.
    assert_eq!(served.stats()["pid"], served.process.id());
    served.process.stop(Signal::KILL).unwrap();
    (old, downloads)
}
