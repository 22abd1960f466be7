//! TLS settings.

mod groups;
mod key_log;
mod packet_keys;
mod padding;
mod quic;
mod tcp;

use std::sync::Arc;

use anyhow::Result;
use rustls::crypto::{CryptoProvider, SupportedKxGroup, aws_lc_rs};

pub(crate) use key_log::key_log;
pub(crate) use tcp::TcpTls;

use crate::{certificate::Certificate, sessions::Sessions};
use groups::ByGroup;

/// rustls refuses a longer message as soon as it sees the length.
const LONGEST_HELLO: usize = 0xffff;

/// The faster library for each job. The crate `ring` uses VAES for AES-GCM with AVX2, which aws-lc
/// does only with AVX-512. aws-lc signs faster, and has post-quantum key exchange.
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
) -> Result<(quinn::ServerConfig, TcpTls)> {
    let sessions = Arc::new(Sessions::new()?);
    let configs = ByGroup::new(|group| {
        let mut tls = server_config(&certificate, group)?;
        tls.alpn_protocols = protocols.iter().map(|name| name.to_vec()).collect();
        // A ticket works once, so early data cannot be replayed.
        tls.session_storage = sessions.clone();
        tls.max_early_data_size = u32::MAX;
        Ok(tls)
    })?;
    let quic = quinn::ServerConfig::with_crypto(Arc::new(quic::Config::new(configs, sessions)?));

    // There is no early data over TCP, so these tickets need no record.
    let ticketer = aws_lc_rs::Ticketer::new()?;
    let tcp = ByGroup::new(|group| {
        let mut tls = server_config(&certificate, group)?;
        tls.alpn_protocols = vec![b"http/1.1".into(), b"http/1.0".into()];
        tls.ticketer = ticketer.clone();
        Ok(tls)
    })?;
    Ok((quic, TcpTls(tcp)))
}

fn server_config(
    certificate: &Arc<Certificate>,
    group: &'static dyn SupportedKxGroup,
) -> Result<rustls::ServerConfig> {
    let provider = CryptoProvider {
        kx_groups: vec![group],
        ..provider()
    };
    let mut tls = rustls::ServerConfig::builder_with_provider(provider.into())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_no_client_auth()
        .with_cert_resolver(certificate.clone());
    tls.key_log = key_log();
    Ok(tls)
}
