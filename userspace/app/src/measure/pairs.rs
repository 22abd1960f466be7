//! The method: many short runs, each compared with a run of the baseline right beside it.
//!
//! A machine's speed drifts within minutes. So a result is never one server's median over
//! another's, but the [`Spread`] of the ratios within the [`Pairs`].

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{
    load::Outcome,
    machine::Meters,
    text::{plain, with_prefix},
};

/// Enough for the p99.9 of all runs together.
const SLOWEST_KEPT: usize = 100;

/// Who runs in a round, in order. The baseline has a run between those of its one or two
/// contenders, which change places in each round.
pub fn order<T: Copy>(round: usize, baseline: T, contenders: &[T]) -> Vec<T> {
    let place = |offset| contenders.get((round + offset) % 2).copied();
    let places = [place(1), Some(baseline), place(0)];
    places.into_iter().flatten().collect()
}

/// One run. Times are in seconds.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Sample {
    /// For the loads of DATAGRAM frames, those that were delivered.
    pub requests: u64,
    /// Those that were not.
    pub undelivered: u64,
    /// Payload, both ways.
    pub bytes: u64,
    /// From the start of the first request to the end of the last.
    pub elapsed: f64,
    /// The time of the server's processes.
    pub server_cpu: f64,
    /// The time of the client's.
    pub client_cpu: f64,
    /// The time of all cores of the server's machine.
    pub machine_cpu: f64,
    /// The share of the time in which the server's busiest worker ran.
    pub server_busy: f64,
    /// The share of the time in which the client's cores ran.
    pub client_busy: f64,
    /// p50 and p99.
    pub latency: [f64; 2],
    /// From the slowest request down.
    pub slowest_micros: Vec<u64>,
    /// What only a lab can tell.
    #[serde(flatten)]
    pub lab: LabReadings,
}

/// What the benchmark's instruments saw of a run. `None` where one was not in use.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct LabReadings {
    /// On the server's interface, both ways.
    pub packets: u64,
    /// The client's cores were at least 90% busy, and busier than the server's; or it shared one.
    pub client_limited: bool,
    /// The server's system calls.
    pub syscalls: Option<u64>,
    /// The share of attempts to resume a session that the server accepted.
    pub resumed: Option<f64>,
    /// What a bottleneck saw.
    pub bursts: Option<Bursts>,
    /// A flood's datagrams a second.
    pub junk_rate: Option<f64>,
}

/// A burst is a run of frames that reach a bottleneck faster than it forwards them.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Bursts {
    /// The frames in the burst that the median frame is in.
    pub typical: usize,
    /// The frames in the largest.
    pub largest: usize,
    /// The share of the frames that found the queue full.
    pub loss: f64,
}

/// The cores that a run could keep busy.
#[derive(Debug, Clone, Copy)]
pub struct Cores {
    /// One for each worker.
    pub server: usize,
    /// On the client's machine.
    pub client: usize,
}

impl Sample {
    /// A run whose requests moved `bytes_each`, between two readings of the server's meters.
    pub fn new(
        outcome: &Outcome,
        bytes_each: u64,
        [before, after]: [&Meters; 2],
        client_cpu: f64,
        cores: Cores,
    ) -> Self {
        let (elapsed, server_cpu) = (outcome.elapsed.as_secs_f64(), after.server - before.server);
        // Connections are seldom spread evenly, and the fullest worker sets the pace.
        let busiest = (after.busiest_thread_since(before)).max(server_cpu / cores.server as f64);
        let slowest = outcome.slowest().take(SLOWEST_KEPT);
        Self {
            requests: outcome.requests(),
            undelivered: outcome.lost,
            bytes: outcome.requests() * bytes_each,
            elapsed,
            server_cpu,
            client_cpu,
            // The machine's meter is the coarser one.
            machine_cpu: (after.machine - before.machine).max(server_cpu),
            server_busy: busiest / elapsed,
            client_busy: client_cpu / cores.client as f64 / elapsed,
            latency: [50.0, 99.0].map(|percentile| outcome.latency(percentile).as_secs_f64()),
            slowest_micros: slowest.map(|time| time.as_micros() as u64).collect(),
            lab: LabReadings::default(),
        }
    }
}

/// A figure that is derived from samples. Work is counted in requests.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs, reason = "`describe` has the title of each")]
pub enum Metric {
    PerServerCpu,
    PerMachineCpu,
    Goodput,
    Rate,
    P50,
    P99,
    P999,
    Syscalls,
    Resumed,
    TypicalBurst,
    LargestBurst,
    Loss,
    JunkRate,
    PacketsEach,
    Undelivered,
}

/// How two servers' figures compare.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Better {
    /// By their ratio, where more is better.
    More,
    /// By their ratio, where less is better.
    Less,
    /// As they are: they do not drift with the machine's speed, or the baseline has none.
    Neither,
}

impl Metric {
    fn describe(self) -> (&'static str, Better) {
        match self {
            Self::PerServerCpu => ("Work per server CPU", Better::More),
            Self::PerMachineCpu => ("Work per machine CPU", Better::More),
            Self::Goodput => ("Goodput", Better::More),
            Self::Rate => ("Requests a second", Better::More),
            Self::P50 => ("Time, p50", Better::Less),
            Self::P99 => ("Time, p99", Better::Less),
            Self::P999 => ("Time, p99.9", Better::Less),
            Self::Syscalls => ("System calls", Better::Neither),
            Self::Resumed => ("Resumed", Better::Neither),
            Self::TypicalBurst => ("Burst of the median frame", Better::Neither),
            Self::LargestBurst => ("Largest burst", Better::Neither),
            Self::Loss => ("Loss", Better::Neither),
            Self::JunkRate => ("Junk datagrams a second", Better::Neither),
            Self::PacketsEach => ("Packets for each", Better::Neither),
            Self::Undelivered => ("Lost", Better::Neither),
        }
    }

    /// For the head of a column.
    pub fn title(self) -> &'static str {
        self.describe().0
    }

    /// How two servers' figures compare.
    pub fn better(self) -> Better {
        self.describe().1
    }

    /// With its unit.
    pub fn format(self, value: f64) -> String {
        match self {
            Self::PerServerCpu | Self::PerMachineCpu => with_prefix(1.0 / value, "s each"),
            Self::Goodput => with_prefix(value, "bit/s"),
            Self::P50 | Self::P99 | Self::P999 => with_prefix(value, "s"),
            Self::Resumed | Self::Loss | Self::Undelivered => format!("{}%", plain(100.0 * value)),
            _ => plain(value),
        }
    }

    /// One server's figure for these runs, which is the median for most metrics.
    pub fn over<'a>(self, samples: impl Iterator<Item = &'a Sample> + Clone) -> Option<f64> {
        let requests: u64 = samples.clone().map(|sample| sample.requests).sum();
        match self {
            // Most runs lose nothing.
            Self::Undelivered => {
                let lost: u64 = samples.map(|sample| sample.undelivered).sum();
                Some(lost as f64 / (lost + requests) as f64)
            }
            // One run's p99.9 is little more than its maximum.
            Self::P999 => {
                let mut slowest = Vec::from_iter(samples.flat_map(|it| &it.slowest_micros));
                slowest.sort_unstable_by(|a, b| b.cmp(a));
                Some(**slowest.get(requests as usize / 1000).or(slowest.last())? as f64 / 1e6)
            }
            _ => median(samples.filter_map(|sample| self.of(sample))),
        }
    }

    /// `None` also for the metrics that one run is too short for.
    fn of(self, sample: &Sample) -> Option<f64> {
        let (requests, lab) = (sample.requests as f64, &sample.lab);
        Some(match self {
            Self::PerServerCpu => requests / sample.server_cpu,
            Self::PerMachineCpu => requests / sample.machine_cpu,
            Self::Goodput => sample.bytes as f64 * 8.0 / sample.elapsed,
            Self::Rate => requests / sample.elapsed,
            Self::P50 => sample.latency[0],
            Self::P99 => sample.latency[1],
            Self::Syscalls => lab.syscalls? as f64,
            Self::Resumed => lab.resumed?,
            Self::TypicalBurst => lab.bursts?.typical as f64,
            Self::LargestBurst => lab.bursts?.largest as f64,
            Self::Loss => lab.bursts?.loss,
            Self::JunkRate => lab.junk_rate?,
            Self::PacketsEach => lab.packets as f64 / requests,
            Self::P999 | Self::Undelivered => return None,
        })
    }
}

/// The runs of one load on a contender, each with its partner on the baseline.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Pairs(Vec<Pair>);

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Pair {
    baseline: Sample,
    contender: Sample,
}

impl Pairs {
    /// Runs with the same index are partners.
    pub fn new(baseline: &[Sample], contender: &[Sample]) -> Self {
        let pair = |(baseline, contender): (&Sample, &Sample)| Pair {
            baseline: baseline.clone(),
            contender: contender.clone(),
        };
        Self(baseline.iter().zip(contender).map(pair).collect())
    }

    /// Adds later pairs of the same load.
    pub fn append(&mut self, later: Self) {
        self.0.extend(later.0);
    }

    /// The baseline's runs.
    pub fn baseline(&self) -> impl ExactSizeIterator<Item = &Sample> + Clone {
        self.0.iter().map(|pair| &pair.baseline)
    }

    /// The contender's runs.
    pub fn contender(&self) -> impl ExactSizeIterator<Item = &Sample> + Clone {
        self.0.iter().map(|pair| &pair.contender)
    }

    /// For each pair, the contender's figure divided by the baseline's.
    pub fn ratios(&self, metric: Metric) -> impl Iterator<Item = f64> {
        let figure = move |sample| metric.of(sample).unwrap_or(f64::NAN);
        (self.0.iter()).map(move |pair| figure(&pair.contender) / figure(&pair.baseline))
    }

    /// The spread of those. A metric that needs all runs together has only one ratio.
    pub fn ratio(&self, metric: Metric) -> Option<Spread> {
        Spread::of(self.ratios(metric)).or_else(|| {
            Spread::of([metric.over(self.contender())? / metric.over(self.baseline())?])
        })
    }
}

/// Half of the values lie from `q1` to `q3`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Spread {
    /// The first quartile.
    pub q1: f64,
    /// The second.
    pub median: f64,
    /// The third.
    pub q3: f64,
}

impl Spread {
    /// Interpolates, and leaves out values such as the ratio to a run that got nothing done.
    pub fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut sorted = Vec::from_iter(values.into_iter().filter(|value| value.is_finite()));
        sorted.sort_by(f64::total_cmp);
        let last = sorted.len().checked_sub(1)?;
        let [q1, median, q3] = [0.25, 0.5, 0.75].map(|share| {
            let rank = share * last as f64;
            let (below, above) = (sorted[rank.floor() as usize], sorted[rank.ceil() as usize]);
            below + (above - below) * rank.fract()
        });
        Some(Self { q1, median, q3 })
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.2}× ({:.2}–{:.2})", self.median, self.q1, self.q3)
    }
}

/// That of [`Spread::of`].
pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    Some(Spread::of(values)?.median)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_contender_runs_as_often_before_the_baseline_as_after_it() {
        let spelled =
            |contenders| String::from_iter((0..4).flat_map(|n| order(n, '-', contenders)));
        assert_eq!(spelled(&['a']), "-aa--aa-");
        assert_eq!(spelled(&['a', 'b']), "b-aa-bb-aa-b");
    }

    #[test]
    fn quartiles_interpolate() {
        let quartiles = |values: &[f64]| {
            Spread::of(values.iter().copied()).map(|spread| [spread.q1, spread.median, spread.q3])
        };
        assert_eq!(quartiles(&[]), None);
        assert_eq!(quartiles(&[7.0, f64::INFINITY]), Some([7.0; 3]));
        assert_eq!(quartiles(&[4.0, 1.0, 3.0, 2.0]), Some([1.75, 2.5, 3.25]));
    }

    #[test]
    fn drift_cancels_within_a_pair() {
        let run = |requests| Sample {
            requests,
            server_cpu: 1.0,
            ..Sample::default()
        };
        let pairs = Pairs::new(&[100, 400, 50].map(run), &[150, 600, 75].map(run));
        assert_eq!(pairs.ratio(Metric::PerServerCpu), Spread::of([1.5]));
    }

    #[test]
    fn one_stalled_run_shows_in_the_pooled_tail() {
        let run = |micros| Sample {
            requests: 1000,
            slowest_micros: vec![micros; 100],
            ..Sample::default()
        };
        let pairs = Pairs::new(&[4500; 3].map(run), &[100, 9000, 100].map(run));
        assert_eq!(Metric::P999.over(pairs.contender()), Some(0.009));
        assert_eq!(pairs.ratio(Metric::P999), Spread::of([2.0]));
    }
}
