//! The driver for aioquic, which starts once and forks for each fetch.

use std::{
    fs,
    io::{self, Write},
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow, ensure};
use quicpath_lab::{Host, Process};
use serde_json::json;

use super::Fetch;

pub(crate) struct Forker {
    process: Process,
    socket: PathBuf,
}

impl Forker {
    /// It ends with the thread that calls this.
    pub(crate) fn start(stacks: &Path, folder: &Path) -> Result<Self> {
        fs::write(
            folder.join("client.py"),
            include_str!("../../aioquic/client.py"),
        )?;
        fs::write(
            folder.join("forker.py"),
            include_str!("../../aioquic/forker.py"),
        )?;
        let (socket, host) = (folder.join("socket"), Host::new()?);
        let mut command = host.command(stacks.join("aioquic/bin/python"));
        command.arg("-B").arg(folder.join("forker.py")).arg(&socket);
        let process = Process::serve(&mut command)?;
        Ok(Self { process, socket })
    }
}

pub(super) fn fetch(fetch: &Fetch<'_>) -> Result<()> {
    let forker = (fetch.tools.aioquic.as_ref()).map_err(|error| anyhow!("{error:#}"))?;
    let mut stream = UnixStream::connect(&forker.socket)?;
    let request = json!([fetch.host.path(), fetch.folder, fetch.driver_arguments()]);
    writeln!(stream, "{request}")?;
    let answer = io::read_to_string(stream)?;
    ensure!(
        !answer.is_empty(),
        "the driver timed out or crashed: {}",
        forker.process.log()
    );
    ensure!(answer == "ok", "{answer}");
    Ok(())
}
