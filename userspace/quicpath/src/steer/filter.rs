//! The socket filter, and what a socket has lost apart from the filter's drops.

use std::{
    io::ErrorKind,
    net::UdpSocket,
    os::fd::AsFd,
    sync::{Arc, Weak},
};

use aya::{
    maps::{PerCpuHashMap, PerCpuValues},
    programs::SocketFilter,
    util::nr_cpus,
};
use rustix::net::sockopt::socket_cookie;

use super::{Steering, program, refused};
use crate::{Error, error::During, lock, sys};

const FILTER_PROGRAM: &str = "qp_filter";

/// Gives the sockets this process's filter, or else none. The error announces the fallback.
///
/// A filter stays on a socket when its process ends, and would take a later one's IDs for junk.
pub(crate) fn replace_filter(
    steering: Option<&Steering>,
    sockets: &[impl AsFd],
) -> Result<(), String> {
    // First, because a socket may have no room for two. It fails for one that has none.
    (sockets.iter()).for_each(|socket| _ = SocketFilter::detach(socket));
    (steering.map_or(Ok(()), |steering| steering.attach_filter(sockets)))
        .map_err(|reason| format!("shedding no junk on the kernel sockets: {reason}"))
}

impl Steering {
    fn attach_filter(&self, sockets: &[impl AsFd]) -> Result<(), Error> {
        match self.sheds()? {
            true => sockets.iter().try_for_each(|socket| self.filter(socket)),
            false => Ok(()),
        }
    }

    fn filter(&self, socket: impl AsFd) -> Result<(), Error> {
        let cookie = socket_cookie(&socket).during("read a socket's cookie")?;
        if self.shed_from(cookie).is_err() {
            let cpus = (nr_cpus().map_err(|(_, cause)| cause)).during("count the CPUs")?;
            let zeros = PerCpuValues::try_from(vec![0u64; cpus]).during("count the CPUs")?;
            self.with_map("qp_shed", |map| {
                PerCpuHashMap::try_from(map)?.insert(cookie, zeros, 0)
            })?;
        }
        let mut object = lock(&self.object);
        let program: &mut SocketFilter = program(&mut object, FILTER_PROGRAM)?;
        if program.fd().is_err() {
            program.load().map_err(refused(FILTER_PROGRAM))?;
        }
        (program.attach(socket).during("attach the socket filter")).map_err(|error| match error {
            Error::System { cause, .. } if cause.kind() == ErrorKind::OutOfMemory => {
                Error::unavailable(
                    "a socket has no room for the filter",
                    "run `sysctl -w net.core.optmem_max=131072`",
                )
            }
            other => other,
        })
    }

    fn shed_from(&self, cookie: u64) -> Result<u64, Error> {
        self.with_map("qp_shed", |map| {
            let per_cpu = PerCpuHashMap::<_, u64, u64>::try_from(map)?.get(&cookie, 0)?;
            Ok(per_cpu.iter().sum())
        })
    }
}

/// The kernel has one count for what a socket's filter drops and what its buffer has no room for.
pub(crate) struct Losses {
    udp: Weak<UdpSocket>,
    /// With the socket's cookie.
    filter: Option<(Weak<Steering>, u64)>,
    /// An inherited socket comes with those of older processes, and with what they shed.
    at_start: u32,
}

impl Losses {
    pub(crate) fn from_now(udp: &Arc<UdpSocket>, steering: Option<&Arc<Steering>>) -> Self {
        let filter = steering.zip(socket_cookie(udp).ok());
        let mut losses = Self {
            udp: Arc::downgrade(udp),
            filter: filter
                .filter(|(steering, cookie)| steering.shed_from(*cookie).is_ok())
                .map(|(steering, cookie)| (Arc::downgrade(steering), cookie)),
            at_start: 0,
        };
        let shed = losses.shed().unwrap_or(0);
        losses.at_start = losses.drops().unwrap_or(0).wrapping_sub(shed);
        losses
    }

    /// A flood goes on between two reads. Their order, here and at the start, errs on the low side.
    pub(crate) fn count(&self) -> Option<u64> {
        let lost = self.drops()?.wrapping_sub(self.shed()?);
        u64::try_from(lost.wrapping_sub(self.at_start).cast_signed()).ok()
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
