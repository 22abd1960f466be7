//! What both directions of a lease have in common: when it ends, and why it may be refused.
//!
//! A *lease* lets one flow use the fast path in one direction until the present *term* ends. A flow
//! earns it by a *run*: for a while, all its packets take the kernel and are seen to get through.

use std::{
    fmt,
    net::SocketAddr,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::topology::LaneId;

/// A flow's first run lasts this part of a term, and one for a renewal that part.
pub(crate) const FIRST_RUN: u32 = 16;
pub(crate) const RENEWAL_RUN: u32 = 100;
/// A first run also has this many datagrams, unless they would take longer than a term. That uses up
/// the burst that a rate limit allows.
pub(crate) const FIRST_PACKETS: u32 = 256;
/// A lease allows this many times the rate of its run. Without a bound, a peer could keep to a rate
/// limit only while it is observed.
pub(crate) const HEADROOM: u32 = 4;
/// For each lane. Any more flows stay on the kernel.
pub(crate) const MAX_FLOWS: usize = 16_384;

/// All leases end together, so that a rate limit sees the whole load while they are renewed.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Terms {
    pub(crate) start: Instant,
    pub(crate) len: Duration,
}

impl Terms {
    /// The end of the term that `time` lies in.
    pub(crate) fn end_after(self, time: Instant) -> Instant {
        let elapsed = time.saturating_duration_since(self.start).as_nanos() % self.len.as_nanos();
        time + (self.len - Duration::from_nanos(elapsed as u64))
    }
}

/// A lane that asks for leases.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Asker {
    pub(crate) lane: LaneId,
    /// That of its socket, if the lane is a seat.
    pub(crate) seat_cookie: Option<u64>,
}

#[cfg(test)]
impl Asker {
    pub(crate) fn worker(listener: u32, worker: u32) -> Self {
        let (lane, seat_cookie) = (LaneId { listener, worker }, None);
        Self { lane, seat_cookie }
    }
}

/// A busy flow that stays on the kernel socket in one direction.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct KernelFlow {
    /// The other end.
    pub peer: SocketAddr,
    /// The index of the interface that the peer's packets arrive on, or zero if that is not known.
    pub interface: u32,
    /// Which of its packets.
    pub direction: Direction,
    /// Why they have no lease.
    pub reason: NoLease,
}

/// As seen from this host.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Direction {
    /// From the peer.
    In,
    /// To the peer.
    Out,
}

/// Why the fast path cannot repeat what the kernel does to a flow.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum NoLease {
    /// The host drops some of its packets, as a rate limit does.
    Dropped,
    /// The host changes an address, a port or the ECN field.
    Rewritten,
    /// A device on its way has a shaping qdisc or tc filters.
    Shaped,
    /// It does not cross one of our NICs as it is: it takes NAT, a tunnel or another interface.
    Unseen,
    /// Its frames or its NIC differ from packet to packet, or its VLAN tag cannot be told.
    Varies,
    /// The host has VLANs, and a NIC takes their tags off before XDP can compare them.
    TagsStripped,
    /// The table of flows is full.
    TableFull,
}

/// As `quicpath stats` says it of a flow.
impl fmt::Display for NoLease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Dropped => "the host drops some of its packets, as a rate limit does",
            Self::Rewritten => "the host changes its addresses, ports or ECN field",
            Self::Shaped => "a device has a shaping qdisc or tc filters",
            Self::Unseen => {
                "it does not cross the NIC as it is, but takes NAT, a tunnel or another interface"
            }
            Self::Varies => {
                "its frames or NIC differ from packet to packet, or its VLAN tag cannot be told"
            }
            Self::TagsStripped => {
                "the NIC strips VLAN tags before XDP sees them; turn `rxvlan` off with ethtool"
            }
            Self::TableFull => "the table of flows is full",
        })
    }
}
