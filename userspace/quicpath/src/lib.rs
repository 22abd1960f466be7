//! A faster datapath for [quinn].
//!
//! An XDP program steers QUIC packets into AF_XDP sockets, and ordinary [`quinn::Endpoint`]s run
//! on those. Where XDP cannot run, kernel sockets carry the packets. One line moves a program over:
//!
//! ```no_run
//! # async fn serve(config: quinn::ServerConfig) -> std::io::Result<()> {
//! # let endpoint_config = quinn::EndpointConfig::default();
//! # let runtime = std::sync::Arc::new(quinn::TokioRuntime);
//! let socket = std::net::UdpSocket::bind("[::]:443")?;
//! // This was quinn::Endpoint::new.
//! let endpoint = quicpath::endpoint(endpoint_config, Some(config), socket, runtime)?;
//! while let Some(incoming) = endpoint.accept().await {
//!     tokio::spawn(async move { incoming.await });
//! }
//! # Ok(())
//! # }
//! ```
//!
//! | Way | Call | What runs where |
//! |---|---|---|
//! | The one call | [`endpoint`], [`server`], [`client`] or [`socket`] | Any number of endpoints, on your sockets and your runtime |
//! | One accept loop | [`Datapath::into_acceptor`] | A worker thread for each CPU, and one accept loop on your runtime |
//! | An endpoint on each core | [`Datapath::serve`] | Your code on each worker, with quinn or the faster [`direct`] engine |
//!
//! [`Builder`] has the settings for the last two, and makes a [`Datapath`]. After the one call,
//! [`drop_capabilities`] gives up the privileges that it needed.
//!
//! # Cargo features
//!
//! `xdp`, on by default, builds the BPF programs and AF_XDP, and needs clang and libelf.
//! Without it the API is the same, and the back ends are io_uring and plain sockets. Workers then
//! pass each other's packets on in user space, and nothing drops junk in the kernel.
//! [`Datapath::fallbacks`] says so.
//!
//! `observe`, on by default, adds the answers to `quicpath stats`, `Builder::observe` and the
//! Prometheus metrics, and brings hyper.
//!
//! `noq` adds `noq_endpoint`, `Datapath::serve_noq` and their kin, for noq in place of quinn.
//!
//! `h3` implements the h3 crate's transport traits for the direct engine.
//!
//! # Reading the source
//!
//! `docs/architecture.md` has the layers, and follows a packet through them. Start at `lane/mod.rs`.

// Without AF_XDP nothing reads frames, and without an observer nothing lists the sources. The code
// for them is the same in every build.
#![cfg_attr(not(all(feature = "xdp", feature = "observe")), allow(dead_code))]

mod bpf;
mod error;
mod fallback;
mod host;
mod io;
mod lane;
mod one_call;
mod packet;
mod runtime;
mod setup;
mod stack;
mod sync;
mod takeover;

pub use bpf::sources::Sources;
pub use error::{BoxError, Error};
pub use fallback::{Fallback, FallbackKind};
pub use host::capabilities::drop_capabilities;
pub use io::xsk::{
    hook::{hold, release},
    plan::ZeroCopy,
};
pub use ipnet::IpNet;
pub use lane::router::Tx;
pub use one_call::{client, endpoint, server, socket};
#[cfg(feature = "noq")]
pub use one_call::{noq_client, noq_endpoint, noq_server, noq_socket};
pub use packet::{
    counters::{self, Counters},
    lease::{Direction, KernelFlow, NoLease},
};
pub use runtime::{acceptor::Acceptor, server::Server, worker::Worker};
#[cfg(feature = "observe")]
pub use setup::observer::{self as observe, Metric, MetricKind};
pub use setup::{
    builder::{Backend, Builder},
    datapath::Datapath,
    doctor::{Diagnosis, Finding, NicVerdict, RunningServer},
    monitor::{Monitor, Stats},
};
pub use stack::{Keys, Socket, direct};
pub use takeover::{names::call_servers, predecessor::Predecessor};
