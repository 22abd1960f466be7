//! The server's certificate, which can be replaced while it serves.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use anyhow::{Context, Result, anyhow};
use rcgen::{CertificateParams, KeyPair, PKCS_ECDSA_P256_SHA256};
use rustls::{
    pki_types::CertificateDer,
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use x509_parser::{certificate::Validity, time::ASN1Time};

use super::{hello::provider, pem};
use crate::lock;

#[derive(Debug)]
pub(crate) struct Certificate {
    /// The chain and its key.
    files: Option<(PathBuf, PathBuf)>,
    current: Mutex<Arc<CertifiedKey>>,
}

/// A new certificate and its key, on P-256 as most are. With rcgen's own choice of P-384, the
/// signature would be a third of a handshake's time.
pub fn self_signed(name: &str) -> Result<rcgen::CertifiedKey<KeyPair>> {
    let signing_key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
    let cert = CertificateParams::new([name.into()])?.self_signed(&signing_key)?;
    Ok(rcgen::CertifiedKey { cert, signing_key })
}

impl Certificate {
    /// Without files it is self-signed.
    pub(crate) fn load(files: Option<(PathBuf, PathBuf)>) -> Result<Self> {
        let certified = match &files {
            Some((chain, key)) => read(chain, key)?,
            None => {
                let made = self_signed("localhost")?;
                CertifiedKey::from_der(
                    vec![made.cert.into()],
                    made.signing_key.into(),
                    &provider(),
                )?
            }
        };
        let current = Mutex::new(certified.into());
        Ok(Self { files, current })
    }

    /// When the first of the chain expires, in seconds since 1970.
    pub(crate) fn expiry(&self) -> Option<u64> {
        let current = lock(&self.current).clone();
        let dates = current.cert.iter().filter_map(validity);
        dates
            .map(|it| it.not_after.timestamp())
            .min()?
            .try_into()
            .ok()
    }

    pub(crate) fn reload(&self) -> Result<()> {
        let (chain, key) =
            (self.files.as_ref()).context("it is self-signed; give --cert and --key")?;
        let new = read(chain, key)?.into();
        *lock(&self.current) = new;
        Ok(())
    }
}

impl ResolvesServerCert for Certificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(lock(&self.current).clone())
    }
}

fn read(chain: &Path, key: &Path) -> Result<CertifiedKey> {
    let (certificates, secret) = (pem::read_chain(chain, "--cert")?, pem::read_key(key)?);
    let certified = CertifiedKey::from_der(certificates, secret, &provider())
        .map_err(|error| explain(&error, chain, key))?;
    for (number, certificate) in (1..).zip(&certified.cert) {
        match validity(certificate) {
            Some(Validity { not_after, .. }) if not_after < ASN1Time::now() => tracing::warn!(
                "certificate {number} in {chain:?} has expired, on {not_after}, so clients may \
                 refuse it; renew it, and send SIGHUP"
            ),
            Some(Validity { not_before, .. }) if not_before > ASN1Time::now() => tracing::warn!(
                "certificate {number} in {chain:?} is not valid before {not_before}, so clients may \
                 refuse it; check this host's clock"
            ),
            _ => {}
        }
    }
    Ok(certified)
}

fn validity(certificate: &CertificateDer<'_>) -> Option<Validity> {
    let (_, parsed) = x509_parser::parse_x509_certificate(certificate).ok()?;
    Some(parsed.validity().clone())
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
        _ => anyhow!(
            "--key {key:?} is unusable ({error}); give an ECDSA key on a NIST curve, an Ed25519 key \
             or an RSA key of 2,048 bits or more, and unpack a bundle with `openssl pkcs12 -noenc`"
        ),
    }
}
