//! What the `quicpath` command speaks, on either engine. The benchmark's baselines run the
//! same code on plain sockets, so that only the datapath differs.
//!
//! This crate is a part of quicpath's implementation and makes no promise of stability.

mod access;
mod admission;
mod budget;
mod congestion;
mod connection;
mod datagrams;
pub mod digest;
pub mod engine;
pub mod fetch;
mod http3;
mod https;
mod input;
pub mod log_file;
pub mod measure;
mod paths;
pub mod perf;
mod service;
mod site;
mod tally;
mod tls;
mod traces;

pub use access::ACCESS_LOG;
pub use budget::{Budget, Resource};
pub use paths::PathTotals;
pub use service::{Service, Settings};
pub use tally::{BudgetReport, HttpsTally, LogReport, ResponseTotals, Tally, Totals};
pub use tls::{Trust, provider, self_signed};

use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::process::{Resource::Nofile, getrlimit, setrlimit};

/// Each response in progress has a file open, and the usual soft limit is only 1,024.
pub fn raise_open_file_limit() -> std::io::Result<()> {
    let mut limit = getrlimit(Nofile);
    limit.current = limit.maximum;
    Ok(setrlimit(Nofile, limit)?)
}

/// Locks through poison, so that one task's panic does not spread to all clients.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
