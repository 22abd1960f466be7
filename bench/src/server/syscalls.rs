//! Counts a server's system calls with a tracepoint. strace would slow it, and so change them.

use std::{fs, process::Command};

use anyhow::{Context, Result};
use perf_event::{Builder, Counter, events::Tracepoint};
use quicpath_lab::output;
use rustix::io::Errno;

pub(super) struct Syscalls(Vec<Counter>);

impl Syscalls {
    pub(super) fn of(processes: &[u32]) -> Result<Self> {
        let (tracepoint, mut per_thread) = (tracepoint()?, Vec::new());
        for process in processes {
            let threads = fs::read_dir(format!("/proc/{process}/task"))
                .with_context(|| format!("the server's process {process} has ended"))?;
            for thread in threads {
                let thread = thread?.file_name().to_string_lossy().parse()?;
                per_thread.extend(counter(tracepoint, thread)?);
            }
        }
        Ok(Self(per_thread))
    }

    pub(super) fn total(&mut self) -> std::io::Result<u64> {
        self.0.iter_mut().map(Counter::read).sum()
    }
}

/// None for a thread that has ended since it was listed: it makes no more calls.
fn counter(tracepoint: Tracepoint, thread: i32) -> Result<Option<Counter>> {
    let built = Builder::new(tracepoint)
        .observe_pid(thread)
        .include_kernel()
        .inherit(true)
        .enabled(true)
        .build();
    match built {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::SRCH) => Ok(None),
        built => built.map(Some).context("cannot count system calls"),
    }
}

/// tracefs need not be mounted, so this mounts it where only the reader sees it.
fn tracepoint() -> Result<Tracepoint> {
    let script = "cd /sys/kernel; test -d tracing/events || mount -t tracefs tracefs tracing
                  cat tracing/events/raw_syscalls/sys_enter/id";
    let id = output(Command::new("unshare").args(["--mount", "sh", "-ec", script]))?;
    Ok(Tracepoint::with_id(id.trim().parse()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_has_ended_is_skipped_if_a_thread_and_named_if_a_process() {
        let mut child = Command::new("true").spawn().unwrap();
        let ended = child.id();
        child.wait().unwrap();

        let tracepoint = tracepoint().unwrap();
        assert!(counter(tracepoint, ended as i32).unwrap().is_none());
        let error = Syscalls::of(&[ended]).err().unwrap().to_string();
        assert_eq!(error, format!("the server's process {ended} has ended"));
    }
}
