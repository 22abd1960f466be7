//! From the record of a trial to what it prints. Nothing here touches a socket or a clock.

mod figures;
mod notes;
mod record;
mod render;
mod scrub;
mod verdict;

use serde::Serialize;

use super::{control::Host, mode::Mode};
use figures::{Figures, Limit, Row, Spread};
pub(super) use record::{Outcome, Record, Runs, Sample, Setting};
pub(super) use render::Form;
use scrub::Scrubber;
use verdict::{Meter, Verdict};

/// With less of its packets on AF_XDP, a mode's figures are those of kernel sockets.
const LEAST_FAST_PATH_SHARE: f64 = 0.5;
const CROWDED: &str = "Other work filled the server's machine, so repeat the trial when it is quiet before you rely on this.";

/// Its fields are the keys of `--json`. It holds no address.
#[derive(Serialize)]
pub(super) struct Report {
    setting: Setting,
    host: Host,
    pairs: usize,
    run_seconds: f64,
    /// The size of the host's own packets that were checked in each mode.
    host_packet_bytes: u32,
    background_cores: f64,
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

impl Report {
    pub(super) fn of(record: &Record) -> Self {
        let scrubber = Scrubber::new(record.offer.iface.as_deref(), record.setting);
        let meter = Meter::for_setting(record.setting);
        let mut modes = Vec::new();
        for (mode, outcome) in &record.modes {
            let mut report = ModeReport::of(*mode, outcome, meter);
            report.reason = report.reason.map(|reason| scrubber.clean(&reason));
            modes.push(report);
        }
        let mut stock = stock_rows(record);
        let tried_iface = (record.setting != Setting::Lab).then(|| scrubber.iface());
        let mut verdict = Verdict::of(&modes, meter, tried_iface);
        if record.was_crowded() {
            let rows = modes.iter_mut().flat_map(|mode| &mut mode.loads);
            for row in rows.chain(&mut stock) {
                if row.figures.limit == Some(Limit::Link) {
                    row.figures.limit = Some(Limit::OtherWork);
                }
            }
            verdict.text.insert(0, CROWDED.into());
        }
        let notes = notes::of(record, &stock, &modes);
        Self {
            setting: record.setting,
            host: scrubber.clean_host(&record.offer.host),
            pairs: record.pairs,
            run_seconds: record.run_time.as_secs_f64(),
            host_packet_bytes: record.host_packet_len,
            background_cores: record.background_cores,
            notes: notes.iter().map(|note| scrubber.clean(note)).collect(),
            verdict,
            stock,
            modes,
        }
    }

    pub(super) fn has_broken_off(&self) -> bool {
        self.modes.iter().any(|it| it.status == Status::BrokeOff)
    }

    pub(super) fn failed_modes(&self) -> Vec<String> {
        let failed = self.modes.iter().filter(|it| it.status == Status::Failed);
        failed.map(|it| it.mode.to_string()).collect()
    }
}

impl ModeReport {
    fn of(mode: Mode, outcome: &Outcome, meter: Meter) -> Self {
        let without_figures = |status, reason: &str| Self {
            mode,
            status,
            reason: Some(reason.into()),
            fast_path_share: None,
            overall: None,
            loads: Vec::new(),
        };
        let (runs, arrivals) = match outcome {
            Outcome::Measured { runs, arrivals } => (runs, arrivals),
            Outcome::Failed(reason) => return without_figures(Status::Failed, reason),
            Outcome::BrokeOff(reason) => return without_figures(Status::BrokeOff, reason),
            Outcome::NotTried(reason) => return without_figures(Status::NotTried, reason),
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
        Self {
            mode,
            status: Status::Passed,
            reason: None,
            fast_path_share: mode.attaches_xdp().then_some(share),
            overall: meter.overall(runs),
            loads: runs.iter().filter_map(Row::compared).collect(),
        }
    }
}

/// Stock quinn's runs beside all modes, pooled by load.
fn stock_rows(record: &Record) -> Vec<Row> {
    let mut pooled: Vec<Runs> = Vec::new();
    for (_, outcome) in &record.modes {
        let Outcome::Measured { runs, .. } = outcome else {
            continue;
        };
        for runs in runs {
            match pooled.iter_mut().find(|known| known.load == runs.load) {
                Some(known) => known.stock.extend(&runs.stock),
                None => pooled.push(runs.clone()),
            }
        }
    }
    let row = |runs: &Runs| Some(Row::alone(runs.load, Figures::of(runs.load, &runs.stock)?));
    pooled.iter().filter_map(row).collect()
}

#[cfg(test)]
mod tests;
