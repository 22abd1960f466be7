//! From the command line to the cases that run, and through them.

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use indicatif::ProgressBar;
use quicpath_lab::Profile;

use crate::{
    case::{Case, Probe},
    catalog,
    contender::Contender,
    observe,
    pairs::{self, Rounds},
    results::{Observation, Section},
    scenario::Scenario,
    server::Request,
    setup::Path,
    side::Side,
    testbed::Testbed,
};

const BASELINE_PORT: u16 = 4433;
const CONTENDER_PORT: u16 = 4434;

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// What to measure [default: download upload rpc echo fan-out latency handshakes]
    #[arg(hide_possible_values = true)]
    scenarios: Vec<Scenario>,

    /// Whom to compare with the baseline, separated by commas [default: the scenario's own]
    #[arg(
        long,
        value_delimiter = ',',
        value_name = "NAMES",
        hide_possible_values = true
    )]
    contenders: Vec<Contender>,

    /// Whom the ratios are to [default: the scenario's own]
    #[arg(long, value_name = "NAME", hide_possible_values = true)]
    baseline: Option<Contender>,

    /// Run only the rows of the report that end in this text, such as "9 B × 64"
    #[arg(long, value_name = "TEXT")]
    row: Option<String>,

    /// Leave out the servers that have to be installed first
    #[arg(long)]
    no_peers: bool,

    /// The lab's link [default: the scenario's own]
    #[arg(long, value_parser = ["wire", "hosts", "veth"])]
    profile: Option<String>,

    /// How many pairs of runs each comparison has [default: 2 to 30, as time allows]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    pairs: Option<u16>,

    /// Run each scenario for a moment on unoptimised builds, only to see that it works
    #[arg(long)]
    pub(crate) smoke: bool,
}

/// One scenario on one kind of link.
pub(crate) struct Job {
    pub(crate) scenario: Scenario,
    pub(crate) cases: Vec<Case>,
    profile: Profile,
    pairs: Option<u16>,
    gaps: Vec<String>,
}

impl Flags {
    pub(crate) fn jobs(&self, testbed: &Testbed, cores: usize) -> Result<Vec<Job>> {
        let scenarios = match &self.scenarios[..] {
            [] => &Scenario::DEFAULT,
            named if named.contains(&Scenario::All) => Scenario::value_variants(),
            named => named,
        };
        let mut jobs = Vec::new();
        for &scenario in scenarios {
            let profiles = match self.profile.as_deref() {
                Some("hosts") => &[Profile::Hosts],
                Some("veth") => &[Profile::Veth],
                None if testbed.remote.is_none() && !self.smoke => scenario.profiles(),
                _ => &[Profile::Wire],
            };
            jobs.extend(
                profiles
                    .iter()
                    .map(|&profile| self.job(scenario, profile, testbed, cores)),
            );
        }
        jobs.retain(|job| !(job.cases.is_empty() && job.gaps.is_empty()));
        ensure!(
            !jobs.is_empty(),
            "these scenarios have no such row, or none that these contenders can take part in; see --list"
        );
        Ok(jobs)
    }

    fn job(&self, scenario: Scenario, profile: Profile, testbed: &Testbed, cores: usize) -> Job {
        let (mut cases, mut gaps) = (catalog::cases(scenario, cores), Vec::new());
        if let Some(row) = &self.row {
            for case in &mut cases {
                case.steps.retain(|step| step.label.text.ends_with(row));
            }
            cases.retain(|case| !case.steps.is_empty());
        }
        if self.smoke {
            // One case of each kind is enough.
            cases.dedup_by_key(|case| {
                (
                    case.setup.workers,
                    std::mem::discriminant(&case.steps[0].probe),
                )
            });
            for case in &mut cases {
                case.shrink();
            }
        }
        for case in &mut cases {
            case.baseline = self.baseline.unwrap_or(case.baseline);
            if !self.contenders.is_empty() {
                let own = std::mem::replace(&mut case.contenders, self.contenders.clone());
                // These look inside quicpath.
                let is_closed = matches!(
                    case.steps[0].probe,
                    Probe::Migration(_) | Probe::Shares(_) | Probe::XdpProgram
                );
                case.contenders
                    .retain(|it| own.contains(it) || !(is_closed || it.has_own_load()));
            }
            let (setup, is_remote) = (case.setup, testbed.remote.is_some());
            let hook_is_taken = is_remote && case.baseline.attaches_xdp();
            case.contenders.retain(|contender| {
                let gap = if setup.path == Path::Bottleneck && is_remote {
                    "its router is in the lab"
                } else if setup.path == Path::Scattered && is_remote {
                    "its clients' addresses are in the lab"
                } else if contender.is_flooded() && is_remote {
                    "its flood comes from the lab"
                } else if contender.attaches_xdp() && hook_is_taken {
                    "the baseline has the interface's one XDP hook"
                } else if contender.has_xdp_client() && testbed.client_iface.is_none() {
                    "it needs --client-iface"
                } else {
                    return contender.speaks(setup.protocol)
                        && !(self.no_peers && contender.peer().is_some());
                };
                gaps.push(format!("{contender} did not run: {gap}"));
                false
            });
        }
        cases.retain(|case| {
            !case.contenders.is_empty() && case.baseline.speaks(case.setup.protocol)
        });
        Job {
            scenario,
            cases,
            profile,
            pairs: self.pairs.or(self.smoke.then_some(1)),
            gaps: crate::results::distinct(gaps),
        }
    }
}

impl Job {
    /// The progress bar's unit is one step of one contender.
    pub(crate) fn length(&self) -> u64 {
        self.cases
            .iter()
            .map(|case| (case.steps.len() * case.contenders.len()) as u64)
            .sum()
    }

    /// A contender that fails leaves a gap and raises `failures`. The others go on.
    pub(crate) fn run(
        &self,
        testbed: &Testbed,
        progress: &ProgressBar,
        failures: &mut usize,
    ) -> Result<Section> {
        let mut section = Section {
            scenario: self.scenario,
            link: testbed
                .remote
                .as_ref()
                .map_or(self.profile.to_string(), |_| "remote".into()),
            comparisons: Vec::new(),
            observations: Vec::new(),
            gaps: self.gaps.clone(),
        };
        for case in &self.cases {
            let is_paired = matches!(case.steps[0].probe, Probe::Compare(_));
            for group in case.contenders.chunks(if is_paired {
                testbed.contenders_at_once()
            } else {
                1
            }) {
                let names: Vec<String> = group.iter().map(Contender::to_string).collect();
                progress.set_message(format!(
                    "{} ({}): {}",
                    self.scenario,
                    section.link,
                    names.join(", ")
                ));
                let runtime = testbed.client_runtime(case.setup.workers)?;
                let result = if is_paired {
                    runtime.block_on(self.compare(testbed, case, group, &mut section, progress))
                } else {
                    runtime.block_on(self.observe(testbed, case, group[0], &mut section, progress))
                };
                if let Err(error) = result {
                    let what = progress.message();
                    progress.suspend(|| eprintln!("{what} failed: {error:#}"));
                    section
                        .gaps
                        .push(format!("{} failed: {error:#}", names.join(" and ")));
                    *failures += 1;
                }
            }
        }
        Ok(section)
    }

    async fn compare(
        &self,
        testbed: &Testbed,
        case: &Case,
        group: &[Contender],
        section: &mut Section,
        progress: &ProgressBar,
    ) -> Result<()> {
        let mut baseline = self
            .start(testbed, case, case.baseline, BASELINE_PORT)
            .await?;
        let mut sides = Vec::new();
        for &contender in group {
            sides.push(self.start(testbed, case, contender, CONTENDER_PORT).await?);
        }
        for step in &case.steps {
            let (budget, fewest) = (case.budget, step.fewest_pairs);
            let rounds = self
                .pairs
                .map_or(Rounds::Within { budget, fewest }, Rounds::Exactly);
            let load = step.load().context("this step has no load")?;
            section.comparisons.extend(
                pairs::compare(&mut baseline, &mut sides, &step.label, load, rounds).await?,
            );
            progress.inc(group.len() as u64);
        }
        Ok(())
    }

    async fn observe(
        &self,
        testbed: &Testbed,
        case: &Case,
        contender: Contender,
        section: &mut Section,
        progress: &ProgressBar,
    ) -> Result<()> {
        let (mut side, mut idle) = (
            self.start(testbed, case, contender, CONTENDER_PORT).await?,
            None,
        );
        for step in &case.steps {
            let readings = match step.probe {
                Probe::Profile(load) => observe::profile(&mut side, load, case.budget).await?,
                Probe::Memory(connections) => {
                    observe::memory(&mut side, connections, &mut idle).await?
                }
                Probe::Migration(load) => observe::migration(&mut side, load).await?,
                Probe::Shares(load) => observe::shares(&mut side, load).await?,
                Probe::XdpProgram => side.server.ask(&Request::XdpCost(testbed.address))?,
                Probe::Compare(_) => anyhow::bail!("a comparison needs a baseline"),
            };
            section.observations.push(Observation {
                label: step.label.clone(),
                contender,
                ready: side.ready.clone(),
                readings,
            });
            progress.inc(1);
        }
        Ok(())
    }

    async fn start(
        &self,
        testbed: &Testbed,
        case: &Case,
        contender: Contender,
        port: u16,
    ) -> Result<Side> {
        Side::start(testbed, self.profile, case, contender, port)
            .await
            .with_context(|| contender)
    }
}
