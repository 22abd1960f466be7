//! Datagrams that wait for the kernel socket, merged into trains for GSO.

use std::{
    net::{IpAddr, SocketAddr},
    ops::Range,
    time::Duration,
};

use rustix::io::Errno;

use crate::packet::datagram::{Ecn, MAX_SEGMENTS, MAX_TRAIN_BYTES, Transmit};

/// A batch is full with two full trains, or with as many lone datagrams as are worth one call.
const FULL_BYTES: usize = 2 * (MAX_TRAIN_BYTES - 1500);
const FULL_TRAINS: usize = 120;

/// Datagrams whose departures are closer than this may leave together.
pub(crate) const TRAIN_SPAN: Duration = Duration::from_millis(1);

/// What pacing asks of a transmit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Spacing {
    pub(crate) max_segments: usize,
    /// For `SO_TXTIME`, on the monotonic clock.
    pub(crate) departure: Option<Duration>,
}

impl Spacing {
    #[cfg(test)]
    pub(crate) const NONE: Self = Self {
        max_segments: usize::MAX,
        departure: None,
    };

    /// The most bytes in a train of such segments.
    fn capacity(self, segment_size: usize) -> usize {
        let segments = (MAX_TRAIN_BYTES / segment_size).min(self.max_segments);
        segments.clamp(1, MAX_SEGMENTS) * segment_size
    }
}

/// Datagrams to one peer that leave in one `sendmsg`. All but the last have the same size.
#[derive(Debug, Clone)]
pub(crate) struct Train {
    destination: SocketAddr,
    source: Option<IpAddr>,
    ecn: Option<Ecn>,
    segment_size: usize,
    bytes: Range<usize>,
    pub(super) departure: Option<Duration>,
    /// If the kernel is to report on it.
    pub(super) mark: Option<u64>,
    /// What the kernel said, once it has been asked.
    pub(super) outcome: Option<Result<(), Errno>>,
    /// Whether it is one datagram of a train that the kernel refused, and not for its size.
    pub(super) was_refused_whole: bool,
}

impl Train {
    /// How many bytes of `transmit` can be appended.
    fn room_for(&self, transmit: &Transmit<'_>, spacing: Spacing) -> usize {
        let (size, len) = (transmit.segment_size(), transmit.contents.len());
        let same_path = (self.destination, self.source, self.ecn)
            == (transmit.destination, transmit.source, transmit.ecn);
        let is_short_tail = len == size && size < self.segment_size;
        let is_open = !self.bytes.is_empty() && self.bytes.len().is_multiple_of(self.segment_size);
        let is_in_time = spacing
            .departure
            .is_none_or(|next| Some(next) < self.departure.map(|own| own + TRAIN_SPAN));
        if !(same_path && is_open && is_in_time && (size == self.segment_size || is_short_tail)) {
            return 0;
        }
        spacing
            .capacity(self.segment_size)
            .saturating_sub(self.bytes.len())
    }

    pub(super) fn retry(&self) -> Self {
        Self {
            outcome: None,
            ..self.clone()
        }
    }

    /// The same datagrams, each in a train of its own.
    pub(super) fn split(&self) -> impl Iterator<Item = Self> {
        self.bytes
            .clone()
            .step_by(self.segment_size)
            .map(|start| Self {
                bytes: start..self.bytes.end.min(start + self.segment_size),
                mark: self.mark.filter(|_| start == self.bytes.start),
                was_refused_whole: self.outcome != Some(Err(Errno::MSGSIZE)),
                ..self.retry()
            })
    }
}

#[derive(Default)]
pub(crate) struct SendQueue {
    bytes: Vec<u8>,
    pub(super) trains: Vec<Train>,
}

impl SendQueue {
    pub(crate) fn is_empty(&self) -> bool {
        self.trains.is_empty()
    }

    pub(crate) fn is_full(&self) -> bool {
        self.bytes.len() >= FULL_BYTES || self.trains.len() >= FULL_TRAINS
    }

    /// Whether some peer has one train right after another.
    pub(super) fn has_consecutive_trains(&self) -> bool {
        self.trains
            .windows(2)
            .any(|pair| pair[0].destination == pair[1].destination)
    }

    /// Tops up the last train if it goes the same way, and starts new ones for the rest. A report is of
    /// a train's first datagram, so one with a mark always starts a new train.
    pub(crate) fn push(
        &mut self,
        transmit: &Transmit<'_>,
        spacing: Spacing,
        mut mark: Option<u64>,
    ) {
        let mut start = self.bytes.len();
        self.bytes.extend_from_slice(transmit.contents);
        let end = self.bytes.len();
        if let Some(last) = self
            .trains
            .last_mut()
            .filter(|_| start < end && mark.is_none())
        {
            start = end.min(start + last.room_for(transmit, spacing));
            last.bytes.end = start;
            if start == end {
                return;
            }
        }
        let segment_size = transmit.segment_size();
        loop {
            let bytes = start..end.min(start + spacing.capacity(segment_size));
            start = bytes.end;
            self.trains.push(Train {
                destination: transmit.destination,
                source: transmit.source,
                ecn: transmit.ecn,
                segment_size,
                bytes,
                departure: spacing.departure,
                mark: mark.take(),
                outcome: None,
                was_refused_whole: false,
            });
            if start == end {
                return;
            }
        }
    }

    /// Replaces the trains with `unsettled`, which are made from them.
    pub(super) fn keep(&mut self, unsettled: &mut Vec<Train>) {
        self.trains.clear();
        self.trains.append(unsettled);
        if self.is_empty() {
            self.bytes.clear();
        }
    }

    /// `train` must be one of this batch's.
    pub(super) fn transmit(&self, train: &Train) -> Transmit<'_> {
        Transmit {
            destination: train.destination,
            ecn: train.ecn,
            contents: &self.bytes[train.bytes.clone()],
            segment_size: Some(train.segment_size).filter(|&size| size < train.bytes.len()),
            source: train.source,
        }
    }

    pub(crate) fn transmits(&self) -> impl Iterator<Item = Transmit<'_>> {
        self.trains.iter().map(|train| self.transmit(train))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn transmit(port: u16, contents: &[u8], segment_size: usize) -> Transmit<'_> {
        Transmit {
            destination: SocketAddr::from(([10, 0, 0, 2], port)),
            ecn: None,
            contents,
            segment_size: Some(segment_size),
            source: None,
        }
    }

    fn datagrams(transmit: &Transmit<'_>) -> Vec<(u16, Option<Ecn>, Vec<u8>)> {
        let datagram = |bytes: &[u8]| (transmit.destination.port(), transmit.ecn, bytes.to_vec());
        match transmit.contents {
            [] => vec![datagram(&[])],
            contents => contents
                .chunks(transmit.segment_size())
                .map(datagram)
                .collect(),
        }
    }

    #[test]
    fn a_stacks_short_trains_merge_into_full_ones() {
        let mut batch = SendQueue::default();
        while !batch.is_full() {
            batch.push(&transmit(1, &[0; 14_520], 1452), Spacing::NONE, None);
        }
        let lengths: Vec<_> = batch.transmits().map(|t| t.datagram_count()).collect();
        assert_eq!(lengths, [45, 45]);
        batch.keep(&mut Vec::new());
        assert!(!batch.is_full());
    }

    #[test]
    fn a_train_stays_within_the_burst_and_a_millisecond_of_departures() {
        let lengths = |max_segments, departures: &[Option<u64>]| {
            let mut batch = SendQueue::default();
            for departure in departures
                .iter()
                .map(|micros| micros.map(Duration::from_micros))
            {
                batch.push(
                    &transmit(1, &[0; 1000], 100),
                    Spacing {
                        max_segments,
                        departure,
                    },
                    None,
                );
            }
            batch
                .transmits()
                .map(|t| t.datagram_count())
                .collect::<Vec<_>>()
        };
        assert_eq!(lengths(16, &[None; 4]), [16, 16, 8]);
        assert_eq!(
            lengths(64, &[0, 400, 999, 1000, 3000].map(Some)),
            [30, 10, 10]
        );
    }

    #[test]
    fn merging_and_splitting_never_change_the_datagrams() {
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..500 {
            let (mut batch, mut expected) = (SendQueue::default(), Vec::new());
            for _ in 0..rng.usize(1..30) {
                let size = rng
                    .choice([1, 100, 1200, 1200, 1200, 1452, 40_000])
                    .unwrap();
                let tail = rng.choice([0, 0, 0, size / 2]).unwrap();
                let len = (size * rng.usize(0..11) + tail).min(90_000);
                let contents: Vec<u8> = (0..len).map(|_| rng.u8(..)).collect();
                let mut transmit = transmit(rng.choice([1, 1, 1, 2]).unwrap(), &contents, size);
                transmit.ecn = (rng.u8(..) < 30).then_some(Ecn::Ect0);
                expected.extend(datagrams(&transmit));
                batch.push(&transmit, Spacing::NONE, None);
            }
            for train in batch.transmits() {
                assert!(train.contents.len() <= MAX_TRAIN_BYTES);
                assert!(train.datagram_count() <= MAX_SEGMENTS);
            }
            assert!(
                batch
                    .transmits()
                    .flat_map(|t| datagrams(&t))
                    .eq(expected.clone())
            );

            expected.retain(|(_, _, bytes)| !bytes.is_empty());
            let alone = batch.trains.iter().flat_map(Train::split);
            assert!(
                alone
                    .flat_map(|t| datagrams(&batch.transmit(&t)))
                    .eq(expected)
            );
        }
    }
}
