//! One server under test, as a child process. So its CPU time is its own, and once it has ended
//! the kernel has taken back all that it attached.

use std::{
    collections::BTreeMap,
    env,
    os::{
        fd::OwnedFd,
        unix::{net, process::CommandExt},
    },
    process::{self, Command, Stdio},
    time::Duration,
};

use anyhow::{Result, anyhow, bail};
use nix::{time::ClockId, unistd::Pid};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{net::UnixStream, time::timeout};

use super::{contender::Spec, cpus};
use crate::trial::control::{self, Arrivals, Reply};

/// A start waits for the link to come back.
const PATIENCE: Duration = Duration::from_secs(60);

/// Dropping it kills the process, and waits for that. If this process is killed instead, the child
/// sees its standard input close, and ends by itself.
pub(super) struct Child {
    process: process::Child,
    stream: UnixStream,
    port: u16,
}

impl Child {
    /// Returns when it serves.
    pub(super) async fn start(spec: &Spec) -> Result<Self> {
        let (ours, theirs) = net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let stream = ours.try_into()?;
        let log = if tracing::enabled!(tracing::Level::DEBUG) {
            Stdio::inherit()
        } else {
            Stdio::null()
        };
        let process = Command::new(env::current_exe()?)
            .args(["trial", "contender"])
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(log)
            // Ctrl-C is for the parent, which would otherwise take this end for the mode's fault.
            .process_group(0)
            .spawn()
            .map_err(|error| anyhow!("cannot run this program again: {error}; check its file"))?;
        let mut child = Self {
            process,
            stream,
            port: 0,
        };
        child.port = child.ask(spec).await?;
        Ok(child)
    }

    pub(super) fn port(&self) -> u16 {
        self.port
    }

    pub(super) fn cpu_seconds(&mut self) -> Result<f64> {
        if let Some(status) = self.process.try_wait()? {
            bail!("the server's process has ended with {status}; --verbose there shows its log");
        }
        let id = Pid::from_raw(self.process.id().try_into()?);
        cpus::seconds(ClockId::pid_cpu_clock_id(id)?)
    }

    pub(super) fn cpu_seconds_by_thread(&self) -> Result<BTreeMap<u32, f64>> {
        cpus::seconds_by_thread(self.process.id())
    }

    /// Fails if it no longer runs in the mode that it was started in.
    pub(super) async fn health(&mut self) -> Result<Arrivals> {
        self.ask(&()).await
    }

    async fn ask<T: DeserializeOwned>(&mut self, message: &impl Serialize) -> Result<T> {
        let exchange = async {
            control::send(&mut self.stream, message).await?;
            control::receive::<Reply<T>>(&mut self.stream).await
        };
        match timeout(PATIENCE, exchange).await {
            Ok(Ok(reply)) => reply.map_err(anyhow::Error::msg),
            _ => bail!("the server's process has ended or hangs; --verbose there shows its log"),
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
