//! The front end for noq 1. A connection's paths share one generator, so all their IDs name its worker.

mod adapter;
mod crypto;
mod endpoint;
