//! The measuring engine of `quicpath perf`, `quicpath trial` and the benchmark.
//!
//! A [`load`] runs against a server, between two readings of its [`machine`]'s meters. That makes a
//! sample. Samples come in [`pairs`], of which one half is usually from [`stock`] quinn, and their
//! figures become [`text`]. Starting the servers, and reaching them, is left to the caller.

pub mod load;
pub mod machine;
pub mod pairs;
pub mod stock;
pub mod text;
