//! Which CPU each worker runs on: the one that takes its queue's interrupt, or else one nearby.
//! Interrupts are only read about, never moved.

use std::collections::HashMap;

use crate::{
    error::Error,
    host::{
        cpus::{allowed_cpus, interrupt_cpus, node_of},
        nic::Nic,
    },
};

/// One for each worker.
pub(crate) fn worker_cpus(workers: u32, nic: Option<&Nic>) -> Result<Vec<usize>, Error> {
    let (interrupts, queues) = (
        nic.map(interrupt_cpus).unwrap_or_default(),
        nic.map_or(vec![0], Nic::used_queues),
    );
    let wishes: Vec<_> = (0..workers)
        .map(|worker| {
            interrupts
                .get(&queues[worker as usize % queues.len()])
                .copied()
        })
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
}
