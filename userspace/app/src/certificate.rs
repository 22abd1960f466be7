//! The server's certificate, which can be replaced while it serves.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, PoisonError, RwLock},
    time::Duration,
};

use anyhow::{Result, anyhow, ensure};
use rustls::{
    CertificateError, RootCertStore,
    client::verify_server_cert_signed_by_trust_anchor,
    pki_types::{CertificateDer, UnixTime},
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};

use crate::{pem, provider};

#[derive(Debug)]
pub(crate) struct Certificate {
    /// The chain and its key.
    files: Option<(PathBuf, PathBuf)>,
    current: RwLock<Arc<CertifiedKey>>,
}

impl Certificate {
    /// Without files it is self-signed.
    pub(crate) fn load(files: Option<(PathBuf, PathBuf)>) -> Result<Self> {
        let current = Arc::new(read(files.as_ref())?).into();
        Ok(Self { files, current })
    }

    /// That of the first of the chain to expire.
    pub(crate) fn expiry(&self) -> Option<UnixTime> {
        let current = self.current.read().unwrap_or_else(PoisonError::into_inner);
        current.cert.iter().filter_map(expiry).min()
    }

    pub(crate) fn reload(&self) -> Result<()> {
        ensure!(
            self.files.is_some(),
            "it is self-signed; give --cert and --key"
        );
        let new = read(self.files.as_ref())?.into();
        *self.current.write().unwrap_or_else(PoisonError::into_inner) = new;
        Ok(())
    }
}

impl ResolvesServerCert for Certificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(
            self.current
                .read()
                .unwrap_or_else(PoisonError::into_inner)
                .clone(),
        )
    }
}

fn read(files: Option<&(PathBuf, PathBuf)>) -> Result<CertifiedKey> {
    let Some((chain, key)) = files else {
        let made = rcgen::generate_simple_self_signed(["localhost".into()])?;
        return Ok(CertifiedKey::from_der(
            vec![made.cert.into()],
            made.signing_key.into(),
            &provider(),
        )?);
    };
    let certified = CertifiedKey::from_der(
        pem::read_chain(chain, "--cert")?,
        pem::read_key(key)?,
        &provider(),
    )
    .map_err(|error| explain(&error, chain, key))?;
    for (number, certificate) in (1..).zip(&certified.cert) {
        if let Some(problem) = problem_with_dates(certificate) {
            tracing::warn!("certificate {number} in {chain:?} {problem}");
        }
    }
    Ok(certified)
}

/// A client's verifier looks at the dates before anything else, so it needs no authority to tell.
fn objection_at(time: UnixTime, certificate: &CertificateDer<'_>) -> Option<CertificateError> {
    let (parsed, no_roots) = (certificate.try_into().ok()?, RootCertStore::empty());
    match verify_server_cert_signed_by_trust_anchor(&parsed, &no_roots, &[], time, &[]) {
        Err(rustls::Error::InvalidCertificate(cause)) => Some(cause),
        _ => None,
    }
}

fn expiry(certificate: &CertificateDer<'_>) -> Option<UnixTime> {
    match objection_at(UnixTime::since_unix_epoch(Duration::MAX), certificate)? {
        CertificateError::ExpiredContext { not_after, .. } => Some(not_after),
        _ => None,
    }
}

fn problem_with_dates(certificate: &CertificateDer<'_>) -> Option<String> {
    let cause = objection_at(UnixTime::now(), certificate)?;
    let span = |from: UnixTime, to: UnixTime| {
        let hours = to.as_secs().saturating_sub(from.as_secs()).div_ceil(3600);
        if hours < 48 {
            format!("{hours} h")
        } else {
            format!("{} days", hours / 24)
        }
    };
    match cause {
        CertificateError::ExpiredContext { time, not_after } => Some(format!(
            "has expired, {} ago, so clients may refuse it; renew it, and send SIGHUP",
            span(not_after, time)
        )),
        CertificateError::NotValidYetContext { time, not_before } => Some(format!(
            "is not valid for another {}, so clients may refuse it; check this host's clock",
            span(time, not_before)
        )),
        _ => None,
    }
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
            "the key in {key:?} is unusable ({error}); give an ECDSA key on a NIST curve, an Ed25519 key, or an RSA key of 2,048 bits or more"
        ),
    }
}
