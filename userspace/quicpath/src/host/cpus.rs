//! The host's CPUs: which this thread may use, their NUMA nodes, and which take a NIC's interrupts.

use std::{collections::HashMap, fs};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::nic::Nic;
use crate::error::{During, Error};

/// By receive queue, for a PCI device whose interrupts have telling names. Those of gve and sfc do not.
pub(crate) fn interrupt_cpus(nic: &Nic) -> HashMap<u32, usize> {
    let located = |interrupt: String| {
        let name = fs::read_to_string(format!("/sys/kernel/irq/{interrupt}/actions")).ok()?;
        let cpus =
            fs::read_to_string(format!("/proc/irq/{interrupt}/effective_affinity_list")).ok()?;
        Some((
            queue_of(&name)?,
            cpus.trim().split([',', '-']).next()?.parse().ok()?,
        ))
    };
    names_in(&nic.interrupts_folder())
        .filter_map(located)
        .collect()
}

/// Drivers end the name with the queue's number, after one of a few words.
fn queue_of(interrupt_name: &str) -> Option<u32> {
    let name = interrupt_name.trim().split('@').next()?.to_lowercase();
    let stem = name.trim_end_matches(|letter: char| letter.is_ascii_digit());
    let word = stem.trim_end_matches(['-', '.']);
    let receives = ["rx", "rxtx", "input", "comp", "mana_q"]
        .iter()
        .any(|ending| word.ends_with(ending));
    name[stem.len()..].parse().ok().filter(|_| receives)
}

pub(crate) fn node_of(cpu: usize) -> Option<u32> {
    names_in(&format!("/sys/devices/system/cpu/cpu{cpu}"))
        .find_map(|name| name.strip_prefix("node")?.parse().ok())
}

fn names_in(folder: &str) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}

/// The calling thread's affinity mask, which is never empty.
pub(crate) fn allowed_cpus() -> Result<Vec<usize>, Error> {
    let mask = sched_getaffinity(None).during("read the CPU affinity")?;
    Ok((0..CpuSet::MAX_CPU)
        .filter(|&cpu| mask.is_set(cpu))
        .collect())
}

pub(crate) fn pin_to(cpus: &[usize]) -> rustix::io::Result<()> {
    let mut mask = CpuSet::new();
    for &cpu in cpus {
        mask.set(cpu);
    }
    sched_setaffinity(None, &mask)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_receive_queues_interrupt_names_a_queue() {
        for name in [
            "virtio0-input.3\n",
            "ice-eth0-TxRx-3",
            "eth0-Tx-Rx-3",
            "eth1-rxtx-3",
            "mlx5_comp3@pci:0000:3b:00.1",
        ] {
            assert_eq!(queue_of(name), Some(3), "{name}");
        }
        for name in [
            "virtio0-output.3",
            "virtio0-config",
            "eth0-tx-3",
            "mlx5_async0@pci:0000:3b:00.1",
            "eth0",
            "",
        ] {
            assert_eq!(queue_of(name), None, "{name}");
        }
    }
}
