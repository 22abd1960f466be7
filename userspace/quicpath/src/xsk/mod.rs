//! AF_XDP: one UMEM for each queue, and one socket for each lane that is at home there.

mod drivers;
mod frames;
mod layout;
mod memory;
#[cfg(test)]
mod model;
mod queue;
mod rx;
mod tx;

use std::{
    io,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use xsk_rs::config::{BindFlags, LibxdpFlags, QueueSize, SocketConfig};

pub(crate) use drivers::{Driver, Standing};
pub(crate) use layout::FrameSize;
pub(crate) use memory::free_huge_pages;
pub(crate) use queue::Queue;
pub(crate) use rx::{FrameSink, RxRing, WatchedRxRing};
pub(crate) use tx::TxRing;

use crate::{
    kernel,
    nic::Nic,
    sys,
    topology::{LaneId, Topology},
};
use frames::{BoundSocket, Frames};
use layout::Layout;

/// The kernel frees a queue some time after its last socket is closed.
const QUEUE_PATIENCE: Duration = Duration::from_secs(3);
/// For a driver that does not tell the length of its receive ring.
const LONG_DRIVER_RING: u32 = 4096;

/// One lane's socket on one queue.
pub(crate) struct Xsk {
    pub(crate) lane: LaneId,
    pub(crate) rx: RxRing,
    /// Only on the queue that the lane sends on.
    pub(crate) tx: Option<TxRing>,
}

#[derive(Clone, Copy)]
pub(crate) struct Plan<'a> {
    pub(crate) nic: &'a Nic,
    pub(crate) topology: Topology,
    /// Each worker's.
    pub(crate) cpus: &'a [usize],
    pub(crate) frame_size: FrameSize,
    pub(crate) zero_copy: bool,
    pub(crate) busy_poll: bool,
}

impl Plan<'_> {
    /// What all UMEMs together count against the limit on locked memory.
    pub(crate) fn locked_bytes(self) -> u64 {
        let layouts = (0..self.topology.queues).map(|id| self.layout(id));
        layouts
            .map(|layout| {
                u64::from(layout.rx_frames + layout.tx_frames) * u64::from(self.frame_size.0)
            })
            .sum()
    }

    pub(crate) fn bind_queue(self, id: u32) -> io::Result<(Arc<Queue>, Vec<Xsk>)> {
        let (lanes, layout): (Vec<LaneId>, _) = (self.lanes(id).collect(), self.layout(id));

        let home_cpu = self.cpus[id as usize % self.cpus.len()];
        let (frames, on_huge_pages) = memory::allocate(layout, self.frame_size, home_cpu)?;
        let sockets = lanes.iter().map(|_| self.bind_socket(&frames, layout, id));
        let mut sockets = sockets.collect::<io::Result<Vec<_>>>()?;
        let shared = sockets.iter_mut().find_map(|socket| socket.shared.take());
        let shared = shared.ok_or_else(|| io::Error::other("libxdp made no fill ring"))?;
        let mut queue = Queue::new(frames, shared, layout, self.frame_size);
        queue.on_huge_pages = on_huge_pages;
        queue.is_zero_copy =
            (sockets.iter()).all(|socket| sys::is_zero_copy(&socket.fd).unwrap_or(false));
        let queue = Arc::new(queue);

        let mut quotas = 0..;
        let xsks = lanes.into_iter().zip(sockets).map(|(lane, socket)| {
            let fd = Arc::new(socket.fd);
            let tx = self.sends_on(lane, id).then(|| TxRing {
                fd: fd.clone(),
                ring: socket.tx,
                ring_len: layout.tx_ring,
                zero_copy: queue.is_zero_copy,
                queue: queue.clone(),
                sender: quotas.next().unwrap_or_default(),
                spare: queue.no_frames(),
                written: queue.no_frames(),
            });
            Xsk {
                lane,
                rx: RxRing::new(fd, socket.rx, queue.clone()),
                tx,
            }
        });
        let xsks: Vec<Xsk> = xsks.collect();
        xsks.iter().for_each(|xsk| xsk.rx.wake_driver());
        Ok((queue, xsks))
    }

    fn lanes(self, queue: u32) -> impl Iterator<Item = LaneId> {
        let topology = self.topology;
        topology
            .lanes()
            .filter(move |lane| topology.has_socket(*lane, queue))
    }

    /// The kernel never drains the TX ring of a queue that only receives.
    fn sends_on(self, lane: LaneId, queue: u32) -> bool {
        self.topology.sending_queue(lane.worker) == queue && queue < self.nic.sending_queues()
    }

    fn layout(self, queue: u32) -> Layout {
        let sends_here = |lane: &LaneId| self.sends_on(*lane, queue);
        let (sockets, senders) = (
            self.lanes(queue).count(),
            self.lanes(queue).filter(sends_here).count(),
        );
        let driver_frames = match self.zero_copy {
            true => self.nic.ring_len().unwrap_or(LONG_DRIVER_RING),
            false => 0,
        };
        Layout::new(sockets as u32, senders as u32, driver_frames)
    }

    fn bind_socket(self, frames: &Frames, layout: Layout, queue: u32) -> io::Result<BoundSocket> {
        let mode = match self.zero_copy {
            true => BindFlags::XDP_ZEROCOPY,
            false => BindFlags::XDP_COPY,
        };
        let config = SocketConfig::builder()
            .rx_queue_size(ring_size(layout.rx_ring)?)
            .tx_queue_size(ring_size(layout.tx_ring)?)
            .libxdp_flags(LibxdpFlags::XSK_LIBXDP_FLAGS_INHIBIT_PROG_LOAD)
            .bind_flags(mode | BindFlags::XDP_USE_NEED_WAKEUP)
            .build();
        let deadline = Instant::now() + QUEUE_PATIENCE;
        let socket = loop {
            match frames.bind(config, &self.nic.name, queue) {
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
        if self.busy_poll {
            sys::set_busy_poll(&socket.fd)?;
        }
        // Copy mode charges each frame to the send buffer.
        kernel::raise_buffers(&socket.fd)?;
        Ok(socket)
    }
}

fn ring_size(entries: u32) -> io::Result<QueueSize> {
    QueueSize::new(entries).map_err(io::Error::other)
}
