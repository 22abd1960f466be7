//! The BPF programs, their maps, and the rules on which sources are let in.

pub(crate) mod filter;
pub(crate) mod rules;
pub(crate) mod sources;
#[cfg_attr(not(feature = "xdp"), path = "absent.rs")]
pub(crate) mod steering;

use std::{fmt, path::PathBuf};

/// Where the operator's own XDP program looks for ours: one entry of a pinned `BPF_MAP_TYPE_PROG_ARRAY`.
#[derive(Debug, Clone)]
pub(crate) struct Slot {
    pub(crate) map: PathBuf,
    pub(crate) index: u32,
}

impl fmt::Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "slot {} of {:?}", self.index, self.map)
    }
}
