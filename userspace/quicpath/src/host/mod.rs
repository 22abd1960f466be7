//! What the kernel knows of this host: links, routes, NICs and their drivers, CPUs and privileges.

pub(crate) mod clock;
pub(crate) mod container;
pub(crate) mod cpus;
pub(crate) mod drivers;
pub(crate) mod huge_pages;
pub(crate) mod link;
pub(crate) mod lookup;
mod netlink;
pub(crate) mod nic;
pub(crate) mod privilege;
pub(crate) mod routes;
pub(crate) mod socket_buffers;
pub(crate) mod sys;
pub(crate) mod user;
