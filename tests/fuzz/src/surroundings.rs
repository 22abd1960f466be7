//! What the included files name outside themselves. No parser calls any of the functions here.

#![allow(dead_code, reason = "only code that no target runs uses them")]

use std::{ops::Deref, time::Duration};

pub(crate) const QP_CID_LEN: u32 = defined("#define QP_CID_LEN ");
pub(crate) const QP_CID_PREFIX_LEN: u32 = defined("#define QP_CID_PREFIX_LEN ");
pub(crate) const QP_GENERATION_BITS: u32 = defined("#define QP_GENERATION_BITS ");
pub(crate) const QP_LANE_BITS: u32 = defined("#define QP_LANE_BITS ");

/// The number that follows `label` in the BPF programs' header.
const fn defined(label: &str) -> u32 {
    let (header, label) = (
        include_bytes!("../../../ebpf/bpf/layout.h"),
        label.as_bytes(),
    );
    let (mut at, mut matched, mut number) = (0, 0, 0);
    while matched < label.len() {
        matched = if header[at] == label[matched] {
            matched + 1
        } else {
            0
        };
        at += 1;
    }
    while header[at].is_ascii_digit() {
        number = 10 * number + (header[at] - b'0') as u32;
        at += 1;
    }
    number
}

pub(crate) struct Error;

impl Error {
    pub(crate) fn unavailable(_cause: String, _remedy: &str) -> Self {
        Self
    }
}

pub(crate) struct InvalidCid;

pub(crate) struct ConnectionId(Vec<u8>);

impl ConnectionId {
    pub(crate) fn new(bytes: &[u8]) -> Self {
        Self(bytes.into())
    }
}

impl Deref for ConnectionId {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

pub(crate) trait ConnectionIdGenerator {
    fn generate_cid(&mut self) -> ConnectionId;
    fn validate(&self, id: &ConnectionId) -> Result<(), InvalidCid>;
    fn cid_len(&self) -> usize;
    fn cid_lifetime(&self) -> Option<Duration>;
}

pub(crate) mod quic_lb {
    pub(crate) enum Issuer {}

    impl Issuer {
        pub(crate) fn prefix(&self) -> [u8; super::QP_CID_PREFIX_LEN as usize] {
            match *self {}
        }
    }
}

pub(crate) mod succession {
    pub(crate) enum Relatives {}

    impl Relatives {
        pub(crate) fn running(&self) -> u64 {
            match *self {}
        }
    }
}
