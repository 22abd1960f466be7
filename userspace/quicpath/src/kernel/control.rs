//! Control messages (`cmsg(3)`), written as plain bytes.

use std::net::IpAddr;

use libc::c_int;
use quinn::udp::Transmit;

const WORD: usize = size_of::<usize>();
/// The length, the level and the type.
const HEADER_LEN: usize = WORD + 2 * size_of::<c_int>();

/// Enough for every message that we send or ask for.
pub(super) const CONTROL_LEN: usize = 128;

#[repr(C, align(8))]
pub(super) struct Control {
    bytes: [u8; CONTROL_LEN],
    len: usize,
}

impl Control {
    pub(super) fn for_transmit(transmit: &Transmit<'_>) -> Self {
        let mut control = Self {
            bytes: [0; _],
            len: 0,
        };
        if let Some(ecn) = transmit.ecn {
            // A dual-stack socket sends to a mapped address as IPv4, and reads IPv4's options.
            let (level, kind) = match transmit.destination.ip().to_canonical() {
                IpAddr::V4(_) => (libc::IPPROTO_IP, libc::IP_TOS),
                IpAddr::V6(_) => (libc::IPPROTO_IPV6, libc::IPV6_TCLASS),
            };
            control.push(level, kind, &[&(ecn as c_int).to_ne_bytes()]);
        }
        if let Some(size) = transmit.segment_size {
            control.push(
                libc::SOL_UDP,
                libc::UDP_SEGMENT,
                &[&(size as u16).to_ne_bytes()],
            );
        }
        const ANY_INTERFACE: &[u8] = &[0; 4];
        match transmit.src_ip {
            Some(IpAddr::V4(ip)) => {
                let fields = [ANY_INTERFACE, &ip.octets(), &[0; 4]];
                control.push(libc::IPPROTO_IP, libc::IP_PKTINFO, &fields);
            }
            Some(IpAddr::V6(ip)) => {
                control.push(
                    libc::IPPROTO_IPV6,
                    libc::IPV6_PKTINFO,
                    &[&ip.octets(), ANY_INTERFACE],
                );
            }
            None => {}
        }
        control
    }

    pub(super) fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    fn push(&mut self, level: c_int, kind: c_int, fields: &[&[u8]]) {
        let len = HEADER_LEN + fields.iter().map(|field| field.len()).sum::<usize>();
        let header: [&[u8]; 3] = [
            &len.to_ne_bytes(),
            &level.to_ne_bytes(),
            &kind.to_ne_bytes(),
        ];
        for field in header.iter().chain(fields) {
            self.bytes[self.len..][..field.len()].copy_from_slice(field);
            self.len += field.len();
        }
        self.len = self.len.next_multiple_of(WORD);
    }
}
