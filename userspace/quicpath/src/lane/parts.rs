//! What a lane is made from. The parts can be moved to the thread that is to open them.

use std::{any::Any, sync::Arc};

use super::{
    flows::Leasing, gate::Progress, misrouted::Exchange, pacing::Pacing, pcapng::Capture,
    router::Tx,
};
use crate::{
    bpf::{sources::Sources, steering::Steering},
    host::watcher::HostWatch,
    io::{
        udp::socket::IdleSocket,
        xsk::{drops::RingDrops, mailbox::Mailbox},
    },
    packet::counters::LaneCounters,
};

pub(crate) struct LaneParts {
    pub(crate) socket: IdleSocket,
    /// `None` without AF_XDP.
    pub(crate) fast_path: Option<FastPathParts>,
    /// `None` for a client's port.
    pub(crate) admission: Option<Admission>,
    pub(crate) pacing: Pacing,
    pub(crate) capture: Option<Arc<Capture>>,
    pub(crate) steering: Option<Arc<Steering>>,
    pub(crate) counters: Arc<LaneCounters>,
    pub(crate) progress: Progress,
    /// Whatever is to live until the datapath's last lane is gone.
    pub(crate) companion: Option<Arc<dyn Any + Send + Sync>>,
}

/// A lane's ties to AF_XDP, which last while rings come and go.
pub(crate) struct FastPathParts {
    pub(crate) mailbox: Arc<Mailbox>,
    pub(crate) host: Arc<HostWatch>,
    pub(crate) leasing: Leasing,
    pub(crate) drops: Arc<RingDrops>,
    pub(crate) tx: Tx,
}

/// Which datagrams from the kernel socket a listening lane keeps.
pub(crate) struct Admission {
    pub(crate) sources: Sources,
    pub(crate) exchange: Exchange,
}
