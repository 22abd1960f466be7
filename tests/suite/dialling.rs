//! Outgoing connections: the library's client endpoints, `quicpath get` and `quicpath perf`.

use std::{
    collections::BTreeSet,
    fs,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
    process::{Command, Stdio},
    sync::{Arc, Mutex},
};

use quicpath::{Backend, Builder, Error};
use quicpath_app::{Service, Trust, perf};
use quicpath_lab::{CLIENT_V4, Lab, Profile, output};
use quinn::{ConnectionError, crypto::rustls::QuicClientConfig};
use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::{
    library::{bind, server_config},
    support::*,
};

const ANY: IpAddr = IpAddr::V6(Ipv6Addr::UNSPECIFIED);

fn perf_config() -> quinn::ClientConfig {
    let tls = Trust::Anyone.client_config(perf::ALPN).unwrap();
    quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls).unwrap()))
}

fn client(served: &Served, words: &str) -> Command {
    let mut command = served.lab.client.command(built("quicpath"));
    command.args(words.split_whitespace());
    command
}

/// The one line with which it fails.
fn one_line_error(command: &mut Command) -> String {
    let ended = command.output().unwrap();
    let text = String::from_utf8(ended.stderr).unwrap();
    assert_eq!(
        (ended.status.code(), text.lines().count()),
        (Some(1), 1),
        "{text}"
    );
    text
}

fn names_in(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    entries
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect()
}

#[test]
fn get_downloads_intact_on_every_back_end() {
    let served = Served::new(Lab::with_queues(Profile::Wire, 4, 4).unwrap(), UDP);
    let (contents, folder) = (served.put_file(20_000_000), tempfile::tempdir().unwrap());
    // In bytes, since the kernel counts a GRO batch as one datagram.
    let by_kernel = || -> u64 {
        let rows = served
            .lab
            .client
            .run("nstat -asz IpExtInOctets Ip6InOctets")
            .unwrap();
        let count = |row: &str| row.split_whitespace().nth(1)?.parse::<u64>().ok();
        rows.lines().filter_map(count).sum()
    };
    for (flags, server) in BACKENDS.into_iter().zip([V4, V6].into_iter().cycle()) {
        let (copy, before) = (folder.path().join("copy"), by_kernel());
        let get = format!("get -k https://{server}/file {flags} --lease 100ms -o");
        output(client(&served, &get).arg(&copy)).unwrap();
        assert!(fs::read(&copy).unwrap() == contents, "{flags}");
        let bytes = by_kernel() - before;
        assert_eq!(
            bytes < contents.len() as u64,
            flags.contains("--iface"),
            "{flags}: {bytes}"
        );
        fs::remove_file(copy).unwrap();
    }
}

#[test]
fn get_checks_the_certificate_unless_told_otherwise() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name).display().to_string();
    let issue = |name: &str, is_ca, last_year| {
        let (key, mut params) = (
            KeyPair::generate().unwrap(),
            CertificateParams::new(["example.test".into()]).unwrap(),
        );
        (params.is_ca, params.not_after) = (is_ca, rcgen::date_time_ymd(last_year, 1, 1));
        fs::write(path(name), params.self_signed(&key).unwrap().pem()).unwrap();
        fs::write(path(&format!("{name}.key")), key.serialize_pem()).unwrap();
    };
    let authority = IsCa::Ca(BasicConstraints::Unconstrained);
    issue("other", IsCa::NoCa, 4000);
    for (is_ca, last_year) in [
        (IsCa::NoCa, 4000),
        (authority, 4000),
        (IsCa::NoCa, 2001),
        (authority, 2001),
    ] {
        issue("own", is_ca, last_year);
        let served = Served::new(lab(), &format!("--cert {0} --key {0}.key", path("own")));
        served.put("index.html", "hello");
        let get = |flags: &str| {
            let mut command = client(&served, &format!("get --connect-to {V4} {flags}"));
            command.env("SSL_CERT_FILE", path("other"));
            command
        };
        let mut trusting = get(&format!("https://example.test/ --cacert {}", path("own")));
        match last_year {
            2001 => assert!(one_line_error(&mut trusting).contains("expired")),
            _ => assert_eq!(output(&mut trusting).unwrap(), "hello"),
        }
        assert_eq!(
            output(&mut get("https://wrong.test/ --insecure")).unwrap(),
            "hello"
        );
        for flags in [
            "https://example.test/".into(),
            format!("https://example.test/ --cacert {}", path("other")),
            format!("https://wrong.test/ --cacert {}", path("own")),
        ] {
            assert!(
                one_line_error(&mut get(&flags)).contains("is not trusted"),
                "{flags}"
            );
        }
    }
}

#[tokio::test]
async fn a_failed_get_says_why_and_leaves_the_old_file() {
    let (served, folder) = (
        Served::new(lab(), "--max-peer-rate 1M"),
        tempfile::tempdir().unwrap(),
    );
    served.put("folder/index.html", "new");
    served.put_file(50_000_000);
    let old = folder.path().join("old");
    fs::write(&old, "old").unwrap();
    let get = |target: &str, to: &Path| {
        let mut command = client(&served, &format!("get -k {target} -o"));
        command.arg(to);
        command
    };
    for (target, reason) in [
        ("10.77.0.1:4433/missing", "404"),
        ("10.77.0.1:4433/folder", "ask for \"./folder/\""),
        ("10.77.0.1:4434/ --connect-timeout 100ms", "no answer"),
    ] {
        assert!(
            one_line_error(&mut get(target, &old)).contains(reason),
            "{target}"
        );
    }
    for unwritable in [
        folder.path(),
        &folder.path().join("no/such"),
        Path::new("/dev/full"),
    ] {
        assert!(
            one_line_error(&mut get("10.77.0.1:4433/file", unwritable)).contains("cannot write")
        );
    }

    for signal in [
        Signal::INT,
        Signal::TERM,
        Signal::HUP,
        Signal::QUIT,
        Signal::KILL,
    ] {
        let (before, mut slow) = (served.total("requests"), get("10.77.0.1:4433/file", &old));
        let mut slow = slow.stderr(Stdio::null()).spawn().unwrap();
        eventually("the request", || served.total("requests") > before).await;
        kill_process(Pid::from_child(&slow), signal).unwrap();
        // The tests themselves may run under `nohup`.
        if signal == Signal::HUP {
            kill_process(Pid::from_child(&slow), Signal::TERM).unwrap();
        }
        assert_eq!(
            slow.wait().unwrap().code(),
            (signal != Signal::KILL).then_some(1)
        );
        assert_eq!(names_in(&folder), ["old"]);
        assert_eq!(fs::read(&old).unwrap(), b"old");
    }

    fs::set_permissions(&old, fs::Permissions::from_mode(0o4700)).unwrap();
    symlink(&old, folder.path().join("link")).unwrap();
    output(&mut get(
        "10.77.0.1:4433/folder/",
        &folder.path().join("link"),
    ))
    .unwrap();
    assert_eq!(fs::read(&old).unwrap(), b"new");
    assert_eq!(
        fs::metadata(&old).unwrap().permissions().mode() & 0o7777,
        0o700
    );
}

#[tokio::test]
async fn get_outlives_a_hangup_under_nohup() {
    let (served, folder) = (Served::new(lab(), UDP), tempfile::tempdir().unwrap());
    let contents = served.put_file(10_000_000);
    let mut get = served.lab.client.command("nohup");
    get.current_dir(&folder)
        .arg(built("quicpath"))
        .args(["get", "-k", "10.77.0.1:4433/file"]);
    // It cannot end before its output is read.
    let get = get.stdout(Stdio::piped()).spawn().unwrap();
    eventually("the request", || served.total("requests") == 1).await;
    kill_process(Pid::from_child(&get), Signal::HUP).unwrap();
    let ended = get.wait_with_output().unwrap();
    assert!(ended.status.success() && ended.stdout == contents);
}

#[test]
fn perf_counts_what_crossed_in_both_loops_on_every_back_end() {
    let served = Served::new(
        Lab::with_queues(Profile::Wire, 2, 2).unwrap(),
        "--workers 2",
    );
    let sent = || {
        served.lab.server.link("eth0").unwrap()["stats64"]["tx"]["bytes"]
            .as_u64()
            .unwrap()
    };
    for (flags, pace) in BACKENDS
        .into_iter()
        .zip(["--streams 4", "--rate 2000"].into_iter().cycle())
    {
        let words = format!(
            "perf 10.77.0.1 --json -c 5 --workers 3 -n 101 --download 20k --upload 1KiB {pace} {flags}"
        );
        let before = sent();
        let report: Value =
            serde_json::from_str(&output(&mut client(&served, &words)).unwrap()).unwrap();
        assert_eq!(report["backend"] == "xdp", flags.contains("--iface"));
        assert_eq!(
            ["requests", "download_bytes", "upload_bytes"]
                .map(|name| report[name].as_u64().unwrap()),
            [101, 101 * 20_000, 101 * 1024]
        );
        let latencies = report["latency_us"].as_object().unwrap().values();
        assert!(latencies.map(|micros| micros.as_f64().unwrap()).is_sorted());
        assert!(
            report["latency_us"]["min"].as_f64().unwrap() > 0.0 && sent() - before > 101 * 20_000
        );
    }
    assert_eq!(
        served.total("connections_accepted"),
        5 * BACKENDS.len() as u64
    );
    let text = output(&mut client(&served, "perf fd77::1 -d 50ms --download 1")).unwrap();
    assert!(text.contains("p99.9"), "{text}");
}

#[test]
fn perf_spreads_its_connections_over_ports_and_so_over_the_servers_workers() {
    let served = Served::new(
        Lab::with_queues(Profile::Wire, 2, 2).unwrap(),
        &format!("{XDP} --workers 2"),
    );
    let perf = |flags: &str| client(&served, &format!("perf {V4} -n 64 --download 1 {flags}"));
    let text = output(&mut perf("-c 64")).unwrap();
    let first = text.lines().next().unwrap();
    assert!(
        first.starts_with("client    backend=") && first.ends_with("ports=64"),
        "{text}"
    );
    let accepted = served.per_worker("connections_accepted");
    assert!(accepted.iter().all(|&count| count > 0), "{accepted:?}");

    for (flags, ports) in [("--iface eth0", 16), ("--ports 7 --workers 3", 7)] {
        let text = output(&mut perf(&format!("-c 20 {flags}"))).unwrap();
        assert!(
            text.contains(&format!("ports={ports}\nrequests  64 ")),
            "{text}"
        );
    }
    assert_eq!(served.total("connections_accepted"), 64 + 2 * 20);
    assert!(one_line_error(&mut perf("-c 2 --ports 3")).contains("--ports from 1 to 2"));
}

#[test]
fn perf_names_the_flag_that_the_server_lacks() {
    let lab = lab();
    let _server =
        quicpath_lab::Process::serve(lab.server.command(built("quicpath")).arg("serve")).unwrap();
    let mut perf = lab.client.command(built("quicpath"));
    assert!(one_line_error(perf.args(["perf", "10.77.0.1"])).contains("serve --perf"));
}

/// Two servers with one reset key stand for a server that has lost its state.
#[tokio::test]
async fn a_stateless_reset_reaches_each_workers_own_client() {
    let lab = Lab::with_queues(Profile::Wire, 4, 4).unwrap();
    let mut endpoint_config = quinn::EndpointConfig::default();
    endpoint_config.cid_generator(|| Box::new(quinn_proto::RandomConnectionIdGenerator::new(8)));
    endpoint_config.min_reset_interval(std::time::Duration::ZERO);
    let stock_server = |port| {
        let _there = lab.client.enter().unwrap();
        let socket = std::net::UdpSocket::bind((CLIENT_V4, port)).unwrap();
        let runtime = Arc::new(quinn::TokioRuntime);
        quinn::Endpoint::new(
            endpoint_config.clone(),
            Some(server_config()),
            socket,
            runtime,
        )
        .unwrap()
    };
    let (first, _forgetful) = (stock_server(5000), stock_server(5001));
    tokio::spawn(async move {
        while let Some(incoming) = first.accept().await {
            tokio::spawn(perf::serve(incoming.await.unwrap()));
        }
    });

    let datapath = {
        let _there = lab.server.enter().unwrap();
        Builder::new()
            .interface("eth0")
            .listen(V4)
            .dial_from(ANY)
            .lease(LONG_LEASE)
            .workers(3)
            .bind()
            .unwrap()
    };
    let (monitor, dialled) = (datapath.monitor(), Arc::new(Mutex::new(Vec::new())));
    assert_eq!(datapath.local_addrs(), [V4]);
    let noted = dialled.clone();
    let server = datapath.serve(server_config(), move |_, worker| {
        let dialled = noted.clone();
        async move {
            let client = worker.client().unwrap();
            let connection = client
                .connect_with(perf_config(), (CLIENT_V4, 5000).into(), "a")?
                .await?;
            perf::request(&connection, 100_000, 100_000).await?;
            dialled
                .lock()
                .unwrap()
                .push((client.local_addr()?.port(), connection));
            worker.stopping().await;
            Ok(())
        }
    });
    eventually("three connections", || dialled.lock().unwrap().len() == 3).await;
    let (ports, connections): (BTreeSet<_>, Vec<_>) = dialled.lock().unwrap().drain(..).unzip();
    assert_eq!(ports.len(), 3);
    let round = async || {
        for connection in &connections {
            perf::request(connection, 100, 100).await.unwrap();
        }
    };
    expect_all_by_xdp(&lab.server, round).await;
    let by_socket = total(&monitor, "rx_socket");

    lab.client
        .run(
            "nft 'add table ip t
                  add chain ip t in { type filter hook prerouting priority raw; }
                  add chain ip t out { type filter hook output priority raw; }
                  add rule ip t in udp dport 5000 udp dport set 5001
                  add rule ip t out udp sport 5000 drop
                  add rule ip t out udp sport 5001 udp sport set 5000'",
        )
        .unwrap();
    for connection in connections {
        soon(perf::request(&connection, 100, 1)).await.unwrap_err();
        assert_eq!(connection.close_reason(), Some(ConnectionError::Reset));
    }
    assert_eq!(total(&monitor, "rx_socket"), by_socket);
    drop(server.unwrap());
    expect_no_program(&lab).await;
}

/// Gives every connection the same reset token, so that one datagram must end them all.
struct OneToken;

impl quinn::crypto::HmacKey for OneToken {
    fn sign(&self, _: &[u8], signature: &mut [u8]) {
        signature.fill(7);
    }

    fn signature_len(&self) -> usize {
        32
    }

    fn verify(&self, _: &[u8], _: &[u8]) -> Result<(), quinn::crypto::CryptoError> {
        Ok(())
    }
}

#[tokio::test]
async fn a_stateless_reset_reaches_every_worker_that_dials_from_the_servers_port() {
    for backend in [Backend::Xdp, Backend::Udp] {
        let (lab, peer) = (lab(), SocketAddr::from((CLIENT_V4, 5000)));
        let socket = {
            let _there = lab.client.enter().unwrap();
            std::net::UdpSocket::bind(peer).unwrap()
        };
        let stock = quinn::Endpoint::new(
            quinn::EndpointConfig::new(Arc::new(OneToken)),
            Some(server_config()),
            socket.try_clone().unwrap(),
            Arc::new(quinn::TokioRuntime),
        );
        tokio::spawn(async move {
            let stock = stock.unwrap();
            while let Some(incoming) = stock.accept().await {
                tokio::spawn(perf::serve(incoming.await.unwrap()));
            }
        });
        let dialled = Arc::new(Mutex::new(Vec::new()));
        let noted = dialled.clone();
        let datapath = bind(&lab, Builder::new().backend(backend).workers(4));
        let _server = (datapath.serve(server_config(), move |endpoint, worker| {
            let dialled = noted.clone();
            async move {
                let connection = endpoint.connect_with(perf_config(), peer, "a")?.await?;
                perf::request(&connection, 100, 100).await?;
                dialled.lock().unwrap().push(connection);
                worker.stopping().await;
                Ok(())
            }
        }))
        .unwrap();
        eventually("four connections", || dialled.lock().unwrap().len() == 4).await;

        // One ID in 4,096 passes for a dead process's, but not two.
        for id in [1, 2] {
            let reset = [&[0x40][..], &[id; 20], &[7; 16]].concat();
            socket.send_to(&reset, V4).unwrap();
        }
        let connections = std::mem::take(&mut *dialled.lock().unwrap());
        for connection in connections {
            assert_eq!(soon(connection.closed()).await, ConnectionError::Reset);
        }
    }
}

#[tokio::test]
async fn a_lone_client_and_a_server_are_not_mistaken_for_each_other() {
    let lab = lab();
    let _there = lab.server.enter().unwrap();
    let client = || Builder::new().dial_from(ANY);
    assert_eq!(client().bind().unwrap().fallbacks(), [""; 0]);
    let served = client()
        .bind()
        .unwrap()
        .serve(server_config(), |_, _| async { Ok(()) });
    assert!(matches!(served, Err(Error::InvalidSettings(_))));
    for builder in [client().workers(2), Builder::new().workers(1)] {
        assert!(matches!(
            builder.bind().unwrap().into_client(),
            Err(Error::InvalidSettings(_))
        ));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn get_reads_past_empty_frames_and_refuses_a_short_body() {
    let lab = lab();
    let endpoint = {
        let _there = lab.server.enter().unwrap();
        quinn::Endpoint::server(Service::new(Default::default()).unwrap().config(), V4).unwrap()
    };
    tokio::spawn(async move {
        while let Some(incoming) = endpoint.accept().await {
            let quic = h3_quinn::Connection::new(incoming.await.unwrap());
            let mut connection = h3::server::Connection::new(quic).await.unwrap();
            let request = connection.accept().await.unwrap().unwrap();
            let (request, mut stream) = request.resolve_request().await.unwrap();
            let mut head = http::Response::builder();
            if let Some(announced_len) = request.uri().query() {
                head = head.header("content-length", announced_len);
            }
            stream.send_response(head.body(()).unwrap()).await.unwrap();
            for part in ["ab", "", "", "cd"] {
                stream.send_data(bytes::Bytes::from(part)).await.unwrap();
            }
            stream.finish().await.unwrap();
            tokio::spawn(async move { connection.accept().await.map(drop) });
        }
    });
    let get = |query: &str| {
        let mut command = lab.client.command(built("quicpath"));
        command.args(["get", "-k", &format!("{V4}/{query}")]);
        command
    };
    for query in ["", "?4"] {
        assert_eq!(output(&mut get(query)).unwrap(), "abcd");
    }
    assert!(one_line_error(&mut get("?5")).contains("announced 5 bytes and sent 4"));
}

/// quinn answers an Initial with a stateless reset wherever it has no server configuration.
#[tokio::test]
async fn no_port_reveals_the_reset_token_of_another() {
    let folder = tempfile::tempdir().unwrap();
    let closed = SocketAddr::new(V4.ip(), 4434);
    let builder = Builder::new().listen(V4).listen(closed).dial_from(ANY);
    for builder in [
        builder.clone(),
        builder.key_file(folder.path().join("keys")),
    ] {
        let lab = lab();
        let datapath = {
            let _there = lab.server.enter().unwrap();
            builder.workers(1).bind().unwrap()
        };
        let (noted, mut ports) = tokio::sync::mpsc::unbounded_channel();
        let server = datapath.serve(server_config(), move |endpoint, worker| {
            let noted = noted.clone();
            async move {
                if endpoint.local_addr()? == closed {
                    endpoint.set_server_config(None);
                    noted.send([worker.client().unwrap().local_addr()?.port(), closed.port()])?;
                }
                while let Some(incoming) = endpoint.accept().await {
                    tokio::spawn(perf::serve(incoming.await?));
                }
                Ok(())
            }
        });
        let _server = server.unwrap();

        // The client's packets pass through here, so that their connection ID can be read.
        let (client, mut path) = (
            Client::on(&lab.client),
            Raw::plain(&lab.client, "0.0.0.0:5000"),
        );
        let client_address = (CLIENT_V4, client.0.local_addr().unwrap().port()).into();
        let mut id = Vec::new();
        let connection = tokio::select! {
            never = relay_and_note_id(&mut path, client_address, &mut id) => never,
            connection = async {
                let connection = client.perf((CLIENT_V4, 5000).into()).await;
                soon(perf::request(&connection, 1, 1)).await.unwrap();
                connection
            } => connection,
        };
        for port in soon(ports.recv()).await.unwrap() {
            let mut initial = [&[0xc0, 0, 0, 0, 1, 12], &id[..], &[0, 0, 0x44, 0]].concat();
            initial.resize(1200, 0);
            let mut asker = Raw::plain(&lab.client, "0.0.0.0:0");
            asker
                .send(&Datagram::to((V4.ip(), port).into(), initial))
                .await;
            let answer = asker.receive().await.payload;
            path.send(&Datagram::to(client_address, answer)).await;
            tokio::select! {
                never = relay_and_note_id(&mut path, client_address, &mut id) => never,
                answered = soon(perf::request(&connection, 1, 1)) => {
                    assert!(answered.is_ok(), "port {port}: {:?}", connection.close_reason());
                }
            }
        }
        let stopped = async {
            connection.close(0u32.into(), b"");
            soon(client.0.wait_idle()).await;
        };
        tokio::select! {
            never = relay_and_note_id(&mut path, client_address, &mut id) => never,
            () = stopped => {}
        }
    }
}

/// Passes datagrams between a client and the server, and notes the server's connection ID.
async fn relay_and_note_id<T>(path: &mut Raw, client: SocketAddr, id: &mut Vec<u8>) -> T {
    loop {
        let Datagram { peer, payload, .. } = path.receive().await;
        if peer == client && payload[0] & 0x80 == 0 {
            *id = payload[1..13].into();
        }
        let to = if peer == client { V4 } else { client };
        path.send(&Datagram::to(to, payload)).await;
    }
}
