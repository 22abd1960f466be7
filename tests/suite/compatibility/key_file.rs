//! A release's key file gives the same three keys: of connection IDs, of resets and of tokens.
//!
//! `issued.json` has what the release sent to a client while it used that file.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;
use quicpath_app::{Trust, perf};
use quicpath_lab::{CLIENT_V4, Lab};
use quinn::{ConnectionError, TokenStore, TransportErrorCode, crypto::rustls::QuicClientConfig};
use serde::{Deserialize, Serialize};

use super::{Release, is_recording};
use crate::support::*;

const KEYS: &str = "keys";
const ISSUED: &str = "issued.json";
/// The key of resets also depends on the server ID.
const RECORDED_FLAGS: [&str; 2] = ["", "--server-id c4605e"];

/// RFC 9000 §17.2.5 and §10.3.
const RETRY: u8 = 0xb0;
const RETRY_IDS_AT: usize = 5;
const RETRY_TAG_LEN: usize = 16;
const RESET_TOKEN_LEN: usize = 16;

/// All but the flags are in hexadecimal.
#[derive(Serialize, Deserialize)]
struct Issued {
    flags: String,
    connection_id: String,
    reset_token: String,
    retry_token: String,
}

/// Copies the key file into `folder`, with the mode that git does not keep.
pub(super) fn install(release: &Release, folder: &Path) -> PathBuf {
    let path = folder.join(KEYS);
    fs::write(&path, release.read(KEYS)).unwrap();
    fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).unwrap();
    path
}

fn serve(binary: &Path, keys: &Path, flags: &str) -> Served {
    let flags = format!("{UDP} --workers 1 --retry always {flags} --key-file");
    let flags = format!("{flags} {}", keys.display());
    Served::launched(lab(), &flags, |lab, _| lab.server.command(binary))
}

/// Passes a client's Initials on to the server, and returns the source ID and token of its Retry.
pub(super) async fn provoke_retry(lab: &Lab) -> (Vec<u8>, Vec<u8>) {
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
    let ids = &retry[RETRY_IDS_AT..retry.len() - RETRY_TAG_LEN];
    let source = &ids[1 + usize::from(ids[0])..];
    let (id, token) = source[1..].split_at(source[0].into());
    (id.into(), token.into())
}

/// `None` if no stateless reset comes, as for an ID that was made with another key.
async fn reset_token(lab: &Lab, id: &[u8]) -> Option<String> {
    let mut client = Raw::plain(&lab.client, "0.0.0.0:0");
    let packet = Datagram::to(V4, [&[0x40], id, &[0; 100]].concat());
    client.send(&packet).await;
    let reset = tokio::time::timeout(PATIENCE / 2, client.receive()).await;
    let reset = reset.ok()?.payload;
    Some(hex::encode(&reset[reset.len() - RESET_TOKEN_LEN..]))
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

async fn expect_the_same_keys(release: &Release, binary: &Path) {
    let (folder, commit) = (tempfile::tempdir().unwrap(), &release.commit);
    let keys = install(release, folder.path());
    let samples: [Issued; RECORDED_FLAGS.len()] =
        serde_json::from_str(&release.read(ISSUED)).unwrap();
    for issued in samples {
        let served = serve(binary, &keys, &issued.flags);
        let id = hex::decode(&issued.connection_id).unwrap();
        let Some(reset) = reset_token(&served.lab, &id).await else {
            panic!("a connection ID of release {commit} is not recognised");
        };
        assert_eq!(
            reset, issued.reset_token,
            "the reset token is not that of release {commit}"
        );
        let mut token = hex::decode(&issued.retry_token).unwrap();
        assert!(
            can_decrypt(&served.lab, token.clone()).await,
            "a Retry token of release {commit} is not recognised"
        );
        token[0] ^= 1;
        assert!(!can_decrypt(&served.lab, token).await);
    }
    assert_eq!(fs::read_to_string(keys).unwrap(), release.read(KEYS));
}

async fn record(release: &Release, binary: &Path) {
    let (folder, mut samples) = (tempfile::tempdir().unwrap(), Vec::new());
    let keys = folder.path().join(KEYS);
    for flags in RECORDED_FLAGS {
        let served = serve(binary, &keys, flags);
        let (id, token) = provoke_retry(&served.lab).await;
        samples.push(Issued {
            flags: flags.into(),
            reset_token: reset_token(&served.lab, &id).await.unwrap(),
            connection_id: hex::encode(id),
            retry_token: hex::encode(token),
        });
    }
    fs::write(release.path(KEYS), fs::read(keys).unwrap()).unwrap();
    let json = serde_json::to_string_pretty(&samples).unwrap();
    fs::write(release.path(ISSUED), json + "\n").unwrap();
}

#[tokio::test]
async fn the_file_of_a_release_gives_the_same_keys() {
    for release in Release::all() {
        expect_the_same_keys(&release, &built("quicpath")).await;
    }
}

#[tokio::test]
#[ignore = "runs in `cargo xtask release-check`"]
async fn the_stored_tokens_are_those_of_the_release() {
    let (release, binary) = Release::built();
    if is_recording() && !release.path(KEYS).exists() {
        record(&release, &binary).await;
    }
    expect_the_same_keys(&release, &binary).await;
}
