//! The plain lines with which `quicpath stats` opens. The counters' declarations have the causes.

use std::{cmp::Reverse, iter};

use quicpath::{
    Direction, FallbackKind, KernelFlow,
    counters::{self, Cause, Declaration, Kind},
};

use super::report::{Endpoint, Period, Report, SlowInterface};

/// Below this share, the fast path's misses are explained.
const LOW_PERCENT: u64 = 90;
const SATURATED: f64 = 0.9;
const MOST_DROP_CAUSES: usize = 3;
const MOST_FLOWS: usize = 3;

const NOT_SEEN_BY_XDP: Cause = Cause {
    what: "packets do not arrive on IFACE as plain UDP, but on another interface, on loopback or in a tunnel",
    remedy: "see in `ip -s link` which interface they arrive on, and add that with `--iface` or, for the one call, QUICPATH_IFACE",
};
/// Of a later release.
const UNKNOWN_DROP: Cause = Cause {
    what: "other causes",
    remedy: "see the counters below",
};

/// A label and its text.
type Line = (&'static str, String);

/// Without traffic in the `recent` period, shares and drops are those since the start.
fn telling(recent: Period<'_>) -> Period<'_> {
    let shares = Share::both(|name| recent.rise(name));
    if shares.iter().any(|it| it.all() > 0) || !drops(recent).is_empty() {
        return recent;
    }
    Period::since_start(recent.now)
}

/// A row for each endpoint of the one call.
pub(super) fn endpoints(recent: Period<'_>) -> String {
    let period = telling(recent);
    let row = |(index, endpoint): (usize, &Endpoint)| {
        let shares = shares(|name| period.rise_of_worker(index, name));
        let (title, listen) = (period.now.title_of_worker(index), endpoint.listen);
        let backend = endpoint.backend.escape_debug().to_string();
        format!("{title:<14}{listen:<25} {backend:<7}{shares}\n")
    };
    let rows = String::from_iter(period.now.endpoints.iter().enumerate().map(row));
    if rows.is_empty() {
        return rows;
    }
    format!("\n{rows}")
}

pub(super) fn summary(recent: Period<'_>) -> String {
    let period = telling(recent);
    let lines = [
        fast_path(period),
        kernel_flows(&recent.now.kernel_flows),
        losses(period),
        load(recent),
    ];
    let lines = (lines.iter().flatten()).map(|(label, text)| format!("{label:<12}{text}\n"));
    let interfaces = match recent.now.interfaces() {
        [] => "the interface".into(),
        names => names.join(" or ").escape_debug().to_string(),
    };
    // The name of the variable is no placeholder.
    String::from_iter(lines).replace(" IFACE", &format!(" {interfaces}"))
}

fn when(period: Period<'_>) -> &'static str {
    period.before.map_or("since the start", |_| "now")
}

/// Of the datagrams in one direction.
struct Share {
    fast: u64,
    slow: u64,
}

impl Share {
    /// Inbound and outbound, from how far each counter has risen.
    fn both(rise: impl Fn(&str) -> u64) -> [Self; 2] {
        [["rx_xsk", "rx_socket"], ["tx_ring", "tx_socket"]].map(|names| {
            let [fast, slow] = names.map(&rise);
            Self { fast, slow }
        })
    }

    fn all(&self) -> u64 {
        self.fast.saturating_add(self.slow)
    }

    /// Rounded down, so that 100 means all.
    fn percent(&self) -> Option<u64> {
        self.fast.saturating_mul(100).checked_div(self.all())
    }

    fn is_low(&self) -> bool {
        self.percent().is_some_and(|percent| percent < LOW_PERCENT)
    }

    fn describe(&self, direction: &str) -> String {
        match self.percent() {
            Some(percent) => format!("{percent}% of {} packets {direction}", self.all()),
            None => format!("no packets {direction}"),
        }
    }
}

fn shares(rise: impl Fn(&str) -> u64) -> String {
    let [inbound, outbound] = Share::both(rise);
    [inbound.describe("in"), outbound.describe("out")].join(", ")
}

fn fast_path(period: Period<'_>) -> Vec<Line> {
    let rise = |name: &str| period.rise(name);
    let ([inbound, outbound], shares) = (Share::both(rise), shares(rise));
    let mut lines = vec![("Fast path:", format!("{shares} ({})", when(period)))];
    let is_on_xdp = period.now.backend == "xdp";
    let reason = if !is_on_xdp {
        Some(why_not_xdp(period.now))
    } else if inbound.is_low() {
        Some(why_not_in(period))
    } else {
        arrival_elsewhere(period.now).or_else(|| why_not_out(period).filter(|_| outbound.is_low()))
    };
    let Some(reason) = reason else {
        return lines;
    };
    match reason.rsplit_once("; ") {
        Some((cause, remedy)) => {
            lines.extend([("  Cause:", cause.into()), ("  Remedy:", remedy.into())]);
        }
        None => lines.push(("  Cause:", reason)),
    }
    if is_on_xdp && period.before.is_none() {
        let doubt = "no traffic now, so this cause may be past; ask again under load";
        lines.push(("  Note:", doubt.into()));
    }
    lines
}

/// In the form of a fallback's message, which ends with its remedy.
fn words(Cause { what, remedy }: Cause) -> String {
    format!("{what}; {remedy}")
}

fn why_not_xdp(report: &Report) -> String {
    let is_wanted = !report.interfaces().is_empty();
    if let Some(reason) = report.fallback(&[FallbackKind::Xdp]) {
        // It also knows the remedies for a container.
        let doctor = is_wanted
            .then_some(". See also `quicpath doctor`, with the same addresses and interfaces");
        return reason + doctor.unwrap_or_default();
    }
    if let Some(reason) = report.fallback(&[FallbackKind::Interface, FallbackKind::TailCall]) {
        return reason;
    }
    if !is_wanted {
        return "AF_XDP was not asked for; leave the back end at auto, and to dial out with it name the interface"
            .into();
    }
    let changing = "the NIC's queues are changing hands, as in a takeover; ask again in a moment";
    (report.fallback(&[FallbackKind::Takeover])).unwrap_or_else(|| changing.into())
}

/// Of the interface without XDP on which most busy flows arrive.
fn arrival_elsewhere(report: &Report) -> Option<String> {
    let SlowInterface { name, has_nic } = report.slow_interfaces.first()?;
    let mut names = report.interfaces().to_vec();
    let is_wanted = names.contains(name);
    let fallback = report.fallback_of_nic(name);
    names.push(name.clone());
    let setting = match (&report.engine, &report.endpoints[..]) {
        (Some(_), _) => format!("`--iface {}`", names.join(" --iface ")),
        (None, [first, ..]) if first.number.is_some() => {
            format!("QUICPATH_IFACE={}", names.join(","))
        }
        (None, _) => format!("`.interface(\"{}\")`", names.join("\").interface(\"")),
    };
    let cause = format!("busy flows arrive on {name}");
    let text = match fallback {
        Some(fallback) if is_wanted => format!("{cause}: {fallback}"),
        _ if !has_nic => format!("{cause}, which rests on no NIC; route the clients to IFACE"),
        Some(fallback) => {
            let why = fallback.rsplit_once("; ").map_or(&*fallback, |it| it.0);
            format!("{cause}: {why}; add it with {setting}")
        }
        None => format!("{cause}, which has no XDP; add it with {setting}"),
    };
    Some(text.replace(char::is_control, " "))
}

/// What the counters of one kind say about packets that missed the fast path.
struct Misses {
    all: u64,
    /// The name and the cause of the one that rose most.
    largest: Option<(&'static str, Cause)>,
    of_largest: u64,
}

impl Misses {
    fn new(period: Period<'_>, cause_of: fn(Kind) -> Option<Cause>) -> Self {
        let risen = declared()
            .filter_map(|it| Some(((it.name, cause_of(it.kind)?), period.rise(it.name))))
            .filter(|&(_, rise)| rise > 0);
        let risen = Vec::from_iter(risen);
        let largest = risen.iter().max_by_key(|(_, rise)| rise);
        Self {
            all: risen.iter().map(|it| it.1).fold(0, u64::saturating_add),
            largest: largest.map(|it| it.0),
            of_largest: largest.map_or(0, |it| it.1),
        }
    }

    fn sure_in(period: Period<'_>) -> Self {
        Self::new(period, |kind| match kind {
            Kind::SlowIn(cause) => Some(cause),
            _ => None,
        })
    }
}

fn declared() -> impl Iterator<Item = &'static Declaration> {
    counters::steering().chain(counters::workers())
}

/// That XDP has not seen the packets is only inferred: it is what remains when all that XDP did see
/// are fewer than half.
fn why_not_in(period: Period<'_>) -> String {
    if let Some(reason) = period.now.fallback(&[FallbackKind::Bulk]) {
        return reason;
    }
    let arrived = arrived_by_kernel(period);
    if arrived == 0 && period.before.is_some() {
        return why_not_in(Period::since_start(period.now));
    }
    let explains = |count: u64| count.saturating_mul(2) >= arrived;
    let sure = Misses::sure_in(period);
    if let Some((name, cause)) = sure.largest.filter(|_| explains(sure.all)) {
        let may_be_outgrown = matches!(name, "pass_other_queue" | "pass_too_long");
        let outgrown = period.now.fallback(&[FallbackKind::NewQueues]);
        return (outgrown.filter(|_| may_be_outgrown)).unwrap_or_else(|| words(cause));
    }
    let kinds = [
        FallbackKind::Interface,
        FallbackKind::Bridge,
        FallbackKind::Xdp,
    ];
    if let Some(reason) = arrival_elsewhere(period.now).or_else(|| period.now.fallback(&kinds)) {
        return reason;
    }
    let likely = Misses::new(period, |kind| match kind {
        Kind::MaybeSlowIn(cause) => Some(cause),
        _ => None,
    });
    let likely = likely.largest.filter(|_| explains(likely.of_largest));
    words(likely.map_or(NOT_SEEN_BY_XDP, |(_, cause)| cause))
}

/// How many of the datagrams that the workers read from their kernel sockets also arrived in the
/// period, at least. A starved worker reads what XDP counted before the period began.
fn arrived_by_kernel(period: Period<'_>) -> u64 {
    let read = period.rise("rx_socket");
    // Too high by whatever the host has dropped after XDP.
    let waiting = period.before.map_or(0, |before| {
        let passed = Misses::sure_in(Period::since_start(before)).all;
        passed.saturating_sub(before.total("rx_socket"))
    });
    // The socket filter counts on arrival, but a whole GRO batch as one.
    let kept = (period.rise("keep_own_id")).saturating_add(period.rise("keep_in_budget"));
    read.saturating_sub(waiting).max(kept.min(read))
}

fn why_not_out(period: Period<'_>) -> Option<String> {
    let misses = Misses::new(period, |kind| match kind {
        Kind::SlowOut(cause) => Some(cause),
        _ => None,
    });
    (period.now.fallback(&[FallbackKind::SendReports])).or(misses.largest.map(|it| words(it.1)))
}

/// A line for each reason and direction, with some of its flows.
fn kernel_flows(flows: &[KernelFlow]) -> Vec<Line> {
    let class = |flow: &KernelFlow| (flow.reason as u8, flow.direction as u8);
    let mut flows = flows.to_vec();
    flows.sort_by_key(class);
    let line = |alike: &[KernelFlow]| {
        let mut peers = Vec::from_iter(alike.iter().map(|flow| flow.peer.to_string()));
        if peers.len() > MOST_FLOWS {
            peers.splice(MOST_FLOWS.., ["more".into()]);
        }
        let preposition = match alike[0].direction {
            Direction::In => "from",
            Direction::Out => "to",
        };
        let (peers, reason) = (peers.join(", "), alike[0].reason);
        ("No lease:", format!("{preposition} {peers}: {reason}"))
    };
    let classes = flows.chunk_by(|a, b| class(a) == class(b));
    classes.map(line).collect()
}

/// By cause, the largest first.
fn drops(period: Period<'_>) -> Vec<(Cause, u64)> {
    let columns = iter::once(&period.now.steering).chain(period.now.workers.first());
    let mut drops: Vec<(Cause, u64)> = Vec::new();
    for name in columns.flat_map(|it| it.names()) {
        let cause = match declared().find(|it| it.name == name).map(|it| it.kind) {
            Some(Kind::Dropped(cause)) => cause,
            None if name.starts_with("drop_") => UNKNOWN_DROP,
            _ => continue,
        };
        match drops.iter_mut().find(|(known, _)| *known == cause) {
            Some((_, sum)) => *sum = sum.saturating_add(period.rise(name)),
            None => drops.push((cause, period.rise(name))),
        }
    }
    drops.retain(|&(_, count)| count > 0);
    drops.sort_by_key(|&(_, count)| Reverse(count));
    drops
}

fn losses(period: Period<'_>) -> Vec<Line> {
    let (drops, when) = (drops(period), when(period));
    let Some((largest, _)) = drops.first() else {
        return vec![("Drops:", format!("none ({when})"))];
    };
    let (named, rest) = drops.split_at(drops.len().min(MOST_DROP_CAUSES));
    let part = |(cause, count): &(Cause, u64)| format!("{count} ({})", cause.what);
    let mut parts = Vec::from_iter(named.iter().map(part));
    if !rest.is_empty() {
        let count = rest.iter().map(|drop| drop.1).fold(0, u64::saturating_add);
        parts.push(format!("{count} more"));
    }
    vec![
        ("Drops:", format!("{}, {when}", parts.join(", "))),
        ("  Remedy:", largest.remedy.into()),
    ]
}

fn load(period: Period<'_>) -> Vec<Line> {
    let workers = period.now.workers.len();
    let of_worker = |worker: usize| {
        let load = period.load(|cpu| *cpu.worker_seconds.get(worker)?)?;
        Some((worker, load))
    };
    let busiest = ((0..workers).filter_map(of_worker)).max_by(|a, b| a.1.total_cmp(&b.1));
    let percent = |load: f64| format!("{:.0}% of a CPU", 100.0 * load);
    let Some((worker, load)) = busiest else {
        let used = period.load(|cpu| cpu.process_seconds).map(percent);
        let text = used.map(|used| format!("the program, which runs its own threads, uses {used}"));
        return Vec::from_iter(text.map(|text| ("Load:", text)));
    };
    let used = percent(load);
    let mut text = format!("the busiest worker, number {worker} of {workers}, uses {used}");
    if period.rise("busy_polls") > 0 {
        text += ", busy polling included";
    } else if load >= SATURATED {
        let remedy = "add workers and CPUs, unless a few clients make the load: a connection keeps to one worker";
        return vec![("Load:", text), ("  Remedy:", remedy.into())];
    }
    vec![("Load:", text)]
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    /// Of two workers, which have the same counters.
    fn report(steering: Value, worker: Value) -> Report {
        timed(0.0, [0.0; 2], steering, worker)
    }

    fn timed(seconds: f64, cpu: [f64; 2], steering: Value, worker: Value) -> Report {
        let report = json!({
            "backend": "xdp", "interface": "eth7", "steering": steering,
            "workers": [worker, worker], "uptime_seconds": seconds, "cpu": { "worker_seconds": cpu },
        });
        from_value(report).unwrap()
    }

    fn cause(name: &str) -> Cause {
        match declared().find(|it| it.name == name).unwrap().kind {
            Kind::Dropped(cause) | Kind::SlowIn(cause) | Kind::MaybeSlowIn(cause) => cause,
            kind => panic!("{name} is a {kind:?}"),
        }
    }

    fn labels(lines: &[Line]) -> Vec<&str> {
        lines.iter().map(|line| line.0.trim()).collect()
    }

    #[test]
    fn the_lines_tell_of_the_period_and_not_of_the_past() {
        let before = timed(
            10.0,
            [5.0, 1.0],
            json!({ "pass_other_link": 9000, "pass_link_local": 0, "drop_runt": 50, "drop_denied": 0 }),
            json!({ "rx_xsk": 0, "rx_socket": 4500, "tx_ring": 0, "drop_rx_denied": 0 }),
        );
        let now = timed(
            12.0,
            [5.2, 2.9],
            json!({ "pass_other_link": 9000, "pass_link_local": 150, "drop_runt": 51, "drop_denied": 3 }),
            json!({ "rx_xsk": 25, "rx_socket": 4575, "tx_ring": 10, "drop_rx_denied": 2, "drop_capture": 9 }),
        );
        let period = Period::between(&before, &now);
        let (slow, denied) = (cause("pass_link_local"), cause("drop_denied"));
        assert_eq!(drops(period), [(denied, 7), (cause("drop_runt"), 1)]);
        let text = summary(period);
        let shares = ["25% of 200", "100% of 20", "1 of 2", "95%"];
        for part in [slow.what, slow.remedy, denied.remedy]
            .iter()
            .chain(&shares)
        {
            assert!(text.contains(part), "{part} in {text}");
        }
        assert_eq!(
            labels(&fast_path(period)),
            ["Fast path:", "Cause:", "Remedy:"]
        );
        assert_eq!(labels(&load(period)), ["Load:", "Remedy:"]);

        let idle = summary(Period::between(&now, &now));
        for part in ["0% of 9200", cause("pass_other_link").what, "Note:"] {
            assert!(idle.contains(part), "{part} in {idle}");
        }
    }

    #[test]
    fn packets_that_xdp_saw_are_not_said_to_come_another_way_when_no_cause_has_half() {
        let seen = json!({ "pass_long_header": 20, "pass_no_lease": 35, "pass_observed": 45 });
        let now = report(seen, json!({ "rx_socket": 50 }));
        let reason = why_not_in(Period::since_start(&now));
        assert_eq!(reason, words(cause("pass_observed")));
    }

    #[test]
    fn nor_when_a_starved_worker_reads_them_late() {
        let moment = |passed: u64, kept: u64, read: u64| {
            let steering = json!({ "pass_observed": passed, "keep_own_id": kept });
            report(steering, json!({ "rx_socket": read / 2 }))
        };
        let before = moment(1000, 1000, 200);
        for (now, expected) in [
            (moment(1000, 1000, 1000), cause("pass_observed")),
            (moment(1010, 1010, 1010), cause("pass_observed")),
            // The host had dropped the missing 800, and these have come by another interface.
            (moment(1000, 1500, 700), NOT_SEEN_BY_XDP),
        ] {
            assert_eq!(why_not_in(Period::between(&before, &now)), words(expected));
        }
    }

    #[test]
    fn a_little_of_the_hosts_other_traffic_is_not_blamed() {
        for (not_ours, expected) in [(30, NOT_SEEN_BY_XDP), (1000, cause("pass_not_ours"))] {
            let now = report(
                json!({ "pass_not_ours": not_ours }),
                json!({ "rx_socket": 500 }),
            );
            assert_eq!(why_not_in(Period::since_start(&now)), words(expected));
        }
    }

    #[test]
    fn refused_flows_are_named_by_direction_and_reason() {
        let flow = |port, direction| json!({ "peer": format!("192.0.2.7:{port}"), "interface": 2, "direction": direction, "reason": "shaped" });
        let flows = Vec::from_iter((1..6).map(|port| flow(port, "out")).chain([flow(9, "in")]));
        let report: Report = from_value(json!({ "kernel_flows": flows })).unwrap();
        let lines = kernel_flows(&report.kernel_flows);
        let peers = Vec::from_iter(lines.iter().map(|line| line.1.rsplit_once(": ").unwrap().0));
        assert_eq!(
            peers,
            [
                "from 192.0.2.7:9",
                "to 192.0.2.7:1, 192.0.2.7:2, 192.0.2.7:3, more"
            ]
        );
    }

    #[test]
    fn endpoints_that_come_and_go_leave_the_shares_right() {
        let moment = |endpoints: [(u64, u64); 2]| -> Report {
            let rows = endpoints.map(
                |(number, _)| json!({ "number": number, "listen": "[::]:1", "backend": "xdp" }),
            );
            let workers = endpoints.map(|(_, count)| json!({ "rx_xsk": count }));
            from_value(json!({ "endpoints": rows, "workers": workers })).unwrap()
        };
        let (mut before, now) = (moment([(0, 9000), (1, 10)]), moment([(1, 30), (2, 5)]));
        before.keep_endpoints_of(&now);
        let period = Period::between(&before, &now);
        let rises = [0, 1].map(|index| period.rise_of_worker(index, "rx_xsk"));
        assert_eq!((rises, period.rise("rx_xsk")), ([20, 5], 25));
    }

    #[test]
    fn a_report_of_another_release_gives_lines_and_junk_is_refused() {
        let most = json!({ "rx_xsk": u64::MAX, "rx_socket": u64::MAX, "drop_new": u64::MAX });
        let later =
            json!({ "fallbacks": [{ "kind": "new", "message": "" }], "kernel_flows": null });
        let huge = report(most.clone(), most);
        assert_eq!(
            drops(Period::since_start(&huge)),
            [(UNKNOWN_DROP, u64::MAX)]
        );
        for now in [Report::default(), from_value(later).unwrap(), huge] {
            assert!(summary(Period::since_start(&now)).starts_with("Fast path:"));
        }
        for junk in [Value::Null, json!([1])] {
            assert!(from_value::<Report>(junk).is_err());
        }
    }
}
