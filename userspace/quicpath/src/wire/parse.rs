//! Reads a frame that the XDP program has already vetted, so only lengths are checked again.

use std::net::{IpAddr, SocketAddr};

use super::{
    ETHERNET_LEN, ETHERTYPE_IPV4, ETHERTYPE_IPV6, ETHERTYPE_VLAN, IPV4_LEN, IPV6_LEN, UDP_LEN,
    VLAN_TAG_LEN, at,
};

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Datagram<'a> {
    pub(crate) source: SocketAddr,
    pub(crate) destination: IpAddr,
    /// The ECN field is in the two low bits.
    pub(crate) traffic_class: u8,
    pub(crate) payload: &'a [u8],
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum ParseError {
    NotIp,
    Truncated,
}

pub(crate) fn parse(frame: &[u8]) -> Result<Datagram<'_>, ParseError> {
    let (ethernet, packet) = split::<ETHERNET_LEN>(frame)?;
    let (ethertype, packet) = match word(ethernet, at::ETHERTYPE) {
        ETHERTYPE_VLAN => {
            let (tag, packet) = split::<VLAN_TAG_LEN>(packet)?;
            (word(tag, at::TAGGED_ETHERTYPE), packet)
        }
        untagged => (untagged, packet),
    };
    let (source, destination, traffic_class, segment) = match ethertype {
        ETHERTYPE_IPV4 => {
            let (ip, segment) = split::<IPV4_LEN>(packet)?;
            let address = |at| IpAddr::from(field::<4>(ip, at));
            let (source, destination) = (address(at::IPV4_SOURCE), address(at::IPV4_DESTINATION));
            (source, destination, ip[1], segment)
        }
        ETHERTYPE_IPV6 => {
            let (ip, segment) = split::<IPV6_LEN>(packet)?;
            let address = |at| IpAddr::from(field::<16>(ip, at));
            let (source, destination) = (address(at::IPV6_SOURCE), address(at::IPV6_DESTINATION));
            (source, destination, (word(ip, 0) >> 4) as u8, segment)
        }
        _ => return Err(ParseError::NotIp),
    };
    let (udp, _) = split::<UDP_LEN>(segment)?;
    // The frame may be padded past the datagram.
    let payload = segment.get(UDP_LEN..usize::from(word(udp, at::UDP_LEN)));
    Ok(Datagram {
        source: SocketAddr::new(source, word(udp, at::UDP_SOURCE)),
        destination,
        traffic_class,
        payload: payload.ok_or(ParseError::Truncated)?,
    })
}

fn split<const N: usize>(bytes: &[u8]) -> Result<(&[u8; N], &[u8]), ParseError> {
    bytes.split_first_chunk().ok_or(ParseError::Truncated)
}

fn field<const N: usize>(header: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|i| header[at + i])
}

fn word(header: &[u8], at: usize) -> u16 {
    u16::from_be_bytes(field(header, at))
}

#[cfg(test)]
mod tests {
    use etherparse::PacketBuilder;

    use super::*;

    fn frames(payload: &[u8]) -> [Vec<u8>; 2] {
        let ethernet = || PacketBuilder::ethernet2([1; 6], [2; 6]);
        let v4 = ethernet().ipv4([10, 0, 0, 2], [10, 0, 0, 1], 64);
        let v6 = ethernet().ipv6([2; 16], [1; 16], 64);
        [v4, v6].map(|ip| {
            let mut frame = Vec::new();
            ip.udp(5000, 4433).write(&mut frame, payload).unwrap();
            frame
        })
    }

    #[test]
    fn reads_addresses_and_ecn_and_ignores_padding() {
        let [mut v4, mut v6] = frames(b"hello");
        v4[15] = 0b10;
        v6[15] = 0b11 << 4;
        v4.extend([0; 13]);
        let expected = |source: IpAddr, destination, traffic_class| Datagram {
            source: SocketAddr::new(source, 5000),
            destination,
            traffic_class,
            payload: b"hello",
        };
        let (source, destination) = ([10, 0, 0, 2].into(), [10, 0, 0, 1].into());
        assert_eq!(parse(&v4), Ok(expected(source, destination, 0b10)));
        let (source, destination) = ([2u8; 16].into(), [1u8; 16].into());
        assert_eq!(parse(&v6), Ok(expected(source, destination, 0b11)));
    }

    #[test]
    fn every_cut_is_refused_and_no_damage_panics() {
        let mut rng = fastrand::Rng::with_seed(1);
        let tagged = |frame: Vec<u8>| [&frame[..12], &[0x81, 0, 0, 7], &frame[12..]].concat();
        for frame in [frames(&[7; 30]), frames(&[7; 30]).map(tagged)].concat() {
            assert_eq!(parse(&frame).unwrap().payload, [7; 30]);
            for len in 0..frame.len() {
                assert_eq!(parse(&frame[..len]), Err(ParseError::Truncated));
            }
            for _ in 0..20_000 {
                let mut damaged = frame.clone();
                for _ in 0..3 {
                    damaged[rng.usize(..frame.len())] = rng.u8(..);
                }
                assert!(parse(&damaged).map_or(0, |d| d.payload.len()) < frame.len());
            }
        }
    }
}
