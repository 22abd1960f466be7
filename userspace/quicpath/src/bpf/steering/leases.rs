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
        lease::{Asker, NoLease, Terms},
        topology::Listener,
    },
    sync::lock,
};

/// It has a lock of its own, because workers use it.
pub(super) struct LeaseTable {
    pub(super) map: HashMap<MapData, qp_flow, qp_lease>,
    /// How many more lanes than one have asked for a flow.
    pub(super) sharers: collections::HashMap<qp_flow, u32>,
}

impl LeaseTable {
    fn is_for(&self, flow: &qp_flow, seat: Asker) -> bool {
        (self.map.get(flow, 0)).is_ok_and(|lease| {
            (lease.listener, lease.asker) == (seat.lane.listener, seat.lane.worker)
                && Some(lease.socket) == seat.seat_cookie
        })
    }
}

impl Steering {
    pub(crate) fn start_leasing(&self, terms: Terms, listeners: &[Listener]) -> Result<(), Error> {
        for listener in listeners {
            self.count_port(listener.address.port(), 1)?;
        }
        let start = terms.start.saturating_duration_since(monotonic_epoch());
        self.configure(|config| {
            config.term = terms.len.as_nanos() as u64;
            config.term_phase = (start.as_nanos() % terms.len.as_nanos()) as u64;
        })
    }

    /// Notes that one more or one fewer of ours has this port.
    pub(crate) fn count_port(&self, port: u16, change: i32) -> Result<(), Error> {
        self.with_map("qp_listeners", |map| {
            let (mut map, port) = (HashMap::<_, u32, u32>::try_from(map)?, u32::from(port));
            match map.get(&port, 0).unwrap_or(0).saturating_add_signed(change) {
                0 => map.remove(&port),
                count => map.insert(port, count, 0),
            }
        })
    }

    pub(crate) fn void_leases(&self) -> Result<(), Error> {
        self.configure(|_| {})
    }

    /// With a bit for each NIC, by its position.
    pub(crate) fn bar_inbound_leases(&self, nics: u8) -> Result<(), Error> {
        if self.config()?.barred_nics == u64::from(nics) {
            return Ok(());
        }
        self.configure(|config| config.barred_nics = nics.into())
    }

    /// Has the programs observe the flow from now on. False if the table is full.
    ///
    /// A listener's workers share a flow. A seat takes it from any other, since the kernel has just
    /// given it to that seat's socket.
    pub(crate) fn add_flow(&self, peer: SocketAddr, local: SocketAddr, asker: Asker) -> bool {
        const ONLY_IF_NEW: u64 = 1;
        let lease = qp_lease {
            listener: asker.lane.listener,
            asker: asker.lane.worker,
            socket: asker.seat_cookie.unwrap_or(0),
            ..Default::default()
        };
        let (mut table, flow) = (lock(&self.leases), key(peer, local));
        if asker.seat_cookie.is_some() {
            return table.is_for(&flow, asker) || table.map.insert(flow, lease, 0).is_ok();
        }
        match table.map.insert(flow, lease, ONLY_IF_NEW) {
            Err(error) if root_cause(&error).kind() == io::ErrorKind::AlreadyExists => {
                *table.sharers.entry(flow).or_default() += 1;
                true
            }
            inserted => inserted.is_ok(),
        }
    }

    pub(crate) fn remove_flow(&self, peer: SocketAddr, local: SocketAddr, asker: Asker) {
        let (table, flow) = (&mut *lock(&self.leases), key(peer, local));
        if asker.seat_cookie.is_some() && !table.is_for(&flow, asker) {
            return;
        }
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
