//! `cargo xtask fuzz`: builds `tests/fuzz` for libFuzzer, and runs its targets side by side.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command},
    time::Duration,
};

use anyhow::{Context, Result, ensure};

use crate::{
    cargo,
    command::complete,
    packages::{self, Purpose},
};

/// Overflow checks and debug assertions stay on, in the dependencies too.
const BUILD: [&str; 3] = [
    "--package=quicpath-fuzz",
    "--config=profile.dev.incremental=false",
    "--config=profile.dev.package.'*'.debug-assertions=true",
];
/// Stable Rust has these. They apply to the targets' crate, which includes the parsers' files.
const COVERAGE: [&str; 5] = [
    "-Cpasses=sancov-module",
    "-Cllvm-args=-sanitizer-coverage-level=4",
    "-Cllvm-args=-sanitizer-coverage-inline-8bit-counters",
    "-Cllvm-args=-sanitizer-coverage-pc-table",
    "-Cllvm-args=-sanitizer-coverage-trace-compares",
];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How long each target runs
    #[arg(long, default_value = "10m", value_parser = humantime::parse_duration)]
    time: Duration,

    /// The name of a file in tests/fuzz/src/targets [default: all of them]
    target: Option<String>,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let known = targets()?;
    let is_chosen = |name: &&String| args.target.as_ref().is_none_or(|target| target == *name);
    let chosen: Vec<_> = known.iter().filter(is_chosen).collect();
    ensure!(!chosen.is_empty(), "choose among {}", known.join(", "));
    packages::ensure(&[Purpose::Build, Purpose::Fuzz])?;
    let mut build = cargo::command("rustc");
    build.arg("--target-dir").arg(output_folder()?);
    complete(build.args(BUILD).arg("--").args(COVERAGE))?;

    let runs = chosen.iter().map(|target| start(target, args.time));
    let runs = runs.collect::<Result<Vec<_>>>()?;
    let mut all_passed = true;
    println!("{:<12}{:>14}{:>8}", "target", "executions", "edges");
    for (target, (mut fuzzer, log)) in chosen.into_iter().zip(runs) {
        let passed = fuzzer.wait()?.success();
        let report = String::from_utf8_lossy(&fs::read(&log)?).into_owned();
        let last = |label| report.rsplit_once(label)?.1.split_whitespace().next();
        let [executions, edges] = ["number_of_executed_units:", " cov:"].map(last);
        let (executions, edges) = (executions.unwrap_or("?"), edges.unwrap_or("?"));
        if passed {
            println!("{target:<12}{executions:>14}{edges:>8}");
        } else {
            println!("{target:<12}failed: see {}", log.display());
        }
        all_passed &= passed;
    }
    ensure!(all_passed, "a target failed; its input is beside its log");
    Ok(())
}

/// Returns the fuzzer and its log. A target's corpus stays for its next run.
fn start(target: &str, time: Duration) -> Result<(Child, PathBuf)> {
    let folder = output_folder()?.join("runs").join(target);
    fs::create_dir_all(folder.join("corpus"))?;
    let log = folder.join("log");
    let fuzzer = Command::new("nice")
        .args(["-n", "19"])
        .arg(output_folder()?.join("debug/quicpath-fuzz"))
        // Zero would mean for ever.
        .arg(format!("-max_total_time={}", time.as_secs().max(1)))
        .arg(format!("-dict={}", sources().join("words.dict").display()))
        .args([
            "-max_len=2048",
            "-timeout=60",
            "-print_final_stats=1",
            "corpus",
        ])
        .env("QUICPATH_FUZZ_TARGET", target)
        .current_dir(folder)
        .stderr(File::create(&log)?)
        .spawn()
        .context("cannot start the fuzzer")?;
    Ok((fuzzer, log))
}

fn targets() -> Result<Vec<String>> {
    let files = fs::read_dir(sources().join("src/targets"))?.flatten();
    let names = files.filter_map(|file| Some(file.path().file_stem()?.to_str()?.to_owned()));
    let mut names = Vec::from_iter(names.filter(|name| name != "mod"));
    names.sort();
    Ok(names)
}

fn sources() -> PathBuf {
    Path::new(cargo::WORKSPACE).join("tests/fuzz")
}

fn output_folder() -> Result<PathBuf> {
    Ok(cargo::target_folder()?.join("fuzz"))
}
