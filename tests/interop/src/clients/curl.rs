//! Either of the two curls.

use std::{fs, path::Path};

use anyhow::{Result, ensure};

use super::Fetch;
use crate::{case::Behaviour, site::NAME};

pub(super) fn fetch(curl: &Path, fetch: &Fetch<'_>) -> Result<()> {
    let http3 = |flags: &str, names| run(curl, fetch, &format!("--http3-only {flags}"), names, "3");
    let in_turn = |flags| (fetch.names.chunks(1)).try_for_each(|name| http3(flags, name));
    let post = |len| {
        fs::write(fetch.folder.join("upload"), vec![0; len])?;
        in_turn("--data-binary @upload")
    };
    match fetch.behaviour {
        Behaviour::Discover => {
            let (first, second) = fetch.names.split_at(1);
            run(curl, fetch, "--alt-svc cache", first, "1.1")?;
            run(curl, fetch, "--alt-svc cache", second, "3")
        }
        Behaviour::Resume => in_turn("--ssl-sessions sessions"),
        Behaviour::EarlyData => in_turn("--ssl-sessions sessions --tls-earlydata"),
        Behaviour::Chacha20 => in_turn("--tls13-ciphers TLS_CHACHA20_POLY1305_SHA256"),
        Behaviour::OtherShare => in_turn("--curves P-521:X25519"),
        Behaviour::P384 => in_turn("--curves P-384"),
        Behaviour::Revalidate => in_turn("--header If-None-Match:*"),
        Behaviour::LongHeaders => {
            http3(&format!("--header X:{}", "x".repeat(40_000)), &fetch.names)
        }
        Behaviour::Post => post(10),
        Behaviour::LongPost => post(2_000_000),
        _ => http3("--parallel", &fetch.names),
    }
}

fn run(curl: &Path, fetch: &Fetch<'_>, flags: &str, names: &[String], version: &str) -> Result<()> {
    let (address, port) = (fetch.address.ip(), fetch.address.port());
    let mut command = fetch.host.command(curl);
    command
        .arg("--disable")
        .args(["--no-progress-meter", "--noproxy", "*", "--remote-name-all"])
        .args(["--write-out", "%{http_version} %{http_code} %{exitcode}\n"])
        .args(["--resolve", &format!("{NAME}:{port}:{address}")])
        .arg("--cacert")
        .arg(fetch.kit.site.path("ca.pem"))
        .args(flags.split(' '))
        .args(names.iter().map(|name| fetch.url(name)));
    // curl's own exit status may be that of its last transfer alone.
    let expected = format!("{version} {} 0\n", fetch.behaviour.status());
    let report = fetch.run(&mut command)?;
    ensure!(
        report == expected.repeat(names.len()),
        "the HTTP version, status and exit code were to be {expected:?}, and curl reports {report:?}"
    );
    Ok(())
}
