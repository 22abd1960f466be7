//! What the two sides of a trial tell each other over TCP.
//!
//! The client shows its [`Token`], and the server answers with its [`VERSION`]. Both check the UDP
//! [`ports`](super::ports), and the server sends a [`Welcome`]. The client then makes one [`Request`] at a time. A message is its length in two bytes and then
//! JSON, so none can exceed 64 KiB.

use std::{
    collections::VecDeque,
    fmt, fs, io,
    net::{IpAddr, SocketAddr},
    str::FromStr,
    time::Duration,
};

use anyhow::{Result, anyhow};
use aws_lc_rs::{constant_time::verify_slices_are_equal, rand};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    task::{AbortHandle, JoinSet},
    time::{sleep, timeout},
};

use super::mode::Mode;

/// For TCP. The servers under test take this UDP port and the next two.
pub(super) const DEFAULT_PORT: u16 = 4440;
/// Nothing that works takes this long, even on a busy machine or while a link comes back.
pub(super) const PATIENCE: Duration = Duration::from_secs(60);
/// Changes with any message, and with the protocol in `exchange`.
pub(super) const VERSION: u32 = 2;
/// The longest that a client leaves the server without a request.
pub(super) const HEARTBEAT: Duration = Duration::from_secs(1);
pub(super) const MOST_WORKERS: u16 = 64;
/// The oldest connection makes room for the next, so that silent ones cannot shut the client out.
const MOST_UNPROVED: usize = 64;
/// `accept` fails at once for as long as descriptors or memory are short.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(10);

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
    /// The reply is that side's `Meters`.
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

impl Offer {
    pub(super) fn obstacle(&self, mode: Mode) -> Option<&str> {
        let found = self.obstacles.iter().find(|(known, _)| *known == mode);
        found.map(|(_, reason)| reason.as_str())
    }
}

/// The same for two processes on one kernel.
pub(super) fn boot_id() -> Option<String> {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()
}

/// The same host, and for IPv6 the same scope.
pub(super) fn with_port(mut address: SocketAddr, port: u16) -> SocketAddr {
    address.set_port(port);
    address
}

/// A dual-stack socket shows IPv4 addresses in IPv6's form.
pub(super) fn canonical(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        ip @ IpAddr::V4(_) => SocketAddr::new(ip, address.port()),
        IpAddr::V6(_) => address,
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

pub(super) async fn send_reply(
    stream: &mut (impl AsyncWrite + Unpin),
    result: Result<impl Serialize>,
) -> io::Result<()> {
    let reply: Reply<_> = result.map_err(|error| format!("{error:#}"));
    send(stream, &reply).await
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

pub(super) async fn in_time<T>(
    limit: Duration,
    work: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    timeout(limit, work).await?
}

/// Admits one client to one trial.
#[derive(Clone, Copy)]
pub(super) struct Token(pub(super) [u8; 16]);

impl Token {
    pub(super) fn random() -> Result<Self> {
        let mut bytes = [0; _];
        rand::fill(&mut bytes)
            .map_err(|_| anyhow!("there are no random numbers; allow the call getrandom"))?;
        Ok(Self(bytes))
    }

    /// Returns the first connection that opens with this token. Others are closed without a byte
    /// in reply.
    pub(super) async fn admit(self, listener: &TcpListener) -> TcpStream {
        let (mut checks, mut by_age) = (JoinSet::new(), VecDeque::<AbortHandle>::new());
        loop {
            tokio::select! {
                biased;
                Some(checked) = checks.join_next() => {
                    if let Ok(Ok(stream)) = checked {
                        return stream;
                    }
                }
                accepted = listener.accept() => {
                    let Ok((stream, _)) = accepted else {
                        sleep(PAUSE_AFTER_ERROR).await;
                        continue;
                    };
                    by_age.retain(|check| !check.is_finished());
                    if by_age.len() == MOST_UNPROVED && let Some(oldest) = by_age.pop_front() {
                        oldest.abort();
                    }
                    by_age.push_back(checks.spawn(self.check(stream)));
                    // So that a token which has arrived is read before a crowd can displace it.
                    tokio::task::yield_now().await;
                }
            }
        }
    }

    async fn check(self, mut stream: TcpStream) -> io::Result<TcpStream> {
        let mut shown = [0; size_of::<Self>()];
        stream.read_exact(&mut shown).await?;
        verify_slices_are_equal(&shown, &self.0).map_err(|_| io::ErrorKind::PermissionDenied)?;
        Ok(stream)
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&hex::encode(self.0))
    }
}

impl FromStr for Token {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        (hex::FromHex::from_hex(text).map(Self))
            .map_err(|_| "give the 32 hexadecimal digits that `quicpath trial serve` printed")
    }
}
