//! What a scenario is made of: cases, each with a set-up and the loads that run on it.

use std::time::Duration;

use quicpath_app::load::{Pace, Until};
use serde::{Deserialize, Serialize};

use crate::{contender::Contender, setup::Setup};

/// The default. A run of this length has exactly one renewal.
pub(crate) const LEASE: Duration = Duration::from_secs(4);

/// Servers and connections that stay up while several loads run.
#[derive(Debug, Clone)]
pub(crate) struct Case {
    pub(crate) setup: Setup,
    pub(crate) baseline: Contender,
    pub(crate) contenders: Vec<Contender>,
    pub(crate) steps: Vec<Step>,
    /// No further pairs of one step start after this, once it has its fewest.
    pub(crate) budget: Duration,
}

#[derive(Debug, Clone)]
pub(crate) struct Step {
    pub(crate) label: Label,
    pub(crate) probe: Probe,
    pub(crate) fewest_pairs: u16,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Label {
    pub(crate) text: String,
    /// In a sweep: the curve that this is a point of, and where.
    pub(crate) point: Option<(String, f64)>,
}

/// Only comparisons are paired. The others count things that the machine's speed leaves alone, or
/// divide up a contender's own time.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Probe {
    Compare(Load),
    Profile(Load),
    /// Resident memory with this many connections.
    Memory(usize),
    /// Where the load's packets go, before and after every client changes its port.
    Migration(Load),
    /// How many of the load's packets take AF_XDP.
    Shares(Load),
    XdpProgram,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Load {
    pub(crate) upload: u64,
    pub(crate) download: u64,
    pub(crate) pace: Pace,
    pub(crate) until: Until,
    pub(crate) handshake: Handshake,
}

/// Whether each request has a new connection. One that moves no bytes is then only the handshake.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Handshake {
    None,
    Full,
    Resumed,
    /// The requests use open connections, while other clients connect without a pause.
    Beside,
}

impl Step {
    pub(crate) fn load(&self) -> Option<Load> {
        match self.probe {
            Probe::Compare(load)
            | Probe::Profile(load)
            | Probe::Migration(load)
            | Probe::Shares(load) => Some(load),
            Probe::Memory(_) | Probe::XdpProgram => None,
        }
    }
}

impl Load {
    /// The same kind of load, with requests that move at most this much in all.
    pub(crate) fn within(self, bytes: u64) -> Self {
        let each = match self.pace {
            Pace::Closed(outstanding) => bytes / outstanding as u64,
            Pace::Open(_) => bytes,
        };
        Self {
            upload: self.upload.min(each),
            download: self.download.min(each),
            ..self
        }
    }
}

impl Case {
    /// Enough to show that it still runs.
    pub(crate) fn shrink(&mut self) {
        const MOST_CONNECTIONS: usize = 16;
        self.setup.connections = self.setup.connections.min(MOST_CONNECTIONS);
        self.setup.sockets = self.setup.sockets.min(MOST_CONNECTIONS);
        for step in &mut self.steps {
            match &mut step.probe {
                Probe::Compare(load)
                | Probe::Profile(load)
                | Probe::Migration(load)
                | Probe::Shares(load) => {
                    if let Pace::Closed(outstanding) = &mut load.pace {
                        *outstanding = MOST_CONNECTIONS.min(*outstanding);
                    }
                    load.until = Until::Requests(MOST_CONNECTIONS);
                    let most = 20_000;
                    (load.upload, load.download) = (load.upload.min(most), load.download.min(most));
                }
                Probe::Memory(connections) => *connections /= 100,
                Probe::XdpProgram => {}
            }
        }
        self.budget = Duration::ZERO;
    }
}
