//! Starts a contender's server, with a certificate and files of its own, and reads what the kernel
//! counts for it.

use std::{
    env,
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail, ensure};
use perf_event::{Builder, Counter, events::Tracepoint};
use quicpath_app::measure::machine::{Meters, allowed_cpus, confine_thread, field, threads};
use quicpath_lab::{Process, napi_threads, output};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tempfile::TempDir;

use super::callgrind;
use crate::catalog::{self, IFACE, Protocol, Setup};

/// The certificate is for every name below this.
pub(crate) const SERVER_DOMAIN: &str = "bench.test";

#[derive(Serialize, Deserialize)]
pub(crate) struct Launch {
    pub(crate) contender: String,
    pub(crate) setup: Setup,
    pub(crate) iface: String,
    pub(crate) port: u16,
    /// More for `quicpath serve`.
    pub(crate) flags: String,
    pub(crate) file_sizes: Vec<u64>,
    pub(crate) is_simulated: bool,
    /// Only in the `hosts` lab: a real host's threads are not ours to move.
    pub(crate) pins_napi_threads: bool,
}

pub(super) struct Running {
    pub(super) launch: Launch,
    /// The server's, and those that it started.
    processes: Vec<u32>,
    /// Whose time is the server's: those processes, and any NAPI threads that receive for them.
    pub(super) billed: Vec<u32>,
    process: Process,
    /// One for each thread, if system calls are counted.
    syscalls: Vec<Counter>,
    pub(super) folder: TempDir,
}

/// Running totals of the server and its interface.
#[derive(Serialize, Deserialize)]
pub(crate) struct Accounts {
    pub(crate) cpu: Meters,
    pub(crate) bytes_in: u64,
    pub(crate) bytes_out: u64,
    pub(crate) packets_in: u64,
    pub(crate) packets_out: u64,
    pub(crate) syscalls: u64,
}

impl Launch {
    pub(super) fn start(self) -> Result<Running> {
        let folder = tempfile::tempdir()?;
        let [cert, key, root] =
            ["cert.pem", "key.pem", "root"].map(|name| folder.path().join(name));
        let made = quicpath_app::self_signed(&format!("*.{SERVER_DOMAIN}"))?;
        fs::write(&cert, made.cert.pem())?;
        fs::write(&key, made.signing_key.serialize_pem())?;
        let cpus = Vec::from_iter(allowed_cpus()?.into_iter().take(self.setup.workers));
        let mut command = self.command(&cpus, folder.path())?;
        command.arg("--cert").arg(cert).arg("--key").arg(key);
        if self.setup.protocol == Protocol::Http {
            fs::create_dir(&root)?;
            for &size in &self.file_sizes {
                File::create(root.join(size.to_string()))?.set_len(size)?;
            }
            command.arg("--root").arg(root);
        }

        let process = Process::serve(&mut command)?;
        let processes = family(process.id());
        let (mut billed, mut syscalls) = (processes.clone(), Vec::new());
        if self.pins_napi_threads {
            billed.extend(pin_napi_threads(&cpus)?);
        }
        if self.setup.counts_syscalls {
            syscalls = count_syscalls(&threads(&processes)?)?;
        }
        Ok(Running {
            launch: self,
            processes,
            billed,
            process,
            syscalls,
            folder,
        })
    }

    fn command(&self, cpus: &[usize], folder: &Path) -> Result<Command> {
        let contender = catalog::contender(&self.contender)?;
        let (port, protocol) = (self.port, self.setup.protocol);
        let serve = format!("serve --perf --listen [::]:{port}");
        let (program, first_words) = match contender.program() {
            _ if protocol == Protocol::UdpEcho => {
                (built("baseline")?, format!("--echo --port {port}"))
            }
            name @ ("baseline" | "baseline-pgo") => (built(name)?, format!("--port {port}")),
            name @ ("quicpath" | "quicpath-pgo") => {
                (built(name)?, format!("{serve} {}", self.flags))
            }
            "quicpath-other" => (built("quicpath-other")?, serve),
            name if protocol.has_datagram_frames() => {
                (peer(name)?, format!("--port {port} --datagrams"))
            }
            name => (peer(name)?, format!("--port {port}")),
        };
        let own_words = contender.run.split(' ').skip(1);
        let simulator = self.is_simulated.then(|| callgrind::words(folder));
        let mut command = taskset(cpus);
        command
            .env("QUICPATH_IFACE", &self.iface)
            .args(["setpriv", "--pdeathsig", "KILL"])
            .args(simulator.into_iter().flatten())
            .arg(program)
            .args(first_words.split_whitespace())
            .args(own_words.map(|word| word.replace(IFACE, &self.iface)))
            .args(["--workers", &self.setup.workers.to_string()]);
        Ok(command)
    }
}

impl Running {
    pub(super) fn ready_line(&self) -> &str {
        self.process.ready_line()
    }

    pub(super) fn accounts(&mut self) -> Result<Accounts> {
        let cpu = Meters::read(&self.billed)
            .with_context(|| format!("the server's log: {:?}", self.process.log()))?;
        let (devices, iface) = (
            fs::read_to_string("/proc/self/net/dev")?,
            &self.launch.iface,
        );
        let counters = numbers(&devices, iface);
        let Some(&[bytes_in, packets_in, .., bytes_out, packets_out]) =
            counters.first_chunk::<10>()
        else {
            bail!("{iface} has no counters");
        };
        let syscalls = self.syscalls.iter_mut().map(Counter::read);
        Ok(Accounts {
            cpu,
            bytes_in,
            bytes_out,
            packets_in,
            packets_out,
            syscalls: syscalls.sum::<Result<_, _>>()?,
        })
    }

    pub(super) fn resident_bytes(&self) -> Result<u64> {
        let of_one =
            |&process| Ok(status(process, "VmRSS").context("the server has ended")? * 1024);
        self.processes.iter().map(of_one).sum()
    }

    pub(super) fn stats(&self) -> Result<Value> {
        let words = format!("stats --json --listen [::]:{}", self.launch.port);
        let json = output(Command::new(built("quicpath")?).args(words.split(' ')))?;
        Ok(serde_json::from_str(&json)?)
    }
}

/// A command that runs its arguments on these CPUs.
pub(crate) fn taskset(cpus: &[usize]) -> Command {
    let (mut command, list) = (Command::new("taskset"), cpus.iter().map(usize::to_string));
    command.args(["--cpu-list", &Vec::from_iter(list).join(",")]);
    command
}

/// Confines the kernel threads that receive for the calling thread's namespace, and returns their IDs.
pub(crate) fn pin_napi_threads(cpus: &[usize]) -> Result<Vec<u32>> {
    let threads = napi_threads()?;
    for &thread in &threads {
        confine_thread(thread, cpus).context("cannot pin a NAPI thread")?;
    }
    Ok(threads)
}

/// The build of a peer that has this program's profile, so an optimised run never gets a slow one.
fn peer(name: &str) -> Result<PathBuf> {
    let program = env::current_exe()?;
    let profile = program.parent().and_then(Path::file_name);
    built((Path::new("../peers").join(name)).with_extension(profile.unwrap_or_default()))
}

/// A program beside this one.
fn built(name: impl AsRef<Path>) -> Result<PathBuf> {
    let path = env::current_exe()?.with_file_name("").join(name);
    let remedy = if path.ends_with("quicpath-other") {
        "copy the `quicpath` that you want to compare with there"
    } else if path.to_string_lossy().ends_with("-pgo") {
        "run `cargo xtask pgo`"
    } else {
        "run `cargo xtask bench all --prepare` on the server's host"
    };
    ensure!(path.exists(), "{path:?} is missing; {remedy}");
    Ok(path)
}

/// A process and its descendants.
fn family(ancestor: u32) -> Vec<u32> {
    let parent_of = |&process: &u32| status(process, "PPid")?.try_into().ok();
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .filter(|&process| std::iter::successors(Some(process), parent_of).any(|id| id == ancestor))
        .collect()
}

fn status(process: u32, name: &str) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    numbers(&status, name).pop()
}

/// Those in the line `name: value`.
fn numbers(text: &str, name: &str) -> Vec<u64> {
    let words = field(text, name).unwrap_or_default().split_whitespace();
    words.flat_map(str::parse).collect()
}

/// With a tracepoint, since strace would slow the server, and so change its calls.
fn count_syscalls(threads: &[u32]) -> Result<Vec<Counter>> {
    // tracefs need not be mounted, so this mounts it where only the reader sees it.
    let script = "cd /sys/kernel; test -d tracing/events || mount -t tracefs tracefs tracing
                  cat tracing/events/raw_syscalls/sys_enter/id";
    let id = output(Command::new("unshare").args(["--mount", "sh", "-ec", script]))?;
    let (mut builder, mut counters) = (
        Builder::new(Tracepoint::with_id(id.trim().parse()?)),
        Vec::new(),
    );
    builder.include_kernel().inherit(true).enabled(true);
    for &thread in threads {
        match builder.observe_pid(thread.try_into()?).build() {
            // It has ended since it was listed, and makes no more calls.
            Err(error) if Errno::from_io_error(&error) == Some(Errno::SRCH) => {}
            built => counters.push(built.context("cannot count system calls")?),
        }
    }
    Ok(counters)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_has_ended_is_not_counted() {
        let mut child = Command::new("true").spawn().unwrap();
        child.wait().unwrap();
        let counters = count_syscalls(&[child.id(), std::process::id()]).unwrap();
        assert_eq!(counters.len(), 1);
    }
}
