//! The server's half: starts one contender, and measures it on request.
//!
//! It talks in lines of JSON on standard input and output, so it runs the same way in a lab's
//! namespace as behind `ssh`, and listens on no port of its own. It ends when its input does.

mod callgrind;
mod launch;
mod profile;
mod xdp_cost;

use std::{
    io::{self, BufRead, BufReader, Write},
    net::IpAddr,
    process::{Child, ChildStdout, Command, Stdio},
};

use anyhow::{Context, Result, anyhow};
use quicpath_app::measure::machine::{self, allowed_cpus, field};
use quicpath_lab::output;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, to_value};

use launch::Running;
pub(crate) use launch::{Accounts, Launch, SERVER_DOMAIN, pin_napi_threads, taskset};
use profile::Profiler;
pub(crate) use profile::{KERNEL_SEND, OTHER_END, PARTS};

/// What a probe found, each value with its name.
pub(crate) type Readings = Vec<(String, f64)>;

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// The reply is a [`Machine`].
    Describe {
        iface: String,
    },
    /// The reply is the server's line that it is ready.
    Launch(Launch),
    Accounts,
    ResidentBytes,
    /// What `quicpath stats --json` prints.
    Stats,
    StartProfile,
    /// The share of the samples in each of the [`PARTS`].
    EndProfile,
    StartCounts,
    /// The [`Readings`] since the last start.
    EndCounts,
    AeadNanos,
    XdpCost(IpAddr),
}

#[derive(PartialEq, Serialize, Deserialize)]
pub(crate) struct Machine {
    pub(crate) kernel: String,
    pub(crate) cpu: String,
    pub(crate) cores: usize,
    pub(crate) driver: String,
}

#[derive(Default)]
struct Half {
    profiler: Option<Profiler>,
    running: Option<Running>,
}

pub(crate) fn run() -> Result<()> {
    let mut half = Half::default();
    for line in io::stdin().lines() {
        let request =
            serde_json::from_str(&line?).context("build both halves from the same commit");
        let reply = request.and_then(|request| half.answer(request));
        println!("{}", to_value(reply.map_err(|error| format!("{error:#}")))?);
    }
    Ok(())
}

impl Half {
    fn answer(&mut self, request: Request) -> Result<Value> {
        let running = self.running.as_mut().context("no server runs");
        Ok(match request {
            Request::Describe { iface } => to_value(describe(&iface)?),
            Request::Launch(launch) => to_value(self.running.insert(launch.start()?).ready_line()),
            Request::Accounts => to_value(running?.accounts()?),
            Request::ResidentBytes => to_value(running?.resident_bytes()?),
            Request::Stats => Ok(running?.stats()?),
            Request::StartProfile => {
                self.profiler = Some(Profiler::start(&running?.billed)?);
                Ok(Value::Null)
            }
            Request::EndProfile => {
                to_value(self.profiler.take().context("no profile runs")?.end()?)
            }
            Request::StartCounts => to_value(callgrind::start(running?.folder.path())?),
            Request::EndCounts => {
                let Running { folder, launch, .. } = running?;
                to_value(callgrind::end(folder.path(), &launch.contender)?)
            }
            Request::AeadNanos => to_value(profile::aead_nanos()?),
            Request::XdpCost(address) => {
                let Launch { iface, port, .. } = &running?.launch;
                to_value(xdp_cost::measure(iface, (address, *port).into())?)
            }
        }?)
    }
}

fn describe(iface: &str) -> Result<Machine> {
    let driver = output(Command::new("ethtool").args(["--driver", iface])).with_context(|| {
        format!("the server has no usable {iface}; name its interface with --iface")
    })?;
    Ok(Machine {
        kernel: machine::kernel(),
        cpu: machine::cpu_model(),
        cores: allowed_cpus()?.len(),
        driver: field(&driver, "driver").unwrap_or_default().into(),
    })
}

/// The client's end of the pipe.
pub(crate) struct Handle {
    child: Child,
    replies: BufReader<ChildStdout>,
}

impl Handle {
    pub(crate) fn spawn(command: &mut Command) -> Result<Self> {
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = child.with_context(|| format!("cannot run {command:?}"))?;
        let replies = BufReader::new(child.stdout.take().context("no pipe")?);
        Ok(Self { child, replies })
    }

    pub(crate) fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T> {
        let (request, mut reply) = (serde_json::to_string(request)? + "\n", String::new());
        // A half that has ended gives an empty reply, which is reported below.
        let _ = (self.child.stdin.as_ref()).map(|mut pipe| pipe.write_all(request.as_bytes()));
        self.replies.read_line(&mut reply)?;
        let parsed: Result<T, String> = serde_json::from_str(&reply).map_err(|_| {
            anyhow!("the server's half answered {reply:?}; check that --remote runs `quicpath-bench server-half` of this commit")
        })?;
        parsed.map_err(|error| anyhow!(error))
    }
}

impl Drop for Handle {
    /// Waiting closes its input, on which it stops its server and removes its files.
    fn drop(&mut self) {
        let _ = self.child.wait();
    }
}
