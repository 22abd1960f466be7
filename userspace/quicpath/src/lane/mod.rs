//! A lane is one worker's share of one listening address: all that lies behind one QUIC endpoint.
//!
//! [`seam::Lane`] is what a QUIC stack is given. Nothing here or below knows a stack or an async
//! runtime.

mod capture;
pub(crate) mod flows;
pub(crate) mod gate;
mod lease;
pub(crate) mod misrouted;
mod order;
pub(crate) mod pacing;
pub(crate) mod parts;
pub(crate) mod pcapng;
mod peer_table;
pub(crate) mod receiver;
pub(crate) mod router;
pub(crate) mod seam;
pub(crate) mod sender;
pub(crate) mod sink;
#[cfg(all(test, feature = "xdp"))]
mod tests;
mod witnesses;
