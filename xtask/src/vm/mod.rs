//! `cargo xtask vm`: zero-copy on a real driver, old kernels and machine-wide settings, under QEMU.
//! It proves behaviour, never speed.

mod appliance;
pub(crate) mod count;
mod image;
mod machine;
mod qemu;

use std::{
    env,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::ValueEnum;
use quicpath_lab::Host;

use crate::{
    cargo,
    packages::{self, Purpose},
    replace_with, root,
};
use image::{Image, Kernel};
use machine::{Machine, Nic, tap};
use qemu::Guest;

const TEST_TIMEOUT: Duration = Duration::from_secs(1500);
const VIRTIO: Nic = Nic::Virtio { queues: 2 };
/// It has enough queues to spare for virtio_net to take some for XDP.
const WIDE_VIRTIO: Nic = Nic::Virtio { queues: 4 };

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Run {
    /// The tests on Debian's newest kernel, whose virtio_net has zero-copy mode
    New,
    /// The tests of zero-copy mode on Intel's igb driver
    Igb,
    /// The tests on Linux 6.1, the oldest that is supported
    Old,
    /// quicpath as the guest's only process
    Appliance,
}

#[derive(clap::Args)]
pub(crate) struct Args {
    /// What to boot
    #[arg(default_values = ["new", "igb", "old", "appliance"])]
    runs: Vec<Run>,

    /// Run only the tests whose names contain this
    #[arg(long, value_name = "TEXT")]
    filter: Option<String>,

    /// The part that needs root, with the images in this folder.
    #[arg(long, hide = true)]
    built: Option<PathBuf>,
}

impl Run {
    fn kernel(self) -> Kernel {
        match self {
            Self::New | Self::Appliance => Kernel::New,
            Self::Igb => Kernel::NewGeneric,
            Self::Old => Kernel::Old,
        }
    }

    /// For the tests, a bridge joins two NICs to each other: the lab's server's and its client's.
    fn nics(self) -> &'static [Nic] {
        match self {
            Self::New | Self::Old => &[VIRTIO, WIDE_VIRTIO],
            Self::Igb => &[Nic::Igb, WIDE_VIRTIO],
            Self::Appliance => &[VIRTIO],
        }
    }

    fn tests(self) -> &'static str {
        match self {
            Self::Old => "conformance:: guest::any_kernel::vlans guest::old_kernel",
            Self::Igb => "conformance:: guest::igb",
            _ => "conformance:: guest::any_kernel guest::devices guest::new_kernel",
        }
    }
}

pub(crate) fn run(args: &Args) -> Result<()> {
    if let Some(folder) = &args.built {
        return boot_all(args, folder);
    }
    ensure!(
        cfg!(target_arch = "x86_64"),
        "the VM runs this machine's programs, and is for x86-64 only"
    );
    packages::ensure(&[Purpose::Build, Purpose::Lab, Purpose::Vm])?;
    let folder = cargo::target_folder()?.join("vm");
    for &run in &args.runs {
        let image = Image::new(&folder, run.kernel())?;
        Machine::new(&folder, run.nics())?;
        match run {
            Run::Appliance => image.build_appliance(&crate::build_server()?)?,
            _ => image.build_for_tests(&cargo::build_suite()?)?,
        }
    }
    let mut as_root = root::command(cargo::this_program()?);
    replace_with(
        as_root
            .args(env::args_os().skip(1))
            .arg("--built")
            .arg(folder),
    )
}

/// The igb guest mostly waits for its link to come back, so it runs beside the others.
fn boot_all(args: &Args, folder: &Path) -> Result<()> {
    let in_turn = |runs: Vec<Run>| {
        for run in runs {
            boot(run, folder, args.filter.as_deref())
                .with_context(|| format!("the run {run:?} failed"))?;
        }
        anyhow::Ok(())
    };
    let (igb, others) = args.runs.iter().partition(|&&run| run == Run::Igb);
    thread::scope(|scope| {
        let beside = scope.spawn(|| in_turn(igb));
        let outcome = in_turn(others);
        outcome.and(beside.join().map_err(|_| anyhow!("a thread panicked"))?)
    })
}

fn boot(run: Run, folder: &Path, filter: Option<&str>) -> Result<()> {
    let (image, host) = (Image::new(folder, run.kernel())?, Host::new()?);
    let machine = Machine::new(folder, run.nics())?;
    for (number, nic) in machine.nics.iter().enumerate() {
        host.run(&nic.add_tap(&tap(number)))?;
    }
    if run == Run::Appliance {
        return appliance::check(&image, &machine, &host);
    }
    host.run("ip link add cable type bridge ageing_time 0 mcast_snooping 0; ip link set cable addrgenmode none up")?;
    for tap in (0..machine.nics.len()).map(tap) {
        // Room for every MTU that the tests give the NICs.
        host.run(&format!(
            "ip link set {tap} addrgenmode none mtu 9000 master cable up"
        ))?;
    }
    let words = format!("rdinit=/run-tests -- {}", filter.unwrap_or(run.tests()));
    let mut guest = Guest::boot(
        &host,
        &machine,
        &image.kernel()?,
        &image.for_tests(),
        &words,
    )?;
    let summary = guest.await_line("test result: ", TEST_TIMEOUT)?;
    guest.await_power_off()?;
    ensure!(
        summary.starts_with("test result: ok") && !summary.contains(" 0 passed"),
        "the tests in the VM did not pass"
    );
    Ok(())
}
