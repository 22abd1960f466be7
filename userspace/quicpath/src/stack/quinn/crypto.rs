//! Our connection IDs and keys, behind quinn's traits.
//!
//! quinn's own implementations depend on which TLS provider a user has turned on.

use std::{sync::Arc, time::Duration};

use quinn::{
    ConnectionId, EndpointConfig,
    crypto::{AeadKey, CryptoError, HandshakeTokenKey, HmacKey},
};
use quinn_proto::{ConnectionIdGenerator, InvalidCid};

use crate::{
    packet::cid,
    stack::socket::Socket,
    takeover::{
        identity::LaneIdentity,
        keys::{Secret, TokenCipher, TokenKey},
    },
};

/// The user's settings, with the socket's own IDs and reset key.
pub(in crate::stack) fn endpoint_config(socket: &Socket) -> EndpointConfig {
    let (identity, chosen) = (
        socket.identity.clone(),
        socket.settings.endpoint_config.clone(),
    );
    let reset_key = Arc::new(identity.clone());
    let mut config = chosen.unwrap_or_else(|| EndpointConfig::new(reset_key.clone()));
    config.reset_key(reset_key);
    config.cid_generator(move || Box::new(identity.clone()));
    config
}

impl ConnectionIdGenerator for LaneIdentity {
    fn generate_cid(&mut self) -> ConnectionId {
        ConnectionId::new(&self.issue_id())
    }

    /// quinn sends a stateless reset only for an ID that passes.
    fn validate(&self, id: &ConnectionId) -> Result<(), InvalidCid> {
        if self.may_reset(id) {
            Ok(())
        } else {
            Err(InvalidCid)
        }
    }

    fn cid_len(&self) -> usize {
        cid::LEN
    }

    fn cid_lifetime(&self) -> Option<Duration> {
        None
    }
}

/// An endpoint without a server configuration answers any Initial with a reset for its ID, and
/// does not ask the generator first. So the key itself must know which IDs are the lane's.
impl HmacKey for LaneIdentity {
    fn sign(&self, id: &[u8], signature: &mut [u8]) {
        signature.copy_from_slice(&self.reset_key_for(id).sign(id));
    }

    fn signature_len(&self) -> usize {
        Secret::LEN
    }

    fn verify(&self, id: &[u8], signature: &[u8]) -> Result<(), CryptoError> {
        if self.reset_key_for(id).has_signed(id, signature) {
            Ok(())
        } else {
            Err(CryptoError)
        }
    }
}

impl HandshakeTokenKey for TokenKey {
    fn aead_from_hkdf(&self, random_bytes: &[u8]) -> Box<dyn AeadKey> {
        Box::new(self.for_token(random_bytes))
    }
}

impl AeadKey for TokenCipher {
    fn seal(&self, data: &mut Vec<u8>, context: &[u8]) -> Result<(), CryptoError> {
        self.encrypt(data, context).ok_or(CryptoError)
    }

    fn open<'a>(&self, data: &'a mut [u8], context: &[u8]) -> Result<&'a mut [u8], CryptoError> {
        self.decrypt(data, context).ok_or(CryptoError)
    }
}
