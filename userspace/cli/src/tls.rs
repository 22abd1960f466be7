//! The server's certificate and TLS settings.

use std::{fs::File, io::Read, path::Path, sync::Arc};

use anyhow::{Context, Result, anyhow, bail};
use quinn::crypto::rustls::QuicServerConfig;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};

use crate::sessions::Sessions;

const MAX_PEM_LEN: u64 = 1 << 20;

type Identity = (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);

/// `files` are the certificate chain and its key. Without them the certificate is self-signed.
pub(crate) fn server_config(
    files: Option<(&Path, &Path)>,
    protocols: &[&[u8]],
) -> Result<quinn::ServerConfig> {
    let (chain, key) = match files {
        Some((chain, key)) => (read_chain(chain)?, read_key(key)?),
        None => self_signed()?,
    };
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let mut tls = rustls::ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .map_err(|error| match files {
            Some((chain, key)) => explain(&error, chain, key),
            None => error.into(),
        })?;
    tls.alpn_protocols = protocols.iter().map(|name| name.to_vec()).collect();
    tls.session_storage = Arc::new(Sessions::new());
    Ok(quinn::ServerConfig::with_crypto(Arc::new(
        QuicServerConfig::try_from(tls)?,
    )))
}

fn self_signed() -> Result<Identity> {
    let made = rcgen::generate_simple_self_signed(["localhost".into()])?;
    Ok((vec![made.cert.into()], made.signing_key.into()))
}

fn read_chain(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let chain =
        CertificateDer::pem_slice_iter(read_pem(path)?.as_bytes()).collect::<Result<Vec<_>, _>>();
    chain.ok().filter(|chain| !chain.is_empty()).with_context(|| {
        format!("{path:?} holds no intact certificate; give --cert a PEM file with BEGIN CERTIFICATE")
    })
}

fn read_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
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

fn explain(error: &rustls::Error, chain: &Path, key: &Path) -> anyhow::Error {
    match error {
        rustls::Error::InconsistentKeys(_) => anyhow!(
            "the key in {key:?} does not match the first certificate in {chain:?}; \
             give the key it was issued for, and put the server's own certificate first"
        ),
        rustls::Error::InvalidCertificate(cause) => anyhow!(
            "the first certificate in {chain:?} is unusable ({cause}); give an X.509 v3 certificate"
        ),
        _ => anyhow!("the key in {key:?} is unusable ({error}); give an ECDSA, Ed25519 or RSA key"),
    }
}
