//! The front ends, which put a QUIC stack on a lane. No other layer imports a stack:
//! those above only pass on the types that are re-exported here.
//!
//! A new stack gets a folder beside `quinn/`, and drives [`Lane`](crate::lane::seam::Lane).

mod quinn;
mod reactor;

pub(crate) use ::quinn::{Endpoint, EndpointConfig, ServerConfig};

pub use self::quinn::socket::Socket;
pub(crate) use self::quinn::{
    endpoints::{Endpoints, set_token_key},
    socket::FrontEndSettings,
};
