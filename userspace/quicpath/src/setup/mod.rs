//! From settings to a running datapath. A `Builder` and the host's facts give a `Plan`. The doctor
//! prints that, `Builder::check` reports it, and `bind` carries it out as a `Datapath`.
//!
//! The one call has no settings, and gives the caller's socket a `seat`.

mod bind;
pub(crate) mod builder;
mod container;
pub(crate) mod datapath;
pub(crate) mod doctor;
mod lanes;
pub(crate) mod monitor;
#[cfg(not(feature = "observe"))]
#[path = "no_observer.rs"]
mod observer;
#[cfg(feature = "observe")]
pub mod observer;
mod plan;
pub(crate) mod seat;
mod start;
