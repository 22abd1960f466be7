//! Attaches the socket filter, and takes that of another process off.

use std::{io::ErrorKind, os::fd::AsFd};

use aya::{
    maps::{PerCpuHashMap, PerCpuValues},
    programs::SocketFilter,
    util::nr_cpus,
};
use rustix::net::sockopt::socket_cookie;

use super::{Steering, program, refused};
use crate::{
    Error,
    error::{During, root_cause},
    lock,
};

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
        match program.attach(socket) {
            Err(error) if root_cause(&error).kind() == ErrorKind::OutOfMemory => {
                Err(Error::unavailable(
                    "a socket has no room for the filter",
                    "run `sysctl -w net.core.optmem_max=131072`",
                ))
            }
            attached => attached.during("attach the socket filter"),
        }
    }

    pub(super) fn shed_from(&self, cookie: u64) -> Result<u64, Error> {
        self.with_map("qp_shed", |map| {
            let per_cpu = PerCpuHashMap::<_, u64, u64>::try_from(map)?.get(&cookie, 0)?;
            Ok(per_cpu.iter().sum())
        })
    }
}
