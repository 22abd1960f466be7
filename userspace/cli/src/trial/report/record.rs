//! All that a trial has seen.

use std::time::Duration;

use serde::Serialize;

use crate::trial::{
    client::Load,
    control::{Arrivals, Offer, Side},
    mode::Mode,
};

pub(in crate::trial) struct Record {
    pub(in crate::trial) setting: Setting,
    pub(in crate::trial) offer: Offer,
    pub(in crate::trial) pairs: usize,
    pub(in crate::trial) run_time: Duration,
    pub(in crate::trial) host_packet_len: u32,
    /// How many cores of the server's machine were busy while no load ran.
    pub(in crate::trial) background_cores: f64,
    pub(in crate::trial) modes: Vec<(Mode, Outcome)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(in crate::trial) enum Setting {
    TwoHosts,
    /// The operator ran both sides on one kernel, as in two containers.
    OneMachine,
    Lab,
    Loopback,
}

/// What became of one mode.
pub(in crate::trial) enum Outcome {
    Measured {
        runs: Vec<Runs>,
        arrivals: Arrivals,
    },
    Failed(String),
    /// The trial could not go on, which may or may not be the mode's doing.
    BrokeOff(String),
    NotTried(String),
}

/// The samples of one load. Those with the same index are a pair.
#[derive(Clone)]
pub(in crate::trial) struct Runs {
    pub(super) load: Load,
    pub(super) stock: Vec<Sample>,
    pub(super) mode: Vec<Sample>,
}

/// One run. Times are in seconds.
#[derive(Debug, Clone, Copy)]
pub(in crate::trial) struct Sample {
    /// Bytes for a bulk load, and otherwise requests.
    pub(in crate::trial) work: f64,
    pub(in crate::trial) seconds: f64,
    pub(in crate::trial) server_cpu: f64,
    pub(in crate::trial) machine_cpu: f64,
    /// The share of the time in which the busiest worker ran.
    pub(in crate::trial) server_busy: f64,
    /// The share of the client's cores that the load could use.
    pub(in crate::trial) client_busy: f64,
    pub(in crate::trial) p50: f64,
    pub(in crate::trial) p99: f64,
}

impl Record {
    /// Whether other work left the servers less than half of the cores that they were to have.
    pub(super) fn was_crowded(&self) -> bool {
        let host = &self.offer.host;
        f64::from(host.cores) - self.background_cores < f64::from(host.workers) / 2.0
    }
}

impl Runs {
    pub(in crate::trial) fn new(load: Load) -> Self {
        Self {
            load,
            stock: Vec::new(),
            mode: Vec::new(),
        }
    }

    pub(in crate::trial) fn push(&mut self, side: Side, sample: Sample) {
        match side {
            Side::Stock => self.stock.push(sample),
            Side::Mode => self.mode.push(sample),
        }
    }

    /// For each pair, the mode's figure divided by stock quinn's.
    pub(super) fn ratios(&self, figure: fn(&Sample) -> f64) -> impl Iterator<Item = f64> {
        (self.mode.iter().zip(&self.stock)).map(move |(mode, stock)| figure(mode) / figure(stock))
    }
}

impl Sample {
    pub(super) fn per_server_cpu_second(&self) -> f64 {
        self.work / self.server_cpu
    }

    pub(super) fn per_machine_cpu_second(&self) -> f64 {
        self.work / self.machine_cpu
    }

    pub(super) fn per_second(&self) -> f64 {
        self.work / self.seconds
    }
}
