//! What is known of each NIC driver. The choice of mode, the doctor and the manual follow from it.
//!
//! In zero-copy mode the NIC writes every packet into our frames, the host's own too. A driver that
//! uses less of a frame than a packet needs still accepts the socket, and then loses the packet.

use std::env;

use Evidence::{Read, Run};
use Interruption::{Link, Nothing, Queues};
use ZeroCopySupport::{Absent, Faulty, Tested, Untested};

/// The Ethernet header, two VLAN tags and the checksum. The kernel demands room for these too.
const LINK_OVERHEAD: u32 = 14 + 2 * 4 + 4;

/// What a driver's page holds between XDP's headroom and the kernel's `skb_shared_info`.
pub(crate) const SINGLE_BUFFER_LEN: u16 = 3520;
pub(crate) const LARGEST_SINGLE_BUFFER_MTU: u32 = SINGLE_BUFFER_LEN as u32 - 14;

/// For tests: a debug build takes every NIC's driver for the one that this variable names. With
/// `ice` on an igb, zero-copy frames are too small and packets above 1,024 bytes are lost.
const POSE_AS: &str = "QUICPATH_TEST_DRIVER";

/// How the packets of an AF_XDP socket get between the NIC and the UMEM.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum XskMode {
    /// The kernel copies them.
    Copy,
    /// The NIC reads and writes the UMEM itself.
    ZeroCopy,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Evidence {
    /// The tests run it, on these versions of Linux.
    Run(&'static str),
    /// We have read its source in these versions.
    Read(&'static str),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ZeroCopySupport {
    /// The tests run it. Only then does `auto` use it: igb could crash the kernel in a way that
    /// reading its source had not shown.
    Tested,
    Untested,
    /// What it may do, which the watchdog could not see.
    Faulty(&'static str),
    /// The driver has none. Kernels before 6.3 do not tell.
    Absent,
}

/// What attaching or detaching an XDP program does to the host's traffic.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Interruption {
    Nothing,
    /// The driver rebuilds its queues.
    Queues,
    /// The NIC is reset, and negotiates its link again.
    Link,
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
    /// As `ethtool -i` shows it.
    name: &'static str,
    pub(crate) evidence: Option<Evidence>,
    pub(crate) support: ZeroCopySupport,
    buffers: Buffers,
    /// Above this MTU it refuses every XDP program, in copy mode too.
    pub(crate) largest_xdp_mtu: Option<u32>,
    /// The same for as long as it does not advertise XDP on packets of several buffers.
    pub(crate) largest_single_buffer_mtu: u32,
    pub(crate) interruption: Option<Interruption>,
    /// Whether replacing the program costs as much as attaching one.
    interrupts_at_takeover: bool,
    /// It may keep this many frames after sending them, before it reports any as complete.
    pub(crate) withheld_completions: u32,
    /// It counts the packets that found no buffer as `rx_dropped`, and not as missed. Its errors of
    /// length are of another kind too.
    pub(crate) has_odd_counters: bool,
    /// With striding RQ, a larger MTU hides all headers from XDP.
    pub(crate) largest_striding_mtu: Option<u32>,
}

/// It counts as the most wasteful of those that are listed.
const UNLISTED: Driver = Driver {
    name: "",
    evidence: None,
    support: Untested,
    buffers: COARSE,
    largest_xdp_mtu: None,
    largest_single_buffer_mtu: LARGEST_SINGLE_BUFFER_MTU,
    interruption: None,
    interrupts_at_takeover: false,
    withheld_completions: 0,
    has_odd_counters: false,
    largest_striding_mtu: None,
};

const fn driver(
    name: &'static str,
    evidence: Evidence,
    support: ZeroCopySupport,
    buffers: Buffers,
    largest_xdp_mtu: Option<u32>,
    interruption: Interruption,
) -> Driver {
    Driver {
        name,
        evidence: Some(evidence),
        support,
        buffers,
        largest_xdp_mtu,
        interruption: Some(interruption),
        ..UNLISTED
    }
}

const BOTH: &str = "6.1 and 7.3";
/// `xsk_hdr` is in module memory, and its DMA address is that of some other page.
const STRAY_HEADER: ZeroCopySupport = Faulty("lose all that it sends if it is a kernel module");
/// `igc_xdp_set_prog` and `igc_xdp_enable_pool` clean the rings before they stop NAPI.
const EARLY_CLEANING: ZeroCopySupport = Faulty("free frames that it is still using");

/// The numbers are those of Linux 7.3. `docs/deployment.md` shows this table.
#[rustfmt::skip]
const DRIVERS: [Driver; 13] = [
    driver("igb",        Run("7.3"),  Tested,         COARSE, Some(3046), Link),
    driver("virtio_net", Run(BOTH),   STRAY_HEADER,   FINE,   None,       Nothing),
    driver("veth",       Run(BOTH),   Absent,         FINE,   None,       Nothing),
    Driver { has_odd_counters: true,
  ..driver("ice",        Read(BOTH),  Untested,       FINE,   None,       Queues) },
    driver("i40e",       Read(BOTH),  Untested,       FINE,   None,       Link),
    driver("ixgbe",      Read(BOTH),  Untested,       COARSE, Some(3050), Link),
    driver("igc",        Read(BOTH),  EARLY_CLEANING, COARSE, Some(1500), Link),
    Driver { largest_striding_mtu: Some(3498),
  ..driver("mlx5_core",  Read(BOTH),  Untested,       FINE,   None,       Queues) },
    driver("gve",        Read("7.3"), Untested,       COARSE, Some(2032), Queues),
    Driver { withheld_completions: 384,
  ..driver("idpf",       Read("7.3"), Untested,       FINE,   None,       Queues) },
    Driver { largest_single_buffer_mtu: 3498,
  ..driver("ena",        Read(BOTH),  Untested,       COARSE, None,       Queues) },
    Driver { interrupts_at_takeover: true,
  ..driver("bnxt_en",    Read(BOTH),  Absent,         FINE,   None,       Queues) },
    Driver { interrupts_at_takeover: true,
  ..driver("mana",       Read(BOTH),  Absent,         FINE,   None,       Queues) },
];

impl Driver {
    pub(crate) fn named(name: &str) -> Self {
        let posed = Self::test_override();
        let name = posed.as_deref().unwrap_or(name);
        let listed = DRIVERS.into_iter().find(|driver| driver.name == name);
        listed.unwrap_or(UNLISTED)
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

    /// How the driver's entry is known.
    pub(crate) fn provenance(self) -> String {
        match self.evidence {
            Some(Run(versions)) => format!("run on Linux {versions}"),
            Some(Read(versions)) => format!("read in Linux {versions}"),
            None => "neither run nor read".into(),
        }
    }

    /// What a start and a stop do to the host's traffic, unless that is nothing.
    pub(crate) fn cost_of_attaching(self) -> Option<&'static str> {
        match self.interruption {
            Some(Nothing) => None,
            Some(Queues) => Some("all traffic pauses for a moment"),
            Some(Link) => Some("the link goes down for some seconds"),
            None => Some("the link may go down for some seconds"),
        }
    }

    /// Follows [`Self::cost_of_attaching`] in a sentence.
    pub(crate) fn at_a_takeover(self) -> &'static str {
        match self.interruption {
            Some(_) if self.interrupts_at_takeover => "and also at a takeover",
            Some(_) => "but not at a takeover",
            None => "and perhaps at a takeover",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(driver: Driver) -> String {
        let mode = match driver.support {
            Tested => "**Zero-copy**".into(),
            Faulty(fault) => format!("Copy: in zero-copy mode it can {fault}"),
            Untested => "Copy: zero-copy mode is untested".into(),
            Absent => "Copy: it has no other".into(),
        };
        let within = |capacity| {
            let most = driver.largest_xdp_mtu.unwrap_or(u32::MAX);
            driver.mtu_within(capacity).min(most)
        };
        let cells = [
            Some(driver.name)
                .filter(|name| !name.is_empty())
                .unwrap_or("Any other")
                .into(),
            driver.provenance(),
            mode,
            match (driver.largest_xdp_mtu, driver.largest_single_buffer_mtu) {
                (Some(mtu), _) => mtu.to_string(),
                (None, LARGEST_SINGLE_BUFFER_MTU) => "as advertised".into(),
                (None, mtu) => format!("{mtu}, unless it advertises more"),
            },
            match driver.support {
                Absent => "none".into(),
                _ => format!("{}, {}", within(1792), within(3840)),
            },
            (driver.cost_of_attaching()).map_or("nothing".into(), |cost| {
                format!("{cost}, {}", driver.at_a_takeover())
            }),
        ];
        format!("| {} |\n", cells.join(" | "))
    }

    #[test]
    fn no_driver_counts_as_tested_that_was_only_read() {
        for driver in DRIVERS.iter().filter(|it| it.support == Tested) {
            assert!(matches!(driver.evidence, Some(Run(_))), "{}", driver.name);
        }
    }

    #[test]
    fn the_manual_shows_this_table() {
        let rows: String = DRIVERS.into_iter().chain([UNLISTED]).map(row).collect();
        let manual = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/deployment.md");
        assert!(
            (std::fs::read_to_string(manual).unwrap()).contains(&format!("---|\n{rows}\n")),
            "the table of drivers must have these rows:\n{rows}"
        );
    }
}
