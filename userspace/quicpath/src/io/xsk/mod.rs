//! AF_XDP: one UMEM for each queue, and one socket for each lane that reads the queue.
//!
//! Packets cross `rings` and `frames`, and each batch goes back to its `queue`. The rest is set-up:
//! `plan` decides what a NIC can do, `binder` carries that out with a `hook` and `sockets`, and
//! `fast_path` has a binder for each NIC.

mod binder;
mod calls;
pub(crate) mod drops;
pub(crate) mod fast_path;
mod frames;
pub(crate) mod hook;
mod layout;
pub(crate) mod mailbox;
mod mapped;
pub(crate) mod plan;
pub(crate) mod queue;
pub(crate) mod reach;
pub(crate) mod rings;
mod sockets;
#[cfg(all(test, feature = "xdp"))]
mod tests;
mod watchdog;
