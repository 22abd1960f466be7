//! AF_XDP: one UMEM for each queue, and one socket for each lane that reads the queue.
//!
//! Packets cross `rings` and `frames`, and each batch goes back to its `queue`. The rest is set-up:
//! `choice` picks the NICs, `plan` decides what each can do, and its `binder` carries that out with a
//! `hook` and `sockets`. `nics` has the binders and the seats, and `fast_path` is what lanes hold.

pub(crate) mod binder;
mod bulk;
mod calls;
pub(crate) mod choice;
pub(crate) mod drops;
pub(crate) mod fast_path;
mod follower;
mod frames;
pub(crate) mod hook;
mod layout;
pub(crate) mod mailbox;
mod mapped;
pub(crate) mod nics;
pub(crate) mod plan;
pub(crate) mod queue;
pub(crate) mod reach;
pub(crate) mod rings;
mod sockets;
#[cfg(all(test, feature = "xdp"))]
mod tests;
mod watchdog;
