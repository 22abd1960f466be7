//! A lane for the stacks that have a task for each connection: quinn and noq.
//!
//! They share their socket between an endpoint's task and every connection's, and never say when
//! to flush. So the lane is behind a mutex here, and a task of ours does the flushing.

mod buffers;
mod busy_poll;
mod gather;
mod lane;
mod parked;
mod side_queue;
mod state;
mod wait;

pub(super) use self::{lane::SharedLane, wait::Wait};
