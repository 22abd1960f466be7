//! What the examples share: their arguments, and reading a certificate.

use std::{env, io, net::SocketAddr, path::PathBuf, sync::Arc};

use anyhow::{Context, Result, bail};
use quinn::{
    ServerConfig,
    crypto::rustls::QuicServerConfig,
    rustls::{
        self,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};

/// `ADDRESS CHAIN.pem KEY.pem [INTERFACE]`
pub struct Args {
    pub address: SocketAddr,
    chain: PathBuf,
    key: PathBuf,
    interface: Option<String>,
}

impl Args {
    /// Also starts the log, where quicpath says what it falls back on.
    pub fn read() -> Result<Self> {
        tracing_subscriber::fmt().with_writer(io::stderr).init();
        let words = Vec::from_iter(env::args().skip(1));
        let [address, chain, key, interface @ ..] = &words[..] else {
            bail!(
                "give ADDRESS:PORT CHAIN.pem KEY.pem, and to keep XDP to one interface, its name"
            );
        };
        Ok(Self {
            address: (address.parse())
                .with_context(|| format!("{address:?} is not like 192.0.2.1:443"))?,
            chain: chain.into(),
            key: key.into(),
            interface: interface.first().cloned(),
        })
    }

    pub fn builder(&self) -> quicpath::Builder {
        let builder = quicpath::Builder::new().listen(self.address);
        match &self.interface {
            Some(name) => builder.interface(name),
            None => builder,
        }
    }

    /// Reads the files anew at each call.
    pub fn server_config(&self, protocol: &str) -> Result<ServerConfig> {
        let Self { chain, key, .. } = self;
        let certificates = CertificateDer::pem_file_iter(chain)
            .and_then(Iterator::collect)
            .with_context(|| format!("cannot read PEM certificates from {chain:?}"))?;
        let private_key = PrivateKeyDer::from_pem_file(key)
            .with_context(|| format!("cannot read a PEM key from {key:?}"))?;
        let provider = rustls::crypto::aws_lc_rs::default_provider();
        let mut tls = rustls::ServerConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(certificates, private_key)
            .with_context(|| format!("{key:?} is not the key of a certificate in {chain:?}"))?;
        tls.alpn_protocols = vec![protocol.into()];
        Ok(ServerConfig::with_crypto(Arc::new(
            QuicServerConfig::try_from(tls)?,
        )))
    }
}
