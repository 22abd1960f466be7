//! The servers that are neither `quicpath serve` nor a peer: stock quinn, its weaker forms, an
//! ordinary program that moves to quicpath, and an echo without QUIC.
//!
//! Stock quinn has its own socket with GSO, GRO and raised buffers. Its application code, TLS
//! settings, allocator and kind of runtime are those of `quicpath serve`. It is a program apart
//! from the client, because shared code pages would favour it.

mod batching;
mod datapath;
mod echo;
mod ordinary;

use std::{
    future::pending,
    net::{Ipv6Addr, UdpSocket},
    path::PathBuf,
    sync::{Arc, mpsc},
    thread,
};

use anyhow::Result;
use clap::Parser;
use quicpath_app::Service;
use quicpath_bench::{Port, allowed_cpus, pin_to, socket};
use quinn::{
    AckFrequencyConfig, Endpoint, EndpointConfig, ServerConfig, TokioRuntime, TransportConfig,
};

use batching::Batching;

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
    ordinary: Option<ordinary::Step>,
    #[command(flatten)]
    datapath: datapath::Flags,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let address = (Ipv6Addr::UNSPECIFIED, args.port).into();
    let builder = args.datapath.builder(address);
    if args.echo {
        return block_on(echo::serve(builder, address));
    }
    quicpath_app::raise_open_file_limit()?;
    if let Some(step) = args.ordinary {
        let tls = ordinary::tls(&args.cert, &args.key)?;
        return ordinary::run(step, tls, address, builder, args.workers);
    }
    let service = Service::new(quicpath_app::Settings {
        root: args.root,
        identity: Some((args.cert, args.key)),
        perf: true,
        ..Default::default()
    })?;
    let (cpus, (ended, ends)) = (allowed_cpus()?, mpsc::channel());
    let port = if args.workers > 1 {
        Port::Shared
    } else {
        Port::Exclusive
    };
    for worker in 0..args.workers {
        let socket = socket(address, port)?;
        let (service, ended, cpu) = (service.clone(), ended.clone(), cpus[worker % cpus.len()]);
        thread::spawn(move || {
            ended.send(block_on(serve(
                socket,
                args.batching,
                args.tuned,
                service,
                cpu,
            )))
        });
    }
    let tuned = if args.tuned { "-tuned" } else { "" };
    println!(
        "ready backend=quinn-{}{tuned} workers={}",
        args.batching, args.workers
    );
    ends.recv()?
}

fn block_on(work: impl Future<Output = Result<()>>) -> Result<()> {
    let cpus = allowed_cpus()?;
    (tokio::runtime::Builder::new_current_thread().enable_all())
        .on_thread_start(move || _ = pin_to(&cpus))
        .build_local(Default::default())?
        .block_on(work)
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

async fn serve(
    socket: UdpSocket,
    batching: Batching,
    tuned: bool,
    service: Service,
    cpu: usize,
) -> Result<()> {
    pin_to(&[cpu])?;
    let mut config = service.config();
    if tuned {
        tune(&mut config);
    }
    let endpoint = Endpoint::new_with_abstract_socket(
        EndpointConfig::default(),
        Some(config),
        batching.wrap(socket)?,
        Arc::new(TokioRuntime),
    )?;
    service.serve(endpoint, Arc::default(), pending).await;
    Ok(())
}
