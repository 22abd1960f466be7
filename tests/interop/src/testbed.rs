//! A lab with a running `quicpath serve`, which many cells share.

use std::{
    fs,
    net::Ipv4Addr,
    path::{Path, PathBuf},
    sync::Mutex,
};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use quicpath_lab::{Lab, Process, Profile, output};
use serde_json::Value;

use crate::{matrix::label, site::Site};

pub(crate) const PORT: u16 = 4433;
pub(crate) const SECOND_CLIENT_V4: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 3);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, ValueEnum)]
pub(crate) enum Backend {
    Xdp,
    Uring,
    Udp,
}

impl Backend {
    pub(crate) fn flags(self) -> &'static [&'static str] {
        match self {
            Self::Xdp => &["--backend", "xdp", "--iface", "eth0"],
            Self::Uring => &["--backend", "uring"],
            Self::Udp => &["--backend", "udp"],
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

pub(crate) struct Testbed {
    _server: Process,
    pub(crate) lab: Lab,
    pub(crate) exclusive: Mutex<()>,
    quicpath: PathBuf,
    key_log: PathBuf,
}

impl Testbed {
    /// The server ends with the thread that calls this.
    pub(crate) fn new(
        quicpath: &Path,
        site: &Site,
        engine: &str,
        backend: Backend,
        setup: Setup,
    ) -> Result<Self> {
        let lab = Lab::new(Profile::Wire)?;
        (lab.client).run(&format!("ip address add {SECOND_CLIENT_V4}/24 dev eth0"))?;
        let (chain, flags): (_, &[_]) = match setup {
            Setup::Plain => ("short.pem", &["--workers", "2"]),
            Setup::Retry => ("short.pem", &["--workers", "2", "--retry", "always"]),
            Setup::LongChain => ("long.pem", &["--workers", "2"]),
            Setup::Perf => ("short.pem", &["--workers", "2", "--perf"]),
            Setup::Exclusive => ("short.pem", &["--workers", "8", "--https"]),
        };
        let key_log = site.scratch()?.join("keys");
        let mut command = lab.server.command(quicpath);
        command
            .arg("serve")
            .args(["--engine", engine])
            .args(backend.flags())
            .args(flags);
        for (flag, name) in [("--root", "root"), ("--cert", chain), ("--key", "key.pem")] {
            command.arg(flag).arg(site.path(name));
        }
        let server = Process::serve(command.env("SSLKEYLOGFILE", &key_log))?;
        ensure!(
            server.ready_field("backend") == Some(&label(&backend)),
            "the server chose another back end: {}",
            server.ready_line()
        );
        Ok(Self {
            _server: server,
            lab,
            exclusive: Mutex::new(()),
            quicpath: quicpath.into(),
            key_log,
        })
    }

    pub(crate) fn key_log(&self) -> Result<String> {
        fs::read_to_string(&self.key_log).context("cannot read the server's secrets")
    }

    /// One counter of each worker.
    pub(crate) fn counters(&self, name: &str) -> Result<Vec<u64>> {
        let mut command = self.lab.server.command(&self.quicpath);
        let stats: Value = serde_json::from_str(&output(command.args(["stats", "--json"]))?)?;
        (stats["workers"].as_array())
            .and_then(|workers| workers.iter().map(|it| it[name].as_u64()).collect())
            .with_context(|| format!("the workers have no counter {name}"))
    }
}
