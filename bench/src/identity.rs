//! One certificate for all contenders, so that their handshakes are alike.

use std::{fs, path::PathBuf};

use anyhow::Result;
use rustls::pki_types::CertificateDer;
use tempfile::TempDir;

pub(crate) const SERVER_NAME: &str = "localhost";

pub(crate) struct Identity {
    pub(crate) certificate: CertificateDer<'static>,
    folder: TempDir,
}

impl Identity {
    pub(crate) fn new() -> Result<Self> {
        let made = rcgen::generate_simple_self_signed([SERVER_NAME.into()])?;
        let identity = Self {
            certificate: made.cert.der().clone(),
            folder: tempfile::tempdir()?,
        };
        fs::write(identity.cert_file(), made.cert.pem())?;
        fs::write(identity.key_file(), made.signing_key.serialize_pem())?;
        Ok(identity)
    }

    pub(crate) fn cert_file(&self) -> PathBuf {
        self.folder.path().join("cert.pem")
    }

    pub(crate) fn key_file(&self) -> PathBuf {
        self.folder.path().join("key.pem")
    }
}
