//! Where servers and clients run: in labs on this machine, or on two real hosts.

use std::{env, net::IpAddr, os::unix::process::CommandExt, process::Command};

use anyhow::{Result, ensure};
use quicpath_bench::{allowed_cpus, pin_to};
use quicpath_lab::{Lab, Profile, SERVER_V4};
use tokio::runtime::{self, Runtime};

use crate::server::{Handle, Machine, Request};

#[derive(clap::Args)]
#[group(id = "testbed")]
#[command(next_help_heading = "Two hosts")]
pub(crate) struct Flags {
    /// A shell command that runs `quicpath-bench server-half` as root on the server's host
    #[arg(long, value_name = "COMMAND", requires_all = ["address", "iface"], conflicts_with = "profile")]
    pub(crate) remote: Option<String>,

    /// The server's address, where ports 4433 and 4434 must be open
    #[arg(long, value_name = "IP", requires = "remote")]
    address: Option<IpAddr>,

    /// The server's interface, which XDP is attached to
    #[arg(long, value_name = "IF", requires = "remote")]
    iface: Option<String>,

    /// This host's interface, for the clients on AF_XDP
    #[arg(long, value_name = "IF", requires = "remote")]
    pub(crate) client_iface: Option<String>,
}

pub(crate) struct Testbed {
    pub(crate) remote: Option<String>,
    pub(crate) address: IpAddr,
    pub(crate) iface: String,
    pub(crate) client_iface: Option<String>,
    /// More for `quicpath serve`.
    pub(crate) serve_flags: String,
    cpus: Vec<usize>,
}

impl Testbed {
    pub(crate) fn new(flags: &Flags, serve_flags: &str) -> Result<Self> {
        let (cpus, in_lab) = (allowed_cpus()?, flags.remote.is_none());
        ensure!(
            cpus.len() > 1 || !in_lab,
            "server and client need a CPU each; widen the affinity mask"
        );
        Ok(Self {
            remote: flags.remote.clone(),
            address: flags.address.unwrap_or(SERVER_V4.into()),
            iface: flags.iface.clone().unwrap_or("eth0".into()),
            client_iface: flags.client_iface.clone().or(in_lab.then(|| "eth0".into())),
            serve_flags: serve_flags.into(),
            cpus,
        })
    }

    pub(crate) fn machine(&self) -> Result<Machine> {
        let iface = self.iface.clone();
        self.server_half(self.lab(Profile::Wire, 1)?.as_ref())?
            .ask(&Request::Describe { iface })
    }

    pub(crate) fn lab(&self, profile: Profile, queues: usize) -> Result<Option<Lab>> {
        let lab = || Lab::with_queues(profile, queues as u32, queues as u32);
        self.remote.is_none().then(lab).transpose()
    }

    /// How many contenders can be up at once. A real interface has one XDP hook.
    pub(crate) fn contenders_at_once(&self) -> usize {
        if self.remote.is_some() { 1 } else { 2 }
    }

    pub(crate) fn server_half(&self, lab: Option<&Lab>) -> Result<Handle> {
        let mut command = Command::new("taskset");
        let cpus: Vec<String> = self.cpus.iter().map(usize::to_string).collect();
        command.args(["--cpu-list", &cpus.join(",")]);
        match &self.remote {
            Some(remote) => command.args(["sh", "-c", remote]),
            // In a group of its own, so that it lives through Ctrl-C to clean up.
            None => command
                .arg(env::current_exe()?)
                .arg("server-half")
                .process_group(0),
        };
        let _there = lab.map(|lab| lab.server.enter()).transpose()?;
        Handle::spawn(&mut command)
    }

    /// The client gets a core for each worker, if there are that many to spare, and at least the
    /// last one. Servers take theirs from the front.
    pub(crate) fn client_cpus(&self, workers: usize) -> &[usize] {
        let spare = match self.remote {
            Some(_) => self.cpus.len(),
            None => self.cpus.len().saturating_sub(workers),
        };
        &self.cpus[self.cpus.len() - workers.min(spare).max(1)..]
    }

    pub(crate) fn shares_a_core(&self, workers: usize) -> bool {
        self.remote.is_none() && workers >= self.cpus.len()
    }

    /// Moves the calling thread to the client's cores.
    pub(crate) fn client_runtime(&self, workers: usize) -> Result<Runtime> {
        let cpus = self.client_cpus(workers);
        pin_to(cpus)?;
        let mut builder = match cpus.len() {
            1 => runtime::Builder::new_current_thread(),
            _ => runtime::Builder::new_multi_thread(),
        };
        Ok(builder.worker_threads(cpus.len()).enable_all().build()?)
    }
}
