//! `quicpath perf`.

use std::{thread, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use clap::value_parser;
use futures_util::future::join_all;
use quicpath::{Socket, direct};
use quicpath_app::{
    Trust,
    engine::{Connection, Endpoint},
    measure::load::{self, FAN_OUT_ALPN, Outcome, Pace, Until},
    perf,
};

use serde_json::json;
use tokio::sync::watch;

use crate::{
    backend_flags::{BackendFlags, Engine},
    dial::{self, DialFlags, Dialer},
};

const DEFAULT_PORT: u16 = 4433;
const MOST_PORTS: i64 = 1024;
const PERCENTILES: [(&str, f64); 6] = [
    ("min", 0.0),
    ("p50", 50.0),
    ("p90", 90.0),
    ("p99", 99.0),
    ("p99.9", 99.9),
    ("max", 100.0),
];

#[derive(clap::Args)]
#[command(after_long_help = "\
The server may be any that speaks the perf protocol, such as `quicpath serve --perf`. Only zeros \
cross, so any certificate is accepted. The back end in the result is this client's own. Latencies \
have three digits, and in JSON are microseconds. To compare with stock quinn, use `quicpath trial`.")]
pub(crate) struct Args {
    /// The server's name or address, and its port unless that is 4433
    #[arg(value_name = "ADDR", value_parser = |text: &str| dial::parse_server(text, DEFAULT_PORT))]
    server: (String, u16),

    /// The bytes that each request asks for, such as 1024, 64KiB or 100M [default: 10M, or 0 with --upload]
    #[arg(long, value_name = "SIZE")]
    download: Option<ByteSize>,

    /// The bytes that each request sends
    #[arg(long, value_name = "SIZE")]
    upload: Option<ByteSize>,

    /// Send DATAGRAM frames instead of requests: each connection has one echoed after another, or they take turns to have one fanned out to all the others
    ///
    /// Each datagram that arrives counts as a request, and one that takes over a second as lost.
    #[arg(long, value_name = "LOAD", conflicts_with_all = ["download", "upload", "streams", "rate"])]
    datagrams: Option<DatagramLoad>,

    /// The bytes in each DATAGRAM frame
    #[arg(long, value_name = "N", default_value_t = 200, requires = "datagrams", value_parser = value_parser!(u16).range(16..=1100))]
    datagram_size: u16,

    /// How many connections to open before the clock starts
    #[arg(long, short, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=100_000))]
    connections: u32,

    /// Closed loop: the requests that each connection keeps outstanding
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=100))]
    streams: u32,

    /// Open loop: start this many requests a second, whatever became of the others
    ///
    /// A latency counts from when its request was due. Past 65,536 outstanding on a worker,
    /// requests are skipped and counted.
    #[arg(long, value_name = "N", conflicts_with = "streams", value_parser = value_parser!(u32).range(1..=10_000_000))]
    rate: Option<u32>,

    /// For how long requests start, such as 500ms or 1m; those still outstanding are waited for
    #[arg(long, short, value_name = "TIME", default_value = "5s", value_parser = dial::parse_time)]
    duration: Duration,

    /// Make this many requests instead
    #[arg(long, short = 'n', value_name = "N", conflicts_with = "duration", value_parser = value_parser!(u32).range(1..))]
    requests: Option<u32>,

    /// The threads that share the connections
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=MOST_PORTS))]
    workers: u32,

    /// The source ports that the connections are spread over, so that they reach all of the server's queues [default: one for each connection, up to 64]
    ///
    /// Each port has its own rings, so the default stops at 16 with --iface, and at one for each
    /// worker with --busy-poll or --uring-sqpoll.
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MOST_PORTS))]
    ports: Option<u32>,

    /// Print the result as JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    dial: DialFlags,

    #[command(flatten)]
    backend: BackendFlags,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum DatagramLoad {
    Echo,
    FanOut,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    ensure!(
        args.workers <= args.connections,
        "each worker needs a connection; raise --connections to {}",
        args.workers
    );
    ensure!(
        (args.workers..=args.connections).contains(&args.ports()),
        "each worker needs a port, and each port a connection; give --ports from {} to {}",
        args.workers,
        args.connections
    );
    let fans_out = args.datagrams == Some(DatagramLoad::FanOut);
    ensure!(
        !fans_out || (args.connections > 1 && args.workers == 1),
        "a fan-out takes one worker and several connections; try --connections 64"
    );
    let ((host, port), protocol) = (
        &args.server,
        if fans_out { FAN_OUT_ALPN } else { perf::ALPN },
    );
    // Only zeros cross, so nobody gains by posing as the server.
    let dialer = (args.dial).dialer(host, dial::resolve(host, *port)?, Trust::Anyone, protocol)?;
    let builder = args.backend.builder().dial_from(dialer.local_ip());
    // If this fails, the bind below says which limit is in the way.
    let _ = quicpath_app::raise_open_file_limit();
    // The datapath gives each of its workers a port. One thread here may drive several of them.
    let datapath = builder.workers(args.ports() as usize).bind()?;
    let (backend, zero_copy) = (datapath.backend(), datapath.is_zero_copy());

    let connecting = watch::Sender::new(());
    let mut by_worker = Vec::from_iter((0..args.workers).map(|_| Vec::new()));
    for socket in datapath.into_sockets()? {
        by_worker[socket.worker() % args.workers as usize].push(socket);
    }
    let outcomes = thread::scope(|scope| {
        let jobs: Vec<_> = (by_worker.into_iter())
            .map(|sockets| (sockets, connecting.subscribe()))
            .collect();
        let threads = jobs.into_iter().map(|(sockets, still_connecting)| {
            let (dialer, connecting) = (dialer.clone(), (&connecting, still_connecting));
            thread::Builder::new().spawn_scoped(scope, move || match args.backend.engine {
                Engine::Direct => {
                    crate::block_on(args.work::<direct::Endpoint>(sockets, dialer, connecting))
                }
                Engine::Quinn => {
                    crate::block_on(args.work::<quinn::Endpoint>(sockets, dialer, connecting))
                }
            })
        });
        let join = |thread: thread::ScopedJoinHandle<'_, _>| {
            thread.join().map_err(|_| anyhow!("a worker panicked"))?
        };
        let threads = threads
            .collect::<Result<Vec<_>, _>>()
            .context("cannot start a worker")?;
        threads
            .into_iter()
            .map(join)
            .collect::<Result<Vec<Outcome>>>()
    })?;
    let outcome = outcomes.into_iter().reduce(Outcome::merge);
    crate::print(&args.report(&outcome.context("there is no worker")?, backend, zero_copy))
}

impl Args {
    fn ports(&self) -> u32 {
        let affordable = self.connections.min(self.backend.most_client_ports());
        self.ports.unwrap_or(affordable.max(self.workers))
    }

    fn sizes(&self) -> (u64, u64) {
        let size = self.datagram_size.into();
        match self.datagrams {
            Some(DatagramLoad::Echo) => return (size, size),
            Some(DatagramLoad::FanOut) => return (0, size),
            None => {}
        }
        let default = ByteSize::mb(if self.upload.is_some() { 0 } else { 10 });
        (
            self.upload.unwrap_or_default().0,
            self.download.unwrap_or(default).0,
        )
    }

    /// No clock starts before every worker has let go of `still_connecting`.
    async fn work<E: Endpoint>(
        &self,
        sockets: Vec<Socket>,
        dialer: Dialer,
        (connecting, still_connecting): (&watch::Sender<()>, watch::Receiver<()>),
    ) -> Result<Outcome> {
        let worker = sockets.first().context("a worker has no port")?.worker();
        // The first workers get the remainder, as they do of the ports.
        let share = |total: u32| {
            (worker..total as usize)
                .step_by(self.workers as usize)
                .len()
        };
        let endpoints = (sockets.into_iter().map(E::client_on)).collect::<Result<Vec<_>>>()?;
        let connections = connect(&endpoints, dialer, share(self.connections)).await?;
        drop(still_connecting);
        connecting.closed().await;

        let until = (self.requests).map_or(Until::Time(self.duration), |count| {
            Until::Requests(share(count))
        });
        let size = self.datagram_size.into();
        let outcome = match self.datagrams {
            Some(DatagramLoad::Echo) => load::echo(&connections, size, until).await,
            Some(DatagramLoad::FanOut) => load::fan_out(&connections, size, until).await,
            None => self.request(connections, until).await,
        };
        join_all(endpoints.iter().map(|endpoint| dial::hang_up(endpoint, 0))).await;
        outcome.map_err(|error| {
            anyhow!(
                "a request failed: {:?}; look at the server's log",
                format!("{error:#}")
            )
        })
    }

    async fn request(&self, connections: Vec<impl Connection>, until: Until) -> Result<Outcome> {
        let pace = match self.rate {
            Some(rate) => Pace::Open(Duration::from_secs(self.workers.into()) / rate),
            None => Pace::Closed(connections.len() * self.streams as usize),
        };
        let (upload, download) = self.sizes();
        let request = move |number: usize| {
            let connection = connections[number % connections.len()].clone();
            async move { Ok(perf::request(&connection, upload, download).await?) }
        };
        load::run_locally(pace, until, request).await
    }

    fn report(&self, outcome: &Outcome, backend: quicpath::Backend, zero_copy: bool) -> String {
        let (requests, seconds) = (outcome.requests(), outcome.elapsed.as_secs_f64());
        let (upload, download) = self.sizes();
        let per_second = requests as f64 / seconds;
        let [up, down] = [upload, download].map(|bytes| per_second * bytes as f64 * 8.0);
        let latencies = PERCENTILES.map(|(name, percentile)| (name, outcome.latency(percentile)));
        if self.json {
            let micros =
                latencies.map(|(name, time)| (name.into(), (time.as_nanos() as f64 / 1e3).into()));
            let report = json!({
                "backend": backend,
                "engine": self.backend.engine,
                "zero_copy": zero_copy,
                "connections": self.connections,
                "ports": self.ports(),
                "seconds": seconds,
                "requests": requests,
                "requests_skipped": outcome.skipped,
                "datagrams_lost": outcome.lost,
                "requests_per_second": per_second,
                "upload_bytes": requests * upload,
                "download_bytes": requests * download,
                "upload_bits_per_second": up,
                "download_bits_per_second": down,
                "latency_us": serde_json::Map::from_iter(micros),
            });
            return format!("{report:#}\n");
        }
        let skipped = match (outcome.skipped, outcome.lost) {
            (0, 0) => String::new(),
            (0, count) => format!("; {count} more datagrams were lost"),
            (count, _) => format!("; {count} more were skipped, since too many were outstanding"),
        };
        format!(
            "client    backend={backend} zero_copy={zero_copy} connections={} ports={}\n\
             requests  {requests} in {seconds:.2} s, {per_second:.1} a second{skipped}\n\
             goodput   {:.1} Mbit/s down, {:.1} Mbit/s up\n\
             latency   {}\n",
            self.connections,
            self.ports(),
            down / 1e6,
            up / 1e6,
            latencies
                .map(|(name, time)| format!("{name} {time:.1?}"))
                .join(", "),
        )
    }
}

/// The endpoints take turns, once the first connection has found the address that answers.
async fn connect<E: Endpoint>(
    endpoints: &[E],
    mut dialer: Dialer,
    count: usize,
) -> Result<Vec<E::Connection>> {
    let first = dialer.connect(&endpoints[0]).await?;
    let others = load::connect(1..count, |number| {
        let mut dialer = dialer.clone();
        async move { dialer.connect(&endpoints[number % endpoints.len()]).await }
    });
    Ok([first].into_iter().chain(others.await?).collect())
}
