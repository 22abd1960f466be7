//! Puts a lane on a socket that the caller has made, with AF_XDP if that can be had.
//!
//! Such a lane needs none of our connection IDs. A lease says that the kernel gives a flow to this
//! very socket, so XDP steers by the flow.

use std::{
    env,
    net::{SocketAddr, UdpSocket},
    sync::{Arc, Weak},
    time::Instant,
};

use rustix::{net::sockopt::socket_cookie, thread::sched_getcpu};
use tokio::task::AbortHandle;

use super::{
    builder::Backend,
    monitor::{LaneProbe, Monitor},
    observer::answer_for_endpoint,
};
use crate::{
    bpf::{filter::remove_filter, steering::Steering},
    error::{During, Error},
    fallback::{FallbackKind, Fallbacks},
    host::sys,
    io::{
        udp::{bind::prepare_for_reports, given, socket::IdleSocket},
        xsk::{
            choice::{Choice, Wish},
            fast_path::{FastPath, own_namespace},
            nics::FIRST_SEATS,
            plan::{Condition, NicPlan, XskSettings},
        },
    },
    lane::{
        pacing::Pacing,
        parts::LaneParts,
        router::{FastPathParts, Tx},
    },
    packet::{cid::CidCodec, lease::Asker, topology::Topology},
};

/// Names interfaces, with commas between them, as `Builder::interface` does.
const INTERFACES_VARIABLE: &str = "QUICPATH_IFACE";

/// Undoes what must not outlast the lane. The caller may have another handle on the socket.
struct Leaving {
    udp: Arc<UdpSocket>,
    port: u16,
    steering: Option<Arc<Steering>>,
    stats: Option<AbortHandle>,
}

impl Drop for Leaving {
    fn drop(&mut self) {
        self.stats.iter().for_each(AbortHandle::abort);
        if let Some(steering) = &self.steering {
            remove_filter(&self.udp);
            let _ = steering.count_port(self.port, -1);
        }
    }
}

/// On the current tokio runtime. Only an endpoint that `serves` may take a link down.
pub(super) fn lane_on(
    udp: UdpSocket,
    address: SocketAddr,
    serves: bool,
) -> Result<LaneParts, Error> {
    given::raise_default_buffers(&udp).during("raise a socket's buffers")?;
    let socket = IdleSocket::new(udp, None).during("set a UDP socket's options")?;
    let (fast_path, fallbacks) = match take_seat(&socket.udp, address, serves) {
        Ok(parts) => {
            let fallbacks = parts.fast_path.fallbacks.clone();
            (Some(parts), fallbacks)
        }
        Err(reason) => {
            let fallbacks = Fallbacks::default();
            fallbacks.note(
                FallbackKind::Xdp,
                format!("not using AF_XDP for {address}"),
                reason,
            );
            fallbacks.start_logging();
            (None, fallbacks)
        }
    };
    let shared = fast_path.as_ref().map(|parts| parts.fast_path.clone());
    let steering = shared.as_ref().map(|it| it.steering.clone());
    let mut lane = LaneParts {
        socket,
        fast_path,
        admission: None,
        pacing: Pacing::default(),
        capture: None,
        steering: None,
        counters: Arc::default(),
        progress: Default::default(),
        companion: None,
    };
    let monitor = Monitor {
        workers: 1,
        clocks: [Arc::default()].into(),
        started: Instant::now(),
        nics: shared.map(|it| it.list.clone()).unwrap_or_default(),
        lanes: [LaneProbe::new(0, &lane)].into(),
        has_own_workers: false,
        steering: steering.as_ref().map_or_else(Weak::new, Arc::downgrade),
        without_xdp: Backend::Udp,
        fallbacks,
    };
    lane.companion = Some(Arc::new(Leaving {
        udp: lane.socket.udp.clone(),
        port: address.port(),
        steering,
        stats: answer_for_endpoint(monitor, address),
    }));
    Ok(lane)
}

fn take_seat(udp: &UdpSocket, address: SocketAddr, serves: bool) -> Result<FastPathParts, Error> {
    given::check_for_leases(udp)?;
    if sys::namespace_of(udp).ok() != Some(own_namespace()?) {
        let cause = "the socket is of another network namespace than this thread";
        return Err(Error::unavailable(cause, "make the call in the socket's"));
    }
    let names = env::var_os(INTERFACES_VARIABLE).unwrap_or_default();
    let names = names.to_string_lossy();
    let names = names.split([',', ' ']).filter(|name| !name.is_empty());
    let wish = Wish {
        names: names.map(Into::into).collect(),
        device: given::bound_device(udp),
        addresses: vec![address.ip()],
        may_reset: serves,
    };
    let choice = wish.choose()?;
    let fast_path = FastPath::running_for(&choice).map_or_else(|| start(&wish, &choice), Ok)?;
    let (lane, mailbox) = fast_path.take_seat(&choice)?;
    let seat_cookie = Some(socket_cookie(udp).during("read a socket's cookie")?);
    prepare_for_reports(udp).during("turn on SO_TIMESTAMPING")?;
    remove_filter(udp);
    fast_path.steering.attach_witness(&[udp])?;
    fast_path.steering.count_port(address.port(), 1)?;
    let asker = Asker { lane, seat_cookie };
    Ok(FastPathParts::new(
        &fast_path,
        mailbox,
        asker,
        None,
        Tx::Auto,
    ))
}

/// A fast path that has only seats.
fn start(wish: &Wish, choice: &Choice) -> Result<Arc<FastPath>, Error> {
    if choice.links().next().is_some() {
        Condition::require(Condition::of_process())?;
    }
    if choice.taken.is_empty() {
        return Err(choice.why_none());
    }
    let settings = XskSettings {
        interfaces: wish.names.clone(),
        ..XskSettings::default()
    };
    let topology = Topology {
        workers: 1,
        seats: FIRST_SEATS,
        ..Topology::default()
    };
    let plans = NicPlan::for_links(choice.taken.clone(), &settings, topology, &[sched_getcpu()]);
    NicPlan::require_enough(&plans)?;
    let steering = Steering::load(plans[0].capacity, &CidCodec::random(0, 1))?;
    steering.verify_xdp()?;
    let fallbacks = Fallbacks::default();
    let mut started = FastPath::start(
        (choice, &plans),
        steering.into(),
        &[],
        Vec::new(),
        &fallbacks,
    )?;
    started.run()?;
    fallbacks.start_logging();
    Ok(started.fast_path)
}
