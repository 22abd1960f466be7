//! A faster datapath for [quinn].
//!
//! An XDP program steers QUIC packets by connection ID into per-worker AF_XDP sockets. Each
//! worker is a pinned thread with an ordinary [`quinn::Endpoint`], and has a kernel UDP socket
//! for whatever the fast path declines. Where XDP cannot run, io_uring drives that socket alone.
//!
//! ```no_run
//! # fn serve(config: quinn::ServerConfig) -> Result<(), quicpath::BoxError> {
//! let datapath = quicpath::Builder::new()
//!     .interface("eth0")
//!     .listen("[::]:4433".parse()?)
//!     .bind()?;
//! let server = datapath.serve(config, |endpoint, _worker| async move {
//!     while let Some(incoming) = endpoint.accept().await {
//!         tokio::spawn(async move { incoming.await });
//!     }
//!     Ok(())
//! })?;
//! server.wait()?;
//! # Ok(())
//! # }
//! ```
//!
//! To bring your own threads and runtime, see [`Datapath::into_sockets`].

mod arrivals;
mod assembly;
mod builder;
mod capture;
mod choices;
mod cid;
mod datapath;
mod diagnosis;
mod error;
mod fast_path;
mod identity;
mod kernel;
mod keys;
mod lane;
mod naps;
mod nic;
mod placement;
mod privilege;
mod quic_lb;
mod route;
mod server;
mod sources;
mod stats;
mod steer;
mod succession;
mod sys;
mod topology;
mod user;
mod wire;
mod worker;
mod xsk;

pub use builder::Builder;
pub use choices::{Backend, Tx, ZeroCopy};
pub use datapath::Datapath;
pub use diagnosis::{Diagnosis, Finding};
pub use error::{BoxError, Error};
pub use ipnet::IpNet;
pub use lane::Socket;
pub use server::Server;
pub use sources::Sources;
pub use stats::{Counters, Monitor, Stats};
pub use succession::Predecessor;
pub use worker::Worker;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks through poison: a panic is reported by its own worker, and must not spread to others.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
