//! Who can take part, and the command that starts each.

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::setup::{Protocol, Setup};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Contender {
    /// Stock quinn with GSO and GRO: the baseline, and against itself the control
    Quinn,
    /// Stock quinn with fewer ACKs, an 8 MiB stream window, 8 one-way streams and no tokens
    QuinnTuned,
    /// Stock quinn with one datagram for each system call
    Sendmsg,
    /// Stock quinn with sendmmsg and recvmmsg, without GSO or GRO
    Sendmmsg,
    /// quicpath on AF_XDP
    Xdp,
    /// quicpath on AF_XDP with --tx xdp
    XdpRing,
    /// quicpath on io_uring
    Uring,
    /// quicpath on io_uring with zero-copy sends
    UringZc,
    /// quicpath on io_uring with a polling kernel thread
    UringSqpoll,
    /// quicpath on AF_XDP with --busy-poll
    XdpBusy,
    /// quicpath on io_uring with --busy-poll
    UringBusy,
    /// quicpath on kernel sockets: GSO with sendmmsg
    Udp,
    /// xdp with --engine quinn
    XdpQuinn,
    /// uring with --engine quinn
    UringQuinn,
    /// udp with --engine quinn
    UdpQuinn,
    /// Stock quinn, with the client on AF_XDP
    XdpClient,
    /// Server and client on AF_XDP
    XdpBoth,
    /// xdp, asked for files over HTTP/3
    XdpFiles,
    /// uring, asked for files over HTTP/3
    UringFiles,
    /// xdp with ten times the connections
    XdpCrowd,
    /// xdp under a flood of junk
    XdpJunk,
    /// uring under a flood of junk
    UringJunk,
    /// xdp of another build, which is named quicpath-other and lies beside this one
    XdpOther,
    /// uring of that other build
    UringOther,
    /// An ordinary quinn program, on a current-thread runtime or, with more cores, a multi-thread one
    Ordinary,
    /// That program with quicpath's one call, on AF_XDP
    OneCall,
    /// The one call on io_uring
    OneCallUring,
    /// The one call on a kernel socket
    OneCallUdp,
    /// That program with an acceptor, on AF_XDP
    Acceptor,
    /// That program as a closure for each worker, on AF_XDP
    Closure,
    /// The ordinary program on noq
    Noq,
    /// That with quicpath's one call, on AF_XDP
    NoqOneCall,
    /// ngtcp2
    Ngtcp2,
    /// s2n-quic on sockets
    S2nQuic,
    /// s2n-quic on its XDP provider
    S2nQuicXdp,
    /// msquic on sockets
    Msquic,
    /// quic-go
    QuicGo,
    /// nginx over HTTP/3
    Nginx,
    /// nginx over HTTP/1.1, TLS and TCP
    NginxTcp,
}

/// Stands for the server's interface in a program's flags.
pub(crate) const IFACE: &str = "IFACE";

pub(crate) enum Program {
    Baseline,
    Quicpath,
    OtherQuicpath,
    Peer(&'static str),
}

impl Contender {
    pub(crate) fn program(self) -> (Program, &'static str) {
        use Program::{Baseline, OtherQuicpath, Peer, Quicpath};
        match self {
            Self::Quinn | Self::XdpClient => (Baseline, ""),
            Self::QuinnTuned => (Baseline, "--tuned"),
            Self::Sendmsg => (Baseline, "--batching sendmsg"),
            Self::Sendmmsg => (Baseline, "--batching sendmmsg"),
            Self::Xdp | Self::XdpBoth | Self::XdpFiles | Self::XdpCrowd | Self::XdpJunk => {
                (Quicpath, "--backend xdp --iface IFACE")
            }
            Self::XdpRing => (Quicpath, "--backend xdp --iface IFACE --tx xdp"),
            Self::Uring | Self::UringFiles | Self::UringJunk => (Quicpath, "--backend uring"),
            Self::UringZc => (Quicpath, "--uring-zero-copy"),
            Self::UringSqpoll => (Quicpath, "--uring-sqpoll"),
            Self::XdpBusy => (Quicpath, "--backend xdp --iface IFACE --busy-poll"),
            Self::UringBusy => (Quicpath, "--backend uring --busy-poll"),
            Self::Udp => (Quicpath, "--backend udp"),
            Self::XdpQuinn => (Quicpath, "--backend xdp --iface IFACE --engine quinn"),
            Self::UringQuinn => (Quicpath, "--backend uring --engine quinn"),
            Self::UdpQuinn => (Quicpath, "--backend udp --engine quinn"),
            Self::XdpOther => (OtherQuicpath, "--backend xdp --iface IFACE"),
            Self::UringOther => (OtherQuicpath, "--backend uring"),
            Self::Ordinary => (Baseline, "--ordinary unchanged"),
            Self::OneCall => (Baseline, "--ordinary one-call --backend xdp --iface IFACE"),
            Self::OneCallUring => (Baseline, "--ordinary one-call --backend uring"),
            Self::OneCallUdp => (Baseline, "--ordinary one-call --backend udp"),
            Self::Acceptor => (Baseline, "--ordinary acceptor --backend xdp --iface IFACE"),
            Self::Closure => (Baseline, "--ordinary closure --backend xdp --iface IFACE"),
            Self::Noq => (Baseline, "--ordinary noq-unchanged"),
            Self::NoqOneCall => (
                Baseline,
                "--ordinary noq-one-call --backend xdp --iface IFACE",
            ),
            Self::Ngtcp2 => (Peer("ngtcp2"), ""),
            Self::S2nQuic => (Peer("s2n-quic"), ""),
            Self::S2nQuicXdp => (Peer("s2n-quic"), "--xdp IFACE"),
            Self::Msquic => (Peer("msquic"), ""),
            Self::QuicGo => (Peer("quic-go"), ""),
            Self::Nginx | Self::NginxTcp => (Peer("nginx"), ""),
        }
    }

    pub(crate) fn peer(self) -> Option<&'static str> {
        match self.program().0 {
            Program::Peer(name) => Some(name),
            _ => None,
        }
    }

    pub(crate) fn is_quicpath(self) -> bool {
        match self.program() {
            (Program::Quicpath, _) => true,
            (Program::Baseline, flags) => flags.contains("--backend") || self.has_xdp_client(),
            _ => false,
        }
    }

    pub(crate) fn has_xdp_client(self) -> bool {
        matches!(self, Self::XdpClient | Self::XdpBoth)
    }

    pub(crate) fn attaches_xdp(self) -> bool {
        self.program().1.contains(IFACE)
    }

    pub(crate) fn is_flooded(self) -> bool {
        matches!(self, Self::XdpJunk | Self::UringJunk)
    }

    /// It differs from another in what it is asked, and so fits only the scenario made for it.
    pub(crate) fn has_own_load(self) -> bool {
        self.is_flooded() || matches!(self, Self::XdpFiles | Self::UringFiles | Self::XdpCrowd)
    }

    pub(crate) fn adapt(self, mut setup: Setup) -> Setup {
        match self {
            Self::XdpFiles | Self::UringFiles => setup.protocol = Protocol::Http,
            Self::XdpCrowd => setup.connections *= 10,
            _ => {}
        }
        setup
    }

    pub(crate) fn speaks(self, protocol: Protocol) -> bool {
        match protocol {
            Protocol::Perf | Protocol::Echo | Protocol::FanOut => self.peer() != Some("nginx"),
            Protocol::Http if self.program().1.contains("--ordinary") => false,
            Protocol::Http => self.peer().is_none_or(|peer| peer == "nginx"),
            Protocol::UdpEcho => [
                Self::Quinn,
                Self::Xdp,
                Self::XdpRing,
                Self::Uring,
                Self::Udp,
            ]
            .contains(&self),
        }
    }
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&crate::name(self))
    }
}
