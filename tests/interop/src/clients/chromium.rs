//! Headless Chromium, which loads `page.html` and lets its script fetch the files.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::Fetch;
use crate::{case::Behaviour, matrix::label, program::Program, site::NAME, wire::from_hex};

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
        let digest = file["digest"].as_str().and_then(from_hex);
        (fetch.tools.site).compare_digest(name, &digest.context("no digest")?)?;
    }
    Ok(())
}

fn load_page(fetch: &Fetch<'_>) -> Result<Value> {
    let address = match fetch.address.ip() {
        IpAddr::V4(address) => address.to_string(),
        IpAddr::V6(address) => format!("[{address}]"),
    };
    // QUIC takes a private authority only for a host with a forced port, but any port will do.
    let forced_port = match fetch.behaviour {
        Behaviour::Discover => 1,
        _ => fetch.address.port(),
    };
    let (behaviour, names) = (label(&fetch.behaviour), fetch.names.join(","));
    let key_hash = &fetch.tools.site.key_hash;
    // When the first process of a PID namespace dies, the kernel kills the rest.
    let mut command = fetch.host.command("unshare");
    command
        .args(["--pid", "--fork", "--kill-child", "chromium-headless-shell"])
        .args(FLAGS)
        .arg(format!(
            "--host-resolver-rules=MAP {NAME} {address}, MAP * ~NOTFOUND"
        ))
        .arg(format!("--origin-to-force-quic-on={NAME}:{forced_port}"))
        .arg(format!("--ignore-certificate-errors-spki-list={key_hash}"))
        .arg(fetch.url(&format!("page.html#{behaviour},{names}")))
        .env("HOME", &fetch.folder)
        .env("TMPDIR", &fetch.folder);
    if fetch.behaviour == Behaviour::Chacha20 {
        // BoringSSL prefers ChaCha20 on a CPU without AES-NI.
        command.env("OPENSSL_ia32cap", "~0x200000000000000");
    }
    let mut browser = Program::start(&mut command, &fetch.folder)?;
    browser.wait_until(|browser| Ok(browser.log()?.contains("</report>")))?;
    let log = browser.log()?;
    let report = (log.split_once("<report>")).and_then(|(_, rest)| rest.split_once("</report>"));
    Ok(serde_json::from_str(
        report.context("the page made no report")?.0,
    )?)
}
