//! The client's end of the control connection.

use std::{io, net::SocketAddr, pin::pin, time::Duration};

use anyhow::{Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use tokio::{
    io::AsyncWriteExt,
    net::{TcpSocket, TcpStream},
    time::{sleep, timeout},
};

use super::{
    ports,
    protocol::{
        self, HEARTBEAT, MOST_WORKERS, PATIENCE, Reply, Request, Token, Welcome, canonical, in_time,
    },
};

/// Enough for TCP to try three times.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Long enough for the server to undo a mode that has cut it off, and for TCP to try again.
const REPLY_TIMEOUT: Duration = Duration::from_secs(180);
/// A longer one does not fit into a ClientHello.
const LONGEST_PROTOCOL: usize = 255;

pub(super) struct Remote {
    stream: TcpStream,
    pub(super) address: SocketAddr,
}

impl Remote {
    pub(super) async fn connect(addresses: &[SocketAddr], token: Token) -> Result<(Self, Welcome)> {
        let mut remote = Self::reach(addresses).await?;
        let greeting = async {
            remote.stream.write_all(&token.0).await?;
            protocol::receive::<u32>(&mut remote.stream).await
        };
        let Ok(Ok(version)) = timeout(PATIENCE, greeting).await else {
            bail!(
                "{} did not accept the token; copy the command that `quicpath trial serve` printed",
                remote.address
            );
        };
        ensure!(
            version == protocol::VERSION,
            "the two hosts have different releases of quicpath; install the same on both"
        );
        ports::probe(&mut remote.stream, remote.address).await?;
        let welcome: Welcome = (remote.reply().await?)
            .map_err(|reason| anyhow!("the server cannot start the trial: {reason:?}"))?;
        ensure!(
            (1..=MOST_WORKERS).contains(&welcome.offer.host.workers)
                && (1..=LONGEST_PROTOCOL).contains(&welcome.protocol.len()),
            "the server's offer makes no sense; install the same release on both hosts"
        );
        Ok((remote, welcome))
    }

    async fn reach(addresses: &[SocketAddr]) -> Result<Self> {
        let mut cause = io::ErrorKind::NotFound.into();
        for address in addresses.iter().copied().map(canonical) {
            match in_time(CONNECT_TIMEOUT, dial(address)).await {
                Ok(stream) => return Ok(Self { stream, address }),
                Err(error) => cause = error,
            }
        }
        bail!(
            "cannot reach TCP {addresses:?}: {cause}; start `quicpath trial serve` there, once for \
             each trial, and open {} in its firewall",
            ports::needed(addresses.first().map_or(0, SocketAddr::port))
        )
    }

    /// The outer error is that of the connection, and ends the trial.
    pub(super) async fn ask<T: DeserializeOwned>(&mut self, request: Request) -> Result<Reply<T>> {
        self.tell(request).await?;
        self.reply().await
    }

    pub(super) async fn tell(&mut self, request: Request) -> Result<()> {
        let sending = protocol::send(&mut self.stream, &request);
        in_time(REPLY_TIMEOUT, sending).await.map_err(lost)
    }

    /// Awaits `work` for a limited time, and meanwhile lets the server know that it can be reached.
    /// The outer error is that of the connection.
    pub(super) async fn meanwhile<T>(
        &mut self,
        work: impl Future<Output = Result<T>>,
    ) -> Result<Result<T>> {
        let mut work = pin!(timeout(PATIENCE, work));
        loop {
            tokio::select! {
                done = &mut work => {
                    return Ok(done.unwrap_or_else(|_| bail!("no answer came within {PATIENCE:?}")));
                }
                () = sleep(HEARTBEAT) => self.tell(Request::Heartbeat).await?,
            }
        }
    }

    async fn reply<T: DeserializeOwned>(&mut self) -> Result<Reply<T>> {
        let receiving = protocol::receive(&mut self.stream);
        in_time(REPLY_TIMEOUT, receiving).await.map_err(lost)
    }
}

async fn dial(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4(),
        SocketAddr::V6(_) => TcpSocket::new_v6(),
    }?;
    protocol::prepare((&socket).into())?;
    socket.connect(address).await
}

fn lost(error: io::Error) -> anyhow::Error {
    anyhow!(
        "the connection to the server is lost ({}); see the message there",
        error.kind()
    )
}
