//! A connection's first packet keys, which cut the padding off what they open. There is little
//! padding after a key update.

use bytes::BytesMut;
use quinn::crypto::{CryptoError, KeyPair, Keys, PacketKey};

use super::padding::start_of_padding;

pub(super) fn for_quinn(keys: rustls::quic::Keys) -> Keys {
    Keys {
        header: KeyPair {
            local: Box::new(keys.local.header),
            remote: Box::new(keys.remote.header),
        },
        packet: KeyPair {
            local: Box::new(keys.local.packet),
            remote: Box::new(TrimmingKey(keys.remote.packet)),
        },
    }
}

struct TrimmingKey(Box<dyn rustls::quic::PacketKey>);

impl PacketKey for TrimmingKey {
    fn decrypt(&self, number: u64, header: &[u8], body: &mut BytesMut) -> Result<(), CryptoError> {
        self.0.decrypt(number, header, body)?;
        // One stays, because a packet without frames is an error.
        if let Some(start) = start_of_padding(body) {
            body.truncate(start + 1);
        }
        Ok(())
    }

    fn encrypt(&self, number: u64, packet: &mut [u8], header_len: usize) {
        self.0.encrypt(number, packet, header_len);
    }

    fn tag_len(&self) -> usize {
        PacketKey::tag_len(&self.0)
    }

    fn confidentiality_limit(&self) -> u64 {
        PacketKey::confidentiality_limit(&self.0)
    }

    fn integrity_limit(&self) -> u64 {
        PacketKey::integrity_limit(&self.0)
    }
}
