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
        let fallback = Fallback {
            kind,
            cause: cause.into(),
            consequence: consequence.into(),
        };
        let mut list = lock(&self.0);
        list.fallbacks.retain(|known| known.kind != kind);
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
