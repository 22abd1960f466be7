//! `quicpath trial`: does quicpath beat stock quinn on this host, and with which flags?
//!
//! `server/` runs on the host under test, and starts stock quinn and one mode at a time, each as a
//! process. `client/` tells it what to start, drives the loads and checks what comes back. The two
//! speak `control` over TCP. `report/` turns the samples into a table and a verdict. `lab` puts both
//! sides on one machine.

mod client;
mod control;
mod exchange;
mod lab;
mod mode;
mod report;
mod server;
mod socket;
mod token;

use anyhow::Result;

/// For TCP. The servers under test take this UDP port and the next two.
const DEFAULT_PORT: u16 = 4440;

#[derive(clap::Args)]
#[command(
    args_conflicts_with_subcommands = true,
    after_help = "Without a command, both sides run on this machine, in a private lab that touches none of its interfaces."
)]
pub(crate) struct Args {
    #[command(subcommand)]
    side: Option<Side>,

    #[command(flatten)]
    lab: lab::Args,
}

#[derive(clap::Subcommand)]
enum Side {
    /// On the host under test: wait for one second host, and offer it stock quinn and each mode
    Serve(server::Args),
    /// On the second host: drive the loads, and print the result
    Drive(client::Args),
    /// One of the servers that `serve` starts
    #[command(hide = true)]
    Contender,
}

pub(crate) fn run(args: Args) -> Result<()> {
    // Each connection has a socket. If the limit stays too low, opening one says so.
    let _ = quicpath_app::raise_open_file_limit();
    match args.side {
        None => lab::run(&args.lab),
        Some(Side::Serve(args)) => server::run(&args),
        Some(Side::Drive(args)) => client::run(&args),
        Some(Side::Contender) => crate::block_on(server::contender::run()),
    }
}
