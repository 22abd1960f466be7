//! The programs on the kernel sockets: one steers packets to their worker, and one drops junk.

use std::{
    collections::HashMap,
    io::ErrorKind,
    num::NonZeroU32,
    os::fd::AsFd,
    thread,
    time::{Duration, Instant},
};

use aya::{
    maps::{
        Map, PerCpuHashMap, ReusePortSockArray,
        lpm_trie::{Key, LpmTrie},
    },
    programs::{SkReuseport, SocketFilter},
};
use rustix::net::sockopt::socket_cookie;

use super::{Steering, loaded, zero_on_each_cpu};
use crate::{
    bpf::rules::Rules,
    error::{During, Error, root_cause},
    sync::lock,
};

/// How long a process that was just killed may still hold its sockets' slots.
const SLOT_PATIENCE: Duration = Duration::from_secs(5);

impl Steering {
    /// `sockets` are the listeners', in the order of [`Topology::lanes`], and bound.
    pub(crate) fn attach_reuseport(&self, sockets: &[impl AsFd]) -> Result<(), Error> {
        if self.topology.workers == 1 || sockets.is_empty() {
            return Ok(());
        }
        // First, because that lets go of any earlier program and of its map.
        {
            let mut object = lock(&self.object);
            let program = loaded(&mut object, "qp_reuseport", SkReuseport::load)?;
            for first_of_group in sockets.iter().step_by(self.topology.workers as usize) {
                (program.attach(first_of_group)).during("attach the SO_REUSEPORT program")?;
            }
        }
        let deadline = Instant::now() + SLOT_PATIENCE;
        for (slot, socket) in (0..).zip(sockets) {
            let set =
                |map: &mut Map| ReusePortSockArray::try_from(map)?.set(slot, &socket.as_fd(), 0);
            while let Err(error) = self.with_map("qp_sockets", set) {
                if Instant::now() > deadline {
                    return Err(error);
                }
                thread::sleep(Duration::from_millis(10));
            }
        }
        Ok(())
    }

    /// A socket can be in only one map, so another process needs this before it can steer.
    pub(crate) fn release_sockets(&self) {
        for slot in 0..self.topology.listeners * self.topology.workers {
            // It fails for a slot that is empty.
            let _ = self.with_map("qp_sockets", |map| {
                ReusePortSockArray::try_from(map)?.clear_index(&slot)
            });
        }
    }

    /// For the listeners' sockets. Does nothing unless there is junk to shed or leases to grant.
    pub(crate) fn attach_filter(&self, sockets: &[impl AsFd]) -> Result<(), Error> {
        let config = self.config()?;
        if config.junk_interval == 0 && config.term == 0 {
            return Ok(());
        }
        for socket in sockets {
            let cookie = socket_cookie(socket).during("read a socket's cookie")?;
            if self.shed_from(cookie).is_err() {
                let zeros = zero_on_each_cpu::<u64>()?;
                self.with_map("qp_shed", |map| {
                    PerCpuHashMap::try_from(map)?.insert(cookie, zeros, 0)
                })?;
            }
            self.filter("qp_filter", socket)?;
        }
        Ok(())
    }

    /// For the ports that dial out, and the sockets of seats.
    pub(crate) fn attach_witness(&self, sockets: &[impl AsFd]) -> Result<(), Error> {
        (sockets.iter()).try_for_each(|socket| self.filter("qp_witness", socket))
    }

    fn filter(&self, name: &'static str, socket: impl AsFd) -> Result<(), Error> {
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

    /// The rate is for each worker and kind of junk.
    pub(crate) fn shed_above(&self, rate: Option<NonZeroU32>) -> Result<(), Error> {
        let workers = u64::from(self.topology.workers);
        let interval = |rate: NonZeroU32| {
            1_000_000_000u64
                .div_ceil(u64::from(rate.get()) * workers)
                .max(8)
        };
        self.configure(|config| config.junk_interval = rate.map_or(0, interval))
    }

    /// Changes that shut sources out come first.
    pub(crate) fn set_rules(&self, rules: &Rules) -> Result<(), Error> {
        type Prefix = (u32, [u8; 16]);
        let wanted: HashMap<Prefix, u32> = (rules.entries())
            .map(|(len, bits, is_allowed)| ((len.into(), bits.to_be_bytes()), is_allowed.into()))
            .collect();
        self.with_map("qp_sources", |map| {
            let mut map = LpmTrie::<_, [u8; 16], u32>::try_from(map)?;
            let present = map
                .iter()
                .map(|entry| entry.map(|(key, verdict)| ((key.prefix_len(), key.data()), verdict)));
            let present: HashMap<Prefix, u32> = present.collect::<Result<_, _>>()?;
            let stale = |verdict| {
                (present.iter())
                    .filter(|(prefix, _)| !wanted.contains_key(prefix))
                    .filter(move |(_, own)| **own == verdict)
            };
            let new = |verdict| {
                (wanted.iter())
                    .filter(|(prefix, own)| present.get(prefix) != Some(own))
                    .filter(move |(_, own)| **own == verdict)
            };
            for (added, removed) in [(0, 1), (1, 0)] {
                for (&(len, bits), _) in new(added) {
                    map.insert(&Key::new(len, bits), added, 0)?;
                }
                for (&(len, bits), _) in stale(removed) {
                    map.remove(&Key::new(len, bits))?;
                }
            }
            Ok(())
        })?;
        self.configure(|config| config.has_rules = (!rules.is_empty()).into())
    }
}
