//! The three forms of a report.

use std::fmt;

use anyhow::Result;
use comfy_table::{CellAlignment, Table, presets};

use super::{
    Report, Status,
    figures::{Limit, Ratios, Row, Spread},
    record::Setting,
};

const HEADER: [&str; 10] = [
    "load",
    "server",
    "per server CPU-s",
    "against stock",
    "per machine CPU-s",
    "against stock",
    "per second",
    "p50",
    "p99",
    "limit",
];
const NUMBER_COLUMNS: [usize; 5] = [2, 4, 6, 7, 8];

#[derive(Clone, Copy, PartialEq)]
pub(in crate::trial) enum Form {
    Text,
    Markdown,
    Json,
}

impl Report {
    pub(in crate::trial) fn render(&self, form: Form) -> Result<String> {
        if form == Form::Json {
            return Ok(serde_json::to_string_pretty(self)? + "\n");
        }
        let bullet = if form == Form::Markdown { "- " } else { "" };
        let list = |lines: &[String], bullet: &str| {
            Vec::from_iter(lines.iter().map(|line| format!("{bullet}{line}"))).join("\n")
        };
        let parts = [
            list(&self.facts(), bullet),
            self.table(form),
            list(&[self.absences(), self.notes.clone()].concat(), "- "),
            list(&self.verdict.text, bullet),
        ];
        let parts = Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty()));
        Ok(parts.join("\n\n") + "\n")
    }

    fn facts(&self) -> Vec<String> {
        let host = &self.host;
        let setting = match self.setting {
            Setting::TwoHosts => "between two hosts",
            Setting::OneMachine => "on one machine",
            Setting::Lab => "in a private lab",
            Setting::Loopback => "on loopback",
        };
        let facts = [
            Some(format!("Trial: quicpath {}, {setting}", host.quicpath)),
            Some(format!("Kernel: Linux {}", host.kernel)),
            Some(format!(
                "CPU: {}; each server had {} of {} cores",
                host.cpu, host.workers, host.cores
            )),
            host.driver
                .as_ref()
                .map(|driver| format!("Driver: {driver}")),
            host.queues
                .as_ref()
                .map(|queues| format!("Queues: {queues}")),
            host.mtu.map(|mtu| format!("MTU: {mtu}")),
            Some(format!(
                "Figures: medians of {} pairs of runs, each of about {}; half of the pairs lie within the brackets",
                self.pairs,
                duration(self.run_seconds * 1e6)
            )),
        ];
        facts.into_iter().flatten().collect()
    }

    fn table(&self, form: Form) -> String {
        let mut table = Table::new();
        table.set_header(HEADER).load_style(match form {
            Form::Markdown => presets::ASCII_MARKDOWN,
            _ => presets::NOTHING,
        });
        for stock in &self.stock {
            table.add_row(cells(&stock.load.to_string(), "stock quinn", stock));
            for mode in &self.modes {
                for row in mode.loads.iter().filter(|row| row.load == stock.load) {
                    table.add_row(cells("", &mode.mode.to_string(), row));
                }
            }
        }
        if table.is_empty() {
            return String::new();
        }
        for column in table.column_iter_mut() {
            if NUMBER_COLUMNS.contains(&column.index) {
                column.set_cell_alignment(CellAlignment::Right);
            }
            if form == Form::Text {
                column.set_padding((0, 2));
            }
        }
        table.trim_fmt()
    }

    /// The modes that are not in the table. Neighbours with the same reason share a line.
    fn absences(&self) -> Vec<String> {
        let alike = (self.modes).chunk_by(|a, b| (a.status, &a.reason) == (b.status, &b.reason));
        let line = |modes: &[super::ModeReport]| {
            let first = modes.first()?;
            let names = Vec::from_iter(modes.iter().map(|it| it.mode.to_string())).join(", ");
            let what = match first.status {
                Status::Failed => "FAILED",
                Status::BrokeOff => "BROKE OFF",
                Status::NotTried | Status::Passed => "Not tried",
            };
            Some(format!("{what}: {names}: {}.", first.reason.as_ref()?))
        };
        alike.filter_map(line).collect()
    }
}

fn cells(load: &str, server: &str, row: &Row) -> [String; HEADER.len()] {
    let (figures, is_bulk) = (&row.figures, row.load.is_bulk());
    let work = |amount| prefixed(amount, if is_bulk { "B" } else { "req" });
    let ratio = |pick: fn(&Ratios) -> Spread| {
        (row.against_stock.as_ref()).map_or(String::new(), |ratios| pick(ratios).to_string())
    };
    // The time of a bulk transfer only repeats its rate.
    let latency = |micros| {
        if is_bulk {
            String::new()
        } else {
            duration(micros)
        }
    };
    [
        load.into(),
        server.into(),
        work(figures.per_server_cpu_second),
        ratio(|ratios| ratios.per_server_cpu_second),
        work(figures.per_machine_cpu_second),
        ratio(|ratios| ratios.per_machine_cpu_second),
        if is_bulk {
            prefixed(8.0 * figures.per_second, "bit")
        } else {
            work(figures.per_second)
        },
        latency(figures.p50_us),
        latency(figures.p99_us),
        match figures.limit {
            Some(Limit::Server) => "server",
            Some(Limit::Client) => "client",
            Some(Limit::Link) => "link",
            Some(Limit::OtherWork) => "other work",
            None => "",
        }
        .into(),
    ]
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.2}× ({:.2}–{:.2})", self.median, self.q1, self.q3)
    }
}

fn duration(micros: f64) -> String {
    prefixed(micros / 1e6, "s")
}

/// With three digits, such as `1.25 GB` or `61.0 µs`.
fn prefixed(value: f64, unit: &str) -> String {
    let prefixes = [(1e9, "G"), (1e6, "M"), (1e3, "k"), (1.0, ""), (1e-3, "m")];
    let fitting = prefixes
        .into_iter()
        .find(|(factor, _)| value >= 0.9995 * factor);
    let (factor, prefix) = fitting.unwrap_or((1e-6, "µ"));
    let number = value / factor;
    let decimals = usize::from(number < 99.95) + usize::from(number < 9.995);
    match unit {
        "req" => format!("{number:.decimals$}{prefix} req"),
        _ => format!("{number:.decimals$} {prefix}{unit}"),
    }
}
