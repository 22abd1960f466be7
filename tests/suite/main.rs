//! quicpath against the real kernel, in labs of its own. Run with `cargo xtask test`.

mod benchmark;
mod capture;
mod changes;
mod conformance;
mod dialling;
mod fallback;
mod frames;
mod guest;
mod host_network;
mod http3;
mod inspection;
mod library;
mod pacing;
mod rings;
mod start_up;
mod steering;
mod support;
mod transfers;
mod uring;
