//! Starts a contender's server, with a certificate and files of its own.

use std::{
    env,
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use quicpath_bench::allowed_cpus;
use quicpath_lab::{Process, output};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tempfile::TempDir;

use super::{Meters, accounts, syscalls::Syscalls};
use crate::{
    contender::{Contender, IFACE, Program},
    napi,
    setup::Protocol,
};

/// The certificate is for every name below this.
pub(crate) const SERVER_DOMAIN: &str = "bench.test";

#[derive(Serialize, Deserialize)]
pub(crate) struct Launch {
    pub(crate) contender: Contender,
    pub(crate) protocol: Protocol,
    pub(crate) iface: String,
    pub(crate) port: u16,
    pub(crate) workers: usize,
    /// More for `quicpath serve`.
    pub(crate) flags: String,
    pub(crate) file_sizes: Vec<u64>,
    pub(crate) counts_syscalls: bool,
    /// Only in the `hosts` lab: a real host's threads are not ours to move.
    pub(crate) pins_napi_threads: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Ready {
    /// The server's own, with the mode that the kernel confirmed.
    pub(crate) line: String,
    pub(crate) certificate: Vec<u8>,
}

pub(super) struct Running {
    pub(super) launch: Launch,
    /// The server's, and those that it started.
    pub(super) processes: Vec<u32>,
    /// Whose time is the server's: those processes, and any NAPI threads that receive for them.
    pub(super) billed: Vec<u32>,
    process: Process,
    syscalls: Option<Syscalls>,
    certificate: Vec<u8>,
    _folder: TempDir,
}

impl Launch {
    pub(super) fn start(self) -> Result<Running> {
        let folder = tempfile::tempdir()?;
        let [cert, key, root] =
            ["cert.pem", "key.pem", "root"].map(|name| folder.path().join(name));
        let made = rcgen::generate_simple_self_signed([format!("*.{SERVER_DOMAIN}")])?;
        fs::write(&cert, made.cert.pem())?;
        fs::write(&key, made.signing_key.serialize_pem())?;
        fs::create_dir(&root)?;
        for &size in &self.file_sizes {
            File::create(root.join(size.to_string()))?.set_len(size)?;
        }

        let mut command = self.command()?;
        command.arg("--cert").arg(cert).arg("--key").arg(key);
        if self.protocol == Protocol::Http {
            command.arg("--root").arg(root);
        }
        let process = Process::serve(&mut command)?;
        let processes = accounts::family(process.id());
        let mut billed = processes.clone();
        if self.pins_napi_threads {
            billed.extend(napi::pin_threads(&self.cpus()?)?);
        }
        Ok(Running {
            syscalls: self
                .counts_syscalls
                .then(|| Syscalls::of(&processes))
                .transpose()?,
            launch: self,
            processes,
            billed,
            process,
            certificate: made.cert.der().to_vec(),
            _folder: folder,
        })
    }

    fn cpus(&self) -> Result<Vec<usize>> {
        Ok(allowed_cpus()?.into_iter().take(self.workers).collect())
    }

    fn command(&self) -> Result<Command> {
        let cpus: Vec<String> = self.cpus()?.iter().map(usize::to_string).collect();
        let mut command = Command::new("setpriv");
        command.args([
            "--pdeathsig",
            "KILL",
            "taskset",
            "--cpu-list",
            &cpus.join(","),
        ]);
        let (port, (program, flags)) = (self.port.to_string(), self.contender.program());
        let serve = ["serve", "--perf", "--listen", &self.listen_address()];
        match program {
            _ if self.protocol == Protocol::UdpEcho => command
                .arg(built("baseline")?)
                .args(["--echo", "--port", &port]),
            Program::Baseline => command.arg(built("baseline")?).args(["--port", &port]),
            Program::Peer(name) => (command.arg(peer(name)?))
                .args(["--port", &port])
                .args(self.protocol.has_datagram_frames().then_some("--datagrams")),
            Program::Quicpath => (command.arg(built("quicpath")?))
                .args(serve)
                .args(self.flags.split_whitespace()),
            Program::OtherQuicpath => command.arg(other_build()?).args(serve),
        };
        command.args(
            flags
                .split_whitespace()
                .map(|word| word.replace(IFACE, &self.iface)),
        );
        command.args(["--workers", &self.workers.to_string()]);
        Ok(command)
    }

    fn listen_address(&self) -> String {
        format!("[::]:{}", self.port)
    }
}

impl Running {
    pub(super) fn ready(&self) -> Ready {
        Ready {
            line: self.process.ready_line().into(),
            certificate: self.certificate.clone(),
        }
    }

    pub(super) fn meters(&mut self) -> Result<Meters> {
        let syscalls = self.syscalls.as_mut().map(Syscalls::total).transpose()?;
        Meters::read(&self.billed, &self.launch.iface, syscalls)
            .with_context(|| format!("the server's log: {:?}", self.process.log()))
    }

    pub(super) fn stats(&self) -> Result<Value> {
        let flags = ["stats", "--json", "--listen", &self.launch.listen_address()];
        Ok(serde_json::from_str(&output(
            Command::new(built("quicpath")?).args(flags),
        )?)?)
    }
}

/// The build of a peer that has this program's profile, so an optimised run never gets a slow one.
fn peer(name: &str) -> Result<PathBuf> {
    let program = env::current_exe()?;
    let profile = program.parent().and_then(Path::file_name);
    built((Path::new("../peers").join(name)).with_extension(profile.unwrap_or_default()))
}

fn other_build() -> Result<PathBuf> {
    let path = env::current_exe()?.with_file_name("quicpath-other");
    ensure!(
        path.exists(),
        "{path:?} is missing; copy the `quicpath` that you want to compare with there"
    );
    Ok(path)
}

/// A program beside this one.
fn built(name: impl AsRef<Path>) -> Result<PathBuf> {
    let path = env::current_exe()?.with_file_name("").join(name);
    ensure!(
        path.exists(),
        "{path:?} is missing; run `cargo xtask bench all --prepare` on the server's host"
    );
    Ok(path)
}
