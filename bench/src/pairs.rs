//! The method: many short pairs of runs in alternating order, with both servers kept running.

use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::ProgressBar;
use serde::Serialize;
use tokio::time::{sleep, timeout};

use crate::{
    bottleneck::Bottleneck,
    client::Client,
    contender::{Contender, Entrant, Stage},
    meter::{self, Readings, Sample},
    name,
    scenario::Scenario,
    syscalls::Syscalls,
};

/// Lets the last acknowledgements of a run pass before the next starts.
const PAUSE: Duration = Duration::from_millis(5);
const RUN_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Serialize)]
pub(crate) struct Comparison {
    pub(crate) scenario: String,
    pub(crate) unit: &'static str,
    pub(crate) contender: String,
    /// The contender's own line, with the mode that the kernel confirmed.
    pub(crate) ready: String,
    pub(crate) pairs: Vec<Pair>,
}

#[derive(Serialize)]
pub(crate) struct Pair {
    pub(crate) baseline: Sample,
    pub(crate) contender: Sample,
}

struct Side {
    scenario: Scenario,
    client: Client,
    instrument: Instrument,
    server: Entrant,
}

enum Instrument {
    None,
    Syscalls(Syscalls),
    Bottleneck(Bottleneck),
}

impl Side {
    /// The clock starts only when every connection is up, and has found its MTU and window.
    async fn warmed_up(stage: &Stage, scenario: Scenario, server: Entrant) -> Result<Self> {
        let instrument = match scenario {
            Scenario::Syscalls => Instrument::Syscalls(Syscalls::of(server.process.id())?),
            Scenario::Bottleneck => {
                Instrument::Bottleneck(Bottleneck::add_to(&server.lab, stage.profile)?)
            }
            _ => Instrument::None,
        };
        let host = match &instrument {
            Instrument::Bottleneck(bottleneck) => &bottleneck.far_host,
            _ => &server.lab.client,
        };
        let mut side = Self {
            scenario,
            client: Client::connect(host, &stage.identity, scenario).await?,
            instrument,
            server,
        };
        side.sample().await?;
        Ok(side)
    }

    async fn sample(&mut self) -> Result<Sample> {
        sleep(PAUSE).await;
        self.read_instrument()?;
        let run = meter::measure(&self.server, self.scenario.run(&self.client));
        let mut sample = timeout(RUN_PATIENCE, run)
            .await
            .context("a run does not end")??;
        sample.readings = self.read_instrument()?;
        Ok(sample)
    }

    /// What happened since the last reading.
    fn read_instrument(&mut self) -> Result<Readings> {
        match &mut self.instrument {
            Instrument::None => Ok(Vec::new()),
            Instrument::Syscalls(syscalls) => syscalls.read(),
            Instrument::Bottleneck(bottleneck) => bottleneck.read(&self.server.lab),
        }
    }
}

pub(crate) async fn compare(
    stage: &Stage,
    scenario: Scenario,
    contender: Contender,
    count: u16,
    progress: &ProgressBar,
) -> Result<Comparison> {
    let mut stock = Side::warmed_up(stage, scenario, stage.start(stage.baseline, "")?).await?;
    let mut other =
        Side::warmed_up(stage, scenario, stage.start(contender, &stage.extra_flags)?).await?;
    let mut pairs = Vec::new();
    for round in 0..count {
        pairs.push(match round % 2 {
            0 => Pair {
                baseline: stock.sample().await?,
                contender: other.sample().await?,
            },
            _ => Pair {
                contender: other.sample().await?,
                baseline: stock.sample().await?,
            },
        });
        progress.inc(1);
    }
    Ok(Comparison {
        scenario: name(&scenario),
        unit: scenario.unit(),
        contender: name(&contender),
        ready: other.server.process.ready_line().into(),
        pairs,
    })
}
