//! `cargo xtask test`, `soak` and `slow`.

use std::{env, ffi::OsString, fs, process::Command, thread, time::Instant};

use anyhow::{Context, Result, ensure};

use crate::{
    cargo,
    command::{complete, replace_with},
    debian,
    packages::{self, Purpose},
    root,
};

/// The suite's tests mostly wait, so this many more of them run at once than there are CPUs.
const EXTRA_THREADS: usize = 2;

/// The tasks of `cargo xtask slow`. Every benchmark runs for a moment, and no figure is checked.
const SLOW: [&str; 13] = [
    "lint --all",
    "test --test suite -- --ignored --skip guest::",
    "interop",
    "interop --engine quinn --backend xdp",
    "examples",
    "ports",
    "soak --time 10s --engine quinn",
    "fuzz --time 10s",
    "memcheck",
    "install-test",
    "bench all --smoke",
    "bench instructions --smoke --rounds 1 --nics igb --servers quinn,zero-copy",
    "vm",
];

pub(crate) fn run(args: &[OsString]) -> Result<()> {
    packages::ensure(&[Purpose::Build, Purpose::Lab, Purpose::Test])?;
    // Installing its package would start a Prometheus server.
    let prometheus = cargo::target_folder()?.join("prometheus");
    debian::unpack("bookworm", &["prometheus"], false, &prometheus)?;
    // Not this program's own file, which cargo replaces when it builds the workspace.
    let runner = tempfile::tempdir_in(cargo::this_program()?.parent().context("no folder")?)?;
    let runner = runner.path().join("xtask");
    fs::copy(cargo::this_program()?, &runner)?;
    let runner = format!("target.'cfg(all())'.runner = [{runner:?}, 'as-root']");
    complete(cargo::command("build").arg("--all-targets"))?;
    let flags = ["--no-fail-fast", "--config", &runner];
    complete(cargo::command("test").args(flags).args(args))
}

/// Becomes a test program, whose file is the first argument.
pub(crate) fn as_root(args: &[OsString]) -> Result<()> {
    let program = args.first().context("no program was given")?;
    let mut threads = thread::available_parallelism()?.get();
    if program.to_string_lossy().contains("/deps/suite-") {
        threads += EXTRA_THREADS;
    }
    let threads = env::var("RUST_TEST_THREADS").unwrap_or(threads.to_string());
    replace_with(root::without_nics(format!("RUST_TEST_THREADS={threads}")).args(args))
}

pub(crate) fn soak(args: &[OsString]) -> Result<()> {
    packages::ensure(&[Purpose::Build, Purpose::Lab, Purpose::Test])?;
    let folder = cargo::build(&["quicpath-soak", "quicpath"], cargo::is_quick())?;
    replace_with(root::command(folder.join("quicpath-soak")).args(args))
}

/// Goes on after a failure, since a second run would take as long again.
pub(crate) fn slow() -> Result<()> {
    let (mut report, mut all_passed) = (String::new(), true);
    for task in SLOW {
        println!("\n$ cargo xtask {task}");
        let (start, mut xtask) = (Instant::now(), Command::new(cargo::this_program()?));
        let passed = complete(xtask.args(task.split(' ')).env(cargo::QUICK, "1")).is_ok();
        let verdict = if passed { "ok" } else { "FAILED" };
        let seconds = start.elapsed().as_secs();
        report += &format!("{verdict:<7}{seconds:>5} s  cargo xtask {task}\n");
        all_passed &= passed;
    }
    print!("\n{report}");
    ensure!(all_passed, "a check failed; its line above repeats it");
    Ok(())
}
