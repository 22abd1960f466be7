//! Reads certificates and keys as people save them.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, Result, anyhow, bail};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};

const MAX_PEM_LEN: u64 = 4 << 20;

/// `flag` is the one that named the file.
pub(crate) fn read_chain(path: &Path, flag: &str) -> Result<Vec<CertificateDer<'static>>> {
    let chain =
        CertificateDer::pem_slice_iter(read_pem(path)?.as_bytes()).collect::<Result<Vec<_>, _>>();
    chain.ok().filter(|chain| !chain.is_empty()).with_context(|| {
        format!("{path:?} holds no intact certificate; give {flag} a PEM file with BEGIN CERTIFICATE")
    })
}

pub(crate) fn read_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    let pem = read_pem(path)?;
    if pem.contains("BEGIN ENCRYPTED") || pem.contains("4,ENCRYPTED") {
        bail!(
            "the key in {path:?} is encrypted; decrypt it with `openssl pkey -in KEY -out PLAIN`"
        );
    }
    PrivateKeyDer::from_pem_slice(pem.as_bytes())
        .ok()
        .with_context(|| {
            format!(
                "{path:?} holds no intact private key; give --key a PEM file with BEGIN PRIVATE KEY"
            )
        })
}

/// Undoes what editors and pasting do: byte order marks, UTF-16, line endings and indentation.
fn read_pem(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    (File::open(path).and_then(|file| file.take(MAX_PEM_LEN).read_to_end(&mut bytes))).map_err(
        |error| anyhow!("cannot read {path:?}: {error}; check its path and permissions"),
    )?;
    // PEM is ASCII, so all of those marks and padding bytes can simply go.
    bytes.retain(|&byte| byte != 0 && byte.is_ascii());
    let text = String::from_utf8(bytes)?;
    let lines = text
        .split(['\r', '\n'])
        .map(str::trim)
        .filter(|line| !line.is_empty());
    Ok(lines.flat_map(|line| [line, "\n"]).collect())
}
