//! Calls cargo on this workspace, as the user.

use std::{
    env,
    path::PathBuf,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

pub(crate) const WORKSPACE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

pub(crate) fn command(subcommand: &str) -> Command {
    let mut command = anywhere(subcommand);
    command.current_dir(WORKSPACE).arg("--locked");
    command
}

/// For a project other than this one.
pub(crate) fn anywhere(subcommand: &str) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    // `cargo run` describes xtask in these. Build scripts that watch them would run again.
    for (name, _) in env::vars_os() {
        let describes_xtask =
            |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
        if name.to_str().is_some_and(describes_xtask) {
            command.env_remove(name);
        }
    }
    command.arg(subcommand);
    command
}

/// For a user's project. Nothing is optimised, and any profile is overridden, so that all share one build.
pub(crate) fn outside(subcommand: &str) -> Result<Command> {
    let mut command = anywhere(subcommand);
    command
        .env("CARGO_TARGET_DIR", outside_target()?)
        .env("AWS_LC_SYS_NO_JITTER_ENTROPY", "1");
    for setting in [
        "opt-level=0",
        "debug=false",
        "incremental=false",
        "package.'*'.debug-assertions=false",
    ] {
        command.args(["--config", &format!("profile.dev.{setting}")]);
    }
    Ok(command)
}

pub(crate) fn outside_target() -> Result<PathBuf> {
    Ok(target_folder()?.join("install"))
}

/// Builds these programs, and returns their folder, wherever the target folder is.
///
/// `quick` builds what the tests do, which takes no time after them.
pub(crate) fn build(programs: &[&str], quick: bool) -> Result<PathBuf> {
    let bins = programs.iter().flat_map(|&name| ["--bin", name]);
    let flags = if quick {
        vec!["--all-targets"]
    } else {
        bins.chain(["--release"]).collect()
    };
    let is_wanted = |path: &PathBuf| programs.iter().any(|name| path.ends_with(name));
    (executables(&flags)?.into_iter().find(is_wanted))
        .and_then(|path| Some(path.parent()?.into()))
        .with_context(|| format!("cargo did not say where {programs:?} are"))
}

/// The program of `tests/suite`.
pub(crate) fn build_suite() -> Result<PathBuf> {
    let is_suite = |path: &PathBuf| {
        path.file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(b"suite-"))
    };
    (executables(&["--all-targets"])?.into_iter().find(is_suite))
        .context("cargo did not say where the suite is")
}

fn executables(flags: &[&str]) -> Result<Vec<PathBuf>> {
    let output = (command("build").args(flags))
        .arg("--message-format=json-render-diagnostics")
        .stderr(Stdio::inherit())
        .output()
        .context("cannot run cargo")?;
    ensure!(output.status.success(), "the build failed");
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    Ok(messages
        .filter_map(|message| Some(message.ok()?["executable"].as_str()?.into()))
        .collect())
}

/// This program's file. A build may have replaced it, and the kernel then calls it deleted.
pub(crate) fn this_program() -> Result<PathBuf> {
    Ok(env::current_exe()?.with_file_name("xtask"))
}

/// The folder that holds each profile's.
pub(crate) fn target_folder() -> Result<PathBuf> {
    Ok(this_program()?
        .ancestors()
        .nth(2)
        .context("no target folder")?
        .into())
}
