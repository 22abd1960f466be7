//! Calls cargo on this workspace, as the user.

use std::{
    env,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

pub(crate) use crate::command::WORKSPACE;

/// CI sets this variable, to save itself the minutes of an optimised build.
pub(crate) const QUICK: &str = "QUICPATH_UNOPTIMISED";
/// For programs that only have to work.
pub(crate) const UNOPTIMISED: [&str; 4] = [
    "--config=profile.dev.opt-level=0",
    "--config=profile.dev.debug=false",
    "--config=profile.dev.incremental=false",
    "--config=profile.dev.package.'*'.debug-assertions=false",
];

pub(crate) fn is_quick() -> bool {
    env::var_os(QUICK).is_some()
}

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
        .env("AWS_LC_SYS_NO_JITTER_ENTROPY", "1")
        .args(UNOPTIMISED);
    Ok(command)
}

/// Builds a package of the workspace in the same way, with no features but those that it asks for.
pub(crate) fn build_alone(package: &str) -> Result<Command> {
    let mut command = outside("build")?;
    command
        .current_dir(WORKSPACE)
        .args(["--locked", "--package", package]);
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
    let is_wanted =
        |it: &Value| it["profile"]["test"] == false && it["target"]["name"] == programs[0];
    (executable(&flags, is_wanted)?)
        .and_then(|path| Some(path.parent()?.into()))
        .with_context(|| format!("cargo did not say where {programs:?} are"))
}

pub(crate) fn build_server() -> Result<PathBuf> {
    Ok(build(&["quicpath"], is_quick())?.join("quicpath"))
}

/// The program with the tests of a library, or of `suite`.
pub(crate) fn build_tests(name: &str) -> Result<PathBuf> {
    let is_wanted = |it: &Value| {
        let target = &it["target"];
        it["profile"]["test"] == true && target["name"] == name && target["kind"][0] != "bin"
    };
    executable(&["--all-targets"], is_wanted)?
        .with_context(|| format!("cargo did not say where the tests of {name} are"))
}

/// Builds, and picks a program by cargo's message about it.
fn executable(flags: &[&str], is_wanted: impl Fn(&Value) -> bool) -> Result<Option<PathBuf>> {
    let output = (command("build").args(flags))
        .arg("--message-format=json-render-diagnostics")
        .stderr(Stdio::inherit())
        .output()
        .context("cannot run cargo")?;
    ensure!(output.status.success(), "the build failed");
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    Ok((messages.flatten().filter(is_wanted))
        .find_map(|it| Some(it["executable"].as_str()?.into())))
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

/// A test that was renamed would otherwise leave a run without a word.
pub(crate) fn expect_tests<'a>(
    program: &Path,
    words: impl IntoIterator<Item = &'a str>,
) -> Result<()> {
    let names = quicpath_lab::output(Command::new(program).arg("--list"))?;
    for filter in words.into_iter().filter(|word| !word.starts_with("--")) {
        ensure!(
            names.contains(filter),
            "no test's name has {filter}; update the list in xtask"
        );
    }
    Ok(())
}
