//! Sets up XDP and AF_XDP on an interface. Whatever fails, the interface is left as it was.

use std::{io, os::fd::AsFd, sync::Arc};

use crate::{
    Error, ZeroCopy,
    cid::CidCodec,
    kernel::Listener,
    nic::Nic,
    privilege,
    route::{Link, Resolver},
    steer::Steering,
    topology::Topology,
    wire::ETHERNET_LEN,
    xsk::{FrameSize, LONGEST_FRAME, Plan, Queue, Xsk},
};

pub(crate) struct FastPath {
    pub(crate) steering: Arc<Steering>,
    pub(crate) resolver: Arc<Resolver>,
    pub(crate) queues: Vec<Arc<Queue>>,
    pub(crate) xsks: Vec<Xsk>,
}

type BoundQueues = Vec<(Arc<Queue>, Vec<Xsk>)>;

impl FastPath {
    pub(crate) fn start(
        link: &Link,
        listeners: &[Listener],
        topology: Topology,
        codec: &CidCodec,
        zero_copy: ZeroCopy,
        fallbacks: &mut Vec<String>,
    ) -> Result<Self, Error> {
        privilege::require(privilege::FOR_XDP, "AF_XDP")?;
        let frame_size = frame_size(link)?;
        let nic = Nic::named(&link.name);
        let topology = Topology {
            queues: nic.queues(),
            ..topology
        };

        let plan = |zero_copy| Plan {
            nic: &nic,
            topology,
            frame_size,
            zero_copy,
        };
        privilege::require_locked_memory(plan(false).locked_bytes())?;

        // Some drivers rebuild their queues on attach, so that comes before binding to them.
        // The program passes everything up until the maps are filled.
        let mut steering = Steering::load(topology, codec)?;
        steering.attach_xdp(link, frame_size.capacity())?;
        let steering = Arc::new(steering);

        let bound = match zero_copy {
            ZeroCopy::On => bind(plan(true))?,
            ZeroCopy::Off => bind(plan(false))?,
            ZeroCopy::Auto => bind(plan(true)).or_else(|reason| {
                let bound = bind(plan(false))?;
                fallbacks.push(format!("not using AF_XDP in zero-copy mode: {reason}"));
                Ok::<_, Error>(bound)
            })?,
        };
        for (id, (_, xsks)) in (0..).zip(&bound) {
            for xsk in xsks {
                steering.add_xsk(xsk.lane, id, xsk.rx.fd.as_fd(), xsk.zero_copy)?;
            }
        }

        let resolver = Resolver::start(link.clone(), listeners.to_vec(), steering.clone())?;
        let (queues, xsks): (_, Vec<_>) = bound.into_iter().unzip();
        Ok(Self {
            steering,
            resolver: Arc::new(resolver),
            queues,
            xsks: xsks.into_iter().flatten().collect(),
        })
    }
}

pub(crate) fn no_interface() -> Error {
    Error::unavailable("no interface was given", "name one to attach XDP to")
}

pub(crate) fn frame_size(link: &Link) -> Result<FrameSize, Error> {
    let Link { name, mtu, .. } = link;
    if !link.is_ethernet {
        return Err(Error::unavailable(
            format!("{name} is not an Ethernet interface"),
            "name the NIC, or use another back end",
        ));
    }
    FrameSize::holding(mtu.saturating_add(ETHERNET_LEN as u32)).ok_or_else(|| {
        let most = LONGEST_FRAME - ETHERNET_LEN as u32;
        Error::unavailable(
            format!("the MTU of {name} is {mtu}, and AF_XDP frames hold at most {most}"),
            format!("run `ip link set {name} mtu 1500`, or use another back end"),
        )
    })
}

fn bind(plan: Plan<'_>) -> Result<BoundQueues, Error> {
    (0..plan.topology.queues)
        .map(|queue| (plan.bind_queue(queue)).map_err(|cause| explain(plan, queue, cause)))
        .collect()
}

fn explain(plan: Plan<'_>, queue: u32, cause: io::Error) -> Error {
    let name = &plan.nic.name;
    match cause.raw_os_error() {
        Some(libc::EOPNOTSUPP) if plan.zero_copy => Error::unavailable(
            format!("the driver of {name} has no zero-copy mode"),
            "use copy mode, or a NIC whose driver has it",
        ),
        Some(libc::ENOBUFS) => Error::unavailable(
            "the UMEM exceeds the limit on locked memory",
            privilege::MEMLOCK_REMEDY,
        ),
        Some(libc::EBUSY) => Error::unavailable(
            format!("another AF_XDP socket holds queue {queue} of {name}"),
            "stop its owner (`ss --xdp -p`), or use another back end",
        ),
        Some(libc::EAFNOSUPPORT) => Error::unavailable(
            "the kernel has no AF_XDP",
            "use one built with CONFIG_XDP_SOCKETS, or another back end",
        ),
        _ => Error::System {
            action: "bind an AF_XDP socket",
            cause,
        },
    }
}
