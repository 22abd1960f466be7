//! `quicpath doctor`: what `quicpath serve` would do with the same flags.

mod firewall;

use std::{io::ErrorKind, net::UdpSocket};

use anyhow::{Result, ensure};
use clap::Arg;
use quicpath::{Backend, Builder, Diagnosis, NicVerdict, RunningServer};
use serde::Serialize;

use crate::{control, serve, serve_flags};
use firewall::{Port, State};

const NOTES: &str = "\
It takes every flag of `quicpath serve`, and its --config. Run it as the user that will start the
server. It sends and attaches nothing, so it is safe beside a running server, and cannot foresee a
driver that refuses what it advertises. The exit status is 0 whatever it finds.

Each finding is marked `ok`, `fix` with a remedy, or `?` if the doctor cannot tell. Of the firewall
it reads only this host's nftables rules for incoming UDP, which takes root. The plan comes last:
each NIC that gets XDP, why, and what that interrupts, and the flags that add any other.";

/// Those of `serve` that bear most on the plan. Its own help has the rest.
const SHOWN: [&str; 10] = [
    "json",
    "config",
    "listen",
    "workers",
    "iface",
    "tail_call",
    "tail_call_slot",
    "backend",
    "zero_copy",
    "user",
];

#[derive(clap::Args)]
#[group(skip)]
#[command(after_help = NOTES, after_long_help = NOTES, mut_args = shorten_help)]
pub(crate) struct Args {
    /// Print the findings and the plan as JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    serve: Box<serve_flags::Args>,
}

fn shorten_help(flag: Arg) -> Arg {
    let is_shown = SHOWN.contains(&flag.get_id().as_str());
    flag.hide(!is_shown).help_heading(None)
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    diagnosis: Diagnosis,
    firewall: Vec<Port>,
    /// The one that has these addresses now.
    running: Option<RunningServer>,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let (flags, servers) = (&args.serve, control::running_servers());
    let builder = flags.builder(flags.user()?.as_ref())?;
    let mut diagnosis = builder.diagnose_beside(&servers)?;
    let running = servers.into_iter().find(|it| it.is_on(&flags.listen));
    let ports = || match running {
        Some(_) => Ok(()),
        None => check_ports(flags, &builder),
    };
    if let Err(error) = serve::prepare(flags, &builder).and_then(|_| ports()) {
        diagnosis.refusal = Some(format!("{error:#}"));
    }
    let report = Report {
        diagnosis,
        firewall: firewall::look(&flags.listen),
        running,
    };
    crate::print(&if args.json {
        serde_json::to_string_pretty(&report)? + "\n"
    } else {
        findings(&report) + &plan(&report)
    })
}

/// Unlike `--check`, it minds who has a port now.
fn check_ports(flags: &serve_flags::Args, builder: &Builder) -> Result<()> {
    for &address in &flags.listen {
        let is_taken = UdpSocket::bind(address).is_err_and(|it| it.kind() == ErrorKind::AddrInUse);
        ensure!(
            !is_taken,
            "{address} is in use; `ss -ulpn sport = :{}` names its owner",
            address.port()
        );
    }
    serve::check_ports(flags, builder, None)
}

fn entry(mark: &str, name: &str, detail: &str, more: impl IntoIterator<Item = String>) -> String {
    let more = more.into_iter().map(|line| format!("{:22}{line}\n", ""));
    format!("{mark:<4}{name:<18}{detail}\n") + &String::from_iter(more)
}

fn findings(report: &Report) -> String {
    let findings = &report.diagnosis.findings;
    let mut nics = findings.iter().filter_map(|it| it.nic.as_ref());
    let has_several = nics.next() != nics.next_back();
    let of_host = findings.iter().map(|finding| {
        let mark = finding.remedy.as_ref().map_or("ok", |_| "fix");
        let nic = finding.nic.as_ref().filter(|_| has_several);
        let detail = nic.map_or(String::new(), |nic| format!("{nic}: ")) + &finding.detail;
        entry(mark, finding.name, &detail, finding.remedy.clone())
    });
    let of_ports = report.firewall.iter().map(|port| {
        let mark = match port.state {
            State::Open => "ok",
            State::Closed => "fix",
            State::Unknown => "?",
        };
        entry(mark, "firewall", &port.detail, port.remedy.clone())
    });
    of_host.chain(of_ports).collect()
}

fn plan(
    Report {
        diagnosis, running, ..
    }: &Report,
) -> String {
    let mut text = String::from_iter(diagnosis.nics.iter().map(plan_of_nic));
    if !text.is_empty() {
        text.insert(0, '\n');
    }
    text.push('\n');
    let mut subject = "A server started now";
    if let Some(RunningServer { pid, backend, .. }) = running {
        text += &format!("A server runs with these addresses: process {pid}, on {backend}.\n");
        subject = "Its successor, started with this command's privileges,";
    }
    if let Some(refusal) = &diagnosis.refusal {
        return text + &format!("{subject} would fail: {refusal}\n");
    }
    if let Some(reason) = &diagnosis.why_no_xdp {
        let cause = reason.rsplit_once("; ").map_or(&**reason, |it| it.0);
        text += &format!("There would be no AF_XDP: {cause}.\n");
    }
    let mode = match (diagnosis.backend, diagnosis.zero_copy) {
        (Backend::Xdp, true) => ", in zero-copy mode",
        (Backend::Xdp, false) if diagnosis.nics.iter().any(|it| it.zero_copy) => ", in both modes",
        (Backend::Xdp, false) => ", in copy mode",
        _ => "",
    };
    text + &format!(
        "{subject} would choose backend={}{mode}.\n",
        diagnosis.backend
    )
}

fn plan_of_nic(nic: &NicVerdict) -> String {
    let fate = match (nic.taken, nic.zero_copy) {
        (true, true) => "AF_XDP in zero-copy mode",
        (true, false) => "AF_XDP in copy mode",
        (false, _) => "left out",
    };
    let cost = (nic.interruption.as_deref()).unwrap_or("attaching interrupts nothing");
    let more = match &nic.taken_with[..] {
        [] => nic.taken.then(|| cost.into()),
        names => Some(format!(
            "to add it, give `--iface {}`: {cost}",
            names.join(" --iface ")
        )),
    };
    entry("nic", &nic.name, &format!("{fate}: {}", nic.reason), more)
}
