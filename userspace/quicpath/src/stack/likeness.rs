//! Tells when a lane on several threads should act just as quinn's own socket does.
//!
//! That socket sends each datagram at once. It is also watched for room, so each send wakes the thread
//! that sleeps in epoll. That draws the thread to the sender's core, and away from the core that
//! receives. Where that core is the limit, a lane that does neither has 0.88 of a socket's rate on
//! handshakes, and without AF_XDP 0.76 on small packets. But the wake-ups cost bulk an eighth.

use super::gather::LEAST_BULK_LEN;
use crate::packet::{cid::has_short_header, datagram::RecvMeta};

/// The score runs from zero to this, and only its ends change the verdict.
const CERTAIN: usize = 256;
/// A handshake has about two short headers for each long one.
const LONG_HEADER_WEIGHT: usize = 8;

pub(super) struct Likeness {
    /// Without AF_XDP, small packets gain nothing from being gathered.
    has_only_socket: bool,
    score: usize,
    is_wanted: bool,
}

impl Likeness {
    pub(super) fn new(has_only_socket: bool) -> Self {
        Self {
            has_only_socket,
            score: 0,
            is_wanted: false,
        }
    }

    /// A batch goes by its first datagram.
    pub(super) fn hear(&mut self, meta: &RecvMeta, batch: &[u8]) {
        let datagrams = meta.datagram_count() as usize;
        if !has_short_header(batch) {
            self.raise(LONG_HEADER_WEIGHT);
        } else if self.has_only_socket && meta.stride < LEAST_BULK_LEN {
            self.raise(datagrams);
        } else {
            self.lower(datagrams);
        }
    }

    fn raise(&mut self, by: usize) {
        self.score = CERTAIN.min(self.score + by);
        self.is_wanted |= self.score == CERTAIN;
    }

    /// For datagrams that gain from being gathered.
    pub(super) fn lower(&mut self, by: usize) {
        self.score = self.score.saturating_sub(by);
        self.is_wanted &= self.score > 0;
    }

    pub(super) fn is_wanted(&self) -> bool {
        self.is_wanted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONG: &[u8] = &[0xc0; 1200];
    const SMALL: &[u8] = &[0x40; 50];
    const BULK: &[u8] = &[0x40; 1200];

    /// In datagrams of up to 1,200 bytes.
    fn hear(likeness: &mut Likeness, batch: &[u8]) {
        let meta = RecvMeta {
            len: batch.len(),
            stride: batch.len().min(1200),
            ..RecvMeta::default()
        };
        likeness.hear(&meta, batch);
    }

    /// After many rounds of these datagrams, and of so many sent in full trains.
    fn verdict(likeness: &mut Likeness, heard: &[&[u8]], sent: usize) -> bool {
        for _ in 0..1000 {
            for batch in heard {
                hear(likeness, batch);
            }
            likeness.lower(sent);
        }
        likeness.is_wanted()
    }

    #[test]
    fn it_is_wanted_for_handshakes_and_for_small_packets_on_a_socket() {
        let seldom = [[LONG].as_slice(), &[SMALL; 20]].concat();
        for (heard, sent, wanted) in [
            (&[LONG, SMALL, BULK, SMALL][..], 0, [true, true]),
            (&seldom, 0, [false, true]),
            (&[SMALL], 0, [false, true]),
            (&[BULK], 0, [false, false]),
            (&[LONG, &[0x40; 24_000]], 0, [false, false]),
            (&[SMALL], 10, [false, false]),
        ] {
            for (has_only_socket, wanted) in [false, true].into_iter().zip(wanted) {
                let mut likeness = Likeness::new(has_only_socket);
                assert_eq!(verdict(&mut likeness, heard, sent), wanted);
                assert!(verdict(&mut likeness, &[LONG], 0));
                assert_eq!(verdict(&mut likeness, heard, sent), wanted);
            }
        }
    }

    #[test]
    fn a_short_burst_changes_nothing() {
        let mut likeness = Likeness::new(false);
        (0..31).for_each(|_| hear(&mut likeness, LONG));
        assert!(!likeness.is_wanted());
        hear(&mut likeness, LONG);
        likeness.lower(CERTAIN - 1);
        assert!(likeness.is_wanted());
    }
}
