//! Counts a server's system calls with a tracepoint. strace would slow it, and so change them.

use std::{fs, process::Command};

use anyhow::{Context, Result};
use perf_event::{Builder, Counter, events::Tracepoint};
use quicpath_lab::output;

pub(super) struct Syscalls(Vec<Counter>);

impl Syscalls {
    pub(super) fn of(processes: &[u32]) -> Result<Self> {
        let (tracepoint, mut per_thread) = (tracepoint()?, Vec::new());
        for process in processes {
            for thread in fs::read_dir(format!("/proc/{process}/task"))? {
                let thread = thread?.file_name().to_string_lossy().parse()?;
                let mut counter = Builder::new(tracepoint);
                counter
                    .observe_pid(thread)
                    .include_kernel()
                    .inherit(true)
                    .enabled(true);
                per_thread.push(counter.build().context("cannot count system calls")?);
            }
        }
        Ok(Self(per_thread))
    }

    pub(super) fn total(&mut self) -> std::io::Result<u64> {
        self.0.iter_mut().map(Counter::read).sum()
    }
}

/// tracefs need not be mounted, so this mounts it where only the reader sees it.
fn tracepoint() -> Result<Tracepoint> {
    let script = "cd /sys/kernel; test -d tracing/events || mount -t tracefs tracefs tracing
                  cat tracing/events/raw_syscalls/sys_enter/id";
    let id = output(Command::new("unshare").args(["--mount", "sh", "-ec", script]))?;
    Ok(Tracepoint::with_id(id.trim().parse()?))
}
