//! Reads certificates and keys, as PEM or DER.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Result, anyhow};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};

const MAX_FILE_LEN: u64 = 4 << 20;
const SECTION_START: &str = "-----B";
const BEGIN_CERTIFICATE: &str = "-----BEGIN CERTIFICATE-";

const NO_CERTIFICATE: &str = "holds no intact certificate; give DER, or PEM with BEGIN CERTIFICATE, \
    which `openssl pkcs12` makes of a PKCS #12 bundle and `openssl pkcs7 -print_certs` of PKCS #7";
const NO_KEY: &str = "holds no intact private key, or one that is encrypted; give DER, or PEM with \
    BEGIN PRIVATE KEY, which `openssl pkey` makes of an encrypted key and `openssl pkcs12 -noenc` \
    of a PKCS #12 bundle";

/// `flag` is the one that named the file.
pub(super) fn read_chain(path: &Path, flag: &str) -> Result<Vec<CertificateDer<'static>>> {
    chain(&read(path)?).map_err(|problem| anyhow!("{flag} {path:?} {problem}"))
}

pub(super) fn read_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    key(&read(path)?).ok_or_else(|| anyhow!("--key {path:?} {NO_KEY}"))
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    (File::open(path).and_then(|file| file.take(MAX_FILE_LEN).read_to_end(&mut bytes))).map_err(
        |error| anyhow!("cannot read {path:?}: {error}; check its path and permissions"),
    )?;
    Ok(bytes)
}

pub(super) fn chain(bytes: &[u8]) -> Result<Vec<CertificateDer<'static>>, String> {
    let found = match sections(bytes) {
        Some(sections) => pem_chain(&sections),
        None => der_chain(bytes),
    };
    if found.iter().all(Option::is_none) {
        return Err(NO_CERTIFICATE.into());
    }
    let damaged = |number| {
        format!(
            "has a certificate that is cut short or damaged, number {number}; copy the file again"
        )
    };
    ((1..).zip(found))
        .map(|(number, certificate)| certificate.ok_or_else(|| damaged(number)))
        .collect()
}

pub(super) fn key(bytes: &[u8]) -> Option<PrivateKeyDer<'static>> {
    match sections(bytes) {
        Some(pem) => (pem.iter()).find_map(|it| PrivateKeyDer::from_pem_slice(it.as_bytes()).ok()),
        None => PrivateKeyDer::try_from(bytes.to_vec()).ok(),
    }
}

/// A file's certificates, with `None` for each that is damaged.
type Found = Vec<Option<CertificateDer<'static>>>;

fn pem_chain(sections: &[String]) -> Found {
    let is_certificate =
        |it: &&String| it.starts_with(BEGIN_CERTIFICATE) || BEGIN_CERTIFICATE.starts_with(&**it);
    let decode = |section: &String| {
        let der = CertificateDer::from_pem_slice(section.as_bytes()).ok()?;
        // It still decodes if whole lines are missing.
        (x509_parser::parse_x509_certificate(&der).is_ok()).then_some(der)
    };
    sections.iter().filter(is_certificate).map(decode).collect()
}

fn der_chain(mut bytes: &[u8]) -> Found {
    let mut found = Vec::new();
    while let Ok((rest, certificate)) = x509_parser::parse_x509_certificate(bytes) {
        found.push(Some(certificate.as_raw().to_vec().into()));
        bytes = rest;
    }
    if !bytes.trim_ascii().is_empty() {
        found.push(None);
    }
    found
}

/// The text from each BEGIN to the next, without indentation. `None` if the file is not PEM.
///
/// rustls would pass over a section in silence if it is indented, or if `cat` has joined it to the
/// last line of another.
fn sections(bytes: &[u8]) -> Option<Vec<String>> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let tidy = |section: &str| {
        let lines = Vec::from_iter(section.split(['\r', '\n']).map(str::trim));
        [SECTION_START, lines.join("\n").trim_end()].concat()
    };
    (text.contains("-----BEGIN")).then(|| text.split(SECTION_START).skip(1).map(tidy).collect())
}
