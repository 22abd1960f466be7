//! The other stacks, and how each is told to fetch files.

mod aioquic;
pub(crate) mod chromium;
mod curl;
mod ngtcp2;

use std::{net::SocketAddr, path::PathBuf, process::Command};

use anyhow::Result;
use clap::ValueEnum;
use quicpath_lab::{Host, Process, Site};

pub(crate) use aioquic::Forker;

use crate::case::{Behaviour, Case, NAME, label};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, ValueEnum)]
pub(crate) enum Client {
    Ngtcp2,
    /// Debian 13's, whose QUIC is OpenSSL's
    Curl,
    /// Debian 14's, whose QUIC is ngtcp2's
    CurlNgtcp2,
    Quinn,
    QuicGo,
    Aioquic,
    Chromium,
}

/// What every cell needs.
pub(crate) struct Tools {
    pub(crate) site: Site,
    pub(crate) quicpath: PathBuf,
    pub(crate) engine: String,
    /// Where `cargo xtask interop` installs the stacks that are not the system's.
    pub(crate) stacks: PathBuf,
    pub(crate) aioquic: Result<Forker>,
}

pub(crate) struct Fetch<'a> {
    pub(crate) tools: &'a Tools,
    pub(crate) host: &'a Host,
    pub(crate) address: SocketAddr,
    pub(crate) behaviour: Behaviour,
    pub(crate) names: Vec<String>,
    /// Empty at first.
    pub(crate) folder: PathBuf,
}

impl Client {
    /// Some cases need a server, or an option, that only a few of the stacks have.
    pub(crate) fn is_tried_in(self, case: Case) -> bool {
        use Client::*;
        let clients: &[Self] = match case {
            Case::Get => &[Ngtcp2, QuicGo],
            Case::Perf => &[Quinn],
            Case::NotModified | Case::Post | Case::LongPost => &[Curl, CurlNgtcp2, Quinn],
            Case::LongHeaders => &[Curl, CurlNgtcp2],
            Case::HelloRetry | Case::P384 => &[Ngtcp2, Curl, CurlNgtcp2],
            _ => return true,
        };
        clients.contains(&self)
    }

    pub(crate) fn lacks(self, case: Case) -> bool {
        use Case::*;
        let lacking: &[Case] = match self {
            Self::Ngtcp2 | Self::QuicGo => &[AltSvc],
            Self::Aioquic => &[Ecn, AltSvc],
            Self::Curl => &[
                Resumption,
                ZeroRtt,
                ZeroRttOtherWorker,
                Ecn,
                VersionNegotiation,
                Migration,
            ],
            Self::CurlNgtcp2 => &[VersionNegotiation, Migration],
            Self::Quinn => &[VersionNegotiation, AltSvc],
            Self::Chromium => &[VersionNegotiation, Migration],
        };
        lacking.contains(&case)
    }

    pub(crate) fn starts_key_updates(self) -> bool {
        matches!(
            self,
            Self::Ngtcp2 | Self::Quinn | Self::QuicGo | Self::Aioquic
        )
    }

    /// Succeeds if the client does, and every response came over HTTP/3 with the status that is
    /// due. A file must be the same as its original.
    pub(crate) fn fetch(self, fetch: &Fetch<'_>) -> Result<()> {
        let stacks = &fetch.tools.stacks;
        match self {
            Self::Chromium => return chromium::fetch(fetch),
            Self::Ngtcp2 => ngtcp2::fetch(fetch)?,
            Self::Curl | Self::CurlNgtcp2 => curl::fetch(self, fetch)?,
            Self::Quinn => {
                let mut command = fetch.host.command(stacks.join("quinn"));
                fetch.run(command.args(fetch.driver_arguments()))?;
            }
            Self::QuicGo => {
                let mut command = fetch.host.command(stacks.join("quic-go"));
                if fetch.behaviour == Behaviour::Chacha20 {
                    // Go's suites cannot be chosen, but without AES instructions it prefers this.
                    command.env("GODEBUG", "cpu.aes=off");
                }
                fetch.run(command.arg("fetch").args(fetch.driver_arguments()))?;
            }
            Self::Aioquic => aioquic::fetch(fetch)?,
        }
        if fetch.behaviour.status() != 200 {
            return Ok(());
        }
        for name in &fetch.names {
            fetch.tools.site.expect_copy(name, &fetch.folder)?;
        }
        Ok(())
    }
}

impl Fetch<'_> {
    fn url(&self, name: &str) -> String {
        format!("https://{NAME}:{}/{name}", self.address.port())
    }

    fn run(&self, command: &mut Command) -> Result<String> {
        Process::start(command.current_dir(&self.folder))?.finish()
    }

    /// The drivers for quinn, quic-go and aioquic take the same arguments.
    fn driver_arguments(&self) -> Vec<String> {
        let settings = [
            self.address.ip().to_string(),
            self.address.port().to_string(),
            NAME.into(),
            self.tools.site.path("ca.pem").display().to_string(),
            label(&self.behaviour),
        ];
        [&settings, &self.names[..]].concat()
    }
}
