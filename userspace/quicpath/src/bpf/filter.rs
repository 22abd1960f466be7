//! Replaces the filter on sockets that another process may have had.

use std::os::fd::AsFd;

use super::steering::Steering;
use crate::{
    fallback::{FallbackKind, Fallbacks},
    host::sys,
};

/// Gives the sockets this process's filter, or else none.
///
/// A filter stays on a socket when its process ends, and would take a later one's IDs for junk.
pub(crate) fn replace_filter(
    steering: Option<&Steering>,
    sockets: &[impl AsFd],
    fallbacks: &Fallbacks,
) {
    // First, because a socket may have no room for two. It fails for one that has none.
    for socket in sockets {
        let _ = sys::set_option(socket, libc::SOL_SOCKET, libc::SO_DETACH_FILTER, [0]);
    }
    if let Some(Err(reason)) = steering.map(|steering| steering.attach_filter(sockets)) {
        let consequence = "shedding no junk, and receiving nothing by AF_XDP";
        fallbacks.note(FallbackKind::SocketFilter, consequence, reason);
    }
}
