//! The next hop to each peer, as the kernel would choose it.
//!
//! Workers never wait for netlink. They hand a query to the routing thread, send through the
//! kernel meanwhile, and pick the answer up with a later packet.

pub(crate) mod cache;
pub(crate) mod query;
pub(crate) mod resolver;
pub(crate) mod watcher;
