//! The table of flows whose leases the BPF programs grant on the way in.

use std::{
    collections::{self, hash_map::Entry},
    io,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use aya::maps::{HashMap, MapData};
use quicpath_ebpf::{QP_UNCONFIRMED, qp_address, qp_flow, qp_lease};

use super::Steering;
use crate::{
    error::{Error, root_cause},
    host::clock::monotonic_epoch,
    packet::{
        lease::{NoLease, Terms},
        topology::{LaneId, Listener},
    },
    sync::lock,
};

/// It has a lock of its own, because workers use it.
pub(super) struct LeaseTable {
    pub(super) map: HashMap<MapData, qp_flow, qp_lease>,
    /// How many more lanes than one have asked for a flow.
    pub(super) sharers: collections::HashMap<qp_flow, u32>,
}

impl Steering {
    /// `listeners` has the client ports last.
    pub(crate) fn start_leasing(&self, terms: Terms, listeners: &[Listener]) -> Result<(), Error> {
        self.with_map("qp_listeners", |map| {
            let mut map = HashMap::<_, u32, u32>::try_from(map)?;
            (0..).zip(listeners).try_for_each(|(index, listener)| {
                let port = u32::from(listener.address.port());
                map.insert(port, self.topology.listeners.min(index), 0)
            })
        })?;
        let start = terms.start.saturating_duration_since(monotonic_epoch());
        self.configure(|config| {
            config.term = terms.len.as_nanos() as u64;
            config.term_phase = (start.as_nanos() % terms.len.as_nanos()) as u64;
        })
    }

    pub(crate) fn void_leases(&self) -> Result<(), Error> {
        self.configure(|_| {})
    }

    pub(crate) fn bar_inbound_leases(&self, is_barred: bool) -> Result<(), Error> {
        if self.config()?.bars_leases == u32::from(is_barred) {
            return Ok(());
        }
        self.configure(|config| config.bars_leases = is_barred.into())
    }

    /// Has the programs observe the flow from now on. False if the table is full.
    pub(crate) fn add_flow(&self, peer: SocketAddr, local: SocketAddr, lane: LaneId) -> bool {
        const ONLY_IF_NEW: u64 = 1;
        let lease = qp_lease {
            listener: lane.listener,
            asker: lane.worker,
            ..Default::default()
        };
        let (mut table, flow) = (lock(&self.leases), key(peer, local));
        match table.map.insert(flow, lease, ONLY_IF_NEW) {
            Err(error) if root_cause(&error).kind() == io::ErrorKind::AlreadyExists => {
                *table.sharers.entry(flow).or_default() += 1;
                true
            }
            inserted => inserted.is_ok(),
        }
    }

    pub(crate) fn remove_flow(&self, peer: SocketAddr, local: SocketAddr) {
        let (table, flow) = (&mut *lock(&self.leases), key(peer, local));
        match table.sharers.entry(flow) {
            Entry::Occupied(mut more) if *more.get() > 1 => *more.get_mut() -= 1,
            Entry::Occupied(one_more) => _ = one_more.remove(),
            // It fails only if the operator has deleted the entry.
            Entry::Vacant(_) => _ = table.map.remove(&flow),
        }
    }

    /// For a flow that has kept coming by the kernel socket since the last call, which left
    /// something in `memo`.
    pub(crate) fn why_no_lease(
        &self,
        peer: SocketAddr,
        local: SocketAddr,
        term: Duration,
        memo: &mut u64,
    ) -> Option<NoLease> {
        let lease = lock(&self.leases).map.get(&key(peer, local), 0).ok()?;
        if std::mem::replace(memo, lease.passed_at) == lease.passed_at {
            // Under a lease, XDP's counters say why it passes a frame.
            (lease.until <= (monotonic_epoch().elapsed().as_nanos() as u64))
                .then_some(NoLease::Unseen)
        } else if u32::from(lease.state) == QP_UNCONFIRMED
            && lease.passed > 1
            && lease.last_passed != lease.last_arrived
        {
            Some(NoLease::Rewritten)
        } else {
            (u128::from(lease.run) == term.as_nanos()).then_some(NoLease::Dropped)
        }
    }
}

pub(super) fn key(peer: SocketAddr, local: SocketAddr) -> qp_flow {
    let address = |ip| qp_address {
        octets: match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        },
    };
    qp_flow {
        source: address(peer.ip()),
        destination: address(local.ip()),
        source_port: peer.port().into(),
        destination_port: local.port().into(),
    }
}
