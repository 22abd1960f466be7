//! `cargo xtask bench`: provides what the benchmark says it needs, and runs it.

use std::{
    ffi::OsString,
    fs,
    process::{Command, Stdio},
};

use anyhow::{Result, ensure};

use crate::{
    cargo,
    packages::{self, Purpose},
    peers, replace_with, root,
};

pub(crate) fn run(args: &[OsString]) -> Result<()> {
    let has = |flags: &[&str]| flags.iter().any(|flag| args.iter().any(|arg| arg == flag));
    packages::ensure(&[Purpose::Build])?;
    let (quick, asks_for_help) = (has(&["--smoke"]), has(&["--help", "-h", "--list"]));
    let programs = ["quicpath-bench", "quicpath", "baseline"];
    let bench =
        cargo::build(&programs[..if asks_for_help { 1 } else { 3 }], quick)?.join(programs[0]);
    if asks_for_help {
        return replace_with(Command::new(bench).args(args));
    }

    let needs = Command::new(&bench)
        .arg("--needs")
        .args(args)
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(needs.status.success(), "the benchmark did not start");
    let (target, mut command) = (cargo::target_folder()?, Command::new(&bench));
    packages::ensure(&[Purpose::Lab])?;
    for need in String::from_utf8(needs.stdout)?.lines() {
        match need {
            "root" => command = root::command(&bench),
            "perf" => packages::ensure(&[Purpose::Profile])?,
            "valgrind" => packages::ensure(&[Purpose::Valgrind])?,
            peer => peers::install(peer, quick, &target.join("peers"))?,
        }
    }
    // As the user, who can then remove what root writes there.
    fs::create_dir_all(target.join("bench/plots"))?;
    replace_with(command.args(args))
}
