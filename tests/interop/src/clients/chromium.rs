//! Headless Chromium, which loads `page.html` and lets its script fetch the files.

use std::{
    fs,
    net::{IpAddr, SocketAddr},
    path::Path,
    process::Command,
};

use anyhow::{Context, Result, ensure};
use quicpath_lab::{Host, Process, Site};
use ring::digest::{SHA256, digest};
use serde_json::Value;

use super::Fetch;
use crate::{
    case::{Behaviour, NAME, label},
    wire::from_hex,
};

const FLAGS: &[&str] = &[
    // It runs as root, in a lab with no way out.
    "--no-sandbox",
    "--single-process",
    "--no-zygote",
    "--disable-gpu",
    "--disable-software-rasterizer",
    "--no-proxy-server",
    "--enable-logging=stderr",
    "--enable-quic",
];

pub(super) fn fetch(fetch: &Fetch<'_>) -> Result<()> {
    let report = load_page(fetch)?;
    ensure!(report["error"].is_null(), "{}", report["error"]);
    let first_protocol = match fetch.behaviour {
        Behaviour::Discover => "http/1.1",
        _ => "h3",
    };
    ensure!(
        report["page"] == first_protocol,
        "the page came over {}",
        report["page"]
    );
    for (index, name) in fetch.names.iter().enumerate() {
        let file = &report["files"][index];
        let protocol = &file["protocol"];
        ensure!(protocol == "h3", "{name} came over {protocol}");
        let original = fs::read(fetch.tools.site.root().join(name))?;
        let copy = file["digest"]
            .as_str()
            .and_then(from_hex)
            .context("no digest")?;
        ensure!(
            digest(&SHA256, &original).as_ref() == copy,
            "{name} differs from the original"
        );
    }
    Ok(())
}

fn load_page(fetch: &Fetch<'_>) -> Result<Value> {
    let mut server = fetch.address;
    // QUIC takes a private authority only for a host with a forced port, but any port will do.
    if fetch.behaviour == Behaviour::Discover {
        server.set_port(1);
    }
    let (behaviour, names) = (label(&fetch.behaviour), fetch.names.join(","));
    let mut command = command(fetch.host, &fetch.tools.site, server, &fetch.folder)?;
    command.arg(fetch.url(&format!("page.html#{behaviour},{names}")));
    if fetch.behaviour == Behaviour::Chacha20 {
        // BoringSSL prefers ChaCha20 on a CPU without AES-NI.
        command.env("OPENSSL_ia32cap", "~0x200000000000000");
    }
    Ok(serde_json::from_str(&report(&mut command)?)?)
}

/// Up to the URL. It finds the site at the server's address, and speaks only QUIC to that port.
pub(crate) fn command(
    host: &Host,
    site: &Site,
    server: SocketAddr,
    home: &Path,
) -> Result<Command> {
    let key_hash = fs::read_to_string(site.path("key-hash"))?;
    let address = match server.ip() {
        IpAddr::V4(address) => address.to_string(),
        IpAddr::V6(address) => format!("[{address}]"),
    };
    // When the first process of a PID namespace dies, the kernel kills the rest.
    let mut command = host.command("unshare");
    command
        .args(["--pid", "--fork", "--kill-child", "chromium-headless-shell"])
        .args(FLAGS)
        .arg(format!(
            "--host-resolver-rules=MAP {NAME} {address}, MAP * ~NOTFOUND"
        ))
        .arg(format!(
            "--origin-to-force-quic-on={NAME}:{}",
            server.port()
        ))
        .arg(format!(
            "--ignore-certificate-errors-spki-list={}",
            key_hash.trim()
        ))
        .env("HOME", home)
        .env("TMPDIR", home)
        .current_dir(home);
    Ok(command)
}

/// What the page logs between `<report>` tags.
pub(crate) fn report(command: &mut Command) -> Result<String> {
    let mut browser = Process::start(command)?;
    browser.wait_until(|browser| Ok(browser.log().contains("</report>")))?;
    let log = browser.log();
    let report = (log.split_once("<report>")).and_then(|(_, rest)| rest.split_once("</report>"));
    let (report, _) = report.with_context(|| format!("no report: {}", browser.last_words()))?;
    Ok(report.into())
}
