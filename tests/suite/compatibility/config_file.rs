//! A release's configuration files start a server that does what they say.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::Path,
};

use quicpath_lab::{Lab, Process, output};
use rustls::pki_types::CertificateDer;
use serde_json::Value;

use super::{Release, key_file, names};
use crate::support::*;

const NOBODY: u32 = 65534;

fn serve(lab: &Lab, binary: &Path, config: &Path) -> Process {
    let mut command = lab.server.command(binary);
    Process::serve(command.args(["serve", "--config"]).arg(config)).unwrap()
}

async fn expect_xdp_settings(release: &Release, binary: &Path) {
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
    fs::write(path("xdp.toml"), release.read("xdp.toml")).unwrap();
    key_file::install(release, folder.path());

    let server = serve(&lab, binary, &path("xdp.toml"));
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

    let sources = output(lab.server.command(binary).arg("sources")).unwrap();
    assert_eq!(
        Vec::from_iter(sources.lines()),
        [
            "allow 10.77.0.0/24",
            "allow fd77::/64",
            "deny 10.77.0.99/32"
        ]
    );
    // A Retry comes from one of the server's own IDs, whose first octet is QUIC-LB's.
    let (id, _) = key_file::provoke_retry(&lab).await;
    assert_eq!(id[0] >> 5, 2, "lb-config");

    eventually("a line of JSON in the access log", || {
        let is_request = |line: Value| line["path"] == "/.file";
        (server.log().lines()).any(|line| serde_json::from_str(line).is_ok_and(is_request))
    })
    .await;
    assert!(path("out/traffic.pcapng").exists());
    assert!(fs::read_dir(path("out")).unwrap().count() > 1, "no qlog");
}

async fn expect_uring_settings(release: &Release, binary: &Path) {
    let lab = lab();
    let server = serve(&lab, binary, &release.path("uring.toml"));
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

#[tokio::test]
async fn the_files_of_a_release_open_whole() {
    for release in Release::all() {
        expect_xdp_settings(&release, &built("quicpath")).await;
        expect_uring_settings(&release, &built("quicpath")).await;
    }
}

#[test]
fn the_files_set_every_key_of_their_release() {
    for release in Release::all() {
        let text = release.read("xdp.toml") + &release.read("uring.toml");
        let set = text.lines().filter_map(|line| line.split_once(" = "));
        let set = BTreeSet::from_iter(set.map(|(key, _)| format!("key {}", key.replace('_', "-"))));
        let mut unset = names::stored(&release);
        unset.retain(|name| name.starts_with("key ") && !set.contains(name));
        assert!(unset.is_empty(), "release {}: {unset:?}", release.commit);
    }
}

#[tokio::test]
#[ignore = "runs in `cargo xtask release-check`"]
async fn the_files_mean_the_same_to_the_release() {
    let (release, binary) = Release::built();
    expect_xdp_settings(&release, &binary).await;
    expect_uring_settings(&release, &binary).await;
}
