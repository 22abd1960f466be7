//! AF_XDP: one UMEM for each queue, and one socket for each lane that reads the queue.
//!
//! Packets cross `rings` and `frames`, and each batch goes back to its `queue`. The rest is set-up.

#[cfg(not(feature = "xdp"))]
mod absent;
pub(crate) mod binder;
mod calls;
pub(crate) mod drops;
pub(crate) mod fast_path;
#[cfg(feature = "xdp")]
mod frames;
mod hook;
pub(crate) mod interface;
pub(crate) mod layout;
pub(crate) mod mailbox;
#[cfg(feature = "xdp")]
mod mapped;
pub(crate) mod modes;
pub(crate) mod plan;
#[cfg(feature = "xdp")]
pub(crate) mod queue;
mod reach;
#[cfg(feature = "xdp")]
pub(crate) mod rings;
#[cfg(feature = "xdp")]
mod sockets;
#[cfg(all(test, feature = "xdp"))]
mod tests;
pub(crate) mod watchdog;

#[cfg(not(feature = "xdp"))]
pub(crate) use absent::{queue, rings, sockets};
