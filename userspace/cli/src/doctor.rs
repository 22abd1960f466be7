//! `quicpath doctor`.

use anyhow::Result;
use quicpath::{Backend, Builder, Diagnosis};

use crate::backend_flags::TailCall;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The interface that XDP would be attached to
    #[arg(long, value_name = "IF")]
    iface: Option<String>,

    #[command(flatten)]
    tail_call: TailCall,

    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let mut builder = args.tail_call.applied_to(Builder::new());
    if let Some(name) = &args.iface {
        builder = builder.interface(name);
    }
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
