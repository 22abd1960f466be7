//! The capabilities and limits that steering and AF_XDP need.

use rustix::{
    io::Errno,
    process::{Resource, getrlimit},
    thread::{CapabilitySet, capabilities},
};

use super::sys;
use crate::error::{During, Error};

pub(crate) const MEMLOCK_REMEDY: &str = "grant CAP_IPC_LOCK, or run `ulimit -l unlimited`";

pub(crate) const FOR_STEERING: CapabilitySet = CapabilitySet::BPF.union(CapabilitySet::NET_ADMIN);
pub(crate) const FOR_XDP: CapabilitySet = FOR_STEERING.union(CapabilitySet::NET_RAW);

/// Asks first, because the kernel's `EPERM` does not say which capability it missed.
pub(crate) fn require(needed: CapabilitySet, needed_by: &'static str) -> Result<(), Error> {
    if is_in_user_namespace() {
        return Err(Error::unavailable(
            format!("{needed_by} needs capabilities that no user namespace can give"),
            "run outside the rootless container",
        ));
    }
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

/// A container's seccomp profile may deny the call to a process that has the capabilities.
pub(crate) fn require_bpf_call() -> Result<(), Error> {
    match sys::try_bpf() {
        Err(cause)
            if matches!(
                cause.raw_os_error(),
                Some(libc::EPERM | libc::EACCES | libc::ENOSYS)
            ) =>
        {
            Err(Error::unavailable(
                format!("a seccomp filter or the kernel denies the bpf system call: {cause}"),
                "allow bpf",
            ))
        }
        _ => Ok(()),
    }
}

pub(crate) fn require_xdp_socket() -> Result<(), Error> {
    match sys::xdp_socket() {
        Err(cause @ (Errno::PERM | Errno::ACCESS | Errno::AFNOSUPPORT)) => Err(Error::unavailable(
            format!("a seccomp filter or the kernel denies AF_XDP sockets: {cause}"),
            "allow that address family, on a kernel with CONFIG_XDP_SOCKETS",
        )),
        _ => Ok(()),
    }
}

pub(crate) fn require_locked_memory(bytes: u64) -> Result<(), Error> {
    match getrlimit(Resource::Memlock).current {
        Some(limit) if limit < bytes && require(CapabilitySet::IPC_LOCK, "").is_err() => {
            Err(Error::unavailable(
                format!(
                    "the limit on locked memory is {} KiB, and AF_XDP needs {} KiB",
                    limit / 1024,
                    bytes / 1024
                ),
                MEMLOCK_REMEDY,
            ))
        }
        _ => Ok(()),
    }
}

/// The first namespace maps every user ID to itself.
fn is_in_user_namespace() -> bool {
    let map = std::fs::read_to_string("/proc/self/uid_map");
    map.is_ok_and(|map| !map.split_whitespace().eq(["0", "0", "4294967295"]))
}
