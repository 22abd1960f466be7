//! Puts a lane on a socket that the caller has made, with AF_XDP if that can be had.
//!
//! Such a lane needs none of our connection IDs. A lease says that the kernel gives a flow to this
//! very socket, so XDP steers by the flow.

use std::{
    env,
    net::{SocketAddr, UdpSocket},
    sync::{Arc, Mutex, Weak},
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
            binder::Setback,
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
    sync::lock,
};

/// Names interfaces, with commas between them, as `Builder::interface` does.
const INTERFACES_VARIABLE: &str = "QUICPATH_IFACE";

/// The cookie of each seat's socket. In a reload, two endpoints may have the same one.
static WITNESSED: Mutex<Vec<u64>> = Mutex::new(Vec::new());
/// With the network namespace and the first NIC that it was for.
static FAILED_START: Mutex<Option<((u64, u32), Setback)>> = Mutex::new(None);

/// Gives the socket back as it came, since the caller may have another handle on it.
struct Witnessed {
    udp: Arc<UdpSocket>,
    cookie: u64,
    /// Once the port is counted.
    port: Option<(u16, Arc<Steering>)>,
}

impl Witnessed {
    fn new(udp: &Arc<UdpSocket>, port: u16, steering: &Arc<Steering>) -> Result<Self, Error> {
        let cookie = socket_cookie(udp).during("read a socket's cookie")?;
        lock(&WITNESSED).push(cookie);
        let mut witnessed = Self {
            udp: udp.clone(),
            cookie,
            port: None,
        };
        prepare_for_reports(udp).during("turn on SO_TIMESTAMPING")?;
        remove_filter(udp);
        steering.attach_witness(&[udp])?;
        steering.count_port(port, 1)?;
        witnessed.port = Some((port, steering.clone()));
        Ok(witnessed)
    }
}

impl Drop for Witnessed {
    fn drop(&mut self) {
        if let Some((port, steering)) = &self.port {
            let _ = steering.count_port(*port, -1);
        }
        let mut all = lock(&WITNESSED);
        if let Some(own) = all.iter().position(|&it| it == self.cookie) {
            all.swap_remove(own);
        }
        if !all.contains(&self.cookie) {
            remove_filter(&self.udp);
            let _ = sys::set_option(&self.udp, libc::SOL_SOCKET, libc::SO_TIMESTAMPING, [0]);
        }
    }
}

/// The task that answers `quicpath stats`. It ends with the lane.
struct Answering(AbortHandle);

impl Drop for Answering {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// On the current tokio runtime. Only an endpoint that `serves` may take a link down.
pub(crate) fn lane_on(
    udp: UdpSocket,
    address: SocketAddr,
    serves: bool,
) -> Result<LaneParts, Error> {
    given::raise_default_buffers(&udp).during("raise a socket's buffers")?;
    let socket = IdleSocket::new(udp, None).during("set a UDP socket's options")?;
    let (seat, fallbacks) = match take_seat(&socket.udp, address, serves) {
        Ok(seat) => {
            let fallbacks = seat.0.fast_path.fallbacks.clone();
            (Some(seat), fallbacks)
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
    let (fast_path, witnessed) = seat.unzip();
    let shared = fast_path.as_ref().map(|parts| parts.fast_path.clone());
    let steering = (shared.as_ref()).map_or_else(Weak::new, |it| Arc::downgrade(&it.steering));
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
        steering,
        without_xdp: Backend::Udp,
        fallbacks,
    };
    let answering = answer_for_endpoint(monitor, address).map(Answering);
    lane.companion = Some(Arc::new((witnessed, answering)));
    Ok(lane)
}

fn take_seat(
    udp: &Arc<UdpSocket>,
    address: SocketAddr,
    serves: bool,
) -> Result<(FastPathParts, Witnessed), Error> {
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
    let witnessed = Witnessed::new(udp, address.port(), &fast_path.steering)?;
    let seat_cookie = Some(witnessed.cookie);
    let asker = Asker { lane, seat_cookie };
    let parts = FastPathParts::new(&fast_path, mailbox, asker, None, Tx::Auto);
    Ok((parts, witnessed))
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
    let attempt = (own_namespace()?, plans[0].link.index);
    let mut failed = lock(&FAILED_START);
    let (_, setback) = failed
        .take()
        .filter(|it| it.0 == attempt)
        .unwrap_or_default();
    let (_, setback) = failed.insert((attempt, setback));
    setback.check()?;
    let steering = Steering::load(plans[0].capacity, &CidCodec::random(0, 1))?;
    steering.verify_xdp()?;
    let fallbacks = Fallbacks::default();
    let mut started = FastPath::start(
        (choice, &plans),
        steering.into(),
        &[],
        Vec::new(),
        &fallbacks,
    )
    .map_err(|error| setback.note(error))?;
    started.run()?;
    fallbacks.start_logging();
    Ok(started.fast_path)
}
