//! Everything that a run measured, as `results.json` has it.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::{
    case::Label,
    contender::Contender,
    metric::Readings,
    metric::{Metric, Sample, median, quartiles},
    scenario::Scenario,
    server::Machine,
};

#[derive(Serialize, Deserialize)]
pub(crate) struct Results {
    /// The server's.
    pub(crate) machine: Machine,
    pub(crate) is_smoke: bool,
    pub(crate) flags: String,
    pub(crate) sections: Vec<Section>,
}

/// One scenario on one kind of link.
#[derive(Serialize, Deserialize)]
pub(crate) struct Section {
    pub(crate) scenario: Scenario,
    /// `wire`, `hosts`, `veth` or `remote`.
    pub(crate) link: String,
    pub(crate) comparisons: Vec<Comparison>,
    pub(crate) observations: Vec<Observation>,
    /// What could not be measured, and why.
    pub(crate) gaps: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Comparison {
    pub(crate) label: Label,
    pub(crate) contender: Contender,
    pub(crate) baseline: Contender,
    /// The contender's own line, with the mode that the kernel confirmed.
    pub(crate) ready: String,
    pub(crate) pairs: Vec<Pair>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Pair {
    pub(crate) baseline: Sample,
    pub(crate) contender: Sample,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Observation {
    pub(crate) label: Label,
    pub(crate) contender: Contender,
    pub(crate) ready: String,
    pub(crate) readings: Readings,
}

impl Results {
    pub(crate) fn load(path: &Path) -> Result<Self> {
        let bytes = fs::read(path).with_context(|| format!("cannot read {path:?}"))?;
        serde_json::from_slice(&bytes)
            .with_context(|| format!("{path:?} is not a results.json of this version"))
    }

    pub(crate) fn save(&self, path: &Path) -> Result<()> {
        fs::write(path, serde_json::to_vec(self)?).with_context(|| format!("cannot write {path:?}"))
    }

    /// A section replaces an earlier one of its scenario and link.
    pub(crate) fn add(&mut self, section: Section) {
        self.sections
            .retain(|old| (old.scenario, &old.link) != (section.scenario, &section.link));
        self.sections.push(section);
        let place = |link: &str| ["hosts", "veth"].iter().position(|later| *later == link);
        self.sections
            .sort_by_key(|section| (section.scenario, place(&section.link)));
    }
}

impl Comparison {
    pub(crate) fn is_control(&self) -> bool {
        self.contender == self.baseline
    }

    pub(crate) fn name(&self) -> String {
        if self.is_control() {
            "control".into()
        } else {
            self.contender.to_string()
        }
    }

    /// The quartiles of the pairs' ratios.
    pub(crate) fn ratio(&self, metric: Metric) -> Option<[f64; 3]> {
        let pooled = |side: fn(&Pair) -> &Sample| {
            metric.pooled(&Vec::from_iter(self.pairs.iter().map(side)))
        };
        if let Some((own, baseline)) =
            pooled(|pair| &pair.contender).zip(pooled(|pair| &pair.baseline))
        {
            return Some([own / baseline; 3]);
        }
        quartiles(
            (self.pairs.iter())
                .filter_map(|pair| Some(metric.of(&pair.contender)? / metric.of(&pair.baseline)?)),
        )
    }

    /// The contender's own figure.
    pub(crate) fn median(&self, metric: Metric) -> f64 {
        over_runs(self.pairs.iter().map(|pair| &pair.contender), metric)
    }

    pub(crate) fn is_client_limited(&self) -> bool {
        2 * self
            .pairs
            .iter()
            .filter(|pair| pair.contender.client_limited)
            .count()
            > self.pairs.len()
    }
}

impl Observation {
    pub(crate) fn get(&self, name: &str) -> Option<f64> {
        self.readings
            .iter()
            .find_map(|(known, value)| (known == name).then_some(*value))
    }
}

impl Section {
    /// The comparisons of each step, in the order in which the steps ran.
    pub(crate) fn steps(&self) -> Vec<Vec<&Comparison>> {
        let labels = distinct(self.comparisons.iter().map(|comparison| &comparison.label));
        let of = |label: &Label| {
            self.comparisons
                .iter()
                .filter(|comparison| comparison.label == *label)
                .collect()
        };
        labels.into_iter().map(of).collect()
    }

    pub(crate) fn is_sweep(&self) -> bool {
        self.comparisons
            .iter()
            .any(|comparison| comparison.label.point.is_some())
    }
}

/// The baseline's median over all of a step's pairs.
pub(crate) fn baseline_median(step: &[&Comparison], metric: Metric) -> f64 {
    let pairs = step.iter().flat_map(|comparison| &comparison.pairs);
    over_runs(pairs.map(|pair| &pair.baseline), metric)
}

fn over_runs<'a>(samples: impl Iterator<Item = &'a Sample>, metric: Metric) -> f64 {
    let samples = Vec::from_iter(samples);
    (metric.pooled(&samples))
        .unwrap_or_else(|| median(samples.iter().filter_map(|sample| metric.of(sample))))
}

/// In the order of their first appearance.
pub(crate) fn distinct<T: PartialEq>(values: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut seen = Vec::new();
    for value in values {
        if !seen.contains(&value) {
            seen.push(value);
        }
    }
    seen
}
