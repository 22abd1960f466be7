//! The scenarios by name, and how each is shown.

use std::fmt;

use clap::ValueEnum;
use quicpath_lab::Profile;
use serde::{Deserialize, Serialize};

use crate::metric::Metric;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Scenario {
    /// One connection downloads 50 MB
    Download,
    /// One connection uploads 50 MB
    Upload,
    /// 64 connections, each with its own socket, ask for one 1 KB reply after another
    Rpc,
    /// 64 connections, each with its own socket, have one 200-byte DATAGRAM after another echoed
    Echo,
    /// 64 connections, each with its own socket, take turns to send a 200-byte DATAGRAM to the rest
    FanOut,
    /// The time for a 1 KB reply, at light and heavy loads, in a closed loop and at a fixed rate
    Latency,
    /// New connections that ask for one byte, 16 at a time; and 144 clients that connect at once
    Handshakes,
    /// An ordinary quinn or noq program after each step of moving it to quicpath, on one thread and on two
    Adoption,
    /// The time for a 1 KB reply of that program, alone and while 16 clients at a time shake hands
    AdoptionLatency,
    /// Ten HTTP/3 requests for 100 MB on one connection, from sendmsg up to AF_XDP
    Ladder,
    /// Time to the last byte, handshake included, for clients that start together
    Ttlb,
    /// Goodput of one request after another on one connection, from 2 KB to 2 GB
    Sizes,
    /// HTTP/3 files with one request per connection outstanding, up to 135 MB in all
    Concurrency,
    /// The 50 MB download as an HTTP/3 file, against the perf protocol on the same back end
    Files,
    /// 1 KB replies, going round 10,000 connections against going round 1,000
    Crowd,
    /// What leases cost: 1 KB replies for a whole lease, each connection from its own address; and new connections
    Leases,
    /// 64 connections ask for 1 KB under a flood of junk, against the same server without one
    Junk,
    /// The server's CPU time for each packet that crosses the link, by what it goes to
    Breakdown,
    /// Client and server each on AF_XDP or on sockets; the client has one socket
    Matrix,
    /// Downloads through 50 Mbit/s with a 20 ms round trip, a 20 ms queue and loss both ways
    Lossy,
    /// Bursts and loss of a download through 100 Mbit/s with a queue of 30 frames
    Bottleneck,
    /// Without QUIC: 64 flows have 100-byte datagrams echoed; and the XDP program alone
    Packets,
    /// 256 connections ask for 1 KB from more and more workers, then change their ports
    Scaling,
    /// The server's resident memory, idle and with connections that have each had a 1 KB reply
    Memory,
    /// io_uring against one datagram for each system call, the baseline of published work
    Unbatched,
    /// The options of the io_uring back end
    UringOptions,
    /// Every scenario
    All,
}

impl Scenario {
    pub(crate) const DEFAULT: [Self; 7] = [
        Self::Download,
        Self::Upload,
        Self::Rpc,
        Self::Echo,
        Self::FanOut,
        Self::Latency,
        Self::Handshakes,
    ];

    pub(crate) fn about(self) -> String {
        let value = self.to_possible_value();
        value
            .and_then(|value| Some(value.get_help()?.to_string()))
            .unwrap_or_default()
    }

    pub(crate) fn profiles(self) -> &'static [Profile] {
        match self {
            Self::Download | Self::Upload | Self::Rpc => {
                &[Profile::Wire, Profile::Hosts, Profile::Veth]
            }
            Self::Echo | Self::FanOut | Self::Adoption => &[Profile::Wire, Profile::Hosts],
            Self::Leases => &[Profile::Hosts],
            _ => &[Profile::Wire],
        }
    }

    /// The first is the one that is plotted, unless this is a sweep.
    pub(crate) fn metrics(self) -> &'static [Metric] {
        use Metric::*;
        match self {
            Self::Download | Self::Upload | Self::Files => &[PerServerCpu, Goodput, PerMachineCpu],
            Self::Rpc
            | Self::Adoption
            | Self::Crowd
            | Self::Leases
            | Self::Packets
            | Self::UringOptions => &[PerServerCpu, Rate, PerMachineCpu],
            Self::Echo | Self::FanOut => {
                &[PerServerCpu, Rate, PerMachineCpu, PacketsEach, Undelivered]
            }
            Self::Latency => &[P50, P99, P999],
            Self::AdoptionLatency => &[P50, P99],
            Self::Handshakes => &[PerServerCpu, Rate, P50, Resumed],
            Self::Ladder => &[Goodput, PerServerCpu, Syscalls],
            Self::Ttlb => &[P50, Syscalls],
            Self::Sizes => &[Goodput],
            Self::Concurrency => &[Rate, P99],
            Self::Junk => &[PerServerCpu, Rate, PerMachineCpu, JunkRate],
            Self::Matrix => &[Rate, PerMachineCpu],
            Self::Lossy => &[Goodput],
            Self::Bottleneck => &[Goodput, TypicalBurst, LargestBurst, Loss],
            Self::Scaling => &[Rate, PerServerCpu],
            Self::Unbatched => &[Rate, Syscalls],
            Self::Breakdown | Self::Memory | Self::All => &[],
        }
    }

    /// What a sweep varies.
    pub(crate) fn axis(self) -> &'static str {
        match self {
            Self::Ttlb => "clients",
            Self::Sizes => "bytes",
            Self::Scaling => "workers",
            _ => "connections",
        }
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&crate::name(self))
    }
}
