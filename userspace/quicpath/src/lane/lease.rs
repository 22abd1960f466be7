//! One flow's lease on the way out. It is told the time and the kernel's reports, and decides.

use std::time::{Duration, Instant};

use crate::{
    host::watcher::Changes,
    packet::{
        headers::NextHop,
        lease::{FIRST_PACKETS, FIRST_RUN, HEADROOM, NoLease, RENEWAL_RUN, Terms},
    },
};

/// Where the kernel reports nothing, this many sends are enough to learn that.
const MOST_UNANSWERED: u32 = 16;
/// The kernel reports on at least so many of a first run.
const LAST_PACKETS: u32 = FIRST_PACKETS / 8;

/// How the kernel has sent a flow.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Path {
    /// Among the lane's TX rings.
    pub(super) ring: usize,
    pub(super) hop: NextHop,
}

/// What was seen under other circumstances proves nothing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Circumstances {
    pub(super) host: Changes,
    /// How often the lane's rings have been replaced.
    pub(super) rings: u32,
    /// The kernel may route a send that names its source in another way.
    pub(super) names_source: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdict {
    Granted(Path),
    /// By the kernel, which need only tell of an error.
    Young,
    /// By the kernel, with [`Lease::witness`].
    Observed,
    Refused,
}

pub(super) struct Lease {
    state: State,
    circumstances: Circumstances,
    next_run: RunKind,
    /// Tells the reports of this run from those of earlier ones.
    run_number: u32,
    /// Datagrams under the leases of the latest term, and when that ends.
    sent: u32,
    until: Instant,
    /// The latest, until a lease is granted.
    pub(super) refusal: Option<NoLease>,
}

/// From the shortest to the longest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum RunKind {
    Renewal,
    First,
    AfterLoss,
}

impl RunKind {
    fn len(self, terms: Terms) -> Duration {
        match self {
            Self::Renewal => terms.len / RENEWAL_RUN,
            Self::First => terms.len / FIRST_RUN,
            Self::AfterLoss => terms.len,
        }
    }
}

enum State {
    New,
    /// Most of a first run only uses up a rate limit's burst. Most flows end here, and reports would
    /// cost them more than a socket does.
    Young {
        since: Instant,
        last_send: Instant,
        /// Since its last pause, in which a limit's burst would have come back.
        datagrams: u32,
    },
    Observed(Run),
    Granted {
        path: Path,
        allowance: u32,
    },
    Refused {
        until: Instant,
    },
}

struct Run {
    start: Instant,
    end: End,
    /// That of all its sends so far.
    path: Option<Path>,
    last_send: Instant,
    datagrams: u32,
    unreported: u32,
    /// The allowance of the lease whose new path this run is to find, or zero.
    inherited: u32,
}

/// A run takes longer while it lacks datagrams.
#[derive(Clone, Copy)]
struct End {
    earliest: Instant,
    datagrams: u32,
    latest: Instant,
}

impl Run {
    fn end(&self) -> Instant {
        if self.datagrams < self.end.datagrams {
            self.end.latest
        } else {
            self.end.earliest
        }
    }

    /// How many datagrams the whole term may have.
    fn allowance(&self, terms: Terms, least_len: Duration) -> u32 {
        let runs = terms
            .len
            .div_duration_f32((self.last_send - self.start).max(least_len));
        ((runs * self.datagrams as f32) as u32)
            .saturating_mul(HEADROOM)
            .max(self.inherited)
    }
}

impl Lease {
    pub(super) fn new(terms: Terms) -> Self {
        Self {
            state: State::New,
            circumstances: Circumstances::default(),
            next_run: RunKind::First,
            // The flow may have had another lease, whose reports are still to come.
            run_number: rand::random(),
            sent: 0,
            until: terms.start,
            refusal: None,
        }
    }

    pub(super) fn judge(
        &mut self,
        terms: Terms,
        circumstances: Circumstances,
        now: Instant,
        datagrams: u32,
    ) -> Verdict {
        if circumstances != self.circumstances {
            self.void(circumstances, now);
        }
        let run_len = self.next_run.len(terms);
        match &self.state {
            &State::Granted { path, allowance } if now < self.until && self.sent < allowance => {
                self.sent = self.sent.saturating_add(datagrams);
                return Verdict::Granted(path);
            }
            &State::Refused { until } if now < until => return Verdict::Refused,
            State::Observed(run) => {
                let until = terms.end_after(run.last_send);
                let sent = if until == self.until { self.sent } else { 0 };
                let allowance = run.allowance(terms, run_len);
                // With a send still unreported, the ring would also overtake it.
                if let (Some(path), 0) = (run.path, run.unreported)
                    && (run.end()..until).contains(&now)
                    && sent < allowance
                {
                    self.state = State::Granted { path, allowance };
                    (self.until, self.sent) = (until, sent.saturating_add(datagrams));
                    self.next_run = RunKind::Renewal;
                    self.refusal = None;
                    return Verdict::Granted(path);
                }
            }
            // A renewal is due to end soon after its term began, so a sparse flow needs only one send.
            State::Granted { .. } if now >= self.until => {
                let until = (self.until + run_len).max(now + run_len / 10);
                self.observe_until(terms, now, until)
            }
            _ if self.next_run == RunKind::First => return self.grow_up(terms, now, datagrams),
            _ => self.observe_until(terms, now, now + run_len),
        }
        Verdict::Observed
    }

    /// Or for a little longer, to see a share of the last lease's datagrams.
    fn observe_until(&mut self, terms: Terms, now: Instant, earliest: Instant) {
        let end = End {
            earliest,
            datagrams: self.sent / RENEWAL_RUN,
            latest: earliest + terms.len / FIRST_RUN,
        };
        self.start_run(now, end, 0);
    }

    /// Counts a send of a first run. Only the run's end, which is observed, decides the allowance.
    fn grow_up(&mut self, terms: Terms, now: Instant, more: u32) -> Verdict {
        let len = RunKind::First.len(terms);
        let (since, datagrams) = match self.state {
            State::Young {
                since, last_send, ..
            } if now > last_send + len => (since, 0),
            State::Young {
                since, datagrams, ..
            } => (since, datagrams),
            _ => (now, 0),
        };
        let earliest = now + RunKind::Renewal.len(terms);
        let is_ripe = datagrams >= FIRST_PACKETS - LAST_PACKETS && earliest >= since + len;
        if !is_ripe && now < since + terms.len / 2 {
            self.state = State::Young {
                since,
                last_send: now,
                datagrams: datagrams.saturating_add(more),
            };
            return Verdict::Young;
        }
        let end = End {
            earliest,
            datagrams: FIRST_PACKETS.saturating_sub(datagrams).max(LAST_PACKETS),
            latest: now + terms.len / 2,
        };
        self.next_run = RunKind::Renewal;
        self.start_run(now, end, 0);
        Verdict::Observed
    }

    /// A new firewall may have a new rate limit. For a new path, one send is enough.
    fn void(&mut self, circumstances: Circumstances, now: Instant) {
        let before = std::mem::replace(&mut self.circumstances, circumstances);
        if before.host.firewall != circumstances.host.firewall {
            self.next_run = self.next_run.max(RunKind::First);
            self.state = State::New;
        }
        match self.state {
            State::Granted { allowance, .. } if now < self.until && self.sent < allowance => {
                let end = End {
                    earliest: now,
                    datagrams: 0,
                    latest: now,
                };
                self.start_run(now, end, allowance)
            }
            State::Observed(Run { end, inherited, .. }) => self.start_run(now, end, inherited),
            State::Young { .. } => {}
            _ => self.state = State::New,
        }
    }

    fn start_run(&mut self, now: Instant, end: End, inherited: u32) {
        self.run_number = self.run_number.wrapping_add(1);
        self.state = State::Observed(Run {
            start: now,
            end,
            inherited,
            path: None,
            last_send: now,
            datagrams: 0,
            unreported: 0,
        });
    }

    /// Adds a send to the run, and returns the number for its [`Self::report`].
    pub(super) fn witness(&mut self, now: Instant, datagrams: u32) -> Option<u32> {
        let State::Observed(run) = &mut self.state else {
            return None;
        };
        if run.path.is_none() && run.unreported >= MOST_UNANSWERED {
            return None;
        }
        run.last_send = now;
        run.datagrams = run.datagrams.saturating_add(datagrams);
        run.unreported += 1;
        Some(self.run_number)
    }

    /// `Ok(None)` is for a send that tells nothing.
    pub(super) fn report(
        &mut self,
        terms: Terms,
        now: Instant,
        run_number: u32,
        outcome: Result<Option<Path>, NoLease>,
    ) {
        let State::Observed(run) = &mut self.state else {
            return;
        };
        if run_number != self.run_number {
            return;
        }
        run.unreported -= 1;
        let reason = match outcome {
            Ok(None) => return,
            Ok(Some(path)) if *run.path.get_or_insert(path) == path => return,
            Ok(Some(_)) => NoLease::Varies,
            // Others of its run were seen, so the way is no secret.
            Err(NoLease::Unseen) if run.path.is_some() => NoLease::Dropped,
            Err(reason) => reason,
        };
        self.refuse(terms, now, reason);
    }

    /// A send has failed, whether or not the kernel was to report on it.
    pub(super) fn lose_send(&mut self, terms: Terms, now: Instant) {
        if matches!(self.state, State::Young { .. } | State::Observed(_)) {
            self.refuse(terms, now, NoLease::Dropped);
        }
    }

    fn refuse(&mut self, terms: Terms, now: Instant, reason: NoLease) {
        self.next_run = match reason {
            NoLease::Dropped => RunKind::AfterLoss,
            _ => self.next_run.max(RunKind::First),
        };
        self.refusal = Some(reason);
        // A limit that drops must see a whole term without a loss, so there is no need to wait too.
        self.state = match reason {
            NoLease::Dropped => State::New,
            _ => State::Refused {
                until: now + terms.len,
            },
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATH: Path = Path {
        ring: 0,
        hop: NextHop {
            mac: [2; 6],
            source_mac: [1; 6],
            vlan: None,
            source: std::net::IpAddr::V4(std::net::Ipv4Addr::new(10, 0, 0, 1)),
            hop_limit: 64,
            dscp_bits: 0,
            flow_label: 0,
            mtu: 1500,
        },
    };

    /// A flow with terms of 4 s, whose times are in milliseconds.
    struct Flow {
        lease: Lease,
        terms: Terms,
        circumstances: Circumstances,
    }

    impl Flow {
        fn new() -> Self {
            let (start, len) = (Instant::now(), Duration::from_secs(4));
            Self {
                lease: Lease::new(Terms { start, len }),
                terms: Terms { start, len },
                circumstances: Circumstances::default(),
            }
        }

        /// `report` is what the kernel says if it is asked, and `None` if it says nothing.
        fn send(&mut self, millis: u64, report: Option<Result<Path, NoLease>>) -> Verdict {
            let now = self.terms.start + Duration::from_millis(millis);
            let verdict = self.lease.judge(self.terms, self.circumstances, now, 1);
            if let Some((run, outcome)) = self.lease.witness(now, 1).zip(report) {
                self.lease.report(self.terms, now, run, outcome.map(Some));
            }
            verdict
        }

        /// Sends at these times, and returns those at which that took the kernel.
        fn slow_among(&mut self, millis: impl Iterator<Item = u64>) -> Vec<u64> {
            millis
                .filter(|&at| self.send(at, Some(Ok(PATH))) != Verdict::Granted(PATH))
                .collect()
        }

        /// The same as spans, for a send in each millisecond.
        fn slow_spans(&mut self, millis: std::ops::Range<u64>) -> Vec<(u64, u64)> {
            let slow = self.slow_among(millis);
            let spans = slow.chunk_by(|a, b| a + 1 == *b);
            spans
                .map(|span| (span[0], span[span.len() - 1] + 1))
                .collect()
        }
    }

    #[test]
    fn a_steady_flow_is_observed_at_first_and_as_each_term_begins() {
        let spans = Flow::new().slow_spans(1000..9000);
        assert_eq!(spans, [(1000, 1264), (4000, 4040), (8000, 8040)]);
    }

    #[test]
    fn the_kernel_reports_only_on_the_end_of_a_first_run() {
        for (step, young, observed) in [(1, 224, 40), (100, 20, 20)] {
            let mut flow = Flow::new();
            let verdicts = (0..4000)
                .step_by(step)
                .map(|at| flow.send(at, Some(Ok(PATH))));
            let verdicts = Vec::from_iter(verdicts);
            let spans = verdicts.chunk_by(|a, b| a == b).map(|it| (it[0], it.len()));
            let expected = [(Verdict::Young, young), (Verdict::Observed, observed)];
            assert_eq!(Vec::from_iter(spans.take(2)), expected);
        }
    }

    #[test]
    fn a_send_that_fails_early_in_a_first_run_is_a_loss_too() {
        let mut flow = Flow::new();
        flow.slow_spans(0..100);
        flow.lease
            .lose_send(flow.terms, flow.terms.start + Duration::from_millis(100));
        assert_eq!(flow.lease.refusal, Some(NoLease::Dropped));
        assert_eq!(flow.slow_spans(101..5000), [(101, 4101)]);
    }

    #[test]
    fn a_flow_that_is_fast_only_while_nothing_is_reported_gains_nothing_by_it() {
        let mut flow = Flow::new();
        flow.slow_among((0..20_000).map(|count| count / 100));
        assert_eq!(flow.slow_among((210..530).step_by(10)).len(), 32);
        let burst = (0..5000).map(|_| flow.send(530, Some(Ok(PATH))));
        // Four times 32 in 310 ms, for 4 s.
        assert_eq!(burst.filter(|&it| it != Verdict::Observed).count(), 4 * 412);
    }

    #[test]
    fn after_a_pause_a_first_run_needs_all_its_datagrams_anew() {
        for before in [1, 200] {
            let mut flow = Flow::new();
            flow.slow_spans(0..before);
            assert_eq!(flow.slow_spans(5000..6000), [(5000, 5256)]);
        }
    }

    #[test]
    fn a_new_path_takes_one_send_and_a_new_firewall_a_first_run() {
        let mut flow = Flow::new();
        flow.slow_spans(0..1000);
        flow.circumstances.host.paths += 1;
        assert_eq!(flow.slow_spans(1000..2000), [(1000, 1001)]);
        flow.circumstances.host.firewall += 1;
        assert_eq!(flow.slow_spans(2000..3000), [(2000, 2264)]);
    }

    #[test]
    fn a_loss_costs_a_whole_term_and_any_other_refusal_a_pause() {
        let other_path = Path { ring: 1, ..PATH };
        for (report, reason, granted_at) in [
            (Err(NoLease::Dropped), NoLease::Dropped, 4231),
            (Err(NoLease::Unseen), NoLease::Dropped, 4231),
            (Err(NoLease::Shaped), NoLease::Shaped, 4494),
            (Ok(other_path), NoLease::Varies, 4494),
        ] {
            let mut flow = Flow::new();
            flow.slow_spans(0..230);
            flow.send(230, Some(report));
            assert_eq!(flow.lease.refusal, Some(reason));
            assert_eq!(flow.slow_spans(231..5000), [(231, granted_at)]);
            assert_eq!(flow.lease.refusal, None);
        }
    }

    #[test]
    fn nothing_is_granted_on_an_unreported_send_or_on_those_of_an_earlier_term() {
        let mut flow = Flow::new();
        flow.slow_spans(0..230);
        flow.send(230, None);
        assert_eq!(flow.slow_spans(231..3000), [(231, 3000)]);

        let mut flow = Flow::new();
        flow.slow_spans(0..264);
        assert_eq!(flow.slow_spans(4000..4100), [(4000, 4001)]);
    }

    #[test]
    fn a_flow_that_sends_in_bursts_has_its_share_observed() {
        let mut flow = Flow::new();
        flow.slow_spans(0..300);
        for _ in 0..10_000 {
            flow.send(300, None);
        }
        flow.slow_spans(4000..4001);
        let burst = (0..1000).map(|_| flow.send(4100, Some(Ok(PATH))));
        assert_eq!(burst.filter(|&it| it == Verdict::Observed).count(), 99);
    }

    #[test]
    fn a_flow_that_speeds_up_fourfold_is_observed_at_its_new_rate() {
        let mut flow = Flow::new();
        assert_eq!(flow.slow_among((0..4100).step_by(100)).len(), 41);
        assert_eq!(flow.slow_spans(4100..8000), [(4100 + 4 * 42, 4308)]);
    }

    #[test]
    fn a_sparse_flow_is_observed_for_a_whole_term_and_then_once_in_each() {
        let slow = Flow::new().slow_among((10..13_000).step_by(20));
        assert_eq!(slow[199..], [3990, 4010, 8010, 8030, 12_010, 12_030]);
        let slow = Flow::new().slow_among((90..13_000).step_by(100));
        assert_eq!(slow[39..], [3990, 4090, 8090, 12_090]);
    }
}
