//! quicpath against the real kernel, in labs of its own. Run with `cargo xtask test`.

mod allocations;
mod balancer;
mod benchmark;
mod capture;
mod changes;
mod configuration;
mod conformance;
mod defence;
mod dialling;
mod fallback;
mod files;
mod frames;
mod guest;
mod host_network;
mod http3;
mod inspection;
mod library;
mod operations;
mod pacing;
mod rings;
mod start_up;
mod steering;
mod support;
mod transfers;
mod upgrade;
mod uring;
