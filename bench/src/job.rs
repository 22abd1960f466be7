//! From the command line to the cases that run, and through them.

use std::{iter, mem, time::Instant};

use anyhow::{Context, Result, ensure};
use clap::builder::PossibleValuesParser;
use indicatif::ProgressBar;
use quicpath_app::measure::pairs::{Pairs, order};
use quicpath_lab::Profile;

use crate::{
    catalog::{self, CATALOG, Case, Contender, Path, Probe, Scenario, Step, Twist},
    probes,
    results::{Comparison, Observation, Section, distinct},
    side::Side,
    testbed::Testbed,
};

pub(crate) const ALL: &str = "all";
const BASELINE_PORT: u16 = 4433;
const CONTENDER_PORT: u16 = 4434;
const MOST_PAIRS: usize = 30;

#[derive(clap::Args)]
pub(crate) struct Choice {
    /// What to measure [default: download upload rpc rpc-1000 echo fan-out latency handshakes]
    #[arg(hide_possible_values = true, value_parser = PossibleValuesParser::new(CATALOG.scenarios.iter().map(|it| &*it.name).chain([ALL])))]
    scenarios: Vec<String>,

    /// Whom to compare with the baseline, separated by commas [default: the scenario's own]
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = catalog::contender)]
    contenders: Vec<&'static Contender>,

    /// Whom the ratios are to [default: the scenario's own]
    #[arg(long, value_name = "NAME", value_parser = catalog::contender)]
    baseline: Option<&'static Contender>,

    /// Run only the rows of the report that end in this text, such as "9 B × 64"
    #[arg(long, value_name = "TEXT")]
    row: Option<String>,

    /// Leave out the other QUIC stacks, which take ten minutes or more to build
    #[arg(long)]
    no_peers: bool,

    /// The lab's link [default: the scenario's own]
    ///
    /// In `wire`, MTU-sized frames cross as on a cable, and the sender's core also runs the
    /// receiver's network stack. In `hosts`, each side receives in a kernel thread and pays for it;
    /// that needs Linux 6.8 and the machine's own PID namespace. In `veth`, batches of 64 KB cross whole.
    #[arg(long, value_parser = ["wire", "hosts", "veth"])]
    profile: Option<String>,

    /// How many pairs of runs each comparison has [default: 2 to 30, as time allows]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    pairs: Option<u16>,

    /// How often each comparison starts its servers afresh; the pairs of all starts are pooled
    ///
    /// A server with several threads can keep a good or a bad place on the cores for seconds.
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u16).range(1..))]
    starts: u16,

    /// Run each scenario for a moment on unoptimised builds, only to see that it works
    #[arg(long)]
    pub(crate) smoke: bool,
}

/// One scenario on one kind of link.
pub(crate) struct Job<'a> {
    pub(crate) scenario: &'static Scenario,
    pub(crate) cases: Vec<Case>,
    testbed: &'a Testbed,
    profile: Profile,
    pairs: Option<usize>,
    starts: usize,
    gaps: Vec<String>,
}

impl Choice {
    /// `cores` is how many the server's host has.
    pub(crate) fn jobs<'a>(&self, testbed: &'a Testbed, cores: usize) -> Result<Vec<Job<'a>>> {
        let is_chosen = |scenario: &&Scenario| match &self.scenarios[..] {
            [] => scenario.is_default,
            names => names.iter().any(|it| it == ALL || *it == scenario.name),
        };
        ensure!(
            self.starts == 1 || self.pairs.is_some_and(|it| it % 2 == 0),
            "--starts needs an even --pairs, so that every start and both orders weigh the same"
        );
        let mut jobs = Vec::new();
        for scenario in CATALOG.scenarios.iter().filter(is_chosen) {
            for profile in self.profiles(scenario, testbed) {
                let (mut cases, mut gaps) = (self.rows(scenario.cases(cores)?), Vec::new());
                cases.retain_mut(|case| self.cast(case, testbed, &mut gaps));
                jobs.push(Job {
                    scenario,
                    cases,
                    testbed,
                    profile,
                    pairs: self.pairs.map(usize::from).or(self.smoke.then_some(1)),
                    starts: self.starts.into(),
                    gaps: distinct(gaps),
                });
            }
        }
        jobs.retain(|job| !(job.cases.is_empty() && job.gaps.is_empty()));
        ensure!(
            !jobs.is_empty(),
            "these scenarios have no such row, or none that these contenders can take part in; see --list"
        );
        Ok(jobs)
    }

    fn profiles(&self, scenario: &Scenario, testbed: &Testbed) -> Vec<Profile> {
        let names = match self.profile {
            None if testbed.remote.is_none() && !self.smoke => &scenario.labs,
            _ => self.profile.as_slice(),
        };
        let is_named = |profile: &Profile| match names {
            [] => *profile == Profile::Wire,
            _ => names.contains(&profile.to_string()),
        };
        let all = [Profile::Wire, Profile::Hosts, Profile::Veth];
        all.into_iter().filter(is_named).collect()
    }

    fn rows(&self, mut cases: Vec<Case>) -> Vec<Case> {
        let ending = self.row.as_deref().unwrap_or_default();
        cases.retain_mut(|case| {
            case.steps.retain(|step| step.label.text.ends_with(ending));
            !case.steps.is_empty()
        });
        if self.smoke {
            // One case of each kind is enough.
            cases.dedup_by_key(|case| (case.setup.workers, case.probe));
            for case in &mut cases {
                case.shrink();
            }
        }
        cases
    }

    /// Settles who takes part, and returns whether anybody does.
    fn cast(&self, case: &mut Case, testbed: &Testbed, gaps: &mut Vec<String>) -> bool {
        case.baseline = self.baseline.unwrap_or(case.baseline);
        if !self.contenders.is_empty() {
            let own = mem::replace(&mut case.contenders, self.contenders.clone());
            // The other probes look inside quicpath.
            let is_open = !matches!(
                case.probe,
                Probe::Migration | Probe::Shares | Probe::XdpProgram
            );
            (case.contenders).retain(|it| own.contains(it) || (is_open && !it.has_own_load()));
        }
        let (setup, is_remote) = (case.setup, testbed.remote.is_some());
        case.contenders.retain(|contender| {
            let gap = if setup.path == Path::Bottleneck && is_remote {
                "its router is in the lab"
            } else if setup.path == Path::Scattered && is_remote {
                "its clients' addresses are in the lab"
            } else if contender.has(Twist::Flood) && is_remote {
                "its flood comes from the lab"
            } else if contender.attaches_xdp() && case.baseline.attaches_xdp() && is_remote {
                "the baseline has the interface's one XDP hook"
            } else if contender.has(Twist::XdpClient) && testbed.client_iface().is_none() {
                "it needs --client-iface"
            } else {
                return contender.speaks(setup.protocol) && !(self.no_peers && contender.is_peer());
            };
            gaps.push(format!("{} did not run: {gap}", contender.name));
            false
        });
        !case.contenders.is_empty() && case.baseline.speaks(setup.protocol)
    }
}

impl Job<'_> {
    /// The progress bar's unit is one step of one contender.
    pub(crate) fn length(&self) -> u64 {
        let of_one = |case: &Case| (case.steps.len() * case.contenders.len()) as u64;
        self.each_start().map(of_one).sum()
    }

    /// Every case has its first start before any has its second, so that a slow minute hits them all.
    fn each_start(&self) -> impl Iterator<Item = &Case> {
        let compared = self.cases.iter().filter(|it| it.probe == Probe::Compare);
        (self.cases.iter()).chain(iter::repeat_n(compared, self.starts - 1).flatten())
    }

    /// A contender that fails leaves a gap and raises `failures`. The others go on.
    pub(crate) fn run(&self, progress: &ProgressBar, failures: &mut usize) -> Result<Section> {
        let in_lab = self.testbed.remote.is_none();
        let mut section = Section {
            scenario: self.scenario.name.clone(),
            link: if in_lab {
                self.profile.to_string()
            } else {
                "remote".into()
            },
            comparisons: Vec::new(),
            observations: Vec::new(),
            gaps: self.gaps.clone(),
        };
        for case in self.each_start() {
            // A real interface has one XDP hook.
            let at_once = if case.probe == Probe::Compare && in_lab {
                2
            } else {
                1
            };
            for group in case.contenders.chunks(at_once) {
                let names = Vec::from_iter(group.iter().map(|it| &*it.name)).join(" and ");
                let what = format!("{} ({}): {names}", section.scenario, section.link);
                progress.set_message(what.clone());
                let runtime = self.testbed.client_runtime(case.setup.workers)?;
                if let Err(error) =
                    runtime.block_on(self.measure(case, group, &mut section, progress))
                {
                    progress.suspend(|| eprintln!("{what} failed: {error:#}"));
                    section.gaps.push(format!("{names} failed: {error:#}"));
                    *failures += 1;
                }
            }
        }
        Ok(section)
    }

    async fn measure(
        &self,
        case: &Case,
        group: &[&'static Contender],
        section: &mut Section,
        progress: &ProgressBar,
    ) -> Result<()> {
        let baseline = (case.probe == Probe::Compare).then_some((case.baseline, BASELINE_PORT));
        let contenders = group.iter().map(|&contender| (contender, CONTENDER_PORT));
        let (mut sides, mut idle_bytes) = (Vec::new(), None);
        for (contender, port) in baseline.into_iter().chain(contenders) {
            let side = Side::start(self.testbed, self.profile, case, contender, port).await;
            sides.push(side.context(&contender.name)?);
        }
        for step in &case.steps {
            let (side, load) = (&mut sides[0], step.load);
            progress.inc(group.len() as u64);
            let readings = match case.probe {
                Probe::Compare => {
                    for comparison in self.compare(&mut sides, step).await? {
                        section.pool(comparison)?;
                    }
                    continue;
                }
                Probe::Profile => probes::profile(side, load, step.budget).await?,
                Probe::Counts => probes::counts(side, load).await?,
                Probe::Memory => probes::memory(side, load, &mut idle_bytes).await?,
                Probe::Migration => probes::migration(side, load).await?,
                Probe::Shares => probes::shares(side, load).await?,
                Probe::XdpProgram => probes::xdp_program(side, self.testbed.address)?,
            };
            section.observations.push(Observation {
                label: step.label.clone(),
                contender: side.contender.name.clone(),
                ready: side.ready.clone(),
                readings,
            });
        }
        Ok(())
    }

    /// The first side is the baseline. All servers keep running.
    async fn compare(&self, sides: &mut [Side], step: &Step) -> Result<Vec<Comparison>> {
        for side in &mut *sides {
            side.warm_up(step.load).await?;
        }
        let (start, contenders) = (Instant::now(), Vec::from_iter(1..sides.len()));
        let goes_on = |&round: &usize| match self.pairs {
            Some(count) => round < count,
            None if round < step.fewest_pairs => true,
            // Each order as often as the other.
            None if round % 2 == 1 => true,
            None => round < MOST_PAIRS && start.elapsed() < step.budget,
        };
        let mut samples = vec![Vec::new(); sides.len()];
        for round in (0..).take_while(goes_on) {
            for side in order(round, 0, &contenders) {
                samples[side].push(sides[side].sample(step.load).await?);
            }
        }
        let comparison = |side: usize| Comparison {
            label: step.label.clone(),
            contender: sides[side].contender.name.clone(),
            baseline: sides[0].contender.name.clone(),
            ready: sides[side].ready.clone(),
            pairs: Pairs::new(&samples[0], &samples[side]),
        };
        Ok(contenders.into_iter().map(comparison).collect())
    }
}
