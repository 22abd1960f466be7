//! The method: many short pairs of runs in alternating order, with both servers kept running.

use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::ProgressBar;
use quinn::Connection;
use serde::Serialize;
use tokio::time::{sleep, timeout};

use crate::{
    client,
    contender::{Contender, Entrant, Stage},
    meter::{self, Sample},
    name,
    scenario::Scenario,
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
    connections: Vec<Connection>,
    server: Entrant,
}

impl Side {
    /// The clock starts only when every connection is up, and has found its MTU and window.
    async fn warmed_up(stage: &Stage, scenario: Scenario, contender: Contender) -> Result<Self> {
        let server = stage.start(contender)?;
        let connections =
            client::connect(&server.lab.client, &stage.identity, scenario.connections()).await?;
        let side = Self {
            scenario,
            connections,
            server,
        };
        side.sample().await?;
        Ok(side)
    }

    async fn sample(&self) -> Result<Sample> {
        sleep(PAUSE).await;
        let run = meter::measure(&self.server, self.scenario.run(&self.connections));
        timeout(RUN_PATIENCE, run)
            .await
            .context("a run does not end")?
    }
}

pub(crate) async fn compare(
    stage: &Stage,
    scenario: Scenario,
    contender: Contender,
    count: u16,
    progress: &ProgressBar,
) -> Result<Comparison> {
    let stock = Side::warmed_up(stage, scenario, Contender::Quinn).await?;
    let other = Side::warmed_up(stage, scenario, contender).await?;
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
