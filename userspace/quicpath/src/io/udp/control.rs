//! Control messages (`cmsg(3)`), written and read as plain bytes.

use std::{
    net::{IpAddr, SocketAddr, SocketAddrV6},
    time::Duration,
};

use libc::c_int;

use crate::packet::datagram::{Ecn, RecvMeta, Transmit};

const WORD: usize = size_of::<usize>();
/// The length, the level and the type.
const HEADER_LEN: usize = WORD + 2 * size_of::<c_int>();

/// Enough for every message that we send or ask for.
pub(super) const CONTROL_LEN: usize = 160;

/// A socket's own traffic class over IPv4 and over IPv6, without the ECN field. The message that
/// sets that field replaces the rest too.
#[derive(Clone, Copy, Default)]
pub(super) struct Dscp(pub(super) [u8; 2]);

#[repr(C, align(8))]
pub(super) struct Control {
    bytes: [u8; CONTROL_LEN],
    len: usize,
}

impl Control {
    pub(super) fn for_transmit(
        transmit: &Transmit<'_>,
        Dscp([over_ipv4, over_ipv6]): Dscp,
        departure: Option<Duration>,
        wants_report: bool,
    ) -> Self {
        let mut control = Self {
            bytes: [0; _],
            len: 0,
        };
        if let Some(ecn) = transmit.ecn {
            // A dual-stack socket sends to a mapped address as IPv4, and reads IPv4's options.
            let (level, kind, dscp) = match transmit.destination.ip().to_canonical() {
                IpAddr::V4(_) => (libc::IPPROTO_IP, libc::IP_TOS, over_ipv4),
                IpAddr::V6(_) => (libc::IPPROTO_IPV6, libc::IPV6_TCLASS, over_ipv6),
            };
            control.push(level, kind, &[&c_int::from(dscp | ecn as u8).to_ne_bytes()]);
        }
        if let Some(size) = transmit.segment_size {
            control.push(
                libc::SOL_UDP,
                libc::UDP_SEGMENT,
                &[&(size as u16).to_ne_bytes()],
            );
        }
        if let Some(departure) = departure {
            let nanos = departure.as_nanos() as u64;
            control.push(libc::SOL_SOCKET, libc::SCM_TXTIME, &[&nanos.to_ne_bytes()]);
        }
        if wants_report {
            let stages = libc::SOF_TIMESTAMPING_TX_SCHED | libc::SOF_TIMESTAMPING_TX_SOFTWARE;
            control.push(
                libc::SOL_SOCKET,
                libc::SO_TIMESTAMPING,
                &[&stages.to_ne_bytes()],
            );
        }
        const ANY_INTERFACE: &[u8] = &[0; 4];
        match transmit.source {
            Some(IpAddr::V4(ip)) => {
                let fields = [ANY_INTERFACE, &ip.octets(), &[0; 4]];
                control.push(libc::IPPROTO_IP, libc::IP_PKTINFO, &fields);
            }
            Some(IpAddr::V6(ip)) => {
                // With IPV6_FREEBIND the kernel takes any source, but RFC 4291 §2.7 forbids a
                // multicast one. An interface that does not exist has it refuse the send.
                let interface = if ip.is_multicast() {
                    &[0xff; 4]
                } else {
                    ANY_INTERFACE
                };
                control.push(
                    libc::IPPROTO_IPV6,
                    libc::IPV6_PKTINFO,
                    &[&ip.octets(), interface],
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

/// What `recvmsg` said about `len` bytes. `None` if the source is no IP address.
pub(super) fn describe_received(name: &[u8], control: &[u8], len: usize) -> Option<RecvMeta> {
    let mut meta = RecvMeta {
        source: socket_address(name)?,
        len,
        stride: len,
        ..RecvMeta::default()
    };
    read_messages(control, |level, kind, data| {
        match (level, kind) {
            (libc::IPPROTO_IP, libc::IP_TOS) => meta.ecn = Ecn::from_bits(*data.first()?),
            (libc::IPPROTO_IPV6, libc::IPV6_TCLASS) => {
                meta.ecn = Ecn::from_bits(integer(data, 0)? as u8)
            }
            (libc::IPPROTO_IP, libc::IP_PKTINFO) => {
                meta.destination = field::<4>(data, 8).map(IpAddr::from);
                meta.device = integer(data, 0)?.cast_unsigned();
            }
            (libc::IPPROTO_IPV6, libc::IPV6_PKTINFO) => {
                meta.destination = field::<16>(data, 0).map(IpAddr::from);
                meta.device = integer(data, 16)?.cast_unsigned();
            }
            (libc::SOL_UDP, libc::UDP_GRO) => meta.stride = integer(data, 0)? as usize,
            _ => {}
        }
        Some(())
    })?;
    Some(meta)
}

/// How far a send had come when the kernel reported on it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Scheduled,
    Sent,
}

/// What `recvmsg` said about an entry of the error queue, with the index of its device.
pub(super) fn describe_report(control: &[u8]) -> Option<(Stage, u32)> {
    // In `struct sock_extended_err`.
    const ORIGIN_AT: usize = 4;
    const INFO_AT: usize = 8;
    let (mut stage, mut device) = (None, None);
    read_messages(control, |level, kind, data| {
        match (level, kind) {
            (libc::IPPROTO_IP, libc::IP_PKTINFO) => device = integer(data, 0),
            (libc::IPPROTO_IPV6, libc::IPV6_PKTINFO) => device = integer(data, 16),
            (libc::IPPROTO_IP, libc::IP_RECVERR) | (libc::IPPROTO_IPV6, libc::IPV6_RECVERR)
                if *data.get(ORIGIN_AT)? == libc::SO_EE_ORIGIN_TIMESTAMPING =>
            {
                stage = [Stage::Sent, Stage::Scheduled].get(integer(data, INFO_AT)? as usize)
            }
            _ => {}
        }
        Some(())
    })?;
    Some((*stage?, device?.cast_unsigned()))
}

/// Gives `read` the level, type and data of each message. `None` if one is cut short.
fn read_messages(
    mut control: &[u8],
    mut read: impl FnMut(c_int, c_int, &[u8]) -> Option<()>,
) -> Option<()> {
    while let Some(len) = field(control, 0).map(usize::from_ne_bytes) {
        let data = control.get(HEADER_LEN..len)?;
        read(integer(control, WORD)?, integer(control, WORD + 4)?, data)?;
        control = control
            .get(len.next_multiple_of(WORD)..)
            .unwrap_or_default();
    }
    Some(())
}

fn integer(bytes: &[u8], at: usize) -> Option<c_int> {
    field(bytes, at).map(c_int::from_ne_bytes)
}

fn socket_address(name: &[u8]) -> Option<SocketAddr> {
    let port = u16::from_be_bytes(field(name, 2)?);
    let word = |at| field(name, at).map(u32::from_ne_bytes);
    match c_int::from(u16::from_ne_bytes(field(name, 0)?)) {
        libc::AF_INET => Some((field::<4>(name, 4)?, port).into()),
        libc::AF_INET6 => {
            Some(SocketAddrV6::new(field::<16>(name, 8)?.into(), port, word(4)?, word(24)?).into())
        }
        _ => None,
    }
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}
