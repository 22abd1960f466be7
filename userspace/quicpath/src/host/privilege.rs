//! The privileges that steering and AF_XDP need, and how the process gives them up.

use std::{collections::BTreeSet, io, thread};

use nix::unistd;
use rustix::{
    io::Errno,
    process::{
        Gid, Uid, dumpable_behavior, geteuid, getgroups, parent_process_death_signal,
        set_dumpable_behavior, set_parent_process_death_signal,
    },
    thread::{
        CapabilitySet, CapabilitySets, capabilities, set_capabilities, set_thread_groups,
        set_thread_res_gid, set_thread_res_uid,
    },
};

use super::{capabilities::keep_only, sys};
use crate::error::{During, Error};

pub(crate) const FOR_STEERING: CapabilitySet = CapabilitySet::BPF.union(CapabilitySet::NET_ADMIN);
pub(crate) const FOR_XDP: CapabilitySet = FOR_STEERING.union(CapabilitySet::NET_RAW);
const NO_CAPABILITIES: CapabilitySets = CapabilitySets {
    effective: CapabilitySet::empty(),
    permitted: CapabilitySet::empty(),
    inheritable: CapabilitySet::empty(),
};

/// Checks that this build has the BPF programs, and this process the capabilities for them.
pub(crate) fn require(needed: CapabilitySet, needed_by: &'static str) -> Result<(), Error> {
    if !cfg!(feature = "xdp") {
        return Err(missing_feature(needed_by));
    }
    require_capabilities(needed, needed_by)
}

/// Asks first, because the kernel's `EPERM` does not say which capability it missed.
pub(super) fn require_capabilities(
    needed: CapabilitySet,
    needed_by: &'static str,
) -> Result<(), Error> {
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

pub(crate) fn missing_feature(needed_by: &str) -> Error {
    Error::unavailable(
        format!("{needed_by} needs quicpath's cargo feature `xdp`, which this build lacks"),
        "add `features = [\"xdp\"]` to quicpath in Cargo.toml",
    )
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

/// The first namespace maps every user ID to itself.
fn is_in_user_namespace() -> bool {
    let map = std::fs::read_to_string("/proc/self/uid_map");
    map.is_ok_and(|map| !map.split_whitespace().eq(["0", "0", "4294967295"]))
}

/// An ordinary user without capabilities, whom the process can become for good.
#[derive(Debug, Clone)]
pub(crate) struct User {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) groups: Vec<u32>,
}

impl User {
    /// Foresees the usual reason for [`Self::assume`] to fail.
    pub(crate) fn check(&self) -> Result<(), Error> {
        let held = capabilities(None).during("read capabilities")?.effective;
        let uids = unistd::getresuid().during("read the user IDs")?;
        let gids = unistd::getresgid().during("read the group IDs")?;
        let has_uid = [uids.real, uids.effective, uids.saved].contains(&self.uid.into());
        let has_gid = [gids.real, gids.effective, gids.saved].contains(&self.gid.into());
        if (has_uid || held.contains(CapabilitySet::SETUID))
            && (has_gid && self.has_groups() || held.contains(CapabilitySet::SETGID))
        {
            return Ok(());
        }
        Err(self.refusal(&Errno::PERM.into()))
    }

    /// Runs `trial` on a thread that alone has become this user.
    pub(crate) fn try_as<T: Send>(&self, trial: impl FnOnce() -> T + Send) -> Result<T, Error> {
        self.check()?;
        let as_user = || {
            self.change_ids_of_thread()
                .map_err(|errno| self.refusal(&errno.into()))?;
            Ok(trial())
        };
        // The kernel clears it for the whole process when any thread changes its user.
        let dumpable = dumpable_behavior().during("read whether core dumps are allowed")?;
        let ended = thread::scope(|scope| {
            let thread = thread::Builder::new().spawn_scoped(scope, as_user);
            thread.map(thread::ScopedJoinHandle::join)
        });
        let _ = set_dumpable_behavior(dumpable);
        (ended.during("start a thread")?).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// The primary group counts whether or not it is listed among the others.
    fn has_groups(&self) -> bool {
        let with_primary =
            |groups: Vec<u32>| BTreeSet::from_iter(groups.into_iter().chain([self.gid]));
        getgroups().is_ok_and(|held| {
            with_primary(held.into_iter().map(Gid::as_raw).collect())
                == with_primary(self.groups.clone())
        })
    }

    fn refusal(&self, cause: &io::Error) -> Error {
        let Self { uid, gid, groups } = self;
        if geteuid().as_raw() == *uid {
            return Error::unavailable(
                format!(
                    "cannot give user {uid} the group {gid} and the groups {groups:?}: {cause}"
                ),
                "start as root, or with exactly those groups",
            );
        }
        Error::unavailable(
            format!("cannot become user {uid}: {cause}"),
            "start as root, or as that user",
        )
    }

    /// Turns every thread into this user. The C library changes the IDs of all.
    pub(crate) fn assume(&self) -> Result<(), Error> {
        self.check()?;
        // First, since a thread that is no longer root cannot empty its bounding set.
        keep_only(CapabilitySet::SETUID | CapabilitySet::SETGID)?;
        let death_signal = parent_process_death_signal().during("read the death signal")?;
        self.change_ids().map_err(|cause| self.refusal(&cause))?;
        // A change of user clears it.
        set_parent_process_death_signal(death_signal).during("keep the death signal")?;
        keep_only(CapabilitySet::empty())
    }

    fn change_ids(&self) -> io::Result<()> {
        let (uid, gid) = (self.uid.into(), self.gid.into());
        if !self.has_groups() {
            unistd::setgroups(&Vec::from_iter(self.groups.iter().map(|&gid| gid.into())))?;
        }
        unistd::setresgid(gid, gid, gid)?;
        Ok(unistd::setresuid(uid, uid, uid)?)
    }

    fn change_ids_of_thread(&self) -> rustix::io::Result<()> {
        let (uid, gid) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid));
        if !self.has_groups() {
            let groups = self.groups.iter().copied().map(Gid::from_raw_unchecked);
            set_thread_groups(&Vec::from_iter(groups))?;
        }
        // Only the effective IDs, so that the user can neither signal nor trace this thread.
        set_thread_res_gid(None, gid, None)?;
        set_thread_res_uid(None, uid, None)?;
        set_capabilities(None, NO_CAPABILITIES)
    }
}
