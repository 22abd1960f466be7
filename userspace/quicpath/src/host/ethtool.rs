//! Asks a NIC's driver about itself. None of these calls changes anything, or needs a privilege.

#![allow(unsafe_code)]

use std::{io, os::fd::AsRawFd};

use libc::{CTRL_ATTR_FAMILY_ID, CTRL_ATTR_FAMILY_NAME, CTRL_CMD_GETFAMILY, GENL_ID_CTRL};
use netlink_packet_core::{DefaultNla, Emitable, NLA_F_NESTED};
use rustix::net::AddressFamily;

use super::{
    netlink::{Netlink, attribute},
    sys::{check, udp_socket},
};

/// The ethtool requests that only read, with their numbers.
#[derive(Clone, Copy)]
#[repr(u32)]
pub(super) enum Ethtool {
    DriverInfo = 0x03,
    Flags = 0x25,
    PrivateFlags = 0x27,
    FlowHash = 0x29,
    RuleCount = 0x2e,
    Channels = 0x3c,
    Timestamps = 0x41,
}

/// The reply as words, of which the first is the request's number.
pub(super) fn ethtool(interface: &str, request: Ethtool, argument: u32) -> io::Result<[u32; 64]> {
    let mut words = [0; 64];
    (words[0], words[1]) = (request as u32, argument);
    // SAFETY: each request in `Ethtool` has a reply of fixed size that fits `words`.
    unsafe { call_ethtool(interface, &mut words) }?;
    Ok(words)
}

/// The queue that RSS chooses for each hash.
pub(super) fn rss_table(interface: &str) -> io::Result<Vec<u32>> {
    const GRXFHINDIR: u32 = 0x38;
    const MOST_ENTRIES: u32 = 1 << 14;
    let mut words = vec![0; 2 + MOST_ENTRIES as usize];
    (words[0], words[1]) = (GRXFHINDIR, MOST_ENTRIES);
    // SAFETY: the kernel refuses the call if the table has more entries than the second word says.
    unsafe { call_ethtool(interface, &mut words) }?;
    Ok(words[2..].iter().copied().take(words[1] as usize).collect())
}

/// Whether the offload is on that `ethtool -k` lists by this name. Its bit differs between kernels.
pub(super) fn has_offload(interface: &str, name: &str) -> io::Result<bool> {
    const GFEATURES: u32 = 0x3a;
    const FEATURES: u32 = 4;
    const WORDS_PER_BLOCK: usize = 4;
    const ACTIVE: usize = 2;

    let bit = position_in(interface, FEATURES, name)?;
    let blocks = bit as u32 / u32::BITS + 1;
    let mut features = vec![0; 2 + blocks as usize * WORDS_PER_BLOCK];
    (features[0], features[1]) = (GFEATURES, blocks);
    // SAFETY: the kernel appends no more blocks than the second word says.
    unsafe { call_ethtool(interface, &mut features) }?;
    Ok(features[2 + bit / 32 * WORDS_PER_BLOCK + ACTIVE] >> (bit % 32) & 1 == 1)
}

/// Whether the flag is on that `ethtool --show-priv-flags` lists by this name.
pub(super) fn has_private_flag(interface: &str, name: &str) -> io::Result<bool> {
    const PRIVATE_FLAGS: u32 = 2;
    let bit = position_in(interface, PRIVATE_FLAGS, name)?;
    let flags = ethtool(interface, Ethtool::PrivateFlags, 0)?[1];
    let from_bit = flags.checked_shr(bit as u32);
    Ok(from_bit.ok_or(io::ErrorKind::NotFound)? & 1 == 1)
}

/// Only for a set of names that is a constant of the kernel or the driver, unlike that of the counters.
fn position_in(interface: &str, set: u32, name: &str) -> io::Result<usize> {
    const GSTRINGS: u32 = 0x1b;
    const GSSET_INFO: u32 = 0x37;
    const WORDS_PER_NAME: usize = 8;

    let mut info = [GSSET_INFO, 0, 0, 0, 0];
    info[if cfg!(target_endian = "little") { 2 } else { 3 }] = 1 << set;
    // SAFETY: the kernel appends one word for each bit of the 64-bit mask.
    unsafe { call_ethtool(interface, &mut info) }?;
    let count = info[4];

    let mut names = vec![0; 3 + count as usize * WORDS_PER_NAME];
    names[..3].copy_from_slice(&[GSTRINGS, set, count]);
    // SAFETY: the kernel appends that many names, and their number does not change.
    unsafe { call_ethtool(interface, &mut names) }?;
    let position = (names[3..].chunks(WORDS_PER_NAME)).position(|words| text(words) == name);
    Ok(position.ok_or(io::ErrorKind::NotFound)?)
}

/// A C string in a reply of ethtool's.
pub(super) fn text(words: &[u32]) -> String {
    let bytes = words.iter().flat_map(|word| word.to_ne_bytes());
    bytes
        .take_while(|&byte| byte != 0)
        .map(char::from)
        .collect()
}

/// # Safety
///
/// `words` must start with a request that has no pointer, and have room for its reply.
unsafe fn call_ethtool(interface: &str, words: &mut [u32]) -> io::Result<()> {
    let mut ifreq = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru {
            ifru_data: words.as_mut_ptr().cast(),
        },
    };
    for (to, from) in ifreq.ifr_name.iter_mut().zip(interface.bytes()) {
        *to = from as libc::c_char;
    }
    let socket = udp_socket(AddressFamily::INET)?;
    // SAFETY: the caller vouches for `words`, and the kernel terminates the name itself.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &mut ifreq) })
}

/// What `ethtool -g` shows. Only netlink tells of the buffers. What the driver does not tell stays empty.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct ReceiveRings {
    /// How many frames the driver keeps in each.
    pub(crate) len: Option<u32>,
    pub(crate) buffer_len: Option<u32>,
    /// Whether a packet's headers go into a buffer of their own.
    pub(crate) splits_headers: bool,
}

impl ReceiveRings {
    pub(super) fn of(interface: &str) -> io::Result<Self> {
        const MSG_RINGS_GET: u8 = 15;
        const A_RINGS_HEADER: u16 = 1;
        const A_HEADER_DEV_NAME: u16 = 2;
        const A_RINGS_RX: u16 = 6;
        const A_RINGS_RX_BUF_LEN: u16 = 10;
        const A_RINGS_TCP_DATA_SPLIT: u16 = 11;
        const SPLIT_ENABLED: u8 = 2;

        let mut netlink = Netlink::generic()?;
        let name = encode(CTRL_ATTR_FAMILY_NAME as u16, b"ethtool\0".into());
        let family = netlink.command(GENL_ID_CTRL as u16, CTRL_CMD_GETFAMILY as u8, &name)?;
        let family = value(&family, CTRL_ATTR_FAMILY_ID as u16).ok_or(io::ErrorKind::NotFound)?;

        let device = encode(A_HEADER_DEV_NAME, format!("{interface}\0").into());
        let header = encode(A_RINGS_HEADER | NLA_F_NESTED, device);
        let rings = netlink.command(u16::from_ne_bytes(family), MSG_RINGS_GET, &header)?;
        Ok(Self {
            len: value(&rings, A_RINGS_RX).map(u32::from_ne_bytes),
            buffer_len: value(&rings, A_RINGS_RX_BUF_LEN).map(u32::from_ne_bytes),
            splits_headers: value(&rings, A_RINGS_TCP_DATA_SPLIT) == Some([SPLIT_ENABLED]),
        })
    }
}

fn encode(kind: u16, value: Vec<u8>) -> Vec<u8> {
    let attribute = DefaultNla::new(kind, value);
    let mut bytes = vec![0; attribute.buffer_len()];
    attribute.emit(&mut bytes);
    bytes
}

fn value<const LEN: usize>(attributes: &[u8], kind: u16) -> Option<[u8; LEN]> {
    attribute(attributes, kind)?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_setting_is_found_by_its_name() {
        assert!(has_offload("lo", "loopback").unwrap());
        assert!(!has_offload("lo", "rx-lro").unwrap());
        assert!(has_private_flag("lo", "rx_striding_rq").is_err());
    }

    /// The VM's tests have a driver with rings.
    #[test]
    fn the_kernel_understands_the_question() {
        let errno = |interface| ReceiveRings::of(interface).unwrap_err().raw_os_error();
        assert_eq!(errno("lo"), Some(libc::EOPNOTSUPP));
        assert_eq!(errno("no-such-nic"), Some(libc::ENODEV));
    }
}
