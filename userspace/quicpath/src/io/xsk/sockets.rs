//! Makes each queue's UMEM, and binds its sockets.

use std::{
    io,
    num::NonZeroU32,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use xsk_rs::config::{self, BindFlags, LibxdpFlags, QueueSize, SocketConfig, UmemConfig};

use super::{
    frames::{BoundSocket, Frames},
    layout::{FrameSize, Layout},
    plan::Plan,
    queue::Queue,
    rings::{RxRing, TxRing},
};
use crate::{
    error::Error,
    host::{
        cpus::pin_to,
        drivers::XskMode,
        huge_pages::{HUGE_PAGE, free_huge_pages},
        privilege,
        socket_buffers::raise_buffers,
        sys,
    },
    packet::topology::LaneId,
};

/// The kernel frees a queue some time after its last socket is closed.
const QUEUE_PATIENCE: Duration = Duration::from_secs(3);

/// One lane's socket on one queue.
pub(crate) struct Xsk {
    pub(crate) lane: LaneId,
    pub(crate) rx: RxRing,
    /// Only on the queue that the lane sends on.
    pub(crate) tx: Option<TxRing>,
}

pub(crate) type BoundQueues = Vec<(Arc<Queue>, Vec<Xsk>)>;

pub(crate) fn bind_queues(plan: Plan<'_>) -> Result<BoundQueues, Error> {
    ((0..).zip(plan.queues.numbers))
        .map(|(id, &number)| bind_queue(plan, id).map_err(|cause| explain(plan, number, cause)))
        .collect()
}

fn bind_queue(plan: Plan<'_>, id: u32) -> io::Result<(Arc<Queue>, Vec<Xsk>)> {
    let (lanes, layout): (Vec<LaneId>, _) = (plan.lanes(id).collect(), plan.layout(id));

    let reader_cpu = plan.cpus[id as usize % plan.cpus.len()];
    let (frames, on_huge_pages) = allocate_umem(layout, plan.frame_size, reader_cpu)?;
    let sockets = lanes
        .iter()
        .map(|&lane| bind_socket(plan, &frames, layout, lane, id));
    let mut sockets = sockets.collect::<io::Result<Vec<_>>>()?;
    let shared = sockets.iter_mut().find_map(|socket| socket.shared.take());
    let shared = shared.ok_or_else(|| io::Error::other("libxdp made no fill ring"))?;
    let (number, first) = (plan.queues.numbers[id as usize], sockets[0].fd.clone());
    let mut queue = Queue::new(number, first, frames, shared, layout, plan.frame_size);
    queue.on_huge_pages = on_huge_pages;
    if (sockets.iter()).all(|socket| sys::is_zero_copy(&socket.fd).unwrap_or(false)) {
        queue.mode = XskMode::ZeroCopy;
    }
    let queue = Arc::new(queue);

    let (mut quotas, nic_segments) = (0.., plan.nic.segments_udp());
    let xsks = lanes.into_iter().zip(sockets).map(|(lane, socket)| {
        let fd = socket.fd;
        let tx = plan.sends_on(lane, id).then(|| TxRing {
            fd: fd.clone(),
            nic: plan.queues.position,
            interface: plan.queues.interface,
            frames_given: 0,
            ring: socket.tx,
            ring_len: layout.tx_ring,
            mode: queue.mode,
            nic_segments,
            is_kick_owed: false,
            writable: None,
            queue: queue.clone(),
            sender: quotas.next().unwrap_or_default(),
            spare: queue.empty_frame_list(),
            written: queue.empty_frame_list(),
        });
        Xsk {
            lane,
            rx: RxRing::new(fd, plan.queues.position, socket.rx, queue.clone()),
            tx,
        }
    });
    let xsks = xsks.collect();
    Ok((queue, xsks))
}

fn bind_socket(
    plan: Plan<'_>,
    frames: &Frames,
    layout: Layout,
    lane: LaneId,
    queue: u32,
) -> io::Result<BoundSocket> {
    let flags = match plan.mode {
        // With need-wakeup, ice, i40e and ixgbe stop the whole queue while one RX ring is full. Without,
        // they drop that ring's packets. It would save no call here, since the fill ring never runs dry.
        XskMode::ZeroCopy => BindFlags::XDP_ZEROCOPY,
        XskMode::Copy => BindFlags::XDP_COPY,
    };
    let rx_ring = if plan.topology.is_at_home(lane, queue) {
        layout.rx_ring
    } else {
        layout.visitor_rx_ring
    };
    let config = SocketConfig::builder()
        .rx_queue_size(ring_size(rx_ring)?)
        .tx_queue_size(ring_size(layout.tx_ring)?)
        .libxdp_flags(LibxdpFlags::XSK_LIBXDP_FLAGS_INHIBIT_PROG_LOAD)
        .bind_flags(flags)
        .build();
    let deadline = Instant::now() + QUEUE_PATIENCE;
    let socket = loop {
        match frames.bind(config, &plan.nic.name, plan.queues.numbers[queue as usize]) {
            Err(error)
                if error.raw_os_error() == Some(libc::EBUSY) && Instant::now() < deadline =>
            {
                thread::sleep(Duration::from_millis(5));
            }
            bound => break bound?,
        }
    };
    // An older kernel refuses this, and then takes more kicks.
    let _ = sys::set_kick_budget(&socket.fd, layout.tx_ring);
    if plan.busy_poll {
        sys::set_busy_poll(&socket.fd)?;
        if plan.nic.defers_interrupts(plan.mode) {
            sys::prefer_busy_poll(&socket.fd)?;
        }
    }
    // Copy mode charges each frame to the send buffer.
    raise_buffers(&socket.fd)?;
    Ok(socket)
}

/// Near the CPU, and on huge pages where there are some. Also returns whether it is.
fn allocate_umem(layout: Layout, frame_size: FrameSize, cpu: usize) -> io::Result<(Frames, bool)> {
    let config = UmemConfig::builder()
        .frame_size(config::FrameSize::new(frame_size.0).map_err(io::Error::other)?)
        .fill_queue_size(ring_size(layout.fill_ring())?)
        .comp_queue_size(ring_size(layout.completion_ring())?)
        .build()
        .map_err(io::Error::other)?;
    let needed = layout.rx_frames + layout.tx_frames;
    let map = |count: u32, huge_pages| {
        let nonzero = NonZeroU32::try_from(count).map_err(io::Error::other)?;
        let mut frames = Frames::allocate(config, nonzero, huge_pages)?;
        frames.split_off((count - needed) as usize);
        Ok((frames, huge_pages))
    };
    // Pages come from the NUMA node of the thread that first touches them, as mapping them does.
    let from_cpu = || {
        let _ = pin_to(&[cpu]);
        // Only whole huge pages can be unmapped.
        let whole_pages = needed.next_multiple_of(HUGE_PAGE / frame_size.0);
        let huge = (free_huge_pages() > 0).then(|| map(whole_pages, true));
        huge.and_then(io::Result::ok)
            .map_or_else(|| map(needed, false), Ok)
    };
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, from_cpu)?;
        thread
            .join()
            .map_err(|_| io::Error::other("allocating a UMEM panicked"))?
    })
}

fn ring_size(entries: u32) -> io::Result<QueueSize> {
    QueueSize::new(entries).map_err(io::Error::other)
}

fn explain(plan: Plan<'_>, queue: u32, cause: io::Error) -> Error {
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
