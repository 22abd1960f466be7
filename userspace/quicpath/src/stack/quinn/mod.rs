//! The front end for quinn 0.11.

mod adapter;
mod crypto;
mod endpoint;
mod runtime;

pub(super) use self::crypto::endpoint_config;
