//! How large a queue's UMEM and rings are.

use std::fmt;

use crate::{
    host::drivers::Driver,
    packet::headers::{ETHERNET_LEN, VLAN_TAG_LEN},
};

/// The kernel keeps this much free at the start of each frame (`XDP_PACKET_HEADROOM`).
const HEADROOM: u32 = 256;

/// What a driver's page holds between XDP's headroom and the kernel's `skb_shared_info`.
const SINGLE_BUFFER_LEN: u16 = 3520;
pub(super) const LARGEST_SINGLE_BUFFER_MTU: u32 = SINGLE_BUFFER_LEN as u32 - ETHERNET_LEN as u32;

/// The most frames that a worker holds between its RX ring and the fill ring.
pub(super) const RX_BATCH: u32 = 256;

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

#[derive(Debug, Clone, Copy)]
pub(super) struct Layout {
    pub(super) rx_ring: u32,
    /// Also each sender's quota of frames, so that its ring always has room for them.
    pub(super) tx_ring: u32,
    pub(super) rx_frames: u32,
    pub(super) tx_frames: u32,
}

impl Layout {
    /// `driver_frames` is how many the driver takes from the fill ring in advance.
    pub(super) fn new(sockets: u32, senders: u32, driver_frames: u32) -> Self {
        let share = |total: u32, least, most| 1 << (total / sockets).clamp(least, most).ilog2();
        // In copy mode no driver's ring helps to hold a burst, which a socket's buffer would.
        let rx_ring = match driver_frames {
            0 => share(8192, 256, 8192),
            _ => share(6144, 256, 2048),
        };
        let tx_ring = share(2048, 128, 1024);
        Self {
            rx_ring,
            tx_ring,
            // In zero-copy mode the fill ring also feeds the host's own traffic, so it must not
            // run dry even if every worker stalls with a full ring and a batch in hand.
            rx_frames: sockets * (rx_ring + RX_BATCH) + driver_frames + RX_BATCH,
            tx_frames: senders * tx_ring,
        }
    }

    /// With room to spare, because the kernel is late in publishing what it has consumed.
    pub(super) fn fill_ring(self) -> u32 {
        (self.rx_frames * 2).next_power_of_two()
    }

    pub(super) fn completion_ring(self) -> u32 {
        self.tx_frames.next_power_of_two()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stalled_workers_cannot_starve_the_driver() {
        for sockets in 1..200 {
            let layout = Layout::new(sockets, sockets, 4096);
            assert!(layout.rx_frames - sockets * (layout.rx_ring + RX_BATCH) > 4096);
            assert!(layout.rx_ring.is_power_of_two() && layout.tx_ring.is_power_of_two());
        }
    }

    #[test]
    fn up_to_eight_workers_on_a_queue_fit_32_mib() {
        for (sockets, driver_frames) in (1..=8).flat_map(|sockets| [(sockets, 0), (sockets, 4096)])
        {
            let layout = Layout::new(sockets, sockets, driver_frames);
            assert!((layout.rx_frames + layout.tx_frames) * FrameSize::ALL[0].0 <= 32 << 20);
        }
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
}
