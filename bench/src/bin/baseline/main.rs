//! The servers that are neither `quicpath serve` nor a peer: stock quinn, its weaker forms, an
//! ordinary program that moves to quicpath, and an echo without QUIC.
//!
//! Stock quinn has its own socket with GSO, GRO and raised buffers. Its application code, TLS
//! settings, allocator and kind of runtime are those of `quicpath serve`. It is a program apart
//! from the client, because shared code pages would favour it.

mod batching;
mod ordinary;

use std::{
    future::{pending, poll_fn},
    io::{ErrorKind, IoSliceMut},
    net::{Ipv6Addr, SocketAddr},
    path::PathBuf,
    sync::Arc,
};

use anyhow::{Result, anyhow};
use clap::Parser;
use quicpath::{Backend, Builder, Datapath, Tx};
use quicpath_app::{
    Service,
    measure::{
        machine::{self, allowed_cpus},
        stock,
    },
};
use quinn::{
    AckFrequencyConfig, AsyncUdpSocket, Endpoint, EndpointConfig, ServerConfig, TokioRuntime,
    TransportConfig,
    udp::{BATCH_SIZE, RecvMeta, Transmit},
};

use batching::Batching;
use ordinary::Step;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
struct Args {
    #[arg(long)]
    cert: PathBuf,
    #[arg(long)]
    key: PathBuf,
    #[arg(long)]
    root: Option<PathBuf>,
    #[arg(long)]
    port: u16,
    #[arg(long)]
    workers: usize,
    #[arg(long, default_value = "gso")]
    batching: Batching,
    #[arg(long)]
    tuned: bool,
    #[arg(long)]
    echo: bool,
    #[arg(long)]
    ordinary: Option<Step>,
    /// Puts the echo or the ordinary program on quicpath, as the flags of `quicpath serve` would.
    #[arg(long, value_parser = ["xdp", "uring", "udp"])]
    backend: Option<String>,
    #[arg(long, requires = "backend")]
    iface: Option<String>,
    #[arg(long, requires = "backend", value_parser = ["xdp"])]
    tx: Option<String>,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let address = (Ipv6Addr::UNSPECIFIED, args.port).into();
    quicpath_app::raise_open_file_limit()?;
    if args.echo {
        let runtime = tokio::runtime::LocalRuntime::new()?;
        return runtime.block_on(async { echo(open_for_echo(&args, address)?).await });
    }
    let Some(step) = args.ordinary else {
        return serve_stock(args, address);
    };
    let tls = ordinary::tls(&args.cert, &args.key)?;
    machine::runtime(args.workers)?.block_on(async {
        match (step, args.builder(address)) {
            (Step::Acceptor | Step::Closure, Some(builder)) => {
                let datapath = announce(builder.workers(args.workers).bind()?)?;
                ordinary::serve_on_workers(step, tls, datapath).await
            }
            _ => {
                let wants_xdp = args.backend.as_deref() == Some("xdp");
                ordinary::serve_on_socket(step, tls, address, wants_xdp).await
            }
        }
    })
}

impl Args {
    /// `None` without a back end.
    fn builder(&self, address: SocketAddr) -> Option<Builder> {
        let backend = match self.backend.as_deref()? {
            "xdp" => Backend::Xdp,
            "uring" => Backend::Uring,
            _ => Backend::Udp,
        };
        let tx = if self.tx.is_some() { Tx::Xdp } else { Tx::Auto };
        let builder = Builder::new().listen(address).backend(backend).tx(tx);
        Some(self.iface.iter().fold(builder, Builder::interface))
    }
}

fn announce(datapath: Datapath) -> Result<Datapath> {
    let (backend, zero_copy) = (datapath.backend(), datapath.is_zero_copy());
    println!("ready backend={backend} zero_copy={zero_copy}");
    Ok(datapath)
}

fn serve_stock(args: Args, address: SocketAddr) -> Result<()> {
    let service = Service::new(quicpath_app::Settings {
        root: args.root,
        identity: Some((args.cert, args.key)),
        perf: true,
        ..Default::default()
    })?;
    let (sockets, mut workers) = (
        stock::listen_together(address, None, args.workers)?,
        Vec::new(),
    );
    for (socket, cpu) in sockets.into_iter().zip(allowed_cpus()?.into_iter().cycle()) {
        let service = service.clone();
        workers.push(stock::spawn_worker(cpu, move || {
            let mut config = service.config();
            if args.tuned {
                tune(&mut config);
            }
            let (socket, runtime) = (args.batching.wrap(socket)?, Arc::new(TokioRuntime));
            let endpoint = Endpoint::new_with_abstract_socket(
                EndpointConfig::default(),
                Some(config),
                socket,
                runtime,
            )?;
            Ok(async move { service.serve(endpoint, Arc::default(), pending).await })
        })?);
    }
    let tuned = if args.tuned { "-tuned" } else { "" };
    println!(
        "ready backend=quinn-{}{tuned} workers={}",
        args.batching, args.workers
    );
    (workers.into_iter().try_for_each(|worker| worker.join()))
        .map_err(|_| anyhow!("a worker panicked"))
}

/// What any user of quinn can have from settings alone.
fn tune(config: &mut ServerConfig) {
    let (mut transport, mut acks) = (TransportConfig::default(), AckFrequencyConfig::default());
    acks.ack_eliciting_threshold(20u32.into());
    transport
        .ack_frequency_config(Some(acks))
        .stream_receive_window((8u32 << 20).into())
        .max_concurrent_uni_streams(8u32.into());
    config.transport_config(transport.into());
    config.validation_token.sent(0);
}

fn open_for_echo(args: &Args, address: SocketAddr) -> Result<Arc<dyn AsyncUdpSocket>> {
    let Some(builder) = args.builder(address) else {
        let socket = Batching::Gso.wrap(stock::listen(address, None)?)?;
        println!("ready backend=quinn-gso");
        return Ok(socket);
    };
    let datapath = announce(builder.workers(1).junk_rate(None).bind()?)?;
    Ok(datapath.into_sockets()?.remove(0).open()?.0)
}

/// Sends each datagram back, through quinn's socket trait and without QUIC.
async fn echo(socket: Arc<dyn AsyncUdpSocket>) -> Result<()> {
    const BUFFER_LEN: usize = 1 << 16;
    let mut storage = vec![0; BATCH_SIZE * BUFFER_LEN];
    let mut buffers = Vec::from_iter(storage.chunks_mut(BUFFER_LEN).map(IoSliceMut::new));
    let mut metas = [RecvMeta::default(); BATCH_SIZE];
    let mut poller = socket.clone().create_io_poller();
    loop {
        let count = poll_fn(|cx| socket.poll_recv(cx, &mut buffers, &mut metas)).await?;
        for (meta, buffer) in metas.iter().zip(&buffers).take(count) {
            let reply = Transmit {
                destination: meta.addr,
                ecn: None,
                contents: &buffer[..meta.len],
                segment_size: (meta.stride < meta.len).then_some(meta.stride),
                src_ip: meta.dst_ip,
            };
            while socket
                .try_send(&reply)
                .is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
            {
                poll_fn(|cx| poller.as_mut().poll_writable(cx)).await?;
            }
        }
        // As quinn's driver does, so that the flush task gets its turn.
        tokio::task::consume_budget().await;
    }
}
