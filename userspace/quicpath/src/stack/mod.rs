//! The front ends, which put a QUIC stack on a lane. No other layer imports a stack:
//! those above only pass on the types that are re-exported here.
//!
//! A new stack gets a folder beside `quinn/`, `noq/` and `direct/`. It drives
//! [`Lane`](crate::lane::seam::Lane) itself, or through `shared/` if many tasks use its socket.

pub mod direct;
mod endpoints;
mod home;
#[cfg(feature = "noq")]
mod noq;
mod quinn;
mod reactor;
mod shared;
mod socket;
mod spin;

pub(crate) use ::quinn::{Endpoint, EndpointConfig, Incoming, ServerConfig};

pub use self::{endpoints::Keys, socket::Socket};
pub(crate) use self::{
    endpoints::{Endpoints, Engine, EngineConfig},
    socket::{FrontEndSettings, Owner, current_runtime},
};
