//! This machine's CPUs: which may be used, and how long they have been busy.

use std::{collections::BTreeMap, fs, thread, time::Duration};

use anyhow::{Context, Result};
use nix::time::ClockId;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The unit of `/proc/stat`.
const TICKS_PER_SECOND: f64 = 100.0;
const READINGS: usize = 8;
const BETWEEN_READINGS: Duration = Duration::from_micros(600);

/// The calling thread's affinity mask.
pub(in crate::trial) fn allowed() -> Result<Vec<usize>> {
    let mask = sched_getaffinity(None).context("cannot read the affinity mask")?;
    Ok(Vec::from_iter(
        (0..CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu)),
    ))
}

/// Confines the calling thread, and whatever it starts from now on.
pub(in crate::trial) fn confine_to(cpus: &[usize]) -> Result<()> {
    let mut mask = CpuSet::new();
    for &cpu in cpus.iter().filter(|&&cpu| cpu < CpuSet::MAX_CPU) {
        mask.set(cpu);
    }
    sched_setaffinity(None, &mask).context("cannot set the affinity mask")
}

pub(super) fn model() -> String {
    let info = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let mut fields = info.lines().filter_map(|line| line.split_once(':'));
    let named = fields.find(|(name, _)| name.trim() == "model name");
    named
        .map_or(std::env::consts::ARCH, |(_, model)| model.trim())
        .into()
}

pub(super) fn online() -> Result<u32> {
    Ok(read_stat()?.cores)
}

pub(in crate::trial) fn seconds(clock: ClockId) -> Result<f64> {
    Ok(Duration::from(clock.now()?).as_secs_f64())
}

/// A thread that ends meanwhile is left out.
pub(super) fn seconds_by_thread(process: u32) -> Result<BTreeMap<u32, f64>> {
    let threads = fs::read_dir(format!("/proc/{process}/task"));
    let read = |thread: fs::DirEntry| {
        let row = fs::read_to_string(thread.path().join("schedstat")).ok()?;
        let id = thread.file_name().to_str()?.parse().ok()?;
        Some((id, number(&row, 0)? / 1e9))
    };
    let threads = threads.context("cannot list a server's threads; mount /proc")?;
    Ok(threads.flatten().filter_map(read).collect())
}

/// The time that all cores together have not been idle, less that of the calling thread. It blocks
/// for about 5 ms.
///
/// The kernel measures idle time, but only samples each kind of busy time at its tick. It rounds
/// idle time down to 10 ms, which is all the CPU time that a run on a slow link takes. So this reads
/// several times, and keeps the reading that the rounding has raised least.
pub(super) fn machine_seconds() -> Result<f64> {
    let Stat { cores, waiting } = read_stat()?;
    let mut least = f64::INFINITY;
    for _ in 0..READINGS {
        thread::sleep(BETWEEN_READINGS);
        let idle = read_idle()?;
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

fn read_stat() -> Result<Stat> {
    const IOWAIT_COLUMN: usize = 5;
    let stat = fs::read_to_string("/proc/stat").unwrap_or_default();
    let mut rows = stat.lines().filter(|row| row.starts_with("cpu"));
    let ticks = rows.next().and_then(|total| number(total, IOWAIT_COLUMN));
    Ok(Stat {
        waiting: ticks.context("cannot read /proc/stat; mount /proc")? / TICKS_PER_SECOND,
        cores: rows.count() as u32,
    })
}

/// `/proc/stat` has it too, but takes milliseconds to read on a large machine.
fn read_idle() -> Result<f64> {
    let uptime = fs::read_to_string("/proc/uptime").unwrap_or_default();
    number(&uptime, 1).context("cannot read /proc/uptime; mount /proc")
}

fn number(row: &str, column: usize) -> Option<f64> {
    row.split_whitespace().nth(column)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Other work can only add to the machine's time, so that has a floor but no ceiling.
    #[test]
    fn the_meters_see_the_time_that_a_thread_spends() {
        let spinner = thread::spawn(|| {
            while seconds(ClockId::CLOCK_THREAD_CPUTIME_ID).unwrap() < 0.2 {}
            let id = rustix::thread::gettid().as_raw_pid().cast_unsigned();
            seconds_by_thread(std::process::id()).unwrap()[&id]
        });
        assert!((0.18..0.25).contains(&spinner.join().unwrap()));

        let before = machine_seconds().unwrap();
        let spin = || while seconds(ClockId::CLOCK_THREAD_CPUTIME_ID).unwrap() < 0.2 {};
        thread::spawn(spin).join().unwrap();
        assert!(machine_seconds().unwrap() - before > 0.17);
    }
}
