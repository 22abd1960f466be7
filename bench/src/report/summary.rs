//! The headline loads in one table, which is also the README's.

use super::tables::table;
use crate::{
    contender::Contender::{self, *},
    metric::Metric,
    results::{Results, Section},
    scenario::Scenario,
};

const COLUMNS: [Scenario; 5] = [
    Scenario::Rpc,
    Scenario::Echo,
    Scenario::FanOut,
    Scenario::Download,
    Scenario::Upload,
];
const LABS: [&str; 2] = ["wire", "hosts"];
const ROWS: [(Contender, &str); 8] = [
    (Xdp, "AF_XDP, direct engine"),
    (XdpQuinn, "AF_XDP, quinn engine"),
    (Uring, "io_uring, direct engine"),
    (UringQuinn, "io_uring, quinn engine"),
    (Ngtcp2, "ngtcp2"),
    (S2nQuic, "s2n-quic"),
    (Msquic, "msquic"),
    (QuicGo, "quic-go"),
];

/// Nothing unless one of those loads ran against stock quinn in one of those labs.
pub(super) fn of(results: &Results) -> String {
    let row = |(contender, name): (Contender, &str)| {
        let cells = COLUMNS.map(|scenario| cell(results, scenario, contender));
        let took_part = cells.iter().any(|cell| !cell.is_empty());
        took_part.then(|| [name.into()].into_iter().chain(cells).collect())
    };
    let head = [LABS.join(" / ")].into_iter();
    table(
        head.chain(COLUMNS.map(|scenario| scenario.to_string())),
        ROWS.into_iter().filter_map(row).collect(),
    )
}

fn cell(results: &Results, scenario: Scenario, contender: Contender) -> String {
    let ratios = LABS.map(|lab| {
        let is_wanted = |it: &&Section| it.scenario == scenario && it.link == lab;
        ratio(results.sections.iter().find(is_wanted)?, contender)
    });
    if ratios.iter().all(Option::is_none) {
        return String::new();
    }
    let texts = ratios.map(|ratio| ratio.map_or("–".into(), |ratio| format!("{ratio:.2}×")));
    texts.join(" / ")
}

fn ratio(section: &Section, contender: Contender) -> Option<f64> {
    let mut comparisons = section.comparisons.iter();
    let comparison = comparisons.find(|it| (it.contender, it.baseline) == (contender, Quinn))?;
    let [_, median, _] = comparison.ratio(Metric::PerServerCpu)?;
    Some(median)
}
