//! A report for people: the facts, the table, and what a reader must know to judge it.

use quicpath_app::measure::{
    pairs::Spread,
    text::{Style, table, with_prefix},
};

use super::{Conditions, Limit, ModeReport, Ratios, Report, Row, Setting, Status};
use crate::trial::loads::Load;

/// For `--help`.
pub(in crate::trial) const GUIDE: &str = "\
Each mode runs in pairs with stock quinn, which has GSO, GRO and 4 MiB buffers. Both have the same \
application, CPUs, allocator and cipher. The result has these columns:

  per server CPU-s   Work for each second of CPU time of the server's process
  per machine CPU-s  The same for its whole machine, with interrupts and softirqs
  against stock      The median ratio of the pairs, and the range of half of them; above 1 is better
  p50, p99           The time that a request took
  limit              The busier side, or `link` if neither was 75% busy. Unless it is `server`, the
                     rate says little, but work per CPU-second still counts.

The last line has the flags to use. A mode gains if the geometric mean of its ratios over all loads \
but `latency` is at least 1.05 in three pairs out of four. Between two hosts the machine's CPU time \
decides, and on one machine the server's. With several workers, connections may be spread unevenly \
for a whole trial, so repeat it.

A mode fails, and makes the exit status 1, if a byte arrives changed, if the host's own full-size \
packets no longer come through, or if the server steps down to another mode.";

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
/// Other work of this many cores is as large as the differences that a trial looks for.
const NOISY_CORES: f64 = 0.2;
const FEWEST_ROUND_TRIPS: f64 = 20.0;

impl Report {
    pub(in crate::trial) fn text(&self, style: Style) -> String {
        let bullet = if style == Style::Markdown { "- " } else { "" };
        let list = |lines: &[String], bullet: &str| {
            Vec::from_iter(lines.iter().map(|line| format!("{bullet}{line}"))).join("\n")
        };
        let parts = [
            list(&facts(&self.conditions), bullet),
            table(style, &HEADER, &NUMBER_COLUMNS, &self.rows()),
            list(&[self.absences(), self.notes.clone()].concat(), "- "),
            list(&self.verdict.text, bullet),
        ];
        let parts = Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty()));
        parts.join("\n\n") + "\n"
    }

    fn rows(&self) -> Vec<Vec<String>> {
        let mut rows = Vec::new();
        for stock in &self.stock {
            rows.push(cells(&stock.load.to_string(), "stock quinn", stock));
            for mode in &self.modes {
                let of_load = mode.loads.iter().filter(|row| row.load == stock.load);
                rows.extend(of_load.map(|row| cells("", &mode.mode.to_string(), row)));
            }
        }
        rows
    }

    /// The modes that are not in the table. Neighbours with the same reason share a line.
    fn absences(&self) -> Vec<String> {
        let alike = (self.modes).chunk_by(|a, b| (a.status, &a.reason) == (b.status, &b.reason));
        let line = |modes: &[ModeReport]| {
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

fn facts(conditions: &Conditions) -> Vec<String> {
    let (host, pairs) = (&conditions.host, conditions.pairs);
    let setting = match conditions.setting {
        Setting::TwoHosts => "between two hosts",
        Setting::OneMachine => "on one machine",
        Setting::Lab => "in a private lab",
        Setting::Loopback => "on loopback",
    };
    let (cpu, workers, cores) = (&host.cpu, host.workers, host.cores);
    let mut facts = vec![
        format!("Trial: quicpath {}, {setting}", host.quicpath),
        format!("Kernel: Linux {}", host.kernel),
        format!("CPU: {cpu}; each server had {workers} of {cores} cores"),
    ];
    facts.extend(host.driver.iter().map(|driver| format!("Driver: {driver}")));
    facts.extend(host.queues.iter().map(|queues| format!("Queues: {queues}")));
    facts.extend(host.mtu.map(|mtu| format!("MTU: {mtu}")));
    facts.push(format!(
        "Figures: medians of {pairs} pairs of runs, each of about {}; half of the pairs lie within the brackets",
        with_prefix(conditions.run_seconds, "s")
    ));
    facts
}

fn cells(load: &str, server: &str, row: &Row) -> Vec<String> {
    let ratio = |pick: fn(&Ratios) -> Spread| {
        (row.against_stock.as_ref()).map_or(String::new(), |ratios| pick(ratios).to_string())
    };
    let work = [row.per_server_cpu_second, row.per_machine_cpu_second];
    let ([per_server, per_machine], rate, [p50, p99]) = if row.load.is_bulk() {
        let rate = with_prefix(8.0 * row.per_second, "bit");
        // The time of a bulk transfer only repeats its rate.
        (
            work.map(|bytes| with_prefix(bytes, "B")),
            rate,
            Default::default(),
        )
    } else {
        let requests = |count| with_prefix(count, "").replace(' ', "") + " req";
        let times = [row.p50_us, row.p99_us].map(|micros| with_prefix(micros / 1e6, "s"));
        (work.map(requests), requests(row.per_second), times)
    };
    let limit = row.limit.map_or("", |limit| match limit {
        Limit::Server => "server",
        Limit::Client => "client",
        Limit::Link => "link",
        Limit::OtherWork => "other work",
    });
    vec![
        load.into(),
        server.into(),
        per_server,
        ratio(|ratios| ratios.per_server_cpu_second),
        per_machine,
        ratio(|ratios| ratios.per_machine_cpu_second),
        rate,
        p50,
        p99,
        limit.into(),
    ]
}

pub(super) fn notes(conditions: &Conditions, stock: &[Row], modes: &[ModeReport]) -> Vec<String> {
    let mut notes = Vec::from_iter(blind_spots(conditions.setting).map(String::from));
    let passed = Vec::from_iter(modes.iter().filter(|it| it.status == Status::Passed));
    if !passed.is_empty() {
        notes.push(format!(
            "In each mode of the table, every byte was verified, and the host's own packets of {} bytes came through.",
            conditions.host_packet_bytes
        ));
    }
    if let Some(doubt) = &conditions.zero_copy_doubt
        && passed.iter().any(|it| it.mode.is_zero_copy())
    {
        notes.push(format!(
            "Zero-copy mode passed, but a trial cannot rule out a rare fault. The doctor says: {doubt}."
        ));
    }

    let rows = || stock.iter().chain(passed.iter().flat_map(|it| &it.loads));
    let was_limit = |limit| rows().any(|row| row.limit == Some(limit));
    if was_limit(Limit::Client) {
        notes.push(
            "Where the limit is `client`, the server had time to spare: compare work per CPU-second, not per second. More --threads or a faster client may help."
                .into(),
        );
    }
    if was_limit(Limit::Link) {
        notes.push(
            "Where the limit is `link`, neither side was busy, so bandwidth or round trips set the pace: a mode can save CPU time there, but not go faster."
                .into(),
        );
    }
    if conditions.background_cores >= NOISY_CORES {
        notes.push(format!(
            "Other work kept {:.1} cores of the server's machine busy. The machine's CPU time includes that, which pulls its ratios towards those of the rates.",
            conditions.background_cores
        ));
    }
    let lone_request = stock.iter().find(|row| row.load == Load::Latency);
    if let Some(round_trip) = lone_request.map(|row| row.p50_us / 1e6)
        && conditions.run_seconds < FEWEST_ROUND_TRIPS * round_trip
    {
        notes.push(format!(
            "A run was only a few round trips long; give --run-time {:.0}ms or more.",
            (FEWEST_ROUND_TRIPS * round_trip * 1e3).ceil()
        ));
    }
    notes
}

fn blind_spots(setting: Setting) -> Option<&'static str> {
    match setting {
        Setting::TwoHosts => None,
        Setting::OneMachine => {
            Some("Both sides ran on one machine, so the machine's CPU time includes the client's.")
        }
        Setting::Lab => Some(
            "A private lab cannot show your NIC or its driver, zero-copy mode, or a real link. The server's core also runs the client's \
             network stack, and the machine's CPU time includes the client's. With a second host, `quicpath trial serve --iface IF` shows all that.",
        ),
        Setting::Loopback => Some(
            "Loopback cannot show AF_XDP, your NIC or a real link: batches of 64 KB cross it whole. The machine's CPU time includes the client's. \
             With a second host, `quicpath trial serve --iface IF` shows all that.",
        ),
    }
}
