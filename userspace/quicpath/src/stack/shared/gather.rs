//! Decides how long sends are gathered before they are flushed.
//!
//! quinn hands over at most ten datagrams at a time and has no flush hook. So the flush task
//! steps aside for the worker's other tasks, for as long as that keeps adding to the queue.

use std::time::{Duration, Instant};

use quinn::udp::BATCH_SIZE;

use crate::packet::datagram::RecvMeta;

const MAX_DATAGRAMS: usize = 256;
const MAX_AGE: Duration = Duration::from_micros(200);
/// Every QUIC path carries this much, so bulk data comes in no shorter datagrams.
const FULL_DATAGRAM: usize = 1200;

#[derive(Default)]
pub(super) struct Gather {
    /// A multi-thread runtime runs the task that was woken last first. So the flush task gets its
    /// turn after one connection's, while the others have yet to answer.
    runs_early: bool,
    /// The most peers in one receive since the last flush.
    peers_heard: usize,
    /// The last receive was filled by one upload. quinn takes the rest in slices of 50 µs and
    /// acknowledges each, and sending those one by one would cost the upload a tenth more.
    is_amid_upload: bool,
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
        } else {
            let is_bulk =
                |it: &RecvMeta| it.len >= FULL_DATAGRAM && it.source == received[0].source;
            self.is_amid_upload = received.len() == BATCH_SIZE && received.iter().all(is_bulk);
        }
    }

    /// Returns whether these are the first since the last flush.
    pub(super) fn add(&mut self, datagrams: usize) -> bool {
        self.queued += datagrams;
        self.queued == datagrams
    }

    /// Once this says no, the caller flushes, and gathering starts afresh.
    pub(super) fn wants_more(&mut self, now: Instant) -> bool {
        let grew = self.queued > std::mem::replace(&mut self.queued_at_last_look, self.queued);
        // A lone datagram never waits for company, unless that is known to be on its way.
        let expects_more = grew && (self.queued > 1 || self.peers_heard > 1);
        let wants_more = (expects_more || (self.is_amid_upload && self.queued > 0))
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
            gather.wants_more(start + Duration::from_micros(micros))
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
    fn acknowledgements_wait_a_while_for_the_rest_of_an_upload() {
        let (mut gather, start) = (Gather::default(), Instant::now());
        let mut waits = |count, len, age| {
            let datagram = RecvMeta {
                len,
                ..RecvMeta::default()
            };
            gather.expect_answers(&vec![datagram; count]);
            gather.add(usize::from(gather.queued == 0));
            gather.wants_more(start + age)
        };
        assert!(!waits(BATCH_SIZE, 100, Duration::ZERO));
        assert!(waits(BATCH_SIZE, 1400, Duration::ZERO));
        assert!(!waits(0, 0, Duration::ZERO));
        assert!(waits(BATCH_SIZE, 1400, Duration::ZERO));
        assert!(!waits(BATCH_SIZE, 1400, MAX_AGE));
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
            assert_eq!(gather.wants_more(Instant::now()), waits);
        }
    }

    #[test]
    fn only_the_first_send_after_a_flush_wakes_the_task() {
        let mut gather = Gather::default();
        assert!(gather.add(3));
        assert!(!gather.add(3));
        while gather.wants_more(Instant::now()) {}
        assert!(gather.add(1));
    }
}
