//! What `ethtool -g` shows. Only netlink tells of the buffers.

use std::io;

use libc::{CTRL_ATTR_FAMILY_ID, CTRL_ATTR_FAMILY_NAME, CTRL_CMD_GETFAMILY, GENL_ID_CTRL};
use netlink_packet_core::{DefaultNla, Emitable, NLA_F_NESTED};

use super::netlink::{Netlink, attribute};

/// What the driver does not tell stays empty.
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

    /// The VM's tests have a driver with rings.
    #[test]
    fn the_kernel_understands_the_question() {
        let errno = |interface| ReceiveRings::of(interface).unwrap_err().raw_os_error();
        assert_eq!(errno("lo"), Some(libc::EOPNOTSUPP));
        assert_eq!(errno("no-such-nic"), Some(libc::ENODEV));
    }
}
