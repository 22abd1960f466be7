//! The front ends, which put a QUIC stack on a lane. No other layer imports a stack:
//! those above only pass on the types that are re-exported here.
//!
//! A front end drives [`Lane`](crate::lane::Lane) itself, as `direct/` does, or through `shared.rs`
//! if many tasks use its socket.

mod alike;
mod buffers;
pub mod direct;
mod gather;
mod likeness;
#[cfg(feature = "noq")]
mod noq;
mod parked;
mod quinn;
mod reactor;
mod shared;
mod side_queue;
mod socket;

pub(crate) use ::quinn::{Endpoint, EndpointConfig, Incoming, ServerConfig};

#[cfg(feature = "noq")]
pub(crate) use self::noq::noq_socket;
pub(crate) use self::quinn::quinn_socket;
pub(crate) use self::socket::{Engine, EngineConfig, FrontEndSettings, Owner, current_runtime};
pub use self::socket::{Keys, Socket};
