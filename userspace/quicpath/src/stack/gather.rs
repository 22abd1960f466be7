//! Decides how long sends are gathered before they are flushed.
//!
//! quinn hands over at most ten datagrams at a time and has no flush hook. So the flush task
//! steps aside for the worker's other tasks, for as long as that keeps adding to the queue.

use std::{
    mem,
    net::SocketAddr,
    time::{Duration, Instant},
};

use crate::packet::{
    cid::has_short_header,
    datagram::{RecvMeta, Transmit},
};

const MAX_DATAGRAMS: usize = 256;
const MAX_AGE: Duration = Duration::from_micros(200);
/// With no limit, a fan-out to 63 peers has 0.90 of a socket's rate, since the first waits for the last.
const MAX_PEERS: usize = 12;

/// quinn works off a backlog in slices of 50 µs, and acknowledges each. Sending those together gives
/// an upload 1.06 times the work per CPU; with 200 µs it is 1.03, and with 1 ms 1.07.
const MAX_ACK_AGE: Duration = Duration::from_micros(500);
const MAX_ACK_LEN: usize = 100;
pub(super) const LEAST_BULK_LEN: usize = 1000;

#[derive(Default)]
pub(super) struct Gather {
    /// A multi-thread runtime runs the task that was woken last first. So the flush task gets its
    /// turn after one connection's, while the others have yet to answer.
    runs_early: bool,
    /// Whether the last receive has left bulk behind, so that another will follow.
    /// Known only if the task does not run early: there its timer would wake another thread.
    is_behind: bool,
    /// Whether the last packets were one peer's bulk. Known only if the task runs early.
    hears_upload: bool,
    /// Whether every send is to leave at once.
    pub(super) is_off: bool,
    round: Round,
}

/// What has happened since the last flush.
#[derive(Default)]
struct Round {
    /// The most in one receive.
    peers_heard: usize,
    peers_answered: usize,
    last_peer: Option<SocketAddr>,
    queued: usize,
    queued_at_last_look: usize,
    has_more_than_acks: bool,
    first_look: Option<Instant>,
    asleep_until: Option<Instant>,
}

/// What the flush task should do.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Turn {
    Flush,
    StepAside,
    SleepUntil(Instant),
}

impl Gather {
    pub(super) fn new(runs_early: bool) -> Self {
        Self {
            runs_early,
            ..Self::default()
        }
    }

    /// For each receive, even an empty one. Returns whether to wake the flush task.
    pub(super) fn hear(&mut self, now: Instant, received: &[RecvMeta], has_more: bool) -> bool {
        let is_bulk = received.last().is_some_and(|it| it.len >= LEAST_BULK_LEN);
        if self.runs_early && !received.is_empty() {
            let peers = received.chunk_by(|a, b| a.source == b.source).count();
            self.round.peers_heard = self.round.peers_heard.max(peers);
            self.hears_upload = is_bulk && peers == 1;
        }
        self.is_behind = is_bulk && !self.runs_early && has_more;
        // The task's own timer is too coarse.
        let is_due = |until: &mut Instant| !self.is_behind || now >= *until;
        self.round.asleep_until.take_if(is_due).is_some()
    }

    /// Returns whether to wake the flush task.
    pub(super) fn add(&mut self, train: &Transmit<'_>) -> bool {
        let round = &mut self.round;
        let before = round.queued;
        round.queued += train.datagram_count();
        round.has_more_than_acks |= train.contents.len() > MAX_ACK_LEN;
        before == 0 || (round.has_more_than_acks && round.asleep_until.take().is_some())
    }

    /// Whether the sender should not wait for the flush task. During handshakes, that may be behind
    /// other tasks' signatures: on two threads, waiting leaves 0.88 of a socket's rate.
    pub(super) fn is_urgent(&mut self, train: &Transmit<'_>) -> bool {
        let round = &mut self.round;
        let is_new_peer = round.last_peer.replace(train.destination) != Some(train.destination);
        round.peers_answered += usize::from(is_new_peer);
        let is_urgent = round.peers_answered >= MAX_PEERS || !has_short_header(train.contents);
        if is_urgent {
            round.peers_answered = 0;
        }
        is_urgent
    }

    /// Whether the sender should take the flush task's turn. An upload's connection also wakes the
    /// application's task, and for two tasks tokio wakes another thread. That would leave 0.84 of a
    /// socket's work per CPU.
    pub(super) fn is_senders_turn(&self) -> bool {
        let round = &self.round;
        let is_lone_ack = round.queued == 1 && round.peers_heard <= 1 && !round.has_more_than_acks;
        self.is_off || (self.hears_upload && is_lone_ack)
    }

    /// After a [`Turn::Flush`], gathering starts afresh.
    pub(super) fn next_turn(&mut self, now: Instant) -> Turn {
        let round = &mut self.round;
        let grew = round.queued > mem::replace(&mut round.queued_at_last_look, round.queued);
        if !self.is_off && (1..MAX_DATAGRAMS).contains(&round.queued) {
            let since = *round.first_look.get_or_insert(now);
            if self.is_behind && !round.has_more_than_acks && now < since + MAX_ACK_AGE {
                return Turn::SleepUntil(*round.asleep_until.insert(since + MAX_ACK_AGE));
            }
            // A lone datagram never waits for company, unless that is known to be on its way.
            if grew && (round.queued > 1 || round.peers_heard > 1) && now < since + MAX_AGE {
                return Turn::StepAside;
            }
        }
        *round = Round::default();
        Turn::Flush
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHORT_HEADERS: [u8; 400] = [0x40; _];

    fn train(port: u16, contents: &[u8]) -> Transmit<'_> {
        Transmit {
            destination: ([10, 0, 0, 2], port).into(),
            source: None,
            ecn: None,
            contents,
            segment_size: Some(1),
        }
    }

    fn datagrams(count: usize) -> Transmit<'static> {
        train(1, &SHORT_HEADERS[..count])
    }

    fn from(port: u16, len: usize) -> RecvMeta {
        RecvMeta {
            source: ([10, 0, 0, 2], port).into(),
            len,
            ..RecvMeta::default()
        }
    }

    /// How many of the steps (datagrams added, microseconds passed) come before a flush.
    fn steps_to_flush(steps: &[(usize, u64)]) -> usize {
        let (mut gather, start) = (Gather::default(), Instant::now());
        let goes_on = |&&(count, micros): &&(usize, u64)| {
            if count > 0 {
                gather.add(&datagrams(count));
            }
            gather.next_turn(start + Duration::from_micros(micros)) == Turn::StepAside
        };
        steps.iter().take_while(goes_on).count()
    }

    #[test]
    fn gathering_ends_when_alone_stagnant_large_or_old() {
        assert_eq!(steps_to_flush(&[(1, 0), (20, 0)]), 0);
        assert_eq!(steps_to_flush(&[(20, 0), (20, 0), (0, 0), (20, 0)]), 2);
        assert_eq!(steps_to_flush(&[(200, 0), (56, 0), (1, 0)]), 1);
        assert_eq!(steps_to_flush(&[(2, 0), (2, 199), (2, 200), (2, 201)]), 2);
    }

    #[test]
    fn only_an_uploads_acknowledgement_on_many_threads_goes_without_the_flush_task() {
        for (runs_early, received, count, is_lone) in [
            (true, [from(1, 1200), from(1, 1200)], 1, true),
            (false, [from(1, 1200), from(1, 1200)], 1, false),
            (true, [from(1, 1200), from(2, 1200)], 1, false),
            (true, [from(1, 200), from(1, 200)], 1, false),
            (true, [from(1, 1200), from(1, 1200)], 2, false),
        ] {
            let mut gather = Gather::new(runs_early);
            gather.hear(Instant::now(), &received, false);
            gather.hear(Instant::now(), &[], false);
            gather.add(&datagrams(count));
            assert_eq!(gather.is_senders_turn(), is_lone, "{received:?} {count}");
        }
    }

    #[test]
    fn acknowledgements_wait_until_the_backlog_ends_or_data_comes_or_they_are_old() {
        let (start, bulk) = (Instant::now(), [from(1, 1200); 2]);
        let asleep = || {
            let mut gather = Gather::default();
            assert!(!gather.hear(start, &bulk, true) && gather.add(&datagrams(1)));
            let turn = gather.next_turn(start);
            assert_eq!(turn, Turn::SleepUntil(start + MAX_ACK_AGE));
            assert!(!gather.hear(start, &bulk, true) && !gather.add(&datagrams(1)));
            gather
        };
        assert!(asleep().hear(start, &[], true));
        assert!(asleep().hear(start, &bulk, false));
        assert!(asleep().hear(start, &[from(1, 50); 2], true));
        assert!(asleep().hear(start + MAX_ACK_AGE, &bulk, true));
        assert!(asleep().add(&datagrams(MAX_ACK_LEN + 1)));
        assert_eq!(asleep().next_turn(start + MAX_ACK_AGE), Turn::Flush);
    }

    #[test]
    fn a_lone_answer_waits_only_if_the_task_runs_early_and_other_peers_were_heard() {
        for (runs_early, ports, turn) in [
            (true, [1, 2], Turn::StepAside),
            (true, [1, 1], Turn::Flush),
            (false, [1, 2], Turn::Flush),
        ] {
            let (mut gather, now) = (Gather::new(runs_early), Instant::now());
            gather.hear(now, &ports.map(|port| from(port, 50)), false);
            gather.add(&datagrams(1));
            assert_eq!(gather.next_turn(now), turn);
        }
    }

    #[test]
    fn nothing_waits_while_it_is_off() {
        let mut gather = Gather::new(true);
        gather.is_off = true;
        assert!(gather.add(&datagrams(20)) && gather.is_senders_turn());
        assert_eq!(gather.next_turn(Instant::now()), Turn::Flush);
    }

    #[test]
    fn a_handshake_is_urgent_and_so_is_each_dozen_of_peers() {
        let mut gather = Gather::default();
        assert!(gather.is_urgent(&train(0, &[0xc0; 50])));
        assert!((0..50).all(|_| !gather.is_urgent(&train(0, &SHORT_HEADERS))));
        let urgent = (1..30).filter(|&port| gather.is_urgent(&train(port, &SHORT_HEADERS)));
        assert_eq!(Vec::from_iter(urgent), [12, 24]);
    }

    #[test]
    fn only_the_first_send_after_a_flush_wakes_the_task() {
        let mut gather = Gather::default();
        assert!(gather.add(&datagrams(3)));
        assert!(!gather.add(&datagrams(3)));
        while gather.next_turn(Instant::now()) != Turn::Flush {}
        assert!(gather.add(&datagrams(1)));
    }
}
