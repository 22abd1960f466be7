//! `quicpath stats`.

mod causes;
mod period;
mod summary;

use std::{
    io::{self, IsTerminal, Write},
    net::SocketAddr,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use quicpath_control::is_gauge;
use serde_json::Value;

use crate::control;
use period::Period;
use summary::summary;

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
const INTERVAL: Duration = Duration::from_secs(1);
/// Between the two reports that tell what happens now.
const GLANCE: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The server's first address [default: the only server in this network namespace]
    #[arg(long, value_name = "ADDR", value_parser = crate::values::parse_listen_address)]
    listen: Option<SocketAddr>,

    /// Print every counter as JSON, where the table leaves out those that are zero
    #[arg(long)]
    json: bool,

    /// Show the table anew every second, with counters as rates
    #[arg(long, conflicts_with = "json")]
    watch: bool,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let report = control::ask(args.listen, None)?;
    if args.watch {
        return watch(args.listen, report);
    }
    if args.json {
        return crate::print(&format!("{report:#}\n"));
    }
    thread::sleep(GLANCE);
    // The server may have ended meanwhile.
    let later = control::ask(args.listen, None).ok();
    let period = match &later {
        Some(later) => Period::between(&report, later),
        None => Period::since_start(&report),
    };
    crate::print(&page(&period, period.now))
}

/// Ends when the reader or the server has gone.
fn watch(address: Option<SocketAddr>, mut before: Value) -> Result<()> {
    let (separator, mut since) = (
        if io::stdout().is_terminal() {
            CLEAR_SCREEN
        } else {
            "\n"
        },
        Instant::now(),
    );
    loop {
        thread::sleep(INTERVAL);
        let now = control::ask(address, None)?;
        let seconds = std::mem::replace(&mut since, Instant::now())
            .elapsed()
            .as_secs_f64();
        // After a takeover the counters start at zero.
        if now["pid"] != before["pid"] {
            before = Value::Null;
        }
        let mut shown = now.clone();
        for section in ["steering", "workers", "budget", "https", "log"] {
            to_rates(&mut shown[section], &before[section], seconds);
        }
        let text = page(&Period::between(&before, &now), &shown);
        if writeln!(io::stdout(), "{separator}{text}\nCounters are per second.").is_err() {
            return Ok(());
        }
        before = now;
    }
}

fn to_rates(now: &mut Value, before: &Value, seconds: f64) {
    match now {
        Value::Array(workers) => {
            for (index, worker) in workers.iter_mut().enumerate() {
                to_rates(worker, &before[index], seconds);
            }
        }
        Value::Object(counters) => {
            for (name, value) in counters {
                if !is_gauge(name) {
                    to_rates(value, &before[name], seconds);
                }
            }
        }
        count => {
            let rise = count
                .as_u64()
                .unwrap_or(0)
                .saturating_sub(before.as_u64().unwrap_or(0));
            *count = ((rise as f64 / seconds).ceil() as u64).into();
        }
    }
}

/// Rows whose totals are zero are left out. Scripts read the first line.
fn page(period: &Period<'_>, shown: &Value) -> String {
    let totals = period.now;
    let backend = shown["backend"].as_str().unwrap_or_default().escape_debug();
    let sections = [
        ("steering", None),
        ("workers", Some("worker")),
        ("queues", Some("queue")),
        ("budget", None),
        ("https", None),
        ("log", None),
    ];
    let tables = sections.map(|(title, column_name)| {
        table(
            title,
            column_name,
            columns(&shown[title]),
            columns(&totals[title]),
        )
    });
    format!(
        "backend={backend} zero_copy={}\n{}{}",
        shown["zero_copy"],
        summary(period),
        tables.concat()
    )
}

fn columns(section: &Value) -> &[Value] {
    section
        .as_array()
        .map_or(std::slice::from_ref(section), Vec::as_slice)
}

/// A row for each counter, and a column for each object.
fn table(title: &str, column_name: Option<&str>, columns: &[Value], totals: &[Value]) -> String {
    let line = |name: &str, cells: Vec<String>| {
        let cells: String = cells.iter().map(|cell| format!("{cell:>13}")).collect();
        format!("{name:<26}{cells}\n")
    };
    let names = columns
        .first()
        .and_then(Value::as_object)
        .into_iter()
        .flatten();
    let rows: String = (names.map(|(name, _)| name))
        .filter(|name| totals.iter().any(|column| column[name] != 0))
        .map(|name| {
            let values = columns.iter().map(|column| column[name].to_string());
            line(&format!("  {}", name.escape_debug()), values.collect())
        })
        .collect();
    if rows.is_empty() {
        return rows;
    }
    let headings = (0..columns.len()).map(|index| match column_name {
        Some(name) => format!("{name} {index}"),
        None => "total".into(),
    });
    format!("\n{}{rows}", line(title, headings.collect()))
}
