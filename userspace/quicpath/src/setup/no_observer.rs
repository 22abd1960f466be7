//! Stands in for `observer/` without the `observe` feature. No builder can ask for one then.

use std::{net::SocketAddr, os::fd::OwnedFd};

use super::{builder::Observation, monitor::Monitor};
use crate::{
    bpf::{rules::Rules, sources::Sources},
    error::Error,
    fallback::Fallbacks,
    takeover::{handover::WorkerSignals, predecessor::Predecessor},
};

pub(super) fn answer_for_endpoint(_: Monitor, _: SocketAddr) -> Option<tokio::task::AbortHandle> {
    None
}

pub(super) enum Observer {}

impl Observer {
    pub(super) fn check(_: Observation, _: bool) -> Result<(), Error> {
        Ok(())
    }

    pub(super) fn open(
        _: Observation,
        _: SocketAddr,
        _: Option<&mut Predecessor>,
        _: &mut Rules,
        _: &Fallbacks,
    ) -> Result<Self, Error> {
        Err(Error::unavailable(
            "this build lacks quicpath's cargo feature `observe`",
            "add it in Cargo.toml",
        ))
    }

    pub(super) fn bequests(&self) -> Result<Vec<(String, OwnedFd)>, Error> {
        match *self {}
    }

    pub(super) fn start(&self, _: Monitor, _: Sources, _: &[SocketAddr], _: WorkerSignals) {
        match *self {}
    }
}
