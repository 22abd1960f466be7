//! The command line and the terms that the Rust peers share.
//!
//! Every peer gets these windows, Cubic, MTU discovery, GSO, GRO, 4 MiB socket buffers and resumption.
//! But msquic's window is 2 MiB, since it must be a power of two; quic-go has NewReno, no GRO and its
//! own buffers; ngtcp2 has one worker and glibc's allocator; nginx has no GRO; and only about half of
//! s2n-quic's handshakes resume.

use std::{num::NonZeroUsize, os::fd::AsFd, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use rustix::net::sockopt;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The perf protocol's name in the TLS handshake.
pub const ALPN: &[u8] = b"perf";
/// The name for connections whose datagrams go to all the others.
pub const FAN_OUT_ALPN: &[u8] = b"quicpath-fanout";
/// A stream's receive window: quinn's default.
pub const STREAM_WINDOW: u32 = 1_250_000;
/// More than all of a connection's streams can use.
pub const CONNECTION_WINDOW: u32 = 1 << 30;
/// How many requests a connection may have open.
pub const CONCURRENT_STREAMS: u16 = 100;
/// How long a connection may be silent, also during its handshake.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// What responses are made of.
pub static FILLER: [u8; 1 << 20] = [0; _];

const SOCKET_BUFFER: usize = 4 << 20;

/// The flags of every peer.
#[derive(clap::Args)]
pub struct Flags {
    /// The certificate, in PEM
    #[arg(long, value_name = "FILE")]
    pub cert: PathBuf,
    /// Its PKCS#8 key, in PEM
    #[arg(long, value_name = "FILE")]
    pub key: PathBuf,
    /// The UDP port
    #[arg(long)]
    pub port: u16,
    /// How many threads serve
    #[arg(long)]
    pub workers: NonZeroUsize,
    /// Also echo and fan out DATAGRAM frames, which costs each connection something
    #[arg(long)]
    pub datagrams: bool,
}

/// Gives a socket its buffers, whatever the host's `rmem_max` and `wmem_max` are.
pub fn enlarge_buffers(socket: impl AsFd) -> Result<()> {
    sockopt::set_socket_recv_buffer_size_force(&socket, SOCKET_BUFFER)
        .and_then(|()| sockopt::set_socket_send_buffer_size_force(&socket, SOCKET_BUFFER))
        .context("cannot enlarge the socket's buffers; run as root")
}

/// Picks the size of the response out of a request, however that is cut into pieces.
#[derive(Default, Clone, Copy)]
pub struct SizeReader {
    size: u64,
    bytes_read: usize,
}

impl SizeReader {
    /// Takes the next piece of the request.
    pub fn read(&mut self, piece: &[u8]) {
        for byte in piece.iter().take(size_of::<u64>() - self.bytes_read) {
            self.size = self.size << 8 | u64::from(*byte);
            self.bytes_read += 1;
        }
    }

    /// The size, if the request was long enough to hold one.
    pub fn size(self) -> Option<u64> {
        (self.bytes_read == size_of::<u64>()).then_some(self.size)
    }
}
