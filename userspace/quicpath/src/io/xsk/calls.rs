//! Tells the operator whether packets arrive by the tail call. Only traffic can show that.

use std::time::{Duration, Instant};

use crate::{
    bpf::Slot,
    error::Error,
    fallback::{Extent, FallbackKind, Fallbacks},
    host::link::Link,
};

const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verdict {
    Unknown,
    Arriving,
    Absent,
}

#[derive(Clone, Copy)]
struct Reading {
    at: Instant,
    /// The packets that our program has seen, and those that the interface has.
    called: u64,
    received: u64,
}

pub(super) struct Calls {
    slot: Slot,
    fallbacks: Fallbacks,
    verdict: Verdict,
    last: Reading,
    next_look: Instant,
}

impl Calls {
    pub(super) fn new(slot: Slot, link: &Link, fallbacks: Fallbacks) -> Self {
        let at = Instant::now();
        let mut calls = Self {
            slot,
            fallbacks,
            verdict: Verdict::Unknown,
            last: Reading {
                at,
                called: 0,
                received: link.received.packets,
            },
            next_look: at + INTERVAL,
        };
        if link.xdp_program.is_none() {
            calls.note_absence(link);
        }
        calls
    }

    /// While packets arrive, only traffic on the kernel sockets is a reason to look again.
    pub(super) fn next_look(&self) -> Option<Instant> {
        (self.verdict != Verdict::Arriving).then_some(self.next_look)
    }

    /// `called` counts the runs of our program.
    pub(super) fn look(&mut self, link: Option<&Link>, called: u64) {
        self.next_look = Instant::now() + INTERVAL;
        if let Some(link) = link
            && called > self.last.called
        {
            self.read(link, called);
            if std::mem::replace(&mut self.verdict, Verdict::Arriving) != Verdict::Arriving {
                self.fallbacks.clear(FallbackKind::TailCall);
                tracing::info!("packets arrive by the tail call, through {}", self.slot);
            }
        }
    }

    /// The kernel sockets have had packets, and [`Self::look`] has just been called.
    pub(super) fn judge_silence(&mut self, link: &Link) {
        let has_traffic = link.received.packets != self.last.received;
        if self.verdict != Verdict::Absent && has_traffic && self.last.at.elapsed() >= INTERVAL {
            self.note_absence(link);
        }
    }

    fn read(&mut self, link: &Link, called: u64) {
        let (at, received) = (Instant::now(), link.received.packets);
        self.last = Reading {
            at,
            called,
            received,
        };
    }

    fn note_absence(&mut self, link: &Link) {
        let (name, slot) = (&link.name, &self.slot);
        let cause = match link.xdp_program {
            None => Error::unavailable(
                format!("{name} has no XDP program"),
                format!("attach the one that calls {slot}"),
            ),
            Some(id) => Error::unavailable(
                format!("the XDP program of {name} (ID {id}) has not called ours"),
                format!("have it pass our port's packets to {slot}"),
            ),
        };
        self.verdict = Verdict::Absent;
        (self.fallbacks).follow(
            FallbackKind::TailCall,
            "no packet arrives by the tail call",
            Extent::AllTraffic,
            Err(cause),
        );
    }
}
