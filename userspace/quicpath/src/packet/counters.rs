//! A lane's counters. To add one, name it in the list below and describe it in `docs/counters.md`.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::{Serialize, Serializer};

/// Written by one thread at a time, so adding needs no atomic instruction.
#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    pub(crate) fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Relaxed);
    }

    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    /// For the kernel's own counts, which readers copy here so that they outlast the socket.
    pub(crate) fn raise_to(&self, total: u64) {
        self.0.fetch_max(total, Relaxed);
    }
}

macro_rules! lane_counters {
    ($($name:ident,)*) => {
        /// `docs/counters.md` says what each one counts. No two lanes share a cache line.
        #[derive(Default)]
        #[repr(align(128))]
        pub(crate) struct LaneCounters {
            $(pub(crate) $name: Counter,)*
        }

        impl LaneCounters {
            pub(crate) fn named(&self) -> impl IntoIterator<Item = (&'static str, u64)> {
                [$((stringify!($name), self.$name.get()),)*]
            }
        }
    };
}

lane_counters! {
    rx_xsk,
    rx_socket,
    rx_bytes,
    strays_forwarded,
    strays_received,
    resets_shared,
    resets_not_shared,
    to_older_process,
    tx_bytes,
    tx_ring,
    tx_ring_kicks,
    tx_socket,
    tx_socket_trains,
    tx_socket_batches,
    tx_blocked,
    tx_contended,
    tx_over_rate,
    tx_unsegmented,
    off_ring_trains,
    off_ring_no_lease,
    off_ring_observed,
    off_ring_refused,
    off_ring_too_long,
    busy_polls,
    naps,
    uring_enters,
    uring_receives_armed,
    drop_rx_ring_full,
    drop_rx_no_frame,
    drop_rx_socket,
    drop_rx_malformed,
    drop_rx_mapped_source,
    drop_rx_denied,
    drop_rx_draining,
    drop_stray,
    drop_to_other_process,
    drop_from_newer_process,
    drop_tx_too_long,
    drop_tx_refused,
    drop_tx_device,
    drop_rings_replaced,
    drop_capture,
}

/// What the XDP program has seen of an interface's frames, the host's own too.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Arrivals {
    pub(crate) frames: u64,
    /// The longest frame that held all of its IP packet, or zero if all were short.
    pub(crate) longest_whole: u32,
    /// How many frames ended before their IP packet did, and at what length.
    pub(crate) cut: u64,
    pub(crate) cut_at: u32,
}

/// Named values in a fixed order. Later releases may add names.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Counters(Vec<(&'static str, u64)>);

impl Counters {
    /// The value with this name, if there is one.
    pub fn get(&self, name: &str) -> Option<u64> {
        self.iter()
            .find_map(|(known, value)| (known == name).then_some(value))
    }

    /// Every name with its value.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> + '_ {
        self.0.iter().copied()
    }

    pub(crate) fn add(&mut self, values: impl IntoIterator<Item = (&'static str, u64)>) {
        for (name, amount) in values {
            match self.0.iter_mut().find(|(known, _)| *known == name) {
                Some((_, value)) => *value += amount,
                None => self.0.push((name, amount)),
            }
        }
    }
}

impl Serialize for Counters {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}
