//! Either of the two curls.

use std::{fs, path::Path};

use anyhow::{Result, ensure};

use super::{Client, Fetch};
use crate::case::{Behaviour, NAME, label};

/// Flags, and the files to which they apply.
type Step<'a> = (&'a str, &'a [String]);

pub(super) fn fetch(client: Client, fetch: &Fetch<'_>) -> Result<()> {
    let curl = &fetch.tools.stacks.join(label(&client));
    let (first, second) = fetch.names.split_at(1);
    let run = |steps: &[Step<'_>], version| run(curl, fetch, steps, version);
    let all = |flags: &str| run(&[(&format!("--http3-only {flags}"), &fetch.names)], "3");
    // Only within one process does it keep a ticket. Naming an interface takes a new connection.
    let resume = |flags: &str| {
        let elsewhere = format!("{flags} --interface lo");
        run(&[(flags, first), (&elsewhere, second)], "3")
    };
    let post = |len| {
        fs::write(fetch.folder.join("upload"), vec![0; len])?;
        all("--data-binary @upload")
    };
    match fetch.behaviour {
        Behaviour::Discover => {
            run(&[("--alt-svc cache", first)], "1.1")?;
            run(&[("--alt-svc cache", second)], "3")
        }
        Behaviour::Resume => resume("--http3-only"),
        Behaviour::EarlyData => resume("--http3-only --tls-earlydata"),
        Behaviour::Chacha20 => all("--tls13-ciphers TLS_CHACHA20_POLY1305_SHA256"),
        Behaviour::OtherShare => all("--curves P-521:X25519"),
        Behaviour::P384 => all("--curves P-384"),
        Behaviour::Revalidate => all("--header If-None-Match:*"),
        Behaviour::LongHeaders => all(&format!("--header X:{}", "x".repeat(40_000))),
        Behaviour::Post => post(10),
        Behaviour::LongPost => post(2_000_000),
        // Once it has used all the streams granted so far, curl opens another connection.
        _ if client == Client::CurlNgtcp2 => all("--parallel --parallel-max-host 1"),
        // Before 8.16 that cannot be forbidden, so it stays far behind the server's grants.
        _ => all("--parallel --parallel-max 20"),
    }
}

fn run(curl: &Path, fetch: &Fetch<'_>, steps: &[Step<'_>], version: &str) -> Result<()> {
    let (address, port) = (fetch.address.ip(), fetch.address.port());
    let (mut command, mut transfers) = (fetch.host.command(curl), 0);
    command.args(["--disable", "--no-progress-meter"]);
    for (flags, names) in steps {
        command
            .args((transfers > 0).then_some("--next"))
            .args(["--noproxy", "*", "--remote-name-all"])
            .args(["--write-out", "%{http_version} %{http_code} %{exitcode}\n"])
            .args(["--resolve", &format!("{NAME}:{port}:{address}")])
            .arg("--cacert")
            .arg(fetch.tools.site.path("ca.pem"))
            .args(flags.split(' '))
            .args(names.iter().map(|name| fetch.url(name)));
        transfers += names.len();
    }
    // curl's own exit status may be that of its last transfer alone.
    let expected = format!("{version} {} 0\n", fetch.behaviour.status());
    let report = fetch.run(&mut command)?;
    ensure!(
        report == expected.repeat(transfers),
        "the HTTP version, status and exit code were to be {expected:?}, and curl reports {report:?}"
    );
    Ok(())
}
