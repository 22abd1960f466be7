//! Keeps a lane from giving away the stateless reset token of another's connection.
//!
//! An endpoint without a server configuration answers any Initial with a reset for its ID, and
//! does not ask the generator first. So the key itself must know which IDs are the lane's.

use quinn::{
    ConnectionId,
    crypto::{CryptoError, HmacKey},
};
use quinn_proto::ConnectionIdGenerator;

use super::Secret;
use crate::cid::{Generator, LEN};

/// One listening lane's key.
pub(crate) struct ResetKey {
    /// Of all listening lanes, so that any of them can reset the clients of a process that has ended.
    shared: Secret,
    /// Gives tokens that end no connection.
    decoy: Secret,
    generator: Generator,
}

impl ResetKey {
    pub(crate) fn new(shared: Secret, generator: Generator) -> Self {
        Self {
            shared,
            decoy: Secret::random(),
            generator,
        }
    }

    fn key_for(&self, id: &[u8]) -> &Secret {
        if id.len() == LEN && self.generator.validate(&ConnectionId::new(id)).is_ok() {
            &self.shared
        } else {
            &self.decoy
        }
    }
}

impl HmacKey for ResetKey {
    fn sign(&self, id: &[u8], signature: &mut [u8]) {
        self.key_for(id).sign(id, signature);
    }

    fn signature_len(&self) -> usize {
        self.shared.signature_len()
    }

    fn verify(&self, id: &[u8], signature: &[u8]) -> Result<(), CryptoError> {
        self.key_for(id).verify(id, signature)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::cid::CidCodec;

    #[test]
    fn only_a_lanes_own_ids_and_those_of_ended_processes_get_the_stored_keys_token() {
        let (shared, codec) = (Secret::random(), CidCodec::random(2, 1));
        let generator = Generator {
            codec,
            lane: 0,
            relatives: Arc::default(),
            quic_lb: None,
        };
        generator.relatives.expect(1 << 5);
        let key = ResetKey::new(shared, generator);
        for (generation, lane, is_true) in
            [(0, 0, true), (0, 1, false), (5, 0, false), (6, 1, true)]
        {
            let (id, mut token) = (
                CidCodec {
                    generation,
                    ..codec
                }
                .issue(lane),
                [0; 32],
            );
            key.sign(&id, &mut token);
            assert_eq!(shared.verify(&id, &token).is_ok(), is_true);
        }
    }
}
