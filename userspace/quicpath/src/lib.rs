//! A faster datapath for [quinn].
//!
//! An XDP program steers QUIC packets by connection ID into AF_XDP sockets, and ordinary
//! [`quinn::Endpoint`]s run on those. Where XDP cannot run, io_uring or a plain socket does.
//! One line moves a server over:
//!
//! ```no_run
//! # async fn serve(config: quinn::ServerConfig) -> std::io::Result<()> {
//! # let address = "192.0.2.1:443".parse().unwrap();
//! let endpoint = quicpath::server(config, address)?; // was quinn::Endpoint::server
//! while let Some(incoming) = endpoint.accept().await {
//!     tokio::spawn(async move { incoming.await });
//! }
//! # Ok(())
//! # }
//! ```
//!
//! | Step | Call | What runs where |
//! |---|---|---|
//! | 1 | [`server`] | One endpoint, on your runtime |
//! | 2 | [`Datapath::into_acceptor`] | A worker thread for each CPU, and one accept loop on your runtime |
//! | 3 | [`Datapath::serve`] | Your code on each worker, with quinn or the faster [`direct`] engine |
//!
//! [`Builder`] has the settings, and makes a [`Datapath`].
//!
//! # Cargo features
//!
//! `xdp`, on by default, builds the BPF programs and AF_XDP, and needs clang and libelf.
//! Without it the API is the same, and the back ends are io_uring and plain sockets. Workers then
//! pass each other's packets on in user space, and nothing drops junk in the kernel.
//! [`Datapath::fallbacks`] says so.
//!
//! `observe`, on by default, adds `Builder::observe` and the Prometheus metrics, and brings hyper.
//!
//! `noq` adds `noq_server`, `Datapath::serve_noq` and their kin, for noq in place of quinn.
//!
//! `h3` implements the h3 crate's transport traits for the direct engine.
//!
//! # The layers
//!
//! The source has one folder for each layer. A layer imports only from those below it.
//!
//! | Folder | Its job |
//! |---|---|
//! | `setup/` | [`Builder`] to [`Datapath`]: checks the settings, chooses the back end; the doctor; [`Monitor`] |
//! | `runtime/` | [`Server`] and [`Worker`]: threads, their CPUs, wake-up moderation |
//! | `stack/` | Puts a QUIC stack on a lane. The layers above get its types only from here |
//! | `takeover/` | Keys, and handing the ports to a new process |
//! | `lane/` | One worker's share of one address: receive, reserve and commit, flush |
//! | `io/` | AF_XDP sockets (`xsk/`), and kernel sockets with or without io_uring (`udp/`) |
//! | `bpf/` | Loads the BPF programs and keeps their maps |
//! | `host/` | Links, qdiscs, NICs and their drivers, CPUs, privileges |
//! | `packet/` | Datagrams, headers, connection IDs, counters. No I/O |
//!
//! `lane/seam.rs` is the interface between the datapath and a stack. Below it there is no QUIC
//! stack and no async runtime, and the caller supplies the time.
//!
//! # One packet, in and out
//!
//! 1. The XDP program finds the flow's lease, which the flow has earned by getting through the
//!    kernel. It reads the worker's number from the connection ID, and redirects the frame to that
//!    worker's RX ring.
//! 2. quinn polls its socket (`stack/quinn/adapter.rs`), which asks the lane to receive
//!    (`lane/seam.rs`).
//! 3. The receiver (`lane/receiver.rs`) reads each input in turn from the device (`io/device.rs`).
//!    The RX ring lends it the frame (`io/xsk/rings.rs`), and it takes the headers off
//!    (`packet/headers.rs`).
//! 4. The datagram is copied into one of quinn's buffers (`stack/shared/buffers.rs`), and the frame
//!    goes back to the kernel.
//! 5. quinn hands its answer to the adapter, which reserves room for it. The sender
//!    (`lane/sender.rs`) checks the peer's rate, and chooses the TX ring if the flow has a lease
//!    for that too (`lane/router.rs`), or else the kernel socket.
//! 6. The adapter commits the answer. The sender writes headers and datagram into a free frame.
//! 7. When the worker's other tasks have added theirs, the adapter flushes: the frames go on the TX
//!    ring, and a system call wakes the driver if it needs that.

// Without AF_XDP nothing reads frames, and without an observer nothing lists the sources. The code
// for them is the same in every build.
#![cfg_attr(not(all(feature = "xdp", feature = "observe")), allow(dead_code))]

mod bpf;
mod error;
mod fallback;
mod host;
mod io;
mod lane;
mod packet;
mod runtime;
mod setup;
mod stack;
mod sync;
mod takeover;

pub use bpf::sources::Sources;
pub use error::{BoxError, Error};
pub use fallback::{Fallback, FallbackKind};
pub use io::xsk::plan::ZeroCopy;
pub use ipnet::IpNet;
pub use lane::router::Tx;
pub use packet::{
    counters::{self, Counters},
    lease::{Direction, KernelFlow, NoLease},
};
pub use runtime::{acceptor::Acceptor, server::Server, worker::Worker};
#[cfg(feature = "observe")]
pub use setup::observer::{self as observe, Metric, MetricKind};
#[cfg(feature = "noq")]
pub use setup::start::noq_server;
pub use setup::{
    builder::{Backend, Builder},
    datapath::Datapath,
    doctor::{Diagnosis, Finding},
    monitor::{Monitor, Stats},
    start::server,
};
pub use stack::{Keys, Socket, direct};
pub use takeover::{names::call_servers, predecessor::Predecessor};
