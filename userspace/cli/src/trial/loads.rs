//! The loads, and the connections that carry them. The client is stock quinn for every server.

use std::{
    fmt,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, ensure};
use clap::ValueEnum;
use quicpath_app::measure::{
    load::{self, Outcome, Pace, Until},
    stock,
};
use quinn::{ClientConfig, Connection};
use serde::Serialize;

use super::exchange::{self, Header};

const CONNECTIONS_PER_WORKER: usize = 64;
const MOST_CONNECTIONS: usize = 256;
const REPLY_LEN: u32 = 1024;
const DATAGRAM_LEN: u32 = 200;
const TRANSFER_LENS: [u32; 2] = [32 << 10, 1 << 30];
const CALIBRATION_STEPS: usize = 7;

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Load {
    /// Requests for 1 KiB on 64 connections for each worker, and on 256 at most
    Rpc,
    /// DATAGRAM frames of 200 bytes, echoed on those connections
    Echo,
    /// Bulk data from the server, on one connection, or on four for each of several workers
    Download,
    /// Bulk data to the server
    Upload,
    /// One request for 1 KiB at a time
    Latency,
}

impl Load {
    /// Whether its work is counted in bytes, and not in requests.
    pub(super) fn is_bulk(self) -> bool {
        matches!(self, Self::Download | Self::Upload)
    }
}

impl fmt::Display for Load {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// One run of a load. It is the same for stock quinn and for every mode.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub(super) load: Load,
    time: Duration,
    /// The bytes that each request moves.
    pub(super) transfer_len: u32,
}

/// The connections to one server. Each has its own socket, as separate clients would.
pub(super) struct Clients {
    connections: Arc<[Connection]>,
    workers: usize,
}

impl Clients {
    pub(super) async fn connect(
        server: SocketAddr,
        config: &ClientConfig,
        workers: usize,
    ) -> Result<Self> {
        let connect = async |_| {
            let socket = stock::towards(server).map_err(|error| {
                anyhow!("cannot open a UDP socket on the second host: {error}; raise `ulimit -Hn`")
            })?;
            let endpoint = stock::endpoint(socket, None)?;
            let connecting = endpoint.connect_with(config.clone(), server, "localhost")?;
            Ok(connecting.await?)
        };
        let count = (workers * CONNECTIONS_PER_WORKER).min(MOST_CONNECTIONS);
        Ok(Self {
            connections: load::connect(0..count, connect).await?.into(),
            workers,
        })
    }

    /// How many of the connections a load keeps busy.
    pub(super) fn used_by(&self, load: Load) -> usize {
        match load {
            Load::Rpc | Load::Echo => self.connections.len(),
            Load::Download | Load::Upload if self.workers == 1 => 1,
            // Chance decides which worker gets a connection, so some would otherwise get none.
            Load::Download | Load::Upload => self.connections.len().min(4 * self.workers),
            Load::Latency => 1,
        }
    }

    /// A run that takes about `time` with this server.
    pub(super) async fn calibrate(&self, load: Load, time: Duration) -> Result<Run> {
        let [shortest, longest] = TRANSFER_LENS;
        let mut run = Run {
            load,
            time,
            transfer_len: match load {
                Load::Rpc | Load::Latency => REPLY_LEN,
                Load::Echo => DATAGRAM_LEN,
                Load::Download | Load::Upload => shortest,
            },
        };
        if !load.is_bulk() {
            return self.run(run).await.map(|_| run);
        }
        // Each step also warms up, and no single stall decides the size.
        for _ in 0..CALIBRATION_STEPS {
            let start = Instant::now();
            self.run(run).await?;
            let room = time.div_duration_f64(start.elapsed());
            let fitting = f64::from(run.transfer_len) * room.clamp(0.5, 8.0);
            run.transfer_len = (fitting as u32).clamp(shortest, longest);
        }
        Ok(run)
    }

    pub(super) async fn run(&self, run: Run) -> Result<Outcome> {
        let (used, for_a_time) = (self.used_by(run.load), Until::Time(run.time));
        let (upload, download, until) = match run.load {
            Load::Rpc | Load::Latency => (0, run.transfer_len, for_a_time),
            Load::Download => (0, run.transfer_len, Until::Requests(used)),
            Load::Upload => (run.transfer_len, 0, Until::Requests(used)),
            Load::Echo => {
                let done =
                    load::echo(&self.connections, run.transfer_len as usize, for_a_time).await?;
                ensure!(done.requests() > 0, "no datagram came back");
                return Ok(done);
            }
        };
        let connections = self.connections.clone();
        let request = move |number: usize| {
            let connection = connections[number % used].clone();
            let header = Header {
                start: fastrand::u32(..),
                upload,
                download,
            };
            async move { Ok(exchange::request(&connection, header).await?) }
        };
        load::run(Pace::Closed(used), until, request).await
    }
}
