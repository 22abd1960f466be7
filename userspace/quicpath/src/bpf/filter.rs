//! Replaces the filter on sockets that another process may have had.

use std::os::fd::AsFd;

use super::steering::Steering;
use crate::host::sys;

/// Gives the sockets this process's filter, or else none. The error announces the fallback.
///
/// A filter stays on a socket when its process ends, and would take a later one's IDs for junk.
pub(crate) fn replace_filter(
    steering: Option<&Steering>,
    sockets: &[impl AsFd],
) -> Result<(), String> {
    // First, because a socket may have no room for two. It fails for one that has none.
    for socket in sockets {
        let _ = sys::set_option(socket, libc::SOL_SOCKET, libc::SO_DETACH_FILTER, [0]);
    }
    let Some(steering) = steering else {
        return Ok(());
    };
    (steering.attach_filter(sockets))
        .map_err(|reason| format!("shedding no junk on the kernel sockets: {reason}"))
}
