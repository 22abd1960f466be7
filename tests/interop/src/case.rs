//! The rows of the matrix, and what each one sets up.

use clap::ValueEnum;

use crate::{faults::Fault, site::Files, testbed::Setup, wire::Fate};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, ValueEnum)]
pub(crate) enum Case {
    Handshake,
    Transfer,
    Multiplexing,
    EmptyFile,
    #[value(name = "304")]
    NotModified,
    #[value(name = "431")]
    LongHeaders,
    Post,
    LongPost,
    Perf,
    Retry,
    HelloRetry,
    P384,
    Resumption,
    #[value(name = "0rtt")]
    ZeroRtt,
    #[value(name = "0rtt-other-worker")]
    ZeroRttOtherWorker,
    Chacha20,
    KeyUpdate,
    Ecn,
    Ipv6,
    VersionNegotiation,
    V2,
    Amplification,
    HandshakeLoss,
    TransferLoss,
    HandshakeCorruption,
    TransferCorruption,
    Blackhole,
    PortRebinding,
    AddressRebinding,
    Migration,
    AltSvc,
    /// `quicpath get` against the stack's server
    Get,
}

/// What a client is asked to do besides fetching.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Behaviour {
    Plain,
    /// Fetch the second file on a second connection, with the first one's ticket.
    Resume,
    /// The same, with the request in 0-RTT.
    EarlyData,
    Chacha20,
    UpdateKeys,
    /// Begin with a version that the server does not have.
    OtherVersion,
    Migrate,
    /// Begin over TCP, and fetch the second file over what `Alt-Svc` names.
    Discover,
    /// Ask for the file only if it does not exist.
    Revalidate,
    /// Send more headers than the server takes.
    LongHeaders,
    /// Send ten bytes, which the server has no use for.
    Post,
    /// The same with 2 MB, which is more than the server lets it send.
    LongPost,
    /// Speak the perf protocol, and fetch no file.
    Perf,
    /// Send a key share only for P-521, which the server does not have.
    OtherShare,
    /// Offer P-384 alone.
    P384,
}

impl Behaviour {
    /// The status of the responses.
    pub(crate) fn status(self) -> u16 {
        match self {
            Self::Revalidate => 304,
            Self::Post | Self::LongPost => 405,
            Self::LongHeaders => 431,
            _ => 200,
        }
    }
}

impl Case {
    pub(crate) fn setup(self) -> Setup {
        match self {
            Self::Retry => Setup::Retry,
            Self::Perf => Setup::Perf,
            Self::Amplification => Setup::LongChain,
            Self::ZeroRttOtherWorker | Self::AltSvc => Setup::Exclusive,
            _ => Setup::Plain,
        }
    }

    pub(crate) fn behaviour(self) -> Behaviour {
        match self {
            Self::Resumption => Behaviour::Resume,
            Self::ZeroRtt | Self::ZeroRttOtherWorker => Behaviour::EarlyData,
            Self::Chacha20 => Behaviour::Chacha20,
            Self::KeyUpdate => Behaviour::UpdateKeys,
            Self::VersionNegotiation => Behaviour::OtherVersion,
            Self::Migration => Behaviour::Migrate,
            Self::AltSvc => Behaviour::Discover,
            Self::NotModified => Behaviour::Revalidate,
            Self::LongHeaders => Behaviour::LongHeaders,
            Self::Post => Behaviour::Post,
            Self::LongPost => Behaviour::LongPost,
            Self::Perf => Behaviour::Perf,
            Self::HelloRetry => Behaviour::OtherShare,
            Self::P384 => Behaviour::P384,
            _ => Behaviour::Plain,
        }
    }

    pub(crate) fn files(self) -> Files {
        match self {
            Self::Handshake
            | Self::NotModified
            | Self::LongHeaders
            | Self::Post
            | Self::LongPost
            | Self::Retry
            | Self::HelloRetry
            | Self::P384
            | Self::VersionNegotiation
            | Self::V2
            | Self::Amplification
            | Self::HandshakeLoss
            | Self::HandshakeCorruption => Files::Small,
            Self::Resumption | Self::ZeroRtt | Self::ZeroRttOtherWorker | Self::AltSvc => {
                Files::TwoSmall
            }
            Self::Perf => Files::None,
            Self::EmptyFile => Files::Empty,
            Self::Multiplexing => Files::Many,
            Self::Transfer | Self::KeyUpdate | Self::Get => Files::Large,
            _ => Files::Medium,
        }
    }

    pub(crate) fn fault(self) -> Fault {
        match self {
            Self::ZeroRtt | Self::ZeroRttOtherWorker => Fault::Distance,
            Self::Amplification => Fault::SilentClient,
            Self::HandshakeLoss => Fault::Handshake(Fate::Dropped),
            Self::TransferLoss => Fault::Transfer(Fate::Dropped),
            Self::HandshakeCorruption => Fault::Handshake(Fate::Corrupted),
            Self::TransferCorruption => Fault::Transfer(Fate::Corrupted),
            Self::Blackhole => Fault::Blackhole,
            Self::PortRebinding => Fault::NewPort,
            Self::AddressRebinding => Fault::NewAddress,
            _ => Fault::None,
        }
    }
}
