//! Runs the BPF programs in the kernel, with real sockets to steer to.

mod filter;
mod fixtures;
mod leases;
mod model;
