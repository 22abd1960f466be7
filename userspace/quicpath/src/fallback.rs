//! What a datapath does without, and why.

use std::{
    fmt,
    io::{self, Write},
    sync::{Arc, Mutex},
};

use serde::{Deserialize, Serialize, Serializer, ser::SerializeStruct};
use tracing::subscriber::NoSubscriber;

use crate::{error::Error, sync::lock};

/// Warns of a change in what a datapath does without. Whoever has changed one line of a program
/// may have no log, and then reads it on stderr.
pub(crate) fn announce(line: impl fmt::Display) {
    tracing::warn!("{line}");
    if tracing::dispatcher::get_default(|log| log.is::<NoSubscriber>()) {
        let _ = io::stderr().write_all(format!("quicpath: {line}\n").as_bytes());
    }
}

/// Something that a datapath wanted and does without. It prints as the line that announces it: a
/// warning through `tracing`, or on stderr if the program has no subscriber.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Fallback {
    /// What it does without.
    pub kind: FallbackKind,
    /// Why. The message ends with the remedy.
    pub cause: Arc<Error>,
    consequence: String,
    extent: Extent,
    nic: u32,
}

/// How much a fallback keeps from AF_XDP sockets that are bound.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Extent {
    /// Some of the traffic, or none.
    Part,
    AllTraffic,
}

/// What a datapath can do without. In snake case, it is the `kind` in `quicpath stats --json` and in
/// the metric `quicpath_fallback`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FallbackKind {
    /// AF_XDP. Kernel sockets carry all traffic. If the interface was removed or its MTU rose too
    /// far, AF_XDP returns when that is undone, or by a takeover once privileges are dropped.
    Xdp,
    /// AF_XDP for receiving, while a veth gets mostly bulk, which is faster without an XDP program.
    /// It ends when the veth is busy with other traffic.
    Bulk,
    /// AF_XDP's zero-copy mode.
    ZeroCopy,
    /// AF_XDP for queues and frame sizes that the interface has gained since the start.
    NewQueues,
    /// AF_XDP on a port that has joined the bridge or bond since the start.
    Bridge,
    /// AF_XDP for clients that do not arrive on one of its NICs: theirs was left out, ours is down,
    /// or they dial an address of another one. It ends when that changes, or a client's packet
    /// arrives there all the same.
    Interface,
    /// VLAN tags, which the NIC hides from XDP.
    VlanTags,
    /// AF_XDP for sending, because the driver does not report the frames that it sends.
    SendReports,
    /// The [tail call](crate::Builder::tail_call): no packet has arrived that way yet.
    TailCall,
    /// io_uring, on some or all of the kernel sockets.
    Uring,
    /// io_uring's deferred task work.
    UringDeferredWork,
    /// io_uring's busy polling of the NIC's driver.
    UringBusyPoll,
    /// The kernel sockets' BPF programs, which steer packets and drop junk.
    SocketPrograms,
    /// The one of those programs that drops junk, and that AF_XDP needs for its leases.
    SocketFilter,
    /// Socket buffers that hold a burst.
    SocketBuffers,
    /// Even pacing under a [rate ceiling](crate::Builder::max_peer_rate).
    Pacing,
    /// The [key file](crate::Builder::key_file).
    KeyFile,
    /// The [capture](crate::Builder::capture).
    Capture,
    /// The socket for a [takeover](crate::Builder::upgradable), or AF_XDP while a successor that
    /// has stalled holds the queues.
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

/// The fallbacks that hold now, at most one of each kind for each NIC. Clones share them.
#[derive(Clone, Default)]
pub(crate) struct Fallbacks {
    list: Arc<Mutex<List>>,
    /// The index of the NIC that its notes are of, as that was when it was chosen. Zero for none.
    nic: u32,
}

#[derive(Default)]
struct List {
    fallbacks: Vec<Fallback>,
    /// A start that fails logs only its error.
    is_logged: bool,
}

impl Fallbacks {
    pub(crate) fn for_nic(&self, nic: u32) -> Self {
        let list = self.list.clone();
        Self { list, nic }
    }

    pub(crate) fn note(&self, kind: FallbackKind, consequence: impl Into<String>, cause: Error) {
        self.add(Fallback {
            kind,
            cause: cause.into(),
            consequence: consequence.into(),
            extent: Extent::Part,
            nic: self.nic,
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
            nic: self.nic,
        };
        let line = fallback.to_string();
        if !self.all().iter().any(|known| known.to_string() == line) {
            self.add(fallback);
        }
    }

    pub(crate) fn holds(&self, kind: FallbackKind) -> bool {
        (lock(&self.list).fallbacks.iter()).any(|known| (known.kind, known.nic) == (kind, self.nic))
    }

    /// Whether no client's packet can reach AF_XDP, even if its sockets are bound.
    pub(crate) fn leave_xdp_idle(&self) -> bool {
        (lock(&self.list).fallbacks.iter()).any(|known| known.extent == Extent::AllTraffic)
    }

    fn add(&self, fallback: Fallback) {
        let mut list = lock(&self.list);
        list.fallbacks
            .retain(|known| (known.kind, known.nic) != (fallback.kind, self.nic));
        list.fallbacks.push(fallback.clone());
        if list.is_logged {
            // A log that blocks must not hold up those who read the list.
            drop(list);
            announce(fallback);
        }
    }

    pub(crate) fn clear(&self, kind: FallbackKind) {
        lock(&self.list)
            .fallbacks
            .retain(|known| (known.kind, known.nic) != (kind, self.nic));
    }

    /// Logs those of the start, and each later one as it comes.
    pub(crate) fn start_logging(&self) {
        lock(&self.list).is_logged = true;
        for fallback in self.all() {
            announce(fallback);
        }
    }

    pub(crate) fn all(&self) -> Vec<Fallback> {
        lock(&self.list).fallbacks.clone()
    }
}
