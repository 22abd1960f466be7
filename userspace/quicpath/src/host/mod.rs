//! What the kernel knows of this host: links, qdiscs, NICs and their drivers, CPUs and privileges.

pub(crate) mod capabilities;
pub(crate) mod clock;
pub(crate) mod cpus;
pub(crate) mod devices;
pub(crate) mod drivers;
mod ethtool;
pub(crate) mod held;
pub(crate) mod link;
pub(crate) mod memory;
mod netlink;
pub(crate) mod nic;
pub(crate) mod privilege;
pub(crate) mod sys;
pub(crate) mod watcher;
