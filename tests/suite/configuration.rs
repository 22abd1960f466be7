//! The configuration file, and certificates in all their forms.

use std::{fs, path::Path, process::Command};

use quicpath_lab::{Process, output};
use rustix::process::Signal;
use rustls::pki_types::CertificateDer;

use crate::support::*;

fn check_command(folder: &Path, flags: &str) -> Command {
    let mut command = Command::new(built("quicpath"));
    command
        .current_dir(folder)
        .args(["serve", "--check"])
        .args(flags.split_whitespace());
    command
}

fn shell(folder: &Path, script: &str) {
    output(Command::new("sh").current_dir(folder).args(["-ec", script])).unwrap();
}

#[tokio::test]
async fn a_file_sets_flags_however_it_was_saved_and_the_command_line_overrides_it() {
    let (lab, folder) = (lab(), tempfile::tempdir().unwrap());
    let (config, text) = (
        folder.path().join("a.toml"),
        "\u{feff}# Café\r\nroot = 'site'\r\nworkers = 3\r\nbackend = \"udp\"\r\n\
        listen = [\r\n'10.77.0.1:4433',\r\n'[::1]:4434']\r\ndot_files = true\r\nperf = false\r\nmetrics = true\r\nlb-config = 1",
    );
    fs::write(&config, text).unwrap();
    shell(folder.path(), "mkdir site; printf hidden > site/.file");
    let mut command = lab.server.command(built("quicpath"));
    let server = Process::serve(
        command
            .args(["serve", "--workers=1", "--server-id", "07", "--config"])
            .arg(config),
    )
    .unwrap();
    assert_eq!(
        server.ready_line(),
        "ready backend=udp zero_copy=false workers=1 listen=10.77.0.1:4433,[::1]:4434 metrics=127.0.0.1:9464"
    );
    assert_eq!(
        Client::on(&lab.client)
            .http3(V4)
            .await
            .get("/.file")
            .await
            .body,
        b"hidden"
    );
}

#[test]
fn the_spellings_that_people_try_first_are_accepted() {
    let (lab, folder) = (lab(), tempfile::tempdir().unwrap());
    let config = folder.path().join("a.toml");
    let cpu = (0..).find(|&cpu| rustix::thread::sched_getaffinity(None).unwrap().is_set(cpu));
    let text = format!(
        "interface = 'eth0'\nlisten = [443, ':444', '*:445']\nzero-copy = false\npin = true\n\
         junk-rate = false\ncpus = '{0},{0}-{0}'",
        cpu.unwrap()
    );
    fs::write(&config, text).unwrap();
    let mut command = lab.server.command(built("quicpath"));
    let server = Process::serve(command.args(["serve", "--config"]).arg(&config)).unwrap();
    assert_eq!(
        server.ready_line(),
        "ready backend=xdp zero_copy=false workers=1 listen=[::]:443,[::]:444,[::]:445"
    );
    fs::write(&config, "iface = 'eth0'\nlisten = 80\nzero-copy = true").unwrap();
    let mut command = lab.server.command(built("quicpath"));
    let said = complaint(command.args(["serve", "--check", "--config"]).arg(config));
    assert!(said.contains("zero-copy"), "{said}");
}

#[test]
fn letter_case_does_not_matter_in_any_choice() {
    let (lab, folder) = (lab(), tempfile::tempdir().unwrap());
    let quicpath = |words: &str| {
        let mut command = lab.server.command(built("quicpath"));
        command.current_dir(&folder).args(words.split_whitespace());
        command
    };
    let settings = [
        ("backend", "UDP"),
        ("Engine", "Quinn"),
        ("zero-copy", "OFF"),
        ("tx", "Auto"),
        ("pin", "oFF"),
        ("retry", "ALWAYS"),
        ("log-format", "JSON"),
        ("junk-rate", "Off"),
        ("server-id", "0XAB"),
    ];
    let lines = settings.map(|(key, value)| format!("{key} = {value:?}\n"));
    fs::write(folder.path().join("a.toml"), lines.concat()).unwrap();
    let flags = settings.map(|(key, value)| format!("--{} {value} ", key.to_lowercase()));
    for words in ["--config a.toml", &flags.concat()] {
        let server = Process::serve(&mut quicpath(&format!("serve {words}"))).unwrap();
        assert_eq!(server.ready_field("backend"), Some("udp"));
    }
    // The words are checked in order, so help is reached only if the choice was taken.
    for words in [
        "get --engine QUINN",
        "perf --datagrams Fan-Out",
        "generate BASH",
    ] {
        output(&mut quicpath(&format!("{words} --verbose --help"))).unwrap();
        complaint(&mut quicpath(&format!("{words}x --verbose --help")));
    }
}

#[test]
fn a_damaged_certificate_of_a_chain_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let made = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    let (pem, der, key) = (
        made.cert.pem(),
        made.cert.der(),
        made.signing_key.serialize_pem(),
    );
    fs::write(folder.path().join("key"), format!("{}\n{key}", &pem[..99])).unwrap();
    let lines = Vec::from_iter(pem.split_inclusive('\n'));
    let (without_end, without_a_line) = (
        lines[..3].concat(),
        [&lines[..2], &lines[3..]].concat().concat(),
    );
    for (chain, number) in [
        ([&pem, &pem[..200]].concat().into_bytes(), 2),
        ([pem.trim_end(), &pem[..200]].concat().into_bytes(), 2),
        ([&pem, &pem[..8]].concat().into_bytes(), 2),
        ([&*pem, &without_end, &pem].concat().into_bytes(), 2),
        ([&*pem, &pem, &without_a_line].concat().into_bytes(), 3),
        ([&*without_end, &pem].concat().into_bytes(), 1),
        ([der, &der[..200]].concat(), 2),
    ] {
        fs::write(folder.path().join("chain"), chain).unwrap();
        let said = complaint(&mut check_command(folder.path(), "--cert chain --key key"));
        assert!(said.contains(&format!("number {number}")), "{said}");
    }
    // The key is intact, though what comes before it is not.
    fs::write(folder.path().join("chain"), pem).unwrap();
    output(&mut check_command(folder.path(), "--cert chain --key key")).unwrap();
}

#[test]
fn a_mistake_in_the_file_is_told_with_its_line_and_what_to_mend() {
    let folder = tempfile::tempdir().unwrap();
    let complaint_about = |text: &[u8]| {
        fs::write(folder.path().join("a.toml"), text).unwrap();
        let said = complaint(&mut check_command(folder.path(), "--config a.toml"));
        assert_eq!(said.lines().count(), 1, "{said}");
        said
    };
    for (text, line, named) in [
        (&b"\r\n\r\nwokrers = 2"[..], 3, &["wokrers", "workers"][..]),
        (b"\r\rworkers = 'many'", 3, &["workers", "many"]),
        (b"workers = 'auto'", 1, &["workers", "auto"]),
        (b"workers = \"\"\"1\n2\"\"\"", 1, &["workers"]),
        (b"deny = [\n'10.0.0.0/8',\n'10/8']", 3, &["deny", "10/8"]),
        (b"deny = '::1, ::2'", 1, &["deny", "::1, ::2"]),
        (b"listen = 'localhost:443'", 1, &["listen", "localhost"]),
        (b"backend = 'dpdk'", 1, &["dpdk", "auto, xdp, uring, udp"]),
        (b"retry = true", 1, &["retry", "auto, always"]),
        (b"perf = 'yes'", 1, &["perf", "true"]),
        (b"root = ['a', 'b']", 1, &["root", "DIR"]),
        (b"root = false", 1, &["root", "DIR"]),
        (b"root = ''", 1, &["root", "DIR"]),
        (b"max-burst = 1\nmax_burst = 2", 2, &["max-burst"]),
        (b"iface = 'a'\ninterface = 'b'", 2, &["interface"]),
        (b"port = 443", 1, &["port", "--help"]),
        (b"gzip = true", 1, &["gzip", "--help"]),
        (b"[server]\nperf = true", 1, &["server"]),
        (b"\n# caf\xe9", 2, &["UTF-8"]),
        // As for a shell, YAML, an INI file or nginx.
        (b"\nroot = /srv", 2, &["TOML"]),
        (b"listen = 1\nlisten = 2", 2, &["TOML"]),
        (b"listen = :443", 1, &["TOML"]),
        (b"listen [::]:443;", 1, &["TOML"]),
        (b"listen = [1, [::]:2]", 1, &["TOML"]),
        (b"ssl_certificate a.pem;", 1, &["TOML"]),
        (b"interface: eth0 # the NIC", 1, &["TOML"]),
        ("iface = “eth0”".as_bytes(), 1, &["TOML"]),
        (b"--https", 1, &["TOML"]),
        (b"https = No", 1, &["TOML"]),
        (b"; a comment", 1, &["TOML"]),
    ] {
        let said = complaint_about(text);
        assert!(said.contains(&format!("a.toml, line {line}:")), "{said}");
        assert!(named.iter().all(|name| said.contains(name)), "{said}");
    }
    for (text, named) in [
        ("iface = 'missing0'", "missing0"),
        ("user = 'no one'", "no one"),
        ("server-id = 'aabbccdd'", "1 to 3"),
    ] {
        let said = complaint_about(text.as_bytes());
        assert!(said.contains(named), "{said}");
    }
    for secret in [
        "lb-key = 8f95f092",
        "lb-key = '8f95f092'",
        "LB_KEY = 8095092",
    ] {
        let said = complaint_about(secret.as_bytes());
        assert!(said.contains("line 1:") && !said.contains("092"), "{said}");
    }
}

#[test]
fn every_line_ending_and_byte_order_mark_gives_the_same_settings() {
    let (lab, folder) = (lab(), tempfile::tempdir().unwrap());
    let config = folder.path().join("a.toml");
    let lines = ["\u{feff}# Café", "  Workers=3\t", "listen = [", "4434 ]"];
    let utf_16 = |bytes: fn(u16) -> [u8; 2]| {
        Vec::from_iter(lines.join("\r\n").encode_utf16().flat_map(bytes))
    };
    for text in [
        lines.join("\r").into_bytes(),
        utf_16(u16::to_le_bytes),
        utf_16(u16::to_be_bytes),
    ] {
        fs::write(&config, text).unwrap();
        let mut command = lab.server.command(built("quicpath"));
        let server = Process::serve(command.args(["serve", "--config"]).arg(&config)).unwrap();
        assert_eq!(server.ready_field("workers"), Some("3"));
        assert_eq!(server.ready_field("listen"), Some("[::]:4434"));
    }
}

#[test]
fn a_lease_is_from_100_ms_to_25_s_as_a_flag_and_as_a_key() {
    let (lab, folder) = (lab(), tempfile::tempdir().unwrap());
    let config = folder.path().join("a.toml");
    for (time, is_valid) in [
        ("99ms", false),
        ("100ms", true),
        ("25s", true),
        ("26s", false),
    ] {
        fs::write(&config, format!("lease = '{time}'")).unwrap();
        for setting in [
            format!("--lease {time}"),
            format!("--config {}", config.display()),
        ] {
            let mut check = crate::start_up::serve(&lab, &format!("--check {XDP} {setting}"));
            if is_valid {
                assert_eq!(output(&mut check).unwrap(), "ok\n");
            } else {
                let said = complaint(&mut check);
                let names_both = said.contains(time) && said.contains("25 s");
                assert!(names_both && said.lines().count() == 1, "{said}");
            }
        }
    }
}

#[test]
fn every_flag_is_a_key() {
    let folder = tempfile::tempdir().unwrap();
    let help = output(Command::new(built("quicpath")).args(["serve", "-h"])).unwrap();
    let names = help
        .lines()
        .filter_map(|line| line.trim().strip_prefix("--")?.split([' ', '[']).next());
    let names: Vec<_> = names.chain(["verbose"]).collect();
    assert!(names.len() > 30, "{help}");
    for name in names {
        fs::write(folder.path().join("a.toml"), format!("{name} = 1979-05-27")).unwrap();
        let said = complaint(&mut check_command(folder.path(), "--config a.toml"));
        assert_eq!(
            said.contains(&format!("no key {name:?}")),
            ["config", "check"].contains(&name),
            "{said}"
        );
    }
}

#[test]
fn every_usual_key_type_and_encoding_is_read_or_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    for kind in [
        "rsa:2048",
        "ec -pkeyopt ec_paramgen_curve:P-256",
        "ec -pkeyopt ec_paramgen_curve:P-384",
        "ec -pkeyopt ec_paramgen_curve:P-521",
        "ed25519",
    ] {
        shell(
            folder,
            &format!(
                "openssl req -x509 -newkey {kind} -nodes -subj /CN=a -keyout key.pem -out cert.pem
             openssl pkey -in key.pem -traditional -out old.pem || cp key.pem old.pem
             openssl pkey -in key.pem -outform DER -out old.der
             openssl pkcs8 -topk8 -nocrypt -in key.pem -outform DER -out key.der
             openssl x509 -in cert.pem -outform DER -out cert.der
             cat cert.der cert.der > chain.der
             (openssl x509 -text -in cert.pem; cat key.pem cert.pem) | sed 's/$/\\r/' > all.pem"
            ),
        );
        for (cert, key) in [
            ("cert.pem", "old.pem"),
            ("cert.der", "key.der"),
            ("chain.der", "old.der"),
            ("all.pem", "all.pem"),
        ] {
            assert_eq!(
                output(&mut check_command(
                    folder,
                    &format!("--cert {cert} --key {key}")
                ))
                .unwrap(),
                "ok\n"
            );
        }
    }
    shell(
        folder,
        "openssl pkcs8 -topk8 -passout pass:x -in key.pem -outform DER -out locked.der
        openssl pkcs12 -export -passout pass:x -in cert.pem -inkey key.pem -out all.p12
        openssl crl2pkcs7 -nocrl -certfile cert.pem -outform DER -out all.p7b",
    );
    for (cert, key, named) in [
        ("cert.pem", "locked.der", ["--key", "openssl pkey"]),
        ("all.p12", "key.pem", ["--cert", "openssl pkcs12"]),
        ("cert.pem", "all.p12", ["--key", "openssl pkcs12"]),
        ("all.p7b", "key.pem", ["--cert", "openssl pkcs7"]),
        ("key.der", "cert.der", ["--cert", "key.der"]),
        ("cert.der", "cert.der", ["--key", "cert.der"]),
    ] {
        let said = complaint(&mut check_command(
            folder,
            &format!("--cert {cert} --key {key}"),
        ));
        assert!(named.iter().all(|name| said.contains(name)), "{said}");
    }
}

#[tokio::test]
async fn sighup_brings_a_new_certificate_and_a_bad_one_leaves_the_old() {
    let folder = tempfile::tempdir().unwrap();
    let [cert, key] = ["cert.pem", "key.pem"].map(|name| folder.path().join(name));
    let [old, new] =
        [0; 2].map(|_| rcgen::generate_simple_self_signed(["localhost".into()]).unwrap());
    fs::write(&cert, old.cert.pem()).unwrap();
    fs::write(&key, old.signing_key.serialize_pem()).unwrap();
    let served = Served::new(
        lab(),
        &format!("--cert {} --key {}", cert.display(), key.display()),
    );
    let shown = async || {
        let chain = served.client().perf(V4).await.peer_identity().unwrap();
        chain.downcast::<Vec<CertificateDer>>().unwrap().remove(0)
    };
    fs::write(&cert, new.cert.pem()).unwrap();
    served.process.signal(Signal::HUP).unwrap();
    served.await_log("key.pem").await;
    assert_eq!(shown().await, *old.cert.der());
    fs::write(&key, new.signing_key.serialize_pem()).unwrap();
    served.process.signal(Signal::HUP).unwrap();
    soon(async { while shown().await != *new.cert.der() {} }).await;
}

#[test]
fn check_foresees_what_the_start_refuses_and_changes_nothing() {
    let (lab, folder) = (lab(), public_folder());
    lab.server
        .run("ip link add br0 type bridge; ip link set br0 up")
        .unwrap();
    let serve = |flags: &str| {
        let mut command = crate::start_up::serve(&lab, flags);
        command.current_dir(&folder);
        command
    };
    let mut missed = Vec::new();
    for (flags, cause) in [
        ("--key-file missing/keys", "missing/keys"),
        ("--key-file /dev/null/keys", "Not a directory"),
        ("--capture missing/capture", "missing/capture"),
        ("--capture .", "Is a directory"),
        ("--capture capture --user nobody", "Permission denied"),
        ("--iface lo --backend xdp", "Ethernet"),
        ("--iface br0 --backend xdp", "br0"),
        ("--iface eth0 --zero-copy on", "zero-copy"),
        ("--listen 10.77.0.3:4433", "10.77.0.3:4433"),
    ] {
        let checked = serve(flags).arg("--check").output().unwrap();
        let said = String::from_utf8(checked.stderr).unwrap();
        if checked.status.success() || !said.contains(cause) {
            missed.push(format!("{flags}: {said}"));
        } else {
            assert_eq!(said, complaint(&mut serve(flags)));
        }
    }
    assert!(missed.is_empty(), "{missed:#?}");

    let good = format!("{XDP} --key-file keys --capture capture");
    assert_eq!(output(serve(&good).arg("--check")).unwrap(), "ok\n");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    let _running = Process::serve(&mut serve(&good)).unwrap();
    let program = lab.server.xdp_program().unwrap();
    assert_eq!(output(serve(&good).arg("--check")).unwrap(), "ok\n");
    assert_eq!(lab.server.xdp_program().unwrap(), program);
}

#[test]
fn check_foresees_missing_privileges() {
    let (lab, (_folder, program)) = (lab(), public_copy());
    for (flags, cause) in [
        (XDP, "CAP_BPF"),
        ("--listen [::]:443", "CAP_NET_BIND_SERVICE"),
        ("--user daemon", "user 1"),
    ] {
        let mut command = lab.server.command_with(&AS_NOBODY, &program);
        let said = complaint(command.args(["serve", "--check"]).args(flags.split(' ')));
        assert!(said.contains(cause), "{said}");
    }
}

#[tokio::test]
async fn check_start_and_reload_warn_of_a_certificate_that_is_out_of_date() {
    let (folder, key) = (
        tempfile::tempdir().unwrap(),
        rcgen::KeyPair::generate().unwrap(),
    );
    let issue = |first_year, last_year| {
        let mut params = rcgen::CertificateParams::new(["localhost".into()]).unwrap();
        params.not_before = rcgen::date_time_ymd(first_year, 1, 1);
        params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
        params.self_signed(&key).unwrap().pem()
    };
    let path = folder.path().join("all.pem");
    let save = |chain: &str| fs::write(&path, key.serialize_pem() + chain).unwrap();
    let flags = format!("{UDP} --cert {0} --key {0}", path.display());
    let (valid, expired) = (issue(2000, 4000), issue(2000, 2001));
    for (chain, warning) in [
        (expired.clone(), Some(["certificate 1 ", "2001"])),
        (valid.clone() + &expired, Some(["certificate 2 ", "2001"])),
        (issue(3000, 4000), Some(["certificate 1 ", "3000"])),
        (valid, None),
    ] {
        save(&chain);
        let checked = check_command(folder.path(), &flags).output().unwrap();
        let said = String::from_utf8(checked.stderr).unwrap();
        assert_eq!(checked.stdout, b"ok\n");
        assert_eq!(said.lines().count(), warning.iter().count(), "{said}");
        assert!(
            warning.is_none_or(|named| named.iter().all(|name| said.contains(name))),
            "{said}"
        );
    }
    save(&expired);
    let served = Served::new(lab(), &flags);
    served.await_log(" 2001 ").await;
    save(&issue(3000, 4000));
    served.process.signal(Signal::HUP).unwrap();
    served.await_log(" 3000 ").await;
}
