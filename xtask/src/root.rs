//! Raises privilege for one program, never for the build.

use std::{env, ffi::OsStr, path::Path, process::Command};

use anyhow::Result;
use rustix::process::{getegid, geteuid};

use crate::{cargo, command::replace_with};

const CAPABILITIES: &str = "+bpf,+net_admin,+net_raw,+ipc_lock,+net_bind_service";

pub(crate) fn is_root() -> bool {
    geteuid().is_root()
}

/// Debian keeps `ip`, `ethtool` and `bpftool` in folders that a user's path lacks.
pub(crate) fn search_path() -> String {
    format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap_or_default())
}

/// As with `env`, the program may come after a `NAME=value`.
pub(crate) fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(if is_root() { "env" } else { "sudo" });
    command.args((!is_root()).then_some("env"));
    command.arg(format!("PATH={}", search_path()));
    // sudo would drop them.
    for (name, value) in env::vars_os() {
        let (name, value) = (name.to_string_lossy(), value.to_string_lossy());
        if name == "SSLKEYLOGFILE" || name.starts_with("QUICPATH_TEST_") {
            command.arg(format!("{name}={value}"));
        }
    }
    command.arg(program);
    command
}

/// In a network namespace of its own. A server on a wildcard attaches XDP to the NICs that it finds,
/// so a test must find none.
pub(crate) fn without_nics(program: impl AsRef<OsStr>) -> Command {
    let (mut command, script) = (command("unshare"), "ip link set lo up && exec env \"$@\"");
    command
        .args(["--net", "sh", "-c", script, "sh"])
        .arg(program);
    command
}

/// Runs as the same user, so that it can read no file that the user cannot.
pub(crate) fn with_network_capabilities(program: &Path) -> Command {
    if is_root() {
        return Command::new(program);
    }
    let mut command = command("setpriv");
    command
        .arg(format!("--reuid={}", geteuid().as_raw()))
        .arg(format!("--regid={}", getegid().as_raw()))
        .args([
            "--init-groups",
            "--inh-caps",
            CAPABILITIES,
            "--ambient-caps",
            CAPABILITIES,
        ])
        .arg(program);
    command
}

/// Starts this task again as root, for the part that uses what has been built in the folder.
pub(crate) fn go_on_with(built: &Path) -> Result<()> {
    let mut again = command(cargo::this_program()?);
    replace_with(again.args(env::args_os().skip(1)).arg("--built").arg(built))
}
