//! Medians of the pairs' ratios, as a Markdown table.

use std::{fmt, fs};

use serde::Serialize;

use crate::{
    contender::Stage,
    meter::Sample,
    name,
    pairs::{Comparison, Pair},
};

#[derive(Serialize)]
pub(crate) struct Report {
    kernel: String,
    cpu: String,
    profile: String,
    baseline: String,
    extra_flags: String,
    comparisons: Vec<Comparison>,
}

impl Report {
    pub(crate) fn new(stage: &Stage) -> Self {
        let cpu_info = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let cpu =
            (cpu_info.lines()).find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        Self {
            kernel: rustix::system::uname().release().to_string_lossy().into(),
            cpu: cpu.map_or("an unnamed CPU", |(_, model)| model).into(),
            profile: stage.profile.to_string(),
            baseline: name(&stage.baseline),
            extra_flags: stage.extra_flags.clone(),
            comparisons: Vec::new(),
        }
    }

    pub(crate) fn add(&mut self, comparison: Comparison) {
        self.comparisons.push(comparison);
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "Linux {} on {}, {} lab (veth, never zero-copy).",
            self.kernel, self.cpu, self.profile
        )?;
        writeln!(
            f,
            "Ratios are to {}: the median of the pairs, and their quartiles.\n",
            self.baseline
        )?;
        let mut row = |cells: [&str; 7]| {
            let widths = [10, 12, 18, 18, 13, 15, 14];
            let cells = cells
                .iter()
                .zip(widths)
                .map(|(cell, width)| format!("| {cell:<width$} "));
            writeln!(f, "{}|", cells.collect::<String>())
        };
        row([
            "scenario",
            "contender",
            "per server CPU",
            "rate",
            "per both CPUs",
            "median rate",
            "busy srv / cli",
        ])?;
        row(["---"; 7])?;
        for comparison in &self.comparisons {
            let ratio = |measure: fn(&Sample) -> f64| {
                let pairs = comparison.pairs.iter();
                quartiles(pairs.map(|pair| measure(&pair.contender) / measure(&pair.baseline)))
            };
            let median = |measure: fn(&Sample) -> f64| {
                quartiles(comparison.pairs.iter().map(|pair| measure(&pair.contender)))[1]
            };
            let spread =
                |[low, median, high]: [f64; 3]| format!("{median:.2}× ({low:.2}–{high:.2})");
            row([
                &comparison.scenario,
                &comparison.contender,
                &spread(ratio(|s| s.work / s.server_cpu)),
                &spread(ratio(|s| s.work / s.elapsed)),
                &format!(
                    "{:.2}×",
                    ratio(|s| s.work / (s.server_cpu + s.client_cpu))[1]
                ),
                &format!(
                    "{:.2} {}/s",
                    median(|s| s.work / s.elapsed),
                    comparison.unit
                ),
                &format!(
                    "{:.0}% / {:.0}%",
                    median(|s| 100.0 * s.server_cpu / s.elapsed),
                    median(|s| 100.0 * s.client_cpu / s.elapsed),
                ),
            ])?;
        }
        self.comparisons
            .iter()
            .try_for_each(|comparison| self.write_readings(f, comparison))
    }
}

impl Report {
    fn write_readings(&self, f: &mut fmt::Formatter<'_>, comparison: &Comparison) -> fmt::Result {
        let Comparison {
            scenario,
            contender,
            pairs,
            ..
        } = comparison;
        for (index, (reading, _)) in pairs[0].contender.readings.iter().enumerate() {
            let median = |side: fn(&Pair) -> &Sample| {
                quartiles(pairs.iter().map(|pair| side(pair).readings[index].1))[1]
            };
            let (ours, theirs) = (
                median(|pair| &pair.contender),
                median(|pair| &pair.baseline),
            );
            let gap = if index == 0 { "\n" } else { "" };
            writeln!(
                f,
                "{gap}{scenario}, {reading}: {contender} {ours:.1}, {} {theirs:.1}",
                self.baseline
            )?;
        }
        Ok(())
    }
}

/// The first quartile, the median and the third, interpolated. There must be a value.
fn quartiles(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut sorted: Vec<f64> = values.collect();
    sorted.sort_by(f64::total_cmp);
    [0.25, 0.5, 0.75].map(|share| {
        let rank = share * (sorted.len() - 1) as f64;
        let (below, above) = (sorted[rank.floor() as usize], sorted[rank.ceil() as usize]);
        below + (above - below) * rank.fract()
    })
}

#[cfg(test)]
mod tests {
    use super::quartiles;

    #[test]
    fn quartiles_interpolate() {
        assert_eq!(quartiles([7.0].into_iter()), [7.0; 3]);
        assert_eq!(
            quartiles([4.0, 1.0, 3.0, 2.0].into_iter()),
            [1.75, 2.5, 3.25]
        );
    }
}
