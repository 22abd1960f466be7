//! `quicpath stats`.

mod process;
mod report;
mod summary;

use std::{
    io::{self, IsTerminal, Write},
    slice, thread,
    time::Duration,
};

use anyhow::{Context, Result};
use quicpath::counters::{self, Declaration, Kind};
use quicpath_app::{BudgetReport, HttpsTally, LogReport, PathTotals, Tally, Totals};
use serde_json::Value;

use crate::control::{self, OF_ANOTHER_RELEASE, Server};
use report::{Column, Period, Report};
use summary::{endpoints, summary};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
const INTERVAL: Duration = Duration::from_secs(1);
/// Between the two reports that tell what happens now.
const GLANCE: Duration = Duration::from_millis(500);

const HELP: &str = "\
It needs no privilege, but must run in the server's network namespace. It watches for half a second,
and opens with these lines. The counters that are not zero follow.

  backend    What carries packets now: xdp, uring or udp.
  Fast path  The share of packets that AF_XDP received and sent. Without traffic in the half second,
             the shares and the drops are those since the start.
  Cause      The main reason and its remedy, if a share is under 90%, or if busy flows arrive on an
             interface without XDP, which it names. Incoming packets come first.
  No lease   Busy flows that the host's rules keep on the kernel. For root and the serving user.
  Drops      The three largest causes of dropped packets, and the remedy for the largest.
  Load       The CPU time of the busiest worker, or of the whole program if it runs its own threads.
             The kernel's work in interrupts may not be part of it.

A program that made the one call needs nothing more. All its endpoints are shown together, with a row
for each, and --listen keeps only those of one address. `steering` and `queues` are the whole
process's in either case.";

#[derive(clap::Args)]
#[command(after_long_help = HELP)]
pub(crate) struct Args {
    #[command(flatten)]
    server: Server,

    /// The server's process, if several run here
    #[arg(long, value_name = "N")]
    pid: Option<u32>,

    /// Print every counter as JSON, where the table leaves out those that are zero
    ///
    /// Beside the sections that --explain lists, it has backend, zero_copy, pid, listen, interfaces
    /// (those named or chosen for AF_XDP), interface (the first of them, or null), nics (those that
    /// have AF_XDP now), slow_interfaces (the name of each other one on which busy flows arrive, and
    /// has_nic, which is false for a tunnel), uptime_seconds, cpu (process_seconds, and
    /// worker_seconds, which are null if the program brings its own threads), fallbacks (each with
    /// its kind and the log's message) and kernel_flows (the peer, the interface's index, the
    /// direction and the reason of up to 32 flows without a lease for each worker and address; null
    /// except for root and the serving user).
    ///
    /// With the one call, each endpoint is an entry of workers, and endpoints has its number, listen
    /// and backend in the same place.
    ///
    /// `quicpath serve` adds engine, certificate_expiry (the chain's first, in seconds since 1970)
    /// and responses (by_status and body_bytes, for h3 and http1). In its paths,
    /// rtt_samples_by_seconds counts each sample under the least bound that holds it, and
    /// rtt_sum_micros is their sum. Later releases may add names.
    #[arg(long)]
    json: bool,

    /// Show the table anew every second, with counters as rates
    #[arg(long, conflicts_with = "json")]
    watch: bool,

    /// Print the name, section, kind and meaning of every counter; needs no server
    #[arg(long, conflicts_with_all = ["json", "watch", "listen", "pid"])]
    explain: bool,
}

/// A member of the JSON that holds counters.
struct Section {
    name: &'static str,
    declared: Vec<&'static Declaration>,
    /// Its table has one for each worker or queue, or one in all. Some have no table.
    columns: fn(&Report) -> &[Column],
}

fn sections() -> [Section; 8] {
    fn section(
        name: &'static str,
        declared: impl IntoIterator<Item = &'static Declaration>,
        columns: fn(&Report) -> &[Column],
    ) -> Section {
        let declared = declared.into_iter().collect();
        Section {
            name,
            declared,
            columns,
        }
    }
    use slice::from_ref as one;
    let of_workers = counters::workers().chain(Tally::DECLARED);
    [
        section("steering", counters::steering(), |it| one(&it.steering)),
        section("workers", of_workers, |it| &it.workers),
        section("queues", counters::queues(), |it| &it.queues),
        section("budget", BudgetReport::DECLARED, |it| one(&it.budget)),
        section("https", HttpsTally::DECLARED, |it| one(&it.https)),
        section("log", LogReport::DECLARED, |it| one(&it.log)),
        section("handshake_failures", Totals::HANDSHAKE_FAILURES, |_| &[]),
        section("paths", PathTotals::DECLARED, |_| &[]),
    ]
}

impl Args {
    fn ask(&self) -> Result<Value> {
        process::merge(control::reports(self.server.listen)?, self.pid)
    }

    fn report(&self) -> Result<Report> {
        (serde_json::from_value(self.ask()?).ok()).context(OF_ANOTHER_RELEASE)
    }
}

pub(crate) fn run(args: &Args) -> Result<()> {
    if args.explain {
        return crate::print(&explanations());
    }
    if args.json {
        return crate::print(&format!("{:#}\n", args.ask()?));
    }
    let mut report = args.report()?;
    if args.watch {
        return watch(args, report);
    }
    thread::sleep(GLANCE);
    // The server may have ended meanwhile.
    let later = args.report().ok();
    if let Some(later) = &later {
        report.keep_endpoints_of(later);
    }
    let period = match &later {
        Some(later) => Period::between(&report, later),
        None => Period::since_start(&report),
    };
    crate::print(&page(period, Shown::Totals))
}

fn explanations() -> String {
    let mut text = String::new();
    for section in sections() {
        for counter in section.declared {
            let kind = match counter.kind {
                Kind::Gauge => "gauge",
                Kind::Dropped(_) | Kind::Unrecorded => "drop",
                _ => "count",
            };
            let (name, meaning) = (counter.name, counter.meaning);
            text += &format!("{name:<24} {:<8} {kind:<5} {meaning}\n", section.name);
        }
    }
    text
}

/// Ends when the reader or the server has gone.
fn watch(args: &Args, mut before: Report) -> Result<()> {
    let separator = if io::stdout().is_terminal() {
        CLEAR_SCREEN
    } else {
        "\n"
    };
    loop {
        thread::sleep(INTERVAL);
        let now = args.report()?;
        before.keep_endpoints_of(&now);
        let text = page(Period::between(&before, &now), Shown::Rates);
        if writeln!(io::stdout(), "{separator}{text}\nCounters are per second.").is_err() {
            return Ok(());
        }
        before = now;
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Shown {
    Totals,
    Rates,
}

/// Scripts read the first line.
fn page(period: Period<'_>, shown: Shown) -> String {
    let (backend, zero_copy) = (period.now.backend.escape_debug(), period.now.zero_copy);
    let tables = sections().map(|section| table(&section, period, shown));
    let (summary, tables) = (summary(period), tables.concat());
    let endpoints = endpoints(period);
    format!("backend={backend} zero_copy={zero_copy}\n{summary}{endpoints}{tables}")
}

/// A row for each counter that is not zero everywhere.
fn table(section: &Section, period: Period<'_>, shown: Shown) -> String {
    let columns = (section.columns)(period.now);
    let earlier = period.before.map_or(&[][..], section.columns);
    let cell = |name: &str, index: usize| {
        let value = columns[index].get(name);
        let is_gauge =
            (section.declared.iter()).any(|it| (it.name, it.kind) == (name, Kind::Gauge));
        if shown == Shown::Totals || is_gauge {
            return value;
        }
        let rise = value.saturating_sub(earlier.get(index).map_or(0, |it| it.get(name)));
        (rise as f64 / period.seconds()).ceil() as u64
    };
    let line = |title: &str, cell: &dyn Fn(usize) -> String| {
        let cells = (0..columns.len()).map(|index| format!("{:>13}", cell(index)));
        format!("{title:<26}{}\n", String::from_iter(cells))
    };
    let rows: String = (columns.iter().take(1).flat_map(Column::names))
        .filter(|name| columns.iter().any(|column| column.get(name) != 0))
        .map(|name| {
            let title = format!("  {}", name.escape_debug());
            line(&title, &|index| cell(name, index).to_string())
        })
        .collect();
    if rows.is_empty() {
        return rows;
    }
    let heading = line(section.name, &|index| match section.name {
        "workers" => period.now.title_of_worker(index),
        "queues" => format!("queue {index}"),
        _ => "total".into(),
    });
    format!("\n{heading}{rows}")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_watch_shows_counts_as_rates_and_gauges_as_they_are() {
        let [before, now] = [(10, 100), (12, 700)].map(|(seconds, requests)| {
            let worker = json!({ "requests": requests, "connections_open": 7, "naps": 0 });
            let report = json!({ "uptime_seconds": seconds, "workers": [worker] });
            serde_json::from_value::<Report>(report).unwrap()
        });
        for (shown, requests) in [(Shown::Totals, "700"), (Shown::Rates, "300")] {
            let text = page(Period::between(&before, &now), shown);
            let rows = text.split_once("worker 0\n").unwrap().1;
            let rows = Vec::from_iter(rows.split_whitespace());
            assert_eq!(rows, ["requests", requests, "connections_open", "7"]);
        }
    }
}
