//! The rows of the matrix, and what each one sets up.

use anyhow::Result;
use clap::ValueEnum;
use quicpath_lab::{Site, UDP, URING, XDP};

use crate::{faults::Fault, wire::Fate};

/// The name in the certificates. Each client is told its address.
pub(crate) const NAME: &str = "quicpath.test";
/// More than the 100 streams that the server grants at first.
const MANY: usize = 120;

/// The name that the command line has for a value.
pub(crate) fn label(value: &impl ValueEnum) -> String {
    (value.to_possible_value()).map_or_else(String::new, |value| value.get_name().into())
}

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

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, ValueEnum)]
pub(crate) enum Backend {
    Xdp,
    Uring,
    Udp,
}

impl Backend {
    pub(crate) fn flags(self) -> &'static str {
        match self {
            Self::Xdp => XDP,
            Self::Uring => URING,
            Self::Udp => UDP,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Setup {
    Plain,
    Retry,
    LongChain,
    Perf,
    /// Has TCP too. Its cells take turns, so that each can read the counters as its own.
    Exclusive,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Files {
    None,
    Empty,
    Small,
    TwoSmall,
    Many,
    Medium,
    /// Over 1,000 packets, within which quinn starts a key update. Also over a stream's first
    /// flow-control window in most clients.
    Large,
}

impl Files {
    pub(crate) fn names(self) -> Vec<String> {
        let small = |count| (0..count).map(|n| format!("small-{n}")).collect();
        match self {
            Self::None => Vec::new(),
            Self::Empty => vec!["empty".into()],
            Self::Small => small(1),
            Self::TwoSmall => small(2),
            Self::Many => small(MANY),
            Self::Medium => vec!["medium".into()],
            Self::Large => vec!["large".into()],
        }
    }
}

/// The files and certificates that every server is given.
pub(crate) fn site() -> Result<Site> {
    let (site, mut random) = (Site::new()?, fastrand::Rng::with_seed(1));
    site.certify(NAME)?;
    site.put("page.html", include_str!("clients/page.html"))?;
    for (files, size) in [
        (Files::Empty, 0),
        (Files::Many, 1000),
        (Files::Medium, 300_000),
        (Files::Large, 2_000_000),
    ] {
        for name in files.names() {
            let mut contents = vec![0; size];
            random.fill(&mut contents);
            site.put(&name, contents)?;
        }
    }
    Ok(site)
}
