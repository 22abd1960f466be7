//! The plain lines with which `quicpath stats` opens.

use std::cmp::Reverse;

use quicpath_control::KERNEL_FLOWS;
use serde_json::Value;

use super::{
    causes::{self, Cause},
    period::Period,
};

/// Below this share, the fast path's misses are explained.
const LOW_PERCENT: u64 = 90;
const SATURATED: f64 = 0.9;
const MOST_DROP_CAUSES: usize = 3;
const MOST_FLOWS: usize = 3;
const NOW: &str = "now";

/// A label and its text.
type Line = (&'static str, String);

/// Without traffic in the `recent` period, shares and drops are those since the start.
pub(super) fn summary(recent: &Period<'_>) -> String {
    let whole = Period::since_start(recent.now);
    let has_traffic = |period: &Period<'_>| {
        Share::inbound(period).all > 0
            || Share::outbound(period).all > 0
            || !drops(period).is_empty()
    };
    let (period, when) = if has_traffic(recent) && !recent.before.is_null() {
        (recent, NOW)
    } else {
        (&whole, "since the start")
    };
    let interface = recent.now["interface"].as_str().unwrap_or("the interface");
    let lines = [
        fast_path(period, when),
        kernel_flows(recent.now),
        losses(period, when),
        load(recent),
    ]
    .concat();
    let text = String::from_iter(
        lines
            .iter()
            .map(|(label, text)| format!("{label:<12}{text}\n")),
    );
    text.replace("IFACE", &interface.escape_debug().to_string())
}

/// Of the datagrams in one direction.
struct Share {
    fast: u64,
    all: u64,
}

impl Share {
    fn inbound(period: &Period<'_>) -> Self {
        Self::of(period.rise("rx_xsk"), period.rise("rx_socket"))
    }

    fn outbound(period: &Period<'_>) -> Self {
        Self::of(period.rise("tx_ring"), period.rise("tx_socket"))
    }

    fn of(fast: u64, slow: u64) -> Self {
        let all = fast.saturating_add(slow);
        Self { fast, all }
    }

    /// Rounded down, so that 100 means all.
    fn percent(&self) -> Option<u64> {
        self.fast.saturating_mul(100).checked_div(self.all)
    }

    fn is_low(&self) -> bool {
        self.percent().is_some_and(|percent| percent < LOW_PERCENT)
    }

    fn describe(&self, direction: &str) -> String {
        match self.percent() {
            Some(percent) => format!("{percent}% of {} packets {direction}", self.all),
            None => format!("no packets {direction}"),
        }
    }
}

fn fast_path(period: &Period<'_>, when: &str) -> Vec<Line> {
    let (inbound, outbound) = (Share::inbound(period), Share::outbound(period));
    let shares = [inbound.describe("in"), outbound.describe("out")].join(", ");
    let mut lines = vec![("Fast path:", format!("{shares} ({when})"))];
    let cause = if period.now["backend"] != "xdp" {
        Some(why_not_xdp(period))
    } else if inbound.is_low() {
        Some(why_not_in(period, inbound.all - inbound.fast))
    } else if outbound.is_low() {
        (period.fallback(&["send_reports"]))
            .or_else(|| largest(period, causes::MISSES_OUT).map(|(cause, _)| words(cause)))
    } else {
        None
    };
    lines.extend(cause.as_deref().into_iter().flat_map(cause_and_remedy));
    if cause.is_some() && when != NOW && period.now["backend"] == "xdp" {
        let doubt = "no traffic now, so this cause may be past; ask again under load";
        lines.push(("  Note:", doubt.into()));
    }
    lines
}

/// A line for each reason and direction, with some of its flows.
fn kernel_flows(report: &Value) -> Vec<Line> {
    let flows = report[KERNEL_FLOWS]
        .as_array()
        .map_or(&[][..], Vec::as_slice);
    let mut lines = Vec::new();
    for (reason, words) in causes::NO_LEASE {
        for (direction, preposition) in [("in", "from"), ("out", "to")] {
            let alike =
                (flows.iter()).filter(|it| it["reason"] == *reason && it["direction"] == direction);
            let mut peers = Vec::from_iter(alike.filter_map(|it| it["peer"].as_str()));
            if peers.len() > MOST_FLOWS {
                peers.splice(MOST_FLOWS.., ["more"]);
            }
            if !peers.is_empty() {
                let peers = peers.join(", ");
                lines.push((
                    "No lease:",
                    format!("{preposition} {}: {words}", peers.escape_debug()),
                ));
            }
        }
    }
    lines
}

fn why_not_xdp(period: &Period<'_>) -> String {
    if let Some(reason) = period.fallback(&["xdp"]) {
        // It also knows the remedies for a container.
        let doctor = period.now["interface"]
            .as_str()
            .map(|_| ". See also `quicpath doctor --iface IFACE`");
        return reason + doctor.unwrap_or_default();
    }
    let fallback = period.fallback(&["interface", "tail_call"]);
    fallback.unwrap_or_else(|| {
        if period.now["interface"].is_null() {
            return "AF_XDP was not asked for; name the interface, and leave the back end at auto"
                .into();
        }
        let changing =
            "the NIC's queues are changing hands, as in a takeover; ask again in a moment";
        (period.fallback(&["takeover"])).unwrap_or_else(|| changing.into())
    })
}

fn why_not_in(period: &Period<'_>, missed: u64) -> String {
    let explains = |&(_, count): &(Cause, u64)| count.saturating_mul(2) >= missed;
    let best = |causes| largest(period, causes).filter(explains);
    match best(causes::SURE_MISSES_IN) {
        Some((cause @ ("pass_other_queue" | "pass_too_long", ..), _)) => {
            (period.fallback(&["new_queues"])).unwrap_or_else(|| words(cause))
        }
        Some((cause, _)) => words(cause),
        None => period
            .fallback(&["interface", "bridge"])
            .unwrap_or_else(|| {
                words(best(causes::LIKELY_MISSES_IN).map_or(causes::NOT_SEEN_BY_XDP, |it| it.0))
            }),
    }
}

fn largest(period: &Period<'_>, causes: &[Cause]) -> Option<(Cause, u64)> {
    (causes.iter().map(|&cause| (cause, period.rise(cause.0))))
        .filter(|&(_, count)| count > 0)
        .max_by_key(|&(_, count)| count)
}

/// In the form of the library's messages, which end with their remedy.
fn words((_, cause, remedy): Cause) -> String {
    format!("{cause}; {remedy}")
}

fn cause_and_remedy(message: &str) -> Vec<Line> {
    match message.rsplit_once("; ") {
        Some((cause, remedy)) => vec![("  Cause:", cause.into()), ("  Remedy:", remedy.into())],
        None => vec![("  Cause:", message.into())],
    }
}

/// The largest first.
fn drops(period: &Period<'_>) -> Vec<(Cause, u64)> {
    const UNKNOWN: Cause = ("", "other causes", "see the counters below");
    let mut drops: Vec<(Cause, u64)> = Vec::new();
    for name in period.names() {
        let count = period.rise(name);
        if !name.starts_with("drop_") || name == causes::NOT_A_LOSS || count == 0 {
            continue;
        }
        let cause = causes::DROPS.iter().find(|cause| cause.0 == name);
        let cause = *cause.unwrap_or(&UNKNOWN);
        match drops.iter_mut().find(|(known, _)| known.1 == cause.1) {
            Some((_, sum)) => *sum = sum.saturating_add(count),
            None => drops.push((cause, count)),
        }
    }
    drops.sort_by_key(|&(_, count)| Reverse(count));
    drops
}

fn losses(period: &Period<'_>, when: &str) -> Vec<Line> {
    let drops = drops(period);
    let Some(&((_, _, remedy), _)) = drops.first() else {
        return vec![("Drops:", format!("none ({when})"))];
    };
    let (named, rest) = drops.split_at(drops.len().min(MOST_DROP_CAUSES));
    let mut parts = Vec::from_iter(
        named
            .iter()
            .map(|((_, why, _), count)| format!("{count} ({why})")),
    );
    if !rest.is_empty() {
        let count = rest.iter().map(|drop| drop.1).fold(0, u64::saturating_add);
        parts.push(format!("{count} more"));
    }
    vec![
        ("Drops:", format!("{}, {when}", parts.join(", "))),
        ("  Remedy:", remedy.into()),
    ]
}

fn load(period: &Period<'_>) -> Vec<Line> {
    let workers = period.now["workers"].as_array().map_or(0, Vec::len);
    let of_worker = |worker| {
        Some((
            worker,
            period.load(&format!("/cpu/worker_seconds/{worker}"))?,
        ))
    };
    let busiest = (0..workers)
        .filter_map(of_worker)
        .max_by(|a, b| a.1.total_cmp(&b.1));
    let percent = |load: f64| format!("{:.0}% of a CPU", 100.0 * load);
    let Some((worker, load)) = busiest else {
        let process = period.load("/cpu/process_seconds").map(percent);
        let text =
            process.map(|load| format!("the program, which runs its own threads, uses {load}"));
        return Vec::from_iter(text.map(|text| ("Load:", text)));
    };
    let mut text = format!(
        "the busiest worker, number {worker} of {workers}, uses {}",
        percent(load)
    );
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
    use serde_json::json;

    use super::*;

    fn report(seconds: f64, cpu: [f64; 2], steering: Value, worker: Value) -> Value {
        json!({
            "backend": "xdp", "interface": "eth7", "pid": 1, "fallbacks": [], "steering": steering,
            "workers": [worker, worker], "uptime_seconds": seconds, "cpu": { "worker_seconds": cpu },
        })
    }

    #[test]
    fn the_lines_tell_of_the_period_and_not_of_the_past() {
        let before = report(
            10.0,
            [5.0, 1.0],
            json!({ "pass_other_link": 9000, "pass_link_local": 0, "drop_runt": 50, "drop_denied": 0 }),
            json!({ "rx_xsk": 0, "rx_socket": 4500, "tx_ring": 0, "drop_rx_denied": 0 }),
        );
        let now = report(
            12.0,
            [5.2, 2.9],
            json!({ "pass_other_link": 9000, "pass_link_local": 150, "drop_runt": 51, "drop_denied": 3 }),
            json!({ "rx_xsk": 25, "rx_socket": 4575, "tx_ring": 10, "drop_rx_denied": 2 }),
        );
        assert_eq!(
            summary(&Period::between(&before, &now)),
            "Fast path:  25% of 200 packets in, 100% of 20 packets out (now)\n\
             \x20 Cause:    clients use IPv6 link-local addresses\n\
             \x20 Remedy:   have them dial a global or unique local address\n\
             Drops:      7 (the source is denied), 1 (not valid QUIC), now\n\
             \x20 Remedy:   see the lists with `quicpath sources`\n\
             Load:       the busiest worker, number 1 of 2, uses 95% of a CPU\n\
             \x20 Remedy:   add workers and CPUs, unless a few clients make the load: a connection keeps to one worker\n"
        );
        let idle = summary(&Period::between(&now, &now));
        assert!(
            idle.contains("0% of 9200 packets in") && idle.contains("another device"),
            "{idle}"
        );
        assert!(idle.contains("this cause may be past"), "{idle}");
    }

    #[test]
    fn refused_flows_are_named_by_direction_and_reason() {
        let flow = |port, direction| json!({ "peer": format!("192.0.2.7:{port}"), "direction": direction, "reason": "shaped" });
        let flows = Vec::from_iter((1..6).map(|port| flow(port, "out")).chain([flow(9, "in")]));
        let lines = kernel_flows(&json!({ KERNEL_FLOWS: flows }));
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
    fn a_little_of_the_hosts_other_traffic_is_not_blamed() {
        let now = |not_ours| {
            report(
                1.0,
                [0.0; 2],
                json!({ "pass_not_ours": not_ours }),
                json!({ "rx_socket": 500 }),
            )
        };
        assert!(summary(&Period::since_start(&now(30))).contains("on another interface"));
        assert!(summary(&Period::since_start(&now(1000))).contains("a NAT rule"));
    }

    #[test]
    fn a_report_of_any_shape_gives_lines() {
        let most = json!({ "rx_xsk": u64::MAX, "rx_socket": u64::MAX, "drop_new": u64::MAX });
        for now in [
            Value::Null,
            json!([1]),
            report(0.0, [0.0; 2], most.clone(), most),
        ] {
            assert!(summary(&Period::since_start(&now)).starts_with("Fast path:"));
        }
    }
}
