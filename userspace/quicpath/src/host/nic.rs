//! What a NIC's driver reports. Nothing here changes a setting.

use std::{collections::BTreeSet, fs, io};

use super::{
    ethtool::{Ethtool, ReceiveRings, ethtool, has_offload, has_private_flag, rss_table, text},
    link::Link,
    sys::libbpf,
};
use crate::error::Error;

/// Bits of `enum netdev_xdp_act`.
pub(crate) const XDP_BASIC_AND_REDIRECT: u64 = 0b11;
pub(crate) const XDP_ZERO_COPY: u64 = 1 << 3;
pub(crate) const XDP_MULTI_BUFFER: u64 = 1 << 5;

/// A private flag of mlx5, which is on by default.
pub(super) const STRIDING_RQ: &str = "rx_striding_rq";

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
    /// Kernels before 6.3 do not tell.
    pub(crate) xdp_features: Option<u64>,
    /// Some drivers make an XDP ring for each.
    pub(crate) possible_cpus: u32,
    /// The driver could not be asked, as when no descriptor is left. The counts mean nothing then.
    pub(crate) is_unreadable: bool,
}

impl Nic {
    /// What the driver does not tell stays empty.
    pub(crate) fn of(link: &Link) -> Self {
        let name = &*link.name;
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
            xdp_features: libbpf::xdp_features(link.index).filter(|_| kernel_is_at_least([6, 3])),
            possible_cpus: libbpf::possible_cpus(),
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

    pub(crate) fn sending_queues(&self) -> u32 {
        (self.active.tx + self.active.combined).max(1)
    }

    /// Only the driver's report shows that a frame has passed the last of the host's hooks.
    pub(crate) fn check_send_reports(&self) -> Result<(), Error> {
        let name = &self.name;
        match ethtool(name, Ethtool::Timestamps, 0) {
            Ok(reply) if reply[1] & libc::SOF_TIMESTAMPING_TX_SOFTWARE == 0 => {
                Err(Error::unavailable(
                    format!("the driver of {name} does not report the frames that it sends"),
                    "use a kernel on which `ethtool -T` shows software-transmit",
                ))
            }
            _ => Ok(()),
        }
    }

    /// What the driver advertises, where the kernel tells.
    pub(crate) fn offers(&self, features: u64) -> Option<bool> {
        self.xdp_features.map(|bits| bits & features == features)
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

    /// It has a file for each interrupt of a PCI device, named by its number.
    pub(super) fn interrupts_folder(&self) -> String {
        format!("/sys/bus/pci/devices/{}/msi_irqs", self.bus_address)
    }
}

pub(crate) fn kernel_is_at_least(version: [u32; 2]) -> bool {
    let system = rustix::system::uname();
    (system.release().to_string_lossy().split(['.', '-']))
        .map_while(|number| number.parse::<u32>().ok())
        .ge(version)
}

/// Whether the NIC takes the tag off a frame before XDP sees it.
pub(super) fn strips_vlan_tags(name: &str) -> bool {
    const ETH_FLAG_RXVLAN: u32 = 1 << 8;
    ethtool(name, Ethtool::Flags, 0).is_ok_and(|reply| reply[1] & ETH_FLAG_RXVLAN != 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_queues_of_the_rss_table_are_used_unless_there_are_flow_rules() {
        let mut ixgbe = Nic::default();
        ixgbe.active.combined = 63;
        let table = Vec::from_iter((0..128).map(|entry| entry % 16));
        assert_eq!(ixgbe.queues_among(&table, 0), Vec::from_iter(0..16));
        assert_eq!(ixgbe.queues_among(&[9, 4, 9, 70], 0), [4, 9]);
        assert_eq!(ixgbe.queues_among(&table, 1).len(), 63);
        assert_eq!(ixgbe.queues_among(&[], 0).len(), 63);
    }
}
