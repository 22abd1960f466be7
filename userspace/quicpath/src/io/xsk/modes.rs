//! Chooses between zero-copy and copy mode, and the size of each one's frames. The start, every
//! later change of the interface and the doctor all decide here.

use super::{layout::FrameSize, plan::Plan};
use crate::{
    bpf::{
        slot::Slot,
        steering::{possible_cpus, xdp_features},
    },
    error::Error,
    host::{
        drivers::{Driver, XskMode, ZeroCopySupport},
        hazards::Hazard,
        link::Link,
        nic::{Nic, XDP_MULTI_BUFFER, XDP_ZERO_COPY},
        privilege,
    },
};

/// Whether the NIC reads and writes the UMEM itself.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ZeroCopy {
    /// Only on a driver that quicpath's tests have run in this mode, which is igb with paired queues.
    /// Should the NIC lose packets all the same, the datapath steps down by itself.
    #[default]
    Auto,
    /// On any driver. It is an error if AF_XDP or the driver cannot, or not at the interface's MTU,
    /// or if the NIC is set up in a way that is known to corrupt memory or crash the kernel.
    /// `quicpath trial` checks a driver in this mode.
    On,
    /// Never.
    Off,
}

/// The frames that each mode needs on an interface, at its present MTU.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Modes {
    pub(crate) copy: FrameSize,
    zero_copy: Result<FrameSize, Obstacle>,
}

/// Why zero-copy mode is not to be tried.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Obstacle {
    TurnedOff,
    /// With what would still be in the way.
    UntestedDriver(Option<Hazard>),
    FaultyDriver(&'static str),
    Hazard(Hazard),
    LinkDown,
    Mtu,
    SharedHook,
}

impl Modes {
    /// Fails if the driver allows no XDP at this MTU.
    pub(crate) fn of(choice: ZeroCopy, link: &Link, nic: &Nic) -> Result<Self, Error> {
        Self::decide(choice, link, nic, xdp_features(link), possible_cpus())
    }

    fn decide(
        choice: ZeroCopy,
        link: &Link,
        nic: &Nic,
        features: Option<u64>,
        possible_cpus: u32,
    ) -> Result<Self, Error> {
        let (driver, hazard) = (Driver::named(&nic.driver), Hazard::of(nic, possible_cpus));
        check_mtu(link, driver, features)?;
        let zero_copy = match (choice, driver.support, hazard) {
            (ZeroCopy::Off, ..) => Err(Obstacle::TurnedOff),
            (ZeroCopy::Auto, ZeroCopySupport::Faulty(fault), _) => {
                Err(Obstacle::FaultyDriver(fault))
            }
            (ZeroCopy::Auto, ZeroCopySupport::Untested | ZeroCopySupport::Absent, _) => {
                Err(Obstacle::UntestedDriver(hazard))
            }
            (.., Some(hazard)) => Err(Obstacle::Hazard(hazard)),
            // A driver binds in zero-copy mode only while it is up.
            (ZeroCopy::Auto, ..) if !link.is_up => Err(Obstacle::LinkDown),
            _ => FrameSize::for_zero_copy(driver, link.mtu).ok_or(Obstacle::Mtu),
        };
        Ok(Self {
            copy: FrameSize::for_copy(link.mtu),
            zero_copy,
        })
    }

    /// Behind another program the watchdog cannot tell what the NIC loses, so `Auto` takes copy mode.
    pub(crate) fn behind(mut self, slot: Option<&Slot>, choice: ZeroCopy) -> Self {
        if slot.is_some() && choice == ZeroCopy::Auto && self.allow_zero_copy() {
            self.zero_copy = Err(Obstacle::SharedHook);
        }
        self
    }

    pub(crate) fn allow_zero_copy(self) -> bool {
        self.zero_copy.is_ok()
    }

    /// Whether the driver would receive every packet into zero-copy frames of this size.
    pub(super) fn can_keep(self, size: FrameSize) -> bool {
        self.zero_copy.is_ok_and(|needed| needed <= size)
    }

    /// Says what forbids zero-copy mode, as far as that shows without a bind.
    pub(crate) fn require_zero_copy(self, link: &Link, nic: &Nic) -> Result<FrameSize, Error> {
        (self.zero_copy).map_err(|obstacle| obstacle.explain(link, nic))
    }

    /// Turns the plan for copy mode into the one for zero-copy mode, or says what forbids that.
    pub(crate) fn zero_copy_plan<'a>(self, link: &Link, copy: Plan<'a>) -> Result<Plan<'a>, Error> {
        let plan = Plan {
            frame_size: self.require_zero_copy(link, copy.nic)?,
            mode: XskMode::ZeroCopy,
            ..copy
        };
        privilege::require_locked_memory(plan.locked_bytes())?;
        Ok(plan)
    }
}

impl Obstacle {
    fn explain(self, link: &Link, nic: &Nic) -> Error {
        let (Link { name, mtu, .. }, driver) = (link, Driver::named(&nic.driver));
        // No other remedy would help then.
        if driver.support == ZeroCopySupport::Absent || offers_zero_copy(link) == Some(false) {
            return nic.lacks_zero_copy();
        }
        match self {
            Self::TurnedOff => {
                Error::unavailable("zero-copy mode is turned off", "use `--zero-copy auto`")
            }
            Self::UntestedDriver(hazard) => Error::unavailable(
                format!(
                    "quicpath's zero-copy mode is untested on the driver of {name} ({}), and a fault could cut the host off",
                    nic.driver
                ),
                format!(
                    "{}check it with `quicpath trial serve --iface {name} --zero-copy on`, then use `--zero-copy on` or `ZeroCopy::On`",
                    hazard.map_or_else(String::new, |it| it.remedy(nic) + ", ")
                ),
            ),
            Self::FaultyDriver(fault) => Error::unavailable(
                format!(
                    "in zero-copy mode, the driver of {name} ({}) can {fault}",
                    nic.driver
                ),
                "to take that risk, use `--zero-copy on` or `ZeroCopy::On`",
            ),
            Self::SharedHook => Error::unavailable(
                format!(
                    "behind another XDP program, quicpath would not notice if {name} lost packets in that mode"
                ),
                "to take that risk, use `--zero-copy on` or `ZeroCopy::On`",
            ),
            Self::Hazard(hazard) => hazard.explain(nic),
            Self::LinkDown => Error::unavailable(
                format!("{name} is down"),
                format!("run `ip link set {name} up`"),
            ),
            Self::Mtu => Error::unavailable(
                format!(
                    "the MTU of {name} is {mtu}, and its driver's zero-copy frames hold at most {}",
                    driver.mtu_within(FrameSize::LARGEST.capacity())
                ),
                format!("run `ip link set {name} mtu 1500`, or use copy mode"),
            ),
        }
    }
}

/// What the driver advertises, where the kernel tells.
pub(crate) fn offers_zero_copy(link: &Link) -> Option<bool> {
    xdp_features(link).map(|features| features & XDP_ZERO_COPY != 0)
}

/// A driver that receives each packet into one buffer cannot have XDP and jumbo frames together.
fn check_mtu(link: &Link, driver: Driver, features: Option<u64>) -> Result<(), Error> {
    let lacks_multi_buffer = features.is_some_and(|bits| bits & XDP_MULTI_BUFFER == 0);
    let Link { name, mtu, .. } = link;
    match driver
        .largest_xdp_mtu
        .or(lacks_multi_buffer.then_some(driver.largest_single_buffer_mtu))
    {
        Some(most) if *mtu > most => Err(Error::unavailable(
            format!("the MTU of {name} is {mtu}, and its driver's XDP allows at most {most}"),
            format!("run `ip link set {name} mtu 1500`, or use another back end"),
        )),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CPUS: u32 = 4;

    /// Set up so that no driver has a hazard.
    fn nic(driver: &str) -> Nic {
        let mut nic = Nic {
            name: "eth0".into(),
            driver: driver.into(),
            interrupts: CPUS + 1,
            has_striding_rq: Some(false),
            ..Nic::default()
        };
        (nic.active.combined, nic.most.combined) = (CPUS, CPUS);
        nic
    }

    fn link(mtu: u32) -> Link {
        Link {
            name: "eth0".into(),
            mtu,
            is_up: true,
            ..Link::default()
        }
    }

    fn modes(choice: ZeroCopy, driver: &str, mtu: u32) -> Modes {
        Modes::decide(choice, &link(mtu), &nic(driver), None, CPUS).unwrap()
    }

    #[test]
    fn only_a_driver_that_was_run_gets_zero_copy_unasked() {
        assert!(modes(ZeroCopy::Auto, "igb", 1500).allow_zero_copy());
        for driver in [
            "ice",
            "i40e",
            "ixgbe",
            "virtio_net",
            "igc",
            "mlx5_core",
            "gve",
            "idpf",
            "",
        ] {
            assert!(!modes(ZeroCopy::Auto, driver, 1500).allow_zero_copy());
            assert!(modes(ZeroCopy::On, driver, 1500).allow_zero_copy());
        }
    }

    #[test]
    fn a_hazard_rules_zero_copy_out_and_its_remedy_is_given_whatever_the_choice() {
        for (driver, remedy) in [
            ("igb", "combined 8"),
            ("ice", "nr_cpus=8"),
            ("ixgbe", "nr_cpus=8"),
            ("mlx5_core", "rx_striding_rq off"),
        ] {
            let (link, mut nic) = (link(1500), nic(driver));
            (nic.most.combined, nic.interrupts, nic.has_striding_rq) = (8, 9, Some(true));
            for choice in [ZeroCopy::Auto, ZeroCopy::On] {
                let modes = Modes::decide(choice, &link, &nic, None, 16).unwrap();
                let refusal = modes.require_zero_copy(&link, &nic).unwrap_err();
                assert!(refusal.to_string().contains(remedy), "{refusal}");
            }
        }
    }

    #[test]
    fn copy_mode_takes_small_frames_where_no_frame_holds_the_mtu() {
        for driver in ["veth", "ice", "virtio_net"] {
            let capacity = |mtu| modes(ZeroCopy::Auto, driver, mtu).copy.capacity();
            assert_eq!(
                [1774, 1775, 3506, 3507, 9000].map(capacity),
                [1792, 3840, 3840, 1792, 1792]
            );
        }
    }

    #[test]
    fn a_jumbo_mtu_is_refused_only_where_the_driver_is_known_to_refuse_it() {
        let allows =
            |driver, mtu, features| check_mtu(&link(mtu), Driver::named(driver), features).is_ok();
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
}
