//! What a datapath does without, and why.

use std::{
    fmt,
    sync::{Arc, Mutex},
};

use serde::{Serialize, Serializer, ser::SerializeStruct};

use crate::{error::Error, sync::lock};

/// Something that a datapath wanted and does without. It prints as the line in the log.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Fallback {
    /// What it does without.
    pub kind: FallbackKind,
    /// Why. The message ends with the remedy.
    pub cause: Arc<Error>,
    consequence: String,
    extent: Extent,
}

/// How much a fallback keeps from AF_XDP sockets that are bound.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Extent {
    /// Some of the traffic, or none.
    Part,
    AllTraffic,
}

/// What a datapath can do without.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FallbackKind {
    /// AF_XDP. Kernel sockets carry all traffic.
    Xdp,
    /// AF_XDP's zero-copy mode.
    ZeroCopy,
    /// AF_XDP for queues and frame sizes that the interface has gained since the start.
    NewQueues,
    /// AF_XDP for the traffic of a bridge that the interface is a port of.
    Bridge,
    /// AF_XDP for clients that cannot arrive on the interface: it is down, or they dial an address
    /// of another one.
    Interface,
    /// VLAN tags, which the NIC hides from XDP.
    VlanTags,
    /// The [tail call](crate::Builder::tail_call): no packet arrives that way.
    TailCall,
    /// io_uring.
    Uring,
    /// io_uring's deferred task work.
    UringDeferredWork,
    /// io_uring's busy polling of the NIC's driver.
    UringBusyPoll,
    /// The kernel sockets' BPF programs, which steer packets and drop junk.
    SocketPrograms,
    /// The one of those programs that drops junk.
    SocketFilter,
    /// Socket buffers that hold a burst.
    SocketBuffers,
    /// Even pacing under a [rate ceiling](crate::Builder::max_peer_rate).
    Pacing,
    /// The [key file](crate::Builder::key_file).
    KeyFile,
    /// The [capture](crate::Builder::capture).
    Capture,
    /// The socket for a [takeover](crate::Builder::upgradable).
    Takeover,
    /// The socket for `quicpath stats` and `quicpath sources`.
    Control,
}

impl fmt::Display for Fallback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.consequence, self.cause)
    }
}

impl Serialize for Fallback {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_struct("Fallback", 2)?;
        fields.serialize_field("kind", &self.kind)?;
        fields.serialize_field("message", &self.to_string())?;
        fields.end()
    }
}

/// The fallbacks that hold now, at most one of each kind. Clones share them.
#[derive(Clone, Default)]
pub(crate) struct Fallbacks(Arc<Mutex<List>>);

#[derive(Default)]
struct List {
    fallbacks: Vec<Fallback>,
    /// A start that fails logs only its error.
    is_logged: bool,
}

impl Fallbacks {
    pub(crate) fn note(&self, kind: FallbackKind, consequence: impl Into<String>, cause: Error) {
        self.add(Fallback {
            kind,
            cause: cause.into(),
            consequence: consequence.into(),
            extent: Extent::Part,
        });
    }

    /// For a check that is repeated: only a change of its verdict is logged.
    pub(crate) fn follow(
        &self,
        kind: FallbackKind,
        consequence: &str,
        extent: Extent,
        verdict: Result<(), Error>,
    ) {
        let Err(cause) = verdict else {
            return self.clear(kind);
        };
        let fallback = Fallback {
            kind,
            cause: cause.into(),
            consequence: consequence.into(),
            extent,
        };
        let line = fallback.to_string();
        if !self.all().iter().any(|known| known.to_string() == line) {
            self.add(fallback);
        }
    }

    /// Whether no client's packet can reach AF_XDP, even if its sockets are bound.
    pub(crate) fn leave_xdp_idle(&self) -> bool {
        (lock(&self.0).fallbacks.iter()).any(|known| known.extent == Extent::AllTraffic)
    }

    fn add(&self, fallback: Fallback) {
        let mut list = lock(&self.0);
        list.fallbacks.retain(|known| known.kind != fallback.kind);
        list.fallbacks.push(fallback.clone());
        if list.is_logged {
            // A log that blocks must not hold up those who read the list.
            drop(list);
            tracing::warn!("{fallback}");
        }
    }

    pub(crate) fn clear(&self, kind: FallbackKind) {
        lock(&self.0).fallbacks.retain(|known| known.kind != kind);
    }

    /// Logs those of the start, and each later one as it comes.
    pub(crate) fn start_logging(&self) {
        lock(&self.0).is_logged = true;
        for fallback in self.all() {
            tracing::warn!("{fallback}");
        }
    }

    pub(crate) fn all(&self) -> Vec<Fallback> {
        lock(&self.0).fallbacks.clone()
    }
}
