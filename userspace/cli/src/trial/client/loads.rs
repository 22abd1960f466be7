//! The loads, and the connections that carry them. The client is stock quinn for every server.

use std::{
    fmt,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, ensure};
use clap::ValueEnum;
use futures_util::{StreamExt, TryStreamExt, stream};
use quicpath_app::{
    datagram_load,
    load::{self, Outcome, Pace, Until},
};
use quinn::{ClientConfig, Connection, Endpoint, EndpointConfig, TokioRuntime};
use serde::Serialize;

use crate::trial::{
    exchange::{self, Header},
    socket,
};

const CONNECTIONS_PER_WORKER: usize = 64;
const MOST_CONNECTIONS: usize = 256;
const HANDSHAKES_AT_ONCE: usize = 32;
const REPLY_LEN: u32 = 1024;
const DATAGRAM_LEN: usize = 200;
const TRANSFER_LENS: [u32; 2] = [32 << 10, 1 << 30];
const CALIBRATION_STEPS: usize = 7;

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub(in crate::trial) enum Load {
    /// Requests for 1 KiB on 64 connections for each worker
    Rpc,
    /// DATAGRAM frames of 200 bytes, echoed on those connections
    Echo,
    /// Bulk data from the server
    Download,
    /// Bulk data to the server
    Upload,
    /// One request for 1 KiB at a time
    Latency,
}

impl Load {
    /// Whether its work is counted in bytes, and not in requests.
    pub(in crate::trial) fn is_bulk(self) -> bool {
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
    /// The bytes of each connection, if the load is bulk.
    transfer_len: u32,
}

impl Run {
    pub(super) fn work(self, outcome: &Outcome) -> f64 {
        let each = if self.load.is_bulk() {
            self.transfer_len
        } else {
            1
        };
        outcome.requests() as f64 * f64::from(each)
    }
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
            let socket = socket::towards(server).map_err(|error| {
                anyhow!("cannot open a UDP socket on the second host: {error}; raise `ulimit -Hn`")
            })?;
            let runtime = Arc::new(TokioRuntime);
            let endpoint = Endpoint::new(EndpointConfig::default(), None, socket, runtime)?;
            anyhow::Ok(
                endpoint
                    .connect_with(config.clone(), server, "localhost")?
                    .await?,
            )
        };
        let count = (workers * CONNECTIONS_PER_WORKER).min(MOST_CONNECTIONS);
        let connecting = stream::iter(0..count).map(connect);
        let connections: Vec<_> = (connecting.buffer_unordered(HANDSHAKES_AT_ONCE))
            .try_collect()
            .await?;
        Ok(Self {
            connections: connections.into(),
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
            transfer_len: shortest,
        };
        // Each step also warms up, and no single stall decides the size.
        for _ in 0..if load.is_bulk() { CALIBRATION_STEPS } else { 1 } {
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
            Load::Rpc | Load::Latency => (0, REPLY_LEN, for_a_time),
            Load::Download => (0, run.transfer_len, Until::Requests(used)),
            Load::Upload => (run.transfer_len, 0, Until::Requests(used)),
            Load::Echo => {
                let done = datagram_load::echo(&self.connections, DATAGRAM_LEN, for_a_time).await?;
                ensure!(done.outcome.requests() > 0, "no datagram came back");
                return Ok(done.outcome);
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
