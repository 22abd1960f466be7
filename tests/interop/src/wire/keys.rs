//! Removes packet protection (RFC 9001, sections 5 and 6).

use ring::{
    aead::{self, Aad, LessSafeKey, Nonce, UnboundKey, quic},
    hkdf::{self, Prk},
};

use super::{Side, reader::Reader};

pub(crate) const CHACHA20_POLY1305: u16 = 0x1303;
const AES_128_GCM: u16 = 0x1301;
const AES_256_GCM: u16 = 0x1302;
const INITIAL_SALT: &str = "38762cf7f55934b34d179ae6a4c80cadccbb7f0a";

/// The keys for one side's packets of one kind.
pub(super) struct Keys {
    hash: hkdf::Algorithm,
    cipher: &'static aead::Algorithm,
    header: quic::HeaderProtectionKey,
    /// One for each key phase that has been seen.
    secrets: Vec<Vec<u8>>,
    next_number: u64,
}

pub(super) struct Opened {
    pub(super) number: u64,
    /// How many key updates came before.
    pub(super) key_phase: usize,
    pub(super) payload: Vec<u8>,
}

impl Keys {
    pub(super) fn initial(first_id: &[u8], sender: Side) -> Option<Self> {
        let common = hkdf::Salt::new(hkdf::HKDF_SHA256, &from_hex(INITIAL_SALT)?).extract(first_id);
        let label = match sender {
            Side::Client => "client in",
            Side::Server => "server in",
        };
        Self::new(AES_128_GCM, expand(&common, label, 32)?)
    }

    pub(super) fn new(suite: u16, secret: Vec<u8>) -> Option<Self> {
        let (hash, cipher, mask) = match suite {
            AES_128_GCM => (hkdf::HKDF_SHA256, &aead::AES_128_GCM, &quic::AES_128),
            AES_256_GCM => (hkdf::HKDF_SHA384, &aead::AES_256_GCM, &quic::AES_256),
            CHACHA20_POLY1305 => (hkdf::HKDF_SHA256, &aead::CHACHA20_POLY1305, &quic::CHACHA20),
            _ => return None,
        };
        let key = expand(
            &Prk::new_less_safe(hash, &secret),
            "quic hp",
            mask.key_len(),
        )?;
        Some(Self {
            hash,
            cipher,
            header: quic::HeaderProtectionKey::new(mask, &key).ok()?,
            secrets: vec![secret],
            next_number: 0,
        })
    }

    /// Opens a packet whose number starts at `offset`, if these are its keys.
    pub(super) fn open(&mut self, packet: &[u8], offset: usize) -> Option<Opened> {
        let sample = packet.get(offset + 4..offset + 20)?;
        let mask = self.header.new_mask(sample).ok()?;
        let is_long = packet[0] & 0x80 != 0;
        let flags = packet[0] ^ mask[0] & if is_long { 0x0f } else { 0x1f };
        let width = usize::from(flags & 3) + 1;
        let (header, body) = packet.split_at(offset + width);
        let mut header = header.to_vec();
        header[0] = flags;
        for (byte, mask) in header[offset..].iter_mut().zip(&mask[1..]) {
            *byte ^= mask;
        }
        let number = self.widen(Reader(&header[offset..]).number(width)?, width);

        let phase_bit = usize::from(!is_long && flags & 4 != 0);
        let latest = self.secrets.len() - 1;
        let mut phases = (latest.saturating_sub(1)..=latest + 1).filter(|n| n % 2 == phase_bit);
        let opened = phases.find_map(|key_phase| {
            let secret = self.secret(key_phase)?;
            let payload = self.decrypt(&secret, number, &header, body)?;
            self.secrets.extend((key_phase > latest).then_some(secret));
            Some(Opened {
                number,
                key_phase,
                payload,
            })
        })?;
        self.next_number = self.next_number.max(number + 1);
        Some(opened)
    }

    /// The number nearest to the expected one that ends in these bytes.
    fn widen(&self, truncated: u64, width: usize) -> u64 {
        let window = 1 << (8 * width);
        let lowest = self.next_number.saturating_sub(window / 2);
        lowest + truncated.wrapping_sub(lowest) % window
    }

    fn secret(&self, key_phase: usize) -> Option<Vec<u8>> {
        self.secrets.get(key_phase).cloned().or_else(|| {
            let last = self.secrets.last()?;
            expand(&Prk::new_less_safe(self.hash, last), "quic ku", last.len())
        })
    }

    fn decrypt(&self, secret: &[u8], number: u64, header: &[u8], body: &[u8]) -> Option<Vec<u8>> {
        let secret = Prk::new_less_safe(self.hash, secret);
        let key = expand(&secret, "quic key", self.cipher.key_len())?;
        let key = LessSafeKey::new(UnboundKey::new(self.cipher, &key).ok()?);
        let mut nonce = expand(&secret, "quic iv", aead::NONCE_LEN)?;
        for (byte, with) in nonce[4..].iter_mut().zip(number.to_be_bytes()) {
            *byte ^= with;
        }
        let nonce = Nonce::try_assume_unique_for_key(&nonce).ok()?;
        let mut body = body.to_vec();
        let plain = key.open_in_place(nonce, Aad::from(header), &mut body);
        Some(plain.ok()?.to_vec())
    }
}

/// HKDF-Expand-Label with no context (RFC 8446, section 7.1).
fn expand(secret: &Prk, label: &str, length: usize) -> Option<Vec<u8>> {
    struct Length(usize);
    impl hkdf::KeyType for Length {
        fn len(&self) -> usize {
            self.0
        }
    }
    let label = format!("tls13 {label}");
    let info: [&[u8]; 3] = [
        &[0, length as u8, label.len() as u8],
        label.as_bytes(),
        &[0],
    ];
    let mut output = vec![0; length];
    let material = secret.expand(&info, Length(length)).ok()?;
    material.fill(&mut output).ok()?;
    Some(output)
}

pub(crate) fn from_hex(text: &str) -> Option<Vec<u8>> {
    let byte_at = |at| u8::from_str_radix(text.get(at..at + 2)?, 16).ok();
    (0..text.len()).step_by(2).map(byte_at).collect()
}
