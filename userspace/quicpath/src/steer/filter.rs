//! The socket filter, and what a socket has lost apart from the filter's drops.

use std::{
    io::ErrorKind,
    net::UdpSocket,
    os::fd::AsFd,
    sync::{Arc, Mutex, Weak},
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

    /// A flood goes on between two reads. Their order, here and at the start, errs on the low side.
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
