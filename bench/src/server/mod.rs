//! The server's half: starts one contender, and measures it on request.
//!
//! It talks in lines of JSON on standard input and output, so it runs the same way in a lab's
//! namespace as behind `ssh`, and listens on no port of its own. It ends when its input does.

mod accounts;
mod aead;
mod handle;
mod launch;
mod profile;
mod syscalls;
mod xdp_cost;

use std::{io, net::IpAddr};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, to_value};

pub(crate) use accounts::{Machine, Meters, cpu_seconds};
pub(crate) use handle::Handle;
pub(crate) use launch::{Launch, Ready, SERVER_DOMAIN};
pub(crate) use profile::Part;

use launch::Running;
use profile::Profiler;

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    Describe {
        iface: String,
    },
    Launch(Launch),
    Meters,
    ResidentBytes,
    /// What `quicpath stats --json` prints.
    Stats,
    StartProfile,
    /// The share of the samples in each [`Part`].
    EndProfile,
    AeadNanos,
    XdpCost(IpAddr),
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
            Request::Describe { iface } => to_value(Machine::this(&iface)?),
            Request::Launch(launch) => to_value(self.running.insert(launch.start()?).ready()),
            Request::Meters => to_value(running?.meters()?),
            Request::ResidentBytes => to_value(accounts::resident_bytes(&running?.processes)?),
            Request::Stats => Ok(running?.stats()?),
            Request::StartProfile => {
                self.profiler = Some(Profiler::start(&running?.billed)?);
                Ok(Value::Null)
            }
            Request::EndProfile => {
                to_value(self.profiler.take().context("no profile runs")?.end()?)
            }
            Request::AeadNanos => to_value(aead::nanos_per_packet()?),
            Request::XdpCost(address) => {
                let Launch { iface, port, .. } = &running?.launch;
                to_value(xdp_cost::measure(iface, (address, *port).into())?)
            }
        }?)
    }
}
