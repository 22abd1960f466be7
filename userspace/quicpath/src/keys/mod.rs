//! The keys of connection IDs, stateless resets and tokens, all derived from one secret.
//!
//! The labels and algorithms are part of the key file's format: a later release must derive the
//! same keys, or it could neither reset nor take over from this one.
//!
//! quinn's own implementations of these traits depend on which of its features a user turns on.

pub(crate) mod file;
mod reset;

use std::{
    io,
    net::{IpAddr, SocketAddr},
    path::Path,
    sync::Arc,
    thread,
};

use aws_lc_rs::{aead, hmac};
use quinn::crypto::{AeadKey, CryptoError, HandshakeTokenKey, HmacKey};
use serde::{Deserialize, Serialize};

pub(crate) use reset::ResetKey;

use crate::{
    Error,
    error::{is_disk_trouble, write_remedy},
    sys,
};

/// The key file's secret. A missing file is made with `fresh`, which serves even if the disk fails.
pub(crate) fn read_or_create(
    path: &Path,
    fresh: Secret,
    fallbacks: &mut Vec<String>,
) -> Result<Secret, Error> {
    if let Some(stored) = file::read(path)? {
        return Ok(stored);
    }
    // On a thread of its own, to leave the caller's signal mask alone.
    let created = thread::scope(|scope| {
        let writer = thread::Builder::new().spawn_scoped(scope, || {
            sys::block_write_signals();
            file::create(path, fresh)
        })?;
        writer.join().unwrap_or(Err(io::ErrorKind::Other.into()))
    });
    match created {
        Ok(()) => Ok(fresh),
        Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {
            file::read(path)?.ok_or_else(|| unwritable(path, &cause))
        }
        Err(cause) if is_disk_trouble(&cause) => {
            let reason = unwritable(path, &cause);
            fallbacks.push(format!("the keys will not outlast this server: {reason}"));
            Ok(fresh)
        }
        Err(cause) => Err(unwritable(path, &cause)),
    }
}

pub(crate) fn unwritable(path: &Path, cause: &io::Error) -> Error {
    Error::unavailable(
        format!("cannot write the key file {path:?}: {cause}"),
        write_remedy(cause),
    )
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Secret([u8; 32]);

impl Secret {
    pub(crate) fn random() -> Self {
        Self(rand::random())
    }

    pub(crate) fn cid_key(self) -> [u64; 2] {
        let Self(bytes) = self.derive(&[b"connection ID"]);
        [0, 1].map(|word| u64::from_le_bytes(bytes.as_chunks().0[word]))
    }

    /// Servers that share a secret by mistake must not be able to reset each other's connections.
    pub(crate) fn reset_key(self, address: SocketAddr, server_id: &[u8]) -> Self {
        let ip = match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        let port = address.port().to_be_bytes();
        self.derive(&[b"reset", &ip.octets(), &port, server_id])
    }

    pub(crate) fn token_key(self) -> Arc<dyn HandshakeTokenKey> {
        Arc::new(self.derive(&[b"token"]))
    }

    fn derive(self, label: &[&[u8]]) -> Self {
        let mut derived = Self([0; _]);
        self.sign(&label.concat(), &mut derived.0);
        derived
    }

    fn hmac_key(&self) -> hmac::Key {
        hmac::Key::new(hmac::HMAC_SHA256, &self.0)
    }
}

impl HmacKey for Secret {
    fn sign(&self, data: &[u8], signature: &mut [u8]) {
        signature.copy_from_slice(hmac::sign(&self.hmac_key(), data).as_ref());
    }

    fn signature_len(&self) -> usize {
        self.0.len()
    }

    fn verify(&self, data: &[u8], signature: &[u8]) -> Result<(), CryptoError> {
        hmac::verify(&self.hmac_key(), data, signature).map_err(|_| CryptoError)
    }
}

impl HandshakeTokenKey for Secret {
    fn aead_from_hkdf(&self, random_bytes: &[u8]) -> Box<dyn AeadKey> {
        Box::new(OneToken(self.derive(&[random_bytes])))
    }
}

/// Seals only one message, so its nonce can be constant.
struct OneToken(Secret);

impl OneToken {
    fn cipher(&self) -> Result<(aead::LessSafeKey, aead::Nonce), CryptoError> {
        let key = aead::UnboundKey::new(&aead::AES_256_GCM, &self.0.0).map_err(|_| CryptoError)?;
        Ok((
            aead::LessSafeKey::new(key),
            aead::Nonce::assume_unique_for_key([0; _]),
        ))
    }
}

impl AeadKey for OneToken {
    fn seal(&self, data: &mut Vec<u8>, context: &[u8]) -> Result<(), CryptoError> {
        let (key, nonce) = self.cipher()?;
        key.seal_in_place_append_tag(nonce, aead::Aad::from(context), data)
            .map_err(|_| CryptoError)
    }

    fn open<'a>(&self, data: &'a mut [u8], context: &[u8]) -> Result<&'a mut [u8], CryptoError> {
        let (key, nonce) = self.cipher()?;
        key.open_in_place(nonce, aead::Aad::from(context), data)
            .map_err(|_| CryptoError)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The values are from Python's `hmac`.
    #[test]
    fn a_stored_secret_gives_the_same_keys_for_ever() {
        let (secret, mut token) = (Secret([0xab; 32]), [0; 32]);
        assert_eq!(
            secret.cid_key(),
            [0xa55a_1782_01e2_f746, 0x36ef_e24c_e701_572d]
        );
        secret
            .reset_key(([192, 0, 2, 1], 443).into(), &[7])
            .sign(b"id", &mut token);
        assert_eq!(
            hex::encode(&token[..16]),
            "961afd9301083d4b46acce8b71d6b9a5"
        );
    }

    #[test]
    fn a_token_opens_only_under_its_own_secret() {
        let (secret, mut token) = (Secret::random(), b"address".to_vec());
        let key = |secret: Secret| secret.token_key().aead_from_hkdf(b"nonce");
        key(secret).seal(&mut token, &[]).unwrap();
        assert!(key(Secret::random()).open(&mut token.clone(), &[]).is_err());
        assert_eq!(key(secret).open(&mut token, &[]).unwrap(), b"address");
    }
}
