//! A worker's kernel UDP socket: the slow path beside AF_XDP, and the whole datapath without it.

pub(crate) mod batch;
pub(crate) mod bind;
mod control;
pub(crate) mod given;
mod messages;
pub(crate) mod shortcut;
pub(crate) mod socket;
pub(crate) mod uring;
