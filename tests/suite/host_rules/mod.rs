//! Whatever a host does to a flow on a plain socket, it does to that flow on AF_XDP.
//!
//! A row of a table is a list of [`Step`]s. It runs on both back ends side by side. Each must meet
//! the row's expectations, and the client must see the same headers from both.

mod entry_points;
mod load;
mod rule_sets;
mod run;
mod table;

use std::{net::SocketAddr, thread};

use quicpath_lab::Headers;

use crate::support::{V4, V6};

/// What a table is written in.
pub(crate) mod words {
    pub(crate) use super::{BOTH, Direction::*, FAST, Meter::*, Path::*, Step::*, rows, v4};
    pub(crate) use crate::support::{V4, V6};
}

pub(crate) const BOTH: &[SocketAddr] = &[V4, V6];
pub(crate) const FAST: Step = Step::Paths(Path::Fast, Path::Fast);

pub(crate) const fn v4([a, b, c, d]: [u8; 4], port: u16) -> SocketAddr {
    let ip = std::net::Ipv4Addr::new(a, b, c, d);
    SocketAddr::new(std::net::IpAddr::V4(ip), port)
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Step {
    /// A script on the server's host, which must succeed.
    Server(&'static str),
    /// One on the client's.
    Client(&'static str),
    /// One on both, where `$n` is the last number of the host's addresses: 1 or 2.
    Each(&'static str),
    /// Joins the hosts by an `eth1` too, without addresses.
    SecondCable,
    /// Starts another server at 172.17.0.2, on a host behind the server's `veth0`.
    Container,
    /// Starts the server with these flags. Unless they differ: on `eth0`, with a short lease.
    Serve(&'static str),
    /// Starts it with no lease named.
    ServeByDefault,
    /// Another process takes over.
    TakeOver,
    /// Ends all connections, and keeps a new one to each of these addresses busy.
    Dial(&'static [SocketAddr]),
    /// Every connection moves to another port.
    Migrate,
    /// The load goes on for so many seconds.
    Wait(u64),

    /// No handshake with these addresses succeeds, and the server receives nothing.
    Closed(&'static [SocketAddr]),
    /// Every connection is served for a while, with its packets in and out on these paths.
    Paths(Path, Path),
    /// Every connection is served, and not by our server.
    ServedElsewhere,
    /// While it was last served, this held for each packet that the client got.
    Wire(fn(&Headers) -> bool),
    /// Those packets came by just these interfaces.
    ArrivesBy(&'static [&'static str]),
    /// Within `BAN_TIME` no more packets get through, and that lasts.
    Stops(Direction),
    /// Since the connections began, not much more than this has got through in a second.
    AtMost(u64, Meter),
    /// The server names every connection as one whose packets the host drops.
    Dropped(Direction),
    /// A burst of junk to this address reaches the container unshed.
    JunkIsForwarded(SocketAddr),
}

/// As the server sees it.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Direction {
    In,
    Out,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Path {
    Fast,
    /// With the reason that `quicpath stats` gives.
    Kernel(&'static str),
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Meter {
    Packets(Direction),
    /// Of requests that were answered. A request is as long as its answer.
    Bytes,
}

pub(crate) fn compare(steps: &[Step]) {
    let [socket, xdp] = thread::scope(|scope| {
        ["udp", "xdp"]
            .map(|backend| scope.spawn(move || run::run(backend, steps)))
            .map(|run| run.join())
    });
    let socket = socket.expect("the row is wrong: it fails on a plain socket");
    assert!(!socket.is_empty(), "the client saw nothing");
    assert_eq!(xdp.expect("the row fails on AF_XDP"), socket);
}

/// Makes a test of each row.
macro_rules! rows {
    ($($(#[$attribute:meta])* $name:ident: $steps:expr;)*) => {$(
        #[test]
        $(#[$attribute])*
        fn $name() {
            const STEPS: &[$crate::host_rules::Step] = &$steps;
            $crate::host_rules::compare(STEPS);
        }
    )*};
}
pub(crate) use rows;
