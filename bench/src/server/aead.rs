//! How fast this CPU can protect packets at all, with the servers' own library and cipher.

use std::{hint::black_box, time::Instant};

use anyhow::{Context, Result};
use rustls::{CipherSuite, Side, quic::Version};

use crate::metric::median;

const HEADER_LEN: usize = 15;
/// What a datagram of 1,452 bytes holds beside that header and the tag.
const PAYLOAD_LEN: usize = 1421;
const PACKETS_PER_ROUND: u64 = 2000;

pub(super) fn nanos_per_packet() -> Result<f64> {
    let suite = (quicpath_app::provider().cipher_suites.into_iter())
        .find(|suite| suite.suite() == CipherSuite::TLS13_AES_128_GCM_SHA256)
        .and_then(|suite| suite.tls13()?.quic_suite());
    let keys = suite
        .context("no AES-GCM for QUIC")?
        .keys(&[0; 8], Side::Server, Version::V1);
    let mut payload = [0; PAYLOAD_LEN];
    let round = |_| {
        let start = Instant::now();
        for number in 0..PACKETS_PER_ROUND {
            black_box(keys.local.packet.encrypt_in_place(
                number,
                &[0; HEADER_LEN],
                &mut payload,
            )?);
        }
        Ok(start.elapsed().as_nanos() as f64 / PACKETS_PER_ROUND as f64)
    };
    Ok(median((0..25).map(round).collect::<Result<Vec<_>>>()?))
}
