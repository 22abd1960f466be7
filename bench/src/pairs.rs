//! The method: many short pairs of runs in alternating order, with all servers kept running.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::{
    case::{Label, Load},
    results::{Comparison, Pair},
    side::Side,
};

const MOST_PAIRS: u16 = 30;

#[derive(Clone, Copy)]
pub(crate) enum Rounds {
    Exactly(u16),
    Within { budget: Duration, fewest: u16 },
}

/// One or two contenders take turns before and after a run of the baseline, so that each run has
/// its partner right beside it.
pub(crate) async fn compare(
    baseline: &mut Side,
    contenders: &mut [Side],
    label: &Label,
    load: Load,
    rounds: Rounds,
) -> Result<Vec<Comparison>> {
    let mut comparisons = Vec::new();
    baseline.warm_up(load).await?;
    for side in &mut *contenders {
        side.warm_up(load).await?;
        comparisons.push(Comparison {
            label: label.clone(),
            contender: side.contender,
            baseline: baseline.contender,
            ready: side.ready.clone(),
            pairs: Vec::new(),
        });
    }
    let start = Instant::now();
    let goes_on = |&round: &u16| match rounds {
        Rounds::Exactly(count) => round < count,
        Rounds::Within { budget, fewest } => {
            round < fewest || (round < MOST_PAIRS && start.elapsed() < budget)
        }
    };
    for round in (0..).take_while(goes_on) {
        let (first, mut samples) = (usize::from(round % 2), [None, None]);
        if let Some(side) = contenders.get_mut(first) {
            samples[first] = Some(side.sample(load).await?);
        }
        let between = baseline.sample(load).await?;
        if let Some(side) = contenders.get_mut(1 - first) {
            samples[1 - first] = Some(side.sample(load).await?);
        }
        for (comparison, contender) in comparisons.iter_mut().zip(samples.into_iter().flatten()) {
            let baseline = between.clone();
            comparison.pairs.push(Pair {
                baseline,
                contender,
            });
        }
    }
    Ok(comparisons)
}
