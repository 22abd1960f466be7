//! The short forms that the catalog is written in, and their defaults.

use std::time::Duration;

use quicpath_app::load::{Pace, Until};

use crate::{
    case::{Case, Handshake, Label, Load, Probe, Step},
    contender::Contender::{self, Quinn},
    setup::{Path, Protocol, Setup},
};

/// Less than the machine needs to change its speed.
pub(super) const RUN_TIME: Duration = Duration::from_millis(100);
pub(super) const MOST_SOCKETS: usize = 256;
pub(super) const FEWEST_PAIRS: u16 = 3;

pub(super) fn repeated(download: u64, outstanding: usize) -> Load {
    Load {
        upload: 0,
        download,
        pace: Pace::Closed(outstanding),
        until: Until::Time(RUN_TIME),
        handshake: Handshake::None,
    }
}

pub(super) fn once(download: u64, together: usize) -> Load {
    Load {
        until: Until::Requests(together),
        ..repeated(download, together)
    }
}

pub(super) fn step(text: &str, probe: Probe) -> Step {
    let label = Label {
        text: text.into(),
        point: None,
    };
    Step {
        label,
        probe,
        fewest_pairs: FEWEST_PAIRS,
    }
}

pub(super) fn compare(text: &str, load: Load) -> Step {
    step(text, Probe::Compare(load))
}

pub(super) fn point(curve: &str, x: u64, text: &str, load: Load) -> Step {
    let mut step = compare(format!("{curve} {text}").trim(), load);
    step.label.point = Some((curve.into(), x as f64));
    step
}

impl Step {
    pub(super) fn pairs(self, fewest_pairs: u16) -> Self {
        Self {
            fewest_pairs,
            ..self
        }
    }
}

impl Load {
    pub(super) fn after(self, handshake: Handshake) -> Self {
        Self { handshake, ..self }
    }
}

impl Case {
    pub(super) fn new(
        connections: usize,
        contenders: &[Contender],
        steps: impl IntoIterator<Item = Step>,
    ) -> Self {
        Self {
            setup: Setup {
                protocol: Protocol::Perf,
                connections,
                // With a shared socket, replies to several connections can merge into one train.
                sockets: connections.clamp(1, MOST_SOCKETS),
                workers: 1,
                path: Path::Direct,
                counts_syscalls: false,
            },
            baseline: Quinn,
            contenders: contenders.into(),
            steps: steps.into_iter().collect(),
            budget: Duration::from_secs(3),
        }
    }

    pub(super) fn with(mut self, change: impl FnOnce(&mut Setup)) -> Self {
        change(&mut self.setup);
        self
    }

    pub(super) fn against(self, baseline: Contender) -> Self {
        Self { baseline, ..self }
    }

    pub(super) fn budget(self, seconds: u64) -> Self {
        let budget = Duration::from_secs(seconds);
        Self { budget, ..self }
    }
}
