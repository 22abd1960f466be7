//! From settings to a running datapath: `Builder`, checked into a `Config`, bound as a `Datapath`.

pub(crate) mod backend;
mod bind;
pub(crate) mod builder;
mod check;
mod config;
pub(crate) mod datapath;
pub(crate) mod doctor;
mod lanes;
pub(crate) mod monitor;
mod start;
