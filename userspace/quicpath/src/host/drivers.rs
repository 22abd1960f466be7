//! What each NIC driver makes of a UMEM frame in zero-copy mode, and whether we have run it so.
//!
//! In that mode the NIC writes every packet into our frames, the host's own too. A driver that uses
//! less of a frame than a packet needs still accepts the socket, and then loses the packet.

use std::env;

/// The Ethernet header, two VLAN tags and the checksum. The kernel demands room for these too.
const LINK_OVERHEAD: u32 = 14 + 2 * 4 + 4;

/// For tests: a debug build takes every NIC's driver for the one that this variable names. With
/// `virtio_net` on an igb, zero-copy frames are too small and packets above 1,024 bytes are lost.
const POSE_AS: &str = "QUICPATH_TEST_DRIVER";

/// How the packets of an AF_XDP socket get between the NIC and the UMEM.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum XskMode {
    /// The kernel copies them.
    Copy,
    /// The NIC reads and writes the UMEM itself.
    ZeroCopy,
}

/// How much is known of a driver's zero-copy mode.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ZeroCopySupport {
    /// `cargo xtask vm` runs it.
    Tested,
    Untested,
    /// It runs, but only by luck. As a module, virtio_net maps the header of every frame that it
    /// sends from module memory, which gives the address of some other page. Unless that page
    /// happens to hold zeros, the frames are lost.
    Unreliable,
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

#[derive(Debug, Clone, Copy)]
pub(crate) struct Driver {
    pub(crate) support: ZeroCopySupport,
    buffers: Buffers,
    /// Above this MTU it refuses every XDP program, in copy mode too.
    pub(crate) largest_xdp_mtu: Option<u32>,
}

impl Driver {
    /// By the names that `ethtool -i` shows. The numbers are as in the source of Linux 7.3. A
    /// driver that is not listed counts as the most wasteful that is.
    pub(crate) fn named(name: &str) -> Self {
        use ZeroCopySupport::{Absent, Tested, Unreliable, Untested};

        let (support, buffers, largest_xdp_mtu) =
            match Self::test_override().as_deref().unwrap_or(name) {
                "virtio_net" => (Unreliable, FINE, None),
                "igb" => (Tested, COARSE, Some(3046)),
                "igc" => (Untested, COARSE, Some(1500)),
                "ixgbe" => (Untested, COARSE, Some(3050)),
                "i40e" | "ice" | "mlx5_core" => (Untested, FINE, None),
                "veth" => (Absent, FINE, None),
                _ => (Untested, COARSE, None),
            };
        Self {
            support,
            buffers,
            largest_xdp_mtu,
        }
    }

    /// The driver that a test has put in every real one's place.
    pub(crate) fn test_override() -> Option<String> {
        cfg!(debug_assertions).then(|| env::var(POSE_AS).ok())?
    }

    /// The largest MTU whose packets this driver receives into a frame with room for `capacity` bytes.
    pub(crate) fn mtu_within(self, capacity: u16) -> u32 {
        let Buffers { step, prefix } = self.buffers;
        u32::from(capacity) / step * step - prefix - LINK_OVERHEAD
    }
}
