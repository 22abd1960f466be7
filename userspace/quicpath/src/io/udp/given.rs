//! A socket that the caller has made. What was set on it must keep holding.

use std::{
    io,
    net::{SocketAddr, UdpSocket},
};

use libc::{SOL_SOCKET, c_int};
use rustix::net::{AddressFamily, SocketType, ipproto, sockopt};

use super::bind::REPORT_FLAGS;
use crate::{
    error::Error,
    host::{memory::raise_buffer, sys},
};

const REMEDY: &str = "give quicpath a socket without that";

/// Fails for what no QUIC stack could use.
pub(crate) fn require_udp(socket: &UdpSocket) -> io::Result<()> {
    let is_udp = sockopt::socket_type(socket)? == SocketType::DGRAM
        && sockopt::socket_protocol(socket)? == Some(ipproto::UDP)
        && [AddressFamily::INET, AddressFamily::INET6].contains(&sockopt::socket_domain(socket)?);
    if !is_udp {
        let message = "the socket is not a UDP socket; bind one with `UdpSocket::bind`";
        return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
    }
    Ok(())
}

/// Its address, unless the socket is one that only the stack's own code should drive.
pub(crate) fn address_for_a_lane(socket: &UdpSocket) -> Result<SocketAddr, Error> {
    if socket.peer_addr().is_ok() {
        return Err(Error::unavailable("the socket is connected", REMEDY));
    }
    if ![0, REPORT_FLAGS].contains(&number(socket, libc::SO_TIMESTAMPING)) {
        let cause = "the socket has SO_TIMESTAMPING, whose reports quicpath would take";
        return Err(Error::unavailable(cause, REMEDY));
    }
    let address = socket.local_addr().ok().filter(|it| it.port() != 0);
    address.ok_or_else(|| Error::unavailable("the socket has no port", "bind it first"))
}

/// Fails if the socket does something to its packets that no lease could repeat.
pub(crate) fn check_for_leases(socket: &UdpSocket) -> Result<(), Error> {
    // A supervisor's socket outlives a process, with the filter and the flags that quicpath gave it.
    let has_served = number(socket, libc::SO_TIMESTAMPING) == REPORT_FLAGS;
    let cause = if sys::has_filter(socket) && !has_served {
        "the socket has a filter, which AF_XDP would pass by"
    } else if number(socket, libc::SO_MAX_PACING_RATE) != u32::MAX {
        "the socket has SO_MAX_PACING_RATE, which AF_XDP would pass by"
    } else {
        return Ok(());
    };
    Err(Error::unavailable(cause, REMEDY))
}

/// The index of the interface that the socket is bound to.
pub(crate) fn bound_device(socket: &UdpSocket) -> Option<u32> {
    Some(number(socket, libc::SO_BINDTOIFINDEX)).filter(|&index| index != 0)
}

/// Those whose size the caller has left to the kernel. The reports that earn leases need room.
pub(crate) fn raise_default_buffers(socket: &UdpSocket) -> io::Result<()> {
    let chosen = number(socket, libc::SO_BUF_LOCK);
    for (lock, buffer) in [(1, libc::SO_SNDBUF), (2, libc::SO_RCVBUF)] {
        if chosen & lock == 0 {
            raise_buffer(socket, buffer)?;
        }
    }
    Ok(())
}

/// Zero on a kernel that lacks the option.
fn number(socket: &UdpSocket, option: c_int) -> u32 {
    sys::option(socket, SOL_SOCKET, option).map_or(0, |[value]| value)
}
