//! Becomes an ordinary user without capabilities, for good.

use std::fs;

use nix::{
    errno::Errno,
    unistd::{Gid, Uid, geteuid, setgroups, setresgid, setresuid},
};
use rustix::{
    process::{parent_process_death_signal, set_parent_process_death_signal},
    thread::{
        CapabilitySet, CapabilitySets, capabilities, remove_capability_from_bounding_set,
        set_capabilities, set_no_new_privs,
    },
};

use crate::{Error, error::During};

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
        let may_change = held.contains(CapabilitySet::SETUID | CapabilitySet::SETGID);
        match may_change || geteuid().as_raw() == self.uid {
            true => Ok(()),
            false => Err(self.refusal(Errno::EPERM)),
        }
    }

    fn refusal(&self, errno: Errno) -> Error {
        Error::unavailable(
            format!("cannot become user {}: {errno}", self.uid),
            "start as root, or as that user",
        )
    }

    /// The C library changes the IDs of all threads. Capabilities change only in this one, and in
    /// those that it starts from now on.
    pub(crate) fn assume(&self) -> Result<(), Error> {
        for bit in 0..u64::BITS {
            // It takes CAP_SETPCAP. `no_new_privs` makes up for it.
            let _ = remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit));
        }
        let death_signal = parent_process_death_signal().during("read the death signal")?;
        self.change_ids().map_err(|errno| self.refusal(errno))?;
        // A change of user clears it.
        set_parent_process_death_signal(death_signal).during("keep the death signal")?;
        let none = CapabilitySet::empty();
        let sets = CapabilitySets {
            effective: none,
            permitted: none,
            inheritable: none,
        };
        (set_capabilities(None, sets).and(set_no_new_privs(true))).during("drop capabilities")?;
        match some_thread_has_capabilities().during("check the threads' capabilities")? {
            true => Err(Error::unavailable(
                "another thread still has capabilities",
                "bind before any other thread is started",
            )),
            false => Ok(()),
        }
    }

    fn change_ids(&self) -> nix::Result<()> {
        let (uid, gid) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid));
        if geteuid() != uid {
            setgroups(&Vec::from_iter(
                self.groups.iter().copied().map(Gid::from_raw),
            ))?;
            setresgid(gid, gid, gid)?;
        }
        setresuid(uid, uid, uid)
    }
}

fn some_thread_has_capabilities() -> std::io::Result<bool> {
    let has_some = |status: String| {
        let mut permitted = status
            .lines()
            .filter_map(|line| line.strip_prefix("CapPrm:"));
        permitted.any(|bits| !bits.trim().trim_matches('0').is_empty())
    };
    // A thread that has just been joined may be listed for a moment longer.
    for _ in 0..100 {
        let threads = fs::read_dir("/proc/self/task")?.flatten();
        if !threads
            .flat_map(|thread| fs::read_to_string(thread.path().join("status")))
            .any(has_some)
        {
            return Ok(false);
        }
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    Ok(true)
}
