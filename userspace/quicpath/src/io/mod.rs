//! The two ways that datagrams move: AF_XDP sockets, and a kernel UDP socket.

pub(crate) mod capture;
pub(crate) mod device;
#[cfg(test)]
pub(crate) mod epoll;
#[cfg(all(test, feature = "xdp"))]
mod program_tests;
pub(crate) mod reactor;
pub(crate) mod udp;
pub(crate) mod xsk;
