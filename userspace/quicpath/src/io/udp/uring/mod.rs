//! The kernel socket on io_uring. In this folder a ring is always io_uring's.

mod buffers;
pub(crate) mod driver;
pub(crate) mod probe;
pub(crate) mod ring;
