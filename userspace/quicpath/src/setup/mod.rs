//! From settings to a running datapath: `Builder`, checked into a `Config`, bound as a `Datapath`.

pub(crate) mod backend;
mod bind;
pub(crate) mod builder;
mod check;
mod config;
mod container_advice;
pub(crate) mod datapath;
pub(crate) mod doctor;
pub(crate) mod drop_in;
mod lanes;
pub(crate) mod monitor;
#[cfg(not(feature = "observe"))]
#[path = "no_observer.rs"]
mod observer;
#[cfg(feature = "observe")]
pub mod observer;
mod start;
