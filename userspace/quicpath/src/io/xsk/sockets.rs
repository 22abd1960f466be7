//! One NIC's AF_XDP sockets: how they are made, handed to the XDP program and the lanes, and taken back.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, Weak},
    thread,
    time::{Duration, Instant},
};

use rustix::{
    io::Errno,
    net::{
        bind,
        xdp::{SocketAddrXdp, SocketAddrXdpFlags, SocketAddrXdpWithSharedUmem},
    },
};

use super::{
    frames::{CompletionRing, FillRing, Frames},
    layout::{FrameSize, Layout, SocketPlan},
    mailbox::{LaneRings, Mailbox},
    queue::{Queue, QueueList},
    rings::{RxRing, TxRing},
    watchdog::{self, Fault, Reading, Watchdog},
};
use crate::{
    bpf::steering::Steering,
    error::Error,
    host::{
        cpus::pin_to,
        drivers::XskMode,
        link::{Kind, Link},
        memory::{MEMLOCK_REMEDY, free_huge_pages, raise_buffers},
        sys,
    },
    packet::topology::LaneId,
    sync::lock,
};

/// The kernel frees a queue some time after its last socket is closed.
pub(super) const QUEUE_PATIENCE: Duration = Duration::from_secs(3);

pub(super) struct Sockets {
    pub(super) queues: QueueList,
    /// The NIC's place among ours.
    position: usize,
    steering: Arc<Steering>,
    /// In the order of `Topology::lanes`.
    pub(super) lanes: Vec<Weak<Mailbox>>,
    /// While the NIC receives into our frames. With the time of its next reading.
    watchdog: Option<(Watchdog, Instant)>,
}

impl Sockets {
    /// With none bound yet.
    pub(super) fn new(position: usize, steering: Arc<Steering>, queues: QueueList) -> Self {
        Self {
            queues,
            position,
            steering,
            lanes: Vec::new(),
            watchdog: None,
        }
    }

    /// The mode is zero-copy only if the kernel confirmed that for every socket.
    pub(super) fn hand_out(
        &mut self,
        bound: BoundQueues,
        plan: SocketPlan<'_>,
    ) -> Result<XskMode, Error> {
        let mut rings: Vec<_> = self.lanes.iter().map(|_| LaneRings::default()).collect();
        let queues = bound.iter().map(|(queue, _)| queue);
        let mode = (queues.clone().map(|queue| queue.mode)).fold(plan.mode, XskMode::min);
        *lock(&self.queues) = queues.map(Arc::downgrade).collect();
        for (position, (queue, xsks)) in (0..).zip(bound) {
            for xsk in xsks {
                let fd = xsk.rx.fd.as_fd();
                (self.steering).add_xsk(plan.queues, position, xsk.lane, fd, queue.mode)?;
                let rings = &mut rings[plan.topology.lane_index(xsk.lane) as usize];
                rings.rx.push(xsk.rx);
                rings.tx = rings.tx.take().or(xsk.tx);
            }
            // If the program was there already, the driver found the fill ring empty.
            if queue.mode == XskMode::ZeroCopy {
                queue.wake_driver();
            }
        }
        (self.steering).open_queues(plan.queues, plan.frame_size.longest_redirected())?;
        for (lane, rings) in self.lanes.iter().zip(rings) {
            if let Some(mailbox) = lane.upgrade() {
                let nic = self.position;
                mailbox.post(LaneRings { nic, ..rings });
            }
        }
        self.watchdog = (mode == XskMode::ZeroCopy)
            .then(|| (Watchdog::new(plan.nic.known_driver()), Instant::now()));
        Ok(mode)
    }

    /// The queues come free as the workers read their mail, and binding waits a while for that.
    pub(super) fn release(&mut self) -> Result<(), Error> {
        self.watchdog = None;
        self.steering.close_queues(self.position)?;
        lock(&self.queues).clear();
        for mailbox in self.lanes.iter().filter_map(Weak::upgrade) {
            mailbox.recall(self.position);
        }
        Ok(())
    }

    pub(super) fn are_bound(&self) -> bool {
        !lock(&self.queues).is_empty()
    }

    pub(super) fn are_zero_copy(&self) -> bool {
        self.watchdog.is_some()
    }

    pub(super) fn next_reading(&self) -> Option<Instant> {
        self.watchdog.as_ref().map(|&(_, at)| at)
    }

    /// Shows the watchdog the counters, if that is due. It needs no privilege.
    pub(super) fn find_fault(
        &mut self,
        link: Option<&Link>,
        is_hook_shared: bool,
    ) -> Option<Fault> {
        let now = Instant::now();
        let (watchdog, next_reading) = self.watchdog.as_mut().filter(|(_, at)| *at <= now)?;
        *next_reading = now + watchdog::INTERVAL;
        let (link, xdp) = link.zip(self.steering.arrivals().ok())?;
        let queues = Vec::from_iter(lock(&self.queues).iter().filter_map(Weak::upgrade));
        let reading = Reading {
            has_carrier: link.has_carrier,
            mtu: link.mtu,
            // Behind another program, ours sees only some of what the NIC counts.
            nic: if is_hook_shared {
                Default::default()
            } else {
                link.received
            },
            xdp,
            queues: Vec::from_iter(queues.iter().map(|queue| (queue.number, queue.sent()))),
        };
        // No driver looks at the rings again when the carrier returns.
        for queue in queues {
            queue.wake_driver();
        }
        watchdog.judge(reading)
    }
}

/// One lane's socket on one queue.
pub(super) struct Xsk {
    lane: LaneId,
    rx: RxRing,
    /// Only on the queue that the lane sends on.
    tx: Option<TxRing>,
}

pub(super) type BoundQueues = Vec<(Arc<Queue>, Vec<Xsk>)>;

pub(super) fn bind_queues(plan: SocketPlan<'_>) -> Result<BoundQueues, Error> {
    ((0..).zip(plan.queues.numbers))
        .map(|(id, &number)| bind_queue(plan, id).map_err(|cause| explain(plan, number, cause)))
        .collect()
}

fn bind_queue(plan: SocketPlan<'_>, id: u32) -> io::Result<(Arc<Queue>, Vec<Xsk>)> {
    let (number, layout) = (plan.queues.numbers[id as usize], plan.layout(id));
    let first = Arc::new(sys::xdp_socket()?);
    let reader_cpu = plan.cpus[id as usize % plan.cpus.len()];
    let (frames, shared, on_huge_pages) =
        allocate_umem(&first, layout, plan.frame_size, reader_cpu)?;

    let (mut sockets, mut tx_ring) = (Vec::new(), layout.first_tx_ring());
    for lane in plan.lanes(id) {
        let (fd, umem_owner) = match sockets[..] {
            [] => (first.clone(), None),
            _ => (Arc::new(sys::xdp_socket()?), Some(&*first)),
        };
        let rx_ring = if plan.topology.is_at_home(lane, id) {
            layout.rx_ring
        } else {
            layout.visitor_rx_ring
        };
        let rx = frames.rx_ring(fd.as_fd(), rx_ring)?;
        // The kernel gives a driver its frames in batches only while a queue has one TX ring.
        let mut tx = None;
        if plan.sends_on(lane, id) {
            tx = Some(frames.tx_ring(fd.as_fd(), tx_ring)?);
            tx_ring = layout.tx_ring;
            // An older kernel refuses this, and then takes more kicks.
            let _ = sys::set_kick_budget(&fd, layout.tx_ring);
            // Copy mode charges each frame to the send buffer.
            raise_buffers(&fd)?;
        }
        bind_socket(plan, &fd, number, umem_owner)?;
        sockets.push((lane, fd, rx, tx));
    }

    let mut queue = Queue::new(number, first, frames, shared, layout, plan.frame_size);
    queue.on_huge_pages = on_huge_pages;
    if (sockets.iter()).all(|(_, fd, ..)| sys::is_zero_copy(fd).unwrap_or(false)) {
        queue.mode = XskMode::ZeroCopy;
    }
    let queue = Arc::new(queue);

    let (mut quotas, nic_segments) = (0.., plan.nic.segments_udp());
    let xsks = sockets.into_iter().map(|(lane, fd, rx, tx)| {
        let tx = tx.map(|ring| TxRing {
            fd: fd.clone(),
            nic: plan.queues.position,
            interface: plan.queues.interface,
            frames_given: 0,
            ring,
            quota: layout.tx_ring,
            mode: queue.mode,
            nic_segments,
            is_kick_owed: false,
            writable: None,
            queue: queue.clone(),
            sender: quotas.next().unwrap_or_default(),
            spare: queue.empty_frame_list(),
            written: queue.empty_frame_list(),
        });
        let rx = RxRing::new(fd, plan.queues.position, rx, queue.clone());
        Xsk { lane, rx, tx }
    });
    let xsks = xsks.collect();
    Ok((queue, xsks))
}

/// A queue's first socket has the UMEM, and chooses the mode for all.
fn bind_socket(
    plan: SocketPlan<'_>,
    socket: &OwnedFd,
    queue: u32,
    umem_owner: Option<&OwnedFd>,
) -> io::Result<()> {
    let address = |flags| SocketAddrXdp::new(flags, plan.queues.interface, queue);
    let try_bind = || match (umem_owner, plan.mode) {
        (Some(owner), _) => {
            let shared = SocketAddrXdpWithSharedUmem {
                addr: address(SocketAddrXdpFlags::XDP_SHARED_UMEM),
                shared_umem_fd: owner.as_fd(),
            };
            bind(socket, &shared)
        }
        // With need-wakeup, ice, i40e and ixgbe stop the whole queue while one RX ring is full. Without,
        // they drop that ring's packets. It would save no call here, since the fill ring never runs dry.
        (None, XskMode::ZeroCopy) => bind(socket, &address(SocketAddrXdpFlags::XDP_ZEROCOPY)),
        (None, XskMode::Copy) => bind(socket, &address(SocketAddrXdpFlags::XDP_COPY)),
    };
    let deadline = Instant::now() + QUEUE_PATIENCE;
    loop {
        match try_bind() {
            Err(Errno::BUSY) if Instant::now() < deadline => {
                thread::sleep(Duration::from_millis(5));
            }
            bound => break bound?,
        }
    }
    if plan.busy_poll {
        sys::set_busy_poll(socket)?;
        if plan.nic.defers_interrupts(plan.mode) {
            sys::prefer_busy_poll(socket)?;
        }
    }
    Ok(())
}

/// Fails if a veth has another process's sockets. Their owner may have stepped aside from the hook.
pub(super) fn check_vacant(link: &Link) -> Result<(), Error> {
    // veth refuses zero-copy mode, so this never takes the queue. But a busy one is reported first.
    let probe = || -> io::Result<()> {
        let socket = sys::xdp_socket()?;
        let frames = Frames::allocate(1, FrameSize::LARGEST, false)?;
        frames.register(socket.as_fd(), 1, 1)?;
        frames.rx_ring(socket.as_fd(), 1)?;
        let queue = SocketAddrXdp::new(SocketAddrXdpFlags::XDP_ZEROCOPY, link.index, 0);
        Ok(bind(&socket, &queue)?)
    };
    if link.kind == Kind::Veth && probe().is_err_and(|it| it.kind() == io::ErrorKind::ResourceBusy)
    {
        return Err(queue_is_busy(&link.name, 0));
    }
    Ok(())
}

fn queue_is_busy(name: &str, queue: u32) -> Error {
    Error::unavailable(
        format!("another AF_XDP socket holds queue {queue} of {name}"),
        "stop its owner (`ss --xdp -p`), or use another back end",
    )
}

/// Near the CPU, and on huge pages where there are some. Also returns whether it is.
fn allocate_umem(
    socket: &OwnedFd,
    layout: Layout,
    frame_size: FrameSize,
    cpu: usize,
) -> io::Result<(Frames, (FillRing, CompletionRing), bool)> {
    let count = layout.rx_frames + layout.tx_frames;
    let map = |huge_pages| Frames::allocate(count, frame_size, huge_pages);
    // Pages come from the NUMA node of the thread that first touches them, as mapping them does.
    let from_cpu = || {
        let _ = pin_to(&[cpu]);
        let huge = (free_huge_pages() > 0).then(|| map(true).ok()).flatten();
        let on_huge_pages = huge.is_some();
        let frames = huge.map_or_else(|| map(false), Ok)?;
        let rings =
            frames.register(socket.as_fd(), layout.fill_ring(), layout.completion_ring())?;
        Ok((frames, rings, on_huge_pages))
    };
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, from_cpu)?;
        thread
            .join()
            .map_err(|_| io::Error::other("allocating a UMEM panicked"))?
    })
}

fn explain(plan: SocketPlan<'_>, queue: u32, cause: io::Error) -> Error {
    let name = &plan.nic.name;
    match cause.raw_os_error() {
        Some(libc::EOPNOTSUPP) if plan.mode == XskMode::ZeroCopy => plan.nic.lacks_zero_copy(),
        Some(libc::EINVAL | libc::ENETDOWN) if plan.mode == XskMode::ZeroCopy => {
            Error::unavailable(
                format!("the driver of {name} refused zero-copy mode on queue {queue}: {cause}"),
                "check that the link is up and look in `dmesg`, or use copy mode",
            )
        }
        Some(libc::ENOBUFS) => Error::unavailable(
            "the UMEM exceeds the limit on locked memory",
            MEMLOCK_REMEDY,
        ),
        Some(libc::EBUSY) => queue_is_busy(name, queue),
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
