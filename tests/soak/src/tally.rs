//! Counts what the soak did.

use std::{
    fmt,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

/// A run in which one of these never happened proves nothing about it, and fails.
#[derive(Clone, Copy)]
pub(crate) enum Event {
    Connection,
    Download,
    AbandonedDownload,
    ByteCompared,
    Upload,
    ByteUploaded,
    Migration,
    LossySpell,
    LostToServer,
    LostToClient,
    JunkBurst,
    JunkDatagram,
    LinkFlap,
    Stall,
    GreedyConnection,
    SilentConnection,
}

impl Event {
    pub(crate) const ALL: [Self; 16] = [
        Self::Connection,
        Self::Download,
        Self::AbandonedDownload,
        Self::ByteCompared,
        Self::Upload,
        Self::ByteUploaded,
        Self::Migration,
        Self::LossySpell,
        Self::LostToServer,
        Self::LostToClient,
        Self::JunkBurst,
        Self::JunkDatagram,
        Self::LinkFlap,
        Self::Stall,
        Self::GreedyConnection,
        Self::SilentConnection,
    ];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Connection => "connections",
            Self::Download => "downloads",
            Self::AbandonedDownload => "downloads abandoned on purpose",
            Self::ByteCompared => "bytes downloaded and compared",
            Self::Upload => "uploads",
            Self::ByteUploaded => "bytes uploaded and hashed",
            Self::Migration => "migrations",
            Self::LossySpell => "spells of loss",
            Self::LostToServer => "batches lost towards the server",
            Self::LostToClient => "batches lost towards the client",
            Self::JunkBurst => "bursts of junk",
            Self::JunkDatagram => "datagrams of junk",
            Self::LinkFlap => "link flaps",
            Self::Stall => "stalls",
            Self::GreedyConnection => "greedy connections",
            Self::SilentConnection => "of those, fallen silent",
        }
    }
}

#[derive(Default)]
pub(crate) struct Tally([AtomicU64; Event::ALL.len()]);

impl Tally {
    pub(crate) fn add(&self, event: Event, count: u64) {
        self.0[event as usize].fetch_add(count, Relaxed);
    }

    pub(crate) fn get(&self, event: Event) -> u64 {
        self.0[event as usize].load(Relaxed)
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for event in Event::ALL {
            writeln!(f, "{:<32}{:>14}", event.name(), self.get(event))?;
        }
        Ok(())
    }
}
