//! The threads of [`Datapath::serve`](crate::Datapath::serve): one pinned worker for each CPU,
//! with a single-threaded tokio runtime.

pub(crate) mod acceptor;
pub(crate) mod placement;
pub(crate) mod server;
mod traffic;
pub(crate) mod worker;
