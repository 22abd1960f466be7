//! This machine's CPUs: which may be used, and how long they have been busy.

use std::{collections::BTreeMap, fs, thread, time::Duration};

use anyhow::{Context, Result};
use nix::time::ClockId;
use rustix::{
    process::Pid,
    thread::{CpuSet, sched_getaffinity, sched_setaffinity},
};
use serde::{Deserialize, Serialize};
use tokio::runtime::{self, Runtime};

/// The unit of `/proc/stat`.
const TICKS_PER_SECOND: f64 = 100.0;
const READINGS: usize = 8;
const BETWEEN_READINGS: Duration = Duration::from_micros(600);

/// The kernel's release.
pub fn kernel() -> String {
    rustix::system::uname().release().to_string_lossy().into()
}

/// The CPU's model, or else its architecture.
pub fn cpu_model() -> String {
    let info = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = field(&info, "model name");
    model.unwrap_or(std::env::consts::ARCH).into()
}

/// The value of a line `name: value`, as `/proc` and ethtool have them.
pub fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let mut pairs = text.lines().filter_map(|line| line.split_once(':'));
    pairs.find_map(|(key, value)| (key.trim() == name).then_some(value.trim()))
}

/// How many CPUs the machine has.
pub fn online_cpus() -> Result<u32> {
    Ok(Stat::read()?.cores)
}

/// The calling thread's affinity mask.
pub fn allowed_cpus() -> Result<Vec<usize>> {
    let mask = sched_getaffinity(None).context("cannot read the affinity mask")?;
    let cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu));
    Ok(cpus.collect())
}

/// Confines the calling thread, and whatever it starts from now on.
pub fn confine_to(cpus: &[usize]) -> Result<()> {
    confine_thread(0, cpus)
}

/// Confines the thread with this ID.
pub fn confine_thread(id: u32, cpus: &[usize]) -> Result<()> {
    let mut mask = CpuSet::new();
    for &cpu in cpus.iter().filter(|&&cpu| cpu < CpuSet::MAX_CPU) {
        mask.set(cpu);
    }
    sched_setaffinity(Pid::from_raw(id.try_into()?), &mask).context("cannot set the affinity mask")
}

/// With one thread, it is the cheaper current-thread runtime.
pub fn runtime(threads: usize) -> Result<Runtime> {
    let mut builder = match threads {
        1 => runtime::Builder::new_current_thread(),
        _ => runtime::Builder::new_multi_thread(),
    };
    let runtime = builder.worker_threads(threads).enable_all().build();
    runtime.context("cannot start a tokio runtime")
}

/// Running totals of CPU time on a server's machine, in seconds.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Meters {
    /// The server's processes together.
    pub server: f64,
    /// Their threads, by their IDs.
    pub threads: BTreeMap<u32, f64>,
    /// All cores, with interrupts and softirqs.
    pub machine: f64,
}

impl Meters {
    /// Blocks for about 5 ms, in which the server also finishes what the last run left it.
    pub fn read(processes: &[u32]) -> Result<Self> {
        Ok(Self {
            machine: machine_seconds()?,
            server: process_seconds(processes).context("the server has ended")?,
            threads: thread_seconds(processes)?,
        })
    }

    pub(super) fn busiest_thread_since(&self, before: &Self) -> f64 {
        let spent = |(id, now): (_, &f64)| now - before.threads.get(id).unwrap_or(&0.0);
        self.threads.iter().map(spent).fold(0.0, f64::max)
    }
}

/// The time that these processes have run, together.
pub fn process_seconds(processes: &[u32]) -> Result<f64> {
    let of_one = |&process: &u32| {
        let id = nix::unistd::Pid::from_raw(process.try_into()?);
        seconds(ClockId::pid_cpu_clock_id(id)?)
    };
    processes.iter().map(of_one).sum()
}

/// A thread that ends meanwhile is left out.
fn thread_seconds(processes: &[u32]) -> Result<BTreeMap<u32, f64>> {
    let read = |id| {
        let row = fs::read_to_string(format!("/proc/{id}/schedstat")).ok()?;
        Some((id, number(&row, 0)? / 1e9))
    };
    Ok(threads(processes)?.into_iter().filter_map(read).collect())
}

/// The IDs of these processes' threads.
pub fn threads(processes: &[u32]) -> Result<Vec<u32>> {
    let mut ids = Vec::new();
    for process in processes {
        let threads = fs::read_dir(format!("/proc/{process}/task"))
            .with_context(|| format!("the process {process} has ended, or /proc is not mounted"))?;
        let id = |thread: fs::DirEntry| thread.file_name().to_str()?.parse::<u32>().ok();
        ids.extend(threads.flatten().filter_map(id));
    }
    Ok(ids)
}

/// The time that all cores together have not been idle, less that of the calling thread.
///
/// The kernel measures idle time, but only samples each kind of busy time at its tick. It rounds
/// idle time down to 10 ms, which is all the CPU time that a run on a slow link takes. So this reads
/// several times, and keeps the reading that the rounding has raised least.
fn machine_seconds() -> Result<f64> {
    let Stat { cores, waiting } = Stat::read()?;
    let mut least = f64::INFINITY;
    for _ in 0..READINGS {
        thread::sleep(BETWEEN_READINGS);
        // `/proc/stat` has it too, but takes milliseconds to read on a large machine.
        let uptime = fs::read_to_string("/proc/uptime").unwrap_or_default();
        let idle = number(&uptime, 1).context("cannot read /proc/uptime; mount /proc")?;
        let all = f64::from(cores) * seconds(ClockId::CLOCK_MONOTONIC)?;
        least = least.min(all - idle - waiting - seconds(ClockId::CLOCK_THREAD_CPUTIME_ID)?);
    }
    Ok(least)
}

struct Stat {
    cores: u32,
    /// Idle with disk I/O outstanding, which `/proc/uptime` leaves out.
    waiting: f64,
}

impl Stat {
    fn read() -> Result<Self> {
        const IOWAIT_COLUMN: usize = 5;
        let stat = fs::read_to_string("/proc/stat").unwrap_or_default();
        let mut rows = stat.lines().filter(|row| row.starts_with("cpu"));
        let ticks = rows.next().and_then(|total| number(total, IOWAIT_COLUMN));
        Ok(Self {
            waiting: ticks.context("cannot read /proc/stat; mount /proc")? / TICKS_PER_SECOND,
            cores: rows.count() as u32,
        })
    }
}

fn seconds(clock: ClockId) -> Result<f64> {
    Ok(Duration::from(clock.now()?).as_secs_f64())
}

fn number(row: &str, column: usize) -> Option<f64> {
    row.split_whitespace().nth(column)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Other work can only add to a process's and a machine's time, so those have no ceiling.
    #[test]
    fn the_meters_see_the_time_that_a_thread_spends() {
        let this = [std::process::id()];
        let before = Meters::read(&this).unwrap();
        let spinner = thread::spawn(move || {
            while seconds(ClockId::CLOCK_THREAD_CPUTIME_ID).unwrap() < 0.2 {}
            let id = rustix::thread::gettid().as_raw_pid().cast_unsigned();
            thread_seconds(&this).unwrap()[&id]
        });
        assert!((0.18..0.25).contains(&spinner.join().unwrap()));
        let after = Meters::read(&this).unwrap();
        assert!(after.server - before.server > 0.17 && after.machine - before.machine > 0.17);
    }

    #[test]
    fn a_process_that_has_ended_is_named() {
        let error = threads(&[u32::MAX]).unwrap_err();
        assert!(error.to_string().contains(&u32::MAX.to_string()));
    }
}
