//! The BPF programs, their maps, and the rules on which sources are let in.

pub(crate) mod filter;
pub(crate) mod losses;
pub(crate) mod rules;
pub(crate) mod slot;
pub(crate) mod sources;
#[cfg_attr(not(feature = "xdp"), path = "absent.rs")]
pub(crate) mod steering;
