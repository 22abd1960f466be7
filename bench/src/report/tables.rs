//! The report's tables.

use anyhow::Result;
use quicpath_app::measure::{
    pairs::{Better, Metric, median},
    text::{Style, plain, table, with_prefix},
};

use crate::{
    catalog::{self, CATALOG},
    probes::{AEAD_NANOS, PAYLOAD_BYTES, RESIDENT, TOTAL_NANOS},
    results::{Comparison, Observation, Results, Section, distinct},
    server::{KERNEL_SEND, OTHER_END},
};

const SUMMARY_COLUMNS: [&str; 6] = ["rpc", "rpc-1000", "echo", "fan-out", "download", "upload"];
const SUMMARY_LABS: [&str; 2] = ["wire", "hosts"];
const SUMMARY_ROWS: [(&str, &str); 9] = [
    ("xdp", "AF_XDP, direct engine"),
    ("xdp-quinn", "AF_XDP, quinn engine"),
    ("uring", "io_uring, direct engine"),
    ("uring-quinn", "io_uring, quinn engine"),
    ("ngtcp2", "ngtcp2"),
    ("picoquic", "picoquic"),
    ("s2n-quic", "s2n-quic"),
    ("msquic", "msquic"),
    ("quic-go", "quic-go"),
];
/// The control is often this far from 1.
const NOISE: f64 = 1.05;
const FULL_PACKET_BITS: f64 = 1452.0 * 8.0;
const MANY_CORES: f64 = 16.0;

/// A table whose rows and columns appear as its cells are filled. A row's first cells are its key.
struct Grid {
    head: Vec<String>,
    rows: Vec<Vec<String>>,
}

impl Grid {
    fn new(key_titles: &[&str]) -> Self {
        Self {
            head: key_titles.iter().map(|&title| title.into()).collect(),
            rows: Vec::new(),
        }
    }

    fn put(&mut self, key: &[&str], title: &str, text: String) {
        let column = self.head.iter().position(|known| known == title);
        let column = column.unwrap_or_else(|| {
            self.head.push(title.into());
            self.head.len() - 1
        });
        let row = self.rows.iter().position(|row| row[..key.len()] == *key);
        let row = row.unwrap_or_else(|| {
            self.rows
                .push(key.iter().map(|&cell| cell.into()).collect());
            self.rows.len() - 1
        });
        for row in &mut self.rows {
            row.resize(self.head.len(), String::new());
        }
        self.rows[row][column] = text;
    }

    fn render(&self) -> String {
        let head = Vec::from_iter(self.head.iter().map(String::as_str));
        table(Style::Markdown, &head, &[], &self.rows)
    }
}

/// What each server said of itself when it was ready.
pub(super) fn modes(results: &Results) -> String {
    let mut lines = Vec::new();
    for section in &results.sections {
        lines.extend(
            section
                .comparisons
                .iter()
                .map(|it| (&it.contender, &it.ready)),
        );
        lines.extend(
            section
                .observations
                .iter()
                .map(|it| (&it.contender, &it.ready)),
        );
    }
    lines.sort_by_key(|(name, _)| CATALOG.contenders.iter().position(|it| it.name == **name));
    let rows = distinct(lines.into_iter().map(|(contender, ready)| {
        let is_mode = |field: &&str| {
            !["ready", "workers=", "listen="]
                .iter()
                .any(|it| field.starts_with(it))
        };
        let mode = Vec::from_iter(ready.split(' ').filter(is_mode)).join(" ");
        vec![contender.clone(), format!("`{mode}`")]
    }));
    table(
        Style::Markdown,
        &["Contender", "The server's mode"],
        &[],
        &rows,
    )
}

/// The headline loads against stock quinn, which is also the README's table.
pub(super) fn summary(results: &Results) -> String {
    let ratio = |contender: &str, scenario: &str, lab: &str| {
        let section =
            (results.sections.iter()).find(|it| it.scenario == scenario && it.link == lab)?;
        let is_wanted = |it: &&Comparison| it.contender == contender && it.baseline == "quinn";
        let pairs = &section.comparisons.iter().find(is_wanted)?.pairs;
        Some(format!("{:.2}×", pairs.ratio(Metric::PerServerCpu)?.median))
    };
    let mut grid = Grid::new(&[&[&*SUMMARY_LABS.join(" / ")], &SUMMARY_COLUMNS[..]].concat());
    for (contender, name) in SUMMARY_ROWS {
        for scenario in SUMMARY_COLUMNS {
            let ratios = SUMMARY_LABS.map(|lab| ratio(contender, scenario, lab));
            if ratios.iter().any(Option::is_some) {
                let texts = ratios.map(|ratio| ratio.unwrap_or("–".into()));
                grid.put(&[name], scenario, texts.join(" / "));
            }
        }
    }
    grid.render()
}

/// One table with a column for each metric. A sweep has a table for each metric instead, with a
/// column for each contender.
pub(super) fn comparisons(section: &Section, metrics: &[Metric]) -> Vec<String> {
    let (mut listing, mut sweeps) = (Grid::new(&["Case", "Contender"]), Vec::new());
    for &metric in metrics {
        let (title, is_ratio) = (metric.title(), metric.better() != Better::Neither);
        let absolute = |value: Option<f64>| value.map_or(String::new(), |it| metric.format(it));
        let mut sweep = Grid::new(&[title]);
        for row in section.rows() {
            let (case, for_scale) = (&*row.label.text, absolute(row.of_baseline(metric)));
            listing.put(&[case, row.baseline], title, for_scale.clone());
            sweep.put(&[case], row.baseline, for_scale);
            for comparison in row.comparisons {
                let text = match comparison.pairs.ratio(metric) {
                    _ if !is_ratio => absolute(metric.over(comparison.pairs.contender())),
                    Some(spread) if spread.q1 < spread.q3 => spread.to_string(),
                    Some(only) => format!("{:.2}×", only.median),
                    None => String::new(),
                };
                let mark = if comparison.is_client_limited() {
                    " †"
                } else {
                    ""
                };
                let name = comparison.name();
                listing.put(&[case, &format!("{name}{mark}")], title, text.clone());
                sweep.put(&[case], name, if is_ratio { text + mark } else { text });
            }
        }
        sweeps.push(sweep.render());
    }
    if section.is_sweep() {
        sweeps
    } else {
        vec![listing.render()]
    }
}

/// A row for each observation, and a column for each reading.
pub(super) fn observations(section: &Section) -> Vec<String> {
    let mut grid = Grid::new(&["Case", "Contender"]);
    for case in distinct(section.observations.iter().map(|it| &it.label)) {
        for it in section.observations.iter().filter(|it| it.label == *case) {
            for (name, value) in &it.readings {
                if ![AEAD_NANOS, PAYLOAD_BYTES].contains(&name.as_str()) {
                    grid.put(&[&case.text, &it.contender], name, plain(*value));
                }
            }
        }
    }
    let Some(aead) = median(
        section
            .observations
            .iter()
            .filter_map(|it| it.get(AEAD_NANOS)),
    ) else {
        return vec![grid.render()];
    };
    vec![
        "Nanoseconds, from one unpaired profile each, so compare shares and not totals.".into(),
        grid.render(),
        format!(
            "AES-128-GCM alone takes {} ns for a full packet, which limits one core to {}.",
            plain(aead),
            with_prefix(1e9 * FULL_PACKET_BITS / aead, "bit/s"),
        ),
        projection(&section.observations),
    ]
}

/// What the profiles suggest for hardware that was not measured.
fn projection(profiles: &[Observation]) -> String {
    let row = |profile: &Observation| {
        let nanos =
            profile.get(TOTAL_NANOS)? - profile.get(KERNEL_SEND)? - profile.get(OTHER_END)?;
        let goodput = 8e9 * profile.get(PAYLOAD_BYTES)? / nanos;
        Some(vec![
            profile.label.text.clone(),
            plain(nanos),
            with_prefix(1e9 / nanos, "packets/s"),
            with_prefix(goodput, "bit/s"),
            with_prefix(MANY_CORES * goodput, "bit/s"),
        ])
    };
    let copies =
        |it: &&Observation| it.contender == "xdp-ring" && it.ready.contains("zero_copy=false");
    let rows = Vec::from_iter(profiles.iter().filter(copies).filter_map(row));
    if rows.is_empty() {
        return String::new();
    }
    let many = format!("{MANY_CORES} cores");
    let head = [
        "Projection",
        "ns a packet",
        "One core",
        "Its goodput",
        &many,
    ];
    format!(
        "**A projection, not a measurement:** xdp-ring without the kernel's send path, as on a zero-copy NIC. It leaves \
         out the driver and the XDP program, and assumes that cores add up, so it is an upper bound.\n\n{}",
        table(Style::Markdown, &head, &[], &rows)
    )
}

/// Every case that quicpath loses, so that nobody has to choose which to mention.
pub(super) fn losses(results: &Results) -> Result<String> {
    let mut grid = Grid::new(&["Scenario", "Case", "Measure"]);
    let titles = ["Behind the baseline", "Ahead of both xdp and uring"];
    for section in &results.sections {
        let place = format!("{}, {}", section.scenario, section.link);
        let mut add = |case: &str, measure: &str, lists: [String; 2]| {
            if lists.iter().any(|list| !list.is_empty()) {
                for (title, list) in titles.into_iter().zip(lists) {
                    grid.put(&[&place, case, measure], title, list);
                }
            }
        };
        let metrics = &catalog::scenario(&section.scenario)?.metrics;
        for row in section.rows() {
            for &metric in metrics.iter().filter(|it| it.better() != Better::Neither) {
                let others = row.comparisons.iter().filter(|it| !it.is_control());
                let ratios =
                    others.filter_map(|it| Some((&*it.contender, it.pairs.ratio(metric)?.median)));
                add(
                    &row.label.text,
                    metric.title(),
                    judge(ratios, metric.better()),
                );
            }
        }
        let observations = &section.observations;
        for stock in observations.iter().filter(|it| it.contender == "quinn") {
            let beside = observations.iter().filter(|it| it.label == stock.label);
            let ratios = beside
                .filter_map(|it| Some((&*it.contender, it.get(RESIDENT)? / stock.get(RESIDENT)?)));
            add(&stock.label.text, "Memory", judge(ratios, Better::Less));
        }
    }
    Ok(match &*grid.render() {
        "" => "Nowhere by more than 5% in these scenarios.".into(),
        table => format!(
            "Every figure that is more than 5% worse than the baseline's or a peer's.\n\n{table}"
        ),
    })
}

/// Ours that are behind the baseline, and the peers that are ahead of both default back ends.
fn judge<'a>(ratios: impl Iterator<Item = (&'a str, f64)> + Clone, better: Better) -> [String; 2] {
    let merit = |ratio: f64| {
        if better == Better::Less {
            1.0 / ratio
        } else {
            ratio
        }
    };
    let defaults = ratios
        .clone()
        .filter(|(name, _)| ["xdp", "uring"].contains(name));
    let our_best = defaults.map(|(_, ratio)| merit(ratio)).reduce(f64::max);
    let mut lists = [Vec::new(), Vec::new()];
    for (name, ratio) in ratios {
        let is_ahead = our_best.is_some_and(|best| merit(ratio) > best * NOISE);
        let list = match catalog::contender(name) {
            Ok(it) if it.is_quicpath() && merit(ratio) * NOISE < 1.0 => &mut lists[0],
            Ok(it) if it.is_peer() && is_ahead => &mut lists[1],
            _ => continue,
        };
        list.push(format!("{name} {}×", plain(ratio)));
    }
    lists.map(|list| list.join(", "))
}

#[cfg(test)]
mod tests {
    use super::{Better, judge};

    #[test]
    fn a_loss_is_to_the_baseline_or_a_peer_and_depends_on_the_direction() {
        let names = ["xdp", "uring", "udp", "msquic", "s2n-quic", "quic-go"];
        let ratios = names.into_iter().zip([1.2, 0.9, 0.97, 1.3, 1.22, 0.5]);
        assert_eq!(
            judge(ratios.clone(), Better::More),
            ["uring 0.90×", "msquic 1.30×"]
        );
        assert_eq!(judge(ratios, Better::Less), ["xdp 1.20×", "quic-go 0.50×"]);
    }
}
