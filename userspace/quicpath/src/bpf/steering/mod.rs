//! Loads the BPF programs, attaches them and keeps their maps.

mod hook;
mod leases;
mod sockets;
#[cfg(test)]
mod testing;

use std::{
    ops::Range,
    os::fd::{AsRawFd, BorrowedFd},
    sync::{Arc, Mutex},
};

use aya::{
    Ebpf, EbpfLoader, Pod,
    maps::{Array, HashMap, Map, MapData, MapError, PerCpuArray, PerCpuValues, XskMap},
    programs::{Program, ProgramError},
};
use quicpath_ebpf::{qp_binding, qp_config, qp_lengths, qp_queue, qp_slots, qp_stats, qp_steered};

pub(crate) use self::hook::{Tenancy, attach_idle_program, check_slot, program_name};
use self::leases::LeaseTable;
use crate::{
    bpf::rules::MAX_RULES,
    error::{During, Error, root_cause},
    host::{devices::MAX_NICS, drivers::XskMode, sys::libbpf::possible_cpus},
    packet::{
        cid::{self, CidCodec},
        counters::{self, Arrivals, Counters, Steered},
        lease::{FIRST_PACKETS, FIRST_RUN, HEADROOM, RENEWAL_RUN},
        topology::{Groups, LaneId, MAX_LISTENERS, MAX_SEATS, NicQueues, Topology},
    },
    sync::lock,
};

// The layers below have these numbers too, so that they build without the programs.
const _: () = {
    use quicpath_ebpf::*;

    assert!(cid::LEN == QP_CID_LEN as usize && cid::PREFIX_LEN == QP_CID_PREFIX_LEN as usize);
    assert!(cid::LANE_BITS == QP_LANE_BITS && cid::GENERATIONS == 1 << QP_GENERATION_BITS);
    assert!(FIRST_PACKETS == QP_FIRST_PACKETS);
    assert!(MAX_LISTENERS == QP_MAX_LISTENERS as usize && MAX_RULES == QP_MAX_RULES as usize);
    assert!(FIRST_RUN == QP_FIRST_RUN && RENEWAL_RUN == QP_RENEWAL_RUN && HEADROOM == QP_HEADROOM);
};

/// For all lanes together. A flow takes about 200 bytes of the kernel's memory.
const MAX_LEASES: u32 = 1 << 18;

/// On all NICs together. Each takes a descriptor, and half a megabyte or more.
const MAX_XSKS: u32 = 1 << 16;

/// The loaded object.
pub(crate) struct Steering {
    /// With all the seats that there can be.
    topology: Topology,
    object: Mutex<Ebpf>,
    leases: Mutex<LeaseTable>,
    groups: Arc<Groups>,
}

impl Steering {
    /// The topology's queues are the most that can ever be bound on each NIC.
    pub(crate) fn load(topology: Topology, codec: &CidCodec) -> Result<Self, Error> {
        let own_lanes = topology.lane_count().max(1);
        let topology = Topology {
            seats: MAX_SEATS,
            ..topology
        };
        let (lanes, queues) = (topology.lane_count(), topology.queues * MAX_NICS as u32);
        let xsk_slots = (lanes * queues).max(1);
        let mut object = EbpfLoader::new()
            .btf(None)
            .map_max_entries("qp_listeners", lanes)
            .map_max_entries("qp_leases", if queues == 0 { 1 } else { MAX_LEASES })
            .map_max_entries("qp_queues", queues.max(1))
            .map_max_entries("qp_xsks", xsk_slots)
            .map_max_entries("qp_workers", xsk_slots.min(MAX_XSKS))
            .map_max_entries("qp_sockets", own_lanes)
            .map_max_entries("qp_shed", own_lanes)
            .map_max_entries("qp_steered", topology.workers)
            .load(quicpath_ebpf::OBJECT)
            .during("create the BPF maps")?;
        let missing = MapError::InvalidName {
            name: "qp_leases".into(),
        };
        let map = object
            .take_map("qp_leases")
            .ok_or(missing)
            .and_then(TryInto::try_into);
        let steering = Self {
            topology,
            object: Mutex::new(object),
            leases: Mutex::new(LeaseTable {
                map: map.during("access a BPF map")?,
                sharers: Default::default(),
            }),
            groups: Arc::default(),
        };
        steering.configure(|config| {
            config.cid_key = codec.key;
            config.generation = codec.generation;
            config.elders = codec.other_generations;
            config.workers = topology.workers;
            config.listeners = topology.listeners;
            config.lanes = codec.lanes;
        })?;
        Ok(steering)
    }

    pub(crate) fn set_older_generations(&self, generations: u64) -> Result<(), Error> {
        self.configure(|config| config.elders = generations)
    }

    pub(crate) fn groups(&self) -> Arc<Groups> {
        self.groups.clone()
    }

    /// The slots of `qp_xsks` for the NIC in this position.
    fn slots_of(&self, nic: usize) -> Range<u32> {
        let count = self.topology.lane_count() * self.topology.queues;
        nic as u32 * count..(nic as u32 + 1) * count
    }

    pub(crate) fn add_xsk(
        &self,
        nic: NicQueues<'_>,
        position: u32,
        lane: LaneId,
        xsk: BorrowedFd<'_>,
        mode: XskMode,
    ) -> Result<(), Error> {
        let before = self.topology.lane_index(lane) * nic.numbers.len() as u32;
        let slot = self.slots_of(nic.position).start + before + position;
        let binding = qp_binding {
            listener: lane.listener,
            worker: lane.worker,
            interface: nic.interface,
            queue: nic.numbers[position as usize],
            zero_copy: (mode == XskMode::ZeroCopy).into(),
        };
        self.with_map("qp_workers", |map| {
            HashMap::<_, u32, qp_binding>::try_from(map)?.insert(slot, binding, 0)
        })?;
        self.with_map("qp_xsks", |map| {
            XskMap::try_from(map)?.set(slot, xsk.as_raw_fd(), 0)
        })
    }

    /// Starts redirecting, once the NIC's queues have their sockets.
    pub(crate) fn open_queues(&self, nic: NicQueues<'_>, max_frame: u16) -> Result<(), Error> {
        let NicQueues {
            interface, numbers, ..
        } = nic;
        let groups = self.topology.workers.min(numbers.len() as u32);
        self.groups.set(nic.position, groups);
        self.with_map("qp_queues", |map| {
            let mut map = HashMap::<_, qp_queue, qp_slots>::try_from(map)?;
            (0..).zip(numbers).try_for_each(|(position, &number)| {
                let slots = qp_slots {
                    first: self.slots_of(nic.position).start + position,
                    stride: numbers.len() as u32,
                    position,
                    max_frame: max_frame.into(),
                    nic: nic.position as u32,
                    groups,
                };
                map.insert(qp_queue { interface, number }, slots, 0)
            })
        })?;
        let zeros = zero_on_each_cpu::<qp_lengths>()?;
        self.with_map("qp_lengths", |map| {
            PerCpuArray::try_from(map)?.set(0, zeros, 0)
        })?;
        self.void_leases()
    }

    /// What the XDP program has seen. The lengths are those since the queues were opened.
    pub(crate) fn arrivals(&self) -> Result<Arrivals, Error> {
        let outcomes = self.outcomes()?;
        let of_xdp = outcomes
            .iter()
            .filter(|(name, _)| name.starts_with("redirect_") || name.starts_with("pass_"));
        let lengths = self.per_cpu::<qp_lengths>("qp_lengths", 0)?;
        let most = |field: fn(&qp_lengths) -> u32| lengths.iter().map(field).max().unwrap_or(0);
        Ok(Arrivals {
            frames: of_xdp.map(|(_, count)| count).sum(),
            longest_whole: most(|on_cpu| on_cpu.longest_whole),
            cut: lengths.iter().map(|on_cpu| on_cpu.cut).sum(),
            cut_at: most(|on_cpu| on_cpu.cut_at),
        })
    }

    /// Passes all of the NIC's frames up from now on.
    pub(crate) fn close_queues(&self, nic: usize) -> Result<(), Error> {
        let slots = self.slots_of(nic);
        self.remove_where("qp_queues", |_: &qp_queue, it: &qp_slots| {
            slots.contains(&it.first)
        })?;
        self.groups.set(nic, 1);
        self.void_leases()?;
        let bound = self.remove_where("qp_workers", |slot, _: &qp_binding| slots.contains(slot))?;
        // A closed socket leaves by itself, but a stalled worker has yet to close its own.
        self.with_map("qp_xsks", |map| {
            let mut map = XskMap::try_from(map)?;
            bound.into_iter().try_for_each(|slot| map.unset(slot))
        })
    }

    /// `qp_stats`, summed over CPUs.
    pub(crate) fn outcomes(&self) -> Result<Counters, Error> {
        let mut sum = Counters::default();
        for on_cpu in self.per_cpu::<qp_stats>("qp_stats", 0)? {
            sum += counters::steering()
                .zip(on_cpu.named().map(|it| it.1))
                .collect();
        }
        Ok(sum)
    }

    /// One worker's entry of `qp_steered`, summed over CPUs.
    pub(crate) fn steered_to(&self, worker: u32) -> Result<Counters, Error> {
        let per_cpu = self.per_cpu::<qp_steered>("qp_steered", worker)?;
        let sum = |field: fn(&qp_steered) -> u64| per_cpu.iter().map(field).sum();
        let steered = Steered {
            steered_to_xsk: sum(|steered| steered.to_xsk),
            steered_to_socket: sum(|steered| steered.to_socket),
        };
        Ok(steered.read())
    }

    fn per_cpu<T: Pod>(&self, name: &str, index: u32) -> Result<Vec<T>, Error> {
        self.with_map(name, |map| {
            Ok(PerCpuArray::<_, T>::try_from(map)?.get(&index, 0)?.to_vec())
        })
    }

    /// Returns the keys that it has removed.
    fn remove_where<K: Pod, V: Pod>(
        &self,
        name: &str,
        is_chosen: impl Fn(&K, &V) -> bool,
    ) -> Result<Vec<K>, Error> {
        self.with_map(name, |map| {
            let mut map = HashMap::<_, K, V>::try_from(map)?;
            let mut entries: Vec<(K, V)> = map.iter().collect::<Result<_, _>>()?;
            entries.retain(|(key, value)| is_chosen(key, value));
            (entries
                .into_iter()
                .map(|(key, _)| map.remove(&key).map(|()| key)))
            .collect()
        })
    }

    fn config(&self) -> Result<qp_config, Error> {
        self.with_map("qp_config", |map| Array::try_from(map)?.get(&0, 0))
    }

    /// Also voids all leases on the way in.
    fn configure(&self, change: impl FnOnce(&mut qp_config)) -> Result<(), Error> {
        self.with_map("qp_config", |map| {
            let mut map = Array::<&mut MapData, qp_config>::try_from(map)?;
            let mut config = map.get(&0, 0)?;
            change(&mut config);
            config.epoch = config.epoch.wrapping_add(1);
            map.set(0, config, 0)
        })
    }

    fn with_map<T>(
        &self,
        name: &str,
        access: impl FnOnce(&mut Map) -> Result<T, MapError>,
    ) -> Result<T, Error> {
        let missing = || MapError::InvalidName { name: name.into() };
        let mut object = lock(&self.object);
        (object.map_mut(name).ok_or_else(missing).and_then(access)).during("access a BPF map")
    }
}

/// The program of this name. The verifier sees each only when it is first needed.
fn loaded<'a, T>(
    object: &'a mut Ebpf,
    name: &'static str,
    load: fn(&mut T) -> Result<(), ProgramError>,
) -> Result<&'a mut T, Error>
where
    &'a mut T: TryFrom<&'a mut Program, Error = ProgramError>,
{
    let missing = || ProgramError::InvalidName { name: name.into() };
    let program = object
        .program_mut(name)
        .ok_or_else(missing)
        .during("find a BPF program")?;
    let is_loaded = program.fd().is_ok();
    let program: &mut T = program.try_into().during("find a BPF program")?;
    if !is_loaded {
        load(program).map_err(|error| Error::Verifier {
            program: name,
            cause: root_cause(&error),
            verifier_log: match error {
                ProgramError::LoadError { verifier_log, .. } => verifier_log.to_string(),
                _ => String::new(),
            },
        })?;
    }
    Ok(program)
}

fn zero_on_each_cpu<T: Pod + Default>() -> Result<PerCpuValues<T>, Error> {
    PerCpuValues::try_from(vec![T::default(); possible_cpus() as usize]).during("count the CPUs")
}
