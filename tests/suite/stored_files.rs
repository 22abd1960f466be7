//! The key file and the configuration files in `tests/stored`, all of format 1, open whole.
//!
//! Users have such files, so when a test here fails, mend the code and leave the files alone.

use std::{
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;
use quicpath::Builder;
use quicpath_app::{Trust, perf};
use quicpath_lab::{CLIENT_V4, Lab, Process, output};
use quinn::{ConnectionError, TokenStore, TransportErrorCode, crypto::rustls::QuicClientConfig};
use rustls::pki_types::CertificateDer;
use serde_json::Value;

use crate::{
    library::{bind, server_config},
    support::*,
};

const KEYS: &str = include_str!("../stored/keys");
/// What a server with those keys sent to a client, in hexadecimal, and that server's flags.
const ISSUED: &str = include_str!("../stored/issued.json");

/// RFC 9000 §17.2.5 and §10.3.
const RETRY: u8 = 0xb0;
const RETRY_IDS_AT: usize = 5;
const RESET_TOKEN_LEN: usize = 16;
const NOBODY: u32 = 65534;

/// Copies the key file into `folder`, with the mode that git does not keep.
fn install_keys(folder: &Path) -> PathBuf {
    let path = folder.join("keys");
    fs::write(&path, KEYS).unwrap();
    fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).unwrap();
    path
}

fn serve(lab: &Lab, folder: &Path, config: &str) -> Process {
    let path = folder.join("quicpath.toml");
    fs::write(&path, config).unwrap();
    let mut command = lab.server.command(built("quicpath"));
    Process::serve(command.args(["serve", "--config"]).arg(path)).unwrap()
}

/// Passes a client's Initials on to the server, and returns the source ID of its Retry.
async fn provoke_retry(lab: &Lab) -> Vec<u8> {
    let mut relay = Raw::plain(&lab.client, &format!("{CLIENT_V4}:0"));
    let client = Client::on(&lab.client);
    let _dialling = client.dial(relay.socket.local_addr().unwrap(), &[perf::ALPN]);
    let retry = loop {
        let datagram = relay.receive().await;
        if datagram.peer == V4 {
            break datagram.payload;
        }
        relay.send(&Datagram::to(V4, datagram.payload)).await;
    };
    assert_eq!(retry[0] & RETRY, RETRY, "the answer is no Retry");
    let ids = &retry[RETRY_IDS_AT..];
    let source = &ids[1 + usize::from(ids[0])..];
    source[1..][..source[0].into()].into()
}

/// `None` if no stateless reset comes, as for an ID that was made with another key.
async fn reset_token(lab: &Lab, id: &[u8]) -> Option<Vec<u8>> {
    let mut client = Raw::plain(&lab.client, "0.0.0.0:0");
    let packet = Datagram::to(V4, [&[0x40], id, &[0; 100]].concat());
    client.send(&packet).await;
    let reset = tokio::time::timeout(PATIENCE / 2, client.receive()).await;
    let reset = reset.ok()?.payload;
    Some(reset[reset.len() - RESET_TOKEN_LEN..].into())
}

struct OneToken(Bytes);

impl TokenStore for OneToken {
    fn insert(&self, _: &str, _: Bytes) {}

    fn take(&self, _: &str) -> Option<Bytes> {
        Some(self.0.clone())
    }
}

/// A server refuses a stale Retry token that it can decrypt, and ignores one that it cannot.
async fn can_decrypt(lab: &Lab, token: Vec<u8>) -> bool {
    let tls = Trust::Anyone.client_config(perf::ALPN).unwrap();
    let mut config = quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls).unwrap()));
    config.token_store(Arc::new(OneToken(token.into())));
    let Client(endpoint) = Client::on(&lab.client);
    match soon(endpoint.connect_with(config, V4, "localhost").unwrap()).await {
        Ok(_) => false,
        Err(ConnectionError::ConnectionClosed(close))
            if close.error_code == TransportErrorCode::INVALID_TOKEN =>
        {
            true
        }
        Err(error) => panic!("{error}"),
    }
}

#[tokio::test]
async fn the_key_file_gives_the_same_ids_and_tokens() {
    let folder = tempfile::tempdir().unwrap();
    let keys = install_keys(folder.path());
    // With and without a server ID, on which the key of resets also depends.
    let samples: [Value; 2] = serde_json::from_str(ISSUED).unwrap();
    for issued in samples {
        let bytes = |name: &str| hex::decode(issued[name].as_str().unwrap()).unwrap();
        let (flags, keys) = (issued["flags"].as_str().unwrap(), keys.display());
        let flags = format!("{UDP} --workers 1 --retry always {flags} --key-file {keys}");
        let served = Served::new(lab(), &flags);

        let reset = reset_token(&served.lab, &bytes("connection_id")).await;
        let reset = reset.expect("the connection ID is not recognised");
        assert_eq!(reset, bytes("reset_token"), "the reset token differs");

        let mut token = bytes("retry_token");
        assert!(
            can_decrypt(&served.lab, token.clone()).await,
            "the Retry token is not recognised"
        );
        token[0] ^= 1;
        assert!(!can_decrypt(&served.lab, token).await);
    }
    assert_eq!(fs::read_to_string(keys).unwrap(), KEYS);
}

#[tokio::test]
async fn the_configuration_for_xdp_opens_whole() {
    let (lab, folder) = (lab(), public_folder());
    let path = |name: &str| folder.path().join(name);
    let identity = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    for name in ["site", "out"] {
        fs::create_dir(path(name)).unwrap();
        fs::set_permissions(path(name), PermissionsExt::from_mode(0o777)).unwrap();
    }
    fs::write(path("site/.file"), "hidden").unwrap();
    fs::write(path("cert.pem"), identity.cert.pem()).unwrap();
    fs::write(path("key.pem"), identity.signing_key.serialize_pem()).unwrap();
    install_keys(folder.path());

    let server = serve(&lab, folder.path(), include_str!("../stored/xdp.toml"));
    for (field, value) in [
        ("backend", "xdp"),
        ("zero_copy", "false"),
        ("workers", "3"),
        ("listen", "[::]:4433,10.77.0.1:4434"),
        ("metrics", "127.0.0.1:9500"),
    ] {
        assert_eq!(server.ready_field(field), Some(value), "{field}");
    }
    let status = fs::metadata(format!("/proc/{}", server.id())).unwrap();
    assert_eq!(status.uid(), NOBODY);

    let client = Client::on(&lab.client);
    assert_eq!(client.http3(V4).await.get("/.file").await.body, b"hidden");
    let chain = client.perf(V6).await.peer_identity().unwrap();
    let chain = chain.downcast::<Vec<CertificateDer>>().unwrap();
    assert_eq!(chain[0], *identity.cert.der());
    let over_tcp = format!("curl --noproxy '*' -sSkm 50 https://{V4}/.file");
    assert_eq!(lab.client.run(&over_tcp).unwrap(), "hidden");

    let sources = output(lab.server.command(built("quicpath")).arg("sources")).unwrap();
    assert_eq!(
        Vec::from_iter(sources.lines()),
        [
            "allow 10.77.0.0/24",
            "allow fd77::/64",
            "deny 10.77.0.99/32"
        ]
    );
    // A Retry comes from one of the server's own IDs, whose first octet is QUIC-LB's.
    let id = provoke_retry(&lab).await;
    assert_eq!(id[0] >> 5, 2, "lb-config");

    eventually("a line of JSON in the access log", || {
        let is_request = |line: Value| line["path"] == "/.file";
        (server.log().lines()).any(|line| serde_json::from_str(line).is_ok_and(is_request))
    })
    .await;
    assert!(path("out/traffic.pcapng").exists());
    assert!(fs::read_dir(path("out")).unwrap().count() > 1, "no qlog");
}

#[tokio::test]
async fn the_configuration_for_uring_opens_whole() {
    let (lab, folder) = (lab(), public_folder());
    let server = serve(&lab, folder.path(), include_str!("../stored/uring.toml"));
    for (field, value) in [
        ("backend", "uring"),
        ("workers", "1"),
        ("listen", "10.77.0.1:4433"),
        ("metrics", "127.0.0.1:9464"),
    ] {
        assert_eq!(server.ready_field(field), Some(value), "{field}");
    }
    let http3 = Client::on(&lab.client).http3(V4).await;
    assert_eq!(http3.get("/").await.status, 200);
}

#[test]
fn a_key_for_what_is_now_always_done_still_opens() {
    let (lab, folder) = (lab(), public_folder());
    let server = serve(
        &lab,
        folder.path(),
        "separate-datagrams = true\nworkers = 3",
    );
    assert_eq!(server.ready_field("workers"), Some("3"));
}

#[tokio::test]
async fn a_new_certificate_keeps_the_key_files_tokens() {
    let (folder, samples) = (
        public_folder(),
        serde_json::from_str::<Value>(ISSUED).unwrap(),
    );
    let token = hex::decode(samples[0]["retry_token"].as_str().unwrap()).unwrap();
    let builder = || {
        Builder::new()
            .workers(1)
            .key_file(install_keys(folder.path()))
    };

    let on_quinn = lab();
    let datapath = bind(&on_quinn, builder());
    let keys = datapath.keys();
    let endpoint = datapath.into_server(server_config()).unwrap();
    endpoint.set_server_config(Some(keys.apply(server_config())));
    assert!(can_decrypt(&on_quinn, token.clone()).await);

    let (direct, (rotated, has_rotated)) = (lab(), std::sync::mpsc::channel());
    let server = bind(&direct, builder()).serve_direct(server_config(), move |endpoint, worker| {
        endpoint.set_server_config(Some(server_config()));
        rotated.send(()).unwrap();
        async move {
            worker.stopping().await;
            Ok(())
        }
    });
    let _server = server.unwrap();
    has_rotated.recv().unwrap();
    assert!(can_decrypt(&direct, token).await);
}
