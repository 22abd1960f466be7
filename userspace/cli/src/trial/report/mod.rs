//! From what a trial has seen to its figures and its verdict. Nothing here touches a socket or a
//! clock. The names of the fields are the keys of `--json`.

mod scrub;
mod text;

use anyhow::{Result, ensure};
use quicpath_app::measure::pairs::{Metric, Pairs, Sample, Spread, median};
use serde::Serialize;

use super::{
    loads::Load,
    mode::Mode,
    protocol::{Arrivals, Host},
};
use crate::backend_flags::Engine;
use scrub::Scrubber;
pub(super) use text::GUIDE;

/// With less of its packets on AF_XDP, a mode's figures are those of kernel sockets.
const LEAST_FAST_PATH_SHARE: f64 = 0.5;
/// A side that waits for the other now and then is still the limit.
const BUSY: f64 = 0.75;
/// A mode gains if it is this much better in three pairs out of four. With eight modes to choose
/// from, a median alone would often find a gain in noise.
const GAIN: f64 = 1.05;

/// Under which the modes were tried.
#[derive(Clone, Serialize)]
pub(super) struct Conditions {
    pub(super) setting: Setting,
    pub(super) host: Host,
    pub(super) pairs: usize,
    pub(super) run_seconds: f64,
    /// The size of the host's own packets that were checked in each mode.
    pub(super) host_packet_bytes: u32,
    /// How many cores of the server's machine were busy while no load ran.
    pub(super) background_cores: f64,
    #[serde(skip)]
    pub(super) iface: Option<String>,
    #[serde(skip)]
    pub(super) zero_copy_doubt: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Setting {
    TwoHosts,
    /// The operator ran both sides on one kernel, as in two containers.
    OneMachine,
    Lab,
    Loopback,
}

/// What became of one mode.
pub(super) type Outcome = Result<Measured, Halt>;

pub(super) struct Measured {
    pub(super) loads: Vec<(Load, Pairs)>,
    pub(super) arrivals: Arrivals,
}

/// Why a mode has no figures.
pub(super) enum Halt {
    Failed(String),
    /// The trial could not go on, which may or may not be the mode's doing.
    BrokeOff(String),
    NotTried(String),
}

impl From<anyhow::Error> for Halt {
    fn from(error: anyhow::Error) -> Self {
        Self::BrokeOff(format!("{error:#}"))
    }
}

/// It holds no address.
#[derive(Serialize)]
pub(super) struct Report {
    #[serde(flatten)]
    conditions: Conditions,
    stock: Vec<Row>,
    modes: Vec<ModeReport>,
    notes: Vec<String>,
    verdict: Verdict,
}

#[derive(Serialize)]
struct ModeReport {
    mode: Mode,
    status: Status,
    reason: Option<String>,
    /// Of the datagrams that the server received, the share that came by AF_XDP.
    fast_path_share: Option<f64>,
    /// Work per CPU-second against stock quinn, over all loads but `latency`.
    overall: Option<Spread>,
    loads: Vec<Row>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Status {
    Passed,
    Failed,
    BrokeOff,
    NotTried,
}

/// One server's medians for one load.
#[derive(Serialize)]
struct Row {
    load: Load,
    /// What the work is counted in.
    unit: &'static str,
    per_server_cpu_second: f64,
    per_machine_cpu_second: f64,
    per_second: f64,
    p50_us: f64,
    p99_us: f64,
    server_busy: f64,
    client_busy: f64,
    /// `None` for the load that only measures latency.
    limit: Option<Limit>,
    /// `None` for stock quinn itself.
    against_stock: Option<Ratios>,
}

/// Over the pairs.
#[derive(Serialize)]
struct Ratios {
    per_server_cpu_second: Spread,
    per_machine_cpu_second: Spread,
    per_second: Spread,
    p50: Spread,
    p99: Spread,
}

/// What kept a load from going faster.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Limit {
    Server,
    Client,
    /// Neither side was busy, so it was the link's bandwidth or its round trips.
    Link,
    /// Neither side was busy, but other work left them no core to be busy on.
    OtherWork,
}

/// Whose CPU time decides.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Meter {
    Server,
    Machine,
}

#[derive(Serialize)]
struct Verdict {
    judged_by: Meter,
    /// `None` if no mode gains.
    mode: Option<Mode>,
    /// For `quicpath serve`.
    flags: Option<String>,
    text: Vec<String>,
}

impl Conditions {
    /// Whether other work left the servers less than half of the cores that they were to have.
    fn were_crowded(&self) -> bool {
        f64::from(self.host.cores) - self.background_cores < f64::from(self.host.workers) / 2.0
    }

    /// The machine's time has the softirqs, but on one machine it also has the client.
    fn meter(&self) -> Meter {
        match self.setting {
            Setting::TwoHosts => Meter::Machine,
            _ => Meter::Server,
        }
    }
}

impl Report {
    pub(super) fn new(mut conditions: Conditions, outcomes: &[(Mode, Outcome)]) -> Self {
        let is_lab = conditions.setting == Setting::Lab;
        let scrubber = Scrubber::new(conditions.iface.as_deref(), is_lab);
        scrubber.clean_host(&mut conditions.host);
        let mut modes = Vec::new();
        for (mode, outcome) in outcomes {
            let mut report = ModeReport::new(*mode, outcome, &conditions);
            report.reason = report.reason.map(|reason| scrubber.clean(&reason));
            modes.push(report);
        }

        // Stock quinn's runs beside all modes, pooled by load.
        let measured = Vec::from_iter(outcomes.iter().flat_map(|(_, outcome)| outcome));
        let stock_row = |&(load, _): &(Load, _)| {
            let all = measured.iter().flat_map(|measured| &measured.loads);
            let of_load = all.filter(|(other, _)| *other == load);
            Row::new(
                load,
                of_load.flat_map(|(_, pairs)| pairs.baseline()),
                &conditions,
            )
        };
        let loads = measured.first().into_iter().flat_map(|first| &first.loads);
        let stock = Vec::from_iter(loads.filter_map(stock_row));

        let notes = text::notes(&conditions, &stock, &modes);
        Self {
            notes: notes.iter().map(|note| scrubber.clean(note)).collect(),
            verdict: Verdict::new(&modes, &conditions, (!is_lab).then(|| scrubber.iface())),
            conditions,
            stock,
            modes,
        }
    }

    /// Fails if a mode did, or if the trial broke off.
    pub(super) fn ensure_sound(&self) -> Result<()> {
        let failed = self.modes.iter().filter(|it| it.status == Status::Failed);
        let failed = Vec::from_iter(failed.map(|it| it.mode.to_string())).join(" and ");
        ensure!(
            failed.is_empty(),
            "{failed} failed the checks; do not use that on this host"
        );
        ensure!(
            self.modes.iter().all(|it| it.status != Status::BrokeOff),
            "the trial broke off; mend the cause that the report names, and start both sides again"
        );
        Ok(())
    }
}

impl ModeReport {
    fn new(mode: Mode, outcome: &Outcome, conditions: &Conditions) -> Self {
        let without_figures = |status, reason: &str| Self {
            mode,
            status,
            reason: Some(reason.into()),
            fast_path_share: None,
            overall: None,
            loads: Vec::new(),
        };
        let Measured { loads, arrivals } = match outcome {
            Ok(measured) => measured,
            Err(Halt::Failed(reason)) => return without_figures(Status::Failed, reason),
            Err(Halt::BrokeOff(reason)) => return without_figures(Status::BrokeOff, reason),
            Err(Halt::NotTried(reason)) => return without_figures(Status::NotTried, reason),
        };
        let (by_xdp, by_socket) = (arrivals.by_xdp as f64, arrivals.by_socket as f64);
        let share = by_xdp / (by_xdp + by_socket).max(1.0);
        if mode.attaches_xdp() && share < LEAST_FAST_PATH_SHARE {
            let reason = format!(
                "only {:.0}% of the packets came by AF_XDP; give --iface the interface that they arrive on, and see `quicpath doctor`. NAT, rate limits and tc filters also keep flows on the kernel",
                100.0 * share
            );
            return Self {
                fast_path_share: Some(share),
                ..without_figures(Status::NotTried, &reason)
            };
        }
        let compared = |(load, pairs): &(Load, _)| Row::compared(*load, pairs, conditions);
        Self {
            mode,
            status: Status::Passed,
            reason: None,
            fast_path_share: mode.attaches_xdp().then_some(share),
            overall: conditions.meter().overall(loads),
            loads: loads.iter().filter_map(compared).collect(),
        }
    }
}

impl Row {
    fn new<'a>(
        load: Load,
        samples: impl Iterator<Item = &'a Sample> + Clone,
        conditions: &Conditions,
    ) -> Option<Self> {
        let figure = |metric: Metric| metric.over(samples.clone());
        let server_busy = median(samples.clone().map(|it| it.server_busy))?;
        let client_busy = median(samples.clone().map(|it| it.client_busy))?;
        let limit = match server_busy.max(client_busy) {
            ..BUSY if conditions.were_crowded() => Limit::OtherWork,
            ..BUSY => Limit::Link,
            _ if client_busy > server_busy => Limit::Client,
            _ => Limit::Server,
        };
        let (unit, each) = match samples.clone().next()? {
            first if load.is_bulk() => ("bytes", first.bytes as f64 / first.requests as f64),
            _ => ("requests", 1.0),
        };
        Some(Self {
            load,
            unit,
            per_server_cpu_second: each * figure(Metric::PerServerCpu)?,
            per_machine_cpu_second: each * figure(Metric::PerMachineCpu)?,
            per_second: each * figure(Metric::Rate)?,
            p50_us: figure(Metric::P50)? * 1e6,
            p99_us: figure(Metric::P99)? * 1e6,
            server_busy,
            client_busy,
            limit: (load != Load::Latency).then_some(limit),
            against_stock: None,
        })
    }

    fn compared(load: Load, pairs: &Pairs, conditions: &Conditions) -> Option<Self> {
        let against_stock = Some(Ratios {
            per_server_cpu_second: pairs.ratio(Metric::PerServerCpu)?,
            per_machine_cpu_second: pairs.ratio(Metric::PerMachineCpu)?,
            per_second: pairs.ratio(Metric::Rate)?,
            p50: pairs.ratio(Metric::P50)?,
            p99: pairs.ratio(Metric::P99)?,
        });
        Some(Self {
            against_stock,
            ..Self::new(load, pairs.contender(), conditions)?
        })
    }
}

impl Meter {
    /// For each pair, the geometric mean of the loads' ratios.
    fn overall(self, loads: &[(Load, Pairs)]) -> Option<Spread> {
        let metric = match self {
            Self::Server => Metric::PerServerCpu,
            Self::Machine => Metric::PerMachineCpu,
        };
        let by_load: Vec<Vec<f64>> = (loads.iter().filter(|(load, _)| *load != Load::Latency))
            .map(|(_, pairs)| pairs.ratios(metric).collect())
            .collect();
        let pairs = by_load.iter().map(Vec::len).min()?;
        Spread::of((0..pairs).map(|pair| {
            let product: f64 = by_load.iter().map(|ratios| ratios[pair]).product();
            product.powf(1.0 / by_load.len() as f64)
        }))
    }

    fn pick(self, ratios: &Ratios) -> Spread {
        match self {
            Self::Server => ratios.per_server_cpu_second,
            Self::Machine => ratios.per_machine_cpu_second,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Server => "server",
            Self::Machine => "machine",
        }
    }
}

impl Verdict {
    fn new(modes: &[ModeReport], conditions: &Conditions, tried_iface: Option<&str>) -> Self {
        let meter = conditions.meter();
        let failed = || modes.iter().filter(|it| it.status == Status::Failed);
        let broken_off = modes.iter().find(|it| it.status == Status::BrokeOff);
        let is_sound =
            |mode| (failed().chain(broken_off)).all(|it| !it.mode.shares_datapath_with(mode));
        let mut gains: Vec<_> = (modes.iter().filter(|it| is_sound(it.mode)))
            .filter_map(|it| Some((it, it.overall.filter(|overall| overall.q1 >= GAIN)?)))
            .collect();
        gains.sort_by(|(_, a), (_, b)| b.median.total_cmp(&a.median));

        let mut text = Vec::new();
        if conditions.were_crowded() {
            text.push("Other work filled the server's machine, so repeat the trial when it is quiet before you rely on this.".into());
        }
        text.extend(broken_off.map(|it| {
            format!(
                "The trial broke off in {}. Do not use that mode unless you know another cause.",
                it.mode
            )
        }));
        if failed().any(|it| it.mode.is_zero_copy()) {
            text.push("Zero-copy mode is not safe on this host: keep `--zero-copy off`.".into());
        }
        let Some(&(best, overall)) = gains.first() else {
            text.push(if modes.iter().any(|it| it.overall.is_some()) {
                format!(
                    "No gain here: no sound mode did {:.0}% more work per {} CPU-second than stock quinn in three pairs out of four.",
                    100.0 * (GAIN - 1.0),
                    meter.name()
                )
            } else {
                "No verdict: no mode completed a load that measures work.".into()
            });
            return Self {
                judged_by: meter,
                mode: None,
                flags: None,
                text,
            };
        };
        text.push(format!(
            "Over all loads, {} did {overall} the work of stock quinn per {} CPU-second.",
            best.mode,
            meter.name()
        ));
        text.extend(losses(best, meter));
        let on_quinn = (gains.iter()).find(|(it, _)| matches!(it.mode.engine(), Engine::Quinn));
        if let Some((other, overall)) = on_quinn.filter(|(other, _)| other.mode != best.mode) {
            text.push(format!(
                "For a program that keeps quinn's own endpoints, {} is best, with {overall}.",
                other.mode
            ));
        }
        let flags = best.mode.flags(tried_iface);
        text.push(format!("Use: `quicpath serve {flags}`"));
        Self {
            judged_by: meter,
            mode: Some(best.mode),
            flags: Some(flags),
            text,
        }
    }
}

/// A sentence for each load on which the mode is worse in three pairs out of four.
fn losses(mode: &ModeReport, meter: Meter) -> impl Iterator<Item = String> {
    mode.loads.iter().filter_map(move |row| {
        let ratios = row.against_stock.as_ref()?;
        let (latency, work) = (ratios.p50, meter.pick(ratios));
        match row.load {
            Load::Latency => {
                (latency.q1 > 1.0).then(|| format!("But a lone request took {latency} as long."))
            }
            load => (work.q3 < 1.0).then(|| format!("But on {load} it did only {work}.")),
        }
    })
}

#[cfg(test)]
mod tests;
