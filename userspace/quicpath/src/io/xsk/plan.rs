//! Decides what AF_XDP can do on one NIC, from its facts, and changes nothing.
//!
//! The doctor prints these conditions, `--check` reports them, and the binder follows them at the
//! start and after each change of the interface.

use std::time::Duration;

use rustix::process::{Resource, getrlimit};

use super::{
    hook,
    layout::{FrameSize, SocketPlan},
};
use crate::{
    bpf::{Slot, steering::check_slot},
    error::Error,
    host::{
        devices::MAX_NICS,
        drivers::{Hazard, XskMode, ZeroCopySupport},
        link::{Kind, Link},
        memory::require_locked_memory,
        nic::{Nic, XDP_BASIC_AND_REDIRECT, XDP_ZERO_COPY},
        privilege,
    },
    packet::topology::{NicQueues, Topology},
};

/// The maps have room for this many, should the interface gain queues later.
const SPARE_QUEUES: u32 = 128;

/// On one NIC. Each takes a descriptor, and a megabyte or more.
const MOST_SOCKETS_FOR_SEATS: u64 = 1024;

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

#[derive(Debug, Clone)]
pub(crate) struct XskSettings {
    /// Each may stand for several NICs. Without any, the addresses decide.
    pub(crate) interfaces: Vec<String>,
    /// Whether a NIC that cannot have AF_XDP fails the start, even if others can.
    pub(crate) needs_every_nic: bool,
    /// Whether a veth may be left without the program while it gets bulk.
    pub(crate) may_step_aside: bool,
    /// If another program has the hook, and calls ours.
    pub(crate) slot: Option<Slot>,
    pub(crate) zero_copy: ZeroCopy,
    pub(crate) lease: Duration,
    pub(crate) busy_poll: bool,
    /// Whether to start without sockets if another program has the hook, and bind once it is free.
    pub(crate) may_await_hook: bool,
}

impl Default for XskSettings {
    fn default() -> Self {
        Self {
            interfaces: Vec::new(),
            needs_every_nic: false,
            may_step_aside: true,
            slot: None,
            zero_copy: ZeroCopy::Auto,
            // So that a new firewall rule holds within five seconds.
            lease: Duration::from_secs(4),
            busy_poll: false,
            may_await_hook: true,
        }
    }
}

/// One thing that AF_XDP asks of the host, and what was found.
pub(crate) struct Condition {
    pub(crate) name: &'static str,
    pub(crate) weight: Weight,
    pub(crate) found: Result<String, Error>,
}

/// What it means for AF_XDP if a condition is not met.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Weight {
    /// It is slower.
    Advised,
    /// It is not expected to serve. A start tries all the same: the hook may come free, and a driver
    /// gives its own reason only to an attach.
    Expected,
    /// It is not tried.
    Required,
}

impl Condition {
    pub(crate) fn new(name: &'static str, weight: Weight, found: Result<String, Error>) -> Self {
        Self {
            name,
            weight,
            found,
        }
    }

    /// What AF_XDP asks of this process, whatever the NIC.
    pub(crate) fn of_process() -> Vec<Self> {
        let required = |name, found| Self::new(name, Weight::Required, found);
        let held = privilege::require(privilege::FOR_XDP, "AF_XDP");
        // Without the capabilities, a refused call would be blamed on seccomp.
        let calls = held.is_ok().then(|| {
            privilege::require_bpf_call()?;
            privilege::require_xdp_socket()?;
            Ok("bpf and AF_XDP sockets are allowed".into())
        });
        let held = required("capabilities", held.map(|()| "enough for AF_XDP".into()));
        let calls = calls.map(|found| required("system_calls", found));
        [held].into_iter().chain(calls).collect()
    }

    /// A failure of `check` takes the place of what was found.
    fn requiring(self, check: Result<(), Error>) -> Self {
        match check {
            Ok(()) => self,
            Err(refusal) => Self::new(self.name, Weight::Required, Err(refusal)),
        }
    }

    /// Fails with the first that is required and not met.
    pub(crate) fn require(conditions: impl IntoIterator<Item = Self>) -> Result<(), Error> {
        let mut required = conditions
            .into_iter()
            .filter(|it| it.weight == Weight::Required);
        required.try_for_each(|condition| condition.found.map(drop))
    }
}

/// What a datapath wants of one NIC, and how that NIC is now.
#[derive(Clone)]
pub(crate) struct NicPlan {
    pub(super) settings: XskSettings,
    /// With the most queues that the maps have room for, on each NIC.
    pub(crate) capacity: Topology,
    /// Each worker's.
    cpus: Vec<usize>,
    /// The NIC's place among ours.
    pub(super) position: usize,
    pub(crate) link: Link,
    pub(crate) nic: Nic,
    /// The NIC's numbers of those that get sockets.
    queues: Vec<u32>,
    /// What the NICs before it count against the limit on locked memory.
    locked_before: u64,
}

/// All that the sockets depend on. When it changes, they are bound again.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Needs {
    pub(super) device: u32,
    queues: Vec<u32>,
    seats: u32,
    copy: FrameSize,
    zero_copy: Result<FrameSize, Obstacle>,
    /// The length of the driver's receive ring, if that would be filled with our frames.
    driver_ring: Option<u32>,
}

impl Needs {
    /// Whether the driver would receive every packet into the zero-copy frames of `bound`.
    pub(super) fn fit_frames_of(&self, bound: &Self) -> bool {
        matches!((self.zero_copy, bound.zero_copy), (Ok(needed), Ok(size)) if needed <= size)
    }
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
    NotOffered,
}

/// The name of the condition that holds if a NIC is to run in zero-copy mode.
pub(crate) const ZERO_COPY: &str = "zero_copy";

impl NicPlan {
    pub(crate) fn for_links(
        links: Vec<Link>,
        settings: &XskSettings,
        topology: Topology,
        cpus: &[usize],
    ) -> Vec<Self> {
        let nics = Vec::from_iter(links.iter().map(Nic::of));
        let queues = nics.iter().map(Nic::queues).fold(SPARE_QUEUES, u32::max);
        let mut locked_before = 0;
        let plan = |(position, (link, nic)): (usize, (Link, Nic))| {
            let plan = Self {
                settings: settings.clone(),
                capacity: Topology { queues, ..topology },
                cpus: cpus.into(),
                queues: nic.used_queues(),
                position,
                link,
                nic,
                locked_before,
            };
            if Condition::require(plan.socket_conditions()).is_ok() {
                locked_before += plan.locked_bytes();
            }
            plan
        };
        links.into_iter().zip(nics).enumerate().map(plan).collect()
    }

    /// Fails with the reason why none of these NICs is to be tried, or one that is needed.
    pub(crate) fn require_enough(nics: &[Self]) -> Result<(), Error> {
        let mut verdicts =
            Vec::from_iter(nics.iter().map(|it| Condition::require(it.conditions())));
        let needs_all = nics.iter().any(|it| it.settings.needs_every_nic);
        if !needs_all && verdicts.iter().any(Result::is_ok) {
            verdicts.clear();
        }
        verdicts.into_iter().collect()
    }

    /// Fails if this NIC has no room for its seats.
    pub(super) fn check_seats(&self) -> Result<(), Error> {
        let (seats, queues) = (self.capacity.seats, self.queues.len() as u32);
        // The program needs descriptors too, and so do the other NICs.
        let share = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 4;
        let most = share.min(MOST_SOCKETS_FOR_SEATS);
        if u64::from(seats * queues) > most {
            return Err(Error::unavailable(
                format!(
                    "{seats} endpoints on the {queues} queues of {} would take over {most} AF_XDP sockets",
                    self.link.name
                ),
                if most < MOST_SOCKETS_FOR_SEATS {
                    "raise `ulimit -n`"
                } else {
                    "use fewer endpoints or queues, or `Datapath::serve` for one on each core"
                },
            ));
        }
        Ok(())
    }

    /// The plan for the same wishes, on the NIC as it is now.
    pub(super) fn renewed(&self, link: &Link) -> Self {
        let (link, nic) = (link.clone(), Nic::of(link));
        let mut queues = nic.used_queues();
        queues.retain(|&number| number < self.capacity.queues);
        Self {
            link,
            nic,
            queues,
            ..self.clone()
        }
    }

    pub(crate) fn conditions(&self) -> impl Iterator<Item = Condition> {
        self.socket_conditions().chain([self.hook_condition()])
    }

    /// All but the hook's, which a binder may hold already.
    pub(super) fn socket_conditions(&self) -> impl Iterator<Item = Condition> {
        use Weight::{Expected, Required};

        let mtu = self.link.mtu;
        let conditions = [
            Condition::new("xdp_features", Expected, self.describe_features())
                .requiring(self.check_device()),
            Condition::new("queues", Expected, self.describe_queues())
                .requiring(self.check_queues()),
            Condition::new(
                "mtu",
                Required,
                self.nic.check_mtu(mtu).map(|()| mtu.to_string()),
            ),
            Condition::new("memlock", Required, self.describe_memory()),
        ];
        conditions.into_iter().chain(self.zero_copy_condition())
    }

    /// Unlike the conditions, it does not depend on privileges.
    pub(super) fn needs(&self) -> Result<Needs, Error> {
        self.check_device()?;
        self.nic.check_mtu(self.link.mtu)?;
        self.check_queues()?;
        let zero_copy = self.zero_copy_frames();
        Ok(Needs {
            device: self.link.index,
            queues: self.queues.clone(),
            seats: self.capacity.seats,
            copy: FrameSize::for_copy(self.link.mtu),
            zero_copy,
            driver_ring: self.nic.rings.len.filter(|_| zero_copy.is_ok()),
        })
    }

    pub(super) fn in_copy_mode(&self) -> SocketPlan<'_> {
        SocketPlan {
            nic: &self.nic,
            topology: Topology {
                queues: self.queues.len() as u32,
                ..self.capacity
            },
            queues: NicQueues {
                position: self.position,
                interface: self.link.index,
                numbers: &self.queues,
            },
            cpus: &self.cpus,
            frame_size: FrameSize::for_copy(self.link.mtu),
            mode: XskMode::Copy,
            busy_poll: self.settings.busy_poll,
        }
    }

    /// Or what forbids that mode, as far as that shows without a bind.
    pub(super) fn in_zero_copy_mode(&self) -> Result<SocketPlan<'_>, Error> {
        let sockets = SocketPlan {
            frame_size: self
                .zero_copy_frames()
                .map_err(|it| it.explain(&self.link, &self.nic))?,
            mode: XskMode::ZeroCopy,
            ..self.in_copy_mode()
        };
        require_locked_memory(sockets.locked_bytes())?;
        Ok(sockets)
    }

    fn zero_copy_frames(&self) -> Result<FrameSize, Obstacle> {
        use ZeroCopySupport::{Absent, Faulty, Untested};

        let (choice, driver) = (self.settings.zero_copy, self.nic.known_driver());
        match (choice, driver.support, Hazard::of(&self.nic)) {
            (ZeroCopy::Off, ..) => Err(Obstacle::TurnedOff),
            (ZeroCopy::Auto, Faulty(fault), _) => Err(Obstacle::FaultyDriver(fault)),
            (ZeroCopy::Auto, Untested | Absent, hazard) => Err(Obstacle::UntestedDriver(hazard)),
            (.., Some(hazard)) => Err(Obstacle::Hazard(hazard)),
            // A driver binds in zero-copy mode only while it is up.
            (ZeroCopy::Auto, ..) if !self.link.is_up => Err(Obstacle::LinkDown),
            // Behind another program, the watchdog cannot tell what the NIC loses.
            (ZeroCopy::Auto, ..) if self.settings.slot.is_some() => Err(Obstacle::SharedHook),
            _ if self.nic.offers(XDP_ZERO_COPY) == Some(false) => Err(Obstacle::NotOffered),
            _ => FrameSize::for_zero_copy(driver, self.link.mtu).ok_or(Obstacle::Mtu),
        }
    }

    /// `None` where nobody insists on that mode, and there is none to be had or to be tried.
    fn zero_copy_condition(&self) -> Option<Condition> {
        let is_untested = self.nic.known_driver().support == ZeroCopySupport::Untested;
        let weight = match self.settings.zero_copy {
            ZeroCopy::On => Weight::Required,
            ZeroCopy::Auto if self.nic.offers(XDP_ZERO_COPY).unwrap_or(is_untested) => {
                Weight::Advised
            }
            _ => return None,
        };
        let (weight, found) = match self.in_zero_copy_mode() {
            // Only an attach shows for certain whether it does.
            Ok(_) if self.nic.would_borrow_queues() => {
                (Weight::Advised, Err(self.nic.borrowed_queues()))
            }
            sockets => (
                weight,
                sockets.map(|it| format!("with frames of {}", it.frame_size)),
            ),
        };
        Some(Condition::new(ZERO_COPY, weight, found))
    }

    fn hook_condition(&self) -> Condition {
        let (link, slot) = (&self.link, self.settings.slot.as_ref());
        Condition::new("xdp_program", Weight::Expected, hook::describe(link, slot))
            .requiring(slot.map_or(Ok(()), |slot| check_slot(slot, &link.name)))
    }

    /// Refuses devices whose frames no AF_XDP socket of theirs could get.
    fn check_device(&self) -> Result<(), Error> {
        let (link, nic, name) = (&self.link, &self.nic, &self.link.name);
        if !link.is_ethernet {
            return Err(Error::unavailable(
                format!("{name} is not an Ethernet interface"),
                "name the NIC, or use another back end",
            ));
        }
        if matches!(link.kind, Kind::Bond | Kind::Bridge | Kind::Vrf) {
            return Err(Error::unavailable(
                format!(
                    "XDP runs on the NICs under {name}, and it has none or more than {MAX_NICS}"
                ),
                "name the port that clients arrive on, or use another back end",
            ));
        }
        // It accepts the program and runs it on its port, where every redirect would be a drop.
        if nic.driver == "hv_netvsc" {
            return Err(Error::unavailable(
                format!("{name} bundles other devices, and an AF_XDP socket is bound to one"),
                "name its active port, or use another back end",
            ));
        }
        nic.check_buffers()
    }

    fn check_queues(&self) -> Result<(), Error> {
        if self.queues.is_empty() {
            let name = &self.link.name;
            let cause = format!("{name} uses only queues that it has gained since the start");
            return Err(Error::unavailable(cause, "take over with a new process"));
        }
        Ok(())
    }

    fn describe_features(&self) -> Result<String, Error> {
        let offers = [XDP_BASIC_AND_REDIRECT, XDP_ZERO_COPY].map(|it| self.nic.offers(it));
        match offers {
            [None, _] => Ok(
                "not reported before Linux 6.3, so only a start can confirm the choice below"
                    .into(),
            ),
            [_, Some(true)] => Ok("native XDP, with zero-copy".into()),
            [Some(true), _] => Ok("native XDP, without zero-copy".into()),
            _ => Err(Error::unavailable(
                "the driver offers no native XDP with redirection",
                self.nic.attach_remedy("not supported"),
            )),
        }
    }

    fn describe_queues(&self) -> Result<String, Error> {
        let (nic, used) = (&self.nic, self.queues.len());
        let most = nic.most.rx.max(nic.most.combined).max(1);
        let mut detail = format!("{} of {most} active", nic.queues());
        if used < nic.queues() as usize {
            detail += &format!(", of which RSS uses {used}");
        }
        match nic.queue_remedy() {
            Some(remedy) => Err(Error::unavailable(
                detail + ", and XDP needs half of them free",
                remedy,
            )),
            None => Ok(detail),
        }
    }

    /// There must be room for copy mode in any case, to have it to fall back on.
    fn locked_bytes(&self) -> u64 {
        let for_zero_copy = self.in_zero_copy_mode().map_or(0, SocketPlan::locked_bytes);
        self.in_copy_mode().locked_bytes().max(for_zero_copy)
    }

    pub(super) fn describe_memory(&self) -> Result<String, Error> {
        let bytes = self.locked_before + self.locked_bytes();
        require_locked_memory(bytes)?;
        Ok(format!("allows the {} KiB that AF_XDP needs", bytes / 1024))
    }
}

impl Obstacle {
    fn explain(self, link: &Link, nic: &Nic) -> Error {
        let (Link { name, mtu, .. }, driver) = (link, nic.known_driver());
        // No other remedy would help then.
        if driver.support == ZeroCopySupport::Absent || nic.offers(XDP_ZERO_COPY) == Some(false) {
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
            Self::NotOffered => nic.lacks_zero_copy(),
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

#[cfg(test)]
mod tests {
    use super::*;

    /// Set up so that no driver has a hazard.
    fn plan(zero_copy: ZeroCopy, driver: &str) -> NicPlan {
        let mut nic = Nic {
            name: "eth0".into(),
            driver: driver.into(),
            interrupts: 5,
            has_striding_rq: Some(false),
            possible_cpus: 4,
            ..Nic::default()
        };
        (nic.active.combined, nic.most.combined) = (4, 4);
        NicPlan {
            settings: XskSettings {
                zero_copy,
                ..XskSettings::default()
            },
            capacity: Topology {
                listeners: 1,
                workers: 1,
                queues: SPARE_QUEUES,
                ..Topology::default()
            },
            cpus: vec![0],
            position: 0,
            link: Link {
                mtu: 1500,
                is_up: true,
                is_ethernet: true,
                ..Link::default()
            },
            nic,
            // With no queue it needs no locked memory, whoever runs the test.
            queues: Vec::new(),
            locked_before: 0,
        }
    }

    #[test]
    fn only_a_driver_that_was_run_gets_zero_copy_unasked() {
        assert!(plan(ZeroCopy::Auto, "igb").zero_copy_frames().is_ok());
        for driver in "ice i40e ixgbe virtio_net igc mlx5_core gve idpf unlisted".split(' ') {
            assert!(plan(ZeroCopy::Auto, driver).zero_copy_frames().is_err());
            assert!(plan(ZeroCopy::On, driver).zero_copy_frames().is_ok());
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
            for choice in [ZeroCopy::Auto, ZeroCopy::On] {
                let mut plan = plan(choice, driver);
                let nic = &mut plan.nic;
                (nic.most.combined, nic.interrupts, nic.possible_cpus) = (8, 9, 16);
                nic.has_striding_rq = Some(true);
                let refusal = plan.in_zero_copy_mode().err().unwrap();
                assert!(refusal.to_string().contains(remedy), "{refusal}");
            }
        }
    }

    #[test]
    fn behind_another_program_zero_copy_must_be_asked_for() {
        let frames = |choice| {
            let mut plan = plan(choice, "igb");
            plan.settings.slot = Some(Slot {
                map: "/sys/fs/bpf/next".into(),
                index: 0,
            });
            plan.zero_copy_frames()
        };
        assert_eq!(frames(ZeroCopy::Auto), Err(Obstacle::SharedHook));
        assert!(frames(ZeroCopy::On).is_ok());
    }

    #[test]
    fn what_a_driver_does_not_advertise_is_left_to_the_attach_unless_it_is_zero_copy() {
        let unmet = |choice| {
            let mut plan = plan(choice, "ice");
            plan.nic.xdp_features = Some(0);
            let unmet = plan
                .conditions()
                .filter(|it| it.found.is_err() && it.name != "queues");
            Vec::from_iter(unmet.map(|it| (it.name, it.weight == Weight::Required)))
        };
        assert_eq!(unmet(ZeroCopy::Auto), [("xdp_features", false)]);
        assert_eq!(
            unmet(ZeroCopy::On),
            [("xdp_features", false), ("zero_copy", true)]
        );
    }
}
