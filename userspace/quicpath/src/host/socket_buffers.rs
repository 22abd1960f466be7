//! Makes a socket's buffers large enough for a burst, as far as the host allows.

use std::{io, os::fd::AsFd};

use rustix::net::sockopt;

use crate::error::Error;

/// Holds about 10 ms of one worker's traffic.
const BUFFER_SIZE: usize = 4 << 20;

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
