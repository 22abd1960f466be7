//! What the `quicpath` command speaks, on any quinn endpoint. The benchmark's baselines run the
//! same code on plain sockets, so that only the datapath differs.
//!
//! This crate is a part of quicpath's implementation and makes no promise of stability.

pub mod fetch;
mod http3;
pub mod load;
mod pem;
pub mod perf;
mod service;
mod sessions;
mod site;
mod tls;
mod trust;

pub use service::Service;
pub use tls::provider;
pub use trust::Trust;
