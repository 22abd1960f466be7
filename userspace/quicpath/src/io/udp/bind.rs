//! Binds each listener's group of kernel sockets, one for each worker, and sets their options.

use std::{
    io,
    net::{SocketAddr, UdpSocket},
};

use rustix::{
    io::Errno,
    net::{self, AddressFamily, sockopt},
};

use super::control::Dscp;
use crate::{
    error::Error,
    host::{link::is_or_will_be_local, memory::raise_buffers, sys},
    packet::topology::Listener,
};

/// Gives the listener the port that the kernel chose, if it had none.
pub(crate) fn bind_listener(
    listener: &mut Listener,
    workers: u32,
) -> Result<Vec<UdpSocket>, Error> {
    let address = listener.address;
    let count = if listener.client_of.is_some() {
        1
    } else {
        workers
    };
    bind_group(listener, count).map_err(|cause| refusal(address, cause))
}

/// Foresees a refusal of the address, or of the privilege for its port. Whether the port is free
/// does not count.
pub(crate) fn check_listener(mut listener: Listener) -> Result<(), Error> {
    const FIRST_UNPRIVILEGED_PORT: u16 = 1024;
    let address = listener.address;
    if address.port() >= FIRST_UNPRIVILEGED_PORT {
        listener.address.set_port(0);
    }
    match bind_one(&listener, Port::Exclusive) {
        Err(cause) if cause.kind() != io::ErrorKind::AddrInUse => {
            Err(Error::Listen { address, cause })
        }
        _ => Ok(()),
    }
}

/// A socket of its own, as a stack's `server` and `client` bind it.
pub(crate) fn bind_alone(address: SocketAddr) -> Result<UdpSocket, Error> {
    bind_one(&Listener::new(address, &[]), Port::Exclusive).map_err(|it| refusal(address, it))
}

fn refusal(address: SocketAddr, cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::AddrInUse => Error::AddressInUse { address },
        _ => Error::Listen { address, cause },
    }
}

#[derive(PartialEq)]
enum Port {
    Exclusive,
    Shared,
}

/// The first socket binds without `SO_REUSEPORT` and turns it on afterwards. So it fails if the
/// port is taken, where it would otherwise join another server's group.
fn bind_group(listener: &mut Listener, count: u32) -> io::Result<Vec<UdpSocket>> {
    let first = bind_one(listener, Port::Exclusive)?;
    listener.address = first.local_addr()?;
    sockopt::set_socket_reuseport(&first, count > 1)?;
    let others = (1..count).map(|_| bind_one(listener, Port::Shared));
    std::iter::once(Ok(first)).chain(others).collect()
}

fn bind_one(listener: &Listener, port: Port) -> io::Result<UdpSocket> {
    let address = listener.address;
    let socket = sys::udp_socket(match address {
        SocketAddr::V4(_) => AddressFamily::INET,
        SocketAddr::V6(_) => AddressFamily::INET6,
    })?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, !listener.dual_stack)?;
    }
    sockopt::set_socket_reuseport(&socket, port == Port::Shared)?;
    raise_buffers(&socket)?;
    match (net::bind(&socket, &address), address) {
        // IPv6, unlike IPv4, binds only to an address that an interface has and has tested.
        (Err(Errno::ADDRNOTAVAIL), SocketAddr::V6(v6))
            if is_or_will_be_local(*v6.ip()).unwrap_or(false) =>
        {
            sockopt::set_ipv6_freebind(&socket, true)?;
            net::bind(&socket, &address)?;
        }
        (bound, _) => bound?,
    }
    Ok(socket.into())
}

/// Has the kernel's reports on sends name their device.
pub(super) const REPORT_FLAGS: u32 = libc::SOF_TIMESTAMPING_OPT_CMSG;

pub(crate) fn prepare_for_reports(socket: &UdpSocket) -> io::Result<()> {
    sys::set_option(
        socket,
        libc::SOL_SOCKET,
        libc::SO_TIMESTAMPING,
        [REPORT_FLAGS],
    )
}

pub(super) fn dscp_of(socket: &UdpSocket) -> Dscp {
    let over_ipv6 = sockopt::ipv6_tclass(socket).map(|class| class as u8);
    Dscp([sockopt::ip_tos(socket), over_ipv6].map(|class| class.unwrap_or(0) & !0b11))
}

/// Turns on GRO, ECN and destination addresses, and forbids fragmenting (RFC 9000 §14). Returns
/// whether datagrams may be fragmented all the same, as in a sandbox that lacks those options.
pub(super) fn set_quic_options(socket: &UdpSocket) -> io::Result<bool> {
    use libc::{IPPROTO_IP as IPV4, IPPROTO_IPV6 as IPV6};

    let set =
        |level, name, value: libc::c_int| sys::set_option(socket, level, name, [value as u32]);
    socket.set_nonblocking(true)?;
    // These two only add to what is received, so the socket can do without them.
    let _ = set(libc::SOL_UDP, libc::UDP_GRO, 1);
    // A dual-stack socket takes IPv4's options for its IPv4 traffic.
    let _ = set(IPV4, libc::IP_RECVTOS, 1);
    let mut unfragmented = vec![(IPV4, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_PROBE)];
    if socket.local_addr()?.is_ipv4() {
        set(IPV4, libc::IP_PKTINFO, 1)?;
    } else {
        // Without it, IPv6 cannot answer from an address that only a `local` route makes the host's.
        set(IPV6, libc::IPV6_FREEBIND, 1)?;
        set(IPV6, libc::IPV6_RECVPKTINFO, 1)?;
        set(IPV6, libc::IPV6_RECVTCLASS, 1)?;
        unfragmented.push((IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_PROBE));
        unfragmented.push((IPV6, libc::IPV6_DONTFRAG, 1));
    }
    let mut may_fragment = false;
    for (level, name, value) in unfragmented {
        match set(level, name, value) {
            Err(error)
                if matches!(
                    error.raw_os_error(),
                    Some(libc::ENOPROTOOPT | libc::EOPNOTSUPP)
                ) =>
            {
                may_fragment = true
            }
            other => other?,
        }
    }
    Ok(may_fragment)
}
