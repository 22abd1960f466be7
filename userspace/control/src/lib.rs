//! How a running quicpath is watched and told: the control socket, `/metrics` and `/healthz`.
//!
//! This crate is internal. The library's `Builder::observe` and `quicpath serve` are both built on it.

mod histogram;
mod listeners;
mod lists;
mod metrics;
mod prefixes;
mod routes;
mod socket;

use serde_json::Value;

pub use self::{
    listeners::{Listeners, check_tcp, for_successor, tcp_remedy},
    lists::{Enforcer, Journal, Lists},
    metrics::{Metric, MetricKind, exposition, is_gauge, metrics_of},
    prefixes::{Change, Prefixes},
    socket::{KERNEL_FLOWS, MAX_MESSAGE_LEN, SOCKET},
};

/// Any error.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// A running server.
pub trait Subject: Send + Sync + 'static {
    /// What `quicpath stats --json` prints. The metrics are made from it.
    fn report(&self) -> Result<Value, BoxError>;

    /// Why a load balancer should send no clients here, if there is a reason.
    fn health_problem(&self) -> impl Future<Output = Option<String>> + Send;
}
