//! The kernel threads that receive for one side of the `hosts` lab, on that side's cores and bill.

use anyhow::{Context, Result};
use quicpath_bench::cpu_set;
use quicpath_lab::napi_threads;
use rustix::{process::Pid, thread::sched_setaffinity};

/// Confines the NAPI threads of the calling thread's namespace, and returns their process IDs.
pub(crate) fn pin_threads(cpus: &[usize]) -> Result<Vec<u32>> {
    let threads = napi_threads()?;
    for &thread in &threads {
        let id = Pid::from_raw(thread.try_into()?).context("a NAPI thread has no ID")?;
        sched_setaffinity(Some(id), &cpu_set(cpus)).context("cannot pin a NAPI thread")?;
    }
    Ok(threads)
}
