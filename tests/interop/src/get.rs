//! `quicpath get` against the servers of other stacks.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, bail};
use quicpath_lab::{Lab, Profile, SERVER_V4, SERVER_V6};

use crate::{
    cell::{Cell, Outcome},
    clients::{Client, Tools},
    program::Program,
    site::NAME,
    testbed::PORT,
};

pub(crate) fn run(cell: Cell, tools: &Tools) -> Result<Outcome> {
    for address in [IpAddr::from(SERVER_V4), SERVER_V6.into()] {
        download(cell, tools, (address, PORT).into()).with_context(|| format!("from {address}"))?;
    }
    Ok(Outcome::Pass)
}

fn download(cell: Cell, tools: &Tools, address: SocketAddr) -> Result<()> {
    let (lab, site) = (Lab::new(Profile::Wire)?, &tools.site);
    let (program, flags): (_, &[_]) = match cell.client {
        Client::Ngtcp2 => ("gtlsserver".into(), &["--quiet", "--htdocs"]),
        Client::QuicGo => (tools.stacks.join("quic-go"), &["serve"]),
        other => bail!("{other:?} has no server here"),
    };
    let mut command = lab.server.command(program);
    (command.args(flags).arg(site.path("root")))
        .args([address.ip().to_string(), PORT.to_string()])
        .args([site.path("key.pem"), site.path("short.pem")]);
    let mut server = Program::start(&mut command, &site.scratch()?)?;
    server.wait_until(|_| Ok(!lab.server.run("ss -Hlun")?.is_empty()))?;

    let folder = site.scratch()?;
    for name in cell.case.files().names() {
        let mut command = lab.client.command(&tools.quicpath);
        command
            .args(["get", &format!("https://{NAME}:{PORT}/{name}")])
            .args(["--connect-to", &address.to_string(), "--output", &name])
            .args(["--connect-timeout", "30s"])
            .args(["--engine", &tools.engine])
            .args(cell.backend.flags())
            .arg("--cacert")
            .arg(site.path("ca.pem"));
        Program::start(&mut command, &folder)?.finish()?;
        site.compare(&name, &folder)?;
    }
    Ok(())
}
