//! Which servers a client believes.

use std::{
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use anyhow::{Result, ensure};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_name,
    },
    crypto::{self, WebPkiSupportedAlgorithms, aws_lc_rs::default_provider},
    pki_types::{CertificateDer, ServerName, UnixTime},
};

use super::{hello::provider, pem};
use crate::traces::key_log;

/// Whose certificates are accepted.
#[derive(Debug, Clone, Copy)]
pub enum Trust<'a> {
    /// Those that the host's authorities issued.
    System,
    /// Those in this PEM file, and those that they issued.
    File(&'a Path),
    /// All.
    Anyone,
}

impl Trust<'_> {
    /// TLS settings for a client of this protocol.
    pub fn client_config(self, protocol: &[u8]) -> Result<ClientConfig> {
        let mut tls = ClientConfig::builder_with_provider(provider().into())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(self.verifier(Arc::default())?)
            .with_no_client_auth();
        tls.alpn_protocols = vec![protocol.into()];
        tls.key_log = key_log();
        Ok(tls)
    }

    /// For settings of your own. It counts the certificates that it is shown in `seen`.
    pub fn verifier(self, seen: Arc<AtomicUsize>) -> Result<Arc<dyn ServerCertVerifier>> {
        let (anchors, source) = match self {
            Self::System => (
                rustls_native_certs::load_native_certs().certs,
                "this host".into(),
            ),
            Self::File(path) => (pem::read_chain(path, "--cacert")?, format!("{path:?}")),
            Self::Anyone => return Ok(Arc::new(Verifier(None, seen))),
        };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(anchors.iter().cloned());
        ensure!(
            !roots.is_empty(),
            "{source} has no usable certificate authority; give one with --cacert"
        );
        let chains =
            WebPkiServerVerifier::builder_with_provider(roots.into(), default_provider().into());
        Ok(Arc::new(Verifier(Some((chains.build()?, anchors)), seen)))
    }
}

/// Checks chains against its anchors, if it has any, and the handshake's signature in any case.
#[derive(Debug)]
struct Verifier(
    Option<(Arc<WebPkiServerVerifier>, Vec<CertificateDer<'static>>)>,
    Arc<AtomicUsize>,
);

type Verdict<T> = Result<T, rustls::Error>;

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        issuers: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Verdict<ServerCertVerified> {
        self.1.fetch_add(1, Relaxed);
        let Some((chains, anchors)) = &self.0 else {
            return Ok(ServerCertVerified::assertion());
        };
        match chains.verify_server_cert(own, issuers, name, ocsp, now) {
            // `openssl req -x509` marks a self-signed certificate as an authority. webpki refuses
            // that in a server's own, and has checked the dates by then.
            Err(rustls::Error::InvalidCertificate(CertificateError::Other(cause)))
                if cause.to_string().contains("CaUsedAsEndEntity") && anchors.contains(own) =>
            {
                verify_server_name(&own.try_into()?, name).map(|()| ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        crypto::verify_tls12_signature(message, certificate, signature, &algorithms())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        crypto::verify_tls13_signature(message, certificate, signature, &algorithms())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        algorithms().supported_schemes()
    }
}

fn algorithms() -> WebPkiSupportedAlgorithms {
    default_provider().signature_verification_algorithms
}
