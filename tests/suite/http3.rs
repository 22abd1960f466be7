//! The file server.

use std::{fs, os::unix::fs::symlink};

use http::Method;
use quicpath_lab::Process;
use quinn::Dir;
use rustix::process::Signal;

use crate::support::*;

#[tokio::test]
async fn files_have_their_type_and_length_for_get_and_head() {
    let served = Served::new(lab(), XDP);
    let http3 = served.http3(V4).await;
    for (name, url, content_type, len) in [
        ("index.html", "/", "text/html; charset=utf-8", 10),
        ("docs/index.html", "/docs/", "text/html; charset=utf-8", 11),
        ("a.css", "/a.css?v=2", "text/css; charset=utf-8", 65_536),
        ("a.png", "/a.png", "image/png", 65_537),
        ("a.wasm", "/a.wasm", "application/wasm", 262_144),
        (
            "café menu",
            "/caf%C3%A9%20menu",
            "application/octet-stream",
            262_145,
        ),
        ("empty.json", "/empty.json", "application/json", 0),
    ] {
        served.put(name, random_bytes(len));
        for (method, body) in [(Method::GET, random_bytes(len)), (Method::HEAD, Vec::new())] {
            let mut reply = http3.request(method, url).await;
            reply.read_to(usize::MAX).await.unwrap();
            assert_eq!(reply.status, 200, "{url}");
            assert_eq!(reply.headers["content-type"], content_type);
            assert_eq!(reply.headers["content-length"], len.to_string());
            assert!(reply.body == body, "{url}");
        }
    }
    let moved = http3.get("/docs?a=b").await;
    assert_eq!(
        (moved.status, moved.headers["location"].to_str().unwrap()),
        (301, "./docs/?a=b")
    );
    let refused = http3.request(Method::POST, "/").await;
    assert_eq!(
        (refused.status, refused.headers["allow"].to_str().unwrap()),
        (405, "GET, HEAD")
    );
}

#[tokio::test]
async fn nothing_outside_the_root_and_nothing_but_files_is_served() {
    let served = Served::new(lab(), XDP);
    let (root, secret) = (served.root(), served.root().with_file_name("secret"));
    fs::write(&secret, "secret").unwrap();
    served.put("folder/file", "public");
    served.put(".env", "secret");
    symlink(&secret, root.join("absolute")).unwrap();
    symlink("../secret", root.join("relative")).unwrap();
    symlink("..", root.join("up")).unwrap();
    symlink("loop", root.join("loop")).unwrap();
    symlink("folder/../folder/file", root.join("inside")).unwrap();
    served
        .lab
        .server
        .run(&format!("cd {root:?}; mkfifo fifo; mknod zero c 1 5"))
        .unwrap();

    let http3 = served.http3(V4).await;
    let (absolute, long) = (
        format!("/{}", secret.display()),
        format!("/{}", "x".repeat(5000)),
    );
    let urls = "/missing / /folder/ /folder/file/ /../secret /%2e%2e/secret /folder/../../secret /..%2fsecret \
                /absolute /relative /up/secret /loop /.env /fifo /zero /folder/file%00";
    for url in urls
        .split(' ')
        .chain([&*absolute, &*long])
        .collect::<Vec<_>>()
        .repeat(2)
    {
        let reply = http3.get(url).await;
        assert_eq!(
            (reply.status, &reply.body[..]),
            (404, &b"404 Not Found\n"[..]),
            "{url}"
        );
    }
    assert_eq!(http3.get("/inside").await.body, b"public");
}

#[tokio::test]
async fn without_flags_there_is_a_page_and_no_perf_and_no_xdp() {
    let lab = lab();
    let server = Process::serve(lab.server.command(built("quicpath")).arg("serve")).unwrap();
    let cpus = lab.server.run("nproc").unwrap();
    assert_eq!(server.ready_field("workers"), Some(cpus.trim()));
    assert_eq!(lab.server.xdp_program().unwrap(), None);
    let client = Client::on(&lab.client);
    for address in [V4, V6] {
        let http3 = client.http3(address).await;
        assert!(http3.get("/").await.body.starts_with(b"<!doctype html>"));
        assert_eq!(http3.get("/other").await.status, 404);
    }
    for protocol in [quicpath_app::perf::ALPN, quicpath_app::digest::ALPN] {
        soon(client.dial(V4, &[protocol])).await.unwrap_err();
    }
}

#[tokio::test]
async fn a_huge_file_streams_in_bounded_memory_and_is_reset_if_it_shrinks() {
    let served = Served::new(lab(), "--backend udp --workers 1");
    let file = fs::File::create(served.root().join("huge")).unwrap();
    file.set_len(5 << 30).unwrap();
    let http3 = served.http3(V4).await;
    let mut reply = http3.request(Method::GET, "/huge").await;
    assert_eq!(reply.headers["content-length"], (5u64 << 30).to_string());
    reply.read_to(150_000_000).await.unwrap();
    let peak_kib = served.thread_status("VmHWM")[0];
    assert!(peak_kib < 80_000, "{peak_kib} KiB");
    file.set_len(1000).unwrap();
    reply.read_to(usize::MAX).await.unwrap_err();
}

#[tokio::test]
async fn a_disk_that_never_answers_stalls_no_other_request() {
    // A FUSE mount without a daemon, which only the server can see.
    let script = "mkdir $0/dead; exec 3<>/dev/fuse
        mount -inc -t fuse -o fd=3,rootmode=40000,user_id=0,group_id=0 dead $0/dead; exec \"$@\"";
    let served = Served::launched(lab(), &format!("{XDP} --workers 1"), |lab, root| {
        let mut command = lab.server.command("unshare");
        command
            .args(["--mount", "sh", "-ec", script])
            .arg(root)
            .arg(built("quicpath"));
        command
    });
    let (contents, http3) = (served.put_file(2_000_000), served.http3(V4).await);
    let threads = served.thread_status("Pid").len();
    // More than a worker has threads for.
    let stuck: [_; 80] = std::array::from_fn(|number| {
        let http3 = http3.clone();
        tokio::spawn(async move { http3.get(&format!("/dead/{number}")).await.status })
    });
    eventually("waiting threads", || {
        served.thread_status("Pid").len() >= threads + 64
    })
    .await;
    http3.expect_file(&contents).await;
    served.http3(V4).await.expect_file(&contents).await;
    assert!(
        stuck
            .iter()
            .filter(|request| !request.is_finished())
            .count()
            >= 64
    );
}

#[tokio::test]
async fn an_endless_frame_is_not_buffered() {
    const H3_EXCESSIVE_LOAD: u32 = 0x107;
    let served = Served::new(lab(), XDP);
    let terabyte = (3u64 << 62 | 1 << 40).to_be_bytes();
    // HEADERS, an unknown frame, SETTINGS, and DATA behind a MAX_PUSH_ID that h3 never finishes.
    let starts = [
        (Dir::Bi, &[0x01][..]),
        (Dir::Bi, &[0x21]),
        (Dir::Uni, &[0x00, 0x04]),
        (Dir::Bi, &[0x0d, 0x00, 0x00]),
    ];
    for (direction, start) in starts {
        let quic = soon(served.client().dial(V4, &[b"h3"])).await.unwrap();
        let mut stream = match direction {
            Dir::Bi => quic.open_bi().await.unwrap().0,
            Dir::Uni => quic.open_uni().await.unwrap(),
        };
        let _ = stream
            .write_all(&[start, &terabyte, &[0; 300_000]].concat())
            .await;
        let closed = soon(quic.closed()).await;
        assert!(
            matches!(&closed, quinn::ConnectionError::ApplicationClosed(close) if close.error_code == H3_EXCESSIVE_LOAD.into()),
            "{closed}"
        );
    }
}

#[tokio::test]
async fn many_small_control_frames_do_not_close_the_connection() {
    let served = Served::new(lab(), XDP);
    let quic = soon(served.client().dial(V4, &[b"h3"])).await.unwrap();
    let mut control = quic.open_uni().await.unwrap();
    let (settings, reserved_frame) = ([0x00, 0x04, 0x00], [0x21, 3, 0, 0, 0]);
    // More than the stream's window, so the server has read most of it when this returns.
    soon(control.write_all(&[&settings, &reserved_frame.repeat(400_000)[..]].concat()))
        .await
        .unwrap();
    assert!(quic.close_reason().is_none());
}

#[tokio::test]
async fn sigterm_finishes_a_download_and_closes_idle_connections() {
    let mut served = Served::new(lab(), XDP);
    let contents = served.put_file(30_000_000);
    let (idle, busy) = (served.http3(V4).await, served.http3(V4).await);
    let mut reply = busy.request(Method::GET, "/file").await;
    served.process.signal(Signal::TERM).unwrap();
    assert!(matches!(
        soon(idle.quic.closed()).await,
        quinn::ConnectionError::ApplicationClosed(_)
    ));
    reply.read_to(usize::MAX).await.unwrap();
    assert!(reply.body == contents);
    soon(busy.quic.closed()).await;
    assert!(served.process.wait().unwrap().success());
    assert_eq!(served.lab.server.xdp_program().unwrap(), None);
}
