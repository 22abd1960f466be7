//! Ethernet, IP and UDP headers, as bytes in and bytes out.

mod build;
mod parse;

pub(crate) use build::{Headers, NextHop};
pub(crate) use parse::parse;

pub(crate) type Mac = [u8; 6];

pub(crate) const ETHERNET_LEN: usize = 14;
pub(crate) const VLAN_TAG_LEN: usize = 4;
const IPV4_LEN: usize = 20;
const IPV6_LEN: usize = 40;
const UDP_LEN: usize = 8;

const ETHERTYPE_IPV4: u16 = 0x0800;
const ETHERTYPE_IPV6: u16 = 0x86dd;
const ETHERTYPE_VLAN: u16 = 0x8100;
const PROTOCOL_UDP: u8 = 17;

/// Offsets from the start of each header.
mod at {
    pub(super) const ETHERTYPE: usize = 12;
    pub(super) const TAGGED_ETHERTYPE: usize = 2;

    pub(super) const IPV4_TOTAL_LEN: usize = 2;
    pub(super) const IPV4_CHECKSUM: usize = 10;
    pub(super) const IPV4_SOURCE: usize = 12;
    pub(super) const IPV4_DESTINATION: usize = 16;

    pub(super) const IPV6_PAYLOAD_LEN: usize = 4;
    pub(super) const IPV6_SOURCE: usize = 8;
    pub(super) const IPV6_DESTINATION: usize = 24;

    pub(super) const UDP_SOURCE: usize = 0;
    pub(super) const UDP_LEN: usize = 4;
    pub(super) const UDP_CHECKSUM: usize = 6;
}
