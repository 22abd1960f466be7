//! What the `quicpath` command speaks, on any quinn endpoint. The benchmark's baselines run the
//! same code on plain sockets, so that only the datapath differs.
//!
//! This crate is a part of quicpath's implementation and makes no promise of stability.

mod access;
mod admission;
mod certificate;
pub mod digest;
pub mod fetch;
mod http3;
mod https;
pub mod load;
mod pem;
pub mod perf;
mod qlog;
mod service;
mod sessions;
mod site;
mod tls;
mod trust;

pub use access::ACCESS_LOG;
pub use admission::Tally;
pub use https::HttpsTally;
pub use service::{Service, Settings};
pub use tls::provider;
pub use trust::Trust;

use rustix::process::{Resource, getrlimit, setrlimit};

/// Each response in progress has a file open, and the usual soft limit is only 1,024.
pub fn raise_open_file_limit() -> std::io::Result<()> {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    Ok(setrlimit(Resource::Nofile, limit)?)
}
