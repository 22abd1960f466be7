//! Finds out what this kernel's io_uring can do, by doing it.

use std::{
    fs, io,
    os::{fd::AsFd, unix::net::UnixDatagram},
    time::Duration,
};

use super::ring::{Ring, UringMode};
use crate::{
    error::Error,
    fallback::{FallbackKind, Fallbacks},
};

const PATIENCE: Duration = Duration::from_secs(2);

/// What a user may ask for by name.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct UringOptions {
    pub(crate) sqpoll: bool,
    /// Unlike the others, it is done without where the kernel cannot.
    pub(crate) busy_poll: bool,
    pub(crate) zero_copy_send: bool,
}

/// How the rings are set up.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct UringFeatures {
    pub(crate) mode: UringMode,
    pub(crate) polls_napi: bool,
    pub(crate) zero_copy_send: bool,
}

impl UringFeatures {
    /// The options that work through the ring's own receive.
    pub(super) fn needs_multishot(self) -> bool {
        self.mode == UringMode::Polled || self.polls_napi || self.zero_copy_send
    }

    /// The best mode that works. What was asked for by name is an error if it does not.
    pub(crate) fn probe(
        UringOptions {
            sqpoll,
            busy_poll,
            zero_copy_send,
        }: UringOptions,
        fallbacks: &Fallbacks,
    ) -> Result<Self, Error> {
        let try_mode = |mode| receive_once(mode).map(|has_zero_copy| (mode, has_zero_copy));
        let found = if sqpoll {
            try_mode(UringMode::Polled)
        } else if zero_copy_send {
            // A zero-copy send completes later, and a deferred ring would not say when.
            try_mode(UringMode::Cooperative)
        } else {
            try_mode(UringMode::Deferred).or_else(|cause| {
                let found = try_mode(UringMode::Cooperative)?;
                fallbacks.note(
                    FallbackKind::UringDeferredWork,
                    "io_uring runs without deferred task work",
                    Error::unavailable(cause.to_string(), "a newer kernel has it"),
                );
                Ok(found)
            })
        };
        match found.map_err(explain_uring_failure)? {
            (_, false) if zero_copy_send => Err(Error::unavailable(
                "this kernel's io_uring has no zero-copy sendmsg",
                "use Linux 6.1 or later, or copying sends",
            )),
            (mode, _) => Ok(Self {
                mode,
                polls_napi: busy_poll && can_poll_napi(fallbacks),
                zero_copy_send,
            }),
        }
    }
}

fn can_poll_napi(fallbacks: &Fallbacks) -> bool {
    let tried = UnixDatagram::unbound()
        .and_then(|socket| Ring::new(socket.as_fd(), UringMode::Cooperative, 2))
        .and_then(|ring| ring.enable().and_then(|()| ring.register_napi()));
    if let Err(cause) = &tried {
        fallbacks.note(
            FallbackKind::UringBusyPoll,
            "io_uring does not poll the NIC's driver",
            Error::unavailable(cause.to_string(), "use Linux 6.9 or later"),
        );
    }
    tried.is_ok()
}

/// Receives one datagram as a worker would, and returns whether there are zero-copy sends too.
fn receive_once(mode: UringMode) -> io::Result<bool> {
    let (ours, theirs) = UnixDatagram::pair()?;
    let mut ring = Ring::new(ours.as_fd(), mode, 2)?;
    ring.enable()?;
    ring.arm_receive()?;
    ring.drive()?;
    theirs.send(b"probe")?;

    ring.wait(PATIENCE)?;
    ring.arm_receive()?;
    match ring
        .take_received(|message| message.is_some_and(|message| message.payload_data() == b"probe"))
    {
        Some(true) => Ok(ring.has_zero_copy_send()),
        _ => Err(io::Error::other("multishot recvmsg does not deliver")),
    }
}

pub(super) fn explain_uring_failure(cause: io::Error) -> Error {
    let sysctl = fs::read_to_string("/proc/sys/kernel/io_uring_disabled").unwrap_or_default();
    explain_with(&cause, sysctl.trim())
}

fn explain_with(cause: &io::Error, io_uring_disabled: &str) -> Error {
    match cause.raw_os_error() {
        Some(libc::EPERM) if matches!(io_uring_disabled, "1" | "2") => Error::unavailable(
            format!("the sysctl kernel.io_uring_disabled is {io_uring_disabled}"),
            "run `sysctl -w kernel.io_uring_disabled=0`",
        ),
        Some(libc::EPERM | libc::EACCES | libc::ENOSYS) => Error::unavailable(
            format!("a seccomp filter or the kernel denies io_uring: {cause}"),
            "allow io_uring_setup, io_uring_enter and io_uring_register",
        ),
        Some(libc::ENOMEM) => Error::unavailable(
            "io_uring's rings exceed the limit on locked memory",
            "run `ulimit -l 8192`, or use fewer workers",
        ),
        Some(libc::EINVAL) | None => Error::unavailable(
            format!("this kernel's io_uring is too old: {cause}"),
            "use Linux 6.1 or later",
        ),
        Some(errno) => Error::System {
            action: "set up io_uring",
            cause: io::Error::from_raw_os_error(errno),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_denial_is_blamed_on_the_sysctl_only_if_that_is_set() {
        let denied = io::Error::from_raw_os_error(libc::EPERM);
        assert!(
            explain_with(&denied, "2")
                .to_string()
                .contains("sysctl -w kernel.io_uring_disabled=0")
        );
        assert!(explain_with(&denied, "0").to_string().contains("seccomp"));
    }
}
