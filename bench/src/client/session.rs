//! One connection in any of the protocols, and one request on it.

use std::time::Duration;

use anyhow::{Result, ensure};
use quicpath_app::{fetch::Fetcher, perf};
use quinn::Connection;
use tokio::{net::UdpSocket, sync::Mutex, time::timeout};

use super::{tcp::Http1, tls::server_name};

/// An XDP program takes it for a short header.
static ECHO_PAYLOAD: [u8; 1200] = [0x40; _];
const ECHO_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) enum Session {
    Perf(Connection),
    Http3(Fetcher),
    /// Requests take turns.
    Tcp(Box<Mutex<Http1>>),
    UdpEcho(UdpSocket),
}

impl Session {
    pub(super) fn quic(&self) -> Option<Connection> {
        match self {
            Self::Perf(connection) => Some(connection.clone()),
            _ => None,
        }
    }

    /// Fails unless exactly `download` bytes come back.
    pub(super) async fn request(&self, upload: u64, download: u64) -> Result<()> {
        let received = match self {
            Self::Perf(connection) => return Ok(perf::request(connection, upload, download).await?),
            Self::Http3(fetcher) => Box::pin(get(fetcher.clone(), download)).await?,
            Self::Tcp(connection) => connection.lock().await.get(download).await?,
            Self::UdpEcho(socket) => {
                Box::pin(echo(socket, &ECHO_PAYLOAD[..download as usize])).await?
            }
        };
        ensure!(
            received == download,
            "asked for {download} bytes and got {received}"
        );
        Ok(())
    }
}

async fn get(mut fetcher: Fetcher, size: u64) -> Result<u64> {
    let mut response = fetcher
        .get(format!("https://{}/{size}", server_name(0)).parse()?)
        .await?;
    ensure!(
        response.head.status.is_success(),
        "the server answered {}",
        response.head.status
    );
    let mut received = 0;
    while let Some(chunk) = response.next_chunk().await? {
        received += chunk.len() as u64;
    }
    Ok(received)
}

/// A lost datagram is sent again.
async fn echo(socket: &UdpSocket, payload: &[u8]) -> Result<u64> {
    loop {
        socket.send(payload).await?;
        if let Ok(received) = timeout(ECHO_TIMEOUT, socket.recv(&mut [0; ECHO_PAYLOAD.len()])).await
        {
            return Ok(received? as u64);
        }
    }
}
