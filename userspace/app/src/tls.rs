//! The server's certificate and TLS settings.

use std::{env, fs::OpenOptions, os::unix::fs::OpenOptionsExt, path::Path, sync::Arc};

use anyhow::{Result, anyhow};
use quinn::crypto::rustls::QuicServerConfig;
use rustls::{
    crypto::{CryptoProvider, aws_lc_rs},
    pki_types::{CertificateDer, PrivateKeyDer},
};

use crate::{pem, sessions::Sessions};

type Identity = (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);

/// The faster library for each job. ring's AES-GCM uses VAES with AVX2, which aws-lc does only
/// with AVX-512. aws-lc signs faster, and has post-quantum key exchange.
pub fn provider() -> CryptoProvider {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("vaes") && !is_x86_feature_detected!("avx512f") {
        return CryptoProvider {
            cipher_suites: rustls::crypto::ring::DEFAULT_CIPHER_SUITES.into(),
            ..aws_lc_rs::default_provider()
        };
    }
    aws_lc_rs::default_provider()
}

/// `files` are the certificate chain and its key. Without them the certificate is self-signed.
pub(crate) fn server_config(
    files: Option<(&Path, &Path)>,
    protocols: &[&[u8]],
) -> Result<quinn::ServerConfig> {
    let (chain, key) = match files {
        Some((chain, key)) => (pem::read_chain(chain, "--cert")?, pem::read_key(key)?),
        None => self_signed()?,
    };
    let mut tls = rustls::ServerConfig::builder_with_provider(provider().into())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .map_err(|error| match files {
            Some((chain, key)) => explain(&error, chain, key),
            None => error.into(),
        })?;
    tls.alpn_protocols = protocols.iter().map(|name| name.to_vec()).collect();
    tls.key_log = key_log();
    tls.session_storage = Arc::new(Sessions::new());
    Ok(quinn::ServerConfig::with_crypto(Arc::new(
        QuicServerConfig::try_from(tls)?,
    )))
}

/// Writes each connection's secrets to the file that `SSLKEYLOGFILE` names, if it is set.
pub(crate) fn key_log() -> Arc<dyn rustls::KeyLog> {
    let Some(path) = env::var_os("SSLKEYLOGFILE").filter(|path| !path.is_empty()) else {
        return Arc::new(rustls::NoKeyLog);
    };
    // rustls would say nothing of a failure.
    match OpenOptions::new()
        .append(true)
        .create(true)
        .mode(0o600)
        .open(&path)
    {
        Ok(_) => tracing::warn!(
            "whoever reads {path:?} can decrypt this traffic; unset SSLKEYLOGFILE to stop that"
        ),
        Err(error) => {
            tracing::warn!("cannot write secrets to {path:?}: {error}; check SSLKEYLOGFILE")
        }
    }
    Arc::new(rustls::KeyLogFile::new())
}

fn self_signed() -> Result<Identity> {
    let made = rcgen::generate_simple_self_signed(["localhost".into()])?;
    Ok((vec![made.cert.into()], made.signing_key.into()))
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
