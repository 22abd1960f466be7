//! Which AF_XDP sockets each queue has, and how large its UMEM and rings are.

use std::fmt;

use crate::{
    host::{
        drivers::{Driver, LARGEST_SINGLE_BUFFER_MTU, SINGLE_BUFFER_LEN, XskMode},
        nic::Nic,
    },
    packet::{
        headers::{ETHERNET_LEN, VLAN_TAG_LEN},
        topology::{LaneId, NicQueues, Topology},
    },
};

/// The kernel keeps this much free at the start of each frame (`XDP_PACKET_HEADROOM`).
pub(super) const HEADROOM: u32 = 256;

/// The most frames that a worker holds between its RX ring and the fill ring.
pub(super) const RX_BATCH: u32 = 256;

/// What the frames behind the rings of all queues come to, unless each has the least already.
const ALL_RX_RINGS_BYTES: u32 = 128 << 20;
const ALL_TX_RINGS_BYTES: u32 = 64 << 20;

/// For a driver that does not tell the length of its receive ring.
const LONG_DRIVER_RING: u32 = 4096;

/// The size of a UMEM frame.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct FrameSize(pub(super) u32);

impl FrameSize {
    /// A frame cannot cross a page.
    pub(crate) const LARGEST: Self = Self(4096);
    const ALL: [Self; 2] = [Self(2048), Self::LARGEST];

    fn holding(frame_len: u32) -> Option<Self> {
        (Self::ALL.into_iter()).find(|size| frame_len <= size.capacity().into())
    }

    /// The kernel copies into the whole of a frame, and the XDP program passes up what is longer.
    ///
    /// On a jumbo network small frames do, since most peers send no more than 1,500 bytes.
    pub(crate) fn for_copy(mtu: u32) -> Self {
        const LINK_HEADER: u32 = (ETHERNET_LEN + VLAN_TAG_LEN) as u32;
        let whole = (mtu <= LARGEST_SINGLE_BUFFER_MTU).then(|| Self::holding(mtu + LINK_HEADER));
        whole.flatten().unwrap_or(Self::ALL[0])
    }

    /// The smallest frame in which this driver receives every packet that the MTU allows.
    pub(crate) fn for_zero_copy(driver: Driver, mtu: u32) -> Option<Self> {
        (Self::ALL.into_iter()).find(|size| mtu <= driver.mtu_within(size.capacity()))
    }

    /// Linux 6.1 would copy only the first buffer of a packet that spans two.
    pub(super) fn longest_redirected(self) -> u16 {
        self.capacity().min(SINGLE_BUFFER_LEN)
    }

    pub(crate) fn capacity(self) -> u16 {
        (self.0 - HEADROOM) as u16
    }
}

impl fmt::Display for FrameSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} KiB", self.0 / 1024)
    }
}

/// The sockets of one NIC, in one mode.
#[derive(Clone, Copy)]
pub(super) struct SocketPlan<'a> {
    pub(super) nic: &'a Nic,
    pub(super) topology: Topology,
    /// As many as the topology has.
    pub(super) queues: NicQueues<'a>,
    /// Each worker's.
    pub(super) cpus: &'a [usize],
    pub(super) frame_size: FrameSize,
    pub(super) mode: XskMode,
    pub(super) busy_poll: bool,
}

impl SocketPlan<'_> {
    /// What all UMEMs together count against the limit on locked memory.
    pub(super) fn locked_bytes(self) -> u64 {
        let layouts = (0..self.topology.queues).map(|id| self.layout(id));
        layouts
            .map(|layout| {
                u64::from(layout.rx_frames + layout.tx_frames) * u64::from(self.frame_size.0)
            })
            .sum()
    }

    pub(super) fn lanes(self, queue: u32) -> impl Iterator<Item = LaneId> {
        let topology = self.topology;
        topology
            .lanes()
            .filter(move |lane| topology.has_socket(*lane, queue))
    }

    /// The kernel never drains the TX ring of a queue that only receives.
    pub(super) fn sends_on(self, lane: LaneId, queue: u32) -> bool {
        self.topology.sending_queue(lane.worker) == queue
            && self.queues.numbers[queue as usize] < self.nic.sending_queues()
    }

    pub(super) fn layout(self, queue: u32) -> Layout {
        let count = |is_counted: &dyn Fn(LaneId) -> bool| {
            self.lanes(queue).filter(|&lane| is_counted(lane)).count() as u32
        };
        let (driver_frames, withheld_completions) = match self.mode {
            XskMode::ZeroCopy => (
                self.nic.rings.len.unwrap_or(LONG_DRIVER_RING),
                self.nic.known_driver().withheld_completions,
            ),
            XskMode::Copy => (0, 0),
        };
        let users = Users {
            readers: count(&|lane| self.topology.is_at_home(lane, queue)),
            visitors: count(&|lane| !self.topology.is_at_home(lane, queue)),
            senders: count(&|lane| self.sends_on(lane, queue)),
            driver_frames,
            withheld_completions,
        };
        Layout::new(users, self.topology.queues, self.frame_size)
    }
}

/// Who uses one queue's UMEM.
#[derive(Debug, Clone, Copy)]
struct Users {
    /// The sockets of lanes that are at home on the queue.
    readers: u32,
    /// Those of other lanes, for connections that have migrated.
    visitors: u32,
    senders: u32,
    /// How many frames the driver takes from the fill ring in advance.
    driver_frames: u32,
    /// How many frames the driver may keep after sending them.
    withheld_completions: u32,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Layout {
    pub(super) rx_ring: u32,
    pub(super) visitor_rx_ring: u32,
    /// Also each sender's quota of frames, so that its ring always has room for them.
    /// The [first sender's](Self::first_tx_ring) is longer.
    pub(super) tx_ring: u32,
    pub(super) rx_frames: u32,
    pub(super) tx_frames: u32,
}

impl Layout {
    /// For one of so many `queues`. The more there are, the less of a burst falls to each.
    fn new(users: Users, queues: u32, frame_size: FrameSize) -> Self {
        let share = |frames: u32, of_all_queues: u32, least, most| {
            let frames = frames.min(of_all_queues / frame_size.0 / queues);
            1u32 << (frames / users.readers).clamp(least, most).ilog2()
        };
        // In copy mode no driver's ring helps to hold a burst, which a socket's buffer would.
        // Room for a packet from each of 8,192 connections costs small requests 3% more CPU.
        let rx_ring = match users.driver_frames {
            0 => share(8192, ALL_RX_RINGS_BYTES, 256, 8192),
            _ => share(6144, ALL_RX_RINGS_BYTES / 4 * 3, 256, 2048),
        };
        let visitor_rx_ring = rx_ring.min(1024);
        // A sender would otherwise wait for frames that come back only once it has sent more.
        let least_quota = (users.withheld_completions + 128).next_power_of_two();
        let tx_ring = share(2048, ALL_TX_RINGS_BYTES, 128, 1024).max(least_quota);
        Self {
            rx_ring,
            visitor_rx_ring,
            tx_ring,
            // In zero-copy mode the fill ring also feeds the host's own traffic, so it must not
            // run dry even if every worker stalls with a full ring and a batch in hand.
            rx_frames: users.readers * (rx_ring + RX_BATCH)
                + users.visitors * (visitor_rx_ring + RX_BATCH)
                + users.driver_frames
                + RX_BATCH,
            tx_frames: users.senders * tx_ring,
        }
    }

    /// With room to spare, because the kernel is late in publishing what it has consumed.
    pub(super) fn fill_ring(self) -> u32 {
        (self.rx_frames * 2).next_power_of_two()
    }

    pub(super) fn completion_ring(self) -> u32 {
        self.tx_frames.next_power_of_two()
    }

    /// Linux 6.1 gathers the frames of all senders for a zero-copy driver in an array that is as long
    /// as the queue's first TX ring, and writes past its end if they are more (`tx_descs`).
    pub(super) fn first_tx_ring(self) -> u32 {
        self.completion_ring()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn users(readers: u32, driver_frames: u32) -> Users {
        Users {
            readers,
            visitors: 0,
            senders: readers,
            driver_frames,
            withheld_completions: 0,
        }
    }

    fn bytes(users: Users, queues: u32, size: FrameSize) -> u32 {
        let layout = Layout::new(users, queues, size);
        queues * (layout.rx_frames + layout.tx_frames) * size.0
    }

    #[test]
    fn stalled_workers_cannot_starve_the_driver() {
        for (readers, visitors) in (1..200).flat_map(|readers| [(readers, 0), (readers, 7)]) {
            let users = Users {
                visitors,
                ..users(readers, 4096)
            };
            let layout = Layout::new(users, 8, FrameSize::LARGEST);
            let in_rings = readers * layout.rx_ring + visitors * layout.visitor_rx_ring;
            assert!(layout.rx_frames - in_rings - (readers + visitors) * RX_BATCH > 4096);
            assert!(layout.rx_ring.is_power_of_two() && layout.tx_ring.is_power_of_two());
        }
    }

    #[test]
    fn up_to_eight_workers_on_a_queue_fit_32_mib() {
        for (readers, driver_frames) in (1..=8).flat_map(|readers| [(readers, 0), (readers, 4096)])
        {
            assert!(bytes(users(readers, driver_frames), 1, FrameSize::ALL[0]) <= 32 << 20);
        }
    }

    #[test]
    fn sixty_four_queues_fit_512_mb_with_the_default_rings_of_ice_and_ixgbe() {
        let [small, large] = FrameSize::ALL;
        for (driver_frames, size) in [(0, small), (0, large), (2048, small), (512, large)] {
            let bytes = bytes(users(1, driver_frames), 64, size);
            assert!(
                bytes < 512_000_000,
                "{bytes} with {driver_frames} of {size}"
            );
        }
    }

    #[test]
    fn a_sender_has_frames_for_a_train_while_the_driver_withholds_completions() {
        let withheld_completions = Driver::named("idpf").withheld_completions;
        let users = Users {
            withheld_completions,
            ..users(8, 512)
        };
        let quota = Layout::new(users, 64, FrameSize::LARGEST).tx_ring;
        assert!(quota > 384 + 64, "{quota}");
    }

    #[test]
    fn the_smallest_frame_that_fits_is_chosen() {
        let size = |len| FrameSize::holding(len).map(|size| size.0);
        assert_eq!(
            [size(1792), size(1793), size(3841)],
            [Some(2048), Some(4096), None]
        );
    }

    fn size(driver: &str, mtu: u32) -> Option<u32> {
        FrameSize::for_zero_copy(Driver::named(driver), mtu).map(|size| size.0)
    }

    #[test]
    fn whole_kib_hold_a_stamped_and_twice_tagged_packet_at_every_mtu() {
        for driver in ["igb", "igc", "ixgbe", "one of tomorrow"] {
            for mtu in 0..=3030 {
                let buffer = (size(driver, mtu).unwrap() - 256) >> 10 << 10;
                assert!(16 + mtu + 26 <= buffer, "{driver} at {mtu}");
            }
            assert_eq!([size(driver, 3031), size(driver, u32::MAX)], [None; 2]);
        }
    }

    #[test]
    fn other_drivers_get_the_smallest_frame_that_the_kernel_accepts() {
        for driver in ["virtio_net", "i40e", "ice", "mlx5_core"] {
            assert_eq!(
                [1500, 1766, 1767, 3814, 3815].map(|mtu| size(driver, mtu)),
                [Some(2048), Some(2048), Some(4096), Some(4096), None]
            );
        }
    }

    #[test]
    fn copy_mode_takes_small_frames_where_no_frame_holds_the_mtu() {
        assert_eq!(
            [1774, 1775, 3506, 3507, 9000].map(|mtu| FrameSize::for_copy(mtu).capacity()),
            [1792, 3840, 3840, 1792, 1792]
        );
    }
}
