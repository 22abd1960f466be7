//! Paired benchmarks of quicpath against UDP sockets and other QUIC stacks.
//! `docs/benchmark.md` has the usage, and `docs/performance.md` the method.

mod case;
mod catalog;
mod client;
mod contender;
mod metric;
mod napi;
mod observe;
mod pairs;
mod plan;
mod report;
mod results;
mod scenario;
mod server;
mod setup;
mod side;
mod testbed;

use std::{
    collections::BTreeSet,
    env, fs,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand, ValueEnum};
use indicatif::{ProgressBar, ProgressStyle};

use contender::Contender;
use plan::Job;
use results::Results;
use scenario::Scenario;
use testbed::Testbed;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Compares quicpath with stock quinn and other servers, and writes JSON and a report with plots
#[derive(Parser)]
#[command(name = "cargo xtask bench", bin_name = "cargo xtask bench")]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
struct Cli {
    /// Name the scenarios and contenders
    #[arg(long)]
    list: bool,

    #[command(flatten)]
    plan: plan::Flags,

    /// More flags for `quicpath serve`, such as "--max-burst 16"
    #[arg(
        long,
        default_value = "",
        allow_hyphen_values = true,
        hide_default_value = true
    )]
    flags: String,

    /// The folder for results.json, report.md and the plots [default: bench in cargo's target folder]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,

    /// Measure nothing, and report these results.json files; later ones replace earlier scenarios
    #[arg(long, value_name = "FILE", num_args = 1..)]
    from: Vec<PathBuf>,

    /// Also replace the figures in this page, from its "## Figures" on, and the plots beside it
    #[arg(long, value_name = "FILE")]
    into: Option<PathBuf>,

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
    testbed: testbed::Flags,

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
        Cli { half: Some(_), .. } => return server::run(),
        Cli { needs: true, .. } => {
            for need in needs(cli)? {
                println!("{need}");
            }
        }
        Cli { list: true, .. } => list(),
        Cli { prepare: true, .. } => println!("{} server-half", env::current_exe()?.display()),
        _ if cli.from.is_empty() => measure(cli)?,
        _ => publish(cli, &merge(&cli.from)?)?,
    }
    Ok(())
}

fn needs(cli: &Cli) -> Result<BTreeSet<&'static str>> {
    let mut needs = BTreeSet::new();
    if cli.list || !cli.from.is_empty() {
        return Ok(needs);
    }
    let jobs = cli.plan.jobs(&Testbed::new(&cli.testbed, "")?, 1)?;
    let in_lab = cli.testbed.remote.is_none();
    if in_lab {
        let cases = jobs.iter().flat_map(|job| &job.cases);
        let contenders = cases.flat_map(|case| case.contenders.iter().chain([&case.baseline]));
        needs.extend(contenders.filter_map(|contender| contender.peer()));
        needs.extend(
            jobs.iter()
                .any(|job| job.scenario == Scenario::Breakdown)
                .then_some("perf"),
        );
    }
    needs
        .extend(((in_lab || cli.testbed.client_iface.is_some()) && !cli.prepare).then_some("root"));
    Ok(needs)
}

fn measure(cli: &Cli) -> Result<()> {
    let (testbed, file) = (
        Testbed::new(&cli.testbed, &cli.flags)?,
        out_folder(cli)?.join("results.json"),
    );
    let mut results = Results {
        machine: testbed.machine()?,
        is_smoke: cli.plan.smoke,
        flags: cli.flags.clone(),
        sections: Vec::new(),
    };
    let jobs = cli.plan.jobs(&testbed, results.machine.cores)?;
    let style = ProgressStyle::with_template("{msg:44} {wide_bar} {pos}/{len} {elapsed}")?;
    let (progress, mut failures) = (
        ProgressBar::new(jobs.iter().map(Job::length).sum()).with_style(style),
        0,
    );
    for job in &jobs {
        results.add(job.run(&testbed, &progress, &mut failures)?);
        // An interrupted run keeps the scenarios that it finished.
        results.save(&file)?;
        if progress.is_hidden() {
            eprintln!(
                "{} is done after {} s",
                job.scenario,
                progress.elapsed().as_secs()
            );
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

fn merge(files: &[PathBuf]) -> Result<Results> {
    let mut all = files.iter().map(|file| Results::load(file));
    let first = all.next().context("no results were named")??;
    all.try_fold(first, |mut merged, next| {
        let next = next?;
        ensure!(
            (&next.machine, next.is_smoke, &next.flags)
                == (&merged.machine, merged.is_smoke, &merged.flags),
            "these results are from different machines or settings; report them apart"
        );
        for section in next.sections {
            merged.add(section);
        }
        Ok(merged)
    })
}

fn publish(cli: &Cli, results: &Results) -> Result<()> {
    let (report, page) = (
        report::Report::of(results)?,
        out_folder(cli)?.join("report.md"),
    );
    report.write(&page, "# quicpath benchmark\n\n")?;
    if let Some(page) = &cli.into {
        report.replace_figures(page)?;
    }
    if let Some(readme) = &cli.readme {
        report.replace_summary(readme)?;
    }
    print!("{}", report.without_plots());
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
    fn describe<T: ValueEnum>(title: &str) {
        println!("{title}:");
        for value in T::value_variants().iter().filter_map(T::to_possible_value) {
            println!(
                "  {:<15}{}",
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
