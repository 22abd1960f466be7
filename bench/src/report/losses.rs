//! Finds every case that quicpath loses, so that nobody has to choose which to mention.

use super::tables::table;
use crate::{
    contender::Contender,
    metric::plain,
    observe::RESIDENT,
    results::{Comparison, Observation, Results, Section},
};

/// The control is often this far from 1.
const NOISE: f64 = 1.05;

#[derive(Clone, Copy)]
enum Better {
    Higher,
    Lower,
}

pub(super) fn list(results: &Results) -> String {
    let rows: Vec<_> = results.sections.iter().flat_map(rows).collect();
    let head = [
        "Scenario",
        "Case",
        "Measure",
        "Behind the baseline",
        "Ahead of both xdp and uring",
    ];
    let summary = if rows.is_empty() {
        "Nowhere by more than 5% in these scenarios.\n"
    } else {
        "Every figure that is more than 5% worse than the baseline's or a peer's.\n"
    };
    format!(
        "\n### Where quicpath loses\n\n{summary}{}",
        table(head.map(String::from), rows)
    )
}

fn rows(section: &Section) -> Vec<Vec<String>> {
    let (mut rows, place) = (
        Vec::new(),
        format!("{}, {}", section.scenario, section.link),
    );
    let mut add = |case: &str, measure: &str, lists: [Vec<String>; 2]| {
        if lists.iter().any(|list| !list.is_empty()) {
            let [behind, ahead] = lists.map(|list| list.join(", "));
            rows.push(vec![
                place.clone(),
                case.into(),
                measure.into(),
                behind,
                ahead,
            ]);
        }
    };
    for step in section.steps() {
        for &metric in section
            .scenario
            .metrics()
            .iter()
            .filter(|metric| !metric.is_count())
        {
            let ratio = |comparison: &&Comparison| {
                Some((comparison.contender, comparison.ratio(metric)?[1]))
            };
            let ratios: Vec<_> = step
                .iter()
                .filter(|it| !it.is_control())
                .filter_map(ratio)
                .collect();
            let better = if metric.is_time() {
                Better::Lower
            } else {
                Better::Higher
            };
            add(&step[0].label.text, metric.title(), judge(&ratios, better));
        }
    }
    let sizes = || {
        section
            .observations
            .iter()
            .filter(|it| it.get(RESIDENT).is_some())
    };
    for stock in sizes().filter(|it| it.contender == Contender::Quinn) {
        let ratio =
            |it: &Observation| Some((it.contender, it.get(RESIDENT)? / stock.get(RESIDENT)?));
        let ratios: Vec<_> = sizes()
            .filter(|it| it.label == stock.label)
            .filter_map(ratio)
            .collect();
        add(&stock.label.text, "Memory", judge(&ratios, Better::Lower));
    }
    rows
}

/// Ours that are behind the baseline, and the peers that are ahead of both default back ends.
fn judge(ratios: &[(Contender, f64)], better: Better) -> [Vec<String>; 2] {
    let merit = |ratio: f64| match better {
        Better::Higher => ratio,
        Better::Lower => 1.0 / ratio,
    };
    let defaults = ratios
        .iter()
        .filter(|(contender, _)| matches!(contender, Contender::Xdp | Contender::Uring));
    let our_best = defaults
        .map(|&(_, ratio)| merit(ratio))
        .reduce(f64::max)
        .unwrap_or(f64::INFINITY);
    let named = |chosen: &dyn Fn(Contender, f64) -> bool| {
        let chosen = ratios
            .iter()
            .filter(|&&(contender, ratio)| chosen(contender, merit(ratio)));
        chosen
            .map(|(contender, ratio)| format!("{contender} {}×", plain(*ratio)))
            .collect()
    };
    [
        named(&|contender, merit| contender.is_quicpath() && merit * NOISE < 1.0),
        named(&|contender, merit| contender.peer().is_some() && merit > our_best * NOISE),
    ]
}

#[cfg(test)]
mod tests {
    use super::{Better, Contender::*, judge};

    #[test]
    fn a_loss_is_to_the_baseline_or_a_peer_and_depends_on_the_direction() {
        let ratios = [
            (Xdp, 1.2),
            (Uring, 0.9),
            (Udp, 0.97),
            (Msquic, 1.3),
            (S2nQuic, 1.22),
            (QuicGo, 0.5),
        ];
        assert_eq!(
            judge(&ratios, Better::Higher),
            [["uring 0.90×"], ["msquic 1.30×"]]
        );
        assert_eq!(
            judge(&ratios, Better::Lower),
            [["xdp 1.20×"], ["quic-go 0.50×"]]
        );
    }
}
