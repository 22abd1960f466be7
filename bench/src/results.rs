//! Everything that a run measured, as `results.json` has it.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use quicpath_app::measure::pairs::{Metric, Pairs};
use serde::{Deserialize, Serialize};

use crate::{
    catalog::{CATALOG, Label},
    server::{Machine, Readings},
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
    pub(crate) scenario: String,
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
    pub(crate) contender: String,
    pub(crate) baseline: String,
    /// The contender's own line, with the mode that the kernel confirmed.
    pub(crate) ready: String,
    pub(crate) pairs: Pairs,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Observation {
    pub(crate) label: Label,
    pub(crate) contender: String,
    pub(crate) ready: String,
    pub(crate) readings: Readings,
}

/// The comparisons of one step.
pub(crate) struct Row<'a> {
    pub(crate) label: &'a Label,
    pub(crate) baseline: &'a str,
    pub(crate) comparisons: Vec<&'a Comparison>,
}

impl Results {
    pub(crate) fn merge(files: &[PathBuf]) -> Result<Self> {
        let mut all = files.iter().map(|path| {
            let bytes = fs::read(path).with_context(|| format!("cannot read {path:?}"))?;
            serde_json::from_slice::<Self>(&bytes)
                .with_context(|| format!("{path:?} is not a results.json of this version"))
        });
        let mut merged = all.next().context("no results were named")??;
        for next in all {
            let next = next?;
            ensure!(
                (&next.machine, next.is_smoke, &next.flags)
                    == (&merged.machine, merged.is_smoke, &merged.flags),
                "these results are from different machines or settings; report them apart"
            );
            for section in next.sections {
                merged.add(section);
            }
        }
        Ok(merged)
    }

    pub(crate) fn save(&self, path: &Path) -> Result<()> {
        fs::write(path, serde_json::to_vec(self)?).with_context(|| format!("cannot write {path:?}"))
    }

    /// A section replaces an earlier one of its scenario and link.
    pub(crate) fn add(&mut self, new: Section) {
        (self.sections).retain(|old| (&old.scenario, &old.link) != (&new.scenario, &new.link));
        self.sections.push(new);
        self.sections.sort_by_key(|section| {
            let scenario = (CATALOG.scenarios.iter()).position(|it| it.name == section.scenario);
            (
                scenario,
                ["hosts", "veth"].iter().position(|it| *it == section.link),
            )
        });
    }
}

impl Section {
    /// Adds the pairs to those of an earlier start, if there was one.
    pub(crate) fn pool(&mut self, new: Comparison) -> Result<()> {
        let is_same = |old: &&mut Comparison| {
            (&old.label, &old.contender, &old.baseline)
                == (&new.label, &new.contender, &new.baseline)
        };
        match self.comparisons.iter_mut().find(is_same) {
            Some(old) => {
                ensure!(
                    old.ready == new.ready,
                    "it started in another mode: {}",
                    new.ready
                );
                old.pairs.append(new.pairs);
            }
            None => self.comparisons.push(new),
        }
        Ok(())
    }

    /// In the order in which the steps ran.
    pub(crate) fn rows(&self) -> Vec<Row<'_>> {
        let steps = distinct(self.comparisons.iter().map(|it| (&it.label, &*it.baseline)));
        let row = |(label, baseline)| Row {
            label,
            baseline,
            comparisons: Vec::from_iter(self.comparisons.iter().filter(|it| it.label == *label)),
        };
        steps.into_iter().map(row).collect()
    }

    pub(crate) fn is_sweep(&self) -> bool {
        self.comparisons.iter().any(|it| it.label.point.is_some())
    }

    pub(crate) fn has_reading(&self, name: &str) -> bool {
        self.observations.iter().any(|it| it.get(name).is_some())
    }
}

impl Row<'_> {
    /// Over its runs beside all contenders.
    pub(crate) fn of_baseline(&self, metric: Metric) -> Option<f64> {
        metric.over(self.comparisons.iter().flat_map(|it| it.pairs.baseline()))
    }
}

impl Comparison {
    pub(crate) fn is_control(&self) -> bool {
        self.contender == self.baseline
    }

    pub(crate) fn name(&self) -> &str {
        if self.is_control() {
            "control"
        } else {
            &self.contender
        }
    }

    pub(crate) fn is_client_limited(&self) -> bool {
        let runs = self.pairs.contender();
        2 * runs.clone().filter(|it| it.lab.client_limited).count() > runs.len()
    }
}

impl Observation {
    pub(crate) fn get(&self, name: &str) -> Option<f64> {
        let mut readings = self.readings.iter();
        readings.find_map(|(known, value)| (known == name).then_some(*value))
    }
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
