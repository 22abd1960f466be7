//! The servers, and how each is started.

use std::env;

use anyhow::{Result, bail};
use clap::ValueEnum;
use quicpath_lab::{Lab, Process, Profile};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::identity::Identity;

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Contender {
    /// Stock quinn: the baseline against itself, which shows the noise
    Quinn,
    /// Stock quinn with one datagram for each system call: no GSO, GRO or recvmmsg
    OneByOne,
    /// quicpath on AF_XDP
    Xdp,
    /// quicpath on AF_XDP, with long trains on the TX ring too
    XdpRing,
    /// quicpath on io_uring
    Uring,
    /// quicpath on io_uring with zero-copy sends
    UringZc,
    /// quicpath on io_uring with a polling kernel thread
    UringSqpoll,
    /// quicpath on kernel sockets
    Udp,
}

impl Contender {
    /// The flags of `quicpath serve`, or `None` for stock quinn.
    fn quicpath_flags(self) -> Option<&'static str> {
        match self {
            Self::Quinn | Self::OneByOne => None,
            Self::Uring => Some("--backend uring"),
            Self::UringZc => Some("--uring-zero-copy"),
            Self::UringSqpoll => Some("--uring-sqpoll"),
            Self::Xdp => Some("--backend xdp --iface eth0"),
            Self::XdpRing => Some("--backend xdp --iface eth0 --tx xdp"),
            Self::Udp => Some("--backend udp"),
        }
    }
}

/// What all contenders have in common.
pub(crate) struct Stage {
    pub(crate) profile: Profile,
    pub(crate) identity: Identity,
    pub(crate) baseline: Contender,
    pub(crate) extra_flags: String,
    server_cpu: usize,
}

/// A server in a lab of its own.
pub(crate) struct Entrant {
    pub(crate) process: Process,
    pub(crate) lab: Lab,
}

impl Stage {
    /// Keeps one CPU for servers, and pins the calling thread, which is the client, to another.
    pub(crate) fn new(profile: Profile, baseline: Contender, extra_flags: &str) -> Result<Self> {
        let allowed = sched_getaffinity(None)?;
        let mut cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
        let (Some(server_cpu), Some(client_cpu)) = (cpus.next(), cpus.next()) else {
            bail!("server and client need a CPU each; widen the affinity mask");
        };
        let mut mask = CpuSet::new();
        mask.set(client_cpu);
        sched_setaffinity(None, &mask)?;
        Ok(Self {
            profile,
            identity: Identity::new()?,
            baseline,
            extra_flags: extra_flags.into(),
            server_cpu,
        })
    }

    pub(crate) fn start(&self, contender: Contender, extra_flags: &str) -> Result<Entrant> {
        let (lab, this_program) = (Lab::new(self.profile)?, env::current_exe()?);
        let mut command = lab.server.command("taskset");
        command.args(["--cpu-list", &self.server_cpu.to_string()]);
        match contender.quicpath_flags() {
            None => command
                .arg(this_program)
                .arg("stock-quinn")
                .args((contender == Contender::OneByOne).then_some("--one-by-one")),
            Some(flags) => (command.arg(this_program.with_file_name("quicpath")))
                .args(["serve", "--perf"])
                .args(flags.split(' ').chain(extra_flags.split_whitespace())),
        };
        command.arg("--cert").arg(self.identity.cert_file());
        command.arg("--key").arg(self.identity.key_file());
        let process = Process::serve(&mut command)?;
        Ok(Entrant { process, lab })
    }
}
