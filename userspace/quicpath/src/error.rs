//! What can go wrong. Each message is one line with the cause and the remedy.

use std::{io, net::SocketAddr};

/// The error that an application's worker future may end with.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Why a datapath could not start, or why it stopped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages describe the fields")]
pub enum Error {
    /// The settings contradict each other or exceed a limit.
    #[error("{0}")]
    InvalidSettings(String),

    /// No interface has this name.
    #[error("there is no interface named {name:?}; `ip -brief link` lists them")]
    #[non_exhaustive]
    UnknownInterface { name: String },

    /// Another socket has the address.
    #[error(
        "{address} is in use; stop its owner (`ss -ulpn sport = :{}`) or choose another port",
        address.port()
    )]
    #[non_exhaustive]
    AddressInUse { address: SocketAddr },

    /// The kernel refused the address for another reason.
    #[error("cannot listen on {address}: {cause}; {}", bind_remedy(cause))]
    #[non_exhaustive]
    Listen {
        address: SocketAddr,
        cause: io::Error,
    },

    /// The process lacks capabilities.
    #[error(
        "{needed_by} needs {missing}; run as root, or grant them with \
         `sudo setcap cap_bpf,cap_net_admin,cap_net_raw,cap_ipc_lock+ep PROGRAM`"
    )]
    #[non_exhaustive]
    MissingPrivilege {
        needed_by: &'static str,
        missing: String,
    },

    /// The kernel, the driver or the interface's settings rule out what was asked for.
    #[error("{cause}; {remedy}")]
    #[non_exhaustive]
    Unavailable { cause: String, remedy: String },

    /// The kernel refused a BPF program.
    #[error(
        "the kernel refused the BPF program {program}: {cause} ({}); use Linux 6.1 or later, \
         or the udp back end",
        verdict(verifier_log)
    )]
    #[non_exhaustive]
    Verifier {
        program: &'static str,
        cause: io::Error,
        verifier_log: String,
    },

    /// A system call that normally succeeds did not.
    #[error("cannot {action}: {cause}; {}", system_remedy(cause))]
    #[non_exhaustive]
    System {
        action: &'static str,
        cause: io::Error,
    },

    /// The application's future returned an error, and the server shut down.
    #[error("worker {worker} failed: {cause}")]
    #[non_exhaustive]
    WorkerFailed { worker: usize, cause: BoxError },

    /// A worker panicked, and the server shut down.
    #[error("worker {worker} panicked: {message}")]
    #[non_exhaustive]
    WorkerPanicked { worker: usize, message: String },
}

impl Error {
    /// With the kind that a socket's own error would have. The source is `self`.
    pub(crate) fn into_io(self) -> io::Error {
        let kind = match &self {
            Self::AddressInUse { .. } => io::ErrorKind::AddrInUse,
            Self::Listen { cause, .. } | Self::System { cause, .. } => cause.kind(),
            _ => io::ErrorKind::Other,
        };
        io::Error::new(kind, self)
    }

    pub(crate) fn unavailable(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::Unavailable {
            cause: cause.into(),
            remedy: remedy.into(),
        }
    }
}

/// Names the action that an error from the system or a library interrupted.
pub(crate) trait During<T> {
    fn during(self, action: &'static str) -> Result<T, Error>;
}

impl<T, E: std::error::Error + 'static> During<T> for Result<T, E> {
    fn during(self, action: &'static str) -> Result<T, Error> {
        self.map_err(|error| Error::System {
            action,
            cause: root_cause(&error),
        })
    }
}

/// The errno at the bottom of a library's error, or else its message.
pub(crate) fn root_cause(error: &(dyn std::error::Error + 'static)) -> io::Error {
    std::iter::successors(Some(error), |error| error.source())
        .find_map(|error| match error.downcast_ref::<rustix::io::Errno>() {
            Some(errno) => Some(errno.raw_os_error()),
            None => error.downcast_ref::<io::Error>()?.raw_os_error(),
        })
        .map_or_else(
            || io::Error::other(error.to_string()),
            io::Error::from_raw_os_error,
        )
}

fn bind_remedy(cause: &io::Error) -> &'static str {
    match cause.raw_os_error() {
        Some(libc::EACCES) => "choose a port above 1023, or grant CAP_NET_BIND_SERVICE",
        Some(libc::EADDRNOTAVAIL) => "choose an address that `ip -brief address` lists",
        Some(libc::EAFNOSUPPORT) => "this host has no IPv6, so listen on 0.0.0.0",
        _ => system_remedy(cause),
    }
}

fn system_remedy(cause: &io::Error) -> &'static str {
    match cause.raw_os_error() {
        Some(libc::EMFILE | libc::ENFILE) => "raise `ulimit -n`, or use fewer workers",
        Some(libc::ENOMEM | libc::EAGAIN) => "raise the process's limits, or use fewer workers",
        Some(libc::EPERM | libc::EACCES) => {
            "look for a container, seccomp or security module policy that forbids it"
        }
        _ => "look for the kernel's reason in `dmesg`",
    }
}

/// The log ends with the complaint, followed by statistics.
fn verdict(verifier_log: &str) -> &str {
    let is_statistics = |line: &str| {
        ["processed ", "verification time", "stack depth", "subprog "]
            .iter()
            .any(|start| line.starts_with(start))
    };
    (verifier_log.lines().rev())
        .find(|line| !is_statistics(line))
        .unwrap_or("no verifier log")
}

/// Whether a write failed for the state of the disk, and not for a mistake in the settings.
pub(crate) fn is_disk_trouble(cause: &io::Error) -> bool {
    matches!(
        cause.raw_os_error(),
        Some(libc::ENOSPC | libc::EDQUOT | libc::EFBIG | libc::EIO)
    )
}

pub(crate) fn write_remedy(cause: &io::Error) -> &'static str {
    match cause.raw_os_error() {
        Some(libc::ENOSPC | libc::EDQUOT) => "free some space, or choose another disk",
        Some(libc::EFBIG) => "raise `ulimit -f`, or choose a file system for larger files",
        Some(libc::EPIPE) => "keep the pipe's reader running",
        Some(libc::ENOENT) => "make its folder",
        Some(libc::EACCES | libc::EPERM | libc::EROFS) => "choose a place that this user may write",
        Some(libc::EISDIR | libc::ENOTDIR | libc::ELOOP | libc::ENAMETOOLONG | libc::ENXIO) => {
            "check its path"
        }
        _ => system_remedy(cause),
    }
}
