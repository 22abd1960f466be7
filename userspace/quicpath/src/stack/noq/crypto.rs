//! Our connection IDs and keys, behind noq's traits.

use std::time::Duration;

use noq::{
    ConnectionId, ConnectionIdGenerator, InvalidCid,
    crypto::{CryptoError, HandshakeTokenKey, HmacKey},
};

use crate::{
    packet::cid,
    takeover::{
        identity::LaneIdentity,
        keys::{Secret, TokenKey},
    },
};

impl ConnectionIdGenerator for LaneIdentity {
    fn generate_cid(&mut self) -> ConnectionId {
        ConnectionId::new(&self.issue_id())
    }

    /// noq sends a stateless reset only for an ID that passes.
    fn validate(&self, id: ConnectionId) -> Result<(), InvalidCid> {
        self.may_reset(&id).then_some(()).ok_or(InvalidCid)
    }

    fn cid_len(&self) -> usize {
        cid::LEN
    }

    fn cid_lifetime(&self) -> Option<Duration> {
        None
    }
}

impl HmacKey for LaneIdentity {
    fn sign(&self, id: &[u8], signature: &mut [u8]) {
        signature.copy_from_slice(&self.reset_key_for(id).sign(id));
    }

    fn signature_len(&self) -> usize {
        Secret::LEN
    }

    fn verify(&self, id: &[u8], signature: &[u8]) -> Result<(), CryptoError> {
        let is_ours = self.reset_key_for(id).has_signed(id, signature);
        is_ours.then_some(()).ok_or(CryptoError)
    }
}

/// Tells noq's tokens from quinn's, which may have the same key and have another format.
const CONTEXT: &[u8] = b"noq";

impl HandshakeTokenKey for TokenKey {
    fn seal(&self, nonce: u128, data: &mut Vec<u8>) -> Result<(), CryptoError> {
        let cipher = self.for_token(&nonce.to_le_bytes());
        cipher.encrypt(data, CONTEXT).ok_or(CryptoError)
    }

    fn open<'a>(&self, nonce: u128, data: &'a mut [u8]) -> Result<&'a [u8], CryptoError> {
        let cipher = self.for_token(&nonce.to_le_bytes());
        Ok(cipher.decrypt(data, CONTEXT).ok_or(CryptoError)?)
    }
}
