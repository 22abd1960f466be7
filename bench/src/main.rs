//! Paired benchmarks of quicpath against stock quinn. `docs/performance.md` has the method.

mod bottleneck;
mod client;
mod contender;
mod identity;
mod meter;
mod one_by_one;
mod pairs;
mod report;
mod scenario;
mod stock;
mod syscalls;

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Context, Result};
use clap::{Parser, Subcommand, ValueEnum};
use indicatif::{ProgressBar, ProgressStyle};
use quicpath_lab::Profile;

use contender::{Contender, Stage};
use report::Report;
use scenario::Scenario;

/// The same as in `quicpath serve`, so that the allocator is no part of any ratio.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Compares quicpath with stock quinn, each on one core in a lab of its own
#[derive(Parser)]
#[command(name = "cargo xtask bench", bin_name = "cargo xtask bench")]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
struct Cli {
    /// What to measure
    #[arg(default_values = ["download", "upload", "rpc"])]
    scenarios: Vec<Scenario>,

    /// Name the scenarios and contenders
    #[arg(long)]
    list: bool,

    /// Whom to compare with the baseline, separated by commas
    #[arg(
        long,
        default_value = "quinn,xdp,uring,udp",
        value_delimiter = ',',
        value_name = "NAMES",
        hide_possible_values = true
    )]
    contenders: Vec<Contender>,

    /// Whom the ratios are to
    #[arg(
        long,
        default_value = "quinn",
        value_name = "NAME",
        hide_possible_values = true
    )]
    baseline: Contender,

    /// More flags for `quicpath serve`, such as "--max-burst 16"
    #[arg(
        long,
        default_value = "",
        allow_hyphen_values = true,
        hide_default_value = true
    )]
    flags: String,

    /// How many pairs of runs each comparison has
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u16).range(1..))]
    pairs: u16,

    /// Let 64 KB batches cross the link whole, instead of cutting them into frames
    #[arg(long)]
    veth: bool,

    /// Also write every sample to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,

    #[command(subcommand)]
    server: Option<Server>,
}

#[derive(Subcommand)]
enum Server {
    #[command(hide = true)]
    StockQuinn(stock::Args),
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    let result = runtime
        .map_err(Into::into)
        .and_then(|runtime| match &cli.server {
            Some(Server::StockQuinn(args)) => runtime.block_on(stock::serve(args)),
            None if cli.list => {
                list();
                Ok(())
            }
            None => runtime.block_on(compare(&cli)),
        });
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn compare(cli: &Cli) -> Result<()> {
    let (scenarios, contenders) = (&cli.scenarios, &cli.contenders);
    let stage = Stage::new(
        if cli.veth {
            Profile::Veth
        } else {
            Profile::Wire
        },
        cli.baseline,
        &cli.flags,
    )?;
    let progress =
        ProgressBar::new((scenarios.len() * contenders.len()) as u64 * u64::from(cli.pairs))
            .with_style(ProgressStyle::with_template("{msg:24} {wide_bar} {eta}")?);
    let mut report = Report::new(&stage);
    for &scenario in scenarios {
        for &contender in contenders {
            progress.set_message(format!("{} {}", name(&scenario), name(&contender)));
            let comparison =
                pairs::compare(&stage, scenario, contender, cli.pairs, &progress).await;
            report.add(comparison.with_context(|| progress.message())?);
        }
    }
    progress.finish_and_clear();
    print!("{report}");
    if let Some(path) = &cli.json {
        std::fs::write(path, serde_json::to_vec_pretty(&report)?)
            .with_context(|| format!("cannot write {path:?}"))?;
    }
    Ok(())
}

fn list() {
    fn describe<T: ValueEnum>(title: &str) {
        println!("{title}:");
        for value in T::value_variants().iter().filter_map(T::to_possible_value) {
            println!(
                "  {:<14}{}",
                value.get_name(),
                value.get_help().cloned().unwrap_or_default()
            );
        }
    }
    describe::<Scenario>("Scenarios");
    describe::<Contender>("Contenders");
}

fn name(value: &impl ValueEnum) -> String {
    value
        .to_possible_value()
        .map_or_else(String::new, |value| value.get_name().into())
}
