//! Ranges, conditions, logs and the TCP listener.

use std::{
    fs,
    io::Read,
    os::unix::fs::FileExt,
    path::Path,
    process::Stdio,
    time::{Duration, UNIX_EPOCH},
};

use http::Method;
use rustix::process::Signal;
use serde_json::Value;

use crate::support::*;

const BEFORE: &str = "Sun, 09 Sep 2001 11:59:59 GMT";
const AFTER: &str = "Fri, 01 Jan 2100 00:00:00 GMT";

/// The entity tag and the date, which a file has once the second of its last change is over.
async fn validators(http3: &Http3, path: &str) -> [String; 2] {
    soon(async {
        loop {
            let headers = http3.request(Method::HEAD, path).await.headers;
            if let Some(date) = headers.get("last-modified") {
                return [&headers["etag"], date].map(|value| value.to_str().unwrap().into());
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    })
    .await
}

/// As `cp -p` does with a file of the same size and time.
fn rewrite_with_old_time(path: &Path, byte: u8) {
    let before = fs::metadata(path).unwrap();
    let file = fs::File::options().write(true).open(path).unwrap();
    file.write_all_at(&vec![byte; before.len() as usize], 0)
        .unwrap();
    file.set_modified(before.modified().unwrap()).unwrap();
}

#[tokio::test]
async fn ranges_and_conditions_get_the_status_and_bytes_that_they_call_for() {
    let served = Served::new(lab(), XDP);
    let (contents, http3) = (served.put_file(600_000), served.http3(V4).await);
    let [tag, date] = &validators(&http3, "/file").await;
    let (tag, date, first) = (&**tag, &**date, http3.get("/file").await);
    assert_eq!(first.headers["accept-ranges"], "bytes");
    assert!(first.headers.contains_key("date"));
    let (weak, tail) = (format!("W/{tag}"), ("range", "bytes=-5"));
    for (headers, status, part) in [
        (&[("range", "bytes=1000-300000")][..], 206, 1000..300_001),
        (&[tail], 206, 599_995..600_000),
        (&[("range", "bytes=0-1,5-6")], 200, 0..600_000),
        (&[("range", "bytes=600000-")], 416, 0..0),
        (&[tail, ("if-range", tag)], 206, 599_995..600_000),
        (&[tail, ("if-range", date)], 206, 599_995..600_000),
        (&[tail, ("if-range", AFTER)], 200, 0..600_000),
        (&[tail, ("if-range", &weak)], 200, 0..600_000),
        (&[tail, ("if-range", "junk")], 200, 0..600_000),
        (&[tail, ("if-none-match", &weak)], 304, 0..0),
        (&[("if-modified-since", date)], 304, 0..0),
        (&[("if-modified-since", BEFORE)], 200, 0..600_000),
        (
            &[("if-none-match", "\"x\""), ("if-modified-since", date)],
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
        (&[("if-unmodified-since", AFTER)], 200, 0..600_000),
        (
            &[tail, ("if-unmodified-since", date)],
            206,
            599_995..600_000,
        ),
        // The client may have a newer file, which a rollback has undone.
        (&[tail, ("if-unmodified-since", AFTER)], 412, 0..0),
        (&[("if-modified-since", AFTER)], 200, 0..600_000),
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
    let file = fs::File::open(served.root().join("file")).unwrap();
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
async fn a_root_that_was_pointed_elsewhere_or_replaced_is_followed() {
    let served = Served::launched(lab(), UDP, |lab, root| {
        let script = format!("cd {root:?}/..; mv root one; echo one >one/file; ln -s one root");
        lab.server.run(&script).unwrap();
        lab.server.command(built("quicpath"))
    });
    let (http3, root) = (served.http3(V4).await, served.root());
    let deploy = |script: &str| {
        let script = format!("cd {:?}; {script}", root.parent().unwrap());
        served.lab.server.run(&script).unwrap();
    };
    for (script, contents) in [
        ("mkdir two; echo two >two/file; ln -sfn two root", "two\n"),
        ("mv two old; mkdir two; echo new >two/file", "new\n"),
    ] {
        deploy(script);
        soon(async { while http3.get("/file").await.body != contents.as_bytes() {} }).await;
    }
    deploy("ln -sfn missing root");
    served.process.signal(Signal::HUP).unwrap();
    served.await_log("--root").await;
    assert_eq!(http3.get("/file").await.body, b"new\n");
}

#[tokio::test]
async fn a_changed_file_never_validates() {
    let served = Served::new(lab(), &format!("{UDP} --workers 1"));
    let http3 = served.http3(V4).await;
    // One that is kept in memory, one that the worker reads, and one that another thread reads.
    let files = [("small", 10), ("medium", 30_000), ("large", 300_000)];
    for (name, len) in files {
        served.put(name, vec![0; len]);
    }
    for (name, len) in files {
        let (url, path) = (format!("/{name}"), served.root().join(name));
        let mut known = validators(&http3, &url).await.to_vec();
        // A busy kernel's clock for files can lag by more than its tick.
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        // Some of these versions share a second.
        for byte in 1..=3 {
            rewrite_with_old_time(&path, byte);
            for validator in &known {
                let (differs, is_same) = if validator.starts_with('"') {
                    ("if-none-match", "if-match")
                } else {
                    ("if-modified-since", "if-unmodified-since")
                };
                let tail = ("range", "bytes=5-");
                for (headers, status) in [
                    (&[(differs, &**validator)][..], 200),
                    (&[tail, ("if-range", validator)], 200),
                    (&[tail, (is_same, validator)], 412),
                ] {
                    let mut reply = http3.request_with(Method::GET, &url, headers).await;
                    reply.read_to(usize::MAX).await.unwrap();
                    assert_eq!(reply.status, status, "{name}: {headers:?}");
                    assert!(status == 412 || reply.body == vec![byte; len], "{name}");
                }
            }
            let headers = http3.get(&url).await.headers;
            let given = ["etag", "last-modified"]
                .iter()
                .filter_map(|&name| headers.get(name));
            known.extend(given.map(|value| value.to_str().unwrap().to_owned()));
        }
    }
}

#[tokio::test]
async fn a_file_that_changes_during_its_download_comes_as_one_version_or_not_at_all() {
    type Change = fn(&Path);
    // More than all buffers on the way hold.
    const LEN: usize = 24_000_000;
    let served = Served::new(lab(), &format!("{UDP} --https"));
    let (http3, path) = (served.http3(V4).await, served.root().join("file"));
    let changes: [(Change, bool); _] = [
        (|path| fs::write(path, vec![2; LEN]).unwrap(), false),
        (|path| rewrite_with_old_time(path, 2), false),
        (
            |path| {
                fs::write(path.with_extension("new"), "new").unwrap();
                fs::rename(path.with_extension("new"), path).unwrap();
            },
            true,
        ),
    ];
    for (change, ends_whole) in changes {
        served.put("file", vec![1; LEN]);
        let mut downloads = Vec::new();
        for (headers, flags, len) in [
            (&[][..], "", LEN),
            (&[("range", "bytes=7-")], "-r 7-", LEN - 7),
        ] {
            let mut reply = http3.request_with(Method::GET, "/file", headers).await;
            reply.read_to(1).await.unwrap();
            let mut curl = served.lab.client.command("curl");
            curl.args(format!("--noproxy * -skm 50 https://{V4}/file {flags}").split_whitespace());
            let mut curl = curl.stdout(Stdio::piped()).spawn().unwrap();
            curl.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
            downloads.push((reply, curl, len));
        }
        change(&path);
        for (mut reply, curl, len) in downloads {
            let is_whole = reply.read_to(usize::MAX).await.is_ok();
            let by_tcp = curl.wait_with_output().unwrap();
            assert_eq!([is_whole, by_tcp.status.success()], [ends_whole; 2]);
            assert_eq!(
                [reply.body.len() == len, by_tcp.stdout.len() + 1 == len],
                [ends_whole; 2]
            );
            assert!(!reply.body.contains(&2) && !by_tcp.stdout.contains(&2));
        }
    }
}

/// The file's times are set when the write begins, and do not move while it goes on.
#[tokio::test]
async fn a_request_waits_for_a_write_that_is_under_way() {
    const LEN: usize = 400_000_000;
    let served = Served::new(lab(), UDP);
    let (http3, file) = (
        served.http3(V4).await,
        fs::File::create_new(served.root().join("file")).unwrap(),
    );
    file.set_len(LEN as u64).unwrap();
    let (writer, megabyte) = (file.try_clone().unwrap(), vec![1; 1_000_000]);
    let writing = std::thread::spawn(move || {
        let parts = vec![std::io::IoSlice::new(&megabyte); LEN / megabyte.len()];
        rustix::io::pwritev(writer, &parts, 0).unwrap()
    });
    let has_begun = || {
        let mut first = [0];
        file.read_exact_at(&mut first, 0).unwrap();
        first == [1]
    };
    eventually("the write", has_begun).await;
    let mut reply = http3
        .request_with(Method::GET, "/file", &[("range", "bytes=-3")])
        .await;
    reply.read_to(usize::MAX).await.unwrap();
    assert_eq!((writing.join().unwrap(), reply.body), (LEN, vec![1; 3]));
}

/// The server has a small disk of its own, which the test reaches through its `/proc` entry.
fn serve_with_small_disk(disk: &Path, script: &str, flags: &str) -> (Served, std::path::PathBuf) {
    let script = format!("mount -t tmpfs -o size=64k none $0; {script}");
    let served = Served::launched(lab(), &format!("{UDP} {flags}"), |lab, _| {
        let mut command = lab.server.command("unshare");
        command
            .args(["--mount", "sh", "-ec", &script])
            .arg(disk)
            .arg(built("quicpath"));
        command
    });
    let seen_from_here = format!("/proc/{}/root{}", served.process.id(), disk.display());
    (served, seen_from_here.into())
}

fn lines_dropped(served: &Served) -> usize {
    served.stats()["log"]["lines_dropped"].as_u64().unwrap() as usize
}

#[tokio::test]
async fn each_line_that_a_full_disk_loses_is_counted_and_none_is_torn() {
    for redirection in [">", ">>"] {
        let folder = tempfile::tempdir().unwrap();
        let script = format!("head -c 56k /dev/zero >$0/filler; exec \"$@\" 2{redirection}$0/log");
        let (served, disk) =
            serve_with_small_disk(folder.path(), &script, "--access-log --log-format json");
        let http3 = served.http3(V4).await;
        let log = || fs::read_to_string(disk.join("log")).unwrap();
        let written = || log().matches("\"status\":404").count();
        for requests in [200, 400] {
            for _ in 0..200 {
                http3.ping().await;
            }
            eventually("every line", || {
                written() + lines_dropped(&served) == requests
            })
            .await;
            let _ = fs::remove_file(disk.join("filler"));
        }
        assert!((1..200).contains(&lines_dropped(&served)));
        for line in log().lines() {
            serde_json::from_str::<Value>(line).expect(line);
        }
    }
}

#[tokio::test]
async fn the_lost_lines_of_a_key_log_and_of_a_qlog_are_counted() {
    // Each handshake has at least four secrets, and as many events.
    for start in ["SSLKEYLOGFILE=$0/keys exec \"$@\"", "exec \"$@\" --qlog $0"] {
        let folder = tempfile::tempdir().unwrap();
        let script = format!("head -c 64k /dev/zero >$0/filler; {start}");
        let (served, _) = serve_with_small_disk(folder.path(), &script, "");
        for _ in 0..2 {
            let before = lines_dropped(&served);
            served.http3(V4).await.quic.close(0x100u32.into(), b"");
            eventually("lost lines", || lines_dropped(&served) >= before + 4).await;
        }
    }
}
