//! Lists a plan's conditions, beside the facts of the host that only bear on speed.

use std::{fs, net::SocketAddr};

use rustix::net::AddressFamily;
use serde::Serialize;

use super::{
    builder::{Backend, Builder},
    container::Container,
    plan::Plan,
};
use crate::{
    error::{During, Error},
    fallback::Extent,
    host::{
        cpus::interrupt_cpus,
        devices::{ALL_NICS, Devices},
        memory::{check_buffers, free_huge_pages, raise_buffers},
        nic::{Nic, kernel_is_at_least},
        sys,
    },
    io::{
        udp::uring::ring::UringMode,
        xsk::{
            hook::describe_interruption,
            plan::{Condition, NicPlan, Weight, ZERO_COPY},
            reach::check_addresses,
        },
    },
};

/// What the host offers, and what [`Backend::Auto`] would make of it.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Diagnosis {
    /// The back end that would be chosen, or the next one if the settings insist on what cannot be
    /// had. A driver may still refuse what it advertises.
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
    /// and is safe beside a running server. Call it as the user that will serve.
    pub fn diagnose(&self) -> Result<Diagnosis, Error> {
        let (plan, container) = (Plan::new(self.clone())?, Container::detect());
        let mut conditions = vec![advice("kernel", kernel_release())];
        conditions
            .extend(container.map(|it| advice("container", Ok(format!("it runs in {}", it.0)))));
        conditions.push(advice("cpus", cpus(&plan)));
        conditions.extend(plan.xdp_conditions());
        for nic in &plan.nics {
            conditions.extend(of_nic(nic, &plan.settings.xsk.interfaces, container));
        }
        if !plan.nics.is_empty() {
            conditions.extend(of_devices(&plan)?);
        }
        conditions.push(advice("socket_buffers", socket_buffers()));

        let allows_xdp = |it: &Condition| it.weight == Weight::Advised || it.found.is_ok();
        let uring = io_uring(&plan);
        let backend = match (conditions.iter().all(allows_xdp), &uring) {
            (true, _) => Backend::Xdp,
            (false, Ok(_)) => Backend::Uring,
            (false, Err(_)) => Backend::Udp,
        };
        conditions.push(advice("io_uring", uring));
        let is_zero_copy = |it: &&Condition| it.name == ZERO_COPY && it.found.is_ok();
        let zero_copy_nics = conditions.iter().filter(is_zero_copy).count();
        Ok(Diagnosis {
            backend,
            zero_copy: backend == Backend::Xdp && zero_copy_nics == plan.nics.len(),
            findings: Vec::from_iter(conditions.into_iter().map(|it| Finding::of(it, container))),
        })
    }
}

impl Finding {
    fn of(Condition { name, found, .. }: Condition, container: Option<Container>) -> Self {
        let (detail, remedy) = match found.map_err(|error| error.to_string()) {
            Ok(detail) => (detail, None),
            Err(line) => {
                let (cause, remedy) = line.rsplit_once("; ").unwrap_or((&line, ""));
                let remedy = match container.and_then(|it| it.remedy(name, cause)) {
                    Some(in_container) => format!("{remedy}. {in_container}"),
                    None => remedy.into(),
                };
                (cause.into(), Some(remedy))
            }
        };
        Self {
            name,
            detail,
            remedy,
        }
    }
}

fn advice(name: &'static str, found: Result<String, Error>) -> Condition {
    Condition::new(name, Weight::Advised, found)
}

fn of_nic(plan: &NicPlan, named: &[String], container: Option<Container>) -> Vec<Condition> {
    let (nic, known, mut conditions) = (&plan.nic, plan.nic.known_driver(), Vec::new());
    if *named != [nic.name.clone()] {
        conditions.push(advice("nic", Ok(nic.name.clone())));
    }
    conditions.extend(container.map(|it| advice("network", it.network(nic))));
    let driver = match &*nic.driver {
        "" => "not reported".into(),
        name => format!("{name} {} ({})", nic.version, known.provenance()),
    };
    conditions.push(advice("driver", Ok(driver)));
    conditions.extend(plan.conditions());
    for (name, check) in [
        ("jumbo_frames", nic.check_jumbo_flag(plan.link.mtu)),
        ("send_reports", nic.check_send_reports()),
    ] {
        conditions.extend(check.err().map(|cause| advice(name, Err(cause))));
    }
    let interruptions = describe_interruption(&plan.link);
    conditions.extend([
        advice("interruptions", Ok(interruptions)),
        advice("udp_flow_hashing", flow_hashing(nic)),
        advice("interrupts", Ok(interrupts(nic))),
    ]);
    conditions
}

/// What concerns all of the interface's NICs together.
fn of_devices(plan: &Plan) -> Result<[Condition; 3], Error> {
    let links = Vec::from_iter(plan.nics.iter().map(|nic| nic.link.clone()));
    let devices = Devices::above(&links, &Devices::default()).during("list the interfaces")?;
    let tags = devices
        .check_vlan_tags(ALL_NICS)
        .map(|()| match devices.strip_tags.first() {
            Some(_) => "stripped by the NIC, which has no VLANs here".into(),
            None => "seen by XDP".into(),
        });
    let listening = Vec::from_iter(plan.settings.addresses.iter().map(SocketAddr::ip));
    let (weight, reach) = match check_addresses(&plan.settings.xsk.interfaces, &devices, &listening)
    {
        Ok(()) => (
            Weight::Expected,
            Ok("can be reached through the NICs".into()),
        ),
        Err((Extent::AllTraffic, cause)) => (Weight::Expected, Err(cause)),
        Err((Extent::Part, cause)) => (Weight::Advised, Err(cause)),
    };
    Ok([
        advice("vlan_tags", tags),
        advice(
            "huge_pages",
            Ok(format!("{} of 2 MiB free", free_huge_pages())),
        ),
        Condition::new("addresses", weight, reach),
    ])
}

fn kernel_release() -> Result<String, Error> {
    let release = rustix::system::uname().release().to_string_lossy().into();
    if kernel_is_at_least([6, 1]) {
        return Ok(release);
    }
    let cause = format!("{release} is older than is supported");
    Err(Error::unavailable(cause, "use Linux 6.1 or later"))
}

fn cpus(plan: &Plan) -> Result<String, Error> {
    let (workers, placement) = (plan.topology.workers as usize, &plan.placement);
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

fn io_uring(plan: &Plan) -> Result<String, Error> {
    let deferred = match plan.allows_uring()?.mode {
        UringMode::Deferred => "with",
        _ => "without",
    };
    Ok(format!("multishot receive, {deferred} deferred task work"))
}
