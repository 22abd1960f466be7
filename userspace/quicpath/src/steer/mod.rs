//! Loads the BPF programs, attaches them and keeps their maps.

mod addresses;
mod defence;
mod filter;
#[cfg(test)]
mod filter_fixtures;
#[cfg(test)]
mod fixtures;
mod losses;
#[cfg(test)]
mod model;

use std::{
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

use aya::{
    Ebpf, EbpfLoader,
    maps::{Array, HashMap, Map, MapData, MapError, PerCpuArray, ReusePortSockArray, XskMap},
    programs::{Program, ProgramError, SkReuseport, Xdp, XdpMode, links::FdLink},
};
use quicpath_ebpf::{qp_binding, qp_config, qp_stats, qp_steered};

pub(crate) use addresses::HostAddress;
pub(crate) use defence::Defence;
pub(crate) use filter::replace_filter;
pub(crate) use losses::Losses;

use crate::{
    Counters, Error,
    cid::CidCodec,
    error::{During, root_cause},
    lock,
    nic::Nic,
    route::Link,
    topology::{LaneId, Topology},
};

const XDP_PROGRAM: &str = "qp_xdp";
const REUSEPORT_PROGRAM: &str = "qp_reuseport";

/// How long a process that was just killed may still hold the XDP hook, or its sockets' slots.
const HOOK_PATIENCE: Duration = Duration::from_millis(500);

/// The loaded object. Dropping it detaches the XDP program, and so does the death of the process.
pub(crate) struct Steering {
    topology: Topology,
    object: Mutex<Ebpf>,
    link: Mutex<Option<FdLink>>,
}

impl Steering {
    /// The topology's queues are the most that can ever be bound.
    pub(crate) fn load(topology: Topology, codec: &CidCodec) -> Result<Self, Error> {
        let lanes = topology.lane_count();
        let xsk_slots = lanes * topology.queues.max(1);
        let mut loader = EbpfLoader::new();
        if topology.queues == 0 {
            // Only the XDP program uses it.
            loader.map_max_entries("qp_flows", 1);
        }
        let object = loader
            .btf(None)
            .map_max_entries("qp_xsks", xsk_slots)
            .map_max_entries("qp_workers", xsk_slots)
            .map_max_entries("qp_sockets", lanes)
            .map_max_entries("qp_shed", lanes)
            .map_max_entries("qp_steered", topology.workers)
            .load(quicpath_ebpf::OBJECT)
            .during("create the BPF maps")?;
        let steering = Self {
            topology,
            object: Mutex::new(object),
            link: Mutex::default(),
        };
        steering.configure(|config| {
            config.cid_key = codec.key;
            config.generation = codec.generation;
            config.elders = codec.relatives;
            config.workers = topology.workers;
            config.lanes = codec.lanes;
        })?;
        Ok(steering)
    }

    /// Attaches in the driver, never generically: generic XDP sees a GSO batch as one frame.
    pub(crate) fn attach_xdp(&self, link: &Link) -> Result<(), Error> {
        let mut object = lock(&self.object);
        let program: &mut Xdp = program(&mut object, XDP_PROGRAM)?;
        if program.fd().is_err() {
            program.load().map_err(refused(XDP_PROGRAM))?;
        }

        let deadline = Instant::now() + HOOK_PATIENCE;
        let attached = loop {
            let cause = match program.attach_to_if_index(link.index, XdpMode::Driver) {
                Ok(attached) => break attached,
                Err(error) => root_cause(&error),
            };
            if cause.raw_os_error() != Some(libc::EBUSY) || Instant::now() > deadline {
                Link::named(&link.name)?.hook_is_free()?;
                let program = program.fd().during("find a BPF program")?;
                let reason = link
                    .ask_why_refused(program.as_fd())
                    .unwrap_or(cause.to_string());
                return Err(Error::unavailable(
                    format!("{} refused the XDP program: {reason}", link.name),
                    Nic::named(&link.name).attach_remedy(&reason),
                ));
            }
            thread::sleep(Duration::from_millis(10));
        };
        // On EINVAL aya retries over netlink, and that attachment would outlive a crash.
        let attached = program.take_link(attached).during("keep the XDP link")?;
        *lock(&self.link) = Some(attached.try_into().map_err(|_| {
            Error::unavailable(
                "the kernel has no bpf_link for XDP",
                "use Linux 6.1 or later",
            )
        })?);
        Ok(())
    }

    pub(crate) fn detach_xdp(&self) {
        lock(&self.link).take();
    }

    /// `sockets` are the listeners', in the order of [`Topology::lanes`], and bound.
    pub(crate) fn attach_reuseport(&self, sockets: &[impl AsFd]) -> Result<(), Error> {
        if self.topology.workers == 1 || sockets.is_empty() {
            return Ok(());
        }
        // First, because that lets go of any earlier program and of its map.
        {
            let mut object = lock(&self.object);
            let program: &mut SkReuseport = program(&mut object, REUSEPORT_PROGRAM)?;
            if program.fd().is_err() {
                program.load().map_err(refused(REUSEPORT_PROGRAM))?;
            }
            for first_of_group in sockets.iter().step_by(self.topology.workers as usize) {
                (program.attach(first_of_group)).during("attach the SO_REUSEPORT program")?;
            }
        }
        let deadline = Instant::now() + HOOK_PATIENCE;
        for (slot, socket) in (0..).zip(sockets) {
            let set =
                |map: &mut Map| ReusePortSockArray::try_from(map)?.set(slot, &socket.as_fd(), 0);
            while let Err(error) = self.with_map("qp_sockets", set) {
                if Instant::now() > deadline {
                    return Err(error);
                }
                thread::sleep(Duration::from_millis(10));
            }
        }
        Ok(())
    }

    /// A socket can be in only one map, so another process needs this before it can steer.
    pub(crate) fn release_sockets(&self) {
        for slot in 0..self.topology.lane_count() {
            // It fails for a slot that is empty.
            let _ = self.with_map("qp_sockets", |map| {
                ReusePortSockArray::try_from(map)?.clear_index(&slot)
            });
        }
    }

    pub(crate) fn set_elders(&self, generations: u64) -> Result<(), Error> {
        self.configure(|config| config.elders = generations)
    }

    pub(crate) fn add_xsk(
        &self,
        slot: u32,
        lane: LaneId,
        queue: u32,
        xsk: BorrowedFd<'_>,
        zero_copy: bool,
    ) -> Result<(), Error> {
        let binding = qp_binding {
            listener: lane.listener,
            worker: lane.worker,
            queue,
            zero_copy: zero_copy.into(),
        };
        self.with_map("qp_workers", |map| {
            HashMap::<_, u32, qp_binding>::try_from(map)?.insert(slot, binding, 0)
        })?;
        self.with_map("qp_xsks", |map| {
            XskMap::try_from(map)?.set(slot, xsk.as_raw_fd(), 0)
        })
    }

    /// Starts redirecting, once every queue has its sockets.
    pub(crate) fn open_queues(&self, queues: u32, max_frame: u16) -> Result<(), Error> {
        self.configure(|config| (config.queues, config.max_frame) = (queues, max_frame))
    }

    /// Passes everything up from now on.
    pub(crate) fn close_queues(&self) -> Result<(), Error> {
        self.configure(|config| config.queues = 0)?;
        let slots: Vec<u32> = self.with_map("qp_workers", |map| {
            HashMap::<_, u32, qp_binding>::try_from(map)?
                .keys()
                .collect()
        })?;
        // A closed socket leaves by itself, but a stalled worker has yet to close its own.
        self.with_map("qp_xsks", |map| {
            let mut map = XskMap::try_from(map)?;
            slots.into_iter().try_for_each(|slot| map.unset(slot))
        })?;
        self.replace::<u32, qp_binding>("qp_workers", Default::default())
    }

    /// `qp_stats`, summed over CPUs.
    pub(crate) fn outcomes(&self) -> Result<Counters, Error> {
        let mut sum = Counters::default();
        for on_cpu in self.per_cpu::<qp_stats>("qp_stats", 0)? {
            sum.add(on_cpu.named());
        }
        Ok(sum)
    }

    /// One worker's entry of `qp_steered`, summed over CPUs.
    pub(crate) fn steered_to(&self, worker: u32) -> Result<[(&'static str, u64); 2], Error> {
        let per_cpu = self.per_cpu::<qp_steered>("qp_steered", worker)?;
        let sum = |field: fn(&qp_steered) -> u64| per_cpu.iter().map(field).sum();
        Ok([
            ("steered_to_xsk", sum(|steered| steered.to_xsk)),
            ("steered_to_socket", sum(|steered| steered.to_socket)),
        ])
    }

    fn per_cpu<T: aya::Pod>(&self, name: &str, index: u32) -> Result<Vec<T>, Error> {
        self.with_map(name, |map| {
            Ok(PerCpuArray::<_, T>::try_from(map)?.get(&index, 0)?.to_vec())
        })
    }

    /// Also has the XDP program forget its flows.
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

fn program<'a, T>(object: &'a mut Ebpf, name: &str) -> Result<&'a mut T, Error>
where
    &'a mut T: TryFrom<&'a mut Program, Error = ProgramError>,
{
    let missing = || ProgramError::InvalidName { name: name.into() };
    (object.program_mut(name).ok_or_else(missing))
        .and_then(TryInto::try_into)
        .during("find a BPF program")
}

fn refused(program: &'static str) -> impl FnOnce(ProgramError) -> Error {
    move |error| Error::Verifier {
        program,
        cause: root_cause(&error),
        verifier_log: match error {
            ProgramError::LoadError { verifier_log, .. } => verifier_log.to_string(),
            _ => String::new(),
        },
    }
}
