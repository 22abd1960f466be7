//! A `/run` of a test's own, for what `quicpath hold` mounts there.

use std::{ffi::OsStr, process::Command};

use quicpath_lab::{Host, Process, output};

use super::built;

/// For `setpriv`: an ordinary user with what AF_XDP needs.
pub(crate) const AS_SERVICE: [&str; 5] = [
    "--reuid=65534",
    "--regid=65534",
    "--clear-groups",
    "--inh-caps=+bpf,+net_admin,+net_raw,+ipc_lock",
    "--ambient-caps=+bpf,+net_admin,+net_raw,+ipc_lock",
];

/// A mount namespace, which goes with the process that keeps it.
pub(crate) struct Mounts(Process);

impl Mounts {
    pub(crate) fn new() -> Self {
        let script =
            "mkdir -p /run; mount -t tmpfs -o mode=755 run /run; echo ready; exec sleep 600";
        let mut unshare = Command::new("unshare");
        Self(Process::serve(unshare.args(["--mount", "sh", "-ec", script])).unwrap())
    }

    /// Like [`Host::command_with`], with these mounts.
    pub(crate) fn command(
        &self,
        host: &Host,
        setpriv: &[&str],
        program: impl AsRef<OsStr>,
    ) -> Command {
        let mut command = host.command("nsenter");
        command.arg(format!("--mount=/proc/{}/ns/mnt", self.0.id()));
        command.args(["setpriv", "--pdeathsig", "KILL"]);
        command.args(setpriv).arg(program);
        command
    }

    /// `quicpath` as root. Spaces separate the arguments.
    pub(crate) fn quicpath(&self, host: &Host, args: &str) -> Command {
        let mut command = self.command(host, &[], built("quicpath"));
        command.args(args.split_whitespace());
        command
    }

    /// Runs that to its end.
    #[track_caller]
    pub(crate) fn run(&self, host: &Host, args: &str) {
        output(&mut self.quicpath(host, args)).unwrap();
    }
}
