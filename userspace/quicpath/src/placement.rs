//! Which CPU each worker runs on: the one that takes its queue's interrupt, or else one nearby.
//! Interrupts are only read about, never moved.

use std::{collections::HashMap, fs};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::{Error, error::During, nic::Nic};

/// One for each worker.
pub(crate) fn cpus(workers: u32, nic: Option<&Nic>) -> Result<Vec<usize>, Error> {
    let (interrupts, queues) = (
        nic.map(interrupt_cpus).unwrap_or_default(),
        nic.map_or(1, Nic::queues),
    );
    let wishes: Vec<_> = (0..workers)
        .map(|worker| interrupts.get(&(worker % queues)).copied())
        .collect();
    let allowed = allowed_cpus()?;
    let known = allowed.iter().chain(interrupts.values());
    let nodes = known
        .filter_map(|&cpu| Some((cpu, node_of(cpu)?)))
        .collect();
    Ok(assign(&wishes, &allowed, &nodes))
}

/// No two workers share a CPU while one is free, even if all interrupts go to the same.
fn assign(wishes: &[Option<usize>], allowed: &[usize], nodes: &HashMap<usize, u32>) -> Vec<usize> {
    let mut loads: Vec<(usize, u32)> = allowed.iter().map(|&cpu| (cpu, 0)).collect();
    let take = |(cpu, load): &mut (usize, u32)| {
        *load += 1;
        *cpu
    };
    let grant = |wish: &Option<usize>| {
        loads
            .iter_mut()
            .find(|entry| Some(entry.0) == *wish && entry.1 == 0)
            .map(take)
    };
    let granted: Vec<_> = wishes.iter().map(grant).collect();
    let nearest = |(granted, wish): (Option<usize>, &Option<usize>)| {
        let is_far = |cpu: usize| wish.is_some_and(|wish| nodes.get(&wish) != nodes.get(&cpu));
        granted.or_else(|| {
            loads
                .iter_mut()
                .min_by_key(|(cpu, load)| (*load, is_far(*cpu)))
                .map(take)
        })
    };
    granted
        .into_iter()
        .zip(wishes)
        .filter_map(nearest)
        .collect()
}

/// By receive queue, for a PCI device whose interrupts have telling names.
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
    names_in(&format!(
        "/sys/bus/pci/devices/{}/msi_irqs",
        nic.bus_address
    ))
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

fn node_of(cpu: usize) -> Option<u32> {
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
    cpus.iter().for_each(|&cpu| mask.set(cpu));
    sched_setaffinity(None, &mask)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worker_gets_its_interrupts_cpu_or_a_free_one_on_that_node() {
        let nodes = HashMap::from([(0, 0), (1, 0), (2, 1), (3, 1)]);
        let assigned =
            |wishes: &[Option<usize>], allowed: &[usize]| assign(wishes, allowed, &nodes);
        assert_eq!(assigned(&[None; 5], &[0, 2, 3]), [0, 2, 3, 0, 2]);
        assert_eq!(assigned(&[None, Some(0)], &[0, 1]), [1, 0]);
        assert_eq!(assigned(&[Some(3); 3], &[0, 1, 2, 3]), [3, 2, 0]);
        assert_eq!(assigned(&[Some(3)], &[0, 2]), [2]);
    }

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
