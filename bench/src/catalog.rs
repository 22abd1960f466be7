//! Reads `catalog.toml`, which has the contenders and the scenarios.

use std::{collections::BTreeMap, sync::LazyLock, time::Duration};

use anyhow::{Context, Result, ensure};
use quicpath_app::measure::{
    load::{Pace, Until},
    pairs::Metric,
};
use serde::{Deserialize, Serialize};
use toml::Table;

/// Stands for the server's interface in a contender's command.
pub(crate) const IFACE: &str = "IFACE";
/// With a shared socket, replies to several connections can merge into one train.
const MOST_SOCKETS: usize = 256;

pub(crate) static CATALOG: LazyLock<Catalog> = LazyLock::new(|| {
    toml::from_str(include_str!("catalog.toml")).unwrap_or_else(|error| panic!("{error}"))
});

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Catalog {
    pub(crate) contenders: Vec<Contender>,
    pub(crate) scenarios: Vec<Scenario>,
    groups: BTreeMap<String, String>,
    defaults: Table,
    presets: BTreeMap<String, Table>,
}

#[derive(PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Contender {
    pub(crate) name: String,
    pub(crate) about: String,
    pub(crate) run: String,
    pub(crate) twist: Option<Twist>,
    /// Whether `baseline --echo` takes its flags.
    #[serde(default)]
    udp_echo: bool,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Twist {
    XdpClient,
    Tcp,
    Files,
    Crowd,
    Flood,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Scenario {
    pub(crate) name: String,
    pub(crate) about: String,
    #[serde(default)]
    pub(crate) is_default: bool,
    /// Only `wire`, if none is named.
    #[serde(default)]
    pub(crate) labs: Vec<String>,
    /// The first is the one that is plotted, unless this is a sweep.
    #[serde(default)]
    pub(crate) metrics: Vec<Metric>,
    /// What a sweep varies.
    #[serde(default)]
    pub(crate) axis: String,
    #[serde(default)]
    all: Table,
    rows: Vec<Table>,
}

#[derive(Deserialize)]
struct Row {
    name: String,
    /// In a sweep: the curve that this is a point of, and where.
    curve: String,
    x: Option<f64>,
    baseline: String,
    /// Contenders and groups, with spaces between them.
    contenders: String,
    probe: Probe,
    /// The fewest.
    pairs: Option<u16>,
    /// In seconds.
    budget: u64,
    /// Neighbouring rows with the same set-up share their servers and connections, unless this is set.
    restart: bool,
    /// Sets `workers` by the machine. `name` may then have WORKERS and CORES in it.
    cores: Option<Cores>,
    #[serde(flatten)]
    setup: Setup,
    #[serde(flatten)]
    load: Load,
    #[serde(flatten)]
    unknown: Table,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Cores {
    /// A sweep over 1, 2, 4 and so on, up to all.
    Doubling,
    All,
}

/// Servers and connections that stay up while several loads run.
pub(crate) struct Case {
    pub(crate) setup: Setup,
    pub(crate) probe: Probe,
    pub(crate) baseline: &'static Contender,
    pub(crate) contenders: Vec<&'static Contender>,
    pub(crate) steps: Vec<Step>,
}

pub(crate) struct Step {
    pub(crate) label: Label,
    pub(crate) load: Load,
    pub(crate) fewest_pairs: usize,
    /// No further pairs start after this, once it has its fewest.
    pub(crate) budget: Duration,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Label {
    pub(crate) text: String,
    /// In a sweep: the curve that this is a point of, and where.
    pub(crate) point: Option<(String, f64)>,
}

/// Only comparisons are paired. The others count things that the machine's speed leaves alone, or
/// divide up a contender's own time.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Probe {
    Compare,
    Profile,
    /// Runs the server under callgrind.
    Counts,
    /// Resident memory, when each of the load's requests has had a connection that is still open.
    Memory,
    /// Where the load's packets go, before and after every client changes its port.
    Migration,
    /// How many of the load's packets take AF_XDP.
    Shares,
    XdpProgram,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Setup {
    pub(crate) protocol: Protocol,
    /// Opened before the clock starts.
    pub(crate) connections: usize,
    /// The client's. In the catalog, zero stands for one for each connection, up to 256.
    pub(crate) sockets: usize,
    /// The server's, each with a core and a queue. A row with more than the machine has is left out.
    pub(crate) workers: usize,
    pub(crate) path: Path,
    pub(crate) counts_syscalls: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Protocol {
    Perf,
    /// GETs of files that are named for their size.
    Http,
    /// DATAGRAM frames, which come back to their sender.
    Echo,
    /// DATAGRAM frames, which go to every other connection.
    FanOut,
    /// Datagrams without QUIC.
    UdpEcho,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Path {
    Direct,
    /// Each connection comes from an address of its own, and so is a flow of its own.
    Scattered,
    /// Through a router with a slow link and a shallow queue.
    Bottleneck,
    /// Through a long, slow link that loses this share of the datagrams.
    Lossy(f64),
}

#[derive(Clone, Copy, Deserialize)]
pub(crate) struct Load {
    /// The bytes of each request.
    pub(crate) upload: u64,
    pub(crate) download: u64,
    /// In a closed loop.
    outstanding: usize,
    /// An open loop instead, with this many requests a second.
    rate: Option<u32>,
    /// For how long requests start. The default is less than the machine needs to change its speed.
    pub(crate) millis: u64,
    /// This many requests instead.
    pub(crate) requests: Option<usize>,
    pub(crate) handshake: Handshake,
    /// How often a request on a new connection is made there, one after another.
    pub(crate) repeats: u64,
}

/// Whether each request has a new connection. One that moves no bytes is then only the handshake.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Handshake {
    None,
    Full,
    Resumed,
    /// The requests use open connections, while other clients connect without a pause.
    Beside,
}

pub(crate) fn contender(name: &str) -> Result<&'static Contender> {
    let found = CATALOG.contenders.iter().find(|it| it.name == name);
    found.with_context(|| format!("there is no contender {name:?}; see --list"))
}

pub(crate) fn scenario(name: &str) -> Result<&'static Scenario> {
    let found = CATALOG.scenarios.iter().find(|it| it.name == name);
    found.with_context(|| format!("there is no scenario {name:?}; see --list"))
}

impl Scenario {
    /// `cores` is how many the server's host has.
    pub(crate) fn cases(&self, cores: usize) -> Result<Vec<Case>> {
        let mut cases: Vec<Case> = Vec::new();
        for own in &self.rows {
            let mut table = CATALOG.defaults.clone();
            apply(&self.all, &mut table)?;
            apply(own, &mut table)?;
            let row: Row = table.try_into()?;
            ensure!(row.unknown.is_empty(), "no such keys: {:?}", row.unknown);
            for workers in row.workers(cores) {
                let case = row.case(workers, cores)?;
                match cases.last_mut() {
                    Some(last) if !row.restart && last.has_servers_of(&case) => {
                        last.steps.extend(case.steps)
                    }
                    _ => cases.push(case),
                }
            }
        }
        Ok(cases)
    }
}

/// The presets that `changes` is like come first, and then its own keys.
fn apply(changes: &Table, table: &mut Table) -> Result<()> {
    let mut own = changes.clone();
    if let Some(like) = own.remove("like") {
        for name in like.try_into::<String>()?.split(' ') {
            let preset = CATALOG.presets.get(name);
            apply(preset.with_context(|| format!("no preset {name}"))?, table)?;
        }
    }
    table.extend(own);
    Ok(())
}

impl Row {
    fn workers(&self, cores: usize) -> Vec<usize> {
        let is_wanted = |&workers: &usize| match self.cores {
            None => workers == self.setup.workers,
            Some(Cores::Doubling) => workers.is_power_of_two() || workers == cores,
            Some(Cores::All) => workers == cores,
        };
        (1..=cores).filter(is_wanted).collect()
    }

    fn case(&self, workers: usize, cores: usize) -> Result<Case> {
        let mut setup = self.setup;
        setup.workers = workers;
        if setup.sockets == 0 {
            setup.sockets = setup.connections.clamp(1, MOST_SOCKETS);
        }
        let text = format!("{} {}", self.curve, self.name)
            .replace("WORKERS", &workers.to_string())
            .replace("CORES", &cores.to_string());
        let x = (self.cores == Some(Cores::Doubling)).then_some(workers as f64);
        // Runs of a gigabyte take seconds, and get one pair in each order.
        let is_long = self.load.download * self.load.outstanding as u64 >= 1_000_000_000;
        let step = Step {
            label: Label {
                text: text.trim().into(),
                point: x.or(self.x).map(|x| (self.curve.clone(), x)),
            },
            load: self.load,
            fewest_pairs: self.pairs.unwrap_or(if is_long { 2 } else { 3 }).into(),
            budget: Duration::from_secs(self.budget),
        };
        let members = |name| CATALOG.groups.get(name).map_or(name, String::as_str);
        let names = (self.contenders.split(' ')).flat_map(|name| members(name).split(' '));
        Ok(Case {
            setup,
            probe: self.probe,
            baseline: contender(&self.baseline)?,
            contenders: names.map(contender).collect::<Result<_>>()?,
            steps: vec![step],
        })
    }
}

impl Case {
    fn has_servers_of(&self, other: &Self) -> bool {
        (self.setup, self.probe, self.baseline) == (other.setup, other.probe, other.baseline)
            && self.contenders == other.contenders
    }

    /// Enough to show that it still runs.
    pub(crate) fn shrink(&mut self) {
        const FEW: usize = 16;
        const MOST_BYTES: u64 = 20_000;
        self.setup.connections = self.setup.connections.min(FEW);
        self.setup.sockets = self.setup.sockets.min(FEW);
        for Step { load, budget, .. } in &mut self.steps {
            load.requests = match self.probe {
                Probe::Memory => load.requests.map(|count| count / 100),
                _ => Some(FEW),
            };
            load.outstanding = load.outstanding.min(FEW);
            load.upload = load.upload.min(MOST_BYTES);
            load.download = load.download.min(MOST_BYTES);
            *budget = Duration::ZERO;
        }
    }
}

impl Load {
    pub(crate) fn pace(self) -> Pace {
        let open = |rate| Pace::Open(Duration::from_secs(1) / rate);
        self.rate.map_or(Pace::Closed(self.outstanding), open)
    }

    pub(crate) fn until(self) -> Until {
        let time = Until::Time(Duration::from_millis(self.millis));
        self.requests.map_or(time, Until::Requests)
    }

    /// The same kind of load, whose outstanding requests move at most 20 MB.
    pub(crate) fn for_warming_up(self) -> Self {
        let each = 20_000_000 / self.outstanding as u64;
        Self {
            upload: self.upload.min(each),
            download: self.download.min(each),
            ..self
        }
    }
}

impl Protocol {
    pub(crate) fn has_datagram_frames(self) -> bool {
        matches!(self, Self::Echo | Self::FanOut)
    }
}

impl Contender {
    pub(crate) fn program(&self) -> &str {
        self.run.split(' ').next().unwrap_or_default()
    }

    /// Whether it is on another QUIC stack.
    pub(crate) fn is_peer(&self) -> bool {
        !["baseline", "quicpath"]
            .iter()
            .any(|ours| self.run.starts_with(ours))
    }

    /// Whether this build of quicpath is at either end.
    pub(crate) fn is_quicpath(&self) -> bool {
        match self.program() {
            "baseline" => {
                let uses_library = ["--backend", "one-call"]
                    .iter()
                    .any(|it| self.run.contains(it));
                uses_library || self.has(Twist::XdpClient)
            }
            program => program == "quicpath",
        }
    }

    pub(crate) fn has(&self, twist: Twist) -> bool {
        self.twist == Some(twist)
    }

    /// The one call finds its interface itself.
    pub(crate) fn attaches_xdp(&self) -> bool {
        self.run.contains(IFACE) || self.run.contains("--backend xdp")
    }

    /// It differs from another in what it is asked, and so fits only the scenario made for it.
    pub(crate) fn has_own_load(&self) -> bool {
        matches!(self.twist, Some(Twist::Files | Twist::Crowd | Twist::Flood))
    }

    pub(crate) fn adapt(&self, mut setup: Setup) -> Setup {
        match self.twist {
            Some(Twist::Files) => setup.protocol = Protocol::Http,
            Some(Twist::Crowd) => setup.connections *= 10,
            _ => {}
        }
        setup
    }

    pub(crate) fn speaks(&self, protocol: Protocol) -> bool {
        let is_nginx = self.program() == "nginx";
        match protocol {
            Protocol::Perf | Protocol::Echo | Protocol::FanOut => !is_nginx,
            Protocol::Http => is_nginx || !(self.is_peer() || self.run.contains("--ordinary")),
            Protocol::UdpEcho => self.udp_echo,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_reads_and_its_servers_speak_its_protocol() {
        for scenario in &CATALOG.scenarios {
            let cases = scenario.cases(2).expect(&scenario.name);
            assert!(!cases.is_empty(), "{}", scenario.name);
            for case in cases {
                let mut all = case.contenders.iter().chain([&case.baseline]);
                assert!(all.all(|it| it.speaks(case.setup.protocol)));
                assert!(case.probe != Probe::Compare || !scenario.metrics.is_empty());
            }
        }
    }

    #[test]
    fn the_one_call_is_warmed_up_and_judged_as_quicpath() {
        for (name, attaches_xdp, is_quicpath) in [
            ("one-call", true, true),
            ("noq-one-call", true, true),
            ("one-call-udp", false, true),
            ("ordinary", false, false),
            ("noq", false, false),
        ] {
            let it = contender(name).unwrap();
            let found = (it.attaches_xdp(), it.is_quicpath());
            assert_eq!(found, (attaches_xdp, is_quicpath), "{name}");
        }
    }

    #[test]
    fn rows_share_servers_and_follow_the_machines_cores() {
        let labels = |name, cores| {
            let texts = |case: Case| Vec::from_iter(case.steps.into_iter().map(|it| it.label.text));
            let cases = scenario(name).unwrap().cases(cores).unwrap();
            Vec::from_iter(cases.into_iter().map(|case| texts(case).join("; ")))
        };
        assert_eq!(labels("handshakes", 2), ["full; resumed; 144 at once"]);
        assert_eq!(labels("matrix", 2), ["download", "upload", "rpc"]);
        let sweep = ["1 of 3 cores", "2 of 3 cores", "3 of 3 cores", "3 workers"];
        assert_eq!(labels("scaling", 3), sweep);
        assert_eq!(
            [1, 2].map(|cores| labels("adoption", cores).len()),
            [13, 20]
        );
    }
}
