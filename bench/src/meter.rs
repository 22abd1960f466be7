//! Measures one run.

use std::{
    fs,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use nix::{time::ClockId, unistd::Pid};
use serde::Serialize;

use crate::{contender::Entrant, scenario::Work};

pub(crate) type Readings = Vec<(&'static str, f64)>;

/// Times are in seconds.
#[derive(Debug, Clone, Serialize)]
pub(crate) struct Sample {
    pub(crate) work: f64,
    pub(crate) elapsed: f64,
    /// On veth, the sender's time includes the receiver's softirq.
    pub(crate) server_cpu: f64,
    pub(crate) client_cpu: f64,
    /// What the scenario's instrument read, if it has one.
    pub(crate) readings: Readings,
}

pub(crate) async fn measure(
    server: &Entrant,
    run: impl Future<Output = Result<Work>>,
) -> Result<Sample> {
    let server_clock = ClockId::pid_cpu_clock_id(Pid::from_raw(server.process.id().try_into()?))?;
    let read = |clock: ClockId| clock.now().map(Duration::from);
    let cpu_times = || {
        anyhow::Ok((
            read(server_clock)?,
            read(ClockId::CLOCK_PROCESS_CPUTIME_ID)?,
        ))
    };

    let bytes_before = link_bytes(server)?;
    let (cpu_before, start) = (cpu_times()?, Instant::now());
    let work = run.await?;
    let (elapsed, cpu_after) = (start.elapsed(), cpu_times()?);

    // A server that abandoned an upload would look very fast.
    let crossed = link_bytes(server)? - bytes_before;
    ensure!(
        crossed >= work.payload_bytes,
        "only {crossed} of {} bytes crossed the link",
        work.payload_bytes
    );
    Ok(Sample {
        work: work.amount,
        readings: Vec::new(),
        elapsed: elapsed.as_secs_f64(),
        server_cpu: (cpu_after.0 - cpu_before.0).as_secs_f64(),
        client_cpu: (cpu_after.1 - cpu_before.1).as_secs_f64(),
    })
}

/// Bytes in both directions, by the counters of the server's interface.
fn link_bytes(server: &Entrant) -> Result<u64> {
    const RECEIVED: usize = 0;
    const SENT: usize = 8;
    let table = fs::read_to_string(format!("/proc/{}/net/dev", server.process.id()))?;
    let row = table
        .lines()
        .find_map(|row| row.trim().strip_prefix("eth0:"));
    let columns: Vec<&str> = row
        .context("the lab has no eth0")?
        .split_whitespace()
        .collect();
    Ok(columns[RECEIVED].parse::<u64>()? + columns[SENT].parse::<u64>()?)
}
