//! The front ends, which put a QUIC stack on a lane. No other layer imports a stack:
//! those above only pass on the types that are re-exported here.
//!
//! A new stack gets a folder beside `quinn/` and `direct/`, and drives
//! [`Lane`](crate::lane::seam::Lane).

mod crypto;
pub mod direct;
mod endpoints;
mod quinn;
mod reactor;
mod socket;
mod spin;

pub(crate) use ::quinn::{Endpoint, EndpointConfig, ServerConfig};

pub use self::socket::Socket;
pub(crate) use self::{
    endpoints::{Endpoints, Engine, set_token_key},
    socket::FrontEndSettings,
};
