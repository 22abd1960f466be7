//! What each NIC driver makes of a UMEM frame in zero-copy mode, and whether we have run it so.
//!
//! In that mode the NIC writes every packet into our frames, the host's own too. A driver that uses
//! less of a frame than a packet needs still accepts the socket, and then loses the packet.

use std::env;

use super::FrameSize;

/// The Ethernet header, two VLAN tags and the checksum. The kernel demands room for these too.
const LINK_OVERHEAD: u32 = 14 + 2 * 4 + 4;

/// For tests: a debug build takes every NIC's driver for the one that this variable names. With
/// `virtio_net` on an igb, the frames are too small and packets above 1,024 bytes are lost.
const POSE_AS: &str = "QUICPATH_TEST_DRIVER";

/// How much is known of a driver's zero-copy mode.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Standing {
    /// `cargo xtask vm` runs it.
    Tested,
    Untested,
    /// The driver has none. Kernels before 6.3 do not tell.
    Absent,
}

/// How a driver turns a frame into a receive buffer.
#[derive(Debug, Clone, Copy)]
struct Buffers {
    /// The size is rounded down to a multiple of this.
    step: u32,
    /// The NIC may write this many bytes ahead of the packet.
    prefix: u32,
}

/// The kernel's own rounding, in `xsk_pool_get_rx_frame_size`.
const FINE: Buffers = Buffers {
    step: 128,
    prefix: 0,
};
/// Intel's SRRCTL register counts whole KiB, and igb and igc put a time stamp first.
const COARSE: Buffers = Buffers {
    step: 1024,
    prefix: 16,
};

/// By the names that `ethtool -i` shows. The buffers are as in the source of Linux 7.3.
const DRIVERS: [(&str, Standing, Buffers); 8] = [
    ("virtio_net", Standing::Tested, FINE),
    ("igb", Standing::Tested, COARSE),
    ("igc", Standing::Untested, COARSE),
    ("ixgbe", Standing::Untested, COARSE),
    ("i40e", Standing::Untested, FINE),
    ("ice", Standing::Untested, FINE),
    ("mlx5_core", Standing::Untested, FINE),
    ("veth", Standing::Absent, FINE),
];

#[derive(Debug, Clone, Copy)]
pub(crate) struct Driver {
    pub(crate) standing: Standing,
    buffers: Buffers,
}

impl Driver {
    /// A driver that is not listed counts as the most wasteful that is.
    pub(crate) fn named(name: &str) -> Self {
        let posed = Self::posed();
        let name = posed.as_deref().unwrap_or(name);
        let (_, standing, buffers) = (DRIVERS.into_iter())
            .find(|(listed, ..)| *listed == name)
            .unwrap_or((name, Standing::Untested, COARSE));
        Self { standing, buffers }
    }

    /// The driver that a test has put in every real one's place.
    pub(crate) fn posed() -> Option<String> {
        cfg!(debug_assertions).then(|| env::var(POSE_AS).ok())?
    }

    /// The smallest frame in which this driver receives every packet that the MTU allows.
    pub(crate) fn frame_size(self, mtu: u32) -> Option<FrameSize> {
        (FrameSize::ALL.into_iter()).find(|&size| mtu <= self.mtu_of(size))
    }

    pub(crate) fn largest_mtu(self) -> u32 {
        self.mtu_of(FrameSize::LARGEST)
    }

    fn mtu_of(self, size: FrameSize) -> u32 {
        let Buffers { step, prefix } = self.buffers;
        u32::from(size.capacity()) / step * step - prefix - LINK_OVERHEAD
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn size(driver: &str, mtu: u32) -> Option<u32> {
        Driver::named(driver).frame_size(mtu).map(|size| size.0)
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
