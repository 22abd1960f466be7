//! Asks the doctor what the host under test is, and which modes can be tried there.

use std::{net::Ipv4Addr, time::Duration};

use anyhow::{Result, ensure};
use quicpath::{Backend, Builder, Diagnosis, Socket, ZeroCopy};
use quicpath_app::measure::machine;

use super::{
    mode::Mode,
    protocol::{Host, Offer, boot_id},
};

pub(super) struct Survey {
    pub(super) offer: Offer,
    /// One for each worker, of stock quinn and of every mode.
    pub(super) cpus: Vec<usize>,
    /// What attaching XDP does to the host's traffic, in the doctor's words.
    interruption: Option<String>,
}

impl Survey {
    pub(super) fn of(iface: Option<&str>, zero_copy: ZeroCopy, workers: u16) -> Result<Self> {
        let allowed = machine::allowed_cpus()?.len();
        ensure!(
            usize::from(workers) <= allowed,
            "this process may use only {allowed} CPUs; lower --workers"
        );
        let builder = iface.into_iter().fold(Builder::new(), Builder::interface);
        let builder = builder.workers(workers.into());
        ensure!(
            iface.is_some() || zero_copy != ZeroCopy::On,
            "--zero-copy on needs an interface; name it with --iface"
        );
        // As the contenders have it. Left to itself, a server would choose NICs that nobody agreed to.
        let backend = iface.map_or(Backend::Udp, |_| Backend::Xdp);
        let builder = builder.backend(backend);
        let unasked = builder.diagnose()?;
        let asked = builder.clone().zero_copy(zero_copy).diagnose()?;

        let obstacles = Mode::among(&[]).filter_map(|mode| {
            let reason = match mode.backend() {
                Backend::Uring => complaint(&unasked, "io_uring")?,
                Backend::Xdp if iface.is_none() => "no interface is named; give --iface".into(),
                Backend::Xdp if unasked.why_no_xdp.is_some() => unasked.why_no_xdp.clone()?,
                Backend::Xdp if mode.is_zero_copy() => zero_copy_obstacle(&asked, zero_copy)?,
                _ => return None,
            };
            Some((mode, reason))
        });
        let mut taken = unasked.nics.iter().filter(|nic| nic.taken);
        let interruption = taken.find_map(|nic| nic.interruption.clone());
        let doubt = (asked.zero_copy && !unasked.zero_copy).then(|| {
            detail(&unasked, "zero_copy")
                .unwrap_or("the driver does not advertise that mode".into())
        });
        Ok(Self {
            offer: Offer {
                host: Host {
                    quicpath: env!("CARGO_PKG_VERSION").into(),
                    kernel: machine::kernel(),
                    cpu: machine::cpu_model(),
                    cores: machine::online_cpus()?,
                    workers,
                    driver: detail(&unasked, "driver"),
                    queues: detail(&unasked, "queues"),
                    mtu: detail(&unasked, "mtu").and_then(|mtu| mtu.parse().ok()),
                },
                iface: iface.map(Into::into),
                boot_id: boot_id(),
                obstacles: obstacles.collect(),
                attaching_interrupts: interruption.is_some(),
                zero_copy_doubt: doubt,
            },
            cpus: worker_cpus(builder)?,
            interruption,
        })
    }

    /// What the operator must agree to before the trial, if anything.
    pub(super) fn warning(&self, undo_after: Duration) -> Option<String> {
        let (iface, mut lines) = (self.offer.iface.as_ref()?, Vec::new());
        if let Some(interruption) = &self.interruption {
            let modes = Mode::among(&[])
                .filter(|&mode| mode.attaches_xdp() && self.offer.obstacle(mode).is_none());
            lines.push(format!(
                "warning: the trial starts and stops XDP on {iface} up to {} times. The doctor says: {interruption}.",
                modes.count()
            ));
        }
        if let Some(doubt) = &self.offer.zero_copy_doubt {
            lines.push(format!(
                "warning: {doubt}. If the second host is not heard for {}, the mode is stopped.",
                humantime::format_duration(undo_after)
            ));
        }
        (!lines.is_empty()).then(|| lines.join("\n"))
    }
}

fn zero_copy_obstacle(diagnosis: &Diagnosis, choice: ZeroCopy) -> Option<String> {
    if diagnosis.zero_copy {
        return None;
    }
    Some(
        complaint(diagnosis, "zero_copy").unwrap_or_else(|| match choice {
            ZeroCopy::Off => "--zero-copy is off".into(),
            _ => "the driver does not advertise zero-copy mode".into(),
        }),
    )
}

/// Those that quicpath would choose: the CPUs of the queues' interrupts. Only a bound datapath
/// tells, so this binds one that attaches nothing and that nobody serves.
fn worker_cpus(builder: Builder) -> Result<Vec<usize>> {
    let idle = (builder.backend(Backend::Udp)).dial_from(Ipv4Addr::UNSPECIFIED.into());
    let sockets = idle.bind()?.into_sockets()?;
    Ok(sockets.iter().map(Socket::cpu).collect())
}

fn detail(diagnosis: &Diagnosis, name: &str) -> Option<String> {
    let finding = diagnosis.findings.iter().find(|it| it.name == name);
    Some(finding?.detail.clone())
}

fn complaint(diagnosis: &Diagnosis, name: &str) -> Option<String> {
    let mut findings = diagnosis.findings.iter().filter(|it| it.name == name);
    findings.find_map(|it| Some(format!("{}; {}", it.detail, it.remedy.as_ref()?)))
}
