//! Stands in for `steering/` without the `xdp` feature. Loading fails, so nothing else is reached.

use std::{
    net::SocketAddr,
    num::NonZeroU32,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
    time::Duration,
};

use super::{Slot, rules::Rules};
use crate::{
    error::Error,
    host::{drivers::XskMode, link::Link, privilege::missing_feature},
    packet::{
        cid::CidCodec,
        counters::{Arrivals, Counters},
        lease::{Asker, NoLease, Terms},
        topology::{Groups, LaneId, Listener, NicQueues, Topology},
    },
};

pub(crate) fn program_name(_: u32) -> Option<String> {
    None
}

pub(crate) fn check_slot(_: &Slot, _: &str) -> Result<(), Error> {
    Err(missing_feature("a tail call"))
}

pub(crate) fn attach_idle_program(_: &Link) -> Result<OwnedFd, Error> {
    Err(missing_feature("holding a NIC"))
}

pub(crate) enum Steering {}
pub(crate) enum Tenancy {}

macro_rules! unreachable_methods {
    ($(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {$(
        pub(crate) fn $name(&self, $(_: $argument),*) $(-> $result)? {
            match *self {}
        }
    )*};
}

impl Steering {
    pub(crate) fn load(_: Topology, _: &CidCodec) -> Result<Self, Error> {
        Err(missing_feature("a BPF program"))
    }

    unreachable_methods! {
        fn attach_xdp(&Link) -> Result<OwnedFd, Error>;
        fn verify_xdp() -> Result<(), Error>;
        fn install_xdp(&OwnedFd) -> Result<(), Error>;
        fn install_entry(&OwnedFd) -> Result<(), Error>;
        fn enter_slot(&Slot, &str) -> Result<Tenancy, Error>;
        fn arrivals() -> Result<Arrivals, Error>;
        fn attach_reuseport(&[impl AsFd]) -> Result<(), Error>;
        fn attach_filter(&[impl AsFd]) -> Result<(), Error>;
        fn release_sockets();
        fn shed_above(Option<NonZeroU32>) -> Result<(), Error>;
        fn set_rules(&Rules) -> Result<(), Error>;
        fn set_older_generations(u64) -> Result<(), Error>;
        fn attach_witness(&[impl AsFd]) -> Result<(), Error>;
        fn start_leasing(Terms, &[Listener]) -> Result<(), Error>;
        fn void_leases() -> Result<(), Error>;
        fn bar_inbound_leases(u8) -> Result<(), Error>;
        fn add_flow(SocketAddr, SocketAddr, Asker) -> bool;
        fn remove_flow(SocketAddr, SocketAddr, Asker);
        fn count_port(u16, i32) -> Result<(), Error>;
        fn why_no_lease(SocketAddr, SocketAddr, Duration, &mut u64) -> Option<NoLease>;
        fn groups() -> Arc<Groups>;
        fn add_xsk(NicQueues<'_>, u32, LaneId, BorrowedFd<'_>, XskMode) -> Result<(), Error>;
        fn open_queues(NicQueues<'_>, u16) -> Result<(), Error>;
        fn close_queues(usize) -> Result<(), Error>;
        fn outcomes() -> Result<Counters, Error>;
        fn steered_to(u32) -> Result<Counters, Error>;
        fn shed_from(u64) -> Result<u64, Error>;
    }
}

impl Tenancy {
    unreachable_methods! {
        fn is_replaced(&Slot, &str) -> bool;
    }
}
