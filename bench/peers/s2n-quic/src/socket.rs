//! s2n-quic's default I/O: a kernel socket with GSO, GRO, `sendmmsg` and `recvmmsg`.

use std::net::{Ipv4Addr, SocketAddrV4};

use anyhow::{Context, Result};
use rustix::net::{self, AddressFamily, SocketType, sockopt};
use s2n_quic::provider::io;

use crate::endpoint::MAX_MTU;

/// One member of the port's `SO_REUSEPORT` group.
pub(crate) fn provider(port: u16) -> Result<impl io::Provider> {
    let socket = net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    sockopt::set_socket_reuseport(&socket, true)?;
    peer_common::enlarge_buffers(&socket)?;
    net::bind(&socket, &SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, port))
        .with_context(|| format!("cannot bind UDP port {port}; choose another --port"))?;
    let socket = std::net::UdpSocket::from(socket);
    socket.set_nonblocking(true)?;
    Ok(io::Default::builder()
        .with_rx_socket(socket)?
        .with_max_mtu(MAX_MTU)?
        .build()?)
}
