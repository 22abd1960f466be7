//! What a lane is made from. The parts can be moved to the thread that is to open them.

use std::{
    any::Any,
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering::Relaxed},
    },
};

use super::{misrouted::Exchange, pacing::Pacing, router::FastPathParts};
use crate::{
    bpf::{sources::Sources, steering::Steering},
    io::{capture::Capture, udp::socket::IdleSocket},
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

/// Which datagrams from the kernel socket a listening lane keeps.
pub(crate) struct Admission {
    pub(crate) sources: Sources,
    pub(crate) exchange: Exchange,
}

/// The stages of a lane's life, in their order.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Stage {
    Draining = 1,
    Closing,
}

/// How far one lane is on its way to an end. Clones share it.
#[derive(Debug, Clone, Default)]
pub(crate) struct Progress(Arc<AtomicU8>);

impl Progress {
    pub(crate) fn advance_to(&self, stage: Stage) {
        self.0.fetch_max(stage as u8, Relaxed);
    }

    pub(crate) fn has_reached(&self, stage: Stage) -> bool {
        self.0.load(Relaxed) >= stage as u8
    }
}
