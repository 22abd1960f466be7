//! What the kernel knows of this host: links, qdiscs, NICs and their drivers, CPUs and privileges.

pub(crate) mod addresses;
pub(crate) mod clock;
pub(crate) mod container;
pub(crate) mod cpus;
pub(crate) mod devices;
pub(crate) mod drivers;
pub(crate) mod hazards;
pub(crate) mod huge_pages;
pub(crate) mod link;
mod netlink;
pub(crate) mod nic;
pub(crate) mod privilege;
pub(crate) mod qdiscs;
pub(crate) mod receive_rings;
pub(crate) mod socket_buffers;
pub(crate) mod sys;
pub(crate) mod user;
pub(crate) mod watcher;
