//! Looks at the host as [`Builder::bind`] would, without binding, attaching or changing anything.

use std::{fs, net::SocketAddr};

use rustix::net::AddressFamily;
use serde::Serialize;

use super::{backend::Backend, builder::Builder, config::Config, container_advice};
use crate::{
    bpf::{
        slot::Slot,
        steering::{check_slot, possible_cpus, program_name, require_bpf, xdp_features},
    },
    error::{During, Error},
    fallback::Extent,
    host::{
        addresses::host_addresses,
        container::Container,
        cpus::interrupt_cpus,
        devices::Devices,
        drivers::{Driver, XskMode, ZeroCopySupport},
        huge_pages::free_huge_pages,
        link::Link,
        nic::{Nic, XDP_BASIC_AND_REDIRECT, XDP_ZERO_COPY, kernel_is_at_least},
        privilege,
        socket_buffers::{check_buffers, raise_buffers},
        sys,
    },
    io::{
        udp::uring::{
            probe::{UringFeatures, UringOptions},
            ring::UringMode,
        },
        xsk::{
            interface::{
                check_addresses, check_jumbo_flag, check_kind, check_send_reports, check_vlan_tags,
                no_interface,
            },
            modes::{Modes, ZeroCopy, offers_zero_copy},
            plan::Plan,
        },
    },
    packet::topology::{NicQueues, Topology},
};

/// What the host offers, and what [`Backend::Auto`] would make of it.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Diagnosis {
    /// The back end that would be chosen. A driver may still refuse what it advertises.
    pub backend: Backend,
    /// Whether AF_XDP would run in zero-copy mode.
    pub zero_copy: bool,
    /// One for each thing that was looked at.
    pub findings: Vec<Finding>,
}

/// One fact about the host.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// What was looked at, such as `mtu`.
    pub name: &'static str,
    /// What was found.
    pub detail: String,
    /// What to do, if this costs speed or rules out a back end.
    pub remedy: Option<String>,
}

impl Builder {
    /// Reports what the host offers for the interface, addresses and workers. It changes nothing,
    /// and is safe beside a running server.
    pub fn diagnose(&self) -> Result<Diagnosis, Error> {
        Diagnosis::of(&Config::new(self.clone())?)
    }
}

impl Diagnosis {
    fn of(config: &Config) -> Result<Self, Error> {
        let mut diagnosis = Self {
            backend: Backend::Udp,
            zero_copy: false,
            findings: Vec::new(),
        };
        diagnosis.note("kernel", kernel_release());
        let container = Container::detect();
        if let Some(container) = container {
            diagnosis.note("container", Ok(format!("it runs in {container}")));
        }
        diagnosis.note("cpus", cpus(config));
        let is_privileged = diagnosis.examine_privileges();
        let has_xdp = match &config.interface {
            Some(name) => {
                let nics = config.nics()?;
                let devices =
                    Devices::above(&nics, &Devices::default()).during("list the interfaces")?;
                let (mut has_xdp, mut zero_copy) = (true, true);
                for link in &nics {
                    if link.name != *name {
                        diagnosis.note("nic", Ok(format!("{}, under {name}", link.name)));
                    }
                    if let Some(container) = container {
                        let nic = Nic::named(&link.name);
                        diagnosis.note("network", container_advice::network(container, &nic));
                    }
                    has_xdp &= diagnosis.examine(link, &devices, config)?;
                    zero_copy &= std::mem::take(&mut diagnosis.zero_copy);
                }
                diagnosis.zero_copy = zero_copy;
                has_xdp & diagnosis.examine_reach(name, &devices, config)?
            }
            None => diagnosis.note("interface", Err(no_interface())),
        };
        diagnosis.note("socket_buffers", socket_buffers());
        let has_uring = diagnosis.note("io_uring", io_uring());

        diagnosis.backend = match (has_xdp && is_privileged, has_uring) {
            (true, _) => Backend::Xdp,
            (false, true) => Backend::Uring,
            (false, false) => Backend::Udp,
        };
        diagnosis.zero_copy &= diagnosis.backend == Backend::Xdp;
        if let Some(container) = container {
            diagnosis.advise_for(container);
        }
        Ok(diagnosis)
    }

    /// Returns whether they allow AF_XDP.
    fn examine_privileges(&mut self) -> bool {
        let held = privilege::require(privilege::FOR_XDP, "AF_XDP");
        let allowed = || {
            require_bpf(privilege::FOR_XDP, "AF_XDP")?;
            privilege::require_xdp_socket()?;
            Ok("bpf and AF_XDP sockets are allowed".into())
        };
        self.note("capabilities", held.map(|()| "enough for AF_XDP".into()))
            && self.note("system_calls", allowed())
    }

    /// Returns whether the clients of any listener arrive on the interface.
    fn examine_reach(
        &mut self,
        name: &str,
        devices: &Devices,
        config: &Config,
    ) -> Result<bool, Error> {
        let listening = Vec::from_iter(config.addresses.iter().map(SocketAddr::ip));
        let host = host_addresses().during("list the host's addresses")?;
        let verdict = check_addresses(name, devices, &listening, &host);
        let is_reached = !matches!(verdict, Err((Extent::AllTraffic, _)));
        let good = |()| format!("can be reached through {name}");
        self.note("addresses", verdict.map(good).map_err(|(_, cause)| cause));
        Ok(is_reached)
    }

    fn advise_for(&mut self, container: Container) {
        for finding in &mut self.findings {
            let advice = container_advice::remedy(container, finding.name, &finding.detail);
            if let Some((remedy, advice)) = finding.remedy.as_mut().zip(advice) {
                *remedy += &format!(". {advice}");
            }
        }
    }

    /// Returns whether the interface allows AF_XDP.
    fn examine(&mut self, link: &Link, devices: &Devices, config: &Config) -> Result<bool, Error> {
        let nic = Nic::named(&link.name);
        let features = xdp_features(link);
        let numbers = nic.used_queues();
        let topology = Topology {
            queues: numbers.len() as u32,
            ..config.topology
        };
        let modes = Modes::of(config.zero_copy, link, &nic)
            .map(|modes| modes.behind(config.slot.as_ref(), config.zero_copy));
        let copy = modes.as_ref().ok().map(|modes| Plan {
            nic: &nic,
            topology,
            queues: NicQueues {
                position: 0,
                interface: link.index,
                numbers: &numbers,
            },
            cpus: &[],
            frame_size: modes.copy,
            mode: XskMode::Copy,
            busy_poll: false,
        });
        let zero_copy = (modes.as_ref().ok().zip(copy))
            .and_then(|(&modes, copy)| zero_copy_plan(config.zero_copy, modes, link, copy));
        // A start insists on room for copy mode, to have it to fall back on.
        let plans = copy.iter().chain(zero_copy.iter().flatten());
        let locked_bytes = plans.map(|plan| plan.locked_bytes()).max();
        let known = Driver::named(&nic.driver);
        let driver = format!("{} {} ({})", nic.driver, nic.version, known.provenance());
        let needed = [
            self.note(
                "driver",
                Ok(if nic.driver.is_empty() {
                    "not reported".into()
                } else {
                    driver
                }),
            ),
            self.note(
                "xdp_features",
                check_kind(link, &nic).and_then(|()| describe_xdp_features(&nic, features)),
            ),
            self.note("xdp_program", xdp_program(link, config.slot.as_ref())),
            self.note("queues", queues(&nic)),
            self.note("mtu", modes.map(|_| link.mtu.to_string())),
            self.note("memlock", memlock(locked_bytes.unwrap_or(0))),
        ];
        if let Some(plan) = zero_copy {
            let frames = |plan: Plan<'_>| format!("with frames of {}", plan.frame_size);
            self.zero_copy = self.note("zero_copy", plan.map(frames));
        }
        if let Err(advice) = check_jumbo_flag(link, &nic) {
            self.note("jumbo_frames", Err(advice));
        }
        if let Err(advice) = check_send_reports(&nic) {
            self.note("send_reports", Err(advice));
        }
        let interruptions = known.cost_of_attaching().map_or("none".into(), |cost| {
            format!("at a start and a stop {cost}, {}", known.at_a_takeover())
        });
        self.note("interruptions", Ok(interruptions));
        self.note("udp_flow_hashing", flow_hashing(&nic));
        self.note("vlan_tags", vlan_tags(&nic, devices));
        self.note("interrupts", Ok(interrupts(&nic)));
        self.note(
            "huge_pages",
            Ok(format!("{} of 2 MiB free", free_huge_pages())),
        );
        Ok(needed.iter().all(|&is_met| is_met))
    }

    /// Returns whether the finding is a good one.
    fn note(&mut self, name: &'static str, found: Result<String, Error>) -> bool {
        let (detail, remedy) = match found {
            Ok(detail) => (detail, None),
            Err(error) => {
                let line = error.to_string();
                let (cause, remedy) = line.rsplit_once("; ").unwrap_or((&line, ""));
                (cause.into(), Some(remedy.into()))
            }
        };
        let is_good = remedy.is_none();
        self.findings.push(Finding {
            name,
            detail,
            remedy,
        });
        is_good
    }
}

fn release() -> String {
    rustix::system::uname().release().to_string_lossy().into()
}

fn kernel_release() -> Result<String, Error> {
    if !kernel_is_at_least([6, 1]) {
        return Err(Error::unavailable(
            format!("{} is older than is supported", release()),
            "use Linux 6.1 or later",
        ));
    }
    Ok(release())
}

fn cpus(config: &Config) -> Result<String, Error> {
    let (workers, placement) = (config.topology.workers as usize, &config.placement);
    let (allowed, quota) = (placement.cpus.len(), placement.capacity);
    let pinned = if placement.pins {
        "pinned"
    } else {
        "not pinned"
    };
    let mut detail = format!("{allowed} allowed");
    if quota < allowed {
        detail += &format!(", with a cgroup's quota for {quota}");
    }
    detail += &format!("; workers: {workers}, {pinned}");
    if workers > quota {
        let remedy = "use fewer workers, or allow more CPUs and raise the quota";
        return Err(Error::unavailable(detail, remedy));
    }
    Ok(detail)
}

fn xdp_program(link: &Link, slot: Option<&Slot>) -> Result<String, Error> {
    match (link.xdp_program, slot) {
        (None, None) => Ok("none attached".into()),
        (Some(id), None) => Err(link.hook_is_taken(id, program_name(id))),
        (None, Some(slot)) => Err(Error::unavailable(
            "none attached, so nothing would make the tail call",
            format!("attach the program that calls {slot}"),
        )),
        (Some(id), Some(slot)) => {
            check_slot(slot, &link.name)?;
            let name = program_name(id).map_or(String::new(), |name| format!(", named {name:?},"));
            Ok(format!("ID {id}{name} is to call {slot}"))
        }
    }
}

fn describe_xdp_features(nic: &Nic, features: Option<u64>) -> Result<String, Error> {
    match features {
        None => Ok(
            "not reported before Linux 6.3, so only a start can confirm the choice below".into(),
        ),
        Some(bits) if bits & XDP_ZERO_COPY != 0 => Ok("native XDP, with zero-copy".into()),
        Some(bits) if bits & XDP_BASIC_AND_REDIRECT == XDP_BASIC_AND_REDIRECT => {
            Ok("native XDP, without zero-copy".into())
        }
        Some(_) => Err(Error::unavailable(
            "the driver offers no native XDP with redirection",
            nic.attach_remedy("not supported"),
        )),
    }
}

/// `None` where nobody insists on zero-copy mode, and there is none to be had or to be tried.
fn zero_copy_plan<'a>(
    choice: ZeroCopy,
    modes: Modes,
    link: &Link,
    copy: Plan<'a>,
) -> Option<Result<Plan<'a>, Error>> {
    let is_untested = Driver::named(&copy.nic.driver).support == ZeroCopySupport::Untested;
    match (choice, offers_zero_copy(link)) {
        (ZeroCopy::Off, _) | (ZeroCopy::Auto, Some(false)) => None,
        (ZeroCopy::Auto, None) if !is_untested => None,
        (ZeroCopy::On, Some(false)) => Some(Err(copy.nic.lacks_zero_copy())),
        _ if modes.allow_zero_copy() && copy.nic.would_borrow_queues(possible_cpus()) => {
            Some(Err(copy.nic.borrowed_queues()))
        }
        _ => Some(modes.zero_copy_plan(link, copy)),
    }
}

fn queues(nic: &Nic) -> Result<String, Error> {
    let mut detail = format!(
        "{} of {} active",
        nic.queues(),
        nic.most.rx.max(nic.most.combined).max(1)
    );
    let used = nic.used_queues().len();
    if used < nic.queues() as usize {
        detail += &format!(", of which RSS uses {used}");
    }
    match nic.queue_remedy() {
        Some(remedy) => Err(Error::unavailable(
            format!("{detail}, and XDP needs half of them free"),
            remedy,
        )),
        None => Ok(detail),
    }
}

fn flow_hashing(nic: &Nic) -> Result<String, Error> {
    let name = &nic.name;
    match nic.hashes_udp_ports() {
        _ if nic.queues() == 1 => Ok("no matter with one queue".into()),
        None => Ok("not reported".into()),
        Some(true) => Ok("by addresses and ports".into()),
        Some(false) => Err(Error::unavailable(
            "by addresses only, so that all clients behind one address share a queue",
            format!(
                "run `ethtool -N {name} rx-flow-hash udp4 sdfn && ethtool -N {name} rx-flow-hash udp6 sdfn`"
            ),
        )),
    }
}

fn vlan_tags(nic: &Nic, devices: &Devices) -> Result<String, Error> {
    check_vlan_tags(nic, devices)?;
    if nic.strips_vlan_tags() {
        return Ok("stripped by the NIC, which has no VLANs here".into());
    }
    Ok("seen by XDP".into())
}

fn interrupts(nic: &Nic) -> String {
    let cpus = interrupt_cpus(nic);
    let cpus: Vec<_> = (0..nic.queues())
        .map_while(|queue| Some(cpus.get(&queue)?.to_string()))
        .collect();
    if cpus.is_empty() {
        return "not found, so workers take the CPUs in order".into();
    }
    format!("the queues' are on CPU {}", cpus.join(", "))
}

fn memlock(needed: u64) -> Result<String, Error> {
    privilege::require_locked_memory(needed)?;
    Ok(format!(
        "allows the {} KiB that AF_XDP needs",
        needed / 1024
    ))
}

/// On a socket that is never bound.
fn socket_buffers() -> Result<String, Error> {
    let socket = sys::udp_socket(AddressFamily::INET).during("open a UDP socket")?;
    raise_buffers(&socket).during("raise a socket's buffers")?;
    check_buffers(&socket)?;
    let limit =
        |name| fs::read_to_string(format!("/proc/sys/net/core/{name}")).unwrap_or("?".into());
    Ok(format!(
        "large enough (rmem_max {}, wmem_max {})",
        limit("rmem_max").trim(),
        limit("wmem_max").trim()
    ))
}

fn io_uring() -> Result<String, Error> {
    let deferred = match UringFeatures::probe(UringOptions::default(), &Default::default())?.mode {
        UringMode::Deferred => "with",
        _ => "without",
    };
    Ok(format!("multishot receive, {deferred} deferred task work"))
}
