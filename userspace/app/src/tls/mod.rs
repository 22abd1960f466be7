//! TLS settings.

use std::{env, fs::OpenOptions, os::unix::fs::OpenOptionsExt, sync::Arc};

use anyhow::Result;
use quinn::crypto::rustls::QuicServerConfig;
use rustls::crypto::{CryptoProvider, aws_lc_rs};

use crate::{certificate::Certificate, sessions::Sessions};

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

/// For QUIC with these protocols, and for HTTP/1.1 over TCP.
pub(crate) fn server_configs(
    certificate: Arc<Certificate>,
    protocols: &[&[u8]],
) -> Result<(quinn::ServerConfig, rustls::ServerConfig)> {
    let mut provider = provider();
    // rustls would spend a round trip, and early data, to move a client from X25519 up to this.
    (provider.kx_groups).retain(|group| group.name() != rustls::NamedGroup::secp384r1);
    let mut tls = rustls::ServerConfig::builder_with_provider(provider.into())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_no_client_auth()
        .with_cert_resolver(certificate);
    tls.key_log = key_log();
    let mut tcp = tls.clone();
    tcp.alpn_protocols = vec![b"http/1.1".into(), b"http/1.0".into()];
    tls.alpn_protocols = protocols.iter().map(|name| name.to_vec()).collect();
    // A ticket works once, so early data cannot be replayed.
    tls.session_storage = Arc::new(Sessions::new());
    tls.max_early_data_size = u32::MAX;
    Ok((
        quinn::ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls)?)),
        tcp,
    ))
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
