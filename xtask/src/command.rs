//! Runs other programs, with their output on ours.

use std::{os::unix::process::CommandExt, path::Path, process::Command};

use anyhow::{Context, Result, ensure};

pub(crate) const WORKSPACE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// Becomes the command, so that signals and the exit status are its own.
pub(crate) fn replace_with(command: &mut Command) -> Result<()> {
    Err(command.exec()).with_context(|| format!("cannot run {:?}", command.get_program()))
}

pub(crate) fn complete(command: &mut Command) -> Result<()> {
    let status = command
        .status()
        .with_context(|| format!("cannot run {:?}", command.get_program()))?;
    let first = command.get_args().next().unwrap_or_default();
    ensure!(
        status.success(),
        "{} {} failed",
        command.get_program().display(),
        first.display()
    );
    Ok(())
}

/// Runs a line of shell in a folder of the workspace.
pub(crate) fn shell(folder: &str, line: &str) -> Result<()> {
    let mut shell = Command::new("sh");
    shell.args(["-ec", line]);
    complete(shell.current_dir(Path::new(WORKSPACE).join(folder))).context(line.to_owned())
}
