//! The one call that replaces a stack's own `Endpoint::server`.

use std::{io, net::SocketAddr};

use super::builder::Builder;
use crate::{
    error::Error,
    stack::{Engine, current_runtime},
};

/// Takes the place of [`quinn::Endpoint::server`], on the current tokio runtime of either kind.
///
/// It attaches XDP to the NICs under the interface that has `address`, and reads all their queues.
/// The host's firewall, NAT and qdiscs still decide each flow. With a wildcard address, or where XDP
/// cannot run, it uses io_uring or a plain socket. That and every later
/// [`Fallback`](crate::Fallback) is logged through `tracing`, or printed to stderr if the program has
/// no subscriber.
///
/// It blocks while it sets up, for some seconds if the NIC resets its link. For other settings, see
/// [`Datapath::into_server`](crate::Datapath::into_server). The error's source is an [`Error`].
///
/// # Panics
///
/// If the runtime lacks I/O or time.
pub fn server(config: quinn::ServerConfig, address: SocketAddr) -> io::Result<quinn::Endpoint> {
    open(config, address).map_err(Error::into_io)
}

/// As [`server`], in place of [`noq::Endpoint::server`].
#[cfg(feature = "noq")]
pub fn noq_server(config: noq::ServerConfig, address: SocketAddr) -> io::Result<noq::Endpoint> {
    open(config, address).map_err(Error::into_io)
}

fn open<E: Engine>(config: E::Config, address: SocketAddr) -> Result<E, Error> {
    // First, because an attach can reset the NIC.
    current_runtime()?;
    let mut builder = Builder::new().listen(address).workers(1);
    builder.infers_interface = true;
    builder.bind()?.into_lone_server(config)
}
