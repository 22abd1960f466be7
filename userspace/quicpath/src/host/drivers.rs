//! What is known of each NIC driver: its limits, its faults, and what would make it accept XDP.
//!
//! In zero-copy mode the NIC writes every packet into our frames, the host's own too. A driver that
//! uses less of a frame than a packet needs still accepts the socket, and then loses the packet.

use std::fs;

use Evidence::{Read, Run};
use Interruption::{Link, Nothing, Queues};
use ZeroCopySupport::{Absent, Faulty, Tested, Untested};

use super::nic::{Nic, STRIDING_RQ, XDP_MULTI_BUFFER, kernel_is_at_least};
use crate::error::Error;

/// The Ethernet header, two VLAN tags and the checksum. The kernel demands room for these too.
const LINK_OVERHEAD: u32 = 14 + 2 * 4 + 4;

/// What a driver's page holds between XDP's headroom and the kernel's `skb_shared_info`.
pub(crate) const SINGLE_BUFFER_LEN: u16 = 3520;
pub(crate) const LARGEST_SINGLE_BUFFER_MTU: u32 = SINGLE_BUFFER_LEN as u32 - 14;

/// How the packets of an AF_XDP socket get between the NIC and the UMEM.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum XskMode {
    /// The kernel copies them.
    Copy,
    /// The NIC reads and writes the UMEM itself.
    ZeroCopy,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Evidence {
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
    evidence: Option<Evidence>,
    pub(crate) support: ZeroCopySupport,
    buffers: Buffers,
    /// Above this MTU it refuses every XDP program, in copy mode too.
    largest_xdp_mtu: Option<u32>,
    /// The same for as long as it does not advertise XDP on packets of several buffers.
    largest_single_buffer_mtu: u32,
    pub(crate) interruption: Option<Interruption>,
    /// Whether replacing the program costs as much as attaching one.
    pub(crate) interrupts_at_takeover: bool,
    /// It may keep this many frames after sending them, before it reports any as complete.
    pub(crate) withheld_completions: u32,
    /// It counts the packets that found no buffer as `rx_dropped`, and not as missed. Its errors of
    /// length are of another kind too.
    pub(crate) has_odd_counters: bool,
    /// With striding RQ, a larger MTU hides all headers from XDP.
    largest_striding_mtu: Option<u32>,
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

/// The numbers are those of Linux 7.3.
#[rustfmt::skip]
const DRIVERS: [Driver; 13] = [
    driver("igb",        Run("7.3"),  Tested,         COARSE, Some(3046), Link),
    driver("virtio_net", Run(BOTH),   STRAY_HEADER,   FINE,   None,       Nothing),
    driver("veth",       Run(BOTH),   Absent,         FINE,   None,       Nothing),
    // While a queue restarts it has no carrier, and in zero-copy mode it refuses `ethtool -G`.
    Driver { has_odd_counters: true,
  ..driver("ice",        Read(BOTH),  Untested,       FINE,   None,       Queues) },
    driver("i40e",       Read(BOTH),  Untested,       FINE,   None,       Link),
    driver("ixgbe",      Read(BOTH),  Untested,       COARSE, Some(3050), Link),
    // On Linux 6.1, a takeover in zero-copy mode resets its link too.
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
        let listed = DRIVERS.into_iter().find(|driver| driver.name == name);
        listed.unwrap_or(UNLISTED)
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

impl Nic {
    pub(crate) fn known_driver(&self) -> Driver {
        Driver::named(&self.driver)
    }

    /// A driver that receives each packet into one buffer cannot have XDP and jumbo frames together.
    pub(crate) fn check_mtu(&self, mtu: u32) -> Result<(), Error> {
        let (name, driver) = (&self.name, self.known_driver());
        let has_one_buffer = self.offers(XDP_MULTI_BUFFER) == Some(false);
        let in_one_buffer = has_one_buffer.then_some(driver.largest_single_buffer_mtu);
        match driver.largest_xdp_mtu.or(in_one_buffer) {
            Some(most) if mtu > most => Err(Error::unavailable(
                format!("the MTU of {name} is {mtu}, and its driver's XDP allows at most {most}"),
                format!("run `ip link set {name} mtu 1500`, or use another back end"),
            )),
            _ => Ok(()),
        }
    }

    pub(crate) fn check_jumbo_flag(&self, mtu: u32) -> Result<(), Error> {
        let name = &self.name;
        match self.known_driver().largest_striding_mtu {
            Some(most) if mtu > most && self.has_striding_rq != Some(false) => {
                Err(Error::unavailable(
                    format!(
                        "at an MTU of {mtu}, XDP works on {name} only while {STRIDING_RQ} is off"
                    ),
                    Hazard::StridingRq.remedy(self),
                ))
            }
            _ => Ok(()),
        }
    }

    /// Whether the host lets a busy poller keep the interrupts off. Only sysfs tells.
    pub(crate) fn defers_interrupts(&self, mode: XskMode) -> bool {
        // The poll then stands in for the kick. On Linux 6.1 a socket keeps the ID of a NAPI that the
        // driver has replaced, and so would never send again.
        if mode == XskMode::ZeroCopy && !kernel_is_at_least([7, 3]) {
            return false;
        }
        ["napi_defer_hard_irqs", "gro_flush_timeout"]
            .iter()
            .all(|setting| {
                fs::read_to_string(format!("/sys/class/net/{}/{setting}", self.name))
                    .is_ok_and(|value| value.trim() != "0")
            })
    }

    /// The command that frees queues, if this driver keeps half of them for XDP and lacks them.
    pub(crate) fn queue_remedy(&self) -> Option<String> {
        let Self {
            name, active, most, ..
        } = self;
        let half = |most: u32| (most / 2).max(1);
        match self.driver.as_str() {
            "ena" if active.combined > most.combined / 2 => Some(format!(
                "run `ethtool -L {name} combined {}`",
                half(most.combined)
            )),
            "gve" if active.tx > most.tx / 2 || active.rx != active.tx => Some(format!(
                "run `ethtool -L {name} rx {0} tx {0}`",
                half(most.tx).min(most.rx)
            )),
            _ => None,
        }
    }

    pub(crate) fn lacks_zero_copy(&self) -> Error {
        Error::unavailable(
            format!("the driver of {} has no zero-copy mode", self.name),
            "use copy mode, or a NIC whose driver has it",
        )
    }

    /// virtio_net turns on a queue for each CPU while it has an XDP program, if it has them to spare.
    pub(crate) fn can_borrow_queues(&self) -> bool {
        self.driver == "virtio_net"
    }

    pub(crate) fn would_borrow_queues(&self) -> bool {
        self.can_borrow_queues() && self.active.combined + self.possible_cpus <= self.most.combined
    }

    /// Why zero-copy mode must not be used then. The kernel frees a UMEM some time after its socket
    /// is closed, and so perhaps after the detach. The driver will then not let go of it on a queue
    /// that is off again, and Linux 7.3 crashes at the next attach.
    pub(crate) fn borrowed_queues(&self) -> Error {
        let Self { name, most, .. } = self;
        Error::unavailable(
            format!(
                "{name} turns spare queues on for XDP, and zero-copy mode on those can crash the kernel"
            ),
            format!("run `ethtool -L {name} combined {}` first", most.combined),
        )
    }

    /// gve refuses XDP with header split, and with the buffers of 4 KiB that it takes where it can.
    pub(crate) fn check_buffers(&self) -> Result<(), Error> {
        let (name, rings) = (&self.name, self.rings);
        let large = (rings.buffer_len.filter(|&len| len != 2048))
            .map(|len| (format!("receive buffers of {len} bytes"), "rx-buf-len 2048"));
        let split = (rings.splits_headers).then(|| ("header split".into(), "tcp-data-split off"));
        let (obstacles, settings): (Vec<_>, Vec<_>) = large.into_iter().chain(split).unzip();
        if self.driver != "gve" || obstacles.is_empty() {
            return Ok(());
        }
        Err(Error::unavailable(
            format!(
                "gve allows no XDP while {name} has {}",
                obstacles.join(" and ")
            ),
            format!("run `ethtool -G {name} {}`", settings.join(" ")),
        ))
    }

    /// What to do about the driver's refusal of an XDP program, given the kernel's message.
    pub(crate) fn attach_remedy(&self, message: &str) -> String {
        let (name, message) = (&self.name, message.to_lowercase());
        let says = |words: &[&str]| words.iter().any(|word| message.contains(word));
        if says(&["mtu", "frame size"]) {
            let whose = if says(&["peer"]) {
                " on the other end"
            } else {
                ""
            };
            format!("run `ip link set {name} mtu 1500`{whose}")
        } else if says(&["gro", "lro"]) {
            let for_virtio = if self.driver == "virtio_net" {
                ", or turn the guest offloads off in the hypervisor"
            } else {
                ""
            };
            format!("run `ethtool -K {name} lro off rx-gro-hw off`{for_virtio}")
        } else if says(&["queue format"]) {
            "use a machine type or a kernel on which gve has XDP, or another back end".into()
        } else if let Some(remedy) = self.queue_remedy() {
            remedy
        } else if says(&["rx queues not less than peer"]) {
            format!("run `ethtool -L {name} rx {}`", self.most.rx)
        } else if says(&["queue", "rings"]) {
            format!(
                "run `ethtool -L {name} combined {}`",
                (self.most.combined / 2).max(1)
            )
        } else if says(&["not support"]) {
            "use a NIC whose driver has native XDP, or another back end".into()
        } else {
            "look for the driver's reason in `dmesg`, or use another back end".into()
        }
    }
}

/// A setting of a NIC under which its driver's zero-copy mode corrupts memory or crashes the kernel.
/// It rules that mode out even if that is asked for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Hazard {
    /// igb: `igb_txrx_ring_disable` stops only the RX ring's NAPI, and empties the TX ring while that
    /// ring's own NAPI may do the same.
    UnpairedQueues,
    /// ice makes an XDP ring for each possible CPU, and spreads them over the queues. `ice_qp_dis`
    /// restarts the one with the queue's number, which is another queue's unless each has exactly one.
    FewerQueuesThanCpus(u32),
    /// ixgbe spreads such rings over its interrupts. `ixgbe_txrx_ring_disable` empties the one with the
    /// queue's number, and stops only the queue's own NAPI.
    FewerInterruptsThanCpus { interrupts: u32, cpus: u32 },
    /// mlx5: `xsk_rcv_zc` frees a frame that finds the RX ring full, and `mlx5e_free_rx_mpwqe` does
    /// so again after its reuse. Without striding RQ the second free comes before any reuse.
    StridingRq,
}

impl Hazard {
    /// What is unknown counts as the worse case.
    pub(crate) fn of(nic: &Nic) -> Option<Self> {
        let cpus = nic.possible_cpus;
        // One is the link's.
        let for_queues = nic.interrupts.saturating_sub(1);
        match nic.driver.as_str() {
            "igb" if nic.interrupts == 0 || for_queues > nic.queues() => Some(Self::UnpairedQueues),
            "ice" if nic.active.combined < cpus => Some(Self::FewerQueuesThanCpus(cpus)),
            "ixgbe" => {
                // For XDP it asks for as many as it can have queues, which is 63 at most. But if it
                // has too few even now, it will get no more.
                let interrupts = if for_queues < nic.queues() {
                    for_queues.max(1)
                } else {
                    nic.most.combined
                };
                (interrupts < cpus).then_some(Self::FewerInterruptsThanCpus { interrupts, cpus })
            }
            "mlx5_core" if nic.has_striding_rq != Some(false) => Some(Self::StridingRq),
            _ => None,
        }
    }

    pub(crate) fn remedy(self, nic: &Nic) -> String {
        let (name, most) = (&nic.name, nic.most.combined);
        let queues = |count| format!("run `ethtool -L {name} combined {count}`");
        let cpus = |count| format!("boot with `nr_cpus={count}`");
        match self {
            Self::UnpairedQueues | Self::FewerInterruptsThanCpus { .. } if nic.interrupts == 0 => {
                "mount /sys, where the interrupts are counted".into()
            }
            // The driver pairs them when more than half are in use, but never on an I211 or an 82575.
            Self::UnpairedQueues if nic.queues() <= most / 2 => queues(most),
            Self::UnpairedQueues => "take a NIC that can pair them".into(),
            Self::FewerQueuesThanCpus(count) if count <= most => queues(count),
            Self::FewerQueuesThanCpus(_) => format!("{} and {}", cpus(most), queues(most)),
            Self::FewerInterruptsThanCpus { interrupts, .. } => cpus(interrupts),
            Self::StridingRq => format!("run `ethtool --set-priv-flags {name} {STRIDING_RQ} off`"),
        }
    }

    pub(crate) fn explain(self, nic: &Nic) -> Error {
        let Nic { name, driver, .. } = nic;
        let fact = match self {
            Self::UnpairedQueues => "shows no paired RX and TX interrupts".into(),
            Self::FewerQueuesThanCpus(cpus) => {
                format!(
                    "has {} queues for {cpus} possible CPUs",
                    nic.active.combined
                )
            }
            Self::FewerInterruptsThanCpus { interrupts, cpus } => {
                format!("has {interrupts} interrupts for {cpus} possible CPUs")
            }
            Self::StridingRq => format!("does not show {STRIDING_RQ} off"),
        };
        let harm = match self {
            Self::StridingRq => "give one frame to two packets",
            _ => "crash the kernel",
        };
        Error::unavailable(
            format!("{name} {fact}, so {driver}'s zero-copy mode can {harm}"),
            format!("{} first, or use copy mode", self.remedy(nic)),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::nic::Channels;

    fn nic(driver: &str, active: [u32; 3], most: [u32; 3]) -> Nic {
        let channels = |[rx, tx, combined]: [u32; 3]| Channels { rx, tx, combined };
        Nic {
            name: "eth0".into(),
            driver: driver.into(),
            active: channels(active),
            most: channels(most),
            ..Nic::default()
        }
    }

    #[test]
    fn no_driver_counts_as_tested_that_was_only_read() {
        for driver in DRIVERS.iter().filter(|it| it.support == Tested) {
            assert!(matches!(driver.evidence, Some(Run(_))), "{}", driver.name);
        }
    }

    #[test]
    fn a_jumbo_mtu_is_refused_only_where_the_driver_is_known_to_refuse_it() {
        let allows = |driver, mtu, xdp_features| {
            let nic = Nic {
                xdp_features,
                ..nic(driver, [0; 3], [0; 3])
            };
            nic.check_mtu(mtu).is_ok()
        };
        for (driver, most) in [("igb", 3046), ("ixgbe", 3050), ("igc", 1500)] {
            assert!(
                allows(driver, most, None) && !allows(driver, most + 1, None),
                "{driver}"
            );
        }
        assert!(allows("ena", 9000, None), "the kernel is too old to tell");
        assert!(allows("ena", 3498, Some(0)) && !allows("ena", 3499, Some(0)));
        assert!(allows("mana", 3506, Some(0)) && !allows("mana", 3507, Some(0)));
        assert!(allows("ena", 9000, Some(XDP_MULTI_BUFFER)));
    }

    #[test]
    fn gve_is_told_to_change_the_buffers_that_it_refuses() {
        let advice = |driver, buffer_len, splits_headers| {
            let mut nic = nic(driver, [8, 8, 0], [16, 16, 0]);
            (nic.rings.buffer_len, nic.rings.splits_headers) = (buffer_len, splits_headers);
            let line = nic.check_buffers().err()?.to_string();
            Some(
                line.split_once("ethtool -G eth0 ")?
                    .1
                    .trim_end_matches('`')
                    .to_owned(),
            )
        };
        assert_eq!(advice("gve", Some(4096), false).unwrap(), "rx-buf-len 2048");
        assert_eq!(advice("gve", None, true).unwrap(), "tcp-data-split off");
        assert_eq!(
            advice("gve", Some(4096), true).unwrap(),
            "rx-buf-len 2048 tcp-data-split off"
        );
        assert_eq!(advice("gve", Some(2048), false), None);
        assert_eq!(advice("bnxt_en", Some(4096), true), None);
    }

    #[test]
    fn igb_speaks_of_the_frame_size_when_the_mtu_is_too_large() {
        let message = "igb: The RX buffer size is too small for the frame size";
        assert_eq!(
            nic("igb", [0, 0, 2], [0, 0, 8]).attach_remedy(message),
            "run `ip link set eth0 mtu 1500`"
        );
    }

    #[test]
    fn cloud_drivers_get_the_command_that_they_need() {
        let ena = nic("ena", [0, 0, 8], [0, 0, 8]);
        let message =
            "ena: Failed to set xdp program, there is no enough space for allocating XDP queues";
        assert_eq!(
            ena.attach_remedy(message),
            "run `ethtool -L eth0 combined 4`"
        );
        assert_eq!(nic("ena", [0, 0, 4], [0, 0, 8]).queue_remedy(), None);

        let gve = nic("gve", [16, 16, 0], [16, 16, 0]);
        assert_eq!(
            gve.attach_remedy("Invalid argument"),
            "run `ethtool -L eth0 rx 8 tx 8`"
        );
        let message = "gve: XDP is not supported on this queue format.";
        assert!(!gve.attach_remedy(message).contains("ethtool"));

        let virtio = nic("virtio_net", [0, 0, 2], [0, 0, 2]);
        let remedy = virtio
            .attach_remedy("virtio_net: Can't set XDP while host is implementing GRO_HW/CSUM");
        assert!(
            remedy.contains("ethtool -K eth0 lro off rx-gro-hw off")
                && remedy.contains("hypervisor")
        );
    }

    /// Empty if zero-copy mode is safe.
    fn remedy(
        driver: &str,
        [queues, most]: [u32; 2],
        interrupts: u32,
        possible_cpus: u32,
    ) -> String {
        let nic = Nic {
            interrupts,
            possible_cpus,
            ..nic(driver, [0, 0, queues], [0, 0, most])
        };
        Hazard::of(&nic).map_or_else(String::new, |hazard| hazard.remedy(&nic))
    }

    #[test]
    fn igb_needs_one_interrupt_for_both_directions() {
        assert_eq!(remedy("igb", [8, 8], 9, 2), "");
        assert!(remedy("igb", [4, 8], 9, 2).contains("ethtool -L eth0 combined 8"));
        assert!(remedy("igb", [2, 2], 5, 2).contains("NIC"));
        assert!(remedy("igb", [8, 8], 0, 2).contains("/sys"));
    }

    #[test]
    fn ice_needs_a_queue_for_each_possible_cpu() {
        assert_eq!(remedy("ice", [32, 32], 40, 32), "");
        assert!(remedy("ice", [16, 32], 40, 32).contains("ethtool -L eth0 combined 32"));
        assert!(remedy("ice", [32, 32], 40, 128).contains("nr_cpus=32"));
    }

    #[test]
    fn ixgbe_needs_an_interrupt_for_each_possible_cpu() {
        assert_eq!(remedy("ixgbe", [63, 63], 64, 63), "");
        assert_eq!(remedy("ixgbe", [4, 16], 5, 16), "", "XDP brings more");
        assert!(remedy("ixgbe", [63, 63], 64, 64).contains("nr_cpus=63"));
        assert!(remedy("ixgbe", [8, 8], 9, 16).contains("nr_cpus=8"));
        assert!(remedy("ixgbe", [16, 16], 11, 16).contains("nr_cpus=10"));
        assert!(remedy("ixgbe", [16, 16], 0, 16).contains("/sys"));
    }

    #[test]
    fn mlx5_needs_striding_rq_off() {
        let hazard = |has_striding_rq| {
            let mlx5 = Nic {
                has_striding_rq,
                ..nic("mlx5_core", [0, 0, 8], [0, 0, 8])
            };
            Hazard::of(&mlx5)
        };
        assert_eq!(hazard(Some(false)), None);
        assert_eq!(
            [Some(true), None].map(hazard),
            [Some(Hazard::StridingRq); 2]
        );
    }
}
