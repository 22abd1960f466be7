//! Which flags to use, if any.

use serde::Serialize;

use super::{
    ModeReport, Status,
    figures::{Ratios, Spread},
    record::{Runs, Sample, Setting},
};
use crate::{
    backend_flags::Engine,
    trial::{client::Load, mode::Mode},
};

/// A mode gains if it is this much better in three pairs out of four. With eight modes to choose
/// from, a median alone would often find a gain in noise.
const GAIN: f64 = 1.05;

/// Whose CPU time decides.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Meter {
    Server,
    Machine,
}

#[derive(Serialize)]
pub(super) struct Verdict {
    pub(super) judged_by: Meter,
    /// `None` if no mode gains.
    pub(super) mode: Option<Mode>,
    /// For `quicpath serve`.
    pub(super) flags: Option<String>,
    pub(super) text: Vec<String>,
}

impl Meter {
    /// The machine's time has the softirqs, but on one machine it also has the client.
    pub(super) fn for_setting(setting: Setting) -> Self {
        match setting {
            Setting::TwoHosts => Self::Machine,
            _ => Self::Server,
        }
    }

    /// For each pair, the geometric mean of the loads' ratios.
    pub(super) fn overall(self, runs: &[Runs]) -> Option<Spread> {
        let figure = match self {
            Self::Server => Sample::per_server_cpu_second,
            Self::Machine => Sample::per_machine_cpu_second,
        };
        let by_load: Vec<Vec<f64>> = (runs.iter().filter(|runs| runs.load != Load::Latency))
            .map(|runs| runs.ratios(figure).collect())
            .collect();
        let pairs = by_load.iter().map(Vec::len).min()?;
        Spread::of((0..pairs).map(|pair| {
            let product: f64 = by_load.iter().map(|ratios| ratios[pair]).product();
            product.powf(1.0 / by_load.len() as f64)
        }))
    }

    fn pick(self, ratios: &Ratios) -> Spread {
        match self {
            Self::Server => ratios.per_server_cpu_second,
            Self::Machine => ratios.per_machine_cpu_second,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Server => "server",
            Self::Machine => "machine",
        }
    }
}

impl Verdict {
    pub(super) fn of(modes: &[ModeReport], meter: Meter, tried_iface: Option<&str>) -> Self {
        let failed = || modes.iter().filter(|it| it.status == Status::Failed);
        let broken_off = modes.iter().find(|it| it.status == Status::BrokeOff);
        let is_sound =
            |mode| (failed().chain(broken_off)).all(|it| !it.mode.shares_datapath_with(mode));
        let mut gains: Vec<_> = (modes.iter().filter(|it| is_sound(it.mode)))
            .filter_map(|it| Some((it, it.overall.filter(|overall| overall.q1 >= GAIN)?)))
            .collect();
        gains.sort_by(|(_, a), (_, b)| b.median.total_cmp(&a.median));

        let mut text = Vec::from_iter(broken_off.map(|it| {
            format!(
                "The trial broke off in {}. Do not use that mode unless you know another cause.",
                it.mode
            )
        }));
        if failed().any(|it| it.mode.is_zero_copy()) {
            text.push("Zero-copy mode is not safe on this host: keep `--zero-copy off`.".into());
        }
        let Some(&(best, overall)) = gains.first() else {
            text.push(if modes.iter().any(|it| it.overall.is_some()) {
                format!(
                    "No gain here: no sound mode did {:.0}% more work per {} CPU-second than stock quinn in three pairs out of four.",
                    100.0 * (GAIN - 1.0),
                    meter.name()
                )
            } else {
                "No verdict: no mode completed a load that measures work.".into()
            });
            return Self {
                judged_by: meter,
                mode: None,
                flags: None,
                text,
            };
        };
        text.push(format!(
            "Over all loads, {} did {overall} the work of stock quinn per {} CPU-second.",
            best.mode,
            meter.name()
        ));
        text.extend(losses(best, meter));
        let on_quinn = (gains.iter()).find(|(it, _)| matches!(it.mode.engine(), Engine::Quinn));
        if let Some((other, overall)) = on_quinn.filter(|(other, _)| other.mode != best.mode) {
            text.push(format!(
                "For a program that keeps quinn's own endpoints, {} is best, with {overall}.",
                other.mode
            ));
        }
        let flags = best.mode.flags(tried_iface);
        text.push(format!("Use: `quicpath serve {flags}`"));
        Self {
            judged_by: meter,
            mode: Some(best.mode),
            flags: Some(flags),
            text,
        }
    }
}

/// A sentence for each load on which the mode is worse in three pairs out of four.
fn losses(mode: &ModeReport, meter: Meter) -> impl Iterator<Item = String> {
    mode.loads.iter().filter_map(move |row| {
        let ratios = row.against_stock.as_ref()?;
        let (latency, work) = (ratios.p50, meter.pick(ratios));
        match row.load {
            Load::Latency => {
                (latency.q1 > 1.0).then(|| format!("But a lone request took {latency} as long."))
            }
            load => (work.q3 < 1.0).then(|| format!("But on {load} it did only {work}.")),
        }
    })
}
