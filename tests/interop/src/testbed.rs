//! A lab with a running `quicpath serve`, which many cells share.

use std::{
    fs,
    net::Ipv4Addr,
    path::{Path, PathBuf},
    sync::Mutex,
};

use anyhow::{Context, Result, ensure};
use quicpath_lab::{Lab, Process, Profile, Quicpath, Site};

use crate::case::{Backend, Setup, label};

pub(crate) const PORT: u16 = 4433;
pub(crate) const SECOND_CLIENT_V4: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 3);

pub(crate) struct Testbed {
    _server: Process,
    pub(crate) lab: Lab,
    pub(crate) exclusive: Mutex<()>,
    pub(crate) quicpath: Quicpath,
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
        let (chain, flags) = match setup {
            Setup::Plain => ("cert.pem", "--workers 2"),
            Setup::Retry => ("cert.pem", "--workers 2 --retry always"),
            Setup::LongChain => ("long.pem", "--workers 2"),
            Setup::Perf => ("cert.pem", "--workers 2 --perf"),
            Setup::Exclusive => ("cert.pem", "--workers 8 --https"),
        };
        let flags = format!(
            "--engine {engine} {} {} {flags}",
            backend.flags(),
            site.identity(chain)
        );
        let (quicpath, key_log) = (
            Quicpath::on(&lab.server, quicpath),
            site.scratch()?.join("keys"),
        );
        let mut command = site.served_by(quicpath.command(""), &flags);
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
            quicpath,
            key_log,
        })
    }

    pub(crate) fn key_log(&self) -> Result<String> {
        fs::read_to_string(&self.key_log).context("cannot read the server's secrets")
    }
}
