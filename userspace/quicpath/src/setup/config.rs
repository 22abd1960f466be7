//! Settings that have been checked, with all that they imply filled in.

use std::{
    net::{IpAddr, Ipv6Addr, SocketAddr},
    ops::RangeInclusive,
    path::PathBuf,
    time::Duration,
};

use super::{
    backend::Backend,
    builder::{Builder, Observation},
};
use crate::{
    bpf::{
        rules::{Defence, Rules},
        slot::Slot,
    },
    error::{During, Error},
    host::{devices::nics_under, link::Link, user::User},
    io::{
        udp::uring::probe::UringOptions,
        xsk::{interface::no_interface, modes::ZeroCopy},
    },
    lane::{pacing::Pacing, router::Tx},
    packet::{listener::MAX_LISTENERS, topology::Topology},
    runtime::{placement::Placement, worker::WorkerSettings},
    stack::FrontEndSettings,
    takeover::identity::IdentitySettings,
};

const DEFAULT_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V6(Ipv6Addr::UNSPECIFIED), 4433);
/// A longer pause could overflow an RX ring, and would pass for network delay.
const MAX_MODERATION: Duration = Duration::from_millis(1);
/// Conntrack forgets a UDP flow that it has not seen for 30 s.
const LEASES: RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_secs(25);
const MAX_WORKERS: usize = 1024;

pub(super) struct Config {
    /// There is one if the back end is `Xdp`.
    pub(super) interface: Option<String>,
    pub(super) infers_interface: bool,
    pub(super) slot: Option<Slot>,
    /// Empty only for a datapath that dials out.
    pub(super) addresses: Vec<SocketAddr>,
    pub(super) client_ip: Option<IpAddr>,
    /// As yet without queues.
    pub(super) topology: Topology,
    pub(super) placement: Placement,
    /// `Auto` only if no option implies a back end.
    pub(super) backend: Backend,
    pub(super) zero_copy: ZeroCopy,
    pub(super) tx: Tx,
    pub(super) lease: Duration,
    pub(super) uring: UringOptions,
    pub(super) capture: Option<PathBuf>,
    pub(super) pacing: Pacing,
    pub(super) defence: Defence,
    pub(super) identity: IdentitySettings,
    pub(super) front_end: FrontEndSettings,
    pub(super) worker_settings: WorkerSettings,
    pub(super) user: Option<User>,
    pub(super) observation: Option<Observation>,
}

impl Config {
    pub(super) fn new(mut builder: Builder) -> Result<Self, Error> {
        if builder.addresses.is_empty() && builder.client_ip.is_none() {
            builder.addresses.push(DEFAULT_ADDRESS);
        }
        if builder.infers_interface {
            builder.interface = Link::with_address(builder.addresses[0].ip()).map(|link| link.name);
        }
        check_limits(&builder)?;
        let placement = Placement::new(&builder.cpus)?;
        let backend = implied_backend(&builder)?;
        if builder.front_end.busy_poll.is_some() {
            builder.worker_settings.moderation = Duration::ZERO;
            builder.uring.busy_poll = true;
        }
        let workers = match builder.workers {
            Some(count) => count,
            None if builder.addresses.is_empty() => 1,
            None => placement.capacity,
        };
        Ok(Self {
            topology: Topology {
                listeners: builder.addresses.len() as u32,
                has_clients: builder.client_ip.is_some(),
                workers: workers as u32,
                queues: 0,
            },
            defence: Defence {
                junk_rate: builder.junk_rate,
                rules: Rules::new(&builder.allow, &builder.deny)?,
            },
            backend,
            placement,
            interface: builder.interface,
            infers_interface: builder.infers_interface,
            slot: builder.slot,
            addresses: builder.addresses,
            client_ip: builder.client_ip,
            zero_copy: builder.zero_copy,
            tx: builder.tx,
            lease: builder.lease,
            uring: builder.uring,
            capture: builder.capture,
            pacing: builder.pacing,
            identity: builder.identity,
            front_end: builder.front_end,
            worker_settings: builder.worker_settings,
            user: builder.user,
            observation: builder.observation,
        })
    }

    /// The devices that XDP is to be attached to. None without an interface.
    pub(super) fn nics(&self) -> Result<Vec<Link>, Error> {
        let Some(name) = &self.interface else {
            return Ok(Vec::new());
        };
        let nics = nics_under(&Link::named(name)?).during("list the interfaces")?;
        if self.slot.is_some() && nics.len() > 1 {
            return invalid(format!(
                "a tail call serves one NIC, and {name} has several; name the one that has your XDP program"
            ));
        }
        Ok(nics)
    }

    pub(super) fn why_no_interface(&self) -> Error {
        match self.addresses.first() {
            Some(address) if self.infers_interface => Error::unavailable(
                format!("{} is not the address of one interface", address.ip()),
                "listen on the NIC's own address, or name the NIC with `Builder::interface`",
            ),
            _ => no_interface(),
        }
    }
}

fn invalid<T>(message: impl Into<String>) -> Result<T, Error> {
    Err(Error::InvalidSettings(message.into()))
}

fn check_limits(builder: &Builder) -> Result<(), Error> {
    if builder.addresses.len() > MAX_LISTENERS {
        return invalid(format!(
            "there can be at most {MAX_LISTENERS} addresses; listen on [::] or 0.0.0.0 instead"
        ));
    }
    if let Some(count) = builder.workers
        && !(1..=MAX_WORKERS).contains(&count)
    {
        return invalid(format!(
            "{count} workers cannot serve; choose 1 to {MAX_WORKERS}"
        ));
    }
    if let Some(quic_lb) = &builder.identity.quic_lb {
        quic_lb.check()?;
    }
    if let Some(user) = &builder.user {
        if user.uid == 0 {
            return invalid("root cannot do without its privileges; name an ordinary user");
        }
        // To the kernel, this number means "leave it as it is".
        if [user.uid, user.gid].contains(&u32::MAX) {
            return invalid(format!(
                "{} is no user or group; name an ordinary one",
                u32::MAX
            ));
        }
    }
    if builder.worker_settings.moderation > MAX_MODERATION {
        return invalid("packets cannot be coalesced for more than 1 ms; choose less");
    }
    if !LEASES.contains(&builder.lease) {
        return invalid(format!(
            "a lease cannot last {:?}; choose 100 ms to 25 s",
            builder.lease
        ));
    }
    if builder.slot.is_some() && builder.interface.is_none() {
        return invalid("a tail call needs an interface; name the one that has your XDP program");
    }
    if builder.pacing.max_burst == 0 {
        return invalid("a burst of 0 datagrams sends nothing; choose 1 or more");
    }
    Ok(())
}

/// An option that only one back end has chooses that back end.
fn implied_backend(builder: &Builder) -> Result<Backend, Error> {
    let mut backend = builder.backend;
    let mut imply = |needed, options| {
        if backend != Backend::Auto && backend != needed {
            return invalid(format!("{options}; drop them or the {backend} back end"));
        }
        backend = needed;
        Ok(())
    };
    if builder.zero_copy == ZeroCopy::On || builder.tx == Tx::Xdp {
        imply(Backend::Xdp, "zero-copy mode and the TX ring are AF_XDP's")?;
    }
    if builder.uring.zero_copy_send || builder.uring.sqpoll {
        imply(Backend::Uring, "zero-copy sends and SQPOLL are io_uring's")?;
    }
    if backend == Backend::Xdp && builder.interface.is_none() {
        return invalid("AF_XDP needs an interface; name the one that packets arrive on");
    }
    Ok(backend)
}
