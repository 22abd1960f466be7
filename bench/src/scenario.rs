//! The loads. One run of each takes about 0.2 s, less than the machine needs to change its speed.

use std::time::{Duration, Instant};

use anyhow::Result;
use clap::ValueEnum;
use futures_util::future::try_join_all;
use quinn::Connection;

use crate::client::Client;

const RUN_TIME: Duration = Duration::from_millis(200);
const BULK_BYTES: u64 = 100_000_000;
const REPLY_BYTES: u64 = 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Scenario {
    /// One connection downloads 100 MB
    Download,
    /// One connection uploads 100 MB
    Upload,
    /// 64 connections each ask for one 1 KB reply after another
    Rpc,
    /// The same with all connections from one socket, as from a proxy
    RpcProxy,
    /// New connections, one after another, each download 1 KB
    #[value(name = "fetch-1k")]
    Fetch1K,
    /// New connections, one after another, each download 1 MB
    #[value(name = "fetch-1m")]
    Fetch1M,
    /// A new connection downloads 80 MB
    #[value(name = "fetch-80m")]
    Fetch80M,
    /// Two connections download 50 MB each, and the server's system calls are counted
    Syscalls,
    /// One connection downloads 5 MB through 100 Mbit/s with a queue of 30 frames
    Bottleneck,
}

/// What one run got done.
pub(crate) struct Work {
    /// In the scenario's [`Scenario::unit`].
    pub(crate) amount: f64,
    pub(crate) payload_bytes: u64,
}

impl Scenario {
    pub(crate) fn connections(self) -> usize {
        match self {
            Self::Rpc | Self::RpcProxy => 64,
            Self::Syscalls => 2,
            _ => 1,
        }
    }

    pub(crate) fn unit(self) -> &'static str {
        match self {
            Self::Rpc | Self::RpcProxy => "kreq",
            Self::Fetch1K | Self::Fetch1M | Self::Fetch80M => "fetch",
            _ => "Gbit",
        }
    }

    pub(crate) async fn run(self, client: &Client) -> Result<Work> {
        let connections = &client.connections;
        match self {
            Self::Download => transfer(connections, 0, BULK_BYTES).await,
            Self::Upload => transfer(connections, BULK_BYTES, 0).await,
            Self::Rpc | Self::RpcProxy => repeat(connections, REPLY_BYTES).await,
            Self::Fetch1K => fetch(client, REPLY_BYTES).await,
            Self::Fetch1M => fetch(client, 1_000_000).await,
            Self::Fetch80M => fetch(client, 80_000_000).await,
            Self::Syscalls => transfer(connections, 0, BULK_BYTES / 2).await,
            Self::Bottleneck => transfer(connections, 0, 5_000_000).await,
        }
    }
}

async fn transfer(connections: &[Connection], upload: u64, download: u64) -> Result<Work> {
    let request = |connection| quicpath_perf::request(connection, upload, download);
    try_join_all(connections.iter().map(request)).await?;
    let payload_bytes = (upload + download) * connections.len() as u64;
    Ok(Work {
        amount: payload_bytes as f64 * 8.0 / 1e9,
        payload_bytes,
    })
}

/// Handshake and slow start included, so the rate is the inverse of the time to the last byte.
async fn fetch(client: &Client, size: u64) -> Result<Work> {
    // No fetch starts in the second half, so that a long one is not followed by another.
    let (deadline, mut fetches) = (Instant::now() + RUN_TIME / 2, 0);
    while Instant::now() < deadline {
        quicpath_perf::request(&client.reconnect().await?, 0, size).await?;
        fetches += 1;
    }
    Ok(Work {
        amount: fetches as f64,
        payload_bytes: fetches * size,
    })
}

/// Each connection has one request outstanding until the time is up.
async fn repeat(connections: &[Connection], reply: u64) -> Result<Work> {
    let deadline = Instant::now() + RUN_TIME;
    let tasks = connections.iter().cloned().map(|connection| {
        tokio::spawn(async move {
            let mut requests = 0;
            while Instant::now() < deadline {
                quicpath_perf::request(&connection, 0, reply).await?;
                requests += 1;
            }
            anyhow::Ok(requests)
        })
    });
    let requests: u64 = try_join_all(tasks)
        .await?
        .into_iter()
        .sum::<Result<u64>>()?;
    Ok(Work {
        amount: requests as f64 / 1e3,
        payload_bytes: requests * reply,
    })
}
