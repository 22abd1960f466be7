//! The capabilities that steering and AF_XDP need.

use rustix::thread::{CapabilitySet, capabilities};

use crate::{Error, error::During};

pub(crate) const FOR_STEERING: CapabilitySet = CapabilitySet::BPF.union(CapabilitySet::NET_ADMIN);
pub(crate) const FOR_XDP: CapabilitySet = FOR_STEERING.union(CapabilitySet::NET_RAW);

/// Asks first, because the kernel's `EPERM` does not say which capability it missed.
pub(crate) fn require(needed: CapabilitySet, needed_by: &'static str) -> Result<(), Error> {
    let mut held = capabilities(None).during("read capabilities")?.effective;
    if held.contains(CapabilitySet::SYS_ADMIN) {
        held |= CapabilitySet::BPF;
    }
    let missing: Vec<String> = (needed.difference(held).iter_names())
        .map(|(name, _)| format!("CAP_{name}"))
        .collect();
    if missing.is_empty() {
        return Ok(());
    }
    Err(Error::MissingPrivilege {
        needed_by,
        missing: missing.join(", "),
    })
}
