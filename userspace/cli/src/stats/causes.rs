//! What the counters of misses and drops mean to an operator, and what to do about each.
//!
//! No text here has a counter's name, because scripts search the output of `stats` for those.

/// A counter, what happened, and the remedy. `IFACE` stands for the interface's name.
pub(super) type Cause = (&'static str, &'static str, &'static str);

/// The XDP program counts these only for datagrams to one of our ports.
#[rustfmt::skip]
pub(super) const SURE_MISSES_IN: &[Cause] = &[
    ("pass_other_queue", "packets arrive on a NIC queue that their worker does not read, as after a client changes its address", "use fewer queues or workers, or take over with a new process if IFACE has gained queues"),
    ("pass_too_long", "packets are longer than an AF_XDP frame, as on a network with jumbo frames", "lower the MTU of IFACE, or the largest datagram that clients send"),
    ("pass_long_header", "packets are of handshakes, which the kernel always sees", "none is needed"),
    ("pass_no_lease", "flows are too short or too sparse for a lease, or a NAT rule gives them to the server under other addresses", "none is needed for short flows, and the others are named below"),
    ("pass_observed", "flows take the kernel until it has delivered a run of their packets whole", "none is needed for new flows, and any that are refused are named below"),
    ("pass_other_link", "packets come by another device, VLAN or router than their flow's lease is for, or with another TTL or DSCP", "have the network keep each flow on one path"),
    ("pass_older_process", "packets belong to connections of the process that this one took over from", "none is needed, as it ends with those connections"),
    ("pass_link_local", "clients use IPv6 link-local addresses", "have them dial a global or unique local address"),
    ("pass_source", "IPv6 packets have an IPv4-mapped address", "look for their sender with tcpdump"),
    ("pass_bad_checksum", "packets have a wrong IPv4 header checksum, or no UDP checksum over IPv6", "look for the sender or middlebox that does this with tcpdump"),
    ("pass_no_id", "packets have no connection ID of ours, so they are probably not QUIC", "look for their sender with tcpdump"),
];

/// These also count the host's other traffic.
#[rustfmt::skip]
pub(super) const LIKELY_MISSES_IN: &[Cause] = &[
    ("pass_fragment", "packets seem to arrive as IPv4 fragments", "raise the MTU of the path, or stop the middlebox that fragments them"),
    ("pass_ip_options", "packets seem to arrive with IPv4 options", "stop the sender or middlebox that adds them"),
    ("pass_not_ours", "packets seem to arrive on IFACE for another port, and to reach the server by a NAT rule or a tunnel", "listen on the very address and port that clients dial"),
];

pub(super) const NOT_SEEN_BY_XDP: Cause = (
    "",
    "packets do not arrive on IFACE as plain UDP, but on another interface, on loopback or in a tunnel",
    "see in `ip -s link` which interface they arrive on, and name that with `--iface`, or route the clients to IFACE",
);

#[rustfmt::skip]
pub(super) const MISSES_OUT: &[Cause] = &[
    ("off_ring_trains", "bulk data leaves by the kernel's UDP segmentation, which is cheaper for it here (with a rate ceiling, all data does)", "none is needed"),
    ("off_ring_no_lease", "flows are too short or too sparse for a lease", "none is needed"),
    ("off_ring_observed", "flows take the kernel until it has sent a run of their packets whole", "none is needed for new flows, and any that are refused are named below"),
    ("off_ring_refused", "the host does something to the replies that the fast path cannot repeat", "see the flows that are named below, which takes root or the server's user"),
    ("off_ring_too_long", "datagrams are longer than an AF_XDP frame", "lower the MTU of IFACE, or the largest datagram that the QUIC stack sends"),
];

/// By the library's name for it, why a flow has no lease.
#[rustfmt::skip]
pub(super) const NO_LEASE: &[(&str, &str)] = &[
    ("dropped", "the host drops some of its packets, as a rate limit does"),
    ("rewritten", "the host changes its addresses, ports or ECN field"),
    ("shaped", "a device has a shaping qdisc or tc filters"),
    ("unseen", "it does not cross IFACE as it is, but takes NAT, a tunnel or another interface"),
    ("varies", "its frames or NIC differ from packet to packet, or its VLAN tag cannot be told"),
    ("tags_stripped", "IFACE strips VLAN tags before XDP sees them; turn `rxvlan` off with ethtool"),
    ("table_full", "the table of flows is full"),
];

const MORE_WORKERS: &str = "add workers or CPUs, or lift the CPU quota";
const MORE_JUNK: &str =
    "none is needed under a flood, but raise --junk-rate if real clients are slow to connect";
const NONE: &str = "none is needed";

/// Counters with the same words are added up.
#[rustfmt::skip]
pub(super) const DROPS: &[Cause] = &[
    ("drop_rx_ring_full", "a worker was too slow", MORE_WORKERS),
    ("drop_rx_no_frame", "a worker was too slow", MORE_WORKERS),
    ("drop_stray", "a worker was too slow", MORE_WORKERS),
    ("drop_rx_socket", "a socket's buffer was full or a checksum wrong", "add workers or CPUs, and see what `quicpath doctor` says of socket buffers"),
    ("drop_denied", "the source is denied", "see the lists with `quicpath sources`"),
    ("drop_rx_denied", "the source is denied", "see the lists with `quicpath sources`"),
    ("drop_runt", "not valid QUIC", NONE),
    ("drop_short_initial", "not valid QUIC", NONE),
    ("drop_rx_malformed", "not valid QUIC", NONE),
    ("drop_rx_mapped_source", "a forged source", NONE),
    ("drop_initial_rate", "too many first packets", MORE_JUNK),
    ("drop_early_rate", "too many first packets", MORE_JUNK),
    ("drop_unknown_id_rate", "too many packets of unknown connections", MORE_JUNK),
    ("drop_reset_rate", "too many packets of unknown connections", MORE_JUNK),
    ("drop_rx_draining", "new clients during a shutdown", NONE),
    ("drop_to_other_process", "a takeover", NONE),
    ("drop_from_newer_process", "a takeover", NONE),
    ("drop_rings_replaced", "the interface changed", NONE),
    ("drop_tx_too_long", "longer than the MTU", "none is needed for a few MTU probes on each connection"),
    ("drop_tx_refused", "no route, or the firewall refused to send", "check `ip route get CLIENT` and the firewall's output rules"),
    ("drop_tx_device", "the device refused to send", "check the link with `ip -s link show IFACE`"),
];

/// The datagram itself was not lost.
pub(super) const NOT_A_LOSS: &str = "drop_capture";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_documented_drop_and_detour_has_its_words() {
        let manual = std::fs::read_to_string("../../docs/counters.md").unwrap();
        let names = Vec::from_iter(manual.split('`').skip(1).step_by(2));
        let causes = [SURE_MISSES_IN, LIKELY_MISSES_IN, MISSES_OUT, DROPS].concat();
        for (name, ..) in &causes {
            assert!(names.contains(name), "{name} is no counter");
        }
        for name in names {
            let needs_words = name.starts_with("drop_") || name.starts_with("off_ring_");
            let has_words = name == NOT_A_LOSS || causes.iter().any(|cause| cause.0 == name);
            assert!(has_words || !needs_words, "{name}");
        }
    }
}
