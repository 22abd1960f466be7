//! Stock quinn, as the baseline's server and as every server's client.
//!
//! It has its own sockets with GSO and GRO, buffers as large as quicpath's, and like quicpath a
//! pinned single-threaded runtime for each worker.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
};

use anyhow::{Result, anyhow};
use quinn::{Endpoint, EndpointConfig, ServerConfig, TokioRuntime};
use rustix::net::sockopt::{self, Ipv4PathMtuDiscovery, Ipv6PathMtuDiscovery};
use rustls::{CipherSuite, crypto::CryptoProvider};
use socket2::{Domain, SockFilter, Socket, Type};

use super::machine::{allowed_cpus, confine_to};

/// What quicpath gives its own sockets.
const BUFFER_SIZE: usize = 4 << 20;

/// Only AES-128-GCM, so that no server can choose a cheaper cipher.
pub fn one_cipher() -> CryptoProvider {
    let mut provider = crate::provider();
    (provider.cipher_suites).retain(|it| it.suite() == CipherSuite::TLS13_AES_128_GCM_SHA256);
    provider
}

/// With quinn's default settings, on the calling thread's runtime.
pub fn endpoint(socket: UdpSocket, server: Option<ServerConfig>) -> io::Result<Endpoint> {
    let runtime = Arc::new(TokioRuntime);
    Endpoint::new(EndpointConfig::default(), server, socket, runtime)
}

/// Starts a worker on this CPU, which calls `open` and then awaits its result. Returns when `open` has.
pub fn spawn_worker<F: Future>(
    cpu: usize,
    open: impl FnOnce() -> Result<F> + Send + 'static,
) -> Result<JoinHandle<()>> {
    let (all_cpus, (report, reported)) = (allowed_cpus()?, mpsc::channel());
    let worker = thread::Builder::new().spawn(move || {
        let work = || {
            confine_to(&[cpu])?;
            let runtime = (tokio::runtime::Builder::new_current_thread().enable_all())
                // The threads that read files need not share the worker's core.
                .on_thread_start(move || _ = confine_to(&all_cpus))
                .build_local(Default::default())?;
            runtime.block_on(async {
                let serving = open()?;
                let _ = report.send(Ok(()));
                serving.await;
                anyhow::Ok(())
            })
        };
        let _ = report.send(work());
    })?;
    (reported.recv()).map_err(|_| anyhow!("a worker panicked"))??;
    Ok(worker)
}

/// The unspecified address of this server's family.
pub fn any_ip_like(server: SocketAddr) -> IpAddr {
    match server {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    }
}

/// A socket with any port, from which this server can be reached.
pub fn towards(server: SocketAddr) -> io::Result<UdpSocket> {
    listen(SocketAddr::new(any_ip_like(server), 0), None)
}

/// A socket that hears only `peer`, if there is one. Binding it fails if the port is taken.
pub fn listen(address: SocketAddr, peer: Option<IpAddr>) -> io::Result<UdpSocket> {
    let socket = open(address, peer)?;
    socket.bind(&address.into())?;
    Ok(socket.into())
}

/// As [`listen`], with `count` sockets that share the port by `SO_REUSEPORT`.
pub fn listen_together(
    address: SocketAddr,
    peer: Option<IpAddr>,
    count: usize,
) -> io::Result<Vec<UdpSocket>> {
    let first = listen(address, peer)?;
    sockopt::set_socket_reuseport(&first, count > 1)?;
    let (address, mut sockets) = (first.local_addr()?, vec![first]);
    while sockets.len() < count {
        let socket = open(address, peer)?;
        socket.set_reuse_port(true)?;
        socket.bind(&address.into())?;
        sockets.push(socket.into());
    }
    Ok(sockets)
}

fn open(address: SocketAddr, peer: Option<IpAddr>) -> io::Result<Socket> {
    let domain = Domain::for_address(address);
    let socket = Socket::new(domain, Type::DGRAM.nonblocking(), None)?;
    sockopt::set_socket_recv_buffer_size_force(&socket, BUFFER_SIZE)
        .or_else(|_| sockopt::set_socket_recv_buffer_size(&socket, BUFFER_SIZE))?;
    sockopt::set_socket_send_buffer_size_force(&socket, BUFFER_SIZE)
        .or_else(|_| sockopt::set_socket_send_buffer_size(&socket, BUFFER_SIZE))?;
    // No fragments, which would carry a long probe over a path that is too narrow for it.
    match address {
        SocketAddr::V4(_) => sockopt::set_ip_mtu_discover(&socket, Ipv4PathMtuDiscovery::PROBE),
        SocketAddr::V6(_) => sockopt::set_ipv6_mtu_discover(&socket, Ipv6PathMtuDiscovery::PROBE),
    }?;
    if let Some(peer) = peer {
        socket.attach_filter(&only_from(peer))?;
    }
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
