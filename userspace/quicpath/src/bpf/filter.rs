//! A kernel socket's filter: how it is replaced, and what the socket has lost apart from what it shed.

use std::{
    net::UdpSocket,
    os::fd::AsFd,
    sync::{Arc, Mutex, Weak},
};

use rustix::net::sockopt::socket_cookie;

use super::steering::Steering;
use crate::{
    fallback::{FallbackKind, Fallbacks},
    host::sys,
    sync::lock,
};

/// Gives the sockets this process's filter, or else none.
///
/// A filter stays on a socket when its process ends, and would take a later one's IDs for junk.
pub(crate) fn replace_filter(
    steering: Option<&Steering>,
    sockets: &[impl AsFd],
    fallbacks: &Fallbacks,
) {
    // First, because a socket may have no room for two.
    sockets.iter().for_each(remove_filter);
    if let Some(Err(reason)) = steering.map(|steering| steering.attach_filter(sockets)) {
        let consequence = "shedding no junk, and receiving nothing by AF_XDP";
        fallbacks.note(FallbackKind::SocketFilter, consequence, reason);
    }
}

pub(crate) fn remove_filter(socket: impl AsFd) {
    // It fails for a socket that has none.
    let _ = sys::set_option(socket, libc::SOL_SOCKET, libc::SO_DETACH_FILTER, [0]);
}

/// The kernel has one count for what a socket's filter drops and what its buffer has no room for.
pub(crate) struct Losses {
    udp: Weak<UdpSocket>,
    /// With the socket's cookie.
    filter: Option<(Weak<Steering>, u64)>,
    tally: Mutex<Tally>,
}

#[derive(Default)]
struct Tally {
    /// An inherited socket starts with the drops of older processes, and with what they shed.
    last_reading: u32,
    total: u64,
}

impl Losses {
    pub(crate) fn from_now(udp: &Arc<UdpSocket>, steering: Option<&Arc<Steering>>) -> Self {
        let filter = steering.zip(socket_cookie(udp).ok());
        let losses = Self {
            udp: Arc::downgrade(udp),
            filter: filter
                .filter(|(steering, cookie)| steering.shed_from(*cookie).is_ok())
                .map(|(steering, cookie)| (Arc::downgrade(steering), cookie)),
            tally: Mutex::default(),
        };
        let shed = losses.shed().unwrap_or(0);
        lock(&losses.tally).last_reading = losses.drops().unwrap_or(0).wrapping_sub(shed);
        losses
    }

    /// The two counts are not read at once. Their order, here and at the start, can only undercount.
    pub(crate) fn count(&self) -> u64 {
        let mut tally = lock(&self.tally);
        if let Some((drops, shed)) = self.drops().zip(self.shed()) {
            let reading = drops.wrapping_sub(shed);
            if let Ok(rise) = u64::try_from(reading.wrapping_sub(tally.last_reading).cast_signed())
            {
                (tally.last_reading, tally.total) = (reading, tally.total + rise);
            }
        }
        tally.total
    }

    fn drops(&self) -> Option<u32> {
        Some(sys::socket_memory(self.udp.upgrade()?).ok()?.receive_drops)
    }

    /// It wraps as the kernel's count does.
    fn shed(&self) -> Option<u32> {
        match &self.filter {
            Some((steering, cookie)) => Some(steering.upgrade()?.shed_from(*cookie).ok()? as u32),
            None => Some(0),
        }
    }
}
