//! Writes the frames of one transmit: headers once, lengths and checksums for each datagram.

use std::net::{IpAddr, SocketAddr};

use internet_checksum::{Checksum, checksum};

use super::{
    ETHERNET_LEN, ETHERTYPE_IPV4, ETHERTYPE_IPV6, ETHERTYPE_VLAN, IPV4_LEN, IPV6_LEN, Mac,
    PROTOCOL_UDP, UDP_LEN, VLAN_TAG_LEN, at,
};

/// What the kernel would put in the headers of a packet to some peer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct NextHop {
    pub(crate) mac: Mac,
    pub(crate) source_mac: Mac,
    pub(crate) vlan: Option<u16>,
    pub(crate) source: IpAddr,
    pub(crate) hop_limit: u8,
    pub(crate) mtu: u16,
}

pub(crate) struct Headers {
    bytes: [u8; ETHERNET_LEN + VLAN_TAG_LEN + IPV6_LEN + UDP_LEN],
    ip_at: usize,
    len: usize,
}

impl Headers {
    /// `None` if the addresses are of different families.
    pub(crate) fn new(hop: &NextHop, port: u16, peer: SocketAddr, ecn: u8) -> Option<Self> {
        let mut headers = Self {
            bytes: [0; _],
            ip_at: ETHERNET_LEN,
            len: 0,
        };
        headers.append(&hop.mac);
        headers.append(&hop.source_mac);
        if let Some(id) = hop.vlan {
            headers.append(&ETHERTYPE_VLAN.to_be_bytes());
            headers.append(&id.to_be_bytes());
            headers.ip_at += VLAN_TAG_LEN;
        }
        match (hop.source, peer.ip().to_canonical()) {
            (IpAddr::V4(source), IpAddr::V4(destination)) => {
                headers.append(&ETHERTYPE_IPV4.to_be_bytes());
                // Don't Fragment is set, so the identification may be zero (RFC 6864 §4.1).
                headers.append(&[0x45, ecn, 0, 0, 0, 0, 0x40, 0]);
                headers.append(&[hop.hop_limit, PROTOCOL_UDP, 0, 0]);
                headers.append(&source.octets());
                headers.append(&destination.octets());
            }
            (IpAddr::V6(source), IpAddr::V6(destination)) => {
                headers.append(&ETHERTYPE_IPV6.to_be_bytes());
                headers.append(&[0x60, ecn << 4, 0, 0, 0, 0, PROTOCOL_UDP, hop.hop_limit]);
                headers.append(&source.octets());
                headers.append(&destination.octets());
            }
            _ => return None,
        }
        headers.append(&port.to_be_bytes());
        headers.append(&peer.port().to_be_bytes());
        headers.append(&[0; 4]);
        Some(headers)
    }

    pub(crate) fn frame_len(&self, payload_len: usize) -> usize {
        self.len + payload_len
    }

    /// What counts against the MTU.
    pub(crate) fn packet_len(&self, payload_len: usize) -> usize {
        self.frame_len(payload_len) - self.ip_at
    }

    /// Fills `frame`, which has [`Self::frame_len`] bytes.
    pub(crate) fn write(&self, frame: &mut [u8], payload: &[u8]) {
        let (headers, body) = frame.split_at_mut(self.len);
        headers.copy_from_slice(&self.bytes[..self.len]);
        body.copy_from_slice(payload);

        let (ip, udp) = headers[self.ip_at..].split_at_mut(self.len - self.ip_at - UDP_LEN);
        let udp_len = ((UDP_LEN + payload.len()) as u16).to_be_bytes();
        set(udp, at::UDP_LEN, udp_len);
        let addresses = if ip.len() == IPV4_LEN {
            let total_len = (IPV4_LEN + UDP_LEN + payload.len()) as u16;
            set(ip, at::IPV4_TOTAL_LEN, total_len.to_be_bytes());
            set(ip, at::IPV4_CHECKSUM, checksum(ip));
            &ip[at::IPV4_SOURCE..]
        } else {
            set(ip, at::IPV6_PAYLOAD_LEN, udp_len);
            &ip[at::IPV6_SOURCE..]
        };

        let mut sum = Checksum::new();
        sum.add_bytes(addresses);
        sum.add_bytes(&[0, PROTOCOL_UDP, udp_len[0], udp_len[1]]);
        sum.add_bytes(udp);
        sum.add_bytes(payload);
        // Zero on the wire would mean that there is no checksum (RFC 768).
        let sum = Some(sum.checksum()).filter(|&sum| sum != [0; 2]);
        set(udp, at::UDP_CHECKSUM, sum.unwrap_or([0xff; 2]));
    }

    fn append(&mut self, bytes: &[u8]) {
        self.bytes[self.len..][..bytes.len()].copy_from_slice(bytes);
        self.len += bytes.len();
    }
}

fn set(header: &mut [u8], at: usize, word: [u8; 2]) {
    header[at..at + 2].copy_from_slice(&word);
}

#[cfg(test)]
mod tests {
    use etherparse::{IpEcn, IpHeaders, IpNumber, Ipv4Header, Ipv6Header, PacketBuilder};

    use super::*;

    fn hop(source: &str) -> NextHop {
        NextHop {
            mac: [2; 6],
            source_mac: [1; 6],
            vlan: None,
            source: source.parse().unwrap(),
            hop_limit: 61,
            mtu: 1500,
        }
    }

    fn ours(hop: &NextHop, peer: SocketAddr, payload: &[u8]) -> Vec<u8> {
        let headers = Headers::new(hop, 4433, peer, 0b10).unwrap();
        let mut frame = vec![0xaa; headers.frame_len(payload.len())];
        headers.write(&mut frame, payload);
        frame
    }

    fn etherparses(hop: &NextHop, peer: SocketAddr, payload: &[u8]) -> Vec<u8> {
        let ip = match (hop.source, peer.ip().to_canonical()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let mut ip =
                    Ipv4Header::new(0, 61, IpNumber::UDP, from.octets(), to.octets()).unwrap();
                ip.ecn = IpEcn::try_new(0b10).unwrap();
                IpHeaders::Ipv4(ip, Default::default())
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                let ip = Ipv6Header {
                    traffic_class: 0b10,
                    hop_limit: 61,
                    source: from.octets(),
                    destination: to.octets(),
                    ..Default::default()
                };
                IpHeaders::Ipv6(ip, Default::default())
            }
            _ => unreachable!(),
        };
        let mut frame = Vec::new();
        let ethernet = PacketBuilder::ethernet2(hop.source_mac, hop.mac);
        let builder = match hop.vlan {
            Some(id) => ethernet.single_vlan(id.try_into().unwrap()).ip(ip),
            None => ethernet.ip(ip),
        };
        let builder = builder.udp(4433, peer.port());
        builder.write(&mut frame, payload).unwrap();
        frame
    }

    const PATHS: [(&str, &str); 3] = [
        ("10.0.0.1", "10.0.0.2:5000"),
        ("10.0.0.1", "[::ffff:10.0.0.2]:5000"),
        ("fd00::1", "[fd00::2]:5000"),
    ];

    #[test]
    fn frames_of_every_length_match_an_independent_builder() {
        let mut rng = fastrand::Rng::with_seed(2);
        for (source, peer) in PATHS {
            let (mut hop, peer) = (hop(source), peer.parse().unwrap());
            for len in 0..1500 {
                hop.vlan = rng.bool().then(|| rng.u16(1..4095));
                let random: Vec<u8> = (0..len).map(|_| rng.u8(..)).collect();
                for payload in [random, vec![0xff; len]] {
                    assert_eq!(
                        ours(&hop, peer, &payload),
                        etherparses(&hop, peer, &payload)
                    );
                }
            }
        }
    }

    #[test]
    fn a_checksum_is_never_sent_as_zero() {
        let (hop, peer) = (hop(PATHS[2].0), PATHS[2].1.parse().unwrap());
        let sums: Vec<_> = (0..=u16::MAX)
            .map(|word| ours(&hop, peer, &word.to_be_bytes())[60..62].to_vec())
            .collect();
        assert!(sums.contains(&vec![0xff; 2]));
        assert!(!sums.contains(&vec![0; 2]));
    }

    #[test]
    fn mixed_families_have_no_headers() {
        let peer = PATHS[2].1.parse().unwrap();
        assert!(Headers::new(&hop("10.0.0.1"), 4433, peer, 0).is_none());
    }
}
