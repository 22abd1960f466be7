//! The direct engine: quinn's API on one loop for each endpoint.
//!
//! quinn gives each connection a task, a channel, a mutex and a timer, so that it can be used from
//! any thread. A worker needs none of them. Here one loop drives the same unmodified quinn-proto
//! for all of an endpoint's connections, and the handles stay on their thread.
//!
//! ```no_run
//! use quicpath::direct::Incoming;
//!
//! async fn echo(incoming: Incoming) -> Result<(), quicpath::BoxError> {
//!     let connection = incoming.await?;
//!     loop {
//!         connection.send_datagram(connection.read_datagram().await?)?;
//!     }
//! }
//!
//! # fn serve(config: quinn::ServerConfig) -> Result<(), quicpath::BoxError> {
//! let datapath = quicpath::Builder::new().listen("[::]:4433".parse()?).bind()?;
//! let server = datapath.serve_direct(config, |endpoint, _worker| async move {
//!     while let Some(incoming) = endpoint.accept().await {
//!         tokio::task::spawn_local(echo(incoming));
//!     }
//!     Ok(())
//! })?;
//! server.wait()?;
//! # Ok(())
//! # }
//! ```
//!
//! # Porting from quinn
//!
//! Import the types below from here. Configurations, errors and numbers are still quinn's own.
//!
//! - No handle is `Send`, so start tasks with [`tokio::task::spawn_local`]. tokio's timers,
//!   channels and `spawn_blocking` work as usual.
//! - An endpoint is made from a datapath's socket, and cannot be rebound.
//! - Methods are `async fn`, so their futures have no names. Streams implement tokio's I/O traits,
//!   and not those of futures-io.
//! - The loop goes by the real clock, also while tokio's is paused.
//! - A writer learns that the peer has stopped its stream even while the connection's window is full.
//! - [`RecvStream::read_to_end`] reads in order, so it cannot follow an unordered read.
//! - A stream that was reset reports that to every later read, and a connection keeps the first
//!   reason for which it ended.
//! - Dropping or stopping a stream that the peer has reset lets the peer open another at once.
//! - A panic while the loop drives a connection, as in a TLS callback, ends only that connection.
//!
//! With the cargo feature `h3`, the module `h3` takes the place of the crate h3-quinn.

mod agenda;
mod connection;
mod connection_state;
mod driver;
mod endpoint;
mod endpoint_state;
#[cfg(feature = "h3")]
pub mod h3;
mod handshake;
mod recv_stream;
mod send_stream;
mod waiters;

pub use connection::Connection;
pub use endpoint::Endpoint;
pub use handshake::{Connecting, Incoming, IncomingFuture, RetryError, ZeroRttAccepted};
pub use recv_stream::RecvStream;
pub use send_stream::SendStream;
