//! The sends that the kernel is to report on, and what its reports say of each.

use std::{
    collections::{HashMap, hash_map::Entry},
    hash::BuildHasher,
    net::SocketAddr,
    time::{Duration, Instant},
};

use lru::DefaultHasher;

use super::lease::Path;
use crate::{
    host::{devices::Devices, link::Tagging},
    io::udp::socket::Report,
    packet::{
        datagram::{Ecn, Transmit},
        headers::{SentFrame, parse_sent},
        lease::NoLease,
    },
};

const MAX_WITNESSES: usize = 4096;
/// A send that takes longer to reach the NIC counts as lost.
const PATIENCE: Duration = Duration::from_millis(250);
/// A send is known by this much of its start, which reaches past the longest connection ID.
const MARKED_LEN: usize = 32;

/// One send, as it was addressed.
pub(super) struct Witness {
    pub(super) peer: SocketAddr,
    pub(super) run_number: u32,
    local: SocketAddr,
    ecn: u8,
    deadline: Instant,
    /// What the devices so far add to it.
    chain: Chain,
}

#[derive(Clone, Copy)]
struct Chain {
    mtu: u32,
    vlan: Option<u16>,
    last_device: u32,
}

/// `Ok(None)` if the send tells nothing.
pub(super) type Outcome = Result<Option<Path>, NoLease>;

#[derive(Default)]
pub(super) struct Witnesses {
    by_mark: HashMap<u64, Witness, DefaultHasher>,
    next_deadline: Option<Instant>,
}

impl Witnesses {
    pub(super) fn is_empty(&self) -> bool {
        self.by_mark.is_empty()
    }

    /// Returns the send's mark, if there is room for it and `join_run` takes it.
    pub(super) fn add(
        &mut self,
        now: Instant,
        transmit: &Transmit<'_>,
        local: SocketAddr,
        join_run: impl FnOnce() -> Option<u32>,
    ) -> Option<u64> {
        // One report has a train whole, and another only its first datagram.
        let is_ambiguous = transmit.datagram_count() > 1 && transmit.segment_size() < MARKED_LEN;
        if is_ambiguous || self.by_mark.len() >= MAX_WITNESSES {
            return None;
        }
        let mark = self.mark(transmit.contents);
        let Entry::Vacant(entry) = self.by_mark.entry(mark) else {
            return None;
        };
        entry.insert(Witness {
            peer: transmit.destination,
            run_number: join_run()?,
            local,
            ecn: Ecn::bits(transmit.ecn),
            deadline: now + PATIENCE,
            chain: Chain {
                mtu: u32::MAX,
                vlan: None,
                last_device: 0,
            },
        });
        self.next_deadline.get_or_insert(now + PATIENCE);
        Some(mark)
    }

    fn mark(&self, payload: &[u8]) -> u64 {
        (self.by_mark.hasher()).hash_one(payload.get(..MARKED_LEN).unwrap_or(payload))
    }

    /// Returns the send that this report settles. `rings` has the NIC of each TX ring.
    pub(super) fn hear(
        &mut self,
        report: Report<'_>,
        devices: &Devices,
        rings: &[u32],
    ) -> Option<(Witness, Outcome)> {
        match report {
            Report::TooLong { mark } => Some((self.by_mark.remove(&mark)?, Ok(None))),
            Report::Refused { mark, .. } => Some((self.by_mark.remove(&mark?)?, Ok(None))),
            Report::Entered { device, frame } => {
                let mark = self.mark(parse_sent(frame)?.payload);
                let witness = self.by_mark.get_mut(&mark)?;
                match witness.chain.through(device, devices) {
                    Ok(chain) => witness.chain = chain,
                    Err(reason) => return Some((self.by_mark.remove(&mark)?, Err(reason))),
                }
                None
            }
            Report::Left { device, frame } => {
                let frame = parse_sent(frame)?;
                let witness = self.by_mark.remove(&self.mark(frame.payload))?;
                let outcome = witness.path(&frame, device, rings);
                Some((witness, outcome.map(Some)))
            }
        }
    }

    /// Gives up on the sends that are overdue.
    pub(super) fn expire(&mut self, now: Instant, mut settle: impl FnMut(Witness, Outcome)) {
        if self.next_deadline.is_none_or(|deadline| now < deadline) {
            return;
        }
        for (_, witness) in self.by_mark.extract_if(|_, it| it.deadline <= now) {
            settle(witness, Err(NoLease::Unseen));
        }
        self.next_deadline = self.by_mark.values().map(|it| it.deadline).min();
    }
}

impl Chain {
    fn through(self, index: u32, devices: &Devices) -> Result<Self, NoLease> {
        let device = devices.get(index).ok_or(NoLease::Unseen)?;
        if device.shaping.outbound {
            return Err(NoLease::Shaped);
        }
        Ok(Self {
            mtu: self.mtu.min(device.mtu),
            vlan: match (self.vlan, device.tagging) {
                (vlan, Tagging::None) => vlan,
                (None, Tagging::Vlan(id)) => Some(id),
                _ => return Err(NoLease::Varies),
            },
            last_device: index,
        })
    }
}

impl Witness {
    fn path(&self, frame: &SentFrame<'_>, nic: u32, rings: &[u32]) -> Result<Path, NoLease> {
        let plain = |address: SocketAddr| (address.ip().to_canonical(), address.port());
        if (frame.hop.source, frame.source_port) != plain(self.local)
            || plain(frame.destination) != plain(self.peer)
            || frame.ecn != self.ecn
            || frame.may_fragment
        {
            return Err(NoLease::Rewritten);
        }
        let chain = self.chain;
        let ring = rings
            .iter()
            .position(|&ours| ours == nic && chain.last_device == nic);
        // Without the NIC's offload, the tag is in the frame by now.
        if frame.hop.vlan.is_some() && frame.hop.vlan != chain.vlan {
            return Err(NoLease::Varies);
        }
        let mut hop = frame.hop;
        (hop.vlan, hop.mtu) = (chain.vlan, chain.mtu.try_into().unwrap_or(u16::MAX));
        Ok(Path {
            ring: ring.ok_or(NoLease::Unseen)?,
            hop,
        })
    }
}
