//! The emulated NICs, and a QEMU that has them.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;
use quicpath_lab::Host;

use crate::debian;

/// Zero-copy mode wants the DMA API, and XDP wants the guest's offloads off.
const VIRTIO: &str = "virtio-net-pci,disable-legacy=on,iommu_platform=on,guest_tso4=off,\
                      guest_tso6=off,guest_ecn=off,guest_ufo=off,guest_csum=off,mq=on,rx_queue_size=1024";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Nic {
    Virtio {
        queues: u32,
    },
    /// Intel's 82576, which gets a queue for each CPU.
    Igb,
}

impl Nic {
    /// The command that makes the tap device for the NIC's other end.
    pub(super) fn add_tap(self, tap: &str) -> String {
        match self {
            Self::Virtio { queues: 2.. } => format!("ip tuntap add {tap} mode tap multi_queue"),
            _ => format!("ip tuntap add {tap} mode tap"),
        }
    }

    /// The guest reads the NIC's number from the last digit of its MAC address.
    fn arguments(self, number: usize) -> [String; 4] {
        let (queues, model) = match self {
            Self::Virtio { queues } => (queues, format!("{VIRTIO},vectors={}", 2 * queues + 2)),
            Self::Igb => (1, "igb".into()),
        };
        let tap = tap(number);
        [
            "-netdev".into(),
            format!("tap,id={tap},ifname={tap},queues={queues},script=no,downscript=no"),
            "-device".into(),
            format!("{model},netdev={tap},romfile=,mac=52:54:00:00:00:0{number}"),
        ]
    }
}

/// The name of the tap device of the NIC with this number.
pub(super) fn tap(number: usize) -> String {
    format!("tap{number}")
}

#[derive(Clone, Copy)]
pub(super) enum Processor {
    /// Two cores, each with a NUMA node of its own.
    TwoNodes,
    /// One core whose clock advances a nanosecond with each instruction. Without the fast string
    /// instructions, a copy does not count by the byte.
    Counting,
}

impl Processor {
    fn arguments(self) -> &'static str {
        match self {
            Self::TwoNodes => {
                "-cpu max,la57=off -smp 2,sockets=2 -m 1536M \
                 -object memory-backend-ram,id=m0,size=768M -numa node,cpus=0,memdev=m0 \
                 -object memory-backend-ram,id=m1,size=768M -numa node,cpus=1,memdev=m1"
            }
            Self::Counting => "-cpu max,la57=off,erms=off,fsrm=off -smp 1 -m 1536M -icount shift=0",
        }
    }
}

pub(super) struct Machine {
    pub(super) processor: Processor,
    pub(super) nics: &'static [Nic],
    /// What marks its console's lines among those of another guest.
    pub(super) label: &'static str,
    /// Where a QEMU is unpacked, if the host's own may be too old.
    unpacked: Option<PathBuf>,
}

impl Machine {
    /// Fetches QEMU if that is needed, unless it is there.
    pub(super) fn new(root: &Path, nics: &'static [Nic]) -> Result<Self> {
        // igb came with QEMU 8, and Debian 12 has 7.2.
        let unpacked = nics.contains(&Nic::Igb).then(|| root.join("qemu"));
        if let Some(folder) = &unpacked {
            debian::unpack("bookworm-backports", &["qemu-system-x86"], true, folder)?;
        }
        Ok(Self {
            processor: Processor::TwoNodes,
            nics,
            label: "",
            unpacked,
        })
    }

    pub(super) fn command(&self, host: &Host) -> Command {
        let mut command = match &self.unpacked {
            Some(folder) => unpacked_qemu(host, folder),
            None => host.command("qemu-system-x86_64"),
        };
        command.args(self.processor.arguments().split_whitespace());
        for (number, nic) in self.nics.iter().enumerate() {
            command.args(nic.arguments(number));
        }
        command
    }
}

/// It runs on its own loader and libraries, so the host's versions do not matter.
fn unpacked_qemu(host: &Host, folder: &Path) -> Command {
    let libraries = ["lib", "usr/lib"].map(|name| folder.join(name).join("x86_64-linux-gnu"));
    let mut command = host.command(libraries[0].join("ld-linux-x86-64.so.2"));
    command
        .arg("--library-path")
        .arg(format!(
            "{}:{}",
            libraries[0].display(),
            libraries[1].display()
        ))
        .arg(folder.join("usr/bin/qemu-system-x86_64"))
        .env("QEMU_MODULE_DIR", libraries[1].join("qemu"));
    for firmware in ["usr/share/qemu", "usr/share/seabios"] {
        command.arg("-L").arg(folder.join(firmware));
    }
    command
}
