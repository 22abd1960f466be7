//! Markdown tables.

use crate::{
    metric::{Metric, plain},
    results::{Comparison, Observation, Section, baseline_median, distinct},
};

/// Nothing if there are no rows. A column that is empty throughout is left out.
pub(super) fn table(head: impl IntoIterator<Item = String>, rows: Vec<Vec<String>>) -> String {
    if rows.is_empty() {
        return String::new();
    }
    let head = Vec::from_iter(head);
    let width = |column: usize| {
        rows.iter()
            .map(|row| row[column].chars().count())
            .max()
            .unwrap_or(0)
    };
    let columns: Vec<_> = (0..head.len())
        .filter(|&column| width(column) > 0)
        .map(|column| (column, width(column).max(head[column].chars().count())))
        .collect();
    let line = |row: &Vec<String>| {
        let cells = columns
            .iter()
            .map(|&(column, width)| format!("| {:width$} ", row[column]));
        cells.collect::<String>() + "|\n"
    };
    let rule: String = columns
        .iter()
        .map(|(_, width)| format!("|{}", "-".repeat(width + 2)))
        .collect();
    format!(
        "\n{}{rule}|\n{}",
        line(&head),
        rows.iter().map(line).collect::<String>()
    )
}

pub(super) fn comparisons(section: &Section) -> String {
    let (steps, metrics) = (section.steps(), section.scenario.metrics());
    if section.is_sweep() {
        metrics
            .iter()
            .map(|&metric| sweep(&steps, metric))
            .collect()
    } else {
        listing(&steps, metrics)
    }
}

/// A row for each step and contender, and a column for each metric.
fn listing(steps: &[Vec<&Comparison>], metrics: &[Metric]) -> String {
    let mut rows = Vec::new();
    for step in steps {
        let first = [step[0].label.text.clone(), step[0].baseline.to_string()];
        rows.push(
            first
                .into_iter()
                .chain(metrics.iter().map(|&metric| baseline_cell(step, metric)))
                .collect(),
        );
        for comparison in step {
            let first = [String::new(), comparison.name() + mark(comparison)];
            rows.push(
                first
                    .into_iter()
                    .chain(metrics.iter().map(|&metric| cell(comparison, metric)))
                    .collect(),
            );
        }
    }
    let titles = metrics.iter().map(|metric| metric.title());
    table(
        ["Case", "Contender"]
            .into_iter()
            .chain(titles)
            .map(String::from),
        rows,
    )
}

/// A row for each step, and a column for each contender.
fn sweep(steps: &[Vec<&Comparison>], metric: Metric) -> String {
    let names = distinct(steps.iter().flatten().map(|comparison| comparison.name()));
    let row = |step: &Vec<&Comparison>| {
        let cells = names.iter().map(|name| {
            let comparison = step.iter().find(|comparison| comparison.name() == *name);
            comparison.map_or(String::new(), |it| {
                cell(it, metric) + if metric.is_count() { "" } else { mark(it) }
            })
        });
        [step[0].label.text.clone(), baseline_cell(step, metric)]
            .into_iter()
            .chain(cells)
            .collect()
    };
    let rows = steps.iter().map(row).collect();
    table(
        [metric.title().into(), steps[0][0].baseline.to_string()]
            .into_iter()
            .chain(names),
        rows,
    )
}

fn mark(comparison: &Comparison) -> &'static str {
    if comparison.is_client_limited() {
        " †"
    } else {
        ""
    }
}

fn baseline_cell(step: &[&Comparison], metric: Metric) -> String {
    absolute(metric, baseline_median(step, metric))
}

fn absolute(metric: Metric, value: f64) -> String {
    if value.is_finite() {
        metric.format(value)
    } else {
        String::new()
    }
}

fn cell(comparison: &Comparison, metric: Metric) -> String {
    match comparison.ratio(metric) {
        _ if metric.is_count() => absolute(metric, comparison.median(metric)),
        Some([low, median, high]) if low < high => format!("{median:.2}× ({low:.2}–{high:.2})"),
        Some([_, only, _]) => format!("{only:.2}×"),
        None => String::new(),
    }
}

/// A row for each observation, and a column for each reading that is `shown`.
pub(super) fn by_case(observations: &[Observation], shown: impl Fn(&str) -> bool) -> String {
    let readings = observations
        .iter()
        .flat_map(|observation| &observation.readings);
    let names = distinct(
        readings
            .map(|(name, _)| name.clone())
            .filter(|name| shown(name)),
    );
    let row = |observation: &Observation| {
        let cells = names
            .iter()
            .map(|name| observation.get(name).map(plain).unwrap_or_default());
        [
            observation.label.text.clone(),
            observation.contender.to_string(),
        ]
        .into_iter()
        .chain(cells)
        .collect()
    };
    let rows = observations.iter().map(row).collect();
    table(
        ["Case", "Contender"]
            .map(String::from)
            .into_iter()
            .chain(names),
        rows,
    )
}

/// A row for each contender, and a column for each case and reading.
pub(super) fn by_contender(observations: &[Observation]) -> String {
    let mut cells = Vec::new();
    for it in observations {
        cells.extend(
            (it.readings.iter())
                .map(|(name, value)| (it.contender, format!("{}: {name}", it.label.text), *value)),
        );
    }
    let columns = distinct(cells.iter().map(|(_, column, _)| column.clone()));
    let row = |contender| {
        let value = |column| {
            cells
                .iter()
                .find(|cell| (cell.0, &cell.1) == (contender, column))
        };
        let values = columns
            .iter()
            .map(|column| value(column).map(|cell| plain(cell.2)).unwrap_or_default());
        [format!("{contender}")].into_iter().chain(values).collect()
    };
    let rows = distinct(cells.iter().map(|cell| cell.0))
        .into_iter()
        .map(row)
        .collect();
    table(["Contender".into()].into_iter().chain(columns), rows)
}
