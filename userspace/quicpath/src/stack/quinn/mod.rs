//! The front end for quinn 0.11.
//!
//! quinn shares its socket between an endpoint's task and every connection's, and never says when
//! to flush. So the lane is behind a mutex here, and a task of ours does the flushing.

mod adapter;
mod buffers;
mod busy_poll;
mod endpoint;
mod gather;
mod parked;
