//! Where servers and clients run: in labs on this machine, or on two real hosts.

use std::{env, net::IpAddr, os::unix::process::CommandExt};

use anyhow::{Result, ensure};
use quicpath_app::measure::machine::{self, allowed_cpus, confine_to};
use quicpath_lab::{Lab, Profile, SERVER_V4};
use tokio::runtime::Runtime;

use crate::server::{Handle, Machine, Request, taskset};

const LAB_IFACE: &str = "eth0";
const TWO_HOSTS: &str = "Two hosts";

#[derive(clap::Args)]
pub(crate) struct Testbed {
    /// More flags for `quicpath serve`, such as "--max-burst 16"
    #[arg(
        long,
        default_value = "",
        allow_hyphen_values = true,
        hide_default_value = true
    )]
    pub(crate) flags: String,

    /// A shell command that runs `quicpath-bench server-half` as root on the server's host, such as by ssh
    #[arg(long, value_name = "COMMAND", help_heading = TWO_HOSTS, requires_all = ["address", "iface"], conflicts_with = "profile")]
    pub(crate) remote: Option<String>,

    /// The server's address, where ports 4433 and 4434 must be open
    #[arg(long, value_name = "IP", help_heading = TWO_HOSTS, requires = "remote", default_value_t = SERVER_V4.into(), hide_default_value = true)]
    pub(crate) address: IpAddr,

    /// The server's interface, which XDP is attached to
    #[arg(long, value_name = "IF", help_heading = TWO_HOSTS, requires = "remote", default_value = LAB_IFACE, hide_default_value = true)]
    pub(crate) iface: String,

    /// This host's interface, for the clients on AF_XDP; the client, and so ssh, then runs as root
    #[arg(long, value_name = "IF", help_heading = TWO_HOSTS, requires = "remote")]
    client_iface: Option<String>,

    /// As they were before the client confined itself.
    #[arg(skip = allowed_cpus().unwrap_or_default())]
    pub(crate) cpus: Vec<usize>,
}

impl Testbed {
    pub(crate) fn client_iface(&self) -> Option<&str> {
        let in_lab = self.remote.is_none().then_some(LAB_IFACE);
        self.client_iface.as_deref().or(in_lab)
    }

    /// The server's.
    pub(crate) fn machine(&self) -> Result<Machine> {
        ensure!(
            self.cpus.len() > usize::from(self.remote.is_none()),
            "server and client need a CPU each; widen the affinity mask"
        );
        let (lab, iface) = (self.lab(Profile::Wire, 1)?, self.iface.clone());
        (self.server_half(lab.as_ref())?).ask(&Request::Describe { iface })
    }

    pub(crate) fn lab(&self, profile: Profile, queues: usize) -> Result<Option<Lab>> {
        let lab = || Lab::with_queues(profile, queues as u32, queues as u32);
        self.remote.is_none().then(lab).transpose()
    }

    pub(crate) fn server_half(&self, lab: Option<&Lab>) -> Result<Handle> {
        let mut command = taskset(&self.cpus);
        match &self.remote {
            Some(remote) => command.args(["sh", "-c", remote]),
            // In a group of its own, so that it lives through Ctrl-C to clean up.
            None => (command.arg(env::current_exe()?).arg("server-half")).process_group(0),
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
        confine_to(cpus)?;
        machine::runtime(cpus.len())
    }
}
