//! Chooses between zero-copy and copy mode, and the size of each one's frames. The start, every
//! later change of the interface and the doctor all decide here.

use super::{layout::FrameSize, plan::Plan};
use crate::{
    bpf::steering::xdp_features,
    error::Error,
    host::{
        drivers::{Driver, XskMode, ZeroCopySupport},
        link::Link,
        nic::{Nic, XDP_ZERO_COPY},
        privilege,
    },
    packet::headers::{ETHERNET_LEN, VLAN_TAG_LEN},
};

/// Whether the NIC reads and writes the UMEM itself.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ZeroCopy {
    /// On the drivers that quicpath is tested on in this mode: virtio_net and igb.
    #[default]
    Auto,
    /// On any driver. It is an error if AF_XDP or the driver cannot, or not at the interface's MTU.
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
    Mtu,
}

impl Modes {
    /// Fails if not even copy mode can hold the MTU.
    pub(crate) fn of(choice: ZeroCopy, link: &Link, nic: &Nic) -> Result<Self, Error> {
        let driver = Driver::named(&nic.driver);
        let zero_copy = match choice {
            ZeroCopy::Off => Err(Obstacle::TurnedOff),
            ZeroCopy::Auto if driver.support != ZeroCopySupport::Tested => {
                Err(Obstacle::UntestedDriver)
            }
            _ => FrameSize::for_zero_copy(driver, link.mtu).ok_or(Obstacle::Mtu),
        };
        Ok(Self {
            copy: copy_frame_size(link)?,
            zero_copy,
        })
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

/// The kernel copies into the whole of a frame, and the XDP program passes up what is longer.
fn copy_frame_size(link: &Link) -> Result<FrameSize, Error> {
    const LINK_HEADER: u32 = (ETHERNET_LEN + VLAN_TAG_LEN) as u32;
    let Link { name, mtu, .. } = link;
    FrameSize::holding(mtu.saturating_add(LINK_HEADER)).ok_or_else(|| {
        let most = u32::from(FrameSize::LARGEST.capacity()) - LINK_HEADER;
        Error::unavailable(
            format!("the MTU of {name} is {mtu}, and AF_XDP frames hold at most {most}"),
            format!("run `ip link set {name} mtu 1500`, or use another back end"),
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn modes(choice: ZeroCopy, driver: &str, mtu: u32) -> Modes {
        let link = Link {
            mtu,
            ..Link::default()
        };
        let nic = Nic {
            driver: driver.into(),
            ..Nic::default()
        };
        Modes::of(choice, &link, &nic).unwrap()
    }

    #[test]
    fn only_tested_drivers_get_zero_copy_unasked() {
        for driver in ["virtio_net", "igb"] {
            assert!(modes(ZeroCopy::Auto, driver, 1500).zero_copy.is_ok());
        }
        for driver in ["igc", "ixgbe", "i40e", "ice", "mlx5_core", "gve", ""] {
            assert_eq!(
                modes(ZeroCopy::Auto, driver, 1500).zero_copy,
                Err(Obstacle::UntestedDriver)
            );
            assert!(modes(ZeroCopy::On, driver, 1500).zero_copy.is_ok());
        }
    }

    #[test]
    fn copy_mode_has_the_same_frames_on_every_driver() {
        for driver in ["veth", "igb", "virtio_net"] {
            let capacity = |mtu| modes(ZeroCopy::Auto, driver, mtu).copy.capacity();
            assert_eq!([1774, 1775, 3822].map(capacity), [1792, 3840, 3840]);
        }
    }
}
