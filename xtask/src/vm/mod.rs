//! `cargo xtask vm`: zero-copy on a real driver, old kernels and machine-wide settings, under QEMU.
//! It proves behaviour, never speed.

mod appliance;
pub(crate) mod count;
mod image;
mod machine;
mod qemu;

use std::{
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
    root,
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
    /// What to run. `new` and `igb` share a guest
    #[arg(default_values = ["new", "igb", "old", "appliance"])]
    runs: Vec<Run>,

    /// Run what CI does: a part of the tests, and no appliance
    #[arg(long, conflicts_with = "filter")]
    short: bool,

    /// Run only the tests whose names contain this
    #[arg(long, value_name = "TEXT")]
    filter: Option<String>,

    /// The part that needs root, with the images in this folder.
    #[arg(long, hide = true)]
    built: Option<PathBuf>,
}

impl Run {
    /// The suite's arguments.
    fn tests(self, short: bool) -> &'static str {
        match (self, short) {
            (Self::New, false) => {
                "conformance:: guest::any_kernel guest::devices guest::new_kernel"
            }
            (Self::New, true) => {
                "conformance::sizes conformance::trains guest::any_kernel guest::new_kernel"
            }
            (Self::Igb, false) => "conformance:: guest::igb",
            (Self::Igb, true) => {
                "conformance::sizes guest::igb::the_default_command guest::igb::a_start \
                 guest::igb_faults --skip a_soak"
            }
            _ => "conformance:: guest::any_kernel::vlans guest::old_kernel",
        }
    }

    /// The NICs of the lab's server and of its client.
    fn cable(self) -> &'static str {
        if self == Self::Igb {
            "nic2,nic3"
        } else {
            "nic0,nic1"
        }
    }
}

/// One guest, and the runs that can share it.
struct Boot {
    runs: &'static [Run],
    label: &'static str,
    kernel: Kernel,
    /// For the tests, a bridge joins each two of them.
    nics: &'static [Nic],
}

static BOOTS: [Boot; 3] = [
    Boot {
        runs: &[Run::New, Run::Igb],
        label: "new| ",
        kernel: Kernel::NewGeneric,
        nics: &[VIRTIO, WIDE_VIRTIO, Nic::Igb, WIDE_VIRTIO],
    },
    Boot {
        runs: &[Run::Old],
        label: "old| ",
        kernel: Kernel::Old,
        nics: &[VIRTIO, WIDE_VIRTIO],
    },
    Boot {
        runs: &[Run::Appliance],
        label: "appliance| ",
        kernel: Kernel::New,
        nics: &[VIRTIO],
    },
];

impl Args {
    fn runs_in(&self, boot: &Boot) -> Vec<Run> {
        let is_left_out = |run: Run| self.short && run == Run::Appliance;
        let runs = boot.runs.iter().copied();
        Vec::from_iter(runs.filter(|&run| self.runs.contains(&run) && !is_left_out(run)))
    }

    fn boots(&self) -> impl Iterator<Item = &'static Boot> {
        BOOTS.iter().filter(|boot| !self.runs_in(boot).is_empty())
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
    ensure!(
        args.boots().next().is_some(),
        "the appliance has no short run; leave out --short"
    );
    packages::ensure(&[Purpose::Build, Purpose::Lab, Purpose::Vm])?;
    let folder = cargo::target_folder()?.join("vm");
    for boot in args.boots() {
        let image = Image::new(&folder, boot.kernel)?;
        Machine::new(&folder, boot.nics)?;
        match boot.runs {
            [Run::Appliance] => image.build_appliance(&cargo::build_server()?)?,
            runs => {
                let suite = cargo::build_tests("suite")?;
                let filters = runs.iter().flat_map(|run| run.tests(args.short).split(' '));
                cargo::expect_tests(&suite, filters)?;
                image.build_for_tests(&suite)?;
            }
        }
    }
    root::go_on_with(&folder)
}

/// The first guest takes longer than all the others, so they take turns beside it.
fn boot_all(args: &Args, folder: &Path) -> Result<()> {
    let run = |it| boot(it, args, folder).with_context(|| format!("{:?} failed", args.runs_in(it)));
    thread::scope(|scope| {
        let first = scope.spawn(|| args.boots().take(1).try_for_each(run));
        let others = args.boots().skip(1).try_for_each(run);
        others.and(first.join().map_err(|_| anyhow!("a thread panicked"))?)
    })
}

fn boot(boot: &Boot, args: &Args, folder: &Path) -> Result<()> {
    let (image, host) = (Image::new(folder, boot.kernel)?, Host::new()?);
    let mut machine = Machine::new(folder, boot.nics)?;
    machine.label = boot.label;
    for (number, nic) in boot.nics.iter().enumerate() {
        host.run(&nic.add_tap(&tap(number)))?;
    }
    if boot.runs == [Run::Appliance] {
        return appliance::check(&image, &machine, &host);
    }
    for cable in 0..boot.nics.len() / 2 {
        // The taps have room for every MTU that the tests give the NICs.
        let [one, other] = [2 * cable, 2 * cable + 1].map(tap);
        host.run(&format!(
            "ip link add cable{cable} type bridge ageing_time 0 mcast_snooping 0
             ip link set cable{cable} addrgenmode none up
             ip link set {one} addrgenmode none mtu 9000 master cable{cable} up
             ip link set {other} addrgenmode none mtu 9000 master cable{cable} up"
        ))?;
    }
    let (runs, mut words) = (args.runs_in(boot), "rdinit=/run-tests --".to_owned());
    for run in &runs {
        let tests = args.filter.as_deref().unwrap_or(run.tests(args.short));
        words += &format!(" {}+{}", run.cable(), tests.replace(' ', "+"));
    }
    let (kernel, initramfs) = (image.kernel()?, image.for_tests());
    let mut guest = Guest::boot(&host, &machine, &kernel, &initramfs, &words)?;
    let mut all_passed = true;
    for _ in runs {
        let summary = guest.await_line("test result: ", TEST_TIMEOUT)?;
        all_passed &= summary.starts_with("test result: ok") && !summary.contains(" 0 passed");
    }
    guest.await_power_off()?;
    ensure!(all_passed, "the tests in the VM did not pass");
    Ok(())
}
