//! Debian 13's curl, whose QUIC is OpenSSL's.

use anyhow::{Result, ensure};

use super::Fetch;
use crate::{case::Behaviour, site::NAME};

pub(super) fn fetch(fetch: &Fetch<'_>) -> Result<()> {
    match fetch.behaviour {
        Behaviour::Discover => {
            run(fetch, &["--alt-svc", "cache"], &fetch.names[..1], "1.1")?;
            run(fetch, &["--alt-svc", "cache"], &fetch.names[1..], "3")
        }
        Behaviour::Resume | Behaviour::EarlyData => {
            let flags = [
                "--http3-only",
                "--ssl-sessions",
                "sessions",
                "--tls-earlydata",
            ];
            run(fetch, &flags, &fetch.names[..1], "3")?;
            run(fetch, &flags, &fetch.names[1..], "3")
        }
        Behaviour::Chacha20 => {
            let suite = "TLS_CHACHA20_POLY1305_SHA256";
            let flags = ["--http3-only", "--tls13-ciphers", suite];
            run(fetch, &flags, &fetch.names, "3")
        }
        _ => run(fetch, &["--http3-only", "--parallel"], &fetch.names, "3"),
    }
}

fn run(fetch: &Fetch<'_>, flags: &[&str], names: &[String], http_version: &str) -> Result<()> {
    let (address, port) = (fetch.address.ip(), fetch.address.port());
    let mut command = fetch.host.command(fetch.kit.stacks.join("curl"));
    command
        .args(["--disable", "--no-progress-meter", "--noproxy", "*"])
        .args(["--fail", "--remote-name-all"])
        .args(["--write-out", "%{http_version}\n"])
        .args(["--resolve", &format!("{NAME}:{port}:{address}")])
        .arg("--cacert")
        .arg(fetch.kit.site.path("ca.pem"))
        .args(flags)
        .args(names.iter().map(|name| fetch.url(name)));
    let versions = fetch.run(&mut command)?;
    ensure!(
        versions == format!("{http_version}\n").repeat(names.len()),
        "curl was to use HTTP/{http_version}, and reports {versions:?}"
    );
    Ok(())
}
