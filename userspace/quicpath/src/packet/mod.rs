//! Datagrams, headers, connection IDs and counters. Nothing here does I/O or reads a clock.

mod checksum;
pub(crate) mod cid;
pub mod counters;
pub(crate) mod datagram;
pub(crate) mod headers;
pub(crate) mod lease;
pub(crate) mod quic_lb;
pub(crate) mod topology;
