//! Runs one client through one case on one back end.

use std::{
    net::{IpAddr, SocketAddr},
    sync::PoisonError,
};

use anyhow::{Context, Result, bail, ensure};
use quicpath_lab::{Lab, Process, Profile, Quicpath, SERVER_V4, SERVER_V6};

use crate::{
    case::{Backend, Case, NAME},
    checks::{self, Finding},
    clients::{Client, Fetch, Tools},
    endings, relay,
    testbed::{PORT, Testbed},
    wire,
};

/// For what is left to chance, such as the worker that a connection lands on.
const ATTEMPTS: usize = 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Cell {
    pub(crate) case: Case,
    pub(crate) client: Client,
    pub(crate) backend: Backend,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Outcome {
    Pass,
    Fail(String),
    ClientLacks,
    QuinnLacks(&'static str),
}

impl Cell {
    /// The outcome of a cell that cannot be run.
    pub(crate) fn known_outcome(self) -> Option<Outcome> {
        match self.case {
            // The case of version negotiation fails once the server offers it.
            Case::V2 => Some(Outcome::QuinnLacks(
                "it has neither QUIC v2 nor compatible version negotiation",
            )),
            case => self.client.lacks(case).then_some(Outcome::ClientLacks),
        }
    }

    /// A failure is final. Only an attempt that never came to test the case is repeated.
    pub(crate) fn run(self, tools: &Tools, testbed: &Testbed) -> Result<Outcome> {
        let mut missed = "";
        for _ in 0..ATTEMPTS {
            match self.attempt(tools, testbed)? {
                Finding::Shown => return Ok(Outcome::Pass),
                Finding::QuinnLacks(what) => return Ok(Outcome::QuinnLacks(what)),
                Finding::Missed(why) => missed = why,
            }
        }
        bail!("in {ATTEMPTS} attempts, {missed}")
    }

    fn attempt(self, tools: &Tools, testbed: &Testbed) -> Result<Finding> {
        let fetch = |address: SocketAddr| {
            self.client.fetch(&Fetch {
                tools,
                host: &testbed.lab.client,
                address,
                behaviour: self.case.behaviour(),
                names: self.case.files().names(),
                folder: tools.site.scratch()?,
            })
        };
        let directly = |server: IpAddr| fetch((server, PORT).into()).map(|()| Finding::Shown);
        let observed = || {
            let (datagrams, fetched) =
                relay::record(&testbed.lab.client, self.case.fault(), fetch)?;
            let connections = wire::decrypt(&datagrams, &testbed.key_log()?);
            let packets = connections.iter().flat_map(|it| &it.packets);
            match fetched {
                Ok(()) => checks::check(self.case, self.client, &datagrams, &connections),
                Err(failure) => endings::explain(self.client, failure, &Vec::from_iter(packets)),
            }
        };
        match self.case {
            // Without the relay, the clients' own GSO batches reach the link.
            Case::Transfer => directly(SERVER_V4.into()),
            Case::Ipv6 => directly(SERVER_V6.into()),
            Case::AltSvc => {
                let (finding, workers) = counting_workers(testbed, || directly(SERVER_V4.into()))?;
                ensure!(!workers.is_empty(), "no QUIC connection was accepted");
                Ok(finding)
            }
            Case::ZeroRttOtherWorker => Ok(match counting_workers(testbed, observed)? {
                (finding, accepted) if accepted == [1, 1] => finding,
                _ => Finding::Missed("the two connections never had a worker each"),
            }),
            _ => observed(),
        }
    }
}

/// Also returns how many connections were accepted meanwhile, by each worker that had any.
fn counting_workers(
    testbed: &Testbed,
    run: impl FnOnce() -> Result<Finding>,
) -> Result<(Finding, Vec<u64>)> {
    let _exclusive = testbed
        .exclusive
        .lock()
        .unwrap_or_else(PoisonError::into_inner);
    let accepted = || testbed.quicpath.stats()?.per_worker("connections_accepted");
    let before = accepted()?;
    let finding = run()?;
    let after = accepted()?;
    let accepted = after
        .iter()
        .zip(before)
        .map(|(after, before)| after - before);
    Ok((finding, accepted.filter(|&count| count > 0).collect()))
}

/// `quicpath get` against the server of another stack.
pub(crate) fn get(cell: Cell, tools: &Tools) -> Result<Outcome> {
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
        .args([site.path("key.pem"), site.path("cert.pem")]);
    let mut server = Process::start(command.current_dir(site.scratch()?))?;
    server.wait_until(|_| Ok(!lab.server.run("ss -Hlun")?.is_empty()))?;

    let folder = site.scratch()?;
    for name in cell.case.files().names() {
        let mut get = Quicpath::on(&lab.client, &tools.quicpath).command(&format!(
            "get https://{NAME}:{PORT}/{name} --connect-to {address} --output {name} \
             --connect-timeout 30s --engine {} {} --cacert",
            tools.engine,
            cell.backend.flags()
        ));
        Process::start(get.arg(site.path("ca.pem")).current_dir(&folder))?.finish()?;
        site.expect_copy(&name, &folder)?;
    }
    Ok(())
}
