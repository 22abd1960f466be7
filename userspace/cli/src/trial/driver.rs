//! `quicpath trial drive`: the side of the second host. It takes each mode through its runs.

use std::{
    net::SocketAddr,
    process, thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{ValueEnum, value_parser};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use quicpath_app::measure::{
    machine::{self, Meters, process_seconds},
    pairs::{Cores, Pairs, Sample, order},
    text::Style,
};
use quinn::ClientConfig;
use serde::de::DeserializeOwned;
use tokio::time::sleep;

use super::{
    exchange,
    host_check::HostCheck,
    loads::{Clients, Load, Run},
    mode::Mode,
    protocol::{Arrivals, DEFAULT_PORT, Offer, Request, Side, Token, boot_id, with_port},
    remote::Remote,
    report::{self, Conditions, Halt, Measured, Outcome, Report, Setting},
};
use crate::dial;

const RUN_TIMES: [Duration; 2] = [Duration::from_millis(10), Duration::from_secs(10)];
/// Enough to keep one worker busy.
const DEFAULT_THREADS: usize = 4;
/// For how long the server's machine is watched while nothing of ours runs.
const QUIET_TIME: Duration = Duration::from_millis(300);
/// Even a sparse flow has earned its first leases by then.
const LEASE_TIME: Duration = Duration::from_millis(4500);
const STOCK_FAILS: &str = "stock quinn fails, so check the network between the hosts";

#[derive(clap::Args)]
#[command(after_long_help = report::GUIDE)]
pub(super) struct Args {
    /// The name or address of the host under test, and its port unless that is 4440
    #[arg(value_name = "ADDR", value_parser = |text: &str| dial::parse_server(text, DEFAULT_PORT))]
    server: (String, u16),

    /// What `quicpath trial serve` printed there
    #[arg(long)]
    token: Token,

    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
pub(super) struct Options {
    /// The modes to compare with stock quinn [default: all that work there]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    modes: Vec<Mode>,

    /// The loads to drive
    #[arg(
        long,
        value_name = "LIST",
        value_delimiter = ',',
        default_value = "rpc,download,upload,latency"
    )]
    loads: Vec<Load>,

    /// The pairs of runs for each mode and load, rounded up to an even number
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = value_parser!(u16).range(2..=200))]
    pairs: u16,

    /// About how long one run takes; make it at least 20 round trips
    #[arg(long, value_name = "TIME", default_value = "100ms", value_parser = parse_run_time)]
    run_time: Duration,

    /// The client's threads; raise it with --workers [default: one for each CPU, up to 4]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=256))]
    threads: Option<u16>,

    /// Print the result as JSON, without addresses
    #[arg(long)]
    json: bool,

    /// Print the result as Markdown, without addresses
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
}

fn parse_run_time(text: &str) -> Result<Duration, &'static str> {
    let [shortest, longest] = RUN_TIMES;
    (dial::parse_time(text).ok())
        .filter(|time| (shortest..=longest).contains(time))
        .ok_or("give a time from 10ms to 10s")
}

impl Args {
    pub(super) fn run(&self) -> Result<()> {
        let (host, port) = &self.server;
        let report = run(
            &dial::resolve(host, *port)?,
            self.token,
            &self.options,
            None,
        )?;
        self.options.print(&report)
    }
}

impl Options {
    /// Fails afterwards if a mode did, so that a script need not read the report.
    pub(super) fn print(&self, report: &Report) -> Result<()> {
        crate::print(&match (self.json, self.markdown) {
            (true, _) => serde_json::to_string_pretty(report)? + "\n",
            (_, true) => report.text(Style::Markdown),
            _ => report.text(Style::Plain),
        })?;
        report.ensure_sound()
    }
}

/// Runs a whole trial against the first of `addresses` that answers. A lab names its own `setting`.
pub(super) fn run(
    addresses: &[SocketAddr],
    token: Token,
    options: &Options,
    setting: Option<Setting>,
) -> Result<Report> {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let threads = (options.threads).map_or(cores.min(DEFAULT_THREADS), usize::from);
    machine::runtime(threads)?.block_on(async {
        let mut driver = Driver::connect(addresses, token, options, threads.min(cores)).await?;
        let background_cores = driver.background_cores().await?;
        let pairs = usize::from(options.pairs).next_multiple_of(2);
        let outcomes = driver.try_modes(&options.modes, pairs).await;
        let offer = driver.offer;
        let found = match offer.boot_id {
            Some(id) if Some(&id) == boot_id().as_ref() => Setting::OneMachine,
            _ => Setting::TwoHosts,
        };
        let conditions = Conditions {
            setting: setting.unwrap_or(found),
            host: offer.host,
            pairs,
            run_seconds: options.run_time.as_secs_f64(),
            host_packet_bytes: driver.host_check.packet_len,
            background_cores,
            iface: offer.iface,
            zero_copy_doubt: offer.zero_copy_doubt,
        };
        Ok(Report::new(conditions, &outcomes))
    })
}

/// Who runs which of the loads, in order. The nth runs of a load on both sides are a pair.
///
/// Stock quinn is never measured while XDP is attached, since its packets would pay for the
/// program. So the more it costs to attach, the more runs a side has before the other's turn.
fn schedule(mode: Mode, offer: &Offer, loads: usize, pairs: usize) -> Vec<(Side, usize)> {
    let runs = Vec::from_iter((0..loads).cycle().take(loads * pairs / 2));
    let in_a_turn = match (mode.attaches_xdp(), offer.attaching_interrupts) {
        (false, _) => 1,
        (true, false) => loads,
        (true, true) => runs.len(),
    };
    let mut schedule = Vec::new();
    for turn in runs.chunks(in_a_turn.max(1)) {
        for side in (0..2).flat_map(|round| order(round, Side::Stock, &[Side::Mode])) {
            schedule.extend(turn.iter().map(|&load| (side, load)));
        }
    }
    schedule
}

struct Driver {
    remote: Remote,
    offer: Offer,
    config: ClientConfig,
    host_check: HostCheck,
    stock: Clients,
    /// The connections to the running mode.
    running: Option<Clients>,
    has_reached_a_mode: bool,
    has_broken_off: bool,
    /// One for each load.
    runs: Vec<Run>,
    /// How many the client can keep busy.
    cores: usize,
    progress: ProgressBar,
}

impl Driver {
    /// Also finds the size of the host's packets and of each load, with stock quinn.
    async fn connect(
        addresses: &[SocketAddr],
        token: Token,
        options: &Options,
        cores: usize,
    ) -> Result<Self> {
        let (mut remote, welcome) = Remote::connect(addresses, token).await?;
        let (offer, server) = (welcome.offer, remote.address);
        let progress = ProgressBar::no_length()
            .with_style(ProgressStyle::with_template(
                "{msg:16} {wide_bar} {eta} left",
            )?)
            .with_finish(ProgressFinish::AndClear);
        progress.set_message("warming up");

        let checking = HostCheck::calibrate(with_port(server, welcome.echo_port), offer.host.mtu);
        let host_check = (remote.meanwhile(checking).await?).context(blocked(welcome.echo_port))?;
        let config = exchange::client_config(&welcome.protocol)?;
        let address = with_port(server, welcome.stock_port);
        let connecting = Clients::connect(address, &config, offer.host.workers.into());
        let stock = (remote.meanwhile(connecting).await?).context(blocked(welcome.stock_port))?;
        let mut runs = Vec::new();
        for &load in (Load::value_variants().iter()).filter(|load| options.loads.contains(load)) {
            let calibration = remote.meanwhile(stock.calibrate(load, options.run_time));
            runs.push(calibration.await?.context(STOCK_FAILS)?);
        }
        Ok(Self {
            remote,
            offer,
            config,
            host_check,
            stock,
            running: None,
            has_reached_a_mode: false,
            has_broken_off: false,
            runs,
            cores,
            progress,
        })
    }

    /// How many cores the server's machine keeps busy with other things.
    async fn background_cores(&mut self) -> Result<f64> {
        let mut read = async || {
            let reply = self
                .remote
                .ask::<Meters>(Request::Meters(Side::Stock))
                .await?;
            let meters = reply.map_err(|reason| anyhow!("the server has no meters: {reason:?}"))?;
            anyhow::Ok((meters.machine, Instant::now()))
        };
        let (before, start) = read().await?;
        sleep(QUIET_TIME).await;
        let (after, end) = read().await?;
        Ok((after - before).max(0.0) / (end - start).as_secs_f64())
    }

    async fn try_modes(&mut self, wanted: &[Mode], pairs: usize) -> Vec<(Mode, Outcome)> {
        let offered = Mode::among(wanted).filter(|&mode| self.offer.obstacle(mode).is_none());
        let runs_of_each = 2 * pairs * self.runs.len();
        (self.progress).set_length((offered.count() * runs_of_each) as u64);
        self.progress.reset_eta();
        let mut outcomes = Vec::new();
        for mode in Mode::among(wanted) {
            let outcome = match self.reason_to_skip(mode, &outcomes) {
                Some(reason) => Err(Halt::NotTried(reason)),
                None => {
                    self.progress.set_message(mode.to_string());
                    let end = self.progress.position() + runs_of_each as u64;
                    let outcome = match self.try_mode(mode, pairs).await {
                        Err(halt) => Err(self.recover(halt).await),
                        measured => measured,
                    };
                    self.progress.set_position(end);
                    outcome
                }
            };
            outcomes.push((mode, outcome));
        }
        // What was measured stands, even if the server is gone by now.
        let _ = self.remote.tell(Request::Finish).await;
        outcomes
    }

    fn reason_to_skip(&self, mode: Mode, earlier: &[(Mode, Outcome)]) -> Option<String> {
        if let Some(obstacle) = self.offer.obstacle(mode) {
            return Some(obstacle.into());
        }
        if self.has_broken_off {
            return Some("the trial had broken off".into());
        }
        let (failed, _) = earlier.iter().find(|(other, outcome)| {
            other.shares_datapath_with(mode) && matches!(outcome, Err(Halt::Failed(_)))
        })?;
        Some(format!("it has the same datapath as {failed}"))
    }

    async fn try_mode(&mut self, mode: Mode, pairs: usize) -> Outcome {
        let mut samples = vec![[Vec::new(), Vec::new()]; self.runs.len()];
        let (mut arrivals, mut warm_up) = (Arrivals::default(), Arrivals::default());
        let schedule = schedule(mode, &self.offer, self.runs.len(), pairs);
        // The mode runs whenever the next run allows it, and so stops after the last.
        for next in schedule.into_iter().map(Some).chain([None]) {
            let may_run = next.is_some_and(|(side, _)| side == Side::Mode || !mode.attaches_xdp());
            if may_run && self.running.is_none() {
                warm_up = self.start(mode).await?;
            } else if !may_run && self.running.is_some() {
                self.check_host().await?;
                let visit: Arrivals = self.ask(Side::Mode, Request::Health).await?;
                let Arrivals { by_xdp, by_socket } = visit.since(warm_up);
                arrivals.by_xdp = arrivals.by_xdp.saturating_add(by_xdp);
                arrivals.by_socket = arrivals.by_socket.saturating_add(by_socket);
                self.stop().await?;
            }
            if let Some((side, load)) = next {
                samples[load][side as usize].push(self.measure(side, self.runs[load]).await?);
                self.progress.inc(1);
            }
        }
        let loads = (self.runs.iter().zip(samples))
            .map(|(run, [stock, mode])| (run.load, Pairs::new(&stock, &mode)))
            .collect();
        Ok(Measured { loads, arrivals })
    }

    /// Stops a mode whose turn has ended early, and adds to the reason what else is known.
    async fn recover(&mut self, mut halt: Halt) -> Halt {
        match &mut halt {
            Halt::BrokeOff(_) => {
                self.has_broken_off = true;
                return halt;
            }
            // The server may know the cause of what the client saw.
            Halt::Failed(seen) => match self.remote.ask::<Arrivals>(Request::Health).await {
                Ok(Err(cause)) if cause != *seen => *seen += &format!(" ({cause})"),
                _ => {}
            },
            Halt::NotTried(_) => {}
        }
        let Err(error) = self.stop().await else {
            return halt;
        };
        self.has_broken_off = true;
        match halt {
            Halt::Failed(seen) => Halt::Failed(format!("{seen}; then {error:#}")),
            _ => error.into(),
        }
    }

    /// Returns what has arrived during the warm-up.
    async fn start(&mut self, mode: Mode) -> Result<Arrivals, Halt> {
        let port = (self.remote.ask(Request::Start(mode)).await?).map_err(Halt::NotTried)?;
        self.check_host().await?;
        let address = with_port(self.remote.address, port);
        let connecting = Clients::connect(address, &self.config, self.offer.host.workers.into());
        let clients = (self.remote.meanwhile(connecting).await?).map_err(|error| {
            if self.has_reached_a_mode {
                Halt::Failed(format!("cannot connect to UDP port {port}: {error:#}"))
            } else {
                error.context(blocked(port)).into()
            }
        })?;
        self.has_reached_a_mode = true;
        self.running = Some(clients);
        // New connections have yet to find their MTU and their windows, and then to earn leases.
        let (start, mut before) = (Instant::now(), Arrivals::default());
        loop {
            for run in self.runs.clone() {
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
            (self.remote.meanwhile(self.stock.run(run)).await?).context(STOCK_FAILS)?;
        }
        Ok(())
    }

    async fn check_host(&mut self) -> Result<(), Halt> {
        let checked = self.remote.meanwhile(self.host_check.run()).await?;
        checked.map_err(|error| Halt::Failed(format!("checking the host's traffic: {error:#}")))
    }

    async fn measure(&mut self, side: Side, run: Run) -> Result<Sample, Halt> {
        let before: Meters = self.ask(side, Request::Meters(side)).await?;
        let clients = match side {
            Side::Stock => &self.stock,
            Side::Mode => self.running.as_ref().context("no mode is running")?,
        };
        let cores = Cores {
            server: self.offer.host.workers.into(),
            // One connection cannot use more than one core.
            client: self.cores.min(clients.used_by(run.load)),
        };
        let client_before = process_seconds(&[process::id()])?;
        let outcome = (self.remote.meanwhile(clients.run(run)).await?)
            .map_err(|error| halt(side, format!("{}: {error:#}", run.load)))?;
        let client_cpu = process_seconds(&[process::id()])? - client_before;
        let after: Meters = self.ask(side, Request::Meters(side)).await?;

        let bytes_each = run.transfer_len.into();
        Ok(Sample::new(
            &outcome,
            bytes_each,
            [&before, &after],
            client_cpu,
            cores,
        ))
    }

    async fn ask<T: DeserializeOwned>(&mut self, side: Side, request: Request) -> Result<T, Halt> {
        (self.remote.ask(request).await?).map_err(|reason| halt(side, reason))
    }
}

/// If stock quinn fails, that is not the mode's doing, and ends the whole trial.
fn halt(side: Side, reason: String) -> Halt {
    match side {
        Side::Mode => Halt::Failed(reason),
        Side::Stock => Halt::BrokeOff(format!("{STOCK_FAILS}: {reason:?}")),
    }
}

fn blocked(port: u16) -> String {
    format!("cannot reach UDP port {port} of the server; open it in the firewall")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Stock quinn's runs are in lower case, and the mode's in upper case.
    fn spelled(mode: Mode, attaching_interrupts: bool) -> String {
        let offer = Offer {
            attaching_interrupts,
            ..Offer::default()
        };
        let letter = |(side, load): (Side, usize)| [['a', 'b'], ['A', 'B']][side as usize][load];
        schedule(mode, &offer, 2, 4)
            .into_iter()
            .map(letter)
            .collect()
    }

    #[test]
    fn the_sides_alternate_as_often_as_attaching_allows() {
        assert_eq!(spelled(Mode::Udp, true), "aAAabBBbaAAabBBb");
        assert_eq!(spelled(Mode::Xdp, false), "abABABababABABab");
        assert_eq!(spelled(Mode::Xdp, true), "ababABABABABabab");
    }
}
