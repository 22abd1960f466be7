//! Binds each listener's group of kernel sockets, one for each worker.

use std::{
    io,
    net::{IpAddr, SocketAddr, UdpSocket},
    os::fd::AsFd,
};

use rustix::net::sockopt;
use socket2::{Domain, Socket, Type};

use crate::{Error, route};

/// Holds about 10 ms of one worker's traffic.
pub(crate) const BUFFER_SIZE: usize = 4 << 20;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Listener {
    /// With the port that the kernel chose, if none was given.
    pub(crate) address: SocketAddr,
    dual_stack: bool,
    /// The worker that dials out from this port. All workers share any other.
    pub(crate) client_of: Option<u32>,
}

impl Listener {
    /// `[::]` also takes IPv4, unless that has a listener of its own on the same port.
    pub(crate) fn new(address: SocketAddr, all: &[SocketAddr]) -> Self {
        let has_ipv4_twin = |other: &SocketAddr| other.is_ipv4() && other.port() == address.port();
        let dual_stack = address.port() == 0 || !all.iter().any(has_ipv4_twin);
        Self {
            address,
            dual_stack,
            client_of: None,
        }
    }

    pub(crate) fn client(ip: IpAddr, worker: u32) -> Self {
        Self {
            client_of: Some(worker),
            ..Self::new((ip, 0).into(), &[])
        }
    }

    pub(crate) fn accepts(&self, ip: IpAddr) -> bool {
        match self.address.ip().to_canonical() {
            own if !own.is_unspecified() => own == ip,
            IpAddr::V4(_) => ip.is_ipv4(),
            IpAddr::V6(_) => ip.is_ipv6() || self.dual_stack,
        }
    }

    pub(crate) fn bind(&mut self, workers: u32) -> Result<Vec<UdpSocket>, Error> {
        let address = self.address;
        self.bind_group(if self.client_of.is_some() { 1 } else { workers })
            .map_err(|cause| match cause.kind() {
                io::ErrorKind::AddrInUse => Error::AddressInUse { address },
                _ => Error::Listen { address, cause },
            })
    }

    /// Foresees a refusal of the address, or of the privilege for its port. Whether the port is
    /// free does not count.
    pub(crate) fn check(mut self) -> Result<(), Error> {
        const FIRST_UNPRIVILEGED_PORT: u16 = 1024;
        let address = self.address;
        if address.port() >= FIRST_UNPRIVILEGED_PORT {
            self.address.set_port(0);
        }
        match self.bind_one(false) {
            Err(cause) if cause.kind() != io::ErrorKind::AddrInUse => {
                Err(Error::Listen { address, cause })
            }
            _ => Ok(()),
        }
    }

    /// The first socket binds without `SO_REUSEPORT` and turns it on afterwards. So it fails if
    /// the port is taken, where it would otherwise join another server's group.
    fn bind_group(&mut self, workers: u32) -> io::Result<Vec<UdpSocket>> {
        let first = self.bind_one(false)?;
        self.address = first.local_addr()?;
        sockopt::set_socket_reuseport(&first, workers > 1)?;
        let others = (1..workers).map(|_| self.bind_one(true));
        std::iter::once(Ok(first)).chain(others).collect()
    }

    fn bind_one(&self, reuse_port: bool) -> io::Result<UdpSocket> {
        let socket = Socket::new(Domain::for_address(self.address), Type::DGRAM, None)?;
        if self.address.is_ipv6() {
            socket.set_only_v6(!self.dual_stack)?;
        }
        socket.set_reuse_port(reuse_port)?;
        raise_buffers(&socket)?;
        match (socket.bind(&self.address.into()), self.address.ip()) {
            // IPv6, unlike IPv4, binds only to an address that an interface has and has tested.
            (Err(cause), IpAddr::V6(ip))
                if cause.kind() == io::ErrorKind::AddrNotAvailable
                    && route::is_or_will_be_local(ip).unwrap_or(false) =>
            {
                socket.set_freebind_v6(true)?;
                socket.bind(&self.address.into())?;
            }
            (bound, _) => bound?,
        }
        Ok(socket.into())
    }
}

/// Past the host's limits with `CAP_NET_ADMIN`, and up to them without.
pub(crate) fn raise_buffers(socket: impl AsFd) -> io::Result<()> {
    sockopt::set_socket_recv_buffer_size_force(&socket, BUFFER_SIZE)
        .or_else(|_| sockopt::set_socket_recv_buffer_size(&socket, BUFFER_SIZE))?;
    sockopt::set_socket_send_buffer_size_force(&socket, BUFFER_SIZE)
        .or_else(|_| sockopt::set_socket_send_buffer_size(&socket, BUFFER_SIZE))?;
    Ok(())
}

/// Says so if the host's limits kept the socket's buffers small.
pub(crate) fn check_buffers(socket: impl AsFd) -> Result<(), Error> {
    // The kernel reports twice what it granted, the other half being for its bookkeeping.
    let granted = |size: rustix::io::Result<usize>| size.unwrap_or(0) / 2;
    let least = granted(sockopt::socket_recv_buffer_size(&socket))
        .min(granted(sockopt::socket_send_buffer_size(&socket)));
    if least >= BUFFER_SIZE {
        return Ok(());
    }
    Err(Error::unavailable(
        format!("the host limits socket buffers to {} KiB", least / 1024),
        format!("run `sysctl -w net.core.rmem_max={BUFFER_SIZE} net.core.wmem_max={BUFFER_SIZE}`"),
    ))
}
