//! What a NIC's driver reports, and what would make it accept XDP. Nothing here changes a setting.

use std::{collections::BTreeSet, fs, io};

use super::{
    drivers::XskMode,
    receive_rings::ReceiveRings,
    sys::ethtool::{Ethtool, ethtool, has_offload, has_private_flag, rss_table, text},
};
use crate::error::Error;

/// Bits of `enum netdev_xdp_act`.
pub(crate) const XDP_BASIC_AND_REDIRECT: u64 = 0b11;
pub(crate) const XDP_ZERO_COPY: u64 = 1 << 3;
pub(crate) const XDP_MULTI_BUFFER: u64 = 1 << 5;

/// A private flag of mlx5, which is on by default.
pub(crate) const STRIDING_RQ: &str = "rx_striding_rq";

/// Queue counts, as `ethtool -l` shows them.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Channels {
    pub(crate) rx: u32,
    pub(crate) tx: u32,
    pub(crate) combined: u32,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Nic {
    pub(crate) name: String,
    pub(crate) driver: String,
    pub(crate) version: String,
    /// Such as `0000:00:03.0`.
    pub(crate) bus_address: String,
    pub(crate) active: Channels,
    pub(crate) most: Channels,
    pub(crate) rings: ReceiveRings,
    /// Of a PCI device. Zero without `/sys`.
    pub(crate) interrupts: u32,
    /// Only mlx5 is asked.
    pub(crate) has_striding_rq: Option<bool>,
    /// The driver could not be asked, as when no descriptor is left. The counts mean nothing then.
    pub(crate) is_unreadable: bool,
}

impl Nic {
    /// What the driver does not tell stays empty.
    pub(crate) fn named(name: &str) -> Self {
        let replies =
            [Ethtool::DriverInfo, Ethtool::Channels].map(|request| ethtool(name, request, 0));
        let failed = |error: &io::Error| error.raw_os_error() != Some(libc::EOPNOTSUPP);
        let is_unreadable = replies
            .iter()
            .any(|reply| reply.as_ref().is_err_and(failed));
        let [info, channels] = replies.map(|reply| reply.unwrap_or([0; _]));
        let counts = |first: usize| Channels {
            rx: channels[first],
            tx: channels[first + 1],
            combined: channels[first + 3],
        };
        let rings = ReceiveRings::of(name);
        let lacks_descriptors =
            |error: &io::Error| matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE));
        let mut nic = Self {
            name: name.into(),
            driver: text(&info[1..9]),
            version: text(&info[9..17]),
            bus_address: text(&info[25..33]),
            most: counts(1),
            active: counts(5),
            // For any other error, the rings are merely unknown.
            is_unreadable: is_unreadable || rings.as_ref().is_err_and(lacks_descriptors),
            rings: rings.unwrap_or_default(),
            ..Self::default()
        };
        nic.interrupts = fs::read_dir(nic.interrupts_folder()).map_or(0, Iterator::count) as u32;
        if nic.driver == "mlx5_core" {
            nic.has_striding_rq = has_private_flag(name, STRIDING_RQ).ok();
        }
        nic
    }

    /// The receive queues in use. Netlink tells only how many are allocated.
    pub(crate) fn queues(&self) -> u32 {
        (self.active.rx + self.active.combined).max(1)
    }

    /// The numbers of the receive queues that packets can arrive on, in order. There is at least one.
    pub(crate) fn used_queues(&self) -> Vec<u32> {
        // In `struct ethtool_rxnfc`, after the flow's description.
        const RULE_COUNT: usize = if align_of::<u64>() == 8 { 46 } else { 45 };
        let rules = ethtool(&self.name, Ethtool::RuleCount, 0).map_or(0, |reply| reply[RULE_COUNT]);
        self.queues_among(&rss_table(&self.name).unwrap_or_default(), rules)
    }

    /// A flow rule may name any queue.
    fn queues_among(&self, rss_table: &[u32], flow_rules: u32) -> Vec<u32> {
        let active = 0..self.queues();
        let named: BTreeSet<u32> = (rss_table.iter().copied())
            .filter(|queue| active.contains(queue))
            .collect();
        if named.is_empty() || flow_rules > 0 {
            return active.collect();
        }
        named.into_iter().collect()
    }

    /// Whether the NIC itself cuts a GSO train into datagrams.
    pub(crate) fn segments_udp(&self) -> bool {
        has_offload(&self.name, "tx-udp-segmentation").unwrap_or(false)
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

    pub(crate) fn sending_queues(&self) -> u32 {
        (self.active.tx + self.active.combined).max(1)
    }

    /// Whether the NIC takes the tag off a frame before XDP sees it.
    pub(crate) fn strips_vlan_tags(&self) -> bool {
        const ETH_FLAG_RXVLAN: u32 = 1 << 8;
        ethtool(&self.name, Ethtool::Flags, 0).is_ok_and(|reply| reply[1] & ETH_FLAG_RXVLAN != 0)
    }

    /// Whether the driver says that it tells the kernel of each frame that it sends.
    pub(crate) fn reports_sends(&self) -> bool {
        let reply = ethtool(&self.name, Ethtool::Timestamps, 0);
        reply.map_or(true, |reply| {
            reply[1] & libc::SOF_TIMESTAMPING_TX_SOFTWARE != 0
        })
    }

    /// Whether UDP ports, over IPv4 and IPv6, go into the choice of a queue, if the driver tells.
    pub(crate) fn hashes_udp_ports(&self) -> Option<bool> {
        const UDP_FLOWS: [u32; 2] = [0x02, 0x06];
        const BOTH_PORTS: u32 = 1 << 6 | 1 << 7;
        let mut fields = BOTH_PORTS;
        for flow in UDP_FLOWS {
            let reply = ethtool(&self.name, Ethtool::FlowHash, flow).ok()?;
            // One half of this 64-bit field has the flags, whatever the byte order.
            fields &= reply[2] | reply[3];
        }
        Some(fields == BOTH_PORTS)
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

    pub(crate) fn would_borrow_queues(&self, cpus: u32) -> bool {
        self.can_borrow_queues() && self.active.combined + cpus <= self.most.combined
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

    /// It has a file for each interrupt of a PCI device, named by its number.
    pub(super) fn interrupts_folder(&self) -> String {
        format!("/sys/bus/pci/devices/{}/msi_irqs", self.bus_address)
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

pub(crate) fn kernel_is_at_least(version: [u32; 2]) -> bool {
    let system = rustix::system::uname();
    (system.release().to_string_lossy().split(['.', '-']))
        .map_while(|number| number.parse::<u32>().ok())
        .ge(version)
}

#[cfg(test)]
mod tests {
    use super::*;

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
    fn only_the_queues_of_the_rss_table_are_used_unless_there_are_flow_rules() {
        let ixgbe = nic("ixgbe", [0, 0, 63], [0, 0, 63]);
        let table = Vec::from_iter((0..128).map(|entry| entry % 16));
        assert_eq!(ixgbe.queues_among(&table, 0), Vec::from_iter(0..16));
        assert_eq!(ixgbe.queues_among(&[9, 4, 9, 70], 0), [4, 9]);
        assert_eq!(ixgbe.queues_among(&table, 1).len(), 63);
        assert_eq!(ixgbe.queues_among(&[], 0).len(), 63);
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
}
