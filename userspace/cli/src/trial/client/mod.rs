//! `quicpath trial drive`: the side of the second host.

mod driver;
mod host_check;
mod loads;
mod remote;
mod schedule;

use std::{net::SocketAddr, thread, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use tokio::runtime;

use super::{
    DEFAULT_PORT,
    mode::Mode,
    report::{Form, Report, Setting},
    token::Token,
};
use crate::dial;
pub(super) use loads::Load;

/// Nothing that works takes this long, even on a machine that is busy with other things.
const PATIENCE: Duration = Duration::from_secs(60);
const RUN_TIMES: [Duration; 2] = [Duration::from_millis(10), Duration::from_secs(10)];
/// Enough to keep one worker busy.
const DEFAULT_THREADS: usize = 4;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The name or address of the host under test, and its port unless that is 4440
    #[arg(value_name = "ADDR", value_parser = |text: &str| dial::parse_server(text, DEFAULT_PORT))]
    server: (String, u16),

    /// What `quicpath trial serve` printed there
    #[arg(long)]
    token: Token,

    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
pub(super) struct Options {
    /// The modes to compare with stock quinn [default: all that work there]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    modes: Vec<Mode>,

    /// The loads to drive
    #[arg(
        long,
        value_name = "LIST",
        value_delimiter = ',',
        default_value = "rpc,download,upload,latency"
    )]
    loads: Vec<Load>,

    /// The pairs of runs for each mode and load, rounded up to an even number
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = value_parser!(u16).range(2..=200))]
    pairs: u16,

    /// About how long one run takes; make it at least 20 round trips
    #[arg(long, value_name = "TIME", default_value = "100ms", value_parser = parse_run_time)]
    run_time: Duration,

    /// The client's threads [default: one for each CPU, up to 4]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=256))]
    threads: Option<u16>,

    /// Print the result as JSON, without addresses
    #[arg(long)]
    json: bool,

    /// Print the result as Markdown, without addresses
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
}

fn parse_run_time(text: &str) -> Result<Duration, &'static str> {
    let [shortest, longest] = RUN_TIMES;
    (dial::parse_time(text).ok())
        .filter(|time| (shortest..=longest).contains(time))
        .ok_or("give a time from 10ms to 10s")
}

pub(super) fn run(args: &Args) -> Result<()> {
    let (host, port) = &args.server;
    let report = drive(
        &dial::resolve(host, *port)?,
        args.token,
        &args.options,
        None,
    )?;
    args.options.print(&report)
}

/// Runs a whole trial against the first of `addresses` that answers. A lab names its own `setting`.
pub(super) fn drive(
    addresses: &[SocketAddr],
    token: Token,
    options: &Options,
    setting: Option<Setting>,
) -> Result<Report> {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let threads = (options.threads).map_or(cores.min(DEFAULT_THREADS), usize::from);
    let mut builder = match threads {
        1 => runtime::Builder::new_current_thread(),
        _ => runtime::Builder::new_multi_thread(),
    };
    let runtime = builder.worker_threads(threads).enable_all().build();
    let runtime = runtime.context("cannot start a tokio runtime")?;
    let trial = driver::run(addresses, token, options, threads.min(cores));
    let mut record = runtime.block_on(trial)?;
    record.setting = setting.unwrap_or(record.setting);
    Ok(Report::of(&record))
}

impl Options {
    /// Fails afterwards if a mode did, so that a script need not read the report.
    pub(super) fn print(&self, report: &Report) -> Result<()> {
        let form = match (self.json, self.markdown) {
            (true, _) => Form::Json,
            (_, true) => Form::Markdown,
            _ => Form::Text,
        };
        crate::print(&report.render(form)?)?;
        let failed = report.failed_modes();
        ensure!(
            failed.is_empty(),
            "{} failed the checks; do not use that on this host",
            failed.join(" and ")
        );
        ensure!(
            !report.has_broken_off(),
            "the trial broke off; mend the cause that the report names, and start both sides again"
        );
        Ok(())
    }
}
