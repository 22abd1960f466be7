//! What the kernel has counted for the server's processes, its interface and its host.

use std::{fs, process::Command, time::Duration};

use anyhow::{Context, Result};
use nix::{time::ClockId, unistd::Pid};
use quicpath_bench::allowed_cpus;
use quicpath_lab::output;
use serde::{Deserialize, Serialize};

/// The unit of `/proc/stat`.
const TICKS_PER_SECOND: f64 = 100.0;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Machine {
    pub(crate) kernel: String,
    pub(crate) cpu: String,
    pub(crate) cores: usize,
    pub(crate) driver: String,
}

/// Running totals. Times are in seconds.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Meters {
    pub(crate) server_cpu: f64,
    /// All cores of the host, interrupts included, in steps of 10 ms.
    pub(crate) machine_cpu: f64,
    pub(crate) bytes_in: u64,
    pub(crate) bytes_out: u64,
    pub(crate) packets_in: u64,
    pub(crate) packets_out: u64,
    pub(crate) syscalls: Option<u64>,
}

impl Machine {
    pub(super) fn this(iface: &str) -> Result<Self> {
        let cpu_info = fs::read_to_string("/proc/cpuinfo")?;
        let driver_info =
            output(Command::new("ethtool").args(["--driver", iface])).with_context(|| {
                format!("the server has no usable {iface}; name its interface with --iface")
            })?;
        Ok(Self {
            kernel: rustix::system::uname().release().to_string_lossy().into(),
            cpu: field(&cpu_info, "model name")
                .unwrap_or("an unnamed CPU")
                .into(),
            cores: allowed_cpus()?.len(),
            driver: field(&driver_info, "driver").unwrap_or_default().into(),
        })
    }
}

impl Meters {
    pub(super) fn read(processes: &[u32], iface: &str, syscalls: Option<u64>) -> Result<Self> {
        let devices = fs::read_to_string("/proc/self/net/dev")?;
        let Some(&[bytes_in, packets_in, .., bytes_out, packets_out]) =
            numbers(field(&devices, iface).unwrap_or_default()).first_chunk::<10>()
        else {
            anyhow::bail!("{iface} has no counters");
        };
        Ok(Self {
            server_cpu: cpu_seconds(processes).context("the server has ended")?,
            machine_cpu: machine_cpu()?,
            bytes_in,
            bytes_out,
            packets_in,
            packets_out,
            syscalls,
        })
    }
}

/// The time that these processes have run, together.
pub(crate) fn cpu_seconds(processes: &[u32]) -> Result<f64> {
    let of_one = |&process: &u32| {
        seconds(ClockId::pid_cpu_clock_id(Pid::from_raw(
            process.try_into()?,
        ))?)
    };
    processes.iter().map(of_one).sum()
}

fn seconds(clock: ClockId) -> Result<f64> {
    Ok(Duration::from(clock.now()?).as_secs_f64())
}

/// Idle time is measured, where the kinds of busy time are only sampled at each tick.
fn machine_cpu() -> Result<f64> {
    let stat = fs::read_to_string("/proc/stat")?;
    let rows: Vec<&str> = stat.lines().filter(|row| row.starts_with("cpu")).collect();
    let totals = numbers(rows.first().unwrap_or(&""));
    let [_, _, _, idle, waiting] = totals.first_chunk().context("/proc/stat has no totals")?;
    let cores = (rows.len() - 1) as f64;
    Ok(cores * seconds(ClockId::CLOCK_MONOTONIC)? - (idle + waiting) as f64 / TICKS_PER_SECOND)
}

pub(super) fn resident_bytes(processes: &[u32]) -> Result<u64> {
    let resident = |process| {
        let status = fs::read_to_string(format!("/proc/{process}/status"))?;
        let kibibytes = field(&status, "VmRSS").and_then(|text| numbers(text).pop());
        Ok(kibibytes.context("the server has ended")? * 1024)
    };
    processes.iter().map(resident).sum()
}

/// A process and its descendants.
pub(super) fn family(ancestor: u32) -> Vec<u32> {
    let parent_of = |process: u32| {
        let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        field(&status, "PPid")?.parse().ok()
    };
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .filter(|&process| {
            std::iter::successors(Some(process), |&child| parent_of(child)).any(|id| id == ancestor)
        })
        .collect()
}

/// The value of a line `name: value`.
fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let mut pairs = text.lines().filter_map(|line| line.split_once(':'));
    pairs.find_map(|(key, value)| (key.trim() == name).then_some(value.trim()))
}

fn numbers(text: &str) -> Vec<u64> {
    text.split_whitespace().flat_map(str::parse).collect()
}
