//! Every counter of a datapath, with its meaning and its kind.
//!
//! The JSON, the tables and the summary of `quicpath stats`, its `--explain` and the metrics are all
//! made from these declarations.

use std::{
    fmt, iter,
    ops::AddAssign,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use serde::{Serialize, Serializer};

use super::lease::Direction;
use Kind::{Bytes, Count, Dropped, Gauge, MaybeSlowIn, SlowIn, SlowOut, Unrecorded};

/// What a counter is. [`counters!`](crate::counters!) makes these.
#[derive(Debug, PartialEq, Eq)]
pub struct Declaration {
    /// Its key in the JSON, and its label in the metrics.
    pub name: &'static str,
    /// One line.
    pub meaning: &'static str,
    /// How it is shown.
    pub kind: Kind,
}

/// How a counter is shown. All but a gauge only rise.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// Events.
    Count,
    /// A level.
    Gauge,
    /// UDP payload.
    Bytes(Direction),
    /// Packets that are lost.
    Dropped(Cause),
    /// Copies of packets that are lost, while the packets themselves go on.
    Unrecorded,
    /// Packets for one of our ports that XDP left to the kernel.
    SlowIn(Cause),
    /// The same, mixed with the host's other traffic.
    MaybeSlowIn(Cause),
    /// Packets that were kept off the TX ring.
    SlowOut(Cause),
}

/// What `quicpath stats` tells an operator about a counter. `IFACE` stands for the interfaces' names,
/// as in "eth0 or eth1".
///
/// Neither text has a counter's name, because scripts search the output for those.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Cause {
    /// What has happened.
    pub what: &'static str,
    /// What to do about it.
    pub remedy: &'static str,
}

/// Declares a struct of counters. Each has a doc comment, which is its meaning, and a
/// [`Kind`](crate::counters::Kind). Ordinary fields may follow a semicolon.
///
/// ```
/// use quicpath::counters::Kind;
///
/// quicpath::counters! {
///     struct Rooms {
///         /// Rooms that have a member.
///         rooms_open: u64 = Kind::Gauge,
///     }
/// }
/// assert_eq!(Rooms::DECLARED[0].meaning, "Rooms that have a member.");
/// assert_eq!(Rooms { rooms_open: 3 }.read().get("rooms_open"), Some(3));
/// ```
#[macro_export]
macro_rules! counters {
    ($(#[$attribute:meta])* $visibility:vis struct $name:ident {
        $($(#[doc = $doc:literal])+ $field:ident: $type:ty = $kind:expr,)*
        $(; $($others:tt)*)?
    }) => {
        $(#[$attribute])*
        $visibility struct $name {
            $($(#[doc = $doc])+ pub(crate) $field: $type,)*
            $($($others)*)?
        }

        impl $name {
            /// Its counters.
            $visibility const DECLARED: &[$crate::counters::Declaration] =
                &$crate::counters!($($(#[doc = $doc])+ $field = $kind,)*);

            /// Their values now.
            $visibility fn read(&self) -> $crate::Counters {
                let values = [$($crate::counters::Reading::get(&self.$field),)*];
                Self::DECLARED.iter().zip(values).collect()
            }
        }
    };
    // Only the declarations, as an array.
    ($($(#[doc = $doc:literal])+ $field:ident = $kind:expr,)*) => {
        [$($crate::counters::Declaration {
            name: stringify!($field),
            meaning: concat!($($doc),+).trim_ascii(),
            kind: $kind,
        },)*]
    };
}

/// A type that a declared counter can have.
pub trait Reading {
    /// Its value now.
    fn get(&self) -> u64;
}

impl Reading for u64 {
    fn get(&self) -> u64 {
        *self
    }
}

impl Reading for AtomicU64 {
    fn get(&self) -> u64 {
        self.load(Relaxed)
    }
}

impl Reading for Counter {
    fn get(&self) -> u64 {
        Self::get(self)
    }
}

/// Written by one thread at a time, so adding needs no atomic instruction.
#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    pub(crate) fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Relaxed);
    }

    /// For what the kernel socket sends, which several threads may do at once.
    pub(crate) fn add_shared(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    /// For the kernel's own counts, which readers copy here so that they outlast the socket.
    pub(crate) fn raise_to(&self, total: u64) {
        self.0.fetch_max(total, Relaxed);
    }
}

/// Named values in a fixed order. Later releases may add names.
///
/// `quicpath stats --explain` prints what each name means.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Counters(Vec<(&'static Declaration, u64)>);

impl Counters {
    /// The value with this name, if there is one.
    pub fn get(&self, name: &str) -> Option<u64> {
        self.iter()
            .find_map(|(known, value)| (known == name).then_some(value))
    }

    /// Every name with its value.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> + '_ {
        self.declared().map(|(it, value)| (it.name, value))
    }

    /// Every value with its name, meaning and kind.
    pub fn declared(&self) -> impl Iterator<Item = (&'static Declaration, u64)> + '_ {
        self.0.iter().copied()
    }
}

impl FromIterator<(&'static Declaration, u64)> for Counters {
    fn from_iter<I: IntoIterator<Item = (&'static Declaration, u64)>>(values: I) -> Self {
        Self(values.into_iter().collect())
    }
}

/// Adds up the values of the same name, and appends the others.
impl AddAssign for Counters {
    fn add_assign(&mut self, more: Self) {
        for (counter, amount) in more.0 {
            match self.0.iter_mut().find(|it| it.0.name == counter.name) {
                Some((_, value)) => *value = value.wrapping_add(amount),
                None => self.0.push((counter, amount)),
            }
        }
    }
}

impl iter::Sum for Counters {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |mut sum, part| {
            sum += part;
            sum
        })
    }
}

impl fmt::Debug for Counters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

impl Serialize for Counters {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

/// What [`Stats::steering`](crate::Stats::steering) has.
pub fn steering() -> impl Iterator<Item = &'static Declaration> {
    OUTCOMES.iter()
}

/// What each of [`Stats::workers`](crate::Stats::workers) has.
pub fn workers() -> impl Iterator<Item = &'static Declaration> {
    Steered::DECLARED.iter().chain(LaneCounters::DECLARED)
}

/// What each of [`Stats::queues`](crate::Stats::queues) has.
pub fn queues() -> impl Iterator<Item = &'static Declaration> {
    QueueGauges::DECLARED.iter()
}

// The drops of counters that share a cause are shown as one sum.
const SLOW_WORKER: Cause = Cause {
    what: "a worker was too slow",
    remedy: "add workers or CPUs, or lift the CPU quota",
};
const DENIED: Cause = Cause {
    what: "the source is denied",
    remedy: "see the lists with `quicpath sources`",
};
const FIRST_PACKETS: Cause = Cause {
    what: "too many first packets",
    remedy: "none is needed under a flood, but raise --junk-rate if real clients are slow to connect",
};
const UNKNOWN_CONNECTIONS: Cause = Cause {
    what: "too many packets of unknown connections",
    ..FIRST_PACKETS
};
const NOT_QUIC: Cause = harmless("not valid QUIC");
const TAKEOVER: Cause = harmless("a takeover");

const fn harmless(what: &'static str) -> Cause {
    let remedy = "none is needed";
    Cause { what, remedy }
}

counters! {
    /// To add a counter, declare it here and call its `add` on the lane's own thread.
    ///
    /// The unit is datagrams, unless the meaning says otherwise. No two lanes share a cache line.
    #[derive(Default)]
    #[repr(align(128))]
    pub(crate) struct LaneCounters {
        /// Datagrams received from AF_XDP.
        rx_xsk: Counter = Count,
        /// Datagrams received from the kernel socket.
        rx_socket: Counter = Count,
        /// Bytes of UDP payload received, by either way.
        rx_bytes: Counter = Bytes(Direction::In),
        /// Datagrams that reached the wrong worker, and were passed to the one with their connection.
        strays_forwarded: Counter = Count,
        /// Datagrams that another worker passed to this one.
        strays_received: Counter = Count,
        /// Datagrams that may be a peer's stateless reset, and were copied to all workers.
        resets_shared: Counter = Count,
        /// Possible stateless resets, or single copies of one, that were held back because too many came.
        resets_not_shared: Counter = Count,
        /// Datagrams forwarded to a process that this one took over from.
        to_older_process: Counter = Count,
        /// Bytes of UDP payload queued for sending, by either way.
        tx_bytes: Counter = Bytes(Direction::Out),
        /// Datagrams put on the TX ring.
        tx_ring: Counter = Count,
        /// System calls that woke the TX ring.
        tx_ring_kicks: Counter = Count,
        /// Datagrams sent through the kernel socket.
        tx_socket: Counter = Count,
        /// Messages sent through the kernel socket, each with one datagram or a GSO train.
        tx_socket_trains: Counter = Count,
        /// System calls or io_uring submissions that sent on the kernel socket.
        tx_socket_batches: Counter = Count,
        /// Sends that had to wait for room in the TX ring or the socket.
        tx_blocked: Counter = Count,
        /// Datagrams that one thread queued while another was sending, on a multi-thread runtime.
        tx_contended: Counter = Count,
        /// Sends that had to wait for the peer's rate ceiling.
        tx_over_rate: Counter = Count,
        /// Datagrams that were refused as a GSO train, and tried again one by one.
        tx_unsegmented: Counter = Count,
        /// Kept off the TX ring: the peer is getting long trains, or has a rate ceiling.
        off_ring_trains: Counter = SlowOut(harmless(
            "bulk data leaves by the kernel's UDP segmentation, which is cheaper for it here (with a rate ceiling, all data does)",
        )),
        /// Kept off the TX ring: the flow is not busy or has no place in the table, or the worker has no TX ring.
        off_ring_no_lease: Counter = SlowOut(harmless("flows are too short or too sparse for a lease")),
        /// Kept off the TX ring: part of a run, by which the flow earns or renews a lease.
        off_ring_observed: Counter = SlowOut(Cause {
            what: "flows take the kernel until it has sent a run of their packets whole",
            remedy: "none is needed for new flows, and any that are refused are named below",
        }),
        /// Kept off the TX ring: the host does something to the flow that AF_XDP cannot repeat.
        off_ring_refused: Counter = SlowOut(Cause {
            what: "the host does something to the replies that the fast path cannot repeat",
            remedy: "see the flows that are named below, which takes root or the server's user",
        }),
        /// Kept off the TX ring: the datagram does not fit a frame, as on a jumbo network.
        off_ring_too_long: Counter = SlowOut(Cause {
            what: "datagrams are longer than an AF_XDP frame",
            remedy: "lower the MTU of IFACE, or the largest datagram that the QUIC stack sends",
        }),
        /// Rounds of busy polling that found nothing.
        busy_polls: Counter = Count,
        /// Times that wake-up moderation let packets pile up before the worker read them.
        naps: Counter = Count,
        /// Calls of io_uring_enter.
        uring_enters: Counter = Count,
        /// Starts of io_uring's multishot receive, which ends when buffers run out and rests during uploads.
        uring_receives_armed: Counter = Count,
        /// The RX ring was full.
        drop_rx_ring_full: Counter = Dropped(SLOW_WORKER),
        /// The fill ring was empty.
        drop_rx_no_frame: Counter = Dropped(SLOW_WORKER),
        /// The kernel socket's buffer was full, a checksum was wrong, or a successor's filter shed it.
        /// A GRO batch may count once.
        drop_rx_socket: Counter = Dropped(Cause {
            what: "a socket's buffer was full or a checksum wrong",
            remedy: "add workers or CPUs, and see what `quicpath doctor` says of socket buffers",
        }),
        /// A frame or message could not be read.
        drop_rx_malformed: Counter = Dropped(NOT_QUIC),
        /// IPv6 from an address such as ::ffff:127.0.0.1.
        drop_rx_mapped_source: Counter = Dropped(harmless("a forged source")),
        /// From a source that is denied or not allowed, on a kernel socket without the filter.
        drop_rx_denied: Counter = Dropped(DENIED),
        /// A new client's first packet, during a shutdown.
        drop_rx_draining: Counter = Dropped(harmless("new clients during a shutdown")),
        /// It reached the wrong worker, and the right one's inbox was full or closed.
        drop_stray: Counter = Dropped(SLOW_WORKER),
        /// For an older process that was too slow, or for the new one at the moment of a takeover.
        drop_to_other_process: Counter = Dropped(TAKEOVER),
        /// Forwarded by a newer process, and the worker's inbox was full.
        drop_from_newer_process: Counter = Dropped(TAKEOVER),
        /// Longer than the interface's MTU, as some MTU probes are.
        drop_tx_too_long: Counter = Dropped(Cause {
            what: "longer than the MTU",
            remedy: "none is needed for a few MTU probes on each connection",
        }),
        /// The kernel had no route, or a firewall refused it.
        drop_tx_refused: Counter = Dropped(Cause {
            what: "no route, or the firewall refused to send",
            remedy: "check `ip route get CLIENT` and the firewall's output rules",
        }),
        /// The device dropped a frame from the TX ring in copy mode.
        drop_tx_device: Counter = Dropped(Cause {
            what: "the device refused to send",
            remedy: "check the link of IFACE with `ip -s link`",
        }),
        /// Still in an RX or TX ring when the interface changed and the sockets were bound anew.
        drop_rings_replaced: Counter = Dropped(harmless("the interface changed")),
        /// Left out of the capture file, because writing was too slow or failed. The datagram was not lost.
        drop_capture: Counter = Unrecorded,
    }
}

counters! {
    /// A worker's entry of `qp_steered`.
    pub(crate) struct Steered {
        /// Frames that the XDP program gave this worker.
        steered_to_xsk: u64 = Count,
        /// Datagrams or GRO batches that the SO_REUSEPORT program gave this worker.
        steered_to_socket: u64 = Count,
    }
}

counters! {
    #[derive(Default)]
    pub(crate) struct QueueGauges {
        /// Frames that exist for receiving.
        rx_frames: u64 = Gauge,
        /// Frames that the kernel can receive into. At rest, all but those that a zero-copy driver holds.
        rx_frames_in_fill_ring: u64 = Gauge,
        /// Frames that exist for sending.
        tx_frames: u64 = Gauge,
        /// Frames that were transmitted and have not completed. At rest, none.
        tx_frames_in_flight: u64 = Gauge,
        /// 1 if the kernel confirmed zero-copy mode for every socket on the queue.
        zero_copy: u64 = Gauge,
        /// 1 if the UMEM is on huge pages.
        huge_pages: u64 = Gauge,
    }
}

/// The fields of `qp_stats` in `ebpf/bpf/layout.h`, in its order. Each run of a BPF program ends in exactly one.
static OUTCOMES: &[Declaration] = &counters! {
    /// XDP gave the frame to AF_XDP, for the worker that its connection ID names.
    redirect_by_id = Count,
    /// XDP gave the frame to AF_XDP with an ID that is not ours, because --junk-rate is off.
    redirect_unknown_id = Count,
    /// XDP gave the frame to AF_XDP, for the worker whose client port it is addressed to.
    redirect_by_port = Count,

    /// XDP left it to the kernel: a long header, as in a handshake.
    pass_long_header = SlowIn(harmless("packets are of handshakes, which the kernel always sees")),
    /// XDP left it to the kernel: the flow is not busy, or has no place in the table.
    pass_no_lease = SlowIn(Cause {
        what: "flows are too short or too sparse for a lease, or a NAT rule gives them to the server under other addresses",
        remedy: "none is needed for short flows, and the others are named below",
    }),
    /// XDP left it to the kernel: part of a run that earns or renews a lease, or it would overtake a frame that is still there.
    pass_observed = SlowIn(Cause {
        what: "flows take the kernel until it has delivered a run of their packets whole",
        remedy: "none is needed for new flows, and any that are refused are named below",
    }),
    /// XDP left it to the kernel: another device, VLAN, MAC address, TTL or DSCP than the flow's lease is for.
    pass_other_link = SlowIn(Cause {
        what: "packets come by another device, VLAN or router than their flow's lease is for, or with another TTL or DSCP",
        remedy: "have the network keep each flow on one path",
    }),
    /// XDP left it to the kernel: neither IPv4 nor IPv6, such as ARP or a frame with two VLAN tags.
    pass_not_ip = Count,
    /// XDP left it to the kernel: another protocol than UDP, or an IPv6 extension header.
    pass_not_udp = Count,
    /// XDP left it to the kernel: IPv4 options.
    pass_ip_options = MaybeSlowIn(Cause {
        what: "packets seem to arrive with IPv4 options",
        remedy: "stop the sender or middlebox that adds them",
    }),
    /// XDP left it to the kernel: an IPv4 fragment.
    pass_fragment = MaybeSlowIn(Cause {
        what: "packets seem to arrive as IPv4 fragments",
        remedy: "raise the MTU of the path, or stop the middlebox that fragments them",
    }),
    /// XDP left it to the kernel: a header is cut short or contradicts another.
    pass_malformed = Count,
    /// XDP left it to the kernel: no listener has this port.
    pass_not_ours = MaybeSlowIn(Cause {
        what: "packets seem to arrive on IFACE for another port, and to reach the server by a NAT rule or a tunnel",
        remedy: "listen on the very address and port that clients dial",
    }),
    /// XDP left it to the kernel: a wrong IPv4 header checksum, or no UDP checksum over IPv6.
    pass_bad_checksum = SlowIn(Cause {
        what: "packets have a wrong IPv4 header checksum, or no UDP checksum over IPv6",
        remedy: "look for the sender or middlebox that does this with tcpdump",
    }),
    /// XDP left it to the kernel: from an IPv6 link-local address.
    pass_link_local = SlowIn(Cause {
        what: "clients use IPv6 link-local addresses",
        remedy: "have them dial a global or unique local address",
    }),
    /// XDP left it to the kernel: IPv6 with an address such as ::ffff:127.0.0.1.
    pass_source = SlowIn(Cause {
        what: "IPv6 packets have an IPv4-mapped address",
        remedy: "look for their sender with tcpdump",
    }),
    /// XDP left it to the kernel: it does not fit a UMEM frame, or the driver hides its headers from XDP.
    pass_too_long = SlowIn(Cause {
        what: "packets are longer than an AF_XDP frame, as on a network with jumbo frames",
        remedy: "lower the MTU of IFACE, or the largest datagram that clients send",
    }),
    /// XDP left it to the kernel: too short for a connection ID, or of a leased flow and without one of ours.
    pass_no_id = SlowIn(Cause {
        what: "packets have no connection ID of ours, so they are probably not QUIC",
        remedy: "look for their sender with tcpdump",
    }),
    /// XDP left it to the kernel: its worker has no socket on this queue, as after a migration.
    pass_other_queue = SlowIn(Cause {
        what: "packets arrive on a NIC queue that their worker does not read, as after a client changes its address",
        remedy: "use fewer queues or workers, or take over with a new process if IFACE has gained queues",
    }),
    /// XDP left it to the kernel: for a connection of a process that this one took over from.
    pass_older_process = SlowIn(Cause {
        what: "packets belong to connections of the process that this one took over from",
        remedy: "none is needed, as it ends with those connections",
    }),

    /// The socket filter dropped a datagram or GRO batch: its source is denied, or not allowed.
    drop_denied = Dropped(DENIED),
    /// The socket filter dropped a datagram or GRO batch: shorter than any QUIC packet.
    drop_runt = Dropped(NOT_QUIC),
    /// The socket filter dropped a datagram or GRO batch: an Initial in less than 1,200 bytes.
    drop_short_initial = Dropped(NOT_QUIC),
    /// The socket filter dropped a datagram or GRO batch: over the budget for Initials with an ID that is not ours.
    drop_initial_rate = Dropped(FIRST_PACKETS),
    /// The socket filter dropped a datagram or GRO batch: over the budget for other long headers with an ID that is not ours.
    drop_early_rate = Dropped(FIRST_PACKETS),
    /// The socket filter dropped a datagram or GRO batch: over the budget for short headers with an ID that is not ours.
    drop_unknown_id_rate = Dropped(UNKNOWN_CONNECTIONS),
    /// The socket filter dropped a datagram or GRO batch: over the budget for what may be a stateless reset or call for one.
    drop_reset_rate = Dropped(UNKNOWN_CONNECTIONS),

    /// Among several workers, the kernel socket was chosen by the connection ID.
    socket_by_id = Count,
    /// The kernel socket was chosen by a keyed hash of the ID that a client chose for a long header.
    socket_first_packet = Count,
    /// The kernel socket was chosen by a keyed hash of a short header's ID that is not ours.
    socket_unknown_id = Count,
    /// The kernel chose the socket, because there is no connection ID.
    socket_no_id = Count,
    /// The kernel chose the socket, because the worker's is closed.
    socket_closed = Count,

    /// The socket filter kept a datagram or GRO batch that has one of our connection IDs.
    keep_own_id = Count,
    /// The socket filter kept a datagram or GRO batch because the budget had room, or shedding is off.
    keep_in_budget = Count,
};

/// What the XDP program has seen of an interface's frames, the host's own too.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Arrivals {
    pub(crate) frames: u64,
    /// The longest frame that held all of its IP packet, or zero if all were short.
    pub(crate) longest_whole: u32,
    /// How many frames ended before their IP packet did, and at what length.
    pub(crate) cut: u64,
    pub(crate) cut_at: u32,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[cfg(feature = "xdp")]
    #[test]
    fn the_outcomes_are_the_fields_of_qp_stats() {
        let fields = quicpath_ebpf::qp_stats::default().named();
        assert_eq!(
            Vec::from_iter(steering().map(|it| it.name)),
            fields.map(|(name, _)| name)
        );
    }

    /// Operators and their alerts go by the names.
    #[test]
    fn the_kinds_agree_with_the_names_and_no_cause_names_a_counter() {
        let all = Vec::from_iter(steering().chain(workers()));
        for Declaration { name, kind, .. } in &all {
            let is_drop = matches!(kind, Dropped(_) | Unrecorded);
            assert_eq!(name.starts_with("drop_"), is_drop, "{name}");
            let is_off_ring = matches!(kind, SlowOut(_));
            assert_eq!(name.starts_with("off_ring_"), is_off_ring, "{name}");
            assert_eq!(all.iter().filter(|it| it.name == *name).count(), 1);
            if let Dropped(cause) | SlowIn(cause) | MaybeSlowIn(cause) | SlowOut(cause) = kind {
                let words = [cause.what, cause.remedy].join(" ");
                assert!(all.iter().all(|it| !words.contains(it.name)), "{words}");
            }
        }
    }
}
