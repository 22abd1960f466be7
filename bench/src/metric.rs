//! One run's measurements, and the figures that are derived from them.

use serde::{Deserialize, Serialize};

pub(crate) type Readings = Vec<(String, f64)>;

/// Times are in seconds.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Sample {
    /// For the loads of DATAGRAM frames, those that were delivered.
    pub(crate) requests: u64,
    /// Those that were not.
    #[serde(default)]
    pub(crate) undelivered: u64,
    /// Payload, both ways.
    pub(crate) bytes: u64,
    /// On the server's interface, both ways.
    pub(crate) packets: u64,
    pub(crate) elapsed: f64,
    /// In the `wire` and `veth` labs, the sender's time includes the receiver's softirq.
    pub(crate) server_cpu: f64,
    pub(crate) client_cpu: f64,
    pub(crate) machine_cpu: f64,
    /// The client's cores were at least 90% busy, and busier than the server's; or it shared one.
    pub(crate) client_limited: bool,
    /// p50 and p99.
    pub(crate) latency: [f64; 2],
    pub(crate) slowest_micros: Vec<u64>,
    pub(crate) syscalls: Option<u64>,
    pub(crate) resumed: Option<f64>,
    pub(crate) bursts: Option<Bursts>,
    /// Datagrams a second.
    pub(crate) junk_rate: Option<f64>,
}

/// What a bottleneck saw.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Bursts {
    pub(crate) typical: usize,
    pub(crate) largest: usize,
    pub(crate) loss: f64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Metric {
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

impl Metric {
    pub(crate) fn title(self) -> &'static str {
        match self {
            Self::PerServerCpu => "Work per server CPU",
            Self::PerMachineCpu => "Work per machine CPU",
            Self::Goodput => "Goodput",
            Self::Rate => "Requests a second",
            Self::P50 => "Time, p50",
            Self::P99 => "Time, p99",
            Self::P999 => "Time, p99.9",
            Self::Syscalls => "System calls",
            Self::Resumed => "Resumed",
            Self::TypicalBurst => "Burst of the median frame",
            Self::LargestBurst => "Largest burst",
            Self::Loss => "Loss",
            Self::JunkRate => "Junk datagrams a second",
            Self::PacketsEach => "Packets for each",
            Self::Undelivered => "Lost",
        }
    }

    pub(crate) fn of(self, sample: &Sample) -> Option<f64> {
        let requests = sample.requests as f64;
        Some(match self {
            Self::PerServerCpu => requests / sample.server_cpu,
            Self::PerMachineCpu => requests / sample.machine_cpu,
            Self::Goodput => sample.bytes as f64 * 8.0 / sample.elapsed,
            Self::Rate => requests / sample.elapsed,
            Self::P50 => sample.latency[0],
            Self::P99 => sample.latency[1],
            Self::P999 => self.pooled(&[sample])?,
            Self::Syscalls => sample.syscalls? as f64,
            Self::Resumed => sample.resumed?,
            Self::TypicalBurst => sample.bursts?.typical as f64,
            Self::LargestBurst => sample.bursts?.largest as f64,
            Self::Loss => sample.bursts?.loss,
            Self::JunkRate => sample.junk_rate?,
            Self::PacketsEach => sample.packets as f64 / requests,
            Self::Undelivered => self.pooled(&[sample])?,
        })
    }

    /// Over all runs together, for the metrics that one short run cannot give: the kernel counts the
    /// machine's time in steps of 10 ms, a run's p99.9 is little more than its maximum, and most
    /// runs lose nothing.
    pub(crate) fn pooled(self, samples: &[&Sample]) -> Option<f64> {
        let requests: u64 = samples.iter().map(|sample| sample.requests).sum();
        match self {
            Self::PerMachineCpu => {
                Some(requests as f64 / samples.iter().map(|sample| sample.machine_cpu).sum::<f64>())
            }
            Self::Undelivered => {
                let lost: u64 = samples.iter().map(|sample| sample.undelivered).sum();
                Some(lost as f64 / (lost + requests) as f64)
            }
            Self::P999 => {
                let mut slowest: Vec<_> = samples
                    .iter()
                    .flat_map(|sample| &sample.slowest_micros)
                    .collect();
                slowest.sort_unstable_by(|a, b| b.cmp(a));
                Some(**slowest.get(requests as usize / 1000).or(slowest.last())? as f64 / 1e6)
            }
            _ => None,
        }
    }

    /// These are shown as they are: they do not drift with the machine's speed, or have no baseline.
    pub(crate) fn is_count(self) -> bool {
        matches!(
            self,
            Self::Syscalls
                | Self::Resumed
                | Self::TypicalBurst
                | Self::LargestBurst
                | Self::Loss
                | Self::JunkRate
                | Self::PacketsEach
                | Self::Undelivered
        )
    }

    pub(crate) fn is_time(self) -> bool {
        matches!(self, Self::P50 | Self::P99 | Self::P999)
    }

    pub(crate) fn format(self, value: f64) -> String {
        match self {
            Self::PerServerCpu | Self::PerMachineCpu => {
                format!("{} each", with_prefix(1.0 / value, "s"))
            }
            Self::Goodput => with_prefix(value, "bit/s"),
            Self::P50 | Self::P99 | Self::P999 => with_prefix(value, "s"),
            Self::Resumed | Self::Loss | Self::Undelivered => format!("{}%", plain(100.0 * value)),
            _ => plain(value),
        }
    }
}

/// Three significant digits, or a whole number with its thousands grouped.
pub(crate) fn plain(value: f64) -> String {
    if value.abs() < 99.95 && value.fract() != 0.0 {
        return format!("{value:.0$}", if value.abs() < 9.995 { 2 } else { 1 });
    }
    let mut text = format!("{value:.0}");
    let first_digit = usize::from(value < 0.0);
    for at in (first_digit + 1..text.len()).rev().skip(2).step_by(3) {
        text.insert(at, ',');
    }
    text
}

pub(crate) fn with_prefix(value: f64, unit: &str) -> String {
    let prefixes = [
        (1e9, "G"),
        (1e6, "M"),
        (1e3, "k"),
        (1.0, ""),
        (1e-3, "m"),
        (1e-6, "µ"),
    ];
    let (factor, prefix) = prefixes
        .into_iter()
        .find(|(factor, _)| value >= *factor)
        .unwrap_or((1e-9, "n"));
    format!(
        "{} {prefix}{unit}",
        plain((value / factor * 1e6).round() / 1e6)
    )
}

/// The first quartile, the median and the third, interpolated.
pub(crate) fn quartiles(values: impl IntoIterator<Item = f64>) -> Option<[f64; 3]> {
    let mut sorted = Vec::from_iter(values);
    sorted.sort_by(f64::total_cmp);
    let last = sorted.len().checked_sub(1)?;
    Some([0.25, 0.5, 0.75].map(|share| {
        let rank = share * last as f64;
        let (below, above) = (sorted[rank.floor() as usize], sorted[rank.ceil() as usize]);
        below + (above - below) * rank.fract()
    }))
}

pub(crate) fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    quartiles(values).map_or(f64::NAN, |[_, median, _]| median)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quartiles_interpolate() {
        assert_eq!(quartiles([]), None);
        assert_eq!(quartiles([7.0]), Some([7.0; 3]));
        assert_eq!(quartiles([4.0, 1.0, 3.0, 2.0]), Some([1.75, 2.5, 3.25]));
    }

    #[test]
    fn one_stalled_run_shows_in_the_pooled_tail() {
        let run = |micros| Sample {
            requests: 1000,
            slowest_micros: vec![micros; 100],
            ..Sample::default()
        };
        assert_eq!(
            Metric::P999.pooled(&[&run(100), &run(9000), &run(100)]),
            Some(0.009)
        );
    }

    #[test]
    fn numbers_keep_three_digits() {
        let texts = [
            0.0,
            2.0,
            1.234,
            12.34,
            123.4,
            1234.5678,
            -123_456.0,
            1_234_567.0,
        ]
        .map(plain);
        assert_eq!(
            texts,
            [
                "0",
                "2",
                "1.23",
                "12.3",
                "123",
                "1,235",
                "-123,456",
                "1,234,567"
            ]
        );
        assert_eq!(with_prefix(2.5e9, "bit/s"), "2.50 Gbit/s");
        assert_eq!(with_prefix(61.2e-6, "s"), "61.2 µs");
    }
}
