//! Which CPU each worker runs on: the one that takes its queue's interrupt, or else one nearby.
//! Interrupts are only read about, never moved.

use std::{collections::HashMap, thread};

use crate::{
    error::Error,
    host::{
        cpus::{allowed_cpus, interrupt_cpus, node_of},
        nic::Nic,
    },
};

/// What a user may say about CPUs.
#[derive(Debug, Clone, Default)]
pub(crate) struct CpuSettings {
    pub(crate) cpus: Option<Vec<usize>>,
    pub(crate) pins: Option<bool>,
}

/// Where the workers may run.
#[derive(Debug, Clone)]
pub(crate) struct Placement {
    /// At least one.
    pub(crate) cpus: Vec<usize>,
    /// Whether each worker keeps to one of them.
    pub(crate) pins: bool,
    /// How many workers can be busy at once.
    pub(crate) capacity: usize,
}

impl Placement {
    pub(crate) fn new(settings: &CpuSettings) -> Result<Self, Error> {
        let allowed = allowed_cpus()?;
        // The standard library reads the cgroup's quota.
        let quota = thread::available_parallelism().map_or(allowed.len(), usize::from);
        Self::within(settings, allowed, quota)
    }

    /// Containers with a quota share their CPUs, and would all pin their workers to the first few.
    fn within(settings: &CpuSettings, allowed: Vec<usize>, quota: usize) -> Result<Self, Error> {
        let pins = (settings.pins).unwrap_or(settings.cpus.is_some() || quota >= allowed.len());
        let mut cpus = settings.cpus.clone().unwrap_or(allowed.clone());
        cpus.sort_unstable();
        cpus.dedup();
        if let Some(cpu) = cpus.iter().find(|cpu| !allowed.contains(cpu)) {
            return Err(Error::InvalidSettings(format!(
                "this process may not use CPU {cpu}; choose among those that `taskset -cp $$` lists"
            )));
        }
        if cpus.is_empty() {
            return Err(Error::InvalidSettings(
                "the list of CPUs is empty; name at least one".into(),
            ));
        }
        let capacity = cpus.len().min(quota);
        Ok(Self {
            cpus,
            pins,
            capacity,
        })
    }
}

/// One of `allowed` for each worker.
pub(crate) fn worker_cpus(workers: u32, allowed: &[usize], nic: Option<&Nic>) -> Vec<usize> {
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
    let known = allowed.iter().chain(interrupts.values());
    let nodes = known
        .filter_map(|&cpu| Some((cpu, node_of(cpu)?)))
        .collect();
    assign(&wishes, allowed, &nodes)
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
    fn a_quota_lowers_the_workers_and_unpins_them_unless_the_user_chooses() {
        for (cpus, pins, quota, expected) in [
            (None, None, 4, (true, 4)),
            (None, None, 2, (false, 2)),
            (None, Some(true), 2, (true, 2)),
            (None, Some(false), 4, (false, 4)),
            (Some(vec![3, 1, 3]), None, 3, (true, 2)),
        ] {
            let settings = CpuSettings { cpus, pins };
            let placement = Placement::within(&settings, vec![0, 1, 2, 3], quota).unwrap();
            assert_eq!(
                (placement.pins, placement.capacity),
                expected,
                "{settings:?}"
            );
        }
    }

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
