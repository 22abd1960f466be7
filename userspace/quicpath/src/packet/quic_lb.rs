//! The part of a connection ID that load balancers read (draft-ietf-quic-load-balancers).

use std::{
    fmt,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use aes::{
    Aes128,
    cipher::{BlockCipherEncrypt, KeyInit},
};

use super::cid::{LEN, PREFIX_LEN};
use crate::error::Error;

/// The server ID and the nonce, which follow the first octet.
const BODY_LEN: usize = PREFIX_LEN - 1;
const LEAST_NONCE_LEN: usize = 4;
const HALF_LEN: usize = BODY_LEN.div_ceil(2);
/// The next one marks an ID that cannot be routed.
const LAST_CONFIG_ID: u8 = 6;

#[derive(Clone)]
pub(crate) struct QuicLbSettings {
    pub(crate) config_id: u8,
    pub(crate) server_id: Vec<u8>,
    pub(crate) key: Option<[u8; 16]>,
}

impl QuicLbSettings {
    pub(crate) fn check(&self) -> Result<(), Error> {
        let (len, most) = (self.server_id.len(), BODY_LEN - LEAST_NONCE_LEN);
        if !(1..=most).contains(&len) {
            return Err(Error::InvalidSettings(format!(
                "a server ID of {len} bytes does not fit; give 1 to {most}"
            )));
        }
        let id = self.config_id;
        if id > LAST_CONFIG_ID {
            return Err(Error::InvalidSettings(format!(
                "QUIC-LB has no configuration {id}; choose 0 to {LAST_CONFIG_ID}"
            )));
        }
        Ok(())
    }
}

impl fmt::Debug for QuicLbSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QuicLb")
            .field("server_id", &self.server_id)
            .finish_non_exhaustive()
    }
}

/// Makes the first eight bytes of each ID.
pub(crate) struct QuicLb {
    settings: QuicLbSettings,
    cipher: Option<Aes128>,
    /// Under a key, nonces must not repeat. Without one, a count would link IDs.
    next_nonce: AtomicU64,
}

impl QuicLb {
    /// The settings have been checked.
    pub(crate) fn new(settings: &QuicLbSettings) -> Self {
        Self {
            cipher: settings.key.map(|key| Aes128::new(&key.into())),
            settings: settings.clone(),
            next_nonce: AtomicU64::new(rand::random()),
        }
    }

    pub(crate) fn prefix(&self) -> [u8; PREFIX_LEN] {
        let nonce = match self.cipher {
            Some(_) => self.next_nonce.fetch_add(1, Relaxed),
            None => rand::random(),
        };
        self.encode(nonce, LEN)
    }

    /// The first octet tells the length of the whole ID.
    fn encode(&self, nonce: u64, id_len: usize) -> [u8; PREFIX_LEN] {
        let QuicLbSettings {
            config_id,
            server_id,
            ..
        } = &self.settings;
        let mut prefix = nonce.to_be_bytes();
        let [first, body @ ..] = &mut prefix;
        *first = config_id << 5 | (id_len as u8 - 1);
        body[..server_id.len()].copy_from_slice(server_id);
        if let Some(cipher) = &self.cipher {
            encrypt(cipher, body);
        }
        prefix
    }
}

/// Four Feistel passes. The length is odd, so each half has a nibble of the middle byte.
fn encrypt(cipher: &Aes128, body: &mut [u8; BODY_LEN]) {
    const MASKS: [u32; 2] = [0xffff_fff0, 0x0fff_ffff];
    let [a, b, c, middle, d, e, f] = *body;
    let mut halves = [
        u32::from_be_bytes([a, b, c, middle]) & MASKS[0],
        u32::from_be_bytes([middle, d, e, f]) & MASKS[1],
    ];
    for pass in 1..=4 {
        let (from, to) = (1 - pass % 2, pass % 2);
        let mut block = [0; 16];
        block[..HALF_LEN].copy_from_slice(&halves[from].to_be_bytes());
        (block[14], block[15]) = (BODY_LEN as u8, pass as u8);
        cipher.encrypt_block((&mut block).into());
        let [a, b, c, d, ..] = block;
        halves[to] ^= u32::from_be_bytes([a, b, c, d]) & MASKS[to];
    }
    let [[a, b, c, high], [low, d, e, f]] = halves.map(u32::to_be_bytes);
    *body = [a, b, c, high | low, d, e, f];
}

#[cfg(test)]
mod tests {
    use hex::FromHex;

    use super::*;

    fn issuer(config_id: u8, server_id: &str, key: Option<&str>) -> QuicLb {
        let (server_id, key) = (
            hex::decode(server_id).unwrap(),
            key.map(|key| <_>::from_hex(key).unwrap()),
        );
        QuicLb::new(&QuicLbSettings {
            config_id,
            server_id,
            key,
        })
    }

    #[test]
    fn the_drafts_known_values_come_out() {
        let plain = issuer(0, "c4605e", None).encode(0x4504_cc4f, 8);
        assert_eq!(hex::encode(plain), "07c4605e4504cc4f");
        let encrypting = issuer(0, "ed793a", Some("8f95f09245765f80256934e50c66207f"));
        assert_eq!(
            hex::encode(encrypting.encode(0xee08_0dbf, 8)),
            "0720b1d07b359d3c"
        );
    }

    #[test]
    fn the_first_octet_has_the_configuration_and_counts_the_tag() {
        let issuer = issuer(5, "ab", None);
        assert_eq!(issuer.prefix()[..2], [5 << 5 | 11, 0xab]);
        assert_ne!(issuer.prefix(), issuer.prefix());
    }
}
