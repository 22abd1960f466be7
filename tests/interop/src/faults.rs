//! What the network does to each datagram. Datagrams and times go in, and decisions come out.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use crate::wire::{self, Fate, Kind, Side};

const SEED: u64 = 9000;
const PERCENT_HARMED: u8 = 3;
const OUTAGE: Duration = Duration::from_secs(1);
const SILENCE: Duration = Duration::from_millis(300);
const LATENCY: Duration = Duration::from_millis(2);
const LONG_LATENCY: Duration = Duration::from_millis(100);
/// The count of the server's datagrams at which a download is well under way.
const MIDWAY: usize = 40;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fault {
    None,
    /// A long way to the server, so that a client has time to send its request in 0-RTT.
    Distance,
    /// Hits each side's first datagram, and its first with a Handshake packet after that.
    Handshake(Fate),
    /// Hits each side's third datagram with a short header, and a few percent of the others.
    Transfer(Fate),
    /// Drops everything for a while, midway.
    Blackhole,
    /// Drops the client's first answers, so that its address stays unvalidated.
    SilentClient,
    /// The NAT forgets its mapping midway.
    NewPort,
    NewAddress,
}

pub(crate) struct Network {
    pub(crate) fault: Fault,
    random: fastrand::Rng,
    /// Each side's datagrams with a short header.
    counts: [usize; 2],
    harmed: HashSet<(Side, Kind)>,
    began: Option<Instant>,
}

impl Network {
    pub(crate) fn new(fault: Fault) -> Self {
        Self {
            fault,
            random: fastrand::Rng::with_seed(SEED),
            counts: [0; 2],
            harmed: HashSet::new(),
            began: None,
        }
    }

    pub(crate) fn latency(&self) -> Duration {
        match self.fault {
            Fault::Distance => LONG_LATENCY,
            _ => LATENCY,
        }
    }

    /// Whether the NAT changes its mapping now, which it does once.
    pub(crate) fn rebinds(&mut self, now: Instant) -> bool {
        let rebinds = matches!(self.fault, Fault::NewPort | Fault::NewAddress)
            && self.is_midway()
            && self.began.is_none();
        if rebinds {
            self.began = Some(now);
        }
        rebinds
    }

    pub(crate) fn fate(&mut self, sender: Side, datagram: &[u8], now: Instant) -> Fate {
        let kinds = Vec::from_iter(wire::split(datagram).map(|packet| packet.kind));
        let is_short = kinds == [Kind::OneRtt];
        self.counts[sender as usize] += usize::from(is_short);
        let (harm, is_hit) = match self.fault {
            Fault::Handshake(harm) => {
                let is_first = |kind| kinds.contains(&kind) && self.harmed.insert((sender, kind));
                (
                    harm,
                    [Kind::Initial, Kind::Handshake].into_iter().any(is_first),
                )
            }
            Fault::Transfer(harm) if is_short => {
                let is_unlucky = self.random.u8(..100) < PERCENT_HARMED;
                (harm, is_unlucky || self.counts[sender as usize] == 3)
            }
            Fault::Blackhole if self.is_midway() => {
                (Fate::Dropped, now < *self.began.get_or_insert(now) + OUTAGE)
            }
            Fault::SilentClient if sender == Side::Server => {
                self.began.get_or_insert(now);
                (Fate::Dropped, false)
            }
            Fault::SilentClient => (
                Fate::Dropped,
                self.began.is_some_and(|began| now < began + SILENCE),
            ),
            _ => (Fate::Dropped, false),
        };
        if is_hit { harm } else { Fate::Delivered }
    }

    /// Changes one byte in each packet, clear of its header's plain fields.
    pub(crate) fn corrupt(&mut self, datagram: &mut [u8]) {
        let lengths =
            Vec::from_iter(wire::split(datagram).map(|it| (it.bytes.len(), it.rest.len())));
        let mut end = 0;
        for (whole, protected) in lengths {
            end += whole;
            datagram[end - 1 - self.random.usize(..protected.max(1))] ^= self.random.u8(1..);
        }
    }

    fn is_midway(&self) -> bool {
        self.counts[Side::Server as usize] >= MIDWAY
    }
}
