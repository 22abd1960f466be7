//! What the tests in `io/program_tests/` need of the loaded object, and nothing else does.

use std::net::SocketAddr;

use aya::{
    maps::ReusePortSockArray,
    programs::{TestRun, TestRunOptions, Xdp},
};

use super::{Steering, leases::key, loaded};
use crate::{packet::topology::Topology, sync::lock};

impl Steering {
    pub(crate) fn topology(&self) -> Topology {
        Topology {
            seats: 0,
            ..self.topology
        }
    }

    /// Returns the XDP program's verdict.
    pub(crate) fn run_xdp(&self, name: &'static str, options: TestRunOptions<'_>) -> u32 {
        let mut object = lock(&self.object);
        let program = loaded(&mut object, name, Xdp::load).unwrap();
        program.test_run(options).unwrap().return_value
    }

    /// Makes a lease that never ends, for the link of the flow's last frame. False without one.
    pub(crate) fn force_lease(&self, peer: SocketAddr, local: SocketAddr) -> bool {
        let (map, flow) = (&mut lock(&self.leases).map, key(peer, local));
        let mut lease = map.get(&flow, 0).unwrap();
        (lease.until, lease.allowance) = (u64::MAX, u64::MAX);
        (lease.last_arrived, lease.unmarked) = (lease.last_passed, 0);
        lease.passed_at > 0 && map.insert(flow, lease, 0).is_ok()
    }

    /// Stands in for the socket filter, for the flows that have such a lease.
    pub(crate) fn force_arrivals(&self) {
        let map = &mut lock(&self.leases).map;
        for (flow, mut lease) in Vec::from_iter(map.iter().flatten()) {
            if lease.until == u64::MAX {
                lease.last_arrived = lease.last_passed;
                map.insert(flow, lease, 0).unwrap();
            }
        }
    }

    pub(crate) fn remove_socket(&self, slot: u32) {
        self.with_map("qp_sockets", |map| {
            ReusePortSockArray::try_from(map)?.clear_index(&slot)
        })
        .unwrap();
    }

    /// A budget for junk then takes hours to gain one packet.
    pub(crate) fn stop_refilling_budgets(&self) {
        self.configure(|config| config.junk_interval = 1 << 44)
            .unwrap();
    }
}
