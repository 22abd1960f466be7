//! Chooses between zero-copy and copy mode, and the size of each one's frames. The start, every
//! later change of the interface and the doctor all decide here.

use super::{
    layout::{FrameSize, LARGEST_SINGLE_BUFFER_MTU},
    plan::Plan,
};
use crate::{
    bpf::{slot::Slot, steering::xdp_features},
    error::Error,
    host::{
        drivers::{Driver, XskMode, ZeroCopySupport},
        link::Link,
        nic::{Nic, XDP_MULTI_BUFFER, XDP_ZERO_COPY},
        privilege,
    },
};

/// Whether the NIC reads and writes the UMEM itself.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ZeroCopy {
    /// On the drivers that quicpath has found sound in this mode: ice, i40e, ixgbe, and igb with
    /// paired queues. Should the NIC lose packets all the same, the datapath steps down by itself.
    #[default]
    Auto,
    /// On any driver. It is an error if AF_XDP or the driver cannot, or not at the interface's MTU,
    /// or if the queues are set up in a way that is known to crash the kernel.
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
    UntestedDriver,
    FaultyDriver(&'static str),
    UnpairedQueues,
    LinkDown,
    Mtu,
    SharedHook,
}

impl Modes {
    /// Fails if the driver allows no XDP at this MTU.
    pub(crate) fn of(choice: ZeroCopy, link: &Link, nic: &Nic) -> Result<Self, Error> {
        let driver = Driver::named(&nic.driver);
        check_mtu(link, driver, xdp_features(link))?;
        let zero_copy = match (choice, driver.support) {
            (ZeroCopy::Off, _) => Err(Obstacle::TurnedOff),
            (ZeroCopy::Auto, ZeroCopySupport::Faulty(fault)) => Err(Obstacle::FaultyDriver(fault)),
            (ZeroCopy::Auto, ZeroCopySupport::Unchecked | ZeroCopySupport::Absent) => {
                Err(Obstacle::UntestedDriver)
            }
            _ if nic.has_unpaired_queues() => Err(Obstacle::UnpairedQueues),
            // ice takes the length of its buffers from the last time that it was up.
            (ZeroCopy::Auto, _) if !link.is_up => Err(Obstacle::LinkDown),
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

    /// Turns the plan for copy mode into the one for zero-copy mode, or says what forbids that.
    pub(crate) fn zero_copy_plan<'a>(self, link: &Link, copy: Plan<'a>) -> Result<Plan<'a>, Error> {
        let frame_size = (self.zero_copy).map_err(|obstacle| obstacle.explain(link, copy.nic))?;
        let plan = Plan {
            frame_size,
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
            Self::UntestedDriver => Error::unavailable(
                format!(
                    "quicpath's zero-copy mode is untested on the driver of {name} ({}), and a fault could cut the host off",
                    nic.driver
                ),
                "to try it, use `--zero-copy on` or `ZeroCopy::On`",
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
            Self::UnpairedQueues => nic.unpaired_queues(),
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
        .or(lacks_multi_buffer.then_some(LARGEST_SINGLE_BUFFER_MTU))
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

    fn modes(choice: ZeroCopy, driver: &str, mtu: u32) -> Modes {
        let link = Link {
            mtu,
            is_up: true,
            ..Link::default()
        };
        let nic = Nic {
            driver: driver.into(),
            ..Nic::default()
        };
        Modes::of(choice, &link, &nic).unwrap()
    }

    #[test]
    fn only_sound_drivers_get_zero_copy_unasked() {
        for driver in ["ice", "i40e", "ixgbe"] {
            assert!(modes(ZeroCopy::Auto, driver, 1500).allow_zero_copy());
        }
        for driver in ["virtio_net", "igc", "mlx5_core", "gve", "idpf", ""] {
            assert!(!modes(ZeroCopy::Auto, driver, 1500).allow_zero_copy());
            assert!(modes(ZeroCopy::On, driver, 1500).allow_zero_copy());
        }
    }

    #[test]
    fn an_igb_whose_interrupts_are_unknown_gets_no_zero_copy() {
        for choice in [ZeroCopy::Auto, ZeroCopy::On] {
            let zero_copy = modes(choice, "igb", 1500).zero_copy;
            assert_eq!(zero_copy, Err(Obstacle::UnpairedQueues));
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
        let allows = |driver, mtu, features| {
            check_mtu(
                &Link {
                    mtu,
                    ..Link::default()
                },
                Driver::named(driver),
                features,
            )
            .is_ok()
        };
        for (driver, most) in [("igb", 3046), ("ixgbe", 3050), ("igc", 1500)] {
            assert!(
                allows(driver, most, None) && !allows(driver, most + 1, None),
                "{driver}"
            );
        }
        assert!(allows("ena", 9000, None), "the kernel is too old to tell");
        assert!(!allows("ena", 9000, Some(0)));
        assert!(allows("ena", 9000, Some(XDP_MULTI_BUFFER)));
    }
}
