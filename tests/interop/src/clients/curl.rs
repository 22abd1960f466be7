//! Debian 13's curl, whose QUIC is OpenSSL's.

use anyhow::{Result, ensure};

use super::Fetch;
use crate::{case::Behaviour, site::NAME};

pub(super) fn fetch(fetch: &Fetch<'_>) -> Result<()> {
    let (all, (first, second)) = (&fetch.names[..], fetch.names.split_at(1));
    match fetch.behaviour {
        Behaviour::Discover => {
            run(fetch, "--alt-svc cache", first, "1.1")?;
            run(fetch, "--alt-svc cache", second, "3")
        }
        Behaviour::Chacha20 => {
            let flags = "--http3-only --tls13-ciphers TLS_CHACHA20_POLY1305_SHA256";
            run(fetch, flags, all, "3")
        }
        _ => run(fetch, "--http3-only --parallel", all, "3"),
    }
}

fn run(fetch: &Fetch<'_>, flags: &str, names: &[String], http_version: &str) -> Result<()> {
    let (address, port) = (fetch.address.ip(), fetch.address.port());
    let mut command = fetch.host.command(fetch.kit.stacks.join("curl"));
    command
        .arg("--disable")
        .args(["--no-progress-meter", "--noproxy", "*", "--fail"])
        .args(["--remote-name-all", "--write-out", "%{http_version}\n"])
        .args(["--resolve", &format!("{NAME}:{port}:{address}")])
        .arg("--cacert")
        .arg(fetch.kit.site.path("ca.pem"))
        .args(flags.split(' '))
        .args(names.iter().map(|name| fetch.url(name)));
    let versions = fetch.run(&mut command)?;
    ensure!(
        !versions.is_empty() && versions.lines().all(|version| version == http_version),
        "curl was to use HTTP/{http_version}, and reports {versions:?}"
    );
    Ok(())
}
