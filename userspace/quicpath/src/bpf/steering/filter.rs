//! Attaches the socket filter.

use std::{io::ErrorKind, os::fd::AsFd};

use aya::{
    maps::{PerCpuHashMap, PerCpuValues},
    programs::SocketFilter,
    util::nr_cpus,
};
use rustix::net::sockopt::socket_cookie;

use super::{Steering, loaded};
use crate::{
    error::{During, Error, root_cause},
    sync::lock,
};

impl Steering {
    /// For the listeners' sockets. Does nothing unless there is junk to shed or leases to grant.
    pub(crate) fn attach_filter(&self, sockets: &[impl AsFd]) -> Result<(), Error> {
        let config = self.config()?;
        if config.junk_interval == 0 && config.term == 0 {
            return Ok(());
        }
        (sockets.iter()).try_for_each(|socket| self.filter("qp_filter", socket))
    }

    /// For the ports that dial out.
    pub(crate) fn attach_witness(&self, sockets: &[impl AsFd]) -> Result<(), Error> {
        (sockets.iter()).try_for_each(|socket| self.filter("qp_witness", socket))
    }

    fn filter(&self, name: &'static str, socket: impl AsFd) -> Result<(), Error> {
        let cookie = socket_cookie(&socket).during("read a socket's cookie")?;
        if self.shed_from(cookie).is_err() {
            let cpus = (nr_cpus().map_err(|(_, cause)| cause)).during("count the CPUs")?;
            let zeros = PerCpuValues::try_from(vec![0u64; cpus]).during("count the CPUs")?;
            self.with_map("qp_shed", |map| {
                PerCpuHashMap::try_from(map)?.insert(cookie, zeros, 0)
            })?;
        }
        let mut object = lock(&self.object);
        let program = loaded(&mut object, name, SocketFilter::load)?;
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

    pub(crate) fn shed_from(&self, cookie: u64) -> Result<u64, Error> {
        self.with_map("qp_shed", |map| {
            let per_cpu = PerCpuHashMap::<_, u64, u64>::try_from(map)?.get(&cookie, 0)?;
            Ok(per_cpu.iter().sum())
        })
    }
}
