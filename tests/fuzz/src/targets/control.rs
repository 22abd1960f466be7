//! What the kernel could write is read back exactly, and nothing else invents a length or a peer.

#[path = "../../../../userspace/quicpath/src/io/udp/control.rs"]
mod subject;

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use crate::packet::datagram::{Ecn, RecvMeta};
use libc::c_int;
use libfuzzer_sys::arbitrary::{Result, Unstructured};
use subject::describe_received;

const LEN: usize = 1234;

pub(super) fn check(input: &[u8]) {
    let _ = check_well_formed(Unstructured::new(input));
    let Some((&name_len, rest)) = input.split_first() else {
        return;
    };
    let (name, control) = rest.split_at(usize::from(name_len % 32).min(rest.len()));
    if let Some(meta) = describe_received(name, control, LEN) {
        let bare = describe_received(name, &[], LEN).expect("the name alone is refused");
        assert_eq!((meta.source, meta.len), (bare.source, LEN));
        assert_eq!((bare.stride, bare.ecn, bare.destination), (LEN, None, None));
        assert_eq!(meta.source.port().to_be_bytes(), name[2..4]);
    }
}

fn check_well_formed(mut input: Unstructured<'_>) -> Result<()> {
    let (source, name) = socket_name(&mut input)?;
    let mut expected = RecvMeta {
        source,
        len: LEN,
        stride: LEN,
        ..RecvMeta::default()
    };
    let mut control = Vec::new();
    while !input.is_empty() {
        let (level, kind, data) = message(&mut input, &mut expected)?;
        // The last message has no padding.
        control.resize(control.len().next_multiple_of(size_of::<usize>()), 0);
        control.extend((size_of::<libc::cmsghdr>() + data.len()).to_ne_bytes());
        control.extend([level, kind].map(c_int::to_ne_bytes).as_flattened());
        control.extend(data);
    }
    assert_eq!(describe_received(&name, &control, LEN), Some(expected));
    Ok(())
}

fn socket_name(input: &mut Unstructured<'_>) -> Result<(SocketAddr, Vec<u8>)> {
    let (ip, port, flow, scope): (IpAddr, u16, u32, u32) = input.arbitrary()?;
    let start = |family: c_int| [(family as u16).to_ne_bytes(), port.to_be_bytes()].concat();
    Ok(match ip {
        IpAddr::V4(ip) => {
            let fields = [&start(libc::AF_INET)[..], &ip.octets(), &[0; 8]];
            ((ip, port).into(), fields.concat())
        }
        IpAddr::V6(ip) => {
            let (start, words) = (start(libc::AF_INET6), [flow, scope].map(u32::to_ne_bytes));
            let fields = [&start[..], &words[0], &ip.octets(), &words[1]];
            (
                SocketAddrV6::new(ip, port, flow, scope).into(),
                fields.concat(),
            )
        }
    })
}

/// A level, a type and data, which are also noted in `meta`.
fn message(input: &mut Unstructured<'_>, meta: &mut RecvMeta) -> Result<(c_int, c_int, Vec<u8>)> {
    let (byte, integer) = (input.arbitrary()?, |value: c_int| {
        value.to_ne_bytes().to_vec()
    });
    Ok(match input.int_in_range(0..=5)? {
        0 => {
            meta.ecn = Ecn::from_bits(byte);
            (libc::IPPROTO_IP, libc::IP_TOS, vec![byte])
        }
        1 => {
            meta.ecn = Ecn::from_bits(byte);
            (libc::IPPROTO_IPV6, libc::IPV6_TCLASS, integer(byte.into()))
        }
        2 => {
            let fields @ [interface, _route_source, destination]: [[u8; 4]; 3] =
                input.arbitrary()?;
            meta.destination = Some(destination.into());
            meta.device = u32::from_ne_bytes(interface);
            (libc::IPPROTO_IP, libc::IP_PKTINFO, fields.concat())
        }
        3 => {
            let destination: [u8; 16] = input.arbitrary()?;
            meta.destination = Some(destination.into());
            meta.device = u32::from_ne_bytes([byte; 4]);
            (
                libc::IPPROTO_IPV6,
                libc::IPV6_PKTINFO,
                [&destination[..], &[byte; 4]].concat(),
            )
        }
        4 => {
            let stride: u16 = input.arbitrary()?;
            meta.stride = stride.into();
            (libc::SOL_UDP, libc::UDP_GRO, integer(stride.into()))
        }
        _ => (
            libc::SOL_SOCKET,
            input.arbitrary()?,
            vec![byte; usize::from(byte % 40)],
        ),
    })
}
