//! ngtcp2's example client, on GnuTLS.

use anyhow::{Result, bail};

use super::Fetch;
use crate::case::{Behaviour, NAME};

const SESSION: [&str; 2] = ["--session-file=session", "--tp-file=parameters"];

pub(super) fn fetch(fetch: &Fetch<'_>) -> Result<()> {
    let flags: &[&str] = match fetch.behaviour {
        Behaviour::Plain => &[],
        Behaviour::Resume => &[SESSION[0], SESSION[1], "--disable-early-data"],
        Behaviour::EarlyData => &SESSION,
        Behaviour::Chacha20 => {
            &["--ciphers=NORMAL:-VERS-ALL:+VERS-TLS1.3:-CIPHER-ALL:+CHACHA20-POLY1305"]
        }
        // Neither this nor migration is allowed before the handshake is confirmed.
        Behaviour::UpdateKeys => &["--key-update=1s", "--delay-stream=1100ms"],
        Behaviour::OtherVersion => &["--version=0x1a2a3a4a", "--preferred-versions=v1"],
        Behaviour::Migrate => &["--change-local-addr=1s", "--delay-stream=1100ms"],
        // GnuTLS sends a share for only the first of the NIST curves.
        Behaviour::OtherShare => &["--groups=-GROUP-ALL:+GROUP-SECP521R1:+GROUP-SECP256R1"],
        Behaviour::P384 => &["--groups=-GROUP-ALL:+GROUP-SECP384R1"],
        other => bail!("ngtcp2's client is not set up for {other:?}"),
    };
    let per_connection = match fetch.behaviour {
        Behaviour::Resume | Behaviour::EarlyData => 1,
        _ => fetch.names.len(),
    };
    for names in fetch.names.chunks(per_connection) {
        let mut command = fetch.host.command("gtlsclient");
        command
            .args(["--quiet", "--exit-on-all-streams-close", "--download=."])
            .args(["--handshake-timeout=30s", "--sni", NAME])
            .args(flags)
            .arg(fetch.address.ip().to_string())
            .arg(fetch.address.port().to_string())
            .args(names.iter().map(|name| fetch.url(name)));
        fetch.run(&mut command)?;
    }
    Ok(())
}
