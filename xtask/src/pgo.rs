//! `cargo xtask pgo`: builds the server with profile-guided optimisation, and stock quinn in the same
//! way. Both are trained on the benchmark's loads.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result};
use quicpath_lab::output;

use crate::{
    cargo,
    command::complete,
    packages::{self, Purpose},
    peers::replace,
    root,
};

const PROGRAMS: [&str; 2] = ["quicpath", "baseline"];
/// The arguments of each run of the benchmark.
const TRAINING: [&str; 2] = [
    "rpc echo fan-out download upload handshakes --contenders xdp,uring,xdp-quinn --profile wire --pairs 2",
    "concurrency --row 64 --contenders xdp --pairs 2",
];

pub(crate) fn run() -> Result<()> {
    packages::ensure(&[Purpose::Build, Purpose::Lab])?;
    let (merger, folder) = (find_merger()?, cargo::target_folder()?.join("pgo"));
    let release = cargo::build(&["quicpath-bench"], false)?;
    let (raw, merged) = (tempfile::tempdir()?, folder.join("merged.profdata"));

    // The benchmark kills its servers, so their counters must be in a mapped file all along.
    // Such a file cannot have the values of calls and sizes, so `build` turns those off.
    let counting = build(
        &folder,
        "-Cprofile-generate\x1f-Cllvm-args=-runtime-counter-relocation",
    )?;
    let bench = counting.join("quicpath-bench");
    replace(&release.join("quicpath-bench"), &bench)?;
    for words in TRAINING {
        let mut training = root::command("env");
        training
            .arg(format!(
                "LLVM_PROFILE_FILE={}/%p%c.profraw",
                raw.path().display()
            ))
            .arg(&bench)
            .args(words.split(' '))
            .arg("--out")
            .arg(raw.path().join("report"));
        fs::create_dir_all(raw.path().join("report/plots"))?;
        complete(training.stdout(Stdio::null()))?;
        fs::remove_dir_all(raw.path().join("report"))?;
    }
    complete(
        Command::new(merger)
            .args(["merge", "--output"])
            .args([&merged, raw.path()]),
    )?;

    let guided = build(&folder, &format!("-Cprofile-use={}", merged.display()))?;
    for name in PROGRAMS {
        let program = release.join(format!("{name}-pgo"));
        replace(&guided.join(name), &program)?;
        println!("{}", program.display());
    }
    Ok(())
}

/// Returns the programs' folder. The flags are separated as `CARGO_ENCODED_RUSTFLAGS` wants.
fn build(folder: &Path, flags: &str) -> Result<PathBuf> {
    let host = ask_rustc("host-tuple")?;
    let mut build = cargo::command("build");
    // With a target named, the flags stay out of the build scripts.
    build
        .args(["--release", "--target", &host, "--target-dir"])
        .arg(folder)
        .args(PROGRAMS.iter().flat_map(|name| ["--bin", name]));
    let flags = format!("{flags}\x1f-Cllvm-args=-disable-vp");
    complete(build.env("CARGO_ENCODED_RUSTFLAGS", flags))?;
    Ok(folder.join(host).join("release"))
}

/// Only the compiler's own LLVM is sure to read its profiles.
fn find_merger() -> Result<PathBuf> {
    let merger = Path::new(&ask_rustc("target-libdir")?).with_file_name("bin/llvm-profdata");
    if !merger.exists() {
        complete(Command::new("rustup").args(["component", "add", "llvm-tools"]))
            .with_context(|| format!("cannot install {}", merger.display()))?;
    }
    Ok(merger)
}

fn ask_rustc(what: &str) -> Result<String> {
    let answer = output(Command::new("rustc").args(["--print", what]))?;
    Ok(answer.trim().into())
}
