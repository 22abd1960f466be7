//! Takes capabilities from every thread of the process. Linux lets a thread change only its own, so
//! a signal has each of the others do that, and `/proc` tells when all have.

use std::{
    collections::HashSet,
    fmt, fs, io,
    path::PathBuf,
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

use rustix::{
    process::geteuid,
    thread::{
        CapabilitySet, CapabilitySets, capabilities, remove_capability_from_bounding_set,
        set_capabilities, set_no_new_privs,
    },
};

use super::sys::signal::Errand;
use crate::{
    error::{During, Error},
    fallback::announce,
};

/// A thread in an uninterruptible call, such as a write to a slow disk, gets the signal late.
const PATIENCE: Duration = Duration::from_secs(20);

/// What threads may keep. It only shrinks, so a late signal does no harm.
static KEPT: AtomicU64 = AtomicU64::new(u64::MAX);

/// Gives up all capabilities for good, in every thread of the process and on any runtime.
///
/// Call it once all endpoints are made. They keep serving by AF_XDP. But nothing can be attached or
/// bound any more, so kernel sockets carry the traffic of a NIC that is added or rebuilt later.
/// It also sets `no_new_privs`, so that no program that the process runs gains any privilege, and
/// empties the bounding set if the process has `CAP_SETPCAP`.
///
/// The user stays the same. Root without capabilities still owns the system's files, and gets a
/// warning. So start as a user of the service's own, as `examples/echo.service` does.
///
/// Each other thread is interrupted once, by the signal that glibc reserves for `setuid`. The
/// program's own handlers and signal masks play no part. As with `setuid`, most blocking calls
/// resume by themselves, and those with a timeout, such as `poll`, return `EINTR`.
///
/// # Errors
///
/// It succeeds only once `/proc` shows that no thread has a capability. After an error some may
/// still have them, so the program should exit. It fails before it changes anything if io_uring has
/// started a kernel thread with capabilities, as with
/// [`Builder::uring_sqpoll`](crate::Builder::uring_sqpoll), or if there are other threads and the C
/// library is not glibc.
pub fn drop_capabilities() -> io::Result<()> {
    keep_only(CapabilitySet::empty()).map_err(Error::into_io)?;
    if geteuid().is_root() {
        announce(
            "the capabilities are dropped, but root still owns the system's files; run as another user",
        );
    }
    Ok(())
}

/// Leaves every thread at most these capabilities, and no way to gain or bequeath any.
pub(super) fn keep_only(kept: CapabilitySet) -> Result<(), Error> {
    let unrestricted = |thread: &&Thread| !thread.has_at_most(kept);

    let threads = Thread::all()?;
    if let Some(thread) = (threads.iter().filter(unrestricted)).find(|it| it.is_of_io_uring()) {
        return Err(Error::unavailable(
            format!("io_uring's kernel thread {thread} cannot give up its capabilities"),
            "drop them before that io_uring is made, as `Builder::run_as` does",
        ));
    }
    let errand = Errand::new(|| _ = restrict_this_thread());
    let errand = errand.during("prepare a signal for the other threads")?;
    if errand.is_none() && threads.iter().filter(|it| !it.is_of_io_uring()).count() > 1 {
        return Err(Error::unavailable(
            "only glibc has a signal that makes other threads drop their capabilities",
            "build for a `-gnu` target",
        ));
    }
    KEPT.fetch_and(kept.bits(), SeqCst);
    restrict_this_thread().during("drop capabilities")?;

    // A thread that has yet to get the signal may start others, which inherit what it has.
    let (deadline, mut signalled) = (Instant::now() + PATIENCE, HashSet::new());
    loop {
        let threads = Thread::all()?;
        let left = Vec::from_iter(threads.iter().filter(unrestricted));
        if left.is_empty() && are_all(&threads) {
            return Ok(());
        }
        if Instant::now() > deadline {
            let which = left.first().map_or("a new one".into(), ToString::to_string);
            return Err(Error::unavailable(
                format!("a thread may still have capabilities: {which}"),
                "drop them before it starts, and let its seccomp filter allow capset and prctl",
            ));
        }
        for Thread { id, .. } in left {
            // It fails if the thread has ended, or for as long as too many signals are queued.
            if !signalled.contains(id) && errand.as_ref().is_some_and(|it| it.send(*id).is_ok()) {
                signalled.insert(*id);
            }
        }
        thread::sleep(Duration::from_millis(1));
    }
}

/// It runs in a signal handler, so it only makes system calls.
fn restrict_this_thread() -> rustix::io::Result<()> {
    for bit in 0..u64::BITS {
        // It takes CAP_SETPCAP. `no_new_privs` makes up for it.
        let _ = remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit));
    }
    set_no_new_privs(true)?;
    let (held, kept) = (
        capabilities(None)?,
        CapabilitySet::from_bits_retain(KEPT.load(SeqCst)),
    );
    let sets = CapabilitySets {
        effective: held.effective & kept,
        permitted: held.permitted & kept,
        // That empties the ambient set too.
        inheritable: CapabilitySet::empty(),
    };
    set_capabilities(None, sets)
}

/// A listing can miss threads that come and go meanwhile. It has missed none if as many of its
/// threads outlive a count as that count has found.
fn are_all(threads: &[Thread]) -> bool {
    let status = fs::read("/proc/self/status").unwrap_or_default();
    let count = field(&String::from_utf8_lossy(&status), "Threads:").parse();
    let alive = threads.iter().filter(|it| folder_of(it.id).exists());
    count == Ok(alive.count())
}

struct Thread {
    id: i32,
    status: String,
}

impl Thread {
    fn all() -> Result<Vec<Self>, Error> {
        let entries = fs::read_dir("/proc/self/task").during("list the threads in /proc")?;
        let read = |entry: fs::DirEntry| {
            let id = entry.file_name().to_str()?.parse().ok()?;
            // The kernel may cut a thread's name within a character.
            let status = fs::read(folder_of(id).join("status")).ok()?;
            let status = String::from_utf8_lossy(&status).into();
            Some(Self { id, status })
        };
        Ok(entries.flatten().filter_map(read).collect())
    }

    /// Such a thread takes no signal, and runs no program.
    fn is_of_io_uring(&self) -> bool {
        field(&self.status, "Name:").starts_with("iou-")
    }

    fn has_at_most(&self, kept: CapabilitySet) -> bool {
        let field = |name| field(&self.status, name);
        let is_within = |name, set: CapabilitySet| {
            u64::from_str_radix(field(name), 16).is_ok_and(|bits| bits & !set.bits() == 0)
        };
        let is_sealed = field("NoNewPrivs:") == "1" && is_within("CapInh:", CapabilitySet::empty());
        let has_ended = field("State:").starts_with(['Z', 'X']);
        has_ended || (is_within("CapPrm:", kept) && (is_sealed || self.is_of_io_uring()))
    }
}

impl fmt::Display for Thread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} (ID {})", field(&self.status, "Name:"), self.id)
    }
}

fn folder_of(thread: i32) -> PathBuf {
    format!("/proc/self/task/{thread}").into()
}

fn field<'a>(status: &'a str, name: &str) -> &'a str {
    let value = status.lines().find_map(|line| line.strip_prefix(name));
    value.unwrap_or_default().trim()
}
