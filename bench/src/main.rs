//! Paired benchmarks of quicpath against UDP sockets and other QUIC stacks: a lab on top of
//! `quicpath_app::measure`.
//!
//! A `job` takes a scenario of the `catalog` through its cases. Each contender is a `side`: a
//! `server` and a `client`, joined by a `path` on the `testbed`. Their `results` become a `report`.

mod catalog;
mod client;
mod job;
mod path;
mod probes;
mod report;
mod results;
mod server;
mod side;
mod testbed;

use std::{
    collections::BTreeSet,
    env, fs,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand};
use indicatif::{ProgressBar, ProgressStyle};

use catalog::{CATALOG, Probe};
use job::Job;
use results::Results;
use testbed::Testbed;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const METHOD: &str = "\
--list says what each scenario and contender is. `cargo xtask bench instructions --help` is for \
zero-copy mode, which is counted on emulated NICs.

It needs two cores and an otherwise idle machine. The default scenarios take about 15 minutes, and \
`all` 45 or more. The client is stock quinn with AES-128-GCM and X25519. A contender runs for about \
0.1 s, just before or after the baseline, when every connection is up and warm. Every response must \
have its size, and each run's bytes must show on the server's interface. A contender that fails is \
named in the report and makes the exit status 1, and the others go on.

On two hosts, build the same commit on both, and use a test network: the server's host answers anyone \
on its two ports, and the baseline's packets pass through a contender's XDP program. The peers listen \
on IPv4 only.";

/// Compares quicpath with stock quinn and other servers, and writes JSON and a report with plots
#[derive(Parser)]
#[command(name = "cargo xtask bench", bin_name = "cargo xtask bench", after_help = METHOD)]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
struct Cli {
    /// Say what each scenario and contender is
    #[arg(long)]
    list: bool,

    #[command(flatten)]
    choice: job::Choice,

    /// The folder for results.json with every sample, report.md and the plots [default: bench in cargo's target folder]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,

    /// Measure nothing, and report these results.json files; later ones replace earlier scenarios
    #[arg(long, value_name = "FILE", num_args = 1..)]
    from: Vec<PathBuf>,

    /// Also replace the table under "## Speed" in this page with the summary
    #[arg(long, value_name = "FILE")]
    readme: Option<PathBuf>,

    /// Only build what the scenarios need, and print the command of the server's half
    #[arg(long)]
    prepare: bool,

    /// Print what xtask must provide, one word on each line.
    #[arg(long, hide = true)]
    needs: bool,

    #[command(flatten)]
    testbed: Testbed,

    #[command(subcommand)]
    half: Option<Half>,
}

#[derive(Subcommand)]
enum Half {
    #[command(hide = true)]
    ServerHalf,
}

fn main() -> ExitCode {
    match run(&Cli::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(cli: &Cli) -> Result<()> {
    quicpath_app::raise_open_file_limit()?;
    match cli {
        Cli { half: Some(_), .. } => server::run()?,
        Cli { needs: true, .. } => {
            for need in needs(cli)? {
                println!("{need}");
            }
        }
        Cli { list: true, .. } => list(),
        Cli { prepare: true, .. } => println!("{} server-half", env::current_exe()?.display()),
        _ if cli.from.is_empty() => measure(cli)?,
        _ => publish(cli, &Results::merge(&cli.from)?)?,
    }
    Ok(())
}

fn needs(cli: &Cli) -> Result<BTreeSet<&'static str>> {
    let (mut needs, in_lab) = (BTreeSet::new(), cli.testbed.remote.is_none());
    if cli.list || !cli.from.is_empty() {
        return Ok(needs);
    }
    let jobs = cli.choice.jobs(&cli.testbed, cli.testbed.cpus.len())?;
    for case in jobs.iter().flat_map(|job| &job.cases).filter(|_| in_lab) {
        let servers = case.contenders.iter().chain([&case.baseline]);
        needs.extend(servers.filter(|it| it.is_peer()).map(|it| it.program()));
        needs.extend((case.probe == Probe::Profile).then_some("perf"));
        needs.extend((case.probe == Probe::Counts).then_some("valgrind"));
    }
    if cli.testbed.client_iface().is_some() && !cli.prepare {
        needs.insert("root");
    }
    Ok(needs)
}

fn measure(cli: &Cli) -> Result<()> {
    let (testbed, file) = (&cli.testbed, out_folder(cli)?.join("results.json"));
    let mut results = Results {
        machine: testbed.machine()?,
        is_smoke: cli.choice.smoke,
        flags: testbed.flags.clone(),
        sections: Vec::new(),
    };
    let jobs = cli.choice.jobs(testbed, results.machine.cores)?;
    let style = ProgressStyle::with_template("{msg:44} {wide_bar} {pos}/{len} {elapsed}")?;
    let progress = ProgressBar::new(jobs.iter().map(Job::length).sum()).with_style(style);
    let mut failures = 0;
    for job in &jobs {
        results.add(job.run(&progress, &mut failures)?);
        // An interrupted run keeps the scenarios that it finished.
        results.save(&file)?;
        if progress.is_hidden() {
            let seconds = progress.elapsed().as_secs();
            eprintln!("{} is done after {seconds} s", job.scenario.name);
        }
    }
    progress.finish_and_clear();
    publish(cli, &results)?;
    ensure!(
        failures == 0,
        "{failures} of the measurements failed, as the report says"
    );
    Ok(())
}

fn publish(cli: &Cli, results: &Results) -> Result<()> {
    let page = out_folder(cli)?.join("report.md");
    let text = report::write(results, &page)?;
    if let Some(readme) = &cli.readme {
        report::replace_summary(results, readme)?;
    }
    print!("{text}");
    eprintln!("\nThe report with its plots is {}", page.display());
    Ok(())
}

fn out_folder(cli: &Cli) -> Result<PathBuf> {
    let program = env::current_exe()?;
    let target = program.ancestors().nth(2).unwrap_or(Path::new("."));
    let folder = cli.out.clone().unwrap_or(target.join("bench"));
    fs::create_dir_all(&folder)
        .with_context(|| format!("cannot make {folder:?}; choose another with --out"))?;
    Ok(folder)
}

fn list() {
    let line = |name: &str, about: &str| println!("  {name:<18}{about}");
    println!("Scenarios:");
    for scenario in &CATALOG.scenarios {
        line(&scenario.name, &scenario.about);
    }
    line(job::ALL, "Every scenario");
    println!("Contenders:");
    for contender in &CATALOG.contenders {
        line(&contender.name, &contender.about);
    }
}
