//! The client's TLS and transport settings. It offers one cipher and one key exchange, so that no
//! server can choose cheaper ones.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Result;
use quinn::{TransportConfig, crypto::rustls::QuicClientConfig};
use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        Resumption, WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{
        CryptoProvider,
        aws_lc_rs::{cipher_suite::TLS13_AES_128_GCM_SHA256, default_provider, kx_group::X25519},
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
};

use crate::server::SERVER_DOMAIN;

/// Connections idle while other servers are measured, and time out after 30 s.
const KEEP_ALIVE: Duration = Duration::from_secs(15);
const TICKETS: usize = 4096;

pub(super) struct Tls {
    tcp: Arc<ClientConfig>,
    full: quinn::ClientConfig,
    resuming: quinn::ClientConfig,
    refusals: Arc<Counting>,
}

pub(super) fn server_name(client: usize) -> String {
    format!("for-{client}.{SERVER_DOMAIN}")
}

impl Tls {
    pub(super) fn new(certificate: Vec<u8>, protocol: &[u8]) -> Result<Self> {
        let provider = Arc::new(CryptoProvider {
            cipher_suites: vec![TLS13_AES_128_GCM_SHA256],
            kx_groups: vec![X25519],
            ..default_provider()
        });
        let mut roots = RootCertStore::empty();
        roots.add(certificate.into())?;
        let verifier =
            WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build()?;
        let mut full = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_webpki_verifier(verifier.clone())
            .with_no_client_auth();
        (full.alpn_protocols, full.resumption) = (vec![protocol.into()], Resumption::disabled());

        let (mut resuming, refusals) = (full.clone(), Arc::new(Counting(verifier, 0.into())));
        resuming.resumption = Resumption::in_memory_sessions(TICKETS);
        resuming
            .dangerous()
            .set_certificate_verifier(refusals.clone());
        Ok(Self {
            tcp: full.clone().into(),
            full: for_quic(full)?,
            resuming: for_quic(resuming)?,
            refusals,
        })
    }

    pub(super) fn for_tcp(&self) -> Arc<ClientConfig> {
        self.tcp.clone()
    }

    pub(super) fn for_quic(&self, resumes: bool) -> quinn::ClientConfig {
        if resumes { &self.resuming } else { &self.full }.clone()
    }

    /// How many handshakes that were to resume have been full ones since the last call.
    pub(super) fn take_refusals(&self) -> usize {
        self.refusals.1.swap(0, Relaxed)
    }
}

fn for_quic(tls: ClientConfig) -> Result<quinn::ClientConfig> {
    let mut config = quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls)?));
    let mut transport = TransportConfig::default();
    transport.keep_alive_interval(Some(KEEP_ALIVE));
    config.transport_config(transport.into());
    Ok(config)
}

/// Counts the certificates that it checks. A resumed handshake has none.
#[derive(Debug)]
struct Counting(Arc<WebPkiServerVerifier>, AtomicUsize);

type Verdict<T> = Result<T, rustls::Error>;

impl ServerCertVerifier for Counting {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        issuers: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Verdict<ServerCertVerified> {
        self.1.fetch_add(1, Relaxed);
        self.0.verify_server_cert(own, issuers, name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        self.0
            .verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        self.0
            .verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}
