//! Reads certificates and keys as people save them.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Result, anyhow};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};

const MAX_FILE_LEN: u64 = 4 << 20;
const SEQUENCE: u8 = 0x30;
const BEGIN_CERTIFICATE: &str = "-----BEGIN CERTIFICATE-";

const PKCS_12: &str =
    "is a PKCS #12 bundle; unpack it with `openssl pkcs12 -in FILE -noenc -out PEM`";
const PKCS_7: &str =
    "is a PKCS #7 bundle; unpack it with `openssl pkcs7 -print_certs -in FILE -out PEM`";
const ENCRYPTED: &str =
    "holds a key that is encrypted; decrypt it with `openssl pkey -in KEY -out PLAIN`";
const NO_CERTIFICATE: &str =
    "holds no intact certificate; it should be DER, or PEM with BEGIN CERTIFICATE";
const NO_KEY: &str = "holds no intact private key; it should be DER, or PEM with BEGIN PRIVATE KEY";

/// `flag` is the one that named the file.
pub(crate) fn read_chain(path: &Path, flag: &str) -> Result<Vec<CertificateDer<'static>>> {
    chain(&read(path)?).map_err(|problem| anyhow!("{flag} {path:?} {problem}"))
}

pub(crate) fn read_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    key(&read(path)?).map_err(|problem| anyhow!("--key {path:?} {problem}"))
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    (File::open(path).and_then(|file| file.take(MAX_FILE_LEN).read_to_end(&mut bytes))).map_err(
        |error| anyhow!("cannot read {path:?}: {error}; check its path and permissions"),
    )?;
    Ok(bytes)
}

pub(crate) fn chain(bytes: &[u8]) -> Result<Vec<CertificateDer<'static>>, String> {
    let found = match pem_sections(bytes) {
        Some(sections) => pem_chain(&sections)?,
        None => der_chain(bytes)?,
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

pub(crate) fn key(bytes: &[u8]) -> Result<PrivateKeyDer<'static>, &'static str> {
    let has = |sections: &[String], text| sections.iter().any(|section| section.contains(text));
    match pem_sections(bytes) {
        Some(pem) if has(&pem, "BEGIN ENCRYPTED") || has(&pem, "4,ENCRYPTED") => Err(ENCRYPTED),
        Some(pem) if has(&pem, "BEGIN OPENSSH") => {
            Err("holds an SSH key; give the one that the certificate was issued for")
        }
        Some(pem) => (pem.iter())
            .find_map(|section| PrivateKeyDer::from_pem_slice(section.as_bytes()).ok())
            .ok_or(NO_KEY),
        None => match sequence(bytes).ok_or(NO_KEY)?.0 {
            [2, 1, 3, ..] => Err(PKCS_12),
            // The method of encryption comes first, as an object identifier.
            [SEQUENCE, _, 6, ..] | [SEQUENCE, 0x81, _, 6, ..] => Err(ENCRYPTED),
            _ => PrivateKeyDer::try_from(bytes.to_vec()).map_err(|_| NO_KEY),
        },
    }
}

/// A file's certificates, with `None` for each that is damaged.
type Found = Vec<Option<CertificateDer<'static>>>;

fn pem_chain(sections: &[String]) -> Result<Found, &'static str> {
    let mut found = Vec::new();
    for section in sections {
        let first_line = section.lines().next().unwrap_or_default();
        if first_line.contains("BEGIN PKCS7") {
            return Err(PKCS_7);
        }
        if BEGIN_CERTIFICATE.starts_with(first_line) || first_line.starts_with(BEGIN_CERTIFICATE) {
            let decoded = CertificateDer::from_pem_slice(section.as_bytes()).ok();
            // It still decodes if whole lines are missing.
            found.push(decoded.filter(|der| sequence(der).is_some()));
        }
    }
    Ok(found)
}

fn der_chain(mut bytes: &[u8]) -> Result<Found, &'static str> {
    let mut found = Vec::new();
    while !bytes.trim_ascii().is_empty() {
        match sequence(bytes) {
            Some(([SEQUENCE, ..], rest)) => {
                found.push(Some(bytes[..bytes.len() - rest.len()].to_vec().into()));
                bytes = rest;
            }
            Some(([2, 1, 3, ..], _)) => return Err(PKCS_12),
            Some(([6, ..], _)) => return Err(PKCS_7),
            _ => {
                found.push(None);
                break;
            }
        }
    }
    Ok(found)
}

/// The contents of the DER sequence that `bytes` start with, and what follows it.
fn sequence(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    match *bytes {
        [SEQUENCE, len @ ..=0x7f, ref rest @ ..] | [SEQUENCE, 0x81, len, ref rest @ ..] => {
            rest.split_at_checked(len.into())
        }
        [SEQUENCE, 0x82, high, low, ref rest @ ..] => {
            rest.split_at_checked(u16::from_be_bytes([high, low]).into())
        }
        _ => None,
    }
}

/// The text from each BEGIN line to the next, so that a damaged section spoils no other. It undoes
/// what editors and pasting do: byte order marks, UTF-16, line endings and indentation.
fn pem_sections(bytes: &[u8]) -> Option<Vec<String>> {
    // PEM is ASCII, so all of those marks and padding bytes can simply go.
    let text: String = (bytes.iter().filter(|&&byte| byte != 0 && byte.is_ascii()))
        .map(|&byte| char::from(byte))
        .collect();
    // `cat` joins two lines if the first file has no line ending at its end.
    let text = text.replace("----------BEGIN", "-----\n-----BEGIN");
    let lines = text
        .split(['\r', '\n'])
        .map(str::trim)
        .filter(|line| !line.is_empty());
    let mut sections = Vec::new();
    for line in lines {
        if line.starts_with("-----B") {
            sections.push(String::new());
        }
        if let Some(section) = sections.last_mut() {
            section.extend([line, "\n"]);
        }
    }
    text.contains("-----BEGIN").then_some(sections)
}
