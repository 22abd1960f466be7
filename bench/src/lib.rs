//! What the benchmark and its baseline servers share.

use std::{
    io,
    net::{SocketAddr, UdpSocket},
};

use rustix::{
    net::sockopt,
    thread::{CpuSet, sched_getaffinity, sched_setaffinity},
};
use socket2::{Domain, Socket, Type};

/// What quicpath gives its own sockets.
const BUFFER_SIZE: usize = 4 << 20;

/// Whether other sockets may bind a socket's port.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Port {
    /// None may.
    Exclusive,
    /// They may, with `SO_REUSEPORT`.
    Shared,
}

/// A non-blocking socket with raised buffers.
pub fn socket(address: SocketAddr, port: Port) -> io::Result<UdpSocket> {
    let socket = Socket::new(
        Domain::for_address(address),
        Type::DGRAM.nonblocking(),
        None,
    )?;
    socket.set_reuse_port(port == Port::Shared)?;
    sockopt::set_socket_recv_buffer_size_force(&socket, BUFFER_SIZE)
        .or_else(|_| sockopt::set_socket_recv_buffer_size(&socket, BUFFER_SIZE))?;
    sockopt::set_socket_send_buffer_size_force(&socket, BUFFER_SIZE)
        .or_else(|_| sockopt::set_socket_send_buffer_size(&socket, BUFFER_SIZE))?;
    socket.bind(&address.into())?;
    Ok(socket.into())
}

/// The calling thread's affinity mask.
pub fn allowed_cpus() -> io::Result<Vec<usize>> {
    let mask = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU)
        .filter(|&cpu| mask.is_set(cpu))
        .collect())
}

/// Confines the calling thread, and whatever it starts from now on.
pub fn pin_to(cpus: &[usize]) -> io::Result<()> {
    Ok(sched_setaffinity(None, &cpu_set(cpus))?)
}

/// The affinity mask of these CPUs.
pub fn cpu_set(cpus: &[usize]) -> CpuSet {
    let mut mask = CpuSet::new();
    for &cpu in cpus {
        mask.set(cpu);
    }
    mask
}
