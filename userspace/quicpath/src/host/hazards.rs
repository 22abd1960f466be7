//! Settings of a NIC under which its driver's zero-copy mode corrupts memory or crashes the kernel.
//! They rule that mode out even if it is asked for. Each is a function of facts alone.

use super::nic::{Nic, STRIDING_RQ};
use crate::error::Error;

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
    /// `cpus` counts the possible ones, as the drivers do. What is unknown counts as the worse case.
    pub(crate) fn of(nic: &Nic, cpus: u32) -> Option<Self> {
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

    fn nic(driver: &str, queues: u32, most: u32, interrupts: u32) -> Nic {
        let mut nic = Nic {
            name: "eth0".into(),
            driver: driver.into(),
            interrupts,
            ..Nic::default()
        };
        (nic.active.combined, nic.most.combined) = (queues, most);
        nic
    }

    /// Empty if zero-copy mode is safe.
    fn remedy(nic: Nic, cpus: u32) -> String {
        Hazard::of(&nic, cpus).map_or_else(String::new, |hazard| hazard.remedy(&nic))
    }

    #[test]
    fn igb_needs_one_interrupt_for_both_directions() {
        assert_eq!(remedy(nic("igb", 8, 8, 9), 2), "");
        assert!(remedy(nic("igb", 4, 8, 9), 2).contains("ethtool -L eth0 combined 8"));
        assert!(remedy(nic("igb", 2, 2, 5), 2).contains("NIC"));
        assert!(remedy(nic("igb", 8, 8, 0), 2).contains("/sys"));
    }

    #[test]
    fn ice_needs_a_queue_for_each_possible_cpu() {
        assert_eq!(remedy(nic("ice", 32, 32, 40), 32), "");
        assert!(remedy(nic("ice", 16, 32, 40), 32).contains("ethtool -L eth0 combined 32"));
        assert!(remedy(nic("ice", 32, 32, 40), 128).contains("nr_cpus=32"));
    }

    #[test]
    fn ixgbe_needs_an_interrupt_for_each_possible_cpu() {
        assert_eq!(remedy(nic("ixgbe", 63, 63, 64), 63), "");
        assert_eq!(remedy(nic("ixgbe", 4, 16, 5), 16), "", "XDP brings more");
        assert!(remedy(nic("ixgbe", 63, 63, 64), 64).contains("nr_cpus=63"));
        assert!(remedy(nic("ixgbe", 8, 8, 9), 16).contains("nr_cpus=8"));
        assert!(remedy(nic("ixgbe", 16, 16, 11), 16).contains("nr_cpus=10"));
        assert!(remedy(nic("ixgbe", 16, 16, 0), 16).contains("/sys"));
    }

    #[test]
    fn mlx5_needs_striding_rq_off() {
        let hazard = |has_striding_rq| {
            let mlx5 = Nic {
                has_striding_rq,
                ..nic("mlx5_core", 8, 8, 9)
            };
            Hazard::of(&mlx5, 64)
        };
        assert_eq!(hazard(Some(false)), None);
        assert_eq!(
            [Some(true), None].map(hazard),
            [Some(Hazard::StridingRq); 2]
        );
    }
}
