//! Stands in for `steering/` without the `xdp` feature. Loading fails, so nothing else is reached.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::thread::CapabilitySet;

use super::{
    rules::{Defence, Rules},
    slot::Slot,
};
use crate::{
    error::Error,
    host::{drivers::XskMode, link::Link, lookup::HostAddress},
    packet::{
        cid::CidCodec,
        counters::{Arrivals, Counters},
        headers::Mac,
        listener::Listener,
        topology::{LaneId, Topology},
    },
};

pub(crate) fn require_bpf(_: CapabilitySet, needed_by: &'static str) -> Result<(), Error> {
    Err(missing_feature(needed_by))
}

fn missing_feature(needed_by: &str) -> Error {
    Error::unavailable(
        format!("{needed_by} needs quicpath's cargo feature `xdp`, which this build lacks"),
        "add `features = [\"xdp\"]` to quicpath in Cargo.toml",
    )
}

pub(crate) fn xdp_features(_: &Link) -> Option<u64> {
    None
}

pub(crate) fn possible_cpus() -> u32 {
    1
}

pub(crate) fn find_bpf_link(_: &Link, _: &CidCodec) -> Option<OwnedFd> {
    None
}

pub(crate) fn program_name(_: u32) -> Option<String> {
    None
}

pub(crate) fn check_slot(_: &Slot, _: &str) -> Result<(), Error> {
    Err(missing_feature("a tail call"))
}

pub(crate) enum Steering {}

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
        fn attach_xdp(&Link) -> Result<(), Error>;
        fn verify_xdp() -> Result<(), Error>;
        fn adopt_bpf_link(OwnedFd);
        fn share_bpf_link() -> Option<OwnedFd>;
        fn install_xdp() -> Result<(), Error>;
        fn detach_xdp();
        fn enter_slot(&Slot, &str) -> Result<(), Error>;
        fn is_slot_replaced(&Slot, &str) -> bool;
        fn arrivals() -> Result<Arrivals, Error>;
        fn attach_reuseport(&[impl AsFd]) -> Result<(), Error>;
        fn attach_filter(&[impl AsFd]) -> Result<(), Error>;
        fn release_sockets();
        fn defend(&Defence) -> Result<(), Error>;
        fn set_rules(&Rules) -> Result<(), Error>;
        fn set_older_generations(u64) -> Result<(), Error>;
        fn set_addresses(&[HostAddress], &[Listener]) -> Result<(), Error>;
        fn set_macs(Mac, &[Link]) -> Result<(), Error>;
        fn add_xsk(u32, LaneId, u32, BorrowedFd<'_>, XskMode) -> Result<(), Error>;
        fn open_queues(&[u32], u16) -> Result<(), Error>;
        fn close_queues() -> Result<(), Error>;
        fn outcomes() -> Result<Counters, Error>;
        fn steered_to(u32) -> Result<[(&'static str, u64); 2], Error>;
        fn shed_from(u64) -> Result<u64, Error>;
    }
}
