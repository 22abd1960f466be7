//! `cargo xtask vm`: zero-copy on a real driver, old kernels and machine-wide settings, under QEMU.
//! It proves behaviour, never speed.

mod appliance;
mod image;
mod qemu;

use std::{
    env,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use quicpath_lab::Host;

use crate::{
    cargo,
    packages::{self, Purpose},
    replace_with, root,
};
use image::{Image, Kernel};
use qemu::Guest;

const TEST_PATIENCE: Duration = Duration::from_secs(900);
/// The guest's two NICs, which a bridge joins to each other. It makes them its lab.
const TAPS: [&str; 2] = ["tap0", "tap1"];

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Run {
    /// The tests on Debian's newest kernel, whose virtio_net has zero-copy mode
    New,
    /// The tests on Linux 6.1, the oldest that is supported
    Old,
    /// quicpath as the guest's only process
    Appliance,
}

#[derive(clap::Args)]
pub(crate) struct Args {
    /// What to boot
    #[arg(default_values = ["new", "old", "appliance"])]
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
        if self == Self::Old {
            Kernel::Old
        } else {
            Kernel::New
        }
    }

    fn tests(self) -> &'static str {
        match self {
            Self::Old => "conformance:: guest::any_kernel::vlans guest::old_kernel",
            _ => "conformance:: guest::any_kernel guest::new_kernel",
        }
    }
}

pub(crate) fn run(args: &Args) -> Result<()> {
    if let Some(folder) = &args.built {
        return args
            .runs
            .iter()
            .try_for_each(|&run| boot(run, folder, args.filter.as_deref()));
    }
    ensure!(
        cfg!(target_arch = "x86_64"),
        "the VM runs this machine's programs, and is for x86-64 only"
    );
    packages::ensure(&[Purpose::Build, Purpose::Lab, Purpose::Vm])?;
    let folder = cargo::target_folder()?.join("vm");
    for &run in &args.runs {
        let image = Image::new(&folder, run.kernel())?;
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

fn boot(run: Run, folder: &Path, filter: Option<&str>) -> Result<()> {
    let (image, host) = (Image::new(folder, run.kernel())?, Host::new()?);
    if run == Run::Appliance {
        return appliance::check(&image, &host);
    }
    host.run("ip link add cable type bridge ageing_time 0 mcast_snooping 0; ip link set cable addrgenmode none up")?;
    for tap in TAPS {
        host.run(&format!("ip tuntap add {tap} mode tap multi_queue; ip link set {tap} addrgenmode none master cable up"))?;
    }
    let words = format!("rdinit=/run-tests -- {}", filter.unwrap_or(run.tests()));
    let mut guest = Guest::boot(&host, &image.kernel()?, &image.for_tests(), &TAPS, &words)?;
    let summary = guest.await_line("test result: ", TEST_PATIENCE)?;
    guest.await_power_off()?;
    ensure!(
        summary.starts_with("test result: ok") && !summary.contains(" 0 passed"),
        "the tests in the VM did not pass"
    );
    Ok(())
}
