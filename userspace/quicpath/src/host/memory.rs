//! The host's limits on memory: for socket buffers, for locked pages and for huge ones.

use std::{
    fs, io,
    os::fd::{AsFd, BorrowedFd},
};

use rustix::{
    net::{AddressFamily, sockopt},
    process::{Resource, getrlimit},
    thread::CapabilitySet,
};

use super::{privilege, sys};
use crate::error::Error;

/// Holds about 10 ms of one worker's traffic.
const BUFFER_SIZE: usize = 4 << 20;
/// Larger ones would be mostly waste.
pub(crate) const HUGE_PAGE: u32 = 2 << 20;

pub(crate) const MEMLOCK_REMEDY: &str = "grant CAP_IPC_LOCK, or run `ulimit -l unlimited`";

pub(crate) fn raise_buffers(socket: impl AsFd) -> io::Result<()> {
    raise_buffer(&socket, libc::SO_RCVBUF)?;
    raise_buffer(&socket, libc::SO_SNDBUF)
}

/// Past the host's limit with `CAP_NET_ADMIN`, and up to it without.
pub(crate) fn raise_buffer(socket: impl AsFd, buffer: libc::c_int) -> io::Result<()> {
    let by_force = match buffer {
        libc::SO_RCVBUF => libc::SO_RCVBUFFORCE,
        _ => libc::SO_SNDBUFFORCE,
    };
    let raise = |socket: BorrowedFd<'_>| {
        let set = |option| sys::set_option(socket, libc::SOL_SOCKET, option, [BUFFER_SIZE as u32]);
        set(by_force).or_else(|_| set(buffer))
    };
    let size = |socket| sys::option::<u32, 1>(socket, libc::SOL_SOCKET, buffer);
    // The host's default may be larger than what a call can set, and nothing brings it back.
    let sample = sys::udp_socket(AddressFamily::INET)?;
    raise(sample.as_fd())?;
    if size(sample.as_fd())? > size(socket.as_fd())? {
        raise(socket.as_fd())?;
    }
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

pub(crate) fn require_locked_memory(bytes: u64) -> Result<(), Error> {
    let is_exempt = || privilege::require_capabilities(CapabilitySet::IPC_LOCK, "").is_ok();
    match getrlimit(Resource::Memlock).current {
        Some(limit) if limit < bytes && !is_exempt() => Err(Error::unavailable(
            format!(
                "the limit on locked memory is {} KiB, and AF_XDP needs {} KiB",
                limit / 1024,
                bytes / 1024
            ),
            MEMLOCK_REMEDY,
        )),
        _ => Ok(()),
    }
}

/// Zero unless the kernel's default size is the one that is used here.
pub(crate) fn free_huge_pages() -> u32 {
    let info = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let number = |name: &str| -> Option<u32> {
        let rest = info.lines().find_map(|line| line.strip_prefix(name))?;
        rest.split_whitespace().next()?.parse().ok()
    };
    let fits = number("Hugepagesize:") == Some(HUGE_PAGE >> 10);
    number("HugePages_Free:").filter(|_| fits).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_larger_buffer_stays_as_it_is() {
        let socket = sys::udp_socket(AddressFamily::INET).unwrap();
        sockopt::set_socket_recv_buffer_size_force(&socket, 4 * BUFFER_SIZE).unwrap();
        raise_buffers(&socket).unwrap();
        assert_eq!(
            sockopt::socket_recv_buffer_size(&socket),
            Ok(8 * BUFFER_SIZE)
        );
        assert_eq!(
            sockopt::socket_send_buffer_size(&socket),
            Ok(2 * BUFFER_SIZE)
        );
    }
}
