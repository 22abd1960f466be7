//! Reads certificates and keys as people save them.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Result, anyhow};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};

const MAX_FILE_LEN: u64 = 4 << 20;
const SEQUENCE: u8 = 0x30;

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

pub(crate) fn chain(bytes: &[u8]) -> Result<Vec<CertificateDer<'static>>, &'static str> {
    let chain = match pem_text(bytes) {
        Some(pem) if pem.contains("BEGIN PKCS7") => return Err(PKCS_7),
        Some(pem) => CertificateDer::pem_slice_iter(pem.as_bytes())
            .collect::<Result<_, _>>()
            .ok(),
        None => Some(der_chain(bytes)?),
    };
    chain
        .filter(|chain: &Vec<_>| !chain.is_empty())
        .ok_or(NO_CERTIFICATE)
}

pub(crate) fn key(bytes: &[u8]) -> Result<PrivateKeyDer<'static>, &'static str> {
    match pem_text(bytes) {
        Some(pem) if pem.contains("BEGIN ENCRYPTED") || pem.contains("4,ENCRYPTED") => {
            Err(ENCRYPTED)
        }
        Some(pem) if pem.contains("BEGIN OPENSSH") => {
            Err("holds an SSH key; give the one that the certificate was issued for")
        }
        Some(pem) => PrivateKeyDer::from_pem_slice(pem.as_bytes()).map_err(|_| NO_KEY),
        None => match sequence(bytes).ok_or(NO_KEY)?.0 {
            [2, 1, 3, ..] => Err(PKCS_12),
            // The method of encryption comes first, as an object identifier.
            [SEQUENCE, _, 6, ..] | [SEQUENCE, 0x81, _, 6, ..] => Err(ENCRYPTED),
            _ => PrivateKeyDer::try_from(bytes.to_vec()).map_err(|_| NO_KEY),
        },
    }
}

fn der_chain(mut bytes: &[u8]) -> Result<Vec<CertificateDer<'static>>, &'static str> {
    let mut chain = Vec::new();
    while !bytes.trim_ascii().is_empty() {
        let (contents, rest) = sequence(bytes).ok_or(NO_CERTIFICATE)?;
        match contents {
            [SEQUENCE, ..] => chain.push(bytes[..bytes.len() - rest.len()].to_vec().into()),
            [2, 1, 3, ..] => return Err(PKCS_12),
            [6, ..] => return Err(PKCS_7),
            _ => return Err(NO_CERTIFICATE),
        }
        bytes = rest;
    }
    Ok(chain)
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

/// Undoes what editors and pasting do: byte order marks, UTF-16, line endings and indentation.
fn pem_text(bytes: &[u8]) -> Option<String> {
    // PEM is ASCII, so all of those marks and padding bytes can simply go.
    let text: String = (bytes.iter().filter(|&&byte| byte != 0 && byte.is_ascii()))
        .map(|&byte| char::from(byte))
        .collect();
    let lines = text
        .split(['\r', '\n'])
        .map(str::trim)
        .filter(|line| !line.is_empty());
    text.contains("-----BEGIN")
        .then(|| lines.flat_map(|line| [line, "\n"]).collect())
}
