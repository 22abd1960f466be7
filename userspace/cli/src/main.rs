//! The `quicpath` command.

mod appliance;
mod backend_flags;
mod control;
mod dial;
mod doctor;
mod get;
mod output;
mod perf;
mod serve;
mod serve_flags;
mod stats;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Context;
use clap::{Parser, Subcommand};
use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

/// quinn allocates for every received batch and every stream.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// HTTP/3 on a datapath that is faster than a UDP socket
#[derive(Parser)]
#[command(name = "quicpath", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// Also log why single connections, requests and sends fail
    #[arg(long, short, global = true)]
    verbose: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Serve files over HTTP/3
    Serve(serve_flags::Args),
    /// Download a URL over HTTP/3
    Get(get::Args),
    /// Measure a server that speaks the QUIC perf protocol
    Perf(perf::Args),
    /// Show the counters of a running server
    Stats(stats::Args),
    /// Show what this host offers and how to mend what it lacks; changes nothing
    Doctor(doctor::Args),
}

fn main() -> ExitCode {
    let status = match Cli::try_parse().map(run) {
        Ok(Ok(())) => 0,
        Ok(Err(error)) => {
            eprintln!("error: {error:#}");
            1
        }
        Err(usage) => {
            let _ = usage.print();
            usage.exit_code() as u8
        }
    };
    // Not from the parsed flags, since a mistake in another must end the same way.
    if std::env::args_os().any(|word| word == "--appliance") {
        appliance::power_off();
    }
    status.into()
}

fn run(cli: Cli) -> anyhow::Result<()> {
    start_logging(cli.verbose);
    match cli.command {
        Command::Serve(args) => block_on(serve::run(args)),
        Command::Get(args) => block_on(get::run(&args)),
        Command::Perf(args) => perf::run(&args),
        Command::Stats(args) => stats::run(&args),
        Command::Doctor(args) => doctor::run(&args),
    }
}

fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .context("cannot start a tokio runtime")?;
    let result = runtime.block_on(work);
    // A write to a stalled pipe must not hold up the exit.
    runtime.shutdown_background();
    result
}

/// Unlike `print!`, this does not panic when the reader has gone, as `head` does.
fn print(text: &str) -> anyhow::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

fn start_logging(verbose: bool) {
    // Any peer can make the protocol libraries warn, and so could fill the disk.
    let targets = Targets::new()
        .with_default(if verbose { Level::WARN } else { Level::ERROR })
        .with_target("quicpath", if verbose { Level::DEBUG } else { Level::INFO });
    let lines = fmt::layer().with_writer(io::stderr).with_target(false);
    tracing_subscriber::registry()
        .with(lines)
        .with(targets)
        .init();
}
