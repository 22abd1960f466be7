//! The threads of [`Datapath::serve`](crate::Datapath::serve): one pinned worker for each CPU,
//! with a single-threaded tokio runtime.

pub(crate) mod acceptor;
mod arrivals;
pub(crate) mod job;
mod moderation;
pub(crate) mod placement;
pub(crate) mod server;
pub(crate) mod worker;
