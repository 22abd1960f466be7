//! How much the clients may hold, from what this process is allowed.

use std::{fs, num::NonZeroU64, path::Path};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use quicpath_app::{Budget, Resource};
use rustix::process::{self, getrlimit};

use crate::values;

/// The rest is for packet buffers, the allocator's slack, the kernel, and an older process.
const MEMORY_DIVISOR: u64 = 3;
/// For the clients of the metrics and of the counters, a takeover, and binding queues again.
const OPERATOR_DESCRIPTORS: u64 = 192;
/// A worker's runtime, AF_XDP sockets and io_uring, and its disk reads that are still ending.
const WORKER_DESCRIPTORS: u64 = 16;
const QLOG_DESCRIPTORS: u64 = 1000;

#[derive(clap::Args)]
pub(crate) struct LimitFlags {
    /// Refuse QUIC connections beyond this many
    #[arg(long, value_name = "N", default_value = "65536")]
    max_connections: NonZeroU64,

    /// The memory that all clients together may hold, such as 512MiB [default: a third of what the process may use]
    #[arg(long, value_name = "SIZE", value_parser = values::parse_memory)]
    max_memory: Option<ByteSize>,

    /// The open files and TCP connections that all clients together may hold [default: what `ulimit -Hn` leaves]
    #[arg(long, value_name = "N")]
    max_descriptors: Option<NonZeroU64>,
}

impl LimitFlags {
    pub(crate) fn memory(&self) -> u64 {
        (self.max_memory).map_or_else(|| usable_memory() / MEMORY_DIVISOR, |size| size.0)
    }

    /// Refuses limits that could never take effect.
    pub(crate) fn check(&self) -> Result<()> {
        let (memory, usable) = (ByteSize(self.memory()), ByteSize(usable_memory()));
        ensure!(
            memory <= usable,
            "--max-memory is {memory}, but this process may use only {usable}; lower it, or leave it out"
        );
        let allowed = getrlimit(process::Resource::Nofile).maximum;
        if let Some((wanted, allowed)) = self.max_descriptors.zip(allowed) {
            ensure!(
                wanted.get() <= allowed,
                "--max-descriptors is {wanted}, but this process may open only {allowed}; lower it, or raise `ulimit -Hn`"
            );
        }
        Ok(())
    }

    /// Call it once the server has opened its own descriptors.
    pub(crate) fn apply(&self, budget: &Budget, workers: usize, has_qlog: bool) {
        let allowed = getrlimit(process::Resource::Nofile).current;
        let open = fs::read_dir("/proc/self/fd").map_or(0, Iterator::count) as u64;
        let left = allowed.unwrap_or(u64::MAX).saturating_sub(open);
        let reserve = OPERATOR_DESCRIPTORS
            + WORKER_DESCRIPTORS * workers as u64
            + if has_qlog { QLOG_DESCRIPTORS } else { 0 };
        // The budget may be overdrawn by an eighth.
        let room = (left - reserve.min(left / 2)) / 9 * 8;
        let descriptors = self.max_descriptors.map_or(room, NonZeroU64::get);
        if descriptors > room {
            tracing::warn!(
                "clients get only {room} descriptors, so that the server keeps some; raise `ulimit -Hn`"
            );
        }
        budget.set_limit(Resource::Descriptors, descriptors.min(room));
        budget.set_limit(Resource::Memory, self.memory());
        budget.set_limit(Resource::Connections, self.max_connections.get());
    }
}

/// The least of the machine's memory, the process's own limits and those of its cgroups.
fn usable_memory() -> u64 {
    let machine = rustix::system::sysinfo();
    let machine = machine.totalram.saturating_mul(machine.mem_unit.into());
    let own = [process::Resource::As, process::Resource::Data].map(|it| getrlimit(it).current);
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let cgroups = cgroup_limit(&membership, Path::new("/sys/fs/cgroup"));
    (own.into_iter().chain([cgroups]).flatten()).fold(machine, u64::min)
}

/// The tightest limit of the process's cgroup and its ancestors, in version 2 or 1. In a container
/// the mount's root is the container's own group, and is found as the last ancestor.
fn cgroup_limit(membership: &str, mount: &Path) -> Option<u64> {
    let mut files = Vec::new();
    for line in membership.lines() {
        let (folder, names, group) = match Vec::from_iter(line.splitn(3, ':'))[..] {
            [_, "", group] => ("", &["memory.max", "memory.high"][..], group),
            [_, "memory", group] => ("memory", &["memory.limit_in_bytes"][..], group),
            _ => continue,
        };
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let group = mount.join(folder).join(group);
            files.extend(names.iter().map(|name| group.join(name)));
        }
    }
    let number = |file| fs::read_to_string(file).ok()?.trim().parse().ok();
    files.into_iter().filter_map(number).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_cgroup_above_the_process_decides() {
        let mount = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("a.slice/memory.max", "900\n"),
            ("a.slice/b.service/memory.max", "max\n"),
            ("a.slice/c.service/memory.high", "700\n"),
            ("memory/memory.limit_in_bytes", "500\n"),
        ] {
            let file = mount.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, limit).unwrap();
        }
        let limit = |membership| cgroup_limit(membership, mount.path());
        assert_eq!(limit("0::/a.slice/b.service\n"), Some(900));
        assert_eq!(limit("0::/a.slice/c.service\n"), Some(700));
        assert_eq!(limit("5:cpu:/a.slice\n4:memory:/pod/7\n0::/\n"), Some(500));
        assert_eq!(limit("0::/\n"), None);
    }
}
