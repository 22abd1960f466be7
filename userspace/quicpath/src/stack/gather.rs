//! Decides how long sends are gathered before they are flushed.
//!
//! quinn hands over at most ten datagrams at a time and has no flush hook. So the flush task
//! steps aside for the worker's other tasks, for as long as that keeps adding to the queue.

use std::time::{Duration, Instant};

use crate::packet::datagram::RecvMeta;

const MAX_DATAGRAMS: usize = 256;
const MAX_AGE: Duration = Duration::from_micros(200);

#[derive(Default)]
pub(super) struct Gather {
    /// A multi-thread runtime runs the task that was woken last first. So the flush task gets its
    /// turn after one connection's, while the others have yet to answer.
    runs_early: bool,
    /// The most peers in one receive since the last flush.
    peers_heard: usize,
    queued: usize,
    queued_at_last_look: usize,
    first_look: Option<Instant>,
}

impl Gather {
    pub(super) fn new(runs_early: bool) -> Self {
        Self {
            runs_early,
            ..Self::default()
        }
    }

    pub(super) fn expect_answers(&mut self, received: &[RecvMeta]) {
        if self.runs_early {
            let peers = received.chunk_by(|a, b| a.source == b.source).count();
            self.peers_heard = self.peers_heard.max(peers);
        }
    }

    /// Returns whether these are the first since the last flush.
    pub(super) fn add(&mut self, datagrams: usize) -> bool {
        self.queued += datagrams;
        self.queued == datagrams
    }

    /// Once this says no, the caller flushes, and gathering starts afresh.
    ///
    /// quinn takes GRO batches that are `half_read` in slices of 50 µs, and acknowledges each slice.
    /// Sending those acknowledgements one by one would cost an upload a tenth more.
    pub(super) fn wants_more(&mut self, now: Instant, half_read: bool) -> bool {
        let grew = self.queued > std::mem::replace(&mut self.queued_at_last_look, self.queued);
        // A lone datagram never waits for company, unless that is known to be on its way.
        let expects_more = grew && (self.queued > 1 || self.peers_heard > 1);
        let wants_more = (expects_more || (half_read && !self.runs_early && self.queued > 0))
            && self.queued < MAX_DATAGRAMS
            && now < *self.first_look.get_or_insert(now) + MAX_AGE;
        if !wants_more {
            *self = Self::new(self.runs_early);
        }
        wants_more
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of the steps (datagrams added, microseconds passed) come before a flush.
    fn steps_to_flush(steps: &[(usize, u64)]) -> usize {
        let (mut gather, start) = (Gather::default(), Instant::now());
        let goes_on = |&&(datagrams, micros): &&(usize, u64)| {
            gather.add(datagrams);
            gather.wants_more(start + Duration::from_micros(micros), false)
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
    fn an_acknowledgement_waits_a_while_for_the_rest_of_its_batch() {
        let (mut gather, start) = (Gather::default(), Instant::now());
        gather.add(1);
        assert!(gather.wants_more(start, true) && gather.wants_more(start, true));
        assert!(!gather.wants_more(start + MAX_AGE, true));
    }

    #[test]
    fn a_lone_answer_waits_only_if_the_task_runs_early_and_other_peers_were_heard() {
        for (runs_early, ports, waits) in [
            (true, [1, 2], true),
            (true, [1, 1], false),
            (false, [1, 2], false),
        ] {
            let mut gather = Gather::new(runs_early);
            gather.expect_answers(&ports.map(|port| RecvMeta {
                source: ([10, 0, 0, 2], port).into(),
                ..RecvMeta::default()
            }));
            gather.add(1);
            assert_eq!(gather.wants_more(Instant::now(), false), waits);
        }
    }

    #[test]
    fn only_the_first_send_after_a_flush_wakes_the_task() {
        let mut gather = Gather::default();
        assert!(gather.add(3));
        assert!(!gather.add(3));
        while gather.wants_more(Instant::now(), false) {}
        assert!(gather.add(1));
    }
}
