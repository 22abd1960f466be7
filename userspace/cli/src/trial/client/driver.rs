//! Takes each mode through its schedule, and records what happened.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::ValueEnum;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use nix::time::ClockId;
use quinn::ClientConfig;
use serde::de::DeserializeOwned;
use tokio::time::sleep;

use super::{
    Options,
    host_check::HostCheck,
    loads::{Clients, Load, Run},
    remote::Remote,
    schedule::{self, Footprint, Step},
};
use crate::trial::{
    control::{Arrivals, Meters, Offer, Request, Side},
    exchange,
    mode::Mode,
    report::{Outcome, Record, Runs, Sample, Setting},
    server::{boot_id, cpus},
    socket::with_port,
    token::Token,
};

/// For how long the server's machine is watched while nothing of ours runs.
const QUIET_TIME: Duration = Duration::from_millis(300);
/// Even a sparse flow has earned its first leases by then.
const LEASE_TIME: Duration = Duration::from_millis(4500);

/// Why a mode's turn ends early.
enum Halt {
    DidNotStart(String),
    Fault(String),
    /// Something that is not the mode's doing, and ends the whole trial.
    Fatal(anyhow::Error),
}

impl From<anyhow::Error> for Halt {
    fn from(error: anyhow::Error) -> Self {
        Self::Fatal(error)
    }
}

impl Halt {
    fn of(side: Side, reason: String) -> Self {
        match side {
            Side::Mode => Self::Fault(reason),
            Side::Stock => Self::Fatal(anyhow!(
                "stock quinn fails too: {reason:?}; check the network between the hosts"
            )),
        }
    }
}

/// `cores` is how many the client can keep busy.
pub(super) async fn run(
    addresses: &[SocketAddr],
    token: Token,
    options: &Options,
    cores: usize,
) -> Result<Record> {
    let (mut remote, welcome) = Remote::connect(addresses, token).await?;
    let (offer, server) = (welcome.offer, remote.address);
    let progress = ProgressBar::no_length().with_finish(ProgressFinish::AndClear);
    progress.set_style(ProgressStyle::with_template(
        "{msg:16} {wide_bar} {eta} left",
    )?);
    progress.set_message("warming up");

    let calibration = HostCheck::calibrate(with_port(server, welcome.echo_port), offer.host.mtu);
    let host_check = (remote.meanwhile(calibration).await?).context(blocked(welcome.echo_port))?;
    let config = exchange::client_config(&welcome.protocol)?;
    let (address, workers) = (
        with_port(server, welcome.stock_port),
        offer.host.workers.into(),
    );
    let connecting = Clients::connect(address, &config, workers);
    let stock = (remote.meanwhile(connecting).await?).context(blocked(welcome.stock_port))?;
    let mut runs = Vec::new();
    for &load in (Load::value_variants().iter()).filter(|load| options.loads.contains(load)) {
        let calibration = remote.meanwhile(stock.calibrate(load, options.run_time));
        runs.push((calibration.await?).context("stock quinn fails; check the network")?);
    }
    let background_cores = background_cores(&mut remote).await?;

    let half = usize::from(options.pairs).div_ceil(2);
    let schedule = |mode| schedule::steps(footprint(mode, &offer), runs.len(), half);
    let offered = Mode::among(&options.modes).filter(|&mode| offer.obstacle(mode).is_none());
    progress.set_length(offered.map(|mode| schedule(mode).len() as u64).sum());
    progress.reset_eta();
    let mut driver = Driver {
        remote,
        config,
        host_check,
        stock,
        running: None,
        has_reached_a_mode: false,
        has_broken_off: false,
        runs: &runs,
        workers,
        cores,
        progress,
    };
    let mut modes = Vec::new();
    for mode in Mode::among(&options.modes) {
        let obstacle = offer.obstacle(mode).map(String::from);
        let outcome = match obstacle.or_else(|| driver.reason_to_skip(mode, &modes)) {
            Some(reason) => Outcome::NotTried(reason),
            None => driver.try_mode(mode, &schedule(mode)).await,
        };
        modes.push((mode, outcome));
    }
    // What was measured stands, even if the server is gone by now.
    let _ = driver.remote.tell(Request::Finish).await;

    let shares_machine = offer.boot_id.is_some() && offer.boot_id == boot_id();
    Ok(Record {
        setting: if shares_machine {
            Setting::OneMachine
        } else {
            Setting::TwoHosts
        },
        offer,
        pairs: 2 * half,
        run_time: options.run_time,
        host_packet_len: host_check.packet_len,
        background_cores,
        modes,
    })
}

fn blocked(port: u16) -> String {
    format!("cannot reach UDP port {port} of the server; open it in the firewall")
}

fn footprint(mode: Mode, offer: &Offer) -> Footprint {
    if !mode.attaches_xdp() {
        Footprint::None
    } else if offer.attaching_interrupts {
        Footprint::XdpOnce
    } else {
        Footprint::Xdp
    }
}

/// How many cores the server's machine keeps busy with other things.
async fn background_cores(remote: &mut Remote) -> Result<f64> {
    let mut read = async || {
        let reply = remote.ask::<Meters>(Request::Meters(Side::Stock)).await?;
        let meters = reply.map_err(|reason| anyhow!("the server has no meters: {reason:?}"))?;
        anyhow::Ok((meters.machine, Instant::now()))
    };
    let (before, start) = read().await?;
    sleep(QUIET_TIME).await;
    let (after, end) = read().await?;
    Ok((after - before).max(0.0) / (end - start).as_secs_f64())
}

struct Driver<'a> {
    remote: Remote,
    config: ClientConfig,
    host_check: HostCheck,
    stock: Clients,
    /// The connections to the running mode.
    running: Option<Clients>,
    has_reached_a_mode: bool,
    has_broken_off: bool,
    runs: &'a [Run],
    workers: usize,
    cores: usize,
    progress: ProgressBar,
}

impl Driver<'_> {
    fn reason_to_skip(&self, mode: Mode, earlier: &[(Mode, Outcome)]) -> Option<String> {
        if self.has_broken_off {
            return Some("the trial had broken off".into());
        }
        let (failed, _) = earlier.iter().find(|(other, outcome)| {
            other.shares_datapath_with(mode) && matches!(outcome, Outcome::Failed(_))
        })?;
        Some(format!("it has the same datapath as {failed}"))
    }

    async fn try_mode(&mut self, mode: Mode, steps: &[Step]) -> Outcome {
        self.progress.set_message(mode.to_string());
        let end = self.progress.position() + steps.len() as u64;
        let outcome = match self.follow(mode, steps).await {
            Ok(outcome) => return outcome,
            Err(Halt::Fatal(error)) => {
                self.has_broken_off = true;
                return Outcome::BrokeOff(format!("{error:#}"));
            }
            Err(Halt::DidNotStart(reason)) => Outcome::NotTried(reason),
            // The server may know the cause of what the client saw.
            Err(Halt::Fault(seen)) => match self.remote.ask::<Arrivals>(Request::Health).await {
                Ok(Err(cause)) if cause != seen => Outcome::Failed(format!("{seen} ({cause})")),
                _ => Outcome::Failed(seen),
            },
        };
        self.progress.set_position(end);
        let Err(error) = self.stop().await else {
            return outcome;
        };
        self.has_broken_off = true;
        match outcome {
            Outcome::Failed(seen) => Outcome::Failed(format!("{seen}; then {error:#}")),
            _ => Outcome::BrokeOff(format!("{error:#}")),
        }
    }

    async fn follow(&mut self, mode: Mode, steps: &[Step]) -> Result<Outcome, Halt> {
        let mut runs = Vec::from_iter(self.runs.iter().map(|run| Runs::new(run.load)));
        let (mut arrivals, mut warm_up) = (Arrivals::default(), Arrivals::default());
        for &step in steps {
            match step {
                Step::Start => warm_up = self.start(mode).await?,
                Step::Measure { side, load } => {
                    let sample = self.measure(side, self.runs[load]).await?;
                    runs[load].push(side, sample);
                }
                Step::Stop => {
                    self.check_host().await?;
                    let visit: Arrivals = self.ask(Side::Mode, Request::Health).await?;
                    let Arrivals { by_xdp, by_socket } = visit.since(warm_up);
                    arrivals.by_xdp = arrivals.by_xdp.saturating_add(by_xdp);
                    arrivals.by_socket = arrivals.by_socket.saturating_add(by_socket);
                    self.stop().await?;
                }
            }
            self.progress.inc(1);
        }
        Ok(Outcome::Measured { runs, arrivals })
    }

    /// Returns what has arrived during the warm-up.
    async fn start(&mut self, mode: Mode) -> Result<Arrivals, Halt> {
        let port = (self.remote.ask(Request::Start(mode)).await?).map_err(Halt::DidNotStart)?;
        self.check_host().await?;
        let address = with_port(self.remote.address, port);
        let connecting = Clients::connect(address, &self.config, self.workers);
        let clients = (self.remote.meanwhile(connecting).await?).map_err(|error| {
            if self.has_reached_a_mode {
                Halt::Fault(format!("cannot connect to UDP port {port}: {error:#}"))
            } else {
                Halt::Fatal(error.context(blocked(port)))
            }
        })?;
        self.has_reached_a_mode = true;
        self.running = Some(clients);
        // New connections have yet to find their MTU and their windows, and then to earn leases.
        let (start, mut before) = (Instant::now(), Arrivals::default());
        loop {
            for &run in self.runs {
                self.measure(Side::Mode, run).await?;
            }
            let now: Arrivals = self.ask(Side::Mode, Request::Health).await?;
            let Arrivals { by_xdp, by_socket } = now.since(before);
            if !mode.attaches_xdp() || by_xdp / 9 > by_socket || start.elapsed() > LEASE_TIME {
                return Ok(now);
            }
            before = now;
        }
    }

    /// Returns when the host's traffic flows as it did before.
    async fn stop(&mut self) -> Result<()> {
        self.running = None;
        let stopped = self.remote.ask::<()>(Request::Stop).await?;
        ensure!(
            stopped.is_ok(),
            "the server cannot stop a mode; see the message there"
        );
        (self.remote.meanwhile(self.host_check.run()).await?)
            .context("the server's traffic has not recovered; look in its `dmesg`")?;
        // The kernel frees a mode's memory in the background, and stock quinn must not pay for that.
        for &run in self.runs.iter().take(1) {
            (self.remote.meanwhile(self.stock.run(run)).await?)
                .context("stock quinn fails; check the network")?;
        }
        Ok(())
    }

    async fn check_host(&mut self) -> Result<(), Halt> {
        let checked = self.remote.meanwhile(self.host_check.run()).await?;
        checked.map_err(|error| Halt::Fault(format!("checking the host's traffic: {error:#}")))
    }

    async fn measure(&mut self, side: Side, run: Run) -> Result<Sample, Halt> {
        let before: Meters = self.ask(side, Request::Meters(side)).await?;
        let clients = match side {
            Side::Stock => &self.stock,
            Side::Mode => self.running.as_ref().context("no mode is running")?,
        };
        let connections = clients.used_by(run.load);
        let client_before = cpus::seconds(ClockId::CLOCK_PROCESS_CPUTIME_ID)?;
        let outcome = (self.remote.meanwhile(clients.run(run)).await?)
            .map_err(|error| Halt::of(side, format!("{}: {error:#}", run.load)))?;
        let client_cpu = cpus::seconds(ClockId::CLOCK_PROCESS_CPUTIME_ID)? - client_before;
        let after: Meters = self.ask(side, Request::Meters(side)).await?;

        let (seconds, server_cpu) = (outcome.elapsed.as_secs_f64(), after.server - before.server);
        Ok(Sample {
            work: run.work(&outcome),
            seconds,
            server_cpu,
            // The machine's meter is the coarser one.
            machine_cpu: (after.machine - before.machine).max(server_cpu),
            // Connections are seldom spread evenly, and the fullest worker sets the pace.
            server_busy: after.busiest_thread_since(&before) / seconds,
            // One connection cannot use more than one core.
            client_busy: client_cpu / seconds / self.cores.min(connections) as f64,
            p50: outcome.latency(50.0).as_secs_f64(),
            p99: outcome.latency(99.0).as_secs_f64(),
        })
    }

    async fn ask<T: DeserializeOwned>(&mut self, side: Side, request: Request) -> Result<T, Halt> {
        (self.remote.ask(request).await?).map_err(|reason| Halt::of(side, reason))
    }
}
