//! The `quicpath` command.

mod control;
mod http3;
mod serve;
mod site;
mod stats;
mod tls;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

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
    Serve(serve::Args),
    /// Show the counters of a running server
    Stats(stats::Args),
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    start_logging(cli.verbose);
    let result = match cli.command {
        Command::Serve(args) => serve::run(args),
        Command::Stats(args) => stats::run(&args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn start_logging(verbose: bool) {
    // Any peer can make the protocol libraries warn, and so could fill the disk.
    let targets = Targets::new()
        .with_default(if verbose { Level::WARN } else { Level::ERROR })
        .with_target("quicpath", if verbose { Level::DEBUG } else { Level::INFO });
    let lines = fmt::layer().with_writer(std::io::stderr).with_target(false);
    tracing_subscriber::registry()
        .with(lines)
        .with(targets)
        .init();
}
