//! The ways of serving that a trial compares with stock quinn.

use std::fmt;

use clap::ValueEnum;
use quicpath::Backend;
use serde::{Deserialize, Serialize};

use crate::backend_flags::Engine;

/// A back end with an engine. They are tried in this order, which puts the riskiest last.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Mode {
    /// Kernel sockets
    Udp,
    /// The same with quinn's own endpoints, in place of the direct engine
    UdpQuinn,
    /// io_uring
    Uring,
    /// The same with quinn's own endpoints
    UringQuinn,
    /// AF_XDP in copy mode
    Xdp,
    /// The same with quinn's own endpoints
    XdpQuinn,
    /// AF_XDP in zero-copy mode
    ZeroCopy,
    /// The same with quinn's own endpoints
    ZeroCopyQuinn,
}

impl Mode {
    /// Those in `wanted`, once each and in order. No wish at all stands for every mode.
    pub(super) fn among(wanted: &[Self]) -> impl Iterator<Item = Self> {
        (Self::value_variants().iter().copied())
            .filter(|mode| wanted.is_empty() || wanted.contains(mode))
    }

    pub(super) fn backend(self) -> Backend {
        match self {
            Self::Udp | Self::UdpQuinn => Backend::Udp,
            Self::Uring | Self::UringQuinn => Backend::Uring,
            Self::Xdp | Self::XdpQuinn | Self::ZeroCopy | Self::ZeroCopyQuinn => Backend::Xdp,
        }
    }

    pub(super) fn engine(self) -> Engine {
        match self {
            Self::Udp | Self::Uring | Self::Xdp | Self::ZeroCopy => Engine::Direct,
            _ => Engine::Quinn,
        }
    }

    pub(super) fn attaches_xdp(self) -> bool {
        self.backend() == Backend::Xdp
    }

    pub(super) fn is_zero_copy(self) -> bool {
        matches!(self, Self::ZeroCopy | Self::ZeroCopyQuinn)
    }

    /// The engines share it, so a fault that is seen with one can strike the other.
    pub(super) fn shares_datapath_with(self, other: Self) -> bool {
        (self.backend(), self.is_zero_copy()) == (other.backend(), other.is_zero_copy())
    }

    /// The flags that give `quicpath serve` this mode. For a NIC that the trial has not seen, they
    /// leave the server free to fall back, and to choose zero-copy mode.
    pub(super) fn flags(self, tried_iface: Option<&str>) -> String {
        let zero_copy = if self.is_zero_copy() { "on" } else { "off" };
        let mut flags = match (self.backend(), tried_iface) {
            (Backend::Xdp, None) => "--iface IF".into(),
            (Backend::Xdp, Some(iface)) => {
                format!("--backend xdp --iface {iface} --zero-copy {zero_copy}")
            }
            (backend, _) => format!("--backend {backend}"),
        };
        if matches!(self.engine(), Engine::Quinn) {
            flags += " --engine quinn";
        }
        flags
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}
