//! Frames are read as etherparse reads them, and what was read survives being written again.

#[path = "../../../../userspace/quicpath/src/packet/checksum.rs"]
mod checksum;
#[path = "../../../../userspace/quicpath/src/packet/headers.rs"]
mod subject;

use std::net::{IpAddr, SocketAddr};

use etherparse::{NetSlice, SlicedPacket, TransportSlice};
use subject::{Headers, NextHop, parse, parse_sent};

pub(super) fn check(frame: &[u8]) {
    let _ = parse_sent(frame);
    let parsed = parse(frame);
    if let Some((source, destination, ecn, payload)) = as_vetted(frame) {
        let ours = parsed.as_ref().expect("a plain UDP frame is refused");
        assert_eq!((ours.source, ours.destination), (source, destination));
        assert_eq!((ours.traffic_class & 3, ours.payload), (ecn, payload));
    }
    let Ok(datagram) = parsed else { return };

    let end = datagram.payload.as_ptr_range().end.addr() - frame.as_ptr().addr();
    assert_eq!(parse(&frame[..end]).as_ref(), Ok(&datagram));
    assert!(parse(&frame[..end - 1]).is_err());

    let hop = NextHop {
        mac: [2; 6],
        source_mac: [4; 6],
        vlan: (frame[0] & 1 == 1).then_some(7),
        source: datagram.source.ip(),
        hop_limit: 64,
        dscp_bits: datagram.traffic_class & !3,
        flow_label: 0,
        mtu: u16::MAX,
    };
    let (peer, ecn) = (
        SocketAddr::new(datagram.destination, 443),
        datagram.traffic_class & 3,
    );
    if let Some(headers) = Headers::new(&hop, datagram.source.port(), peer, ecn) {
        let mut rebuilt = vec![0; headers.frame_len(datagram.payload.len())];
        headers.write(&mut rebuilt, datagram.payload);
        let expected = (datagram.source, datagram.destination, ecn, datagram.payload);
        assert_eq!(as_vetted(&rebuilt), Some(expected));
        let sent = parse_sent(&rebuilt).expect("our own frame is refused");
        assert_eq!(sent.hop, NextHop { mtu: 0, ..hop });
    }
}

/// Only what the XDP program redirects: one VLAN tag at most, and no options or extensions.
fn as_vetted(frame: &[u8]) -> Option<(SocketAddr, IpAddr, u8, &[u8])> {
    let packet = SlicedPacket::from_ethernet(frame).ok()?;
    let TransportSlice::Udp(udp) = packet.transport? else {
        return None;
    };
    let (source, destination, ecn, ip_len): (IpAddr, IpAddr, _, _) = match packet.net? {
        NetSlice::Ipv4(ip) => {
            let ip = ip.header();
            (ip.source().into(), ip.destination().into(), ip.ecn(), 20)
        }
        NetSlice::Ipv6(ip) => {
            let ip = ip.header();
            (ip.source().into(), ip.destination().into(), ip.ecn(), 40)
        }
        NetSlice::Arp(_) => return None,
    };
    let link_len = match (&frame[12..14], packet.link_exts.len()) {
        (_, 0) => 14,
        ([0x81, 0], 1) => 18,
        _ => return None,
    };
    let udp_at = udp.slice().as_ptr().addr() - frame.as_ptr().addr();
    // etherparse takes a length of zero to mean the rest of the packet.
    let is_plain = udp_at == link_len + ip_len && udp.length() != 0;
    let source = SocketAddr::new(source, udp.source_port());
    is_plain.then_some((source, destination, ecn.value(), udp.payload()))
}
