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
    let mut command = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    // `cargo run` describes xtask in these. Build scripts that watch them would run again.
    for (name, _) in env::vars_os() {
        let describes_xtask =
            |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
        if name.to_str().is_some_and(describes_xtask) {
            command.env_remove(name);
        }
    }
    command
        .current_dir(WORKSPACE)
        .args([subcommand, "--locked"]);
    command
}

/// Returns the program's path, wherever the target folder is.
pub(crate) fn build_release(program: &str) -> Result<PathBuf> {
    let output = command("build")
        .args([
            "--release",
            "--message-format=json-render-diagnostics",
            "--bin",
            program,
        ])
        .stderr(Stdio::inherit())
        .output()
        .context("cannot run cargo")?;
    ensure!(output.status.success(), "{program} did not build");
    (serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>())
        .find_map(|message| Some(message.ok()?["executable"].as_str()?.into()))
        .with_context(|| format!("cargo did not say where {program} is"))
}
