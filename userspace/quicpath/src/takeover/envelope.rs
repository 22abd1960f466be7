//! What goes with datagrams that are forwarded to an older process.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6};

use crate::packet::datagram::{Ecn, RecvMeta};

/// No JSON starts with it, so an envelope can come among a takeover's messages.
pub(crate) const MARK: u8 = 0;
/// The mark, the lane, the stride, the peer's port and scope, ECN, and two addresses.
pub(crate) const LEN: usize = 1 + 4 + 2 + 2 + 4 + 1 + 2 * ADDRESS_LEN;
/// The version of IP, or zero for none, and the address.
const ADDRESS_LEN: usize = 17;

pub(crate) fn seal(lane: u32, meta: &RecvMeta) -> [u8; LEN] {
    let scope = match meta.source {
        SocketAddr::V4(_) => 0,
        SocketAddr::V6(peer) => peer.scope_id(),
    };
    let fields: [&[u8]; 8] = [
        &[MARK],
        &lane.to_le_bytes(),
        &(meta.stride as u16).to_le_bytes(),
        &meta.source.port().to_le_bytes(),
        &scope.to_le_bytes(),
        &[Ecn::bits(meta.ecn)],
        &write_address(Some(meta.source.ip())),
        &write_address(meta.destination),
    ];
    let mut bytes = fields.into_iter().flatten();
    std::array::from_fn(|_| bytes.next().copied().unwrap_or(0))
}

/// The lane, and the datagrams with what is known of them.
pub(crate) fn open(mut message: &[u8]) -> Option<(u32, RecvMeta, &[u8])> {
    take(&mut message).filter(|&mark| mark == [MARK])?;
    let lane = u32::from_le_bytes(take(&mut message)?);
    let stride = u16::from_le_bytes(take(&mut message)?).into();
    let port = u16::from_le_bytes(take(&mut message)?);
    let scope = u32::from_le_bytes(take(&mut message)?);
    let [ecn] = take(&mut message)?;
    let source = match read_address(take(&mut message)?)? {
        IpAddr::V4(ip) => (ip, port).into(),
        IpAddr::V6(ip) => SocketAddrV6::new(ip, port, 0, scope).into(),
    };
    let meta = RecvMeta {
        destination: read_address(take(&mut message)?),
        device: 0,
        len: message.len(),
        ecn: Ecn::from_bits(ecn),
        source,
        stride,
    };
    // A stack would never get through a batch without a stride.
    (stride > 0).then_some((lane, meta, message))
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

fn write_address(ip: Option<IpAddr>) -> [u8; ADDRESS_LEN] {
    let mut bytes = [0; ADDRESS_LEN];
    let [version, octets @ ..] = &mut bytes;
    (*version, *octets) = match ip {
        None => (0, [0; _]),
        Some(IpAddr::V4(ip)) => (4, ip.to_ipv6_mapped().octets()),
        Some(IpAddr::V6(ip)) => (6, ip.octets()),
    };
    bytes
}

fn read_address([version, octets @ ..]: [u8; ADDRESS_LEN]) -> Option<IpAddr> {
    match (version, Ipv6Addr::from(octets)) {
        (4, ip) => ip.to_ipv4_mapped().map(IpAddr::V4),
        (6, ip) => Some(ip.into()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_that_a_stack_reads_survives_and_a_cut_envelope_does_not_open() {
        for (peer, local) in [
            ("10.0.0.2:5000", Some("10.0.0.1")),
            ("[::ffff:10.0.0.2]:1", Some("::ffff:10.0.0.1")),
            ("[fe80::2%7]:2", None),
        ] {
            let meta = RecvMeta {
                source: peer.parse().unwrap(),
                device: 0,
                len: 5,
                stride: 3,
                ecn: Some(Ecn::Ce),
                destination: local.map(|ip| ip.parse().unwrap()),
            };
            let message = [&seal(9000, &meta)[..], b"hello"].concat();
            let (lane, opened, bytes) = open(&message).unwrap();
            assert_eq!(
                (lane, format!("{opened:?}"), bytes),
                (9000, format!("{meta:?}"), &b"hello"[..])
            );
            assert!((0..LEN).all(|len| open(&message[..len]).is_none()));
        }
    }
}
