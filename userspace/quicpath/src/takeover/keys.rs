//! The keys of connection IDs, stateless resets and tokens, all derived from one secret.
//!
//! The labels and algorithms are part of the key file's format: a later release must derive the
//! same keys, or it could neither reset nor take over from this one.

use std::net::{IpAddr, SocketAddr};

use aes_gcm::{AeadInOut, Aes256Gcm, Nonce};
use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Secret(pub(super) [u8; Secret::LEN]);

impl Secret {
    pub(crate) const LEN: usize = 32;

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

    pub(crate) fn token_key(self) -> TokenKey {
        TokenKey(self.derive(&[b"token"]))
    }

    /// HMAC-SHA-256.
    pub(crate) fn sign(&self, data: &[u8]) -> [u8; Self::LEN] {
        self.hmac(data).finalize().into_bytes().into()
    }

    /// Compares in constant time.
    pub(crate) fn has_signed(&self, data: &[u8], signature: &[u8]) -> bool {
        self.hmac(data).verify_slice(signature).is_ok()
    }

    fn derive(self, label: &[&[u8]]) -> Self {
        Self(self.sign(&label.concat()))
    }

    fn hmac(&self, data: &[u8]) -> Hmac<Sha256> {
        // HMAC pads a key with zeros to the hash's block (RFC 2104 §2).
        let mut block = [0; 64];
        block[..Self::LEN].copy_from_slice(&self.0);
        Hmac::new(&block.into()).chain_update(data)
    }
}

/// Protects Retry tokens and those of NEW_TOKEN frames.
#[derive(Clone, Copy)]
pub(crate) struct TokenKey(Secret);

impl TokenKey {
    pub(crate) fn for_token(&self, random_bytes: &[u8]) -> TokenCipher {
        TokenCipher(Aes256Gcm::new(&self.0.derive(&[random_bytes]).0.into()))
    }
}

/// Encrypts only one message, so its nonce can be zero.
pub(crate) struct TokenCipher(Aes256Gcm);

impl TokenCipher {
    /// Appends the tag.
    pub(crate) fn encrypt(&self, data: &mut Vec<u8>, context: &[u8]) -> Option<()> {
        self.0
            .encrypt_in_place(&Nonce::default(), context, data)
            .ok()
    }

    pub(crate) fn decrypt<'a>(&self, data: &'a mut [u8], context: &[u8]) -> Option<&'a mut [u8]> {
        let (text, tag) = data.split_last_chunk_mut::<16>()?;
        (self.0)
            .decrypt_inout_detached(&Nonce::default(), context, text.into(), &(*tag).into())
            .ok()?;
        Some(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The values are from Python's `hmac` and `cryptography`.
    #[test]
    fn a_stored_secret_gives_the_same_keys_for_ever() {
        let secret = Secret([0xab; 32]);
        assert_eq!(
            secret.cid_key(),
            [0xa55a_1782_01e2_f746, 0x36ef_e24c_e701_572d]
        );
        let reset_token = secret
            .reset_key(([192, 0, 2, 1], 443).into(), &[7])
            .sign(b"id");
        assert_eq!(
            hex::encode(&reset_token[..16]),
            "961afd9301083d4b46acce8b71d6b9a5"
        );
        let mut token = b"address".to_vec();
        secret
            .token_key()
            .for_token(b"nonce")
            .encrypt(&mut token, b"context")
            .unwrap();
        assert_eq!(
            hex::encode(token),
            "d275417829dc3c935c63516155c2e42c62a02459070c36"
        );
    }

    #[test]
    fn a_token_opens_only_whole_and_under_its_own_secret() {
        let (secret, mut token) = (Secret::random(), b"address".to_vec());
        let cipher = |secret: Secret| secret.token_key().for_token(b"nonce");
        cipher(secret).encrypt(&mut token, &[]).unwrap();
        assert!(
            cipher(Secret::random())
                .decrypt(&mut token.clone(), &[])
                .is_none()
        );
        for len in 0..token.len() {
            assert!(
                cipher(secret)
                    .decrypt(&mut token.clone()[..len], &[])
                    .is_none()
            );
        }
        assert_eq!(cipher(secret).decrypt(&mut token, &[]).unwrap(), b"address");
    }
}
