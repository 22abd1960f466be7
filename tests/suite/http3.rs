//! The file server.

use std::{fs, os::unix::fs::symlink};

use futures_util::future::join_all;
use http::Method;
use quicpath_lab::{Process, get_request};
use quinn::{ReadError, RecvStream, VarInt, WriteError};
use quinn_proto::coding::Codec;
use rustix::process::Signal;

use crate::support::*;

const H3_NO_ERROR: VarInt = VarInt::from_u32(0x100);
const H3_REQUEST_REJECTED: VarInt = VarInt::from_u32(0x10b);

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
async fn without_flags_there_is_a_page_and_xdp_and_no_perf() {
    let lab = lab();
    let server = Process::serve(lab.server.command(built("quicpath")).arg("serve")).unwrap();
    let cpus = lab.server.run("nproc").unwrap();
    assert_eq!(server.ready_field("workers"), Some(cpus.trim()));
    assert_eq!(server.ready_field("backend"), Some("xdp"));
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
async fn an_endless_control_frame_is_not_buffered() {
    const H3_EXCESSIVE_LOAD: u32 = 0x107;
    let served = Served::new(lab(), XDP);
    let quic = soon(served.client().dial(V4, &[b"h3"])).await.unwrap();
    let mut control = quic.open_uni().await.unwrap();
    let settings = [&[0x00, 0x04][..], &long_number(1 << 40), &[0; 300_000]].concat();
    let _ = control.write_all(&settings).await;
    let closed = soon(quic.closed()).await;
    assert!(
        matches!(&closed, quinn::ConnectionError::ApplicationClosed(close) if close.error_code == H3_EXCESSIVE_LOAD.into()),
        "{closed}"
    );
}

fn long_number(number: u64) -> [u8; 8] {
    (3 << 62 | number).to_be_bytes()
}

/// A GET with about this many bytes of cookies.
fn request_with_cookies(len: usize) -> Vec<u8> {
    let cookie = [&[0x55, 98][..], &[b'c'; 98]].concat();
    let fields = [&get_request("/file")[2..], &cookie.repeat(len / 100)].concat();
    [&[0x01][..], &long_number(fields.len() as u64), &fields].concat()
}

#[tokio::test]
async fn an_oversized_request_gets_431_and_leaves_its_connection_alone() {
    for engine in ENGINES {
        let served = Served::new(lab(), &format!("{UDP} {engine} --workers 1"));
        let (contents, http3) = (served.put_file(12_000_000), served.http3(V4).await);
        let mut download = http3.request(Method::GET, "/file").await;
        let sizes = [40_000, 65_000, 66_000, 70_000, 200_000, 3_000_000];
        // HEADERS, an unknown frame, and DATA behind a MAX_PUSH_ID that h3 never finishes.
        let endless = [&[0x01][..], &[0x21], &[0x0d, 0x00, 0x00]]
            .map(|start| [start, &long_number(1 << 40), &vec![0; 20_000_000]].concat());
        let requests = Vec::from_iter(sizes.map(request_with_cookies).into_iter().chain(endless));
        let ask = async |request: &Vec<u8>| {
            let (mut send, mut receive) = http3.quic.open_bi().await.unwrap();
            let sent = soon(send.write_all(request)).await;
            assert!(
                sent.is_ok() || sent == Err(WriteError::Stopped(H3_NO_ERROR)),
                "{sent:?}"
            );
            assert!(sent.is_err() || request.len() < 20_000_000, "all was taken");
            drop(send);
            soon(receive.read_to_end(100)).await.unwrap()
        };
        for response in join_all(requests.iter().map(ask)).await {
            assert_eq!(response.first(), Some(&0x01));
        }
        assert_eq!(
            served.stats()["responses"]["h3"]["by_status"]["431"],
            requests.len()
        );
        download.read_to(usize::MAX).await.unwrap();
        assert!(download.body == contents);
        http3.ping().await;
    }
}

/// Reads the server's control stream up to its GOAWAY, and returns the stream ID in that.
async fn read_goaway(control: &mut RecvStream) -> u64 {
    let number = async |stream: &mut RecvStream| {
        let mut bytes = [0; 8];
        stream.read_exact(&mut bytes[..1]).await.unwrap();
        let len = 1 << (bytes[0] >> 6);
        stream.read_exact(&mut bytes[1..len]).await.unwrap();
        VarInt::decode(&mut &bytes[..]).unwrap().into_inner()
    };
    assert_eq!(number(control).await, 0, "not the control stream");
    loop {
        match [number(control).await, number(control).await] {
            [0x07, _] => return number(control).await,
            [_, len] => control
                .read_exact(&mut vec![0; len as usize])
                .await
                .unwrap(),
        }
    }
}

#[tokio::test]
async fn requests_below_goaways_id_are_answered_and_all_others_are_rejected() {
    for engine in ENGINES {
        let served = Served::new(lab(), &format!("{UDP} {engine} --drain-time 1m"));
        served.put("file", "served");
        let quic = soon(served.client().dial(V4, &[b"h3"])).await.unwrap();
        let mut control = soon(quic.accept_uni()).await.unwrap();
        let request = get_request("/file");
        let begin = async |bytes: &[u8]| {
            let (mut send, receive) = quic.open_bi().await.unwrap();
            send.write_all(bytes).await.unwrap();
            (send, receive)
        };
        // It keeps the connection open, since its headers come last.
        let (mut slow_request, slow_response) = begin(&request[..1]).await;
        eventually("the first request", || served.total("requests") == 1).await;
        served.process.signal(Signal::TERM).unwrap();
        let mut responses = Vec::new();
        for _ in 0..3 {
            responses.push(begin(&request).await.1);
            tokio::task::yield_now().await;
        }
        let first_unserved = soon(read_goaway(&mut control)).await;
        for _ in 0..3 {
            responses.push(begin(&request).await.1);
        }
        let check = async |mut response: RecvStream| {
            let read = soon(response.read_to_end(1000)).await;
            if u64::from(response.id()) < first_unserved {
                assert!(read.unwrap().windows(6).any(|bytes| bytes == b"served"));
            } else {
                assert_eq!(read, Err(ReadError::Reset(H3_REQUEST_REJECTED).into()));
            }
        };
        join_all(responses.into_iter().map(check)).await;
        assert_eq!(served.total("requests_rejected"), 7 - first_unserved / 4);
        slow_request.write_all(&request[1..]).await.unwrap();
        check(slow_response).await;
    }
}

#[tokio::test]
async fn a_clients_goaway_gets_one_that_does_not_disown_its_last_request() {
    let served = Served::new(lab(), UDP);
    let quic = soon(served.client().dial(V4, &[b"h3"])).await.unwrap();
    let mut servers_control = soon(quic.accept_uni()).await.unwrap();
    let (mut send, mut receive) = quic.open_bi().await.unwrap();
    send.write_all(&get_request("/")).await.unwrap();
    send.finish().unwrap();
    soon(receive.read_to_end(1000)).await.unwrap();
    let mut control = quic.open_uni().await.unwrap();
    let (settings, goaway) = ([0x00, 0x04, 0x00], [0x07, 0x01, 0x00]);
    control
        .write_all(&[settings, goaway].concat())
        .await
        .unwrap();
    assert_eq!(soon(read_goaway(&mut servers_control)).await, 4);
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
