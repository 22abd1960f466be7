//! The algorithms that a handshake may use, and the choice among them by the client's hello.

use std::{iter, sync::Arc};

use anyhow::Result;
use bytes::Buf;
use rustls::crypto::{
    CryptoProvider, SupportedKxGroup,
    aws_lc_rs::{self, kx_group::*},
};

/// rustls refuses a longer message as soon as it sees the length.
pub(super) const LONGEST_HELLO: usize = 0xffff;
const CLIENT_HELLO: usize = 1;
const SUPPORTED_GROUPS: usize = 10;
const KEY_SHARE: usize = 51;

/// Post-quantum ones first, and then the cheapest.
static GROUPS: [&dyn SupportedKxGroup; 8] = [
    X25519MLKEM768,
    SECP256R1MLKEM768,
    SECP384R1MLKEM1024,
    MLKEM768,
    MLKEM1024,
    X25519,
    SECP256R1,
    SECP384R1,
];

/// The faster library for each job. The crate `ring` uses VAES for AES-GCM with AVX2, which aws-lc
/// does only with AVX-512. aws-lc signs faster, and has post-quantum key exchange.
pub fn provider() -> CryptoProvider {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("vaes") && !is_x86_feature_detected!("avx512f") {
        return CryptoProvider {
            cipher_suites: rustls::crypto::ring::DEFAULT_CIPHER_SUITES.into(),
            ..aws_lc_rs::default_provider()
        };
    }
    aws_lc_rs::default_provider()
}

/// A configuration for each of `GROUPS`, in which it is the only one.
///
/// rustls would take the strongest group that the client names, and spend a round trip and the early
/// data to ask for its key share. It does not show which shares came, so the hello is read here.
pub(super) struct ByGroup<T>(Vec<Arc<T>>);

impl<T> ByGroup<T> {
    pub(super) fn new(make: impl Fn(&'static dyn SupportedKxGroup) -> Result<T>) -> Result<Self> {
        let configs = GROUPS.iter().map(|&group| make(group).map(Arc::new));
        configs.collect::<Result<_>>().map(Self)
    }

    /// For whatever does not depend on the group.
    pub(super) fn any(&self) -> &Arc<T> {
        &self.0[0]
    }

    /// `hello` is a whole ClientHello. If it is of no use, rustls will tell the client why.
    pub(super) fn choose(&self, hello: &[u8]) -> &Arc<T> {
        best_group(hello).map_or(self.any(), |index| &self.0[index])
    }
}

/// Whether the ClientHello is whole, or will never be.
pub(super) fn is_over(hello: &[u8]) -> bool {
    let mut message = Reader(hello);
    let (Some(kind), Some(length)) = (message.number(1), message.number(3)) else {
        return false;
    };
    kind != CLIENT_HELLO || length > LONGEST_HELLO || length <= message.0.len()
}

/// The place in `GROUPS` of the first that has a share, or else of the first that is named.
fn best_group(hello: &[u8]) -> Option<usize> {
    let (names, shares) = (list(hello, SUPPORTED_GROUPS)?, list(hello, KEY_SHARE)?);
    let code = |index: usize| usize::from(u16::from(GROUPS[index].name()));
    let is_named = |&index: &usize| {
        let mut names = names;
        iter::from_fn(|| names.number(2)).any(|name| name == code(index))
    };
    let has_share = |&index: &usize| find(shares, code(index)).is_some();
    let mut named = (0..GROUPS.len()).filter(is_named);
    named.clone().find(has_share).or_else(|| named.next())
}

/// The list that an extension holds (RFC 8446, section 4.1.2).
fn list(hello: &[u8], extension: usize) -> Option<Reader<'_>> {
    let mut body = Reader(hello.get(1..)?).vector(3)?;
    let (_version_and_random, _session) = (body.bytes(34)?, body.vector(1)?);
    let (_suites, _compression) = (body.vector(2)?, body.vector(1)?);
    find(body.vector(2)?, extension)?.vector(2)
}

/// Extensions and key shares alike are each a code and a vector.
fn find(mut entries: Reader<'_>, wanted: usize) -> Option<Reader<'_>> {
    loop {
        let (code, value) = (entries.number(2)?, entries.vector(2)?);
        if code == wanted {
            return Some(value);
        }
    }
}

/// A cursor over TLS's encoding (RFC 8446, section 3), whose reads give `None` at the end.
#[derive(Clone, Copy)]
pub(super) struct Reader<'a>(pub(super) &'a [u8]);

impl<'a> Reader<'a> {
    pub(super) fn bytes(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    /// A big-endian number of `width` bytes.
    pub(super) fn number(&mut self, width: usize) -> Option<usize> {
        self.0.try_get_uint(width).ok()?.try_into().ok()
    }

    /// Bytes that follow their length, which has `width` bytes.
    pub(super) fn vector(&mut self, width: usize) -> Option<Self> {
        let length = self.number(width)?;
        self.bytes(length).map(Self)
    }
}

#[cfg(test)]
mod tests {
    use rustls::NamedGroup::{self, X25519, X25519MLKEM768, secp256r1, secp384r1, secp521r1};

    use super::{GROUPS, best_group};

    fn hello(names: &[NamedGroup], shares: &[NamedGroup]) -> Vec<u8> {
        let vector = |bytes: &[u8]| [&(bytes.len() as u16).to_be_bytes(), bytes].concat();
        let extension = |code, groups: &[NamedGroup], key: &[u8]| {
            let entry = |&group| [&u16::from(group).to_be_bytes(), key].concat();
            let entries = Vec::from_iter(groups.iter().flat_map(entry));
            [vec![0, code], vector(&vector(&entries))].concat()
        };
        let extensions = [extension(51, shares, &[0, 1, 7]), extension(10, names, &[])];
        let start = [vec![0; 35], vec![0, 2, 0x13, 1, 1, 0]].concat();
        let body = [start, vector(&extensions.concat())].concat();
        [vec![1, 0], vector(&body)].concat()
    }

    #[test]
    fn a_share_counts_for_more_than_a_name_and_post_quantum_for_more_than_the_order() {
        let choice =
            |names, shares| best_group(&hello(names, shares)).map(|index| GROUPS[index].name());
        let all = &[secp521r1, secp384r1, secp256r1, X25519, X25519MLKEM768];
        assert_eq!(choice(all, &[X25519]), Some(X25519));
        assert_eq!(choice(all, &[secp521r1, secp384r1]), Some(secp384r1));
        assert_eq!(choice(all, &[X25519, X25519MLKEM768]), Some(X25519MLKEM768));
        assert_eq!(choice(all, &[]), Some(X25519MLKEM768));
        assert_eq!(choice(&all[..4], &[secp521r1]), Some(X25519));
        assert_eq!(choice(&all[..2], &[X25519]), Some(secp384r1));
        assert_eq!(choice(&all[..1], &[secp521r1]), None);
    }

    #[test]
    fn a_hello_that_is_cut_or_damaged_chooses_nothing_else() {
        let whole = hello(&[secp384r1], &[secp384r1]);
        for at in 0..whole.len() {
            assert_eq!(best_group(&whole[..at]), None);
            let mut damaged = whole.clone();
            damaged[at] ^= 0xff;
            assert!([None, best_group(&whole)].contains(&best_group(&damaged)));
        }
    }
}
