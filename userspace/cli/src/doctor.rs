//! `quicpath doctor`.

use std::net::SocketAddr;

use anyhow::Result;
use quicpath::{Backend, Builder, Diagnosis};

use crate::{backend_flags::InterfaceFlags, values};

const NOTES: &str = "Run it as the user that will serve. It binds and attaches nothing, so it is safe beside a running \
    server, and cannot foresee a driver that refuses what it advertises. The exit status is 0 whatever it finds.";

#[derive(clap::Args)]
#[command(after_help = NOTES)]
pub(crate) struct Args {
    #[command(flatten)]
    interface: InterfaceFlags,

    /// An address that the server would listen on; may be repeated [default: 4433]
    #[arg(long, value_name = "ADDR", value_parser = values::parse_listen_address)]
    listen: Vec<SocketAddr>,

    /// The number of workers that it would have [default: one for each CPU, within the cgroup's quota]
    #[arg(long, value_name = "N")]
    workers: Option<usize>,

    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let mut builder = args.interface.builder();
    if let Some(workers) = args.workers {
        builder = builder.workers(workers);
    }
    let builder = args.listen.iter().copied().fold(builder, Builder::listen);
    let diagnosis = builder.diagnose()?;
    let report = if args.json {
        serde_json::to_string_pretty(&diagnosis)? + "\n"
    } else {
        text(&diagnosis)
    };
    crate::print(&report)
}

fn text(diagnosis: &Diagnosis) -> String {
    let findings = diagnosis.findings.iter().map(|finding| {
        let line = |mark| format!("{mark:<4}{:<18}{}\n", finding.name, finding.detail);
        match &finding.remedy {
            Some(remedy) => line("fix") + &format!("{:22}{remedy}\n", ""),
            None => line("ok"),
        }
    });
    let mode = match (diagnosis.backend, diagnosis.zero_copy) {
        (Backend::Xdp, true) => ", in zero-copy mode",
        (Backend::Xdp, false) => ", in copy mode",
        _ => "",
    };
    let verdict = format!(
        "\nA server started now would choose backend={}{mode}.\n",
        diagnosis.backend
    );
    findings.chain([verdict]).collect()
}
