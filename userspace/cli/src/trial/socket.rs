//! Plain UDP sockets, for stock quinn, the client and the check of the host's own traffic.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
};

use rustix::net::sockopt::{self, Ipv4PathMtuDiscovery, Ipv6PathMtuDiscovery};
use socket2::{Domain, SockFilter, Socket, Type};

/// What quicpath gives its own sockets.
const BUFFER_SIZE: usize = 4 << 20;

/// A socket with any port, from which this server can be reached.
pub(super) fn towards(server: SocketAddr) -> io::Result<UdpSocket> {
    let any: IpAddr = match server {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = open(server)?;
    socket.bind(&SocketAddr::new(any, 0).into())?;
    Ok(socket.into())
}

/// A socket that hears only `peer`. Binding it fails if the port is taken.
pub(super) fn listen(address: SocketAddr, peer: IpAddr) -> io::Result<UdpSocket> {
    let socket = open(address)?;
    socket.attach_filter(&only_from(peer))?;
    socket.bind(&address.into())?;
    Ok(socket.into())
}

/// As [`listen`], with `count` sockets that share the port by `SO_REUSEPORT`.
pub(super) fn listen_together(
    address: SocketAddr,
    peer: IpAddr,
    count: usize,
) -> io::Result<Vec<UdpSocket>> {
    let first = listen(address, peer)?;
    sockopt::set_socket_reuseport(&first, count > 1)?;
    let (address, mut sockets) = (first.local_addr()?, vec![first]);
    while sockets.len() < count {
        let socket = open(address)?;
        socket.attach_filter(&only_from(peer))?;
        socket.set_reuse_port(true)?;
        socket.bind(&address.into())?;
        sockets.push(socket.into());
    }
    Ok(sockets)
}

/// The same host, and for IPv6 the same scope.
pub(super) fn with_port(mut address: SocketAddr, port: u16) -> SocketAddr {
    address.set_port(port);
    address
}

/// A dual-stack socket shows IPv4 addresses in IPv6's form.
pub(super) fn canonical(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        ip @ IpAddr::V4(_) => SocketAddr::new(ip, address.port()),
        IpAddr::V6(_) => address,
    }
}

fn open(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(
        Domain::for_address(address),
        Type::DGRAM.nonblocking(),
        None,
    )?;
    sockopt::set_socket_recv_buffer_size_force(&socket, BUFFER_SIZE)
        .or_else(|_| sockopt::set_socket_recv_buffer_size(&socket, BUFFER_SIZE))?;
    sockopt::set_socket_send_buffer_size_force(&socket, BUFFER_SIZE)
        .or_else(|_| sockopt::set_socket_send_buffer_size(&socket, BUFFER_SIZE))?;
    // No fragments, which would carry a long probe over a path that is too narrow for it.
    match address {
        SocketAddr::V4(_) => sockopt::set_ip_mtu_discover(&socket, Ipv4PathMtuDiscovery::PROBE),
        SocketAddr::V6(_) => sockopt::set_ipv6_mtu_discover(&socket, Ipv6PathMtuDiscovery::PROBE),
    }?;
    Ok(socket)
}

/// A classic BPF program, which needs no privilege. Without it, quinn would answer a stranger
/// with a Version Negotiation packet.
fn only_from(peer: IpAddr) -> Vec<SockFilter> {
    const LOAD_WORD: u16 = 0x20;
    const JUMP_IF_EQUAL: u16 = 0x15;
    const RETURN: u16 = 0x06;
    /// `SKF_NET_OFF`: offsets from here count from the IP header.
    const IP_HEADER: u32 = (-0x10_0000_i32).cast_unsigned();

    let (source_offset, octets) = match peer {
        IpAddr::V4(ip) => (12, ip.octets().to_vec()),
        IpAddr::V6(ip) => (8, ip.octets().to_vec()),
    };
    let mut program = Vec::new();
    for (offset, word) in (source_offset..).step_by(4).zip(octets.as_chunks().0) {
        program.extend([
            SockFilter::new(LOAD_WORD, 0, 0, IP_HEADER + offset),
            SockFilter::new(JUMP_IF_EQUAL, 1, 0, u32::from_be_bytes(*word)),
            SockFilter::new(RETURN, 0, 0, 0),
        ]);
    }
    program.push(SockFilter::new(RETURN, 0, 0, u32::MAX));
    program
}
