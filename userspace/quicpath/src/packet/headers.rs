//! Ethernet, IP and UDP headers: reads those of a frame, and writes those of one to send.

use std::net::{IpAddr, SocketAddr};

use super::checksum::Sum;

pub(crate) type Mac = [u8; 6];

pub(crate) const ETHERNET_LEN: usize = 14;
pub(crate) const VLAN_TAG_LEN: usize = 4;
const IPV4_LEN: usize = 20;
const IPV6_LEN: usize = 40;
const UDP_LEN: usize = 8;
pub(crate) const MAX_HEADERS_LEN: usize = ETHERNET_LEN + VLAN_TAG_LEN + IPV6_LEN + UDP_LEN;

const ETHERTYPE_IPV4: u16 = 0x0800;
const ETHERTYPE_IPV6: u16 = 0x86dd;
const ETHERTYPE_VLAN: u16 = 0x8100;
const PROTOCOL_UDP: u8 = 17;
/// Version 4, and no options.
const PLAIN_IPV4: u8 = 0x45;
const DONT_FRAGMENT: u16 = 0x4000;
const ECN_MASK: u8 = 0b11;
const FLOW_LABEL_MASK: u32 = 0xf_ffff;

/// Offsets from the start of each header.
mod at {
    pub(super) const SOURCE_MAC: usize = 6;
    pub(super) const ETHERTYPE: usize = 12;
    pub(super) const TAGGED_ETHERTYPE: usize = 2;

    pub(super) const IPV4_TOS: usize = 1;
    pub(super) const IPV4_TOTAL_LEN: usize = 2;
    pub(super) const IPV4_FRAGMENT: usize = 6;
    pub(super) const IPV4_TTL: usize = 8;
    pub(super) const IPV4_PROTOCOL: usize = 9;
    pub(super) const IPV4_CHECKSUM: usize = 10;
    pub(super) const IPV4_SOURCE: usize = 12;
    pub(super) const IPV4_DESTINATION: usize = 16;

    pub(super) const IPV6_PAYLOAD_LEN: usize = 4;
    pub(super) const IPV6_NEXT_HEADER: usize = 6;
    pub(super) const IPV6_HOP_LIMIT: usize = 7;
    pub(super) const IPV6_SOURCE: usize = 8;
    pub(super) const IPV6_DESTINATION: usize = 24;

    pub(super) const UDP_SOURCE: usize = 0;
    pub(super) const UDP_DESTINATION: usize = 2;
    pub(super) const UDP_LEN: usize = 4;
    pub(super) const UDP_CHECKSUM: usize = 6;
}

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

/// A frame's headers, each of the right length.
struct Layers<'a> {
    vlan: Option<u16>,
    /// [`IPV4_LEN`] or [`IPV6_LEN`] bytes.
    ip: &'a [u8],
    source: SocketAddr,
    destination: SocketAddr,
    traffic_class: u8,
    /// What follows the UDP header, and how much of it that header claims.
    rest: &'a [u8],
    payload_len: usize,
}

#[inline(always)]
fn layers(frame: &[u8]) -> Result<Layers<'_>, ParseError> {
    let (ethernet, packet) = split::<ETHERNET_LEN>(frame)?;
    let (vlan, ethertype, packet) = match word(ethernet, at::ETHERTYPE) {
        ETHERTYPE_VLAN => {
            let (tag, packet) = split::<VLAN_TAG_LEN>(packet)?;
            (Some(word(tag, 0)), word(tag, at::TAGGED_ETHERTYPE), packet)
        }
        untagged => (None, untagged, packet),
    };
    let (ip, source, destination, traffic_class, segment) = match ethertype {
        ETHERTYPE_IPV4 => {
            let (ip, segment) = split::<IPV4_LEN>(packet)?;
            let address = |at| IpAddr::from(field::<4>(ip, at));
            let (source, destination) = (address(at::IPV4_SOURCE), address(at::IPV4_DESTINATION));
            (&ip[..], source, destination, ip[at::IPV4_TOS], segment)
        }
        ETHERTYPE_IPV6 => {
            let (ip, segment) = split::<IPV6_LEN>(packet)?;
            let address = |at| IpAddr::from(field::<16>(ip, at));
            let (source, destination) = (address(at::IPV6_SOURCE), address(at::IPV6_DESTINATION));
            (
                &ip[..],
                source,
                destination,
                (word(ip, 0) >> 4) as u8,
                segment,
            )
        }
        _ => return Err(ParseError::NotIp),
    };
    let (udp, rest) = split::<UDP_LEN>(segment)?;
    let payload_len = usize::from(word(udp, at::UDP_LEN)).checked_sub(UDP_LEN);
    Ok(Layers {
        vlan,
        ip,
        source: SocketAddr::new(source, word(udp, at::UDP_SOURCE)),
        destination: SocketAddr::new(destination, word(udp, at::UDP_DESTINATION)),
        traffic_class,
        rest,
        payload_len: payload_len.ok_or(ParseError::Truncated)?,
    })
}

/// The XDP program has vetted the frame, so only its lengths are checked again.
pub(crate) fn parse(frame: &[u8]) -> Result<Datagram<'_>, ParseError> {
    let layers = layers(frame)?;
    Ok(Datagram {
        source: layers.source,
        destination: layers.destination.ip(),
        traffic_class: layers.traffic_class,
        // The frame may be padded past the datagram.
        payload: (layers.rest.get(..layers.payload_len)).ok_or(ParseError::Truncated)?,
    })
}

/// XDP marks a flow's first frame after one that it has passed with a destination of zeros. Older
/// datagrams of the flow may still be in the kernel socket.
pub(crate) fn follows_the_kernel(frame: &[u8]) -> bool {
    frame.first_chunk() == Some(&Mac::default())
}

/// The start of a frame that the kernel has sent.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct SentFrame<'a> {
    /// Without an MTU.
    pub(crate) hop: NextHop,
    pub(crate) source_port: u16,
    pub(crate) destination: SocketAddr,
    pub(crate) ecn: u8,
    /// Each such packet needs an identification of its own, which only the kernel can give.
    pub(crate) may_fragment: bool,
    pub(crate) payload: &'a [u8],
}

/// `None` unless it is plain UDP, as [`Headers`] writes it.
pub(crate) fn parse_sent(frame: &[u8]) -> Option<SentFrame<'_>> {
    let Layers {
        vlan,
        ip,
        source,
        destination,
        traffic_class,
        rest,
        payload_len,
    } = layers(frame).ok()?;
    let (is_plain, hop_limit, flow_label, may_fragment) = if source.is_ipv4() {
        let is_plain = ip[0] == PLAIN_IPV4 && ip[at::IPV4_PROTOCOL] == PROTOCOL_UDP;
        (
            is_plain,
            ip[at::IPV4_TTL],
            0,
            word(ip, at::IPV4_FRAGMENT) != DONT_FRAGMENT,
        )
    } else {
        let label = u32::from_be_bytes(field(ip, 0)) & FLOW_LABEL_MASK;
        (
            ip[at::IPV6_NEXT_HEADER] == PROTOCOL_UDP,
            ip[at::IPV6_HOP_LIMIT],
            label,
            false,
        )
    };
    is_plain.then(|| SentFrame {
        hop: NextHop {
            mac: field(frame, 0),
            source_mac: field(frame, at::SOURCE_MAC),
            vlan,
            source: source.ip(),
            hop_limit,
            dscp_bits: traffic_class & !ECN_MASK,
            flow_label,
            mtu: 0,
        },
        source_port: source.port(),
        destination,
        ecn: traffic_class & ECN_MASK,
        may_fragment,
        payload: rest.get(..payload_len).unwrap_or(rest),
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

/// What the kernel puts in the headers of a packet to some peer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct NextHop {
    pub(crate) mac: Mac,
    pub(crate) source_mac: Mac,
    pub(crate) vlan: Option<u16>,
    pub(crate) source: IpAddr,
    pub(crate) hop_limit: u8,
    /// The traffic class without its ECN field.
    pub(crate) dscp_bits: u8,
    pub(crate) flow_label: u32,
    pub(crate) mtu: u16,
}

/// The headers of one train: made once, and completed for each datagram.
pub(crate) struct Headers {
    bytes: [u8; MAX_HEADERS_LEN],
    ip_at: usize,
    len: usize,
    /// What both checksums come to without the lengths and the payload.
    ip_sum: Sum,
    udp_sum: Sum,
}

impl Headers {
    /// `None` if the addresses are of different families.
    pub(crate) fn new(hop: &NextHop, port: u16, peer: SocketAddr, ecn: u8) -> Option<Self> {
        let mut headers = Self {
            bytes: [0; _],
            ip_at: ETHERNET_LEN,
            len: 0,
            ip_sum: Sum::default(),
            udp_sum: Sum::default(),
        };
        headers.append(&hop.mac);
        headers.append(&hop.source_mac);
        if let Some(id) = hop.vlan {
            headers.append(&ETHERTYPE_VLAN.to_be_bytes());
            headers.append(&id.to_be_bytes());
            headers.ip_at += VLAN_TAG_LEN;
        }
        let traffic_class = hop.dscp_bits | ecn;
        match (hop.source, peer.ip().to_canonical()) {
            (IpAddr::V4(source), IpAddr::V4(destination)) => {
                headers.append(&ETHERTYPE_IPV4.to_be_bytes());
                // Don't Fragment is set, so the identification may be zero (RFC 6864 §4.1).
                headers.append(&[PLAIN_IPV4, traffic_class, 0, 0, 0, 0]);
                headers.append(&DONT_FRAGMENT.to_be_bytes());
                headers.append(&[hop.hop_limit, PROTOCOL_UDP, 0, 0]);
                headers.append(&source.octets());
                headers.append(&destination.octets());
                headers.ip_sum = Sum::default().add(&headers.bytes[headers.ip_at..][..IPV4_LEN]);
                headers.udp_sum = Sum::default()
                    .add(&source.octets())
                    .add(&destination.octets());
            }
            (IpAddr::V6(source), IpAddr::V6(destination)) => {
                headers.append(&ETHERTYPE_IPV6.to_be_bytes());
                let first_word = 6 << 28 | u32::from(traffic_class) << 20 | hop.flow_label;
                headers.append(&first_word.to_be_bytes());
                headers.append(&[0, 0, PROTOCOL_UDP, hop.hop_limit]);
                headers.append(&source.octets());
                headers.append(&destination.octets());
                headers.udp_sum = Sum::default()
                    .add(&source.octets())
                    .add(&destination.octets());
            }
            _ => return None,
        }
        headers.append(&port.to_be_bytes());
        headers.append(&peer.port().to_be_bytes());
        headers.append(&[0; 4]);
        headers.udp_sum = (headers.udp_sum.add(&[0, PROTOCOL_UDP]))
            .add(&port.to_be_bytes())
            .add(&peer.port().to_be_bytes());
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
        // A copy of fixed size needs no call. The payload overwrites what is too much.
        match frame.first_chunk_mut() {
            Some(start) => *start = self.bytes,
            None => frame[..self.len].copy_from_slice(&self.bytes[..self.len]),
        }
        let (headers, body) = frame.split_at_mut(self.len);
        let (ip, udp) = headers[self.ip_at..].split_at_mut(self.len - self.ip_at - UDP_LEN);
        let udp_len = ((UDP_LEN + payload.len()) as u16).to_be_bytes();
        set(udp, at::UDP_LEN, udp_len);
        if ip.len() == IPV4_LEN {
            let total_len = ((IPV4_LEN + UDP_LEN + payload.len()) as u16).to_be_bytes();
            set(ip, at::IPV4_TOTAL_LEN, total_len);
            set(
                ip,
                at::IPV4_CHECKSUM,
                self.ip_sum.add(&total_len).checksum(),
            );
        } else {
            set(ip, at::IPV6_PAYLOAD_LEN, udp_len);
        }

        // The length is in the pseudo-header too.
        let sum = (self.udp_sum.add(&udp_len).add(&udp_len)).add_and_copy(body, payload);
        // Zero on the wire would mean that there is no checksum (RFC 768).
        let sum = Some(sum.checksum()).filter(|&sum| sum != [0; 2]);
        set(udp, at::UDP_CHECKSUM, sum.unwrap_or([0xff; 2]));
    }

    fn append<const N: usize>(&mut self, bytes: &[u8; N]) {
        self.bytes[self.len..][..N].copy_from_slice(bytes);
        self.len += N;
    }
}

fn set(header: &mut [u8], at: usize, word: [u8; 2]) {
    header[at..at + 2].copy_from_slice(&word);
}

#[cfg(test)]
mod tests {
    use etherparse::{IpEcn, IpHeaders, IpNumber, Ipv4Header, Ipv6Header, PacketBuilder};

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

    fn hop(source: &str) -> NextHop {
        NextHop {
            mac: [2; 6],
            source_mac: [1; 6],
            vlan: None,
            source: source.parse().unwrap(),
            hop_limit: 61,
            dscp_bits: 46 << 2,
            flow_label: if source.contains(':') { 0xabcde } else { 0 },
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
                ip.dscp = 46.try_into().unwrap();
                ip.ecn = IpEcn::try_new(0b10).unwrap();
                IpHeaders::Ipv4(ip, Default::default())
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                let ip = Ipv6Header {
                    traffic_class: 46 << 2 | 0b10,
                    flow_label: hop.flow_label.try_into().unwrap(),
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
    fn a_sent_frame_gives_back_its_hop_and_no_cut_or_damage_panics() {
        let mut rng = fastrand::Rng::with_seed(3);
        for ((source, peer), vlan) in PATHS.into_iter().zip([None, Some(7), Some(9)]) {
            let hop = NextHop {
                vlan,
                mtu: 0,
                ..hop(source)
            };
            let mut frame = etherparses(&hop, peer.parse().unwrap(), &[7; 500]);
            let sent = parse_sent(&frame[..128]).unwrap();
            assert_eq!(
                (sent.hop, sent.source_port, sent.destination.port()),
                (hop, 4433, 5000)
            );
            assert_eq!(
                (sent.ecn, sent.may_fragment, sent.payload[0]),
                (0b10, false, 7)
            );
            for _ in 0..20_000 {
                frame[rng.usize(14..70)] = rng.u8(..);
                parse_sent(&frame[..rng.usize(..128)]);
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
