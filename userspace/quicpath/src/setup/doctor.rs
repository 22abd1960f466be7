//! Tells what a start would make of a plan, and lists its conditions beside the facts of the host that
//! only bear on speed.

use std::{
    fs,
    net::{Ipv6Addr, SocketAddr},
};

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
        link::Link,
        memory::{check_buffers, free_huge_pages, raise_buffers},
        nic::{Nic, kernel_is_at_least},
        sys,
    },
    io::{
        udp::uring::ring::UringMode,
        xsk::{
            choice::{LeftOut, Use, Wish},
            hook::describe_interruption,
            plan::{Condition, NicPlan, Weight, ZERO_COPY},
            reach::check_addresses,
        },
    },
};

const INTERRUPTIONS: &str = "interruptions";

/// What the host offers, and what a start would make of it.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Diagnosis {
    /// The back end that would carry packets, or the next one if the settings insist on what cannot
    /// be had. A driver may still refuse what it advertises.
    pub backend: Backend,
    /// Whether AF_XDP would run in zero-copy mode, on every NIC that gets it.
    pub zero_copy: bool,
    /// Why the start would fail, if it would.
    pub refusal: Option<String>,
    /// Why AF_XDP would carry nothing. `None` if it would, or if the settings do not ask for it.
    pub why_no_xdp: Option<String>,
    /// The NICs that would get XDP, and the others that clients may use.
    pub nics: Vec<NicVerdict>,
    /// One for each thing that was looked at.
    pub findings: Vec<Finding>,
}

/// What a start would do with one NIC.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct NicVerdict {
    /// The NIC's.
    pub name: String,
    /// Whether it would get XDP.
    pub taken: bool,
    /// Why, or why not.
    pub reason: String,
    /// Whether AF_XDP would run on it in zero-copy mode.
    pub zero_copy: bool,
    /// What attaching XDP does to its traffic, unless that is nothing.
    pub interruption: Option<String>,
    /// For a NIC that was not chosen, the [interfaces](Builder::interface) to name so that it is taken
    /// beside the others.
    pub taken_with: Vec<String>,
}

/// One fact about the host.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// What was looked at, such as `mtu`.
    pub name: &'static str,
    /// The NIC that it is of, if it is of one.
    pub nic: Option<String>,
    /// What was found.
    pub detail: String,
    /// What to do, if this costs speed or rules out a back end.
    pub remedy: Option<String>,
}

/// What a server has told of itself on its control socket.
#[doc(hidden)]
#[derive(Debug, Clone, Serialize)]
pub struct RunningServer {
    pub pid: u32,
    pub listen: Vec<SocketAddr>,
    pub backend: String,
    /// Those on which it has AF_XDP.
    pub nics: Vec<String>,
}

impl RunningServer {
    /// Whether a server on these addresses could only be its restart or its successor. Only its first
    /// address is proven.
    pub fn is_on(&self, addresses: &[SocketAddr]) -> bool {
        self.listen.first().is_some_and(|it| addresses.contains(it))
    }
}

impl Builder {
    /// Reports what [`Self::bind`] would do, and what the host lacks. It changes nothing, and is safe
    /// beside a running server. Call it as the user that will serve.
    pub fn diagnose(&self) -> Result<Diagnosis, Error> {
        self.diagnose_beside(&[])
    }

    /// The same, but a start gets the NICs of a server that is on its addresses.
    #[doc(hidden)]
    pub fn diagnose_beside(&self, servers: &[RunningServer]) -> Result<Diagnosis, Error> {
        let (plan, container) = (Plan::new(self.clone())?, Container::detect());
        let (settings, wants_xdp) = (&plan.settings, plan.tries(Backend::Xdp));
        let mut of_host = vec![advice("kernel", kernel_release())];
        of_host.extend(container.map(|it| advice("container", Ok(format!("it runs in {}", it.0)))));
        of_host.push(advice("cpus", cpus(&plan)));
        let mut of_nics = Vec::new();
        if wants_xdp {
            of_host.extend(plan.xdp_conditions());
            for nic in &plan.nics {
                let mut conditions = of_nic(nic, container);
                recognise_server(&mut conditions, nic, servers, &settings.addresses);
                of_nics.push(conditions);
            }
        }
        let mut closing = Vec::new();
        if !of_nics.is_empty() {
            closing.extend(of_devices(&plan)?);
        }

        let not_attached = obstacle(&of_host).or_else(|| why_no_nic_works(&plan, &of_nics));
        let is_attached = wants_xdp && not_attached.is_none();
        let idle = obstacle(&closing).or_else(|| why_all_are_down(&plan));
        let uring = io_uring(&plan);
        // A server that has AF_XDP sockets makes no io_uring, even if no client can reach them.
        let backend = match (is_attached, &idle, &uring) {
            (true, None, _) => Backend::Xdp,
            (false, _, Ok(_)) if settings.backend != Backend::Udp => Backend::Uring,
            _ => Backend::Udp,
        };
        let refusal = (self.check().err().map(|error| error.to_string())).or(not_attached
            .clone()
            .filter(|_| settings.backend == Backend::Xdp));
        closing.extend([
            advice("socket_buffers", socket_buffers()),
            advice("io_uring", uring),
        ]);

        let mut nics = of_chosen(&plan, &of_nics, is_attached);
        if wants_xdp {
            nics.extend(of_unchosen(&plan)?);
        }
        let names = plan.nics.iter().map(|it| Some(&*it.link.name));
        let groups = [(None, of_host)].into_iter().chain(names.zip(of_nics));
        let findings = groups.chain([(None, closing)]).flat_map(|(nic, group)| {
            (group.into_iter()).map(move |condition| Finding::of(condition, nic, container))
        });
        Ok(Diagnosis {
            backend,
            zero_copy: backend == Backend::Xdp && nics.iter().all(|it| it.zero_copy == it.taken),
            refusal,
            why_no_xdp: not_attached.or(idle).filter(|_| wants_xdp),
            nics,
            findings: findings.collect(),
        })
    }
}

impl Finding {
    fn of(condition: Condition, nic: Option<&str>, container: Option<Container>) -> Self {
        let Condition { name, found, .. } = condition;
        let (detail, remedy) = match found.map_err(|error| error.to_string()) {
            Ok(detail) => (detail, None),
            Err(line) => {
                let (cause, remedy) = cause_and_remedy(&line);
                let remedy = match container.and_then(|it| it.remedy(name, cause)) {
                    Some(in_container) => format!("{remedy}. {in_container}"),
                    None => remedy.into(),
                };
                (cause.into(), Some(remedy))
            }
        };
        Self {
            name,
            nic: nic.map(Into::into),
            detail,
            remedy,
        }
    }
}

fn cause_and_remedy(line: &str) -> (&str, &str) {
    line.rsplit_once("; ").unwrap_or((line, ""))
}

/// The first of these conditions that keeps AF_XDP from serving.
fn obstacle(conditions: &[Condition]) -> Option<String> {
    let mut needed = conditions.iter().filter(|it| it.weight != Weight::Advised);
    needed.find_map(|it| Some(it.found.as_ref().err()?.to_string()))
}

/// A start goes on with the NICs that work, unless it needs them all or those are down.
fn why_no_nic_works(plan: &Plan, of_nics: &[Vec<Condition>]) -> Option<String> {
    let works = |(nic, its): (&NicPlan, &Vec<_>)| nic.link.is_up && obstacle(its).is_none();
    if !plan.settings.xsk.needs_every_nic && plan.nics.iter().zip(of_nics).any(works) {
        return None;
    }
    of_nics.iter().find_map(|its| obstacle(its))
}

fn why_all_are_down(plan: &Plan) -> Option<String> {
    let name = &plan.nics.first()?.link.name;
    (plan.nics.iter().all(|it| !it.link.is_up))
        .then(|| format!("{name} is down; run `ip link set {name} up`"))
}

fn of_chosen(plan: &Plan, of_nics: &[Vec<Condition>], is_attached: bool) -> Vec<NicVerdict> {
    let chosen = plan.nics.iter().zip(&plan.choice.reasons).zip(of_nics);
    let verdict =
        |((nic, (likelihood, top)), conditions): ((&NicPlan, &(Use, String)), &Vec<_>)| {
            let (name, obstacle) = (nic.link.name.clone(), obstacle(conditions));
            let found = |wanted| {
                let condition = conditions.iter().find(|it| it.name == wanted);
                condition?.found.as_ref().ok().cloned()
            };
            let subject = if *top == name {
                "it".into()
            } else {
                format!("it is under {top}, which")
            };
            let ground = match (likelihood, plan.choice.anywhere.len()) {
                (Use::Named, _) => "is named",
                (Use::Possible, _) => "has an address",
                (Use::Implied, 0) => "has the address to listen on",
                (Use::Implied, all) if all == plan.settings.addresses.len() => {
                    "has a default route"
                }
                (Use::Implied, _) => "has an address to listen on, or a default route",
            };
            let taken = is_attached && obstacle.is_none();
            let reason = match &obstacle {
                Some(line) => format!("{subject} {ground}, but {}", cause_and_remedy(line).0),
                None if taken => format!("{subject} {ground}"),
                None => format!("{subject} {ground}, but there would be no AF_XDP"),
            };
            NicVerdict {
                name,
                taken,
                reason,
                zero_copy: taken && found(ZERO_COPY).is_some(),
                interruption: found(INTERRUPTIONS).filter(|it| it != "none"),
                taken_with: Vec::new(),
            }
        };
    chosen.map(verdict).collect()
}

/// Those that the choice has left out, and beside named interfaces all that a wildcard would look at.
fn of_unchosen(plan: &Plan) -> Result<Vec<NicVerdict>, Error> {
    let (choice, named) = (&plan.choice, &plan.settings.xsk.interfaces);
    let mut others = Vec::from_iter(choice.left_out.iter().map(|(link, why)| {
        let line = why.explain(link).to_string();
        let has_room = *why != LeftOut::TooMany;
        (link.clone(), cause_and_remedy(&line).0.to_owned(), has_room)
    }));
    // A tail call serves one NIC.
    if !named.is_empty() && plan.settings.xsk.slot.is_none() {
        let wildcard = Wish {
            addresses: vec![Ipv6Addr::UNSPECIFIED.into()],
            ..Wish::default()
        };
        for link in wildcard.choose()?.links() {
            if choice.links().all(|known| known.index != link.index) {
                let reason = "clients may use it, but it is not named".into();
                others.push((link.clone(), reason, true));
            }
        }
    }
    let mut kept = named.clone();
    for (_, top) in &choice.reasons {
        if named.is_empty() && !kept.contains(top) {
            kept.push(top.clone());
        }
    }
    let verdict = |(link, reason, has_room): (Link, String, bool)| NicVerdict {
        taken: false,
        reason,
        zero_copy: false,
        interruption: Some(describe_interruption(&link)).filter(|it| it != "none"),
        taken_with: Vec::from_iter(
            kept.iter()
                .filter(|_| has_room)
                .chain([&link.name])
                .cloned(),
        ),
        name: link.name,
    };
    Ok(others.into_iter().map(verdict).collect())
}

/// The name of a program on the hook can be asked only by root, so a server's own word counts.
/// That holds for a free hook too: a server that leaves a veth's hook for an upload keeps the queues.
fn recognise_server(
    conditions: &mut [Condition],
    nic: &NicPlan,
    servers: &[RunningServer],
    addresses: &[SocketAddr],
) {
    let name = &nic.link.name;
    let may_be_left = nic.link.xdp_program.is_none();
    let is_taken = |it: &&mut Condition| {
        it.name == "xdp_program"
            && it.weight == Weight::Expected
            && (it.found.is_err() || may_be_left)
    };
    let hook = conditions.iter_mut().find(is_taken);
    let server = servers.iter().find(|it| it.nics.contains(name));
    let Some((hook, server @ RunningServer { pid, listen, .. })) = hook.zip(server) else {
        return;
    };
    let listen = Vec::from_iter(listen.iter().map(ToString::to_string)).join(" and ");
    let holder = format!("a running quicpath serves on {name} (process {pid}, on {listen})");
    hook.found = if server.is_on(addresses) {
        Ok(format!(
            "{holder}, and passes it on at a restart or a takeover. `quicpath stats` tells how it does"
        ))
    } else {
        Err(Error::unavailable(
            holder,
            "to ask about that server, give its `--config` or `--listen`, or see `quicpath stats`. Two processes cannot share a NIC, so give one server all the addresses",
        ))
    };
}

fn advice(name: &'static str, found: Result<String, Error>) -> Condition {
    Condition::new(name, Weight::Advised, found)
}

fn of_nic(plan: &NicPlan, container: Option<Container>) -> Vec<Condition> {
    let (nic, known, mut conditions) = (&plan.nic, plan.nic.known_driver(), Vec::new());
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
    conditions.extend([
        advice(INTERRUPTIONS, Ok(describe_interruption(&plan.link))),
        advice("udp_flow_hashing", flow_hashing(nic)),
        advice("interrupts", Ok(interrupts(nic))),
    ]);
    conditions
}

/// What concerns all NICs together.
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
