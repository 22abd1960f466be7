//! What the two sides of a trial tell each other, once the client has shown its token.
//!
//! The server sends a [`Welcome`]. The client then makes one [`Request`] at a time. A message is
//! its length in two bytes and then JSON, so none can exceed 64 KiB.

use std::{collections::BTreeMap, io, time::Duration};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::mode::Mode;

/// Changes with any message, and with the protocol in `exchange`.
pub(super) const VERSION: u32 = 1;
/// The longest that a client leaves the server without a request.
pub(super) const HEARTBEAT: Duration = Duration::from_secs(1);
pub(super) const MOST_WORKERS: u16 = 64;

/// The answer to a request, or why the server could not do it.
pub(super) type Reply<T> = Result<T, String>;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Request {
    /// Has no reply.
    Heartbeat,
    /// The reply is the mode's UDP port.
    Start(Mode),
    /// The reply comes when the running mode has let go of the interface.
    Stop,
    /// The reply is a [`Meters`].
    Meters(Side),
    /// The reply is the running mode's [`Arrivals`], or what has gone wrong with that mode.
    Health,
    /// Ends the trial. Has no reply.
    Finish,
}

/// One half of a pair of runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Side {
    Stock,
    Mode,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Welcome {
    pub(super) offer: Offer,
    /// The ALPN of the servers under test. It is random, so that they serve nobody else.
    pub(super) protocol: String,
    pub(super) stock_port: u16,
    pub(super) echo_port: u16,
}

/// What the host under test is, and what can be tried there.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Offer {
    pub(super) host: Host,
    pub(super) iface: Option<String>,
    /// Tells whether both sides share a kernel.
    pub(super) boot_id: Option<String>,
    /// The modes that cannot be tried, and why.
    pub(super) obstacles: Vec<(Mode, String)>,
    /// Whether attaching and detaching XDP interrupt the host's traffic.
    pub(super) attaching_interrupts: bool,
    /// Why quicpath would not choose zero-copy mode by itself, if it is tried all the same.
    pub(super) zero_copy_doubt: Option<String>,
}

/// What a published report says of the host under test.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Host {
    pub(super) quicpath: String,
    pub(super) kernel: String,
    pub(super) cpu: String,
    pub(super) cores: u32,
    pub(super) workers: u16,
    pub(super) driver: Option<String>,
    pub(super) queues: Option<String>,
    pub(super) mtu: Option<u32>,
}

/// Running totals of CPU time, in seconds.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Meters {
    /// The process of the server under test.
    pub(super) server: f64,
    /// Its threads, by their IDs.
    pub(super) threads: BTreeMap<u32, f64>,
    /// All cores, with interrupts and softirqs.
    pub(super) machine: f64,
}

/// How many datagrams a mode has received in each way.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Arrivals {
    pub(super) by_xdp: u64,
    pub(super) by_socket: u64,
}

impl Arrivals {
    pub(super) fn since(self, before: Self) -> Self {
        Self {
            by_xdp: self.by_xdp.saturating_sub(before.by_xdp),
            by_socket: self.by_socket.saturating_sub(before.by_socket),
        }
    }
}

impl Meters {
    pub(super) fn busiest_thread_since(&self, before: &Self) -> f64 {
        let spent = |(id, now): (_, &f64)| now - before.threads.get(id).unwrap_or(&0.0);
        self.threads.iter().map(spent).fold(0.0, f64::max)
    }
}

impl Offer {
    pub(super) fn obstacle(&self, mode: Mode) -> Option<&str> {
        let found = self.obstacles.iter().find(|(known, _)| *known == mode);
        found.map(|(_, reason)| reason.as_str())
    }
}

/// Keeps segments short, so that the connection outlives a mode that loses long frames.
pub(super) fn prepare(socket: SockRef<'_>) -> io::Result<()> {
    socket.set_tcp_mss(536)?;
    socket.set_tcp_nodelay(true)
}

pub(super) async fn send(
    stream: &mut (impl AsyncWrite + Unpin),
    message: &impl Serialize,
) -> io::Result<()> {
    let json = serde_json::to_vec(message)?;
    let len = u16::try_from(json.len()).map_err(io::Error::other)?;
    (stream.write_all(&[&len.to_be_bytes(), &json[..]].concat())).await
}

/// If this is cancelled, the stream is left in the middle of a message.
pub(super) async fn receive<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
) -> io::Result<T> {
    let mut json = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut json).await?;
    // serde's own message would quote the peer's text.
    serde_json::from_slice(&json)
        .map_err(|_| io::Error::new(io::ErrorKind::InvalidData, "a message makes no sense"))
}
