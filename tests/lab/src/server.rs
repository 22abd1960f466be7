//! `quicpath serve` in a lab: the program, the files that it serves, and its counters.

use std::{
    fs,
    net::IpAddr,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tempfile::TempDir;

use crate::{Host, Process, output};

/// The flags for AF_XDP on a lab's interface.
pub const XDP: &str = "--backend xdp --iface eth0";
/// The same, with long trains on the TX ring too.
pub const XDP_RING: &str = "--backend xdp --iface eth0 --tx xdp";
/// The flags for io_uring.
pub const URING: &str = "--backend uring";
/// The flags for plain sockets.
pub const UDP: &str = "--backend udp";

/// The program `quicpath` on one host.
#[derive(Debug, Clone)]
pub struct Quicpath {
    host: Host,
    program: PathBuf,
}

impl Quicpath {
    /// `program` is the file to run.
    pub fn on(host: &Host, program: impl Into<PathBuf>) -> Self {
        Self {
            host: host.clone(),
            program: program.into(),
        }
    }

    /// Spaces separate the arguments.
    pub fn command(&self, args: &str) -> Command {
        let mut command = self.host.command(&self.program);
        command.args(args.split_whitespace());
        command
    }

    /// Starts a server for the site. It ends with the thread that calls this.
    pub fn serve(&self, site: &Site, flags: &str) -> Result<Process> {
        Process::serve(&mut site.served_by(self.command(""), flags))
    }

    /// Asks the host's server for its counters.
    pub fn stats(&self) -> Result<Stats> {
        let report = output(&mut self.command("stats --json"))?;
        Ok(Stats(serde_json::from_str(&report)?))
    }
}

/// The answer of `quicpath stats --json`.
#[derive(Debug, Clone)]
pub struct Stats(pub Value);

impl Stats {
    /// A number in a section such as `steering` or `budget`.
    pub fn get(&self, section: &str, name: &str) -> Result<u64> {
        number(&self.0[section], name)
    }

    /// A counter of each worker.
    pub fn per_worker(&self, name: &str) -> Result<Vec<u64>> {
        self.column("workers", name)
    }

    /// The sum of a counter over the workers.
    pub fn total(&self, name: &str) -> Result<u64> {
        Ok(self.per_worker(name)?.iter().sum())
    }

    /// A gauge of each queue that is bound.
    pub fn per_queue(&self, name: &str) -> Result<Vec<u64>> {
        self.column("queues", name)
    }

    /// The message of the fallback of this kind, if the server has one now.
    pub fn fallback(&self, kind: &str) -> Option<&str> {
        let mut fallbacks = self.0["fallbacks"].as_array()?.iter();
        fallbacks.find(|it| it["kind"] == kind)?["message"].as_str()
    }

    fn column(&self, section: &str, name: &str) -> Result<Vec<u64>> {
        let rows =
            (self.0[section].as_array()).with_context(|| format!("stats has no {section}"))?;
        rows.iter().map(|row| number(row, name)).collect()
    }
}

fn number(object: &Value, name: &str) -> Result<u64> {
    (object[name].as_u64()).with_context(|| format!("stats has no {name}"))
}

/// A temporary folder that every user can read. Its `root` is for a server to serve.
#[derive(Debug)]
pub struct Site(TempDir);

impl Site {
    /// Its root is empty.
    pub fn new() -> Result<Self> {
        let site = Self(tempfile::tempdir()?);
        fs::set_permissions(&site.0, fs::Permissions::from_mode(0o755))?;
        fs::create_dir(site.root())?;
        Ok(site)
    }

    /// The folder that is served.
    pub fn root(&self) -> PathBuf {
        self.path("root")
    }

    /// A file beside the root.
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// A new folder that goes when the site does.
    pub fn scratch(&self) -> Result<PathBuf> {
        Ok(tempfile::tempdir_in(&self.0)?.keep())
    }

    /// Publishes a file.
    pub fn put(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<()> {
        let path = self.root().join(name);
        fs::create_dir_all(path.parent().context("the file has no folder")?)?;
        Ok(fs::write(path, contents)?)
    }

    /// Has openssl make the files that `certificates.sh` lists, beside the root.
    pub fn certify(&self, name: &str) -> Result<()> {
        let mut shell = Command::new("sh");
        shell.args(["-ec", include_str!("certificates.sh"), "sh", name]);
        output(shell.current_dir(&self.0)).map(drop)
    }

    /// The flags that give a server one of those chains, and its key.
    pub fn identity(&self, chain: &str) -> String {
        let [chain, key] = [chain, "key.pem"].map(|name| self.path(name));
        format!("--cert {} --key {}", chain.display(), key.display())
    }

    /// Completes a command that has got as far as `quicpath`.
    pub fn served_by(&self, mut quicpath: Command, flags: &str) -> Command {
        quicpath.args(["serve", "--root"]).arg(self.root());
        quicpath.args(flags.split_whitespace());
        quicpath
    }

    /// Checks that `folder` has an exact copy of a published file.
    pub fn expect_copy(&self, name: &str, folder: &Path) -> Result<()> {
        let copy = fs::read(folder.join(name)).with_context(|| format!("{name} was not saved"))?;
        let original = fs::read(self.root().join(name))?;
        ensure!(copy == original, "{name} differs from the original");
        Ok(())
    }

    /// Checks that ngtcp2's client gets a published file intact.
    pub fn expect_download(&self, name: &str, client: &Host, server: IpAddr) -> Result<()> {
        let folder = tempfile::tempdir()?;
        client.download(server, name, folder.path())?;
        self.expect_copy(name, folder.path())
    }
}

/// The same ones for the same length.
pub fn random_bytes(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}
