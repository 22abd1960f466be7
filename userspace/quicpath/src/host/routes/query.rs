//! A question about the next hop to a peer, and its answer.

use std::{
    net::{IpAddr, SocketAddr},
    sync::{Arc, OnceLock},
    time::Duration,
};

use crate::packet::headers::NextHop;

/// How would the kernel send to `peer`? Ports are included because rules and ECMP may use them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Query {
    pub(crate) peer: SocketAddr,
    pub(crate) source: Option<IpAddr>,
    pub(crate) source_port: u16,
}

/// Why only the kernel can send to a peer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum NoHop {
    /// Not known yet.
    Unresolved,
    /// The route leaves by another interface or a tunnel, or there is none.
    OtherRoute,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Answer {
    pub(crate) hop: Result<NextHop, NoHop>,
    /// The answer is void once [`Routes::epoch`] differs from this.
    pub(crate) epoch: u64,
    pub(crate) ask_again_in: Duration,
}

pub(crate) type Ticket = Arc<OnceLock<Answer>>;

/// A source of next hops that never blocks.
pub(crate) trait Routes {
    /// Changes whenever an earlier answer may have become wrong.
    fn epoch(&self) -> u64;

    /// `None` if too many queries are waiting.
    fn ask(&self, query: Query) -> Option<Ticket>;
}
