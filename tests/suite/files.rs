//! Ranges, conditions, logs and the TCP listener.

use std::{
    fs,
    os::unix::fs::FileExt,
    time::{Duration, UNIX_EPOCH},
};

use http::Method;
use rustix::process::Signal;
use serde_json::Value;

use crate::support::*;

const NOON: &str = "Sun, 09 Sep 2001 12:00:00 GMT";
const BEFORE: &str = "Sun, 09 Sep 2001 11:59:59 GMT";
const AFTER: &str = "Sun, 09 Sep 2001 12:00:01 GMT";

#[tokio::test]
async fn ranges_and_conditions_get_the_status_and_bytes_that_they_call_for() {
    let served = Served::new(lab(), XDP);
    let (contents, http3) = (served.put_file(600_000), served.http3(V4).await);
    let file = fs::File::open(served.root().join("file")).unwrap();
    file.set_modified(UNIX_EPOCH + Duration::from_millis(1_000_036_800_500))
        .unwrap();
    let first = http3.get("/file").await;
    assert_eq!(
        (
            &first.headers["last-modified"],
            &first.headers["accept-ranges"]
        ),
        (
            &NOON.parse::<http::HeaderValue>().unwrap(),
            &"bytes".parse::<http::HeaderValue>().unwrap()
        )
    );
    assert!(first.headers.contains_key("date"));
    let tag = first.headers["etag"].to_str().unwrap();
    let (weak, tail) = (format!("W/{tag}"), ("range", "bytes=-5"));
    for (headers, status, part) in [
        (&[("range", "bytes=1000-300000")][..], 206, 1000..300_001),
        (&[tail], 206, 599_995..600_000),
        (&[("range", "bytes=0-1,5-6")], 200, 0..600_000),
        (&[("range", "bytes=600000-")], 416, 0..0),
        (&[tail, ("if-range", tag)], 206, 599_995..600_000),
        (&[tail, ("if-range", NOON)], 206, 599_995..600_000),
        (&[tail, ("if-range", AFTER)], 200, 0..600_000),
        (&[tail, ("if-range", &weak)], 200, 0..600_000),
        (&[tail, ("if-range", "junk")], 200, 0..600_000),
        (&[tail, ("if-none-match", &weak)], 304, 0..0),
        (&[("if-modified-since", NOON)], 304, 0..0),
        (&[("if-modified-since", BEFORE)], 200, 0..600_000),
        (
            &[("if-none-match", "\"x\""), ("if-modified-since", NOON)],
            200,
            0..600_000,
        ),
        (&[("if-match", &weak)], 412, 0..0),
        (
            &[("if-match", tag), ("if-unmodified-since", BEFORE)],
            200,
            0..600_000,
        ),
        (&[("if-unmodified-since", BEFORE)], 412, 0..0),
    ] {
        let mut reply = http3.request_with(Method::GET, "/file", headers).await;
        reply.read_to(usize::MAX).await.unwrap();
        assert_eq!(reply.status, status, "{headers:?}");
        match status {
            206 => assert_eq!(
                reply.headers["content-range"],
                format!("bytes {}-{}/600000", part.start, part.end - 1)
            ),
            416 => assert_eq!(reply.headers["content-range"], "bytes */600000"),
            _ => {}
        }
        assert!(status >= 400 || reply.body == contents[part], "{headers:?}");
    }
    for odd_time in [
        UNIX_EPOCH - Duration::from_secs(5),
        UNIX_EPOCH + Duration::from_secs(1 << 33),
    ] {
        file.set_modified(odd_time).unwrap();
        assert_eq!(
            http3
                .request_with(Method::HEAD, "/file", &[("if-none-match", tag)])
                .await
                .status,
            200
        );
    }
}

#[tokio::test]
async fn a_range_reaches_past_four_gigabytes_and_dot_files_can_be_shown() {
    let served = Served::new(lab(), "--dot-files");
    let file = fs::File::create(served.root().join(".huge")).unwrap();
    file.write_all_at(b"the end", 5 << 30).unwrap();
    let http3 = served.http3(V6).await;
    let mut reply = http3
        .request_with(Method::GET, "/.huge", &[("range", "bytes=5368709119-")])
        .await;
    reply.read_to(usize::MAX).await.unwrap();
    assert_eq!(reply.body, b"\0the end");
    assert_eq!(http3.get("/../root/.huge").await.status, 404);
}

#[tokio::test]
async fn request_text_stays_text_in_the_access_log() {
    const PATH: &str = "/a%0Ab?\u{202e}\u{85}x=\\";
    for format in ["text", "json"] {
        let served = Served::new(lab(), &format!("--access-log --log-format {format}"));
        assert_eq!(served.http3(V4).await.get(PATH).await.status, 404);
        served.await_log("404").await;
        let log = served.process.log();
        if format == "text" {
            assert!(
                log.is_ascii()
                    && log.contains(&format!("path={PATH:?} status=404 bytes=14 complete=true")),
                "{log}"
            );
            continue;
        }
        let lines: Vec<Value> = log
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect();
        let line = lines.last().unwrap();
        assert_eq!(
            (line["path"].as_str(), line["status"].as_u64()),
            (Some(PATH), Some(404))
        );
        assert!(line["peer"].as_str().unwrap().starts_with("10.77.0.2:"));
    }
}

#[tokio::test]
async fn tcp_serves_the_same_files_with_alt_svc_to_the_same_sources() {
    let served = Served::new(lab(), &format!("{XDP} --https"));
    let text = "0123456789".repeat(100_000);
    served.put("a b.txt", &text);
    let curl = |flags: &str| {
        served
            .lab
            .client
            .run(&format!("curl --noproxy '*' -sSgkm 50 {flags}"))
    };
    assert!(curl("https://[fd77::1]:4433/a%20b.txt").unwrap() == text);
    let part = curl("-i -r 12-14 https://10.77.0.1:4433/a%20b.txt").unwrap();
    assert!(
        part.starts_with("HTTP/1.1 206") && part.ends_with("\r\n234"),
        "{part}"
    );
    assert!(part.contains("alt-svc: h3=\":4433\"; ma=86400"), "{part}");
    for (flags, status) in [
        (
            "--path-as-is https://10.77.0.1:4433/../root/a%20b.txt",
            "404",
        ),
        (
            &format!("-H X:{} https://10.77.0.1:4433/", "x".repeat(40_000)),
            "431",
        ),
    ] {
        assert_eq!(
            curl(&format!("-o /dev/null -w %{{http_code}} {flags}")).unwrap(),
            status
        );
    }
    quicpath_lab::output(&mut served.quicpath("sources --deny 10.77.0.2")).unwrap();
    curl("https://10.77.0.1:4433/").unwrap_err();
    assert_eq!(served.stats()["https"]["connections_denied"], 1);
}

#[tokio::test]
async fn http_1_1_needs_one_valid_host() {
    let served = Served::new(lab(), "--https");
    served.put("index.html", "home");
    for (head, status) in [
        (r"HTTP/1.1\r\nHost: example.com", "200"),
        (r"HTTP/1.1\r\nHost:", "200"),
        (r"HTTP/1.0", "200"),
        (r"HTTP/1.1", "400"),
        (r"HTTP/1.1\r\nHost: a\r\nHost: b", "400"),
        (r"HTTP/1.1\r\nHost: a b", "400"),
        (r"HTTP/1.1\r\nHost: user@example.com", "400"),
    ] {
        let script = format!(
            r"printf 'GET / {head}\r\nConnection: close\r\n\r\n' |
              timeout 50 openssl s_client -quiet -connect {V4}"
        );
        let reply = served.lab.client.run(&script).unwrap();
        assert_eq!(reply.split(' ').nth(1), Some(status), "{head}");
    }
}

#[tokio::test]
async fn types_are_the_registered_ones_and_a_file_may_name_its_own_encoding() {
    let served = Served::new(lab(), UDP);
    let http3 = served.http3(V4).await;
    let files: [(&str, &[u8], &str); _] = [
        ("a.html", b"<META Charset=latin1>caf\xe9", "text/html"),
        (
            "b.html",
            b"<meta http-equiv=content-type content='text/html; charset=koi8-r'>",
            "text/html",
        ),
        (
            "c.html",
            "<meta name=a>On the charset of a café</p>".as_bytes(),
            "text/html; charset=utf-8",
        ),
        ("a.css", b"@charset \"latin1\";", "text/css"),
        ("a.xml", b"<?xml encoding='latin1'?>", "text/xml"),
        ("a.mjs", b"", "text/javascript; charset=utf-8"),
        ("a.m4s", b"", "video/iso.segment"),
        ("A.M4A", b"", "audio/mp4"),
        ("a.m3u8", b"", "application/vnd.apple.mpegurl"),
        ("a.ts", b"", "video/mp2t"),
        ("a.woff", b"", "font/woff"),
    ];
    for (name, contents, content_type) in files {
        served.put(name, contents);
        for method in [Method::GET, Method::HEAD] {
            let reply = http3.request(method, &format!("/{name}")).await;
            assert_eq!(reply.headers["content-type"], content_type, "{name}");
        }
        assert_eq!(http3.get(&format!("/{name}")).await.body, contents);
    }
}

#[tokio::test]
async fn sighup_follows_a_root_that_was_pointed_elsewhere_or_replaced() {
    let served = Served::launched(lab(), UDP, |lab, root| {
        let script = format!("cd {root:?}/..; mv root one; echo one >one/file; ln -s one root");
        lab.server.run(&script).unwrap();
        lab.server.command(built("quicpath"))
    });
    let (http3, root) = (served.http3(V4).await, served.root());
    let deploy = |script: &str| {
        let script = format!("cd {:?}; {script}", root.parent().unwrap());
        served.lab.server.run(&script).unwrap();
        served.process.signal(Signal::HUP).unwrap();
    };
    for (script, contents) in [
        ("mkdir two; echo two >two/file; ln -sfn two root", "two\n"),
        ("mv two old; mkdir two; echo new >two/file", "new\n"),
    ] {
        deploy(script);
        soon(async { while http3.get("/file").await.body != contents.as_bytes() {} }).await;
    }
    deploy("ln -sfn missing root");
    served.await_log("the old root stays in service").await;
    assert_eq!(http3.get("/file").await.body, b"new\n");
}
