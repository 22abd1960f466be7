//! The place where the operator's own XDP program looks for ours.

use std::{fmt, path::PathBuf};

/// One entry of a pinned `BPF_MAP_TYPE_PROG_ARRAY`.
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
